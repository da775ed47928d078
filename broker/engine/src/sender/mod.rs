//! The Sender: dispatches to this broker's consumers, lists them, and supervises the Ledger.

mod ledger;
mod live;
mod stored;

use spanmq_api::{
    Pattern,
    checks::invalid,
    internal::v1::envelope::Body,
    live::is_live,
    v1::{Client, Subscribe},
};
use spanmq_home::examination::Examination;

pub use self::{
    ledger::{HomeOutput, Ledger, Store},
    live::UNDRAINED_BYTES,
};
use self::{
    live::{FIRST_HANDLE, LiveSubscribers},
    stored::StoredConsumers,
};
use crate::{
    client_info,
    context::Context,
    fan_out::FanOut,
    io::{Actor, ClientId, Failure, Input},
    plan::BrokerId,
    relay::Call,
    supervision::{Child, Restart},
    wills,
};

/// An `Err` says that the Ledger has failed too often to be restarted again.
type Supervised = Result<(), Failure>;

pub struct Sender {
    pub live: LiveSubscribers,
    stored: StoredConsumers,
    pub ledger: Child<Ledger>,
}

fn home_output<'a>(cx: &'a mut Context, fan_out: &'a mut FanOut) -> HomeOutput<'a> {
    let Context { network, telemetry, clock_step, .. } = cx;
    HomeOutput { network, fan_out, telemetry, clock_step: *clock_step }
}

impl Restart for Ledger {
    /// Drops the home, and replays the log as soon as no write is under way.
    fn restart(&mut self, cx: &mut Context, fan_out: &mut FanOut) {
        self.store.home = None;
        self.start(&mut home_output(cx, fan_out));
    }
}

impl Restart for Sender {
    fn restart(&mut self, cx: &mut Context, fan_out: &mut FanOut) {
        (self.live, self.stored) = (LiveSubscribers::default(), StoredConsumers::new(&cx.network));
        self.ledger.restarted_at.clear();
        self.ledger.state.restart(cx, fan_out);
    }
}

impl Sender {
    pub fn new(cx: &mut Context, fan_out: &mut FanOut, store: Store) -> Self {
        let ledger = Child::new(Actor::Ledger, Ledger::new(&mut home_output(cx, fan_out), store));
        Self { live: LiveSubscribers::default(), stored: StoredConsumers::new(&cx.network), ledger }
    }

    /// Runs the Ledger, and restarts it if it fails.
    pub fn run_ledger(
        &mut self,
        cx: &mut Context,
        fan_out: &mut FanOut,
        work: impl FnOnce(&mut Ledger, &mut HomeOutput),
    ) -> Supervised {
        self.ledger.serve(cx, fan_out, |it, cx, fan_out| work(it, &mut home_output(cx, fan_out)))
    }

    /// The Ledger's store, for what must be done to it even if the Ledger fails.
    pub fn store(&mut self) -> &mut Store {
        &mut self.ledger.state.store
    }

    /// Takes what concerns a consumer's stream or a call for a home, and ignores the rest.
    pub fn handle(&mut self, cx: &mut Context, input: Input) {
        let Self { live, stored, .. } = self;
        match input {
            Input::ConsumerConnected { client, address, subscribe } => {
                self.connect(cx, client, address, *subscribe);
            }
            Input::Consume { client, request } if stored.serves(client) => {
                let change = request.settle.as_ref().and_then(|it| it.session.as_ref());
                let checked = wills::check(cx, client, change.and_then(|it| it.terms.as_ref()));
                stored.run(cx, |relay, out| match checked {
                    Ok(()) => relay.request(client, *request, out),
                    Err(error) => relay.wind_down(client, error, out),
                });
            }
            Input::Consume { client, request } => live.request(cx, client, *request),
            Input::TokenEnded { client, error } if stored.serves(client) => {
                stored.run(cx, |relay, out| relay.wind_down(client, error, out));
            }
            Input::TokenEnded { client, error } => live.close(cx, client, Some(error)),
            Input::Drained { client, cost } => {
                live.drained(client, cost);
                stored.run(cx, |relay, out| relay.drained(client, cost, out));
            }
            Input::Call { client, mut call, deadline } => {
                let (now, mut checked) = (cx.now(), cx.grants.check_call(client, &mut call));
                if let (Call::Commit(commit), Ok(Some(grants))) = (&*call, cx.grants.of(client)) {
                    checked = checked.and_then(|it| {
                        cx.throttle.check_commit(grants, commit.messages.len(), now).map(|()| it)
                    });
                }
                match checked {
                    Ok(account) => stored.call(cx, client, (*call, account), deadline),
                    Err(error) => cx.effects.close(client, Some(error)),
                }
            }
            _ => {}
        }
    }

