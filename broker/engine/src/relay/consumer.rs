//! All that one consumer wants, and how much of it the home has heard.

use spanmq_api::{
    ConsumerState, Error, HeldTokens, Pattern,
    internal::v1::{Declare, Demand, Leave, Parting, to_home::Request},
    packed,
    v1::{Action, DeliveryBatch, Pull, Quit, Settle, Settled, Subscribe, TokenRange},
};
use spanmq_home::{batch_cost, planted::Planted};

use super::{Output, send};

/// What a client may leave unread before the home stops sending to it.
pub const WINDOW_BYTES: u64 = 1 << 20;

pub struct Consumer {
    /// With each settle, whether the client asked for it.
    pub state: ConsumerState<bool>,
    pub pattern: Pattern,
    pub home: u32,
    pub link: Option<Link>,
    /// The home has taken it, at least once.
    pub attached: bool,
    pub held: HeldTokens,
    /// What the home has taken back, until the client can be told.
    revoked: Vec<TokenRange>,
    /// How many Pulls there have been.
    pulls: u64,
    pub unread_bytes: u64,
    pub largest_delivery_bytes: u64,
    pub quit: Option<Quit>,
    /// Set once it is to get no more deliveries: what its stream will end with.
    pub ending: Option<Error>,
    was_declared: bool,
    /// These two are for a unary receive.
    pub deadline_ms: u64,
    pub hold_ms: Option<u64>,
}

/// One declaration. Demands count from it.
#[derive(Default)]
pub struct Link {
    pub handle: u64,
    bytes: u64,
    messages: u64,
    told: Demand,
    /// Of deliveries that crossed a withdrawal. Later ones with it go back too, to keep the order.
    crossed_lease: Option<u64>,
}

impl Consumer {
    pub fn new(mut subscribe: Subscribe, pattern: Pattern, home: u32) -> Self {
        let mut held = HeldTokens::default();
        std::mem::take(&mut subscribe.held).iter().for_each(|range| held.insert(range));
        Self {
            state: ConsumerState::new(subscribe),
            pattern,
            home,
            link: None,
            attached: false,
            held,
            revoked: Vec::new(),
            pulls: 0,
            unread_bytes: 0,
            largest_delivery_bytes: 0,
            quit: None,
            ending: None,
            was_declared: false,
            deadline_ms: u64::MAX,
            hold_ms: None,
        }
    }

    fn send(&self, request: Request, out: &mut impl Output) {
        if let Some(link) = &self.link {
            send(out, self.home, link.handle, request);
        }
    }

    fn demand(&self, link: &Link) -> Demand {
        if self.quit.is_some() || self.ending.is_some() {
            return Demand::default();
        }
        Demand {
            byte_limit: link.bytes + WINDOW_BYTES.saturating_sub(self.unread_bytes),
            message_limit: if self.state.pull().count > 0 {
                link.messages + u64::from(self.state.pull().count)
            } else {
                0
            },
            drain: self.state.pull().no_wait.then_some(self.pulls),
        }
    }

    pub fn declare(&mut self, handle: u64, out: &mut impl Output) {
        if Planted::ForgottenPull.is_on() && self.attached {
            self.state.end_pull();
        }
        let demand = self.demand(&Link::default());
        self.link = Some(Link { handle, told: demand, ..Link::default() });
        let subscribe = Some(self.state.declare(self.held.ranges()));
        let is_first = !std::mem::replace(&mut self.was_declared, true);
        let declare = Declare { subscribe, demand: Some(demand), is_first };
        self.send(Request::Declare(declare.into()), out);
        self.send_settles(out);
        if self.quit.is_some() {
            self.leave(Parting::Quit, out);
        }
    }

    /// Tells the home, unless all that has changed is a little more room.
    pub fn update_demand(&mut self, out: &mut impl Output) {
        let Some(demand) = self.link.as_ref().map(|link| self.demand(link)) else { return };
        if let Some(link) = &mut self.link
            && (Demand { byte_limit: link.told.byte_limit, ..demand } != link.told
                || demand.byte_limit >= link.told.byte_limit + WINDOW_BYTES / 4)
        {
            link.told = demand;
            self.send(Request::Demand(demand), out);
        }
    }

