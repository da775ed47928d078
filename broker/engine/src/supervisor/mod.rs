//! The root of the supervision tree. It owns the plan and the channels, and hands each event to
//! the actor that it is for.

mod answers;

use spanmq_api::{
    Error,
    internal::v1::{Packet, envelope::Body},
};
use spanmq_home::clock_step::ClockStep;
use spanmq_store::Job;

use super::{
    Actor, BrokerId, ClientId, Effect, Failure, Fatal, Input, Store, Wiring,
    context::Context,
    fan_out::{Announcer, FanOut},
    farewell::Farewell,
    inquiry::Inquiries,
    network::{Event, Network},
    receiver::Receiver,
    sender::Sender,
    supervision::Child,
    warden::Warden,
};

/// How often timers are looked at while anything waits on one.
const TICK_MS: u64 = 20;

/// One broker, with no IO.
///
/// Give it all the inputs that are waiting with [`Self::handle`], call [`Self::poll`], then carry
/// out its packets, effects and job. Poll again by [`Self::next_deadline`]. After an `Err` it has
/// given up, and the process should exit.
pub struct Supervisor {
    cx: Context,
    receiver: Child<Receiver>,
    sender: Child<Sender>,
    inquiries: Inquiries,
    farewell: Farewell,
    ticked_at: u64,
    is_stopping: bool,
    /// Which of the broker's replicas runs it.
    replica: u32,
}

impl Supervisor {
    /// `first_life` is true when no earlier incarnation of this broker is known.
    pub fn new(wiring: Wiring, store: Store, incarnation: u64, first_life: bool, now: u64) -> Self {
        let announcer = Announcer::new(store.informed(), first_life);
        let mut cx = Context {
            store,
            network: Network::new(wiring, incarnation, now),
            fan_out: FanOut::new(announcer),
            warden: Warden::default(),
            has_producers: false,
            effects: Vec::new(),
            failpoints: Vec::new(),
        };
        let (receiver, sender) =
            (Child::new(Actor::Receiver, &mut cx), Child::new(Actor::Sender, &mut cx));
        Self {
            cx,
            receiver,
            sender,
            inquiries: Inquiries::default(),
            farewell: Farewell::default(),
            ticked_at: 0,
            is_stopping: false,
            replica: 0,
        }
    }

    /// Says which replica runs it, and how many steps it keeps for `spanmq trace`.
    pub fn configured(mut self, replica: u32, trace_steps: usize) -> Self {
        self.replica = replica;
        self.cx.network.trail_mut().set_capacity(trace_steps);
        self
    }

    // This and `poll` stay functions, so that bench/instructions.py can count within them.
    #[inline(never)]
    pub fn handle(&mut self, input: Input, now: u64) -> Result<(), Fatal> {
        let Self { cx, receiver, sender, inquiries, farewell, .. } = self;
        cx.network.set_time(now);
        if !farewell.admit(cx, &input) {
            return Ok(());
        }
        match input {
            Input::Plan(mut wiring) => {
                wiring.learn(&cx.wiring().policy().homes.said);
                inquiries.replan(&wiring);
                self.rewire(*wiring)?;
                for input in self.farewell.begin(&mut self.cx) {
                    self.handle(input, now)?;
                }
            }
            Input::Bridge { peer, up } => cx.network.set_bridge(peer, up),
            Input::Packets { bridge, packets } => {
                for packet in packets {
                    // An event is handled in the life of the channel that it came in.
                    self.take_events()?;
                    self.cx.network.receive(bridge, packet);
                }
            }
            Input::Identified { client, account } => {
                cx.warden.admit(cx.network.wiring(), client, account);
            }
            Input::ProducerConnected { client, address } => {
                receiver.run_leaf(cx, |r, cx| r.connect(cx, client, address))?;
            }
            Input::Produce { client, request } => {
                receiver.run_leaf(cx, |r, cx| r.request(cx, client, *request))?;
            }
            Input::ProducerFinished { client, error } => {
                receiver.run_leaf(cx, |r, _| r.finish(client, error))?;
            }
            Input::ConsumerConnected { client, address, subscribe } => {
                sender.run_leaf(cx, |s, cx| s.connect(cx, client, address, *subscribe))?;
            }
            Input::Consume { client, request } => {
                sender.run_leaf(cx, |s, cx| s.request(cx, client, *request))?;
            }
            Input::TokenEnded { client, error } => {
                sender.run_leaf(cx, |s, cx| s.wind_down(cx, client, error))?;
            }
            Input::Drained { client, cost } => {
                sender.run_leaf(cx, |s, cx| s.drained(cx, client, cost))?;
            }
            Input::Call { client, call, deadline } => {
                sender.run_leaf(cx, |s, cx| s.call(cx, client, *call, deadline))?;
            }
            Input::Written(finished) => {
                let finished = cx.store.end_write(finished)?;
                sender.run(cx, |s, cx| s.ledger.run_leaf(cx, |l, cx| l.written(cx, finished)))?;
            }
            Input::Ask { client, question } => match cx.check_admin(client) {
                Ok(()) => inquiries.ask(cx, client, question),
                Err(error) => cx.close(client, Some(error)),
            },
            Input::Disconnected { client } => {
                inquiries.cancel(client);
                cx.warden.forget(client);
                receiver.run_leaf(cx, |r, cx| r.disconnect(cx, client))?;
                sender.run_leaf(cx, |s, cx| s.disconnect(cx, client))?;
            }
        }
        self.take_events()?;
        self.cx.store.check()
    }