    fn connect(&mut self, cx: &mut Context, id: ClientId, address: String, mut to: Subscribe) {
        let result = match to.merged {
            true if to.destination.is_empty() => return self.live.connect_merged(cx, id, address),
            true => Err(invalid("a merged stream has no destination; its members have")),
            false => match client_info::of_consumer(cx, (id, id), address, &mut to) {
                Ok((info, of)) if is_live(&of, &to) => self.live.connect(cx, id, info, &of, &to),
                Ok(listed) => return self.stored.connect(cx, id, listed, to),
                Err(error) => Err(error),
            },
        };
        if let Err(error) = result {
            cx.effects.close(id, Some(error));
        }
    }

    /// Sends Quit to the consumer with this ID, if there is one.
    pub fn quit(&mut self, cx: &mut Context, id: &str) {
        self.live.quit(cx, id);
        self.stored.quit(cx, id);
    }

    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) {
        self.live.disconnect(&mut cx.telemetry, client);
        self.stored.disconnect(cx, client);
    }

    pub fn replan(&mut self, cx: &mut Context, fan_out: &mut FanOut) -> Supervised {
        self.live.replan(cx);
        let policy = cx.wiring().policy().clone();
        self.stored.run(cx, |relay, out| relay.set_policy(policy, out));
        self.run_ledger(cx, fan_out, Ledger::replan)
    }

    pub fn opened(&mut self, cx: &mut Context, fan_out: &mut FanOut, peer: BrokerId) -> Supervised {
        self.live.opened(&mut cx.network, peer);
        self.stored.run(cx, |relay, out| relay.opened(peer, out));
        self.run_ledger(cx, fan_out, |ledger, out| ledger.opened(out, peer))
    }

    pub fn closed(&mut self, cx: &mut Context, fan_out: &mut FanOut, peer: BrokerId) -> Supervised {
        self.live.closed(&cx.network, peer);
        self.stored.run(cx, |relay, out| relay.closed(peer, out));
        self.run_ledger(cx, fan_out, |ledger, out| ledger.closed(out, peer))
    }

    /// Hands what a broker has sent to the Ledger, the relay or the live subscribers.
    pub fn received(
        &mut self,
        cx: &mut Context,
        fan_out: &mut FanOut,
        from: BrokerId,
        body: Body,
    ) -> Supervised {
        match body {
            Body::Append(_)
            | Body::Withdraw(_)
            | Body::ToHome(_)
            | Body::Transfer(_)
            | Body::Transferred(_)
            | Body::HomeNews(_) => {
                if let Body::HomeNews(news) = &body {
                    self.stored.run(cx, |relay, out| relay.take_news(from, news, out));
                }
                self.run_ledger(cx, fan_out, |ledger, out| ledger.received(out, from, body))?;
            }
            Body::ToRelay(it) if it.handle < FIRST_HANDLE => {
                self.stored.run(cx, |relay, out| relay.handle(from, it, out))
            }
            body => self.live.received(cx, from, body),
        }
        Ok(())
    }

    /// Moves on all that can move.
    pub fn pump(
        &mut self,
        cx: &mut Context,
        fan_out: &mut FanOut,
        has_producers: bool,
    ) -> Supervised {
        self.live.pump(cx);
        self.stored.run(cx, |relay, out| relay.tick(out));
        self.run_ledger(cx, fan_out, |ledger, out| ledger.pump(out, has_producers))
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.stored.relay.next_deadline().into_iter().chain(self.ledger.next_deadline()).min()
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.live.clients().chain(self.stored.clients())
    }

    pub fn examine(&self, exam: &mut Examination) {
        self.ledger.examine(exam);
        self.live.examine(exam);
    }

    /// How many consumers want something that `filter` matches.
    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        self.live.count(filter) + self.stored.count(filter)
    }
}
