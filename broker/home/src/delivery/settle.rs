//! What becomes of deliveries: acknowledged, given back or failed.

use spanmq_api::{
    checks::hold_ms,
    internal::v1::{Failed, Revoked, record::Change, to_relay::Answer},
    v1::{Action, Settle, Settled, TokenRange},
};
use spanmq_store::StoreError;

use super::{
    desk::{ConsumerId, NOBODY},
    holds::{Hold, NEVER, Slip},
};
use crate::{
    Counted, Fault, GRACE_MS, Home, Route, Timer,
    lease::{Lease, span_of},
    offsets::{Span, length},
    parcel::{Parcel, runs_by},
    state::{MAX_RUN, Queue, saved_span},
    trace_step::TraceStep,
};

#[derive(Clone, Copy)]
pub enum Fate {
    Acknowledged,
    /// Back in its place at once, at no cost. `seen` marks the next delivery as a redelivery.
    Returned {
        seen: bool,
    },
    /// Back at once, at no cost, to go out alone.
    Suspected,
    Failed(Cause),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Nacked,
    Rejected,
    TimedOut,
    Vanished,
}

impl Cause {
    /// As a dead letter gives it.
    fn reason(self) -> &'static str {
        match self {
            Self::Nacked => "nacked",
            Self::Rejected => "rejected",
            Self::TimedOut => "ack-timeout",
            Self::Vanished => "consumer-lost",
        }
    }
}

/// What a settlement asks for.
#[derive(Clone, Copy)]
pub enum Wish {
    End(Fate),
    Extend { hold_ms: Option<u64> },
}

impl From<Fate> for TraceStep {
    fn from(fate: Fate) -> Self {
        match fate {
            Fate::Acknowledged => Self::Acknowledged,
            Fate::Returned { .. } => Self::Released,
            Fate::Suspected => Self::Suspected,
            Fate::Failed(Cause::Nacked) => Self::Nacked,
            Fate::Failed(Cause::Rejected) => Self::Rejected,
            Fate::Failed(Cause::TimedOut) => Self::TimedOut,
            Fate::Failed(Cause::Vanished) => Self::Abandoned,
        }
    }
}

impl Home {
    /// The queue that a token is from, if this home serves that.
    pub(crate) fn queue_of(&self, range: &TokenRange) -> Option<u32> {
        self.number_of(Lease(range.lease)).filter(|id| self.is_served(*id))
    }

    /// Whether a token is from a queue that was here, and has moved or is moving.
    pub(crate) fn has_left(&self, range: &TokenRange) -> bool {
        let is_stopped = |queue: &Queue| queue.desk.custody.is_some();
        let number = self.number_of(Lease(range.lease));
        number.is_some_and(|id| id == 0 || self.state.queues.get(&id).is_some_and(is_stopped))
    }

    fn number_of(&self, lease: Lease) -> Option<u32> {
        let alias = self.state.aliases.get(&lease.origin()).map(|alias| alias.queue);
        alias.or((lease.home() == self.policy.me && lease.queue() != 0).then(|| lease.queue()))
    }

    pub(crate) fn new_hold(
        &self,
        parcel: &Parcel,
        span: Span,
        lease: Lease,
        consumer: ConsumerId,
    ) -> Hold {
        let facts = span.clone().map(|offset| parcel.facts(offset));
        let timeout_ms = self.policy.settings(&parcel.destination).ack_timeout_ms;
        let ids = parcel.ids(&span);
        Hold {
            start: span.start,
            id: (ids.series, ids.first),
            slips: facts.map(|facts| Slip { bytes: facts.bytes, key: facts.key }).collect(),
            lease,
            consumer,
            serial: 0,
            timed_in_turn: true,
            timeout_ms,
            deadline_ms: NEVER,
            destination: parcel.destination.clone(),
        }
    }

    /// The caller has told the keys.
    pub(crate) fn hold(&mut self, id: u32, hold: Hold) {
        self.effects.count(&hold.destination, Counted::Dispatched, length(&hold.span()));
        let queue = self.queue(id);
        queue.backlog.make_unready(hold.span());
        queue.desk.unclaimed.remove(hold.span());
        self.put_hold(id, hold);
    }

    fn put_hold(&mut self, id: u32, hold: Hold) {
        let suspects = self.queue(id).backlog.suspects();
        let has_suspect = suspects.is_some_and(|all| all.first(hold.span()).is_some());
        if let Some(consumer) = self.consumers.by_id.get_mut(&hold.consumer) {
            consumer.held.insert(hold.span());
            consumer.holds_suspect |= has_suspect;
        }
        self.queue(id).desk.holds.insert(hold);
    }

