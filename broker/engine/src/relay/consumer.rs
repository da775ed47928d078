//! All that one consumer wants, and how much of it the home has heard.

use spanmq_api::{
    ConsumerState, Error, HeldTokens, Pattern,
    internal::v1::{Declare, Demand, Leave, Parting, ToHome, envelope::Body, to_home::Request},
    packed,
    v1::{Action, DeliveryBatch, Pull, Session, Settle, Settled, Subscribe, TokenRange},
};
use spanmq_home::{batch_cost, planted::Planted, to_home};

use super::io::Output;

/// What a client may leave unread before the home stops sending to it.
pub const WINDOW_BYTES: u64 = 1 << 20;

pub struct Consumer {
    /// With each settle, whether the client asked for it.
    pub state: ConsumerState<bool>,
    pub pattern: Pattern,
    /// Set at a site, whose declarations a home checks.
    pub account: Box<str>,
    /// Zero until it is known, and if there are several.
    pub home: u32,
    /// Unset while the home has yet to be told of it.
    pub declared: Option<Declaration>,
    /// A home has accepted it, at least once.
    pub attached: bool,
    /// What the home has said of an earlier connection's pull.
    pub waited_until_ms: u64,
    /// What the home has said of its session, until the client has been told.
    pub session: Option<Box<Session>>,
    /// Whether its start lies before what is retained, once a home has said.
    pub is_partial: Option<bool>,
    pub held: HeldTokens,
    /// What the home has taken back, until the client can be told.
    revoked: Vec<TokenRange>,
    /// How many Pulls there have been.
    pub pulls: u64,
    pub unread_bytes: u64,
    /// What may be on its way on top of the window, from a home that is far; and the most so far.
    extra_bytes: u64,
    pub most_extra_bytes: u64,
    pub largest_delivery_bytes: u64,
    /// It has quit, and only waits for the home to answer.
    pub has_quit: bool,
    /// Set once it is to get no more deliveries: what its stream will end with.
    pub ending: Option<Error>,
    was_declared: bool,
    /// A unary receive's deadline.
    pub deadline_ms: u64,
    /// How long a unary receive asks to hold its deliveries.
    pub hold_ms: Option<u64>,
}

/// One declaration of a consumer to its home, and what has been delivered under it. Demands count
/// from its start.
#[derive(Default)]
pub struct Declaration {
    pub handle: u64,
    bytes: u64,
    messages: u64,
    /// The demand that the home was last sent.
    told: Demand,
    /// The lease of deliveries that came after their pull was withdrawn, and went back. Later ones
    /// with that lease go back too, to keep the order.
    crossed_lease: Option<u64>,
}

impl Consumer {
    pub fn new(mut subscribe: Subscribe, pattern: Pattern) -> Self {
        let mut held = HeldTokens::default();
        std::mem::take(&mut subscribe.held).iter().for_each(|range| held.insert(range));
        Self {
            state: ConsumerState::new(subscribe),
            pattern,
            account: Box::default(),
            home: 0,
            declared: None,
            attached: false,
            waited_until_ms: 0,
            session: None,
            is_partial: None,
            held,
            revoked: Vec::new(),
            pulls: 0,
            unread_bytes: 0,
            extra_bytes: 0,
            most_extra_bytes: 0,
            largest_delivery_bytes: 0,
            has_quit: false,
            ending: None,
            was_declared: false,
            deadline_ms: u64::MAX,
            hold_ms: None,
        }
    }

    fn send(&self, request: Request, out: &mut dyn Output) {
        if let Some(declared) = &self.declared {
            out.send(self.home, to_home(declared.handle, request));
        }
    }

    pub fn set_extra_bytes(&mut self, bytes: u64) {
        (self.extra_bytes, self.most_extra_bytes) = (bytes, bytes.max(self.most_extra_bytes));
    }

    /// How much more may be sent to it.
    pub fn room_bytes(&self) -> u64 {
        match WINDOW_BYTES.saturating_sub(self.unread_bytes) {
            0 => 0,
            room => room + self.extra_bytes,
        }
    }

    fn demand(&self, declared: &Declaration) -> Demand {
        if self.has_quit || self.ending.is_some() {
            return Demand::default();
        }
        let Pull { count, no_wait, waits_until_ms, .. } = self.state.pull();
        Demand {
            byte_limit: declared.bytes + self.room_bytes(),
            message_limit: if count > 0 { declared.messages + u64::from(count) } else { 0 },
            drain: no_wait.then_some(self.pulls),
            waits_until_ms: if count > 0 { waits_until_ms } else { 0 },
        }
    }