    fn rewire(&mut self, wiring: Wiring) -> Result<(), Failure> {
        let Self { cx, receiver, sender, .. } = self;
        cx.network.set_wiring(wiring);
        cx.warden.replan(cx.network.wiring());
        receiver.run_leaf(cx, |r, cx| r.resend(cx, None))?;
        sender.run(cx, Sender::replan)
    }

    /// Runs timers, and moves on everything that can move. The job, if there is one, must be run
    /// and its result given back.
    #[inline(never)]
    pub fn poll(&mut self, now: u64) -> Result<Option<Job>, Fatal> {
        self.cx.network.set_time(now);
        let mut retry_blocked = now >= self.ticked_at + TICK_MS;
        if retry_blocked {
            self.ticked_at = now;
            self.cx.network.tick();
            self.cx.fan_out.tick(&self.cx.network);
            self.inquiries.tick(&mut self.cx);
            for client in self.farewell.overdue(&mut self.cx) {
                self.handle(Input::Disconnected { client }, now)?;
            }
            self.sender.run_leaf(&mut self.cx, |sender, cx| sender.tick(cx))?;
        }
        loop {
            self.take_events()?;
            let cx = &mut self.cx;
            // Resends go before new work, or a lane that has just been given credit looks full.
            cx.network.resend();
            cx.fan_out.tell_skipped(&mut cx.network);
            retry_blocked |= cx.network.take_room_returned() | cx.fan_out.take_unblocked();
            self.receiver.run_leaf(cx, |receiver, cx| receiver.pump(cx, retry_blocked))?;
            cx.has_producers = self.receiver.get().clients().next().is_some();
            self.sender.run(cx, Sender::pump)?;
            retry_blocked = false;
            if !cx.network.has_news() {
                break;
            }
        }
        self.receiver.run_leaf(&mut self.cx, Receiver::flush)?;
        if self.is_stopping || self.cx.wiring().is_closed() {
            self.cx.fan_out.pass_on_replies(&mut self.cx.network);
        }
        // Acknowledgements go last, so that a pause arrives before the credit that it concerns.
        self.cx.network.acknowledge();
        self.cx.store.check()?;
        let mut job = None;
        self.sender
            .run(&mut self.cx, |s, cx| s.ledger.run_leaf(cx, |l, cx| job = l.take_job(cx)))?;
        Ok(job)
    }

    /// Its clients have been sent away, and it only finishes what is under way.
    pub fn begin_stopping(&mut self) {
        self.is_stopping = true;
    }

    /// Logs what makes the next start exact. Poll on while [`Self::is_writing`].
    pub fn shut_down(&mut self) -> Result<(), Fatal> {
        Ok(self.sender.run(&mut self.cx, |s, cx| s.ledger.run_leaf(cx, |l, cx| l.shut_down(cx)))?)
    }

    pub fn is_writing(&self) -> bool {
        self.cx.store.is_writing()
    }

