//! The Sender: dispatches to this broker's consumers, lists them, and supervises the Ledger.

mod ledger;
mod live;
mod lost;
mod store;
mod stored;

use spanmq_api::{
    Error, Pattern,
    internal::v1::envelope::Body,
    live::is_live,
    v1::{Client, ConsumeRequest, Subscribe},
};
use spanmq_home::examination::Examination;

use self::{ledger::Ledger, live::Live, stored::Stored};
pub use self::{
    live::{MAX_INTERESTS, UNDRAINED_BYTES},
    store::Store,
};
use super::{
    Actor, BrokerId, ClientId, Failure, client_info,
    context::Context,
    supervision::{Child, Start},
};
use crate::relay::Call;

pub struct Sender {
    live: Live,
    stored: Stored,
    pub ledger: Child<Ledger>,
}

impl Start for Sender {
    fn start(cx: &mut Context) -> Self {
        Self {
            live: Live::default(),
            stored: Stored::new(cx),
            ledger: Child::new(Actor::Ledger, cx),
        }
    }
}

impl Sender {
    pub fn connect(&mut self, cx: &mut Context, client: ClientId, address: String, to: Subscribe) {
        if let Err(error) = self.try_connect(cx, client, address, to) {
            cx.close(client, Some(error));
        }
    }

    fn try_connect(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        address: String,
        mut to: Subscribe,
    ) -> Result<(), Error> {
        if to.merged {
            return self.live.connect_merged(cx, client, address, &to);
        }
        let (info, pattern) = client_info::of_consumer(cx, (client, client), address, &mut to)?;
        if is_live(&pattern, &to) {
            return self.live.connect(client, info, &pattern, &to);
        }
        self.stored.connect(cx, client, info, pattern, to);
        Ok(())
    }

    pub fn request(&mut self, cx: &mut Context, client: ClientId, request: ConsumeRequest) {
        match self.stored.serves(client) {
            true => self.stored.request(cx, client, request),
            false => self.live.request(cx, client, request),
        }
    }

    /// Ends a stream with this error. No message waits on a live subscriber's settlements.
    pub fn wind_down(&mut self, cx: &mut Context, client: ClientId, error: Error) {
        if self.stored.serves(client) {
            return self.stored.wind_down(cx, client, error);
        }
        self.live.disconnect(cx, client);
        cx.close(client, Some(error));
    }

    pub fn drained(&mut self, cx: &mut Context, client: ClientId, cost: u64) {
        self.live.drained(client, cost);
        self.stored.drained(cx, client, cost);
    }

    pub fn call(&mut self, cx: &mut Context, client: ClientId, call: Call, deadline: u64) {
        self.stored.call(cx, client, call, deadline);
    }

    /// Sends Quit to the consumer with this ID, if there is one.
    pub fn quit(&mut self, cx: &mut Context, id: &str) {
        self.live.quit(cx, id);
        self.stored.quit(cx, id);
    }

    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) {
        self.live.disconnect(cx, client);
        self.stored.disconnect(cx, client);
    }

    pub fn replan(&mut self, cx: &mut Context) -> Result<(), Failure> {
        self.live.expel(cx);
        self.stored.replan(cx);
        self.ledger.run_leaf(cx, Ledger::replan)
    }

    pub fn opened(&mut self, cx: &mut Context, broker: BrokerId) -> Result<(), Failure> {
        self.live.opened(cx, broker);
        self.stored.opened(cx, broker);
        self.ledger.run_leaf(cx, |ledger, cx| ledger.opened(cx, broker))
    }

    pub fn closed(&mut self, cx: &mut Context, broker: BrokerId) -> Result<(), Failure> {
        self.live.closed(cx, broker);
        self.stored.closed(cx, broker);
        self.ledger.run_leaf(cx, |ledger, cx| ledger.closed(cx, broker))
    }

    pub fn received(
        &mut self,
        cx: &mut Context,
        from: BrokerId,
        body: Body,
    ) -> Result<(), Failure> {
        match body {
            Body::Append(_)
            | Body::Withdraw(_)
            | Body::ToHome(_)
            | Body::Transfer(_)
            | Body::Transferred(_)
            | Body::HomeNews(_) => {
                if let Body::HomeNews(news) = &body {
                    self.stored.take_news(cx, from, news);
                }
                return self.ledger.run_leaf(cx, |ledger, cx| ledger.received(cx, from, body));
            }
            Body::ToRelay(message) => self.stored.received(cx, from, message),
            body => self.live.received(cx, from, body),
        }
        Ok(())
    }

    pub fn tick(&mut self, cx: &Context) {
        self.live.tick(cx);
    }

    /// Moves on all that can move.
    pub fn pump(&mut self, cx: &mut Context) -> Result<(), Failure> {
        self.live.pump(cx);
        self.stored.tick(cx);
        self.ledger.run_leaf(cx, Ledger::pump)
    }

    pub fn is_busy(&self) -> bool {
        self.live.is_busy()
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.stored.next_deadline().into_iter().chain(self.ledger.get().next_deadline()).min()
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.live.clients().chain(self.stored.clients())
    }

    pub fn examine(&self, exam: &mut Examination) {
        self.ledger.get().examine(exam);
        self.live.examine(exam);
    }

    /// How many consumers want something that `filter` matches.
    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        self.live.count(filter) + self.stored.count(filter)
    }
}