    /// Takes holds from their consumers, and tells those other than `asker`.
    pub(crate) fn unhold(
        &mut self,
        queue: u32,
        span: Span,
        chosen: impl Fn(&Hold) -> bool,
        asker: Option<ConsumerId>,
    ) -> Vec<Hold> {
        let holds = self.queue(queue).desk.holds.cut(span, chosen);
        for hold in &holds {
            let Some(consumer) = self.consumers.by_id.get_mut(&hold.consumer) else { continue };
            consumer.held.remove(hold.span());
            consumer.holds_suspect &= !consumer.held.is_empty();
            if consumer.gone && consumer.held.is_empty() {
                self.timers.set(Timer::Consumer(hold.consumer), self.now_ms);
            }
            if let Some(link) = consumer.link.as_ref().filter(|_| asker != Some(hold.consumer)) {
                let ranges = vec![hold.lease.range(&hold.span())];
                self.effects.tell(link.route, Answer::Revoked(Revoked { ranges }));
            }
            self.credit_changed(hold.consumer);
        }
        self.stirred.insert(queue);
        holds
    }

    /// Honours tokens from before a restart, for messages that have not gone out since.
    pub(crate) fn claim(&mut self, id: u32, range: &TokenRange) -> Result<(), StoreError> {
        let lease = Lease(range.lease);
        let is_of_this_run =
            (lease.home(), lease.queue()) == (self.policy.me, id) && lease.is_from(self.state.boot);
        while !is_of_this_run
            && let Some(run) = self.queue(id).desk.unclaimed.first_run(span_of(range), MAX_RUN)
        {
            let (parcel, run) = self.read(id, run)?;
            let mut hold = self.new_hold(&parcel, run, lease, NOBODY);
            hold.keep_until(self.now_ms + GRACE_MS);
            self.hold_again(id, hold);
        }
        Ok(())
    }

    /// For what an earlier run or another home has delivered.
    pub(crate) fn hold_again(&mut self, id: u32, hold: Hold) {
        for (offset, key) in hold.keys() {
            self.queue(id).desk.keys.take(key, offset, (hold.consumer, 1));
        }
        self.hold(id, hold);
        self.stirred.insert(id);
    }

    /// Gives a consumer the deliveries that it declares, and returns those that are stale.
    pub(crate) fn adopt(
        &mut self,
        id: u32,
        (consumer, key_window): (ConsumerId, u32),
        declared: &[TokenRange],
    ) -> Result<Vec<TokenRange>, StoreError> {
        let mut stale = Vec::new();
        for range in declared {
            if self.queue_of(range) != Some(id) {
                stale.push(*range);
                continue;
            }
            self.claim(id, range)?;
            let (lease, mut rest) = (Lease(range.lease), span_of(range));
            for mut hold in
                self.unhold(id, rest.clone(), |hold| hold.lease == lease, Some(consumer))
            {
                stale.push(lease.range(&(rest.start..hold.start)));
                rest.start = hold.span().end;
                if hold.consumer == NOBODY {
                    (hold.timed_in_turn, hold.deadline_ms) = (true, NEVER);
                }
                hold.consumer = consumer;
                let keys = &mut self.queue(id).desk.keys;
                hold.keys().for_each(|(_, key)| keys.hand_over(key, (consumer, key_window)));
                self.put_hold(id, hold);
            }
            stale.push(lease.range(&rest));
        }
        stale.retain(|range| range.count > 0);
        Ok(stale)
    }

    pub(crate) fn settle(
        &mut self,
        route: Route,
        settle: &Settle,
        account: &str,
    ) -> Result<Answer, Fault> {
        let asker = self.consumers.at(route);
        // A stream has shown its grant for its own queue, and for no other.
        let only = asker.filter(|_| self.policy.access.is_some()).map(|id| self.consumer(id).queue);
        if asker.is_none() {
            if settle.ranges.iter().any(|range| self.has_left(range)) {
                return Err(Fault::Moving);
            }
            self.check_may_settle(self.grants_of(account)?.as_ref(), &settle.ranges)?;
        }
        let wish = match Action::try_from(settle.action) {
            Ok(Action::Ack) => Wish::End(Fate::Acknowledged),
            Ok(Action::Nack) => Wish::End(Fate::Failed(Cause::Nacked)),
            Ok(Action::Reject) => Wish::End(Fate::Failed(Cause::Rejected)),
            // The caller of a unary receive has seen what it releases.
            Ok(Action::Release) => Wish::End(Fate::Returned { seen: asker.is_none() }),
            // The relay has checked the time.
            Ok(Action::Extend) | Err(_) => {
                Wish::Extend { hold_ms: hold_ms(settle.hold).ok().flatten() }
            }
        };
        if let Some(asker) = asker {
            self.heard_from(asker);
        }
        let mut stale = 0;
        for range in &settle.ranges {
            if only.is_some() && self.queue_of(range) != only {
                stale += u64::from(range.count);
                continue;
            }
            let settled = self.settle_range(range, wish, asker)?;
            stale += match (wish, self.queue_of(range)) {
                // The first try may have done it. Only a message that is still here shows otherwise.
                (Wish::End(Fate::Acknowledged), Some(id)) if settle.resent => {
                    self.queue(id).backlog.live.runs(span_of(range)).map(|run| length(&run)).sum()
                }
                (Wish::End(_), Some(_)) if settle.resent => 0,
                _ => u64::from(range.count) - settled,
            };
        }
        Ok(Answer::Settled(Settled { id: settle.id, stale: stale.try_into().unwrap_or(u32::MAX) }))
    }