    fn take_events(&mut self) -> Result<(), Failure> {
        while let Some(event) = self.cx.network.next_event() {
            if let Event::Received(_, Body::HomeNews(news)) = &event
                && let Some(change) = &news.change
                && change.generation > self.wiring().policy().generation()
            {
                let mut wiring = self.wiring().clone();
                wiring.learn(change);
                self.rewire(wiring)?;
            }
            let Self { cx, receiver, sender, inquiries, .. } = self;
            match event {
                Event::Opened(broker) => {
                    if broker != cx.network.me() {
                        cx.fan_out.announcer.opened(&mut cx.network, broker);
                    }
                    sender.run(cx, |s, cx| s.opened(cx, broker))?;
                }
                Event::Closed(broker) => {
                    cx.fan_out.forget(&cx.network, broker);
                    receiver.run_leaf(cx, |r, cx| r.resend(cx, Some(broker)))?;
                    sender.run(cx, |s, cx| s.closed(cx, broker))?;
                }
                Event::Received(from, Body::InterestUpdate(update)) => {
                    cx.fan_out.update(&mut cx.network, from, update);
                }
                Event::Received(from, Body::TopicsTaken(taken)) => {
                    cx.fan_out.topics_taken(&cx.network, from, taken.version);
                }
                Event::Received(_, Body::ReplyToKeep(reply)) => {
                    cx.fan_out.keep_reply(&mut cx.network, reply);
                }
                Event::Received(_, Body::RepliesDelivered(delivered)) => {
                    cx.fan_out.replies_delivered(delivered.ids);
                }
                Event::Received(_, Body::Appended(appended)) => {
                    receiver.run_leaf(cx, |r, cx| r.appended(cx, &appended))?;
                }
                Event::Received(from, Body::Answer(answer)) => {
                    inquiries.answered(cx, from, *answer)
                }
                Event::Received(from, Body::Query(query)) => self.answer(from, query)?,
                Event::Received(from, body) => {
                    sender.run(cx, |s, cx| s.received(cx, from, body))?
                }
            }
        }
        Ok(())
    }

    pub fn clock_step(&self) -> ClockStep {
        self.cx.network.clock_step()
    }

    /// Takes effect at the next input or poll.
    pub fn set_clock_step(&mut self, step: ClockStep) {
        self.cx.network.set_clock_step(step);
    }

    /// The shell counts refusals, since it makes those of tokens itself.
    pub fn set_refused(&mut self, total: u64) {
        self.cx.warden.refused = total;
    }

    /// Whether anything is held, or sent and not yet acknowledged.
    pub fn is_busy(&self) -> bool {
        self.receiver.get().is_busy()
            || self.sender.get().is_busy()
            || self.inquiries.is_busy()
            || self.farewell.is_busy()
            || self.cx.network.is_busy()
    }

    pub fn next_deadline(&self) -> u64 {
        let next_tick = self.ticked_at + TICK_MS;
        let own = if self.is_busy() {
            next_tick
        } else {
            self.cx.network.next_keepalive_at().max(next_tick)
        };
        // A restart in the last step of a poll leaves events behind.
        let pending = self.cx.network.has_news().then_some(self.cx.now());
        pending.into_iter().chain(self.sender.get().next_deadline()).fold(own, u64::min)
    }

    /// The packets to write, each with the peer of its bridge.
    pub fn drain_packets(&mut self) -> impl Iterator<Item = (BrokerId, Packet)> {
        self.cx.network.drain_packets()
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.cx.effects)
    }

    /// How many more bytes may be read from a producer's stream.
    pub fn producer_room(&self, client: ClientId) -> usize {
        self.receiver.get().room(client)
    }

    /// The room of a stream that holds nothing. It shrinks while memory is short.
    pub fn stream_window(&self) -> usize {
        self.receiver.get().stream_window()
    }

    pub fn wiring(&self) -> &Wiring {
        self.cx.wiring()
    }

    pub fn incarnation(&self) -> u64 {
        self.cx.network.incarnation()
    }

    /// Why its home does not serve.
    pub fn loss(&self) -> Option<Error> {
        self.sender.get().ledger.get().loss(&self.cx)
    }
}

#[cfg(test)]
impl Supervisor {
    /// Makes an actor panic the next time it runs.
    pub fn plant_fault(&mut self, actor: Actor) {
        self.cx.failpoints.push(actor);
    }

    pub fn has_planted_fault(&self) -> bool {
        !self.cx.failpoints.is_empty()
    }

    pub fn knows_no_interest(&self) -> bool {
        self.cx.fan_out.is_empty()
    }
}