    /// Tells the home all that it wants, holds and has settled, under a new handle.
    pub fn declare(&mut self, handle: u64, is_stream: bool, out: &mut dyn Output) {
        if Planted::ForgottenPull.is_on() && self.attached {
            self.state.end_pull();
        }
        let demand = self.demand(&Declaration::default());
        self.declared = Some(Declaration { handle, told: demand, ..Declaration::default() });
        let subscribe = Some(self.state.declare(self.held.ranges()));
        let is_first = !std::mem::replace(&mut self.was_declared, true);
        let declare =
            Declare { subscribe, demand: Some(demand), is_first, is_stream, ..Declare::default() };
        let (request, account) = (Some(Request::Declare(declare.into())), self.account.to_string());
        out.send(self.home, Body::ToHome(ToHome { handle, request, account, for_part: None }));
        self.send_settles(out);
        if self.has_quit {
            self.leave(Parting::Quit, out);
        }
    }

    /// Sends the home its demand, unless all that has changed is a little more room.
    pub fn update_demand(&mut self, out: &mut dyn Output) {
        if self.declared.is_some() {
            self.set_extra_bytes(out.extra_bytes(self.home));
        }
        let Some(declared) = &self.declared else { return };
        let demand = self.demand(declared);
        if let Some(declared) = &mut self.declared
            && (Demand { byte_limit: declared.told.byte_limit, ..demand } != declared.told
                || demand.byte_limit >= declared.told.byte_limit + WINDOW_BYTES / 4)
        {
            declared.told = demand;
            self.send(Request::Demand(demand), out);
        }
    }

    /// It gets no more deliveries, and may still settle those that it holds.
    pub fn is_winding_down(&self) -> bool {
        self.ending.is_some() && !self.has_quit
    }

    /// Begins to wind down, and withdraws all its demand.
    pub fn stop(&mut self, ending: Error, out: &mut dyn Output) {
        self.ending = Some(ending);
        if let Some(declared) = &mut self.declared {
            declared.told = Demand::default();
        }
        self.send(Request::Demand(Demand::default()), out);
    }

    pub fn set_pull(&mut self, pull: Pull, out: &mut dyn Output) {
        self.state.set_pull(pull);
        self.pulls += 1;
        self.update_demand(out);
    }

    /// The client's ID for the Pull, if it is still the latest.
    pub fn drained(&mut self, pull: u64) -> Option<u64> {
        let Pull { id, no_wait, .. } = self.state.pull();
        (pull == self.pulls && no_wait).then(|| self.state.end_pull()).map(|()| id)
    }

    pub fn settle(&mut self, settle: Settle, from_client: bool, out: &mut dyn Output) {
        self.state.push_settle(settle, from_client);
        self.send_settles(out);
    }

    /// Hands back, at no cost, deliveries that the client will not see.
    pub fn release(&mut self, ranges: Vec<TokenRange>, out: &mut dyn Output) {
        let release = Settle { action: Action::Release.into(), ranges, ..Settle::default() };
        self.settle(release, false, out);
    }

    fn send_settles(&mut self, out: &mut dyn Output) {
        while self.declared.is_some()
            && let Some(settle) = self.state.next_settle()
        {
            self.send(Request::Settle(settle), out);
        }
    }

    /// Takes the home's answer to the oldest settle. Returns what the client is to hear.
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

    /// The revocations to tell the client of. There are none until it is attached, since
    /// `subscribed` is a stream's first response.
    pub fn take_revoked(&mut self) -> Vec<TokenRange> {
        if self.attached { std::mem::take(&mut self.revoked) } else { Vec::new() }
    }

    pub fn leave(&self, parting: Parting, out: &mut dyn Output) {
        let (held, hold_ms) = (self.held.ranges(), self.hold_ms);
        self.send(Request::Leave(Leave { parting: parting.into(), held, hold_ms }), out);
    }

    /// Returns the deliveries that the client still wants, and releases those that came after it
    /// withdrew its pull.
    pub fn accept(
        &mut self,
        mut batches: Vec<DeliveryBatch>,
        out: &mut dyn Output,
    ) -> Vec<DeliveryBatch> {
        let pulls = self.state.pulls();
        let Some(declared) = self.declared.as_mut().filter(|_| !self.has_quit) else {
            return Vec::new();
        };
        let mut crossed = Vec::new();
        batches.retain_mut(|batch| {
            declared.bytes += batch_cost(batch);
            let Some(tokens) = &mut batch.tokens else { return false };
            declared.messages += u64::from(tokens.count);
            if pulls {
                let in_order = declared.crossed_lease != Some(tokens.lease);
                let kept = if in_order { self.state.spend_pull(tokens.count) } else { 0 };
                if kept < tokens.count {
                    let first_offset = tokens.first_offset.saturating_add(kept.into());
                    let count = tokens.count - kept;
                    crossed.push(TokenRange { first_offset, count, ..*tokens });
                    (declared.crossed_lease, tokens.count) = (Some(tokens.lease), kept);
                    batch.packed = packed::split_to(&mut batch.packed, kept as usize);
                }
            }
            self.held.insert(tokens);
            tokens.count > 0
        });
        if !crossed.is_empty() {
            // A pull that does not wait must see these, so an answer already on its way is void.
            self.pulls += 1;
            self.release(crossed, out);
        }
        batches
    }
}