    /// Counts the tokens that were valid.
    pub(crate) fn settle_range(
        &mut self,
        range: &TokenRange,
        wish: Wish,
        asker: Option<ConsumerId>,
    ) -> Result<u64, StoreError> {
        let Some(id) = self.queue_of(range) else { return Ok(0) };
        self.claim(id, range)?;
        let valid = |hold: &Hold| hold.lease == Lease(range.lease);
        let holds = match wish {
            Wish::End(_) => self.unhold(id, span_of(range), valid, asker),
            Wish::Extend { .. } => self.queue(id).desk.holds.cut(span_of(range), valid),
        };
        let mut settled = 0;
        for mut hold in holds {
            settled += length(&hold.span());
            if asker != Some(hold.consumer) {
                self.heard_from(hold.consumer);
            }
            match wish {
                Wish::End(fate) => self.conclude(id, hold, fate)?,
                Wish::Extend { hold_ms } => {
                    hold.extend(hold_ms, self.now_ms);
                    self.queue(id).desk.holds.insert(hold);
                }
            }
        }
        self.stirred.insert(id);
        Ok(settled)
    }

    pub(crate) fn conclude_all(
        &mut self,
        id: u32,
        holds: Vec<Hold>,
        fate: Fate,
    ) -> Result<(), StoreError> {
        holds.into_iter().try_for_each(|hold| self.conclude(id, hold, fate))
    }

    /// For a hold that has been taken from its consumer.
    pub(crate) fn conclude(&mut self, id: u32, hold: Hold, fate: Fate) -> Result<(), StoreError> {
        let (span, now_ms) = (hold.span(), self.now_ms);
        self.effects.trace(&hold.destination, fate.into(), hold.ids());
        let (acknowledged, desk) = (matches!(fate, Fate::Acknowledged), &mut self.queue(id).desk);
        match acknowledged {
            true => desk.acknowledged_at_ms = now_ms,
            false => desk.returns.note(hold.lease, span.clone()),
        }
        match fate {
            Fate::Acknowledged => self.remove(id, &span, hold.bytes(&span)),
            Fate::Returned { seen } => {
                let backlog = &mut self.queue(id).backlog;
                backlog.make_ready(span.clone());
                if seen {
                    backlog.seen.insert(span.clone());
                }
            }
            Fate::Suspected => self.suspect(id, span.clone()),
            Fate::Failed(cause) => self.fail(id, &hold, cause)?,
        }
        let queue = self.queue(id);
        for (offset, key) in hold.keys() {
            if !acknowledged && queue.backlog.live.contains(offset) {
                queue.desk.keys.wait(key, offset);
            }
            queue.desk.keys.put_down(key, &mut queue.backlog);
        }
        let what = if acknowledged { Counted::Acknowledged } else { Counted::Returned };
        self.effects.count(&hold.destination, what, length(&span));
        Ok(())
    }

    fn suspect(&mut self, queue: u32, span: Span) {
        let backlog = &self.queue(queue).backlog;
        for (run, failures) in runs_by(span, |offset| backlog.failures(offset)).collect::<Vec<_>>()
        {
            let span = saved_span(&run);
            self.record(Change::Failed(Failed { queue, span, failures, due_ms: 0, suspect: true }));
        }
    }

    fn fail(&mut self, queue: u32, hold: &Hold, cause: Cause) -> Result<(), StoreError> {
        let settings = self.policy.settings(&hold.destination);
        let backlog = &self.queue(queue).backlog;
        let runs = runs_by(hold.span(), |offset| backlog.failures(offset).saturating_add(1));
        for (run, failures) in runs.collect::<Vec<_>>() {
            let mut staying = vec![run.clone()];
            if cause == Cause::Rejected || (1..=failures).contains(&settings.max_deliveries) {
                staying = self.dead_letter(queue, run, failures, cause.reason())?;
            }
            // After a consumer's death the message has waited out the grace already.
            let due_ms = match settings.backoff_ms(failures) {
                backoff_ms @ 1.. if cause != Cause::Vanished => {
                    self.wall_ms().saturating_add(backoff_ms)
                }
                _ => 0,
            };
            for span in &staying {
                self.record(Change::Failed(Failed {
                    queue,
                    span: saved_span(span),
                    failures,
                    due_ms,
                    suspect: false,
                }));
            }
        }
        Ok(())
    }
}
