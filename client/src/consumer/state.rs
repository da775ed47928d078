//! All that a consumer wants and holds. No IO.

use std::{
    collections::{HashSet, VecDeque},
    sync::{Arc, Weak},
    task::Waker,
};

use spanmq_api::{
    Token,
    limits::MAX_PREFETCH,
    v1::{
        Action, ConsumeRequest, ConsumeResponse, DeliveryBatch, Pull, Settled, Subscribe,
        TokenRange,
    },
};

use super::{
    returned::Returned,
    settles::{Requests, SharedOutcome},
    tokens::BatchTokens,
};
use crate::{Error, Gap, GapReason};

/// Past this the stream is not read, so the broker sees that a subscriber is slow.
const LIVE_READ_AHEAD_BYTES: usize = 256 << 10;
/// Only a stream that is read shows that its connection has gone, and a home soon gives up on a
/// consumer that does not come back. So this covers a usual prefetch.
const STORED_READ_AHEAD_BYTES: usize = 16 << 20;
const ARRIVAL_OVERHEAD_BYTES: usize = 256;
/// Revoked tokens that match nothing unread are forgotten once there are this many more.
const REVOKED_SLACK: usize = 4_096;

/// No range of a consumer's is longer than its prefetch can be.
fn tokens_in(range: TokenRange) -> impl Iterator<Item = Token> {
    let TokenRange { lease, first_offset, count } = range;
    let token = move |n| Token { lease, offset: first_offset.wrapping_add(n) };
    (0..count.min(MAX_PREFETCH).into()).map(token)
}

/// What has come for the application.
pub(super) enum Arrival {
    Batch(DeliveryBatch),
    Gap(Gap),
}

impl Arrival {
    fn cost(&self) -> usize {
        match self {
            Self::Batch(batch) => ARRIVAL_OVERHEAD_BYTES + batch.packed.len(),
            Self::Gap(_) => ARRIVAL_OVERHEAD_BYTES,
        }
    }

    fn tokens(&self) -> Option<TokenRange> {
        match self {
            Self::Batch(batch) => batch.tokens,
            Self::Gap(_) => None,
        }
    }
}

#[derive(Default)]
pub(super) struct State {
    /// The generation of its subscription also numbers the calls.
    pub requests: Requests,
    is_stored: bool,
    /// What the application has not seen, each with the last settle that was answered before it.
    inbox: VecDeque<(Arrival, u64)>,
    inbox_bytes: usize,
    /// What the home has taken back, and may be in the inbox.
    revoked: HashSet<Token>,
    sweep_revoked_at: usize,
    pub returned: Returned,
    /// Counts responses with deliveries.
    pub arrivals: u64,
    /// The tokens of the batches that the application has, oldest first.
    batches: VecDeque<Weak<BatchTokens>>,
    sweep_at: usize,
    /// The application panicked with a delivery in its hands, so the call ends without a quit.
    pub has_crashed: bool,
    pub ended: Option<Error>,
    /// The request side of the call, while it has nothing to write.
    pub writer: Option<Waker>,
    pub is_paused: bool,
}

impl State {
    pub fn new(subscribe: Subscribe, is_stored: bool) -> Self {
        let mut state = Self { is_stored, ..Self::default() };
        state.requests.wants.subscribe = subscribe;
        state
    }

    /// The first request of a new call. The settles and the pull follow it.
    pub fn declare(&mut self) -> Subscribe {
        let mut held = Vec::new();
        if self.is_stored {
            let settling = self.requests.wants.settles().iter().flat_map(|(it, _)| it.given_up());
            held.extend(settling.copied().chain(self.unseen()));
            // An application may keep deliveries that timed out long ago; the newest count.
            for batch in self.batches.iter().rev().filter_map(Weak::upgrade) {
                batch.held().for_each(|token| token.push_onto(&mut held));
            }
            held.truncate(2 * MAX_PREFETCH as usize);
        }
        self.requests.wants.subscribe.generation += 1;
        self.requests.wants.declare(held)
    }

    /// The broker tells a reader itself whether that has missed anything.
    pub fn reconnected(&mut self, cause: &Error) {
        if !self.is_stored && self.requests.wants.subscribe.start.is_none() {
            let detail = format!("subscribed again after losing the connection: {cause}");
            self.push(Arrival::Gap(Gap { reason: GapReason::Reconnected, detail }));
        }
    }

    pub fn write(&mut self) -> Option<ConsumeRequest> {
        let may_pull = !self.is_pulling() || self.wants_delivery();
        self.requests.wants.next_request(may_pull)
    }

    /// Answers never wait behind deliveries. The prefetch bounds what is read for their sake.
    pub fn should_read(&self) -> bool {
        let limit = if self.is_stored { STORED_READ_AHEAD_BYTES } else { LIVE_READ_AHEAD_BYTES };
        self.inbox_bytes < limit || !self.requests.wants.settles().is_empty()
    }