    /// Withdraws all its demand.
    pub fn stop(&mut self, ending: Error, out: &mut impl Output) {
        self.ending = Some(ending);
        if let Some(link) = &mut self.link {
            link.told = Demand::default();
        }
        self.send(Request::Demand(Demand::default()), out);
    }

    pub fn set_pull(&mut self, pull: Pull, out: &mut impl Output) {
        self.state.set_pull(pull);
        self.pulls += 1;
        self.update_demand(out);
    }

    /// The client's ID for the Pull, if it is still the latest.
    pub fn drained(&mut self, pull: u64) -> Option<u64> {
        let Pull { id, no_wait, .. } = self.state.pull();
        (pull == self.pulls && no_wait).then(|| self.state.end_pull()).map(|()| id)
    }

    pub fn settle(&mut self, settle: Settle, from_client: bool, out: &mut impl Output) {
        self.state.push_settle(settle, from_client);
        self.send_settles(out);
    }

    fn send_settles(&mut self, out: &mut impl Output) {
        while self.link.is_some()
            && let Some(settle) = self.state.next_settle()
        {
            self.send(Request::Settle(settle), out);
        }
    }

    /// The home answers in order. Returns what the client is to hear.
    pub fn settled(&mut self, settled: Settled) -> Option<Settled> {
        let (settle, from_client) = self.state.pop_settle()?;
        settle.given_up().iter().for_each(|range| self.held.remove(range));
        (from_client && (settled.id != 0 || settled.stale != 0)).then_some(settled)
    }

    /// The home has taken these back.
    pub fn revoke(&mut self, ranges: Vec<TokenRange>) {
        ranges.iter().for_each(|range| self.held.remove(range));
        if self.state.subscribe.packed {
            self.revoked.extend(ranges);
        }
    }

    /// Nothing until it is attached, since `subscribed` is a stream's first response.
    pub fn take_revoked(&mut self) -> Vec<TokenRange> {
        if self.attached { std::mem::take(&mut self.revoked) } else { Vec::new() }
    }

    pub fn leave(&self, parting: Parting, out: &mut impl Output) {
        let (held, hold_ms) = (self.held.ranges(), self.hold_ms);
        self.send(Request::Leave(Leave { parting: parting.into(), held, hold_ms }), out);
    }

    /// Keeps what the client still wants, and releases what crossed a withdrawal.
    pub fn accept(
        &mut self,
        mut batches: Vec<DeliveryBatch>,
        out: &mut impl Output,
    ) -> Vec<DeliveryBatch> {
        let pulls = self.state.pulls();
        let Some(link) = self.link.as_mut().filter(|_| self.quit.is_none()) else {
            return Vec::new();
        };
        let mut crossed = Vec::new();
        batches.retain_mut(|batch| {
            link.bytes += batch_cost(batch);
            let Some(tokens) = &mut batch.tokens else { return false };
            link.messages += u64::from(tokens.count);
            if pulls {
                let in_order = link.crossed_lease != Some(tokens.lease);
                let kept = if in_order { self.state.spend_pull(tokens.count) } else { 0 };
                if kept < tokens.count {
                    let first_offset = tokens.first_offset.saturating_add(kept.into());
                    crossed.push(TokenRange {
                        first_offset,
                        count: tokens.count - kept,
                        ..*tokens
                    });
                    (link.crossed_lease, tokens.count) = (Some(tokens.lease), kept);
                    batch.packed = packed::split_to(&mut batch.packed, kept as usize);
                }
            }
            self.held.insert(tokens);
            tokens.count > 0
        });
        if !crossed.is_empty() {
            // A pull that does not wait must see these, so an answer already on its way is void.
            self.pulls += 1;
            let release =
                Settle { action: Action::Release.into(), ranges: crossed, ..Settle::default() };
            self.settle(release, false, out);
        }
        batches
    }
}
