//! Transactions: acknowledgements and messages that are logged together or not at all.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Reason,
    internal::v1::{Done, Transaction, WhenFull, record::Change, to_relay::Answer},
    v1::TokenRange,
};
use xxhash_rust::xxh3::xxh3_128;

use super::settle::{Fate, Wish};
use crate::{
    checks::invalid,
    home::{
        Fault, Home,
        lease::{Lease, span_of},
        offsets::{Offsets, length},
        parcel::Parcel,
        publishing::storing::Target,
        state::remembered,
        upkeep::RESEND_MS,
    },
    store::{Log, Room},
};

/// Stands for all outboxes, which share one limit.
const OUTBOXES: u32 = 0;

impl<L: Log> Home<L> {
    pub(in crate::home) fn commit(
        &mut self,
        transaction: Transaction,
        account: &str,
    ) -> Result<Answer, Fault> {
        let id = xxh3_128(transaction.id.as_bytes());
        if let Some(outcome) = self.state.commits.get(id, self.state.uptime_ms) {
            return Ok(
                outcome.map_or_else(|it| Answer::Refusal(it.clone()), |()| Answer::Done(Done {}))
            );
        }
        // Only the home that a repeat would reach may decide it.
        match (transaction.acknowledged.first(), transaction.batches.first()) {
            (Some(tokens), _) if self.has_left(tokens) => return Err(Fault::Moving),
            (None, Some(batch)) if batch.destination.parse().is_ok_and(|to| !self.serves(&to)) => {
                return Err(Fault::Moving);
            }
            _ => {}
        }
        if self.state.commits.is_full() {
            return Err(self.unavailable("remembers as many commits as it can").into());
        }
        let refusal = match self.try_commit(transaction, account) {
            Ok(()) => None,
            Err(Fault::Refused(error)) if error.reason() != Reason::Unavailable => {
                Some(error.into())
            }
            Err(fault) => return Err(fault),
        };
        let until_ms = self.state.uptime_ms + RESEND_MS;
        self.record(Change::Commits(remembered([id], until_ms, refusal.clone())));
        Ok(refusal.map_or(Answer::Done(Done {}), Answer::Refusal))
    }

    fn try_commit(&mut self, mut transaction: Transaction, account: &str) -> Result<(), Fault> {
        if let Some(grants) = self.grants_of(account)? {
            self.check_may_settle(Some(&grants), &transaction.acknowledged)?;
            for batch in &mut transaction.batches {
                let to = batch.destination.parse()?;
                grants.check_publish(&to)?;
                let screened = grants.screen(&to, &mut batch.packed);
                batch.packed = screened.refusal.map_or(Ok(screened.packed), Err)?;
            }
        }
        let freed = self.check_tokens(&transaction.acknowledged)?;
        let mut publications = Vec::new();
        for batch in transaction.batches {
            let parcel = Parcel::from_batch(batch, 0, String::new());
            let parcel = parcel.ok_or_else(|| invalid("a batch is malformed"))?.sent_by(account);
            let to = &parcel.destination;
            // It must not pass an earlier commit's, which may be on their way since a move.
            let is_posted = !self.serves(to) || self.has_posted(to) || self.fence(to).is_some();
            publications.push((self.target(&parcel, is_posted)?, parcel));
        }
        self.check_room(&publications, &freed)?;

        for range in &transaction.acknowledged {
            self.settle_range(range, Wish::End(Fate::Acknowledged), None)?;
        }
        for (target, parcel) in &publications {
            self.store(target, parcel, parcel.span())?;
        }
        Ok(())
    }

    /// The bytes that acknowledging these would free in each queue, if every token is valid.
    fn check_tokens(&mut self, ranges: &[TokenRange]) -> Result<BTreeMap<u32, u64>, Fault> {
        let (mut freed, mut counted) = (BTreeMap::new(), BTreeMap::<_, Offsets>::new());
        for range in ranges {
            let (span, mut valid) = (span_of(range), 0);
            if let Some(id) = self.queue_of(range) {
                self.claim(id, range)?;
                let holds = self.queue(id).desk.holds.overlapping(span.clone());
                for hold in holds.filter(|hold| hold.lease == Lease(range.lease)) {
                    let part = hold.start.max(span.start)..hold.span().end.min(span.end);
                    let counted = counted.entry(id).or_default();
                    valid += length(&part);
                    if counted.first(part.clone()).is_none() {
                        *freed.entry(id).or_default() += hold.bytes(&part);
                        counted.insert(part);
                    }
                }
            }
            if valid < u64::from(range.count) {
                let message = "a delivery in this commit is no longer held; nothing was done";
                return Err(Error::new(Reason::StaleToken, message).into());
            }
        }
        Ok(freed)
    }

    fn check_room(
        &self,
        publications: &[(Target, Parcel)],
        freed: &BTreeMap<u32, u64>,
    ) -> Result<(), Error> {
        let total = publications.iter().map(|(_, parcel)| parcel.bytes(&parcel.span())).sum();
        let fans_out =
            publications.iter().all(|(_, it)| self.effects.can_fan_out_more(&it.destination));
        match self.log.room(total) {
            _ if total == 0 => return Ok(()),
            Room::Full => return Err(self.disk_full()),
            Room::Enough if fans_out => {}
            Room::Enough | Room::Busy => return Err(self.unavailable("is busy")),
        }
        let mut added = BTreeMap::<u32, u64>::new();
        for (target, parcel) in publications {
            let limited = target.max_bytes < u64::MAX && target.when_full != WhenFull::DropOldest;
            for id in target.queues.iter().filter(|_| limited) {
                let queue = &self.state.queues[id];
                let (id, held) = match target.is_outbox {
                    true => (OUTBOXES, self.held_bytes(target)),
                    false => (*id, queue.backlog.bytes),
                };
                let wanted = parcel.span().filter(|offset| queue.wants(parcel, *offset));
                let added = added.entry(id).or_default();
                *added += wanted.map(|offset| u64::from(parcel.facts(offset).bytes)).sum::<u64>();
                let net = added.saturating_sub(freed.get(&id).copied().unwrap_or(0));
                if net > 0 && held + net > target.max_bytes {
                    return Err(target.full(&parcel.destination));
                }
            }
        }
        Ok(())
    }
}