    pub fn read(&mut self, response: ConsumeResponse) {
        self.requests.wants.follow(&response);
        self.arrivals += u64::from(!response.batches.is_empty());
        for batch in response.batches {
            if self.requests.wants.pulls() && self.is_stored && !self.wants_delivery() {
                // It used up the broker's copy of the pull, if there is a pull.
                if self.is_pulling() {
                    self.requests.wants.set_pull(self.requests.wants.pull());
                }
                self.requests.release(batch.tokens.into_iter().collect());
            } else {
                self.push(Arrival::Batch(batch));
                self.requests.wants.end_pull();
            }
        }
        if !response.revoked.is_empty() {
            self.revoke(response.revoked);
        }
        if let Some(gap) = response.gap {
            self.push(Arrival::Gap(Gap::from_wire(gap)));
        }
        if let Some(settled) = response.settled {
            // A live token ends with its connection, and no message depends on it.
            let stale = if self.is_stored { settled.stale } else { 0 };
            self.requests.answer(Settled { stale, ..settled });
        }
        let wants = &mut self.requests.wants;
        if response.drained.is_some_and(|it| it.id == wants.pull().id && wants.is_pull_written()) {
            wants.end_pull();
        }
    }

    fn unseen(&self) -> impl Iterator<Item = TokenRange> {
        self.inbox.iter().filter_map(|(arrival, _)| arrival.tokens())
    }

    pub fn has_unseen(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Marks what the application has not seen: the rest of the newest batch now, and the inbox's
    /// batches as they are taken.
    fn revoke(&mut self, ranges: Vec<TokenRange>) {
        let newest = self.batches.back().and_then(Weak::upgrade);
        for token in ranges.into_iter().flat_map(tokens_in) {
            newest.iter().for_each(|batch| batch.revoke(token));
            self.revoked.extend(self.has_unseen().then_some(token));
        }
        if self.revoked.len() > self.sweep_revoked_at + REVOKED_SLACK {
            let unseen = self.unseen().flat_map(tokens_in);
            self.revoked = unseen.filter(|token| self.revoked.contains(token)).collect();
            self.sweep_revoked_at = 2 * self.revoked.len();
        }
    }

    /// A gap straight after one that the application has yet to see joins it. A reconnect is the
    /// reason that counts most.
    fn push(&mut self, arrival: Arrival) {
        if let (Some((Arrival::Gap(last), _)), Arrival::Gap(gap)) =
            (self.inbox.back_mut(), &arrival)
        {
            if gap.reason == GapReason::Reconnected {
                last.clone_from(gap);
            }
            return;
        }
        self.inbox_bytes += arrival.cost();
        self.inbox.push_back((arrival, self.requests.answered_id()));
    }

    pub fn take(&mut self) -> Option<Arrival> {
        let (arrival, answered) = self.inbox.pop_front()?;
        self.inbox_bytes -= arrival.cost();
        self.returned.forget_up_to(answered);
        Some(arrival)
    }

    pub fn put_back(&mut self, batch: DeliveryBatch) {
        let arrival = Arrival::Batch(batch);
        self.inbox_bytes += arrival.cost();
        self.inbox.push_front((arrival, 0));
    }

    /// Counts a batch as held, for as long as the application has it.
    pub fn track(&mut self, batch: &Arc<BatchTokens>) {
        if !self.is_stored {
            return;
        }
        if !self.revoked.is_empty() {
            tokens_in(batch.range)
                .filter(|it| self.revoked.remove(it))
                .for_each(|it| batch.revoke(it));
        }
        if self.batches.len() >= self.sweep_at {
            self.batches.retain(|it| it.upgrade().is_some_and(|it| it.held().next().is_some()));
            self.sweep_at = 2 * self.batches.len() + 16;
        }
        self.batches.push_back(Arc::downgrade(batch));
    }

    fn pull(&mut self, count: u32, no_wait: bool) {
        let id = self.requests.wants.pull().id + 1;
        self.requests.wants.set_pull(Pull { id, count, no_wait, waits_until_ms: 0 });
    }

    pub fn is_pulling(&self) -> bool {
        self.requests.wants.pull().count > 0
    }

    /// What comes before a release is answered may be later than what was released.
    fn wants_delivery(&self) -> bool {
        self.is_pulling() && !self.requests.is_releasing()
    }

    pub fn begin_receive(&mut self, no_wait: bool) {
        if self.requests.wants.pulls() && self.inbox.is_empty() {
            self.pull(1, no_wait);
        }
    }

    /// Withdraws a pull that was not served, and releases what came too late for it.
    pub fn end_receive(&mut self) {
        if self.is_pulling() {
            self.pull(0, false);
        }
        if self.requests.wants.pulls() {
            self.release_unseen();
        }
    }

    fn release_unseen(&mut self) {
        if self.is_stored && !self.inbox.is_empty() {
            let ranges = self.unseen().collect();
            self.inbox.clear();
            self.inbox_bytes = 0;
            self.requests.release(ranges);
        }
    }

    /// Its answer comes after all that the home has sent so far.
    pub fn barrier(&mut self) -> SharedOutcome {
        self.requests.settle_ranges(Action::Extend, Vec::new())
    }

    pub fn quit(&mut self) {
        self.release_unseen();
        self.requests.wants.quit();
    }

    /// The home gives a stored consumer's deliveries to others, so those are not handed out.
    pub fn end(&mut self, error: Error) {
        self.release_unseen();
        self.requests.abandon(&error);
        self.ended.get_or_insert(error);
    }
}

#[cfg(test)]
#[path = "state_tests.rs"]
mod tests;
