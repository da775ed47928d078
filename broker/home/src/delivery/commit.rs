//! Transactions: acknowledgements and messages that are logged together or not at all.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Reason,
    checks::invalid,
    internal::v1::{Committed, Done, Transaction, WhenFull, record::Change, to_relay::Answer},
    v1::TokenRange,
};
use spanmq_store::Room;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use super::settle::{Fate, Wish};
use crate::{
    Fault, Home,
    lease::{Lease, span_of},
    offsets::{Offsets, length},
    parcel::Parcel,
    publishing::storing::Target,
    state::{CommitOutcome, remembered_commit},
    upkeep::RESEND_MS,
};

/// Stands for all outboxes, which share one limit.
const OUTBOXES: u32 = 0;

/// Stands for all that the client asked for, and for nothing that depends on which broker it asked,
/// or when. It is stored, so it must never change. It is never zero.
pub fn commit_digest(transaction: &Transaction) -> u64 {
    let mut digest = 0;
    let mut add = |part: &[u8]| digest = xxh3_64_with_seed(part, digest);
    for range in &transaction.acknowledged {
        let numbers = [range.lease, range.first_offset, range.count.into()];
        add(numbers.map(u64::to_le_bytes).as_flattened());
    }
    for batch in &transaction.batches {
        add(batch.destination.as_bytes());
        add(&batch.packed);
    }
    digest.max(1)
}

pub fn commit_conflict() -> Error {
    let message = "this commit ID was used before, with other tokens or messages; nothing was done";
    Error::new(Reason::CommitConflict, message)
}

impl Home {
    pub(crate) fn commit(
        &mut self,
        transaction: Transaction,
        account: &str,
    ) -> Result<Answer, Fault> {
        let (id, digest) = (xxh3_128(transaction.id.as_bytes()), commit_digest(&transaction));
        let wants_duplicates = transaction.wants_duplicates;
        let answer = |outcome: CommitOutcome| match outcome {
            Ok(bits) if wants_duplicates => {
                Answer::Committed(Committed { duplicates: bits.into() })
            }
            Ok(_) => Answer::Done(Done {}),
            Err(refusal) => Answer::Refusal(refusal),
        };
        if let Some(first) = self.state.commits.get(id, self.state.uptime_ms) {
            if !first.is_of(digest) {
                return Err(commit_conflict().into());
            }
            return Ok(answer(first.outcome()));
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
        let outcome = match self.try_commit(transaction, account) {
            Ok(duplicates) => Ok(duplicates),
            Err(Fault::Refused(error)) if error.reason() != Reason::Unavailable => {
                Err(error.into())
            }
            Err(fault) => return Err(fault),
        };
        let until_ms = self.state.uptime_ms + RESEND_MS;
        self.record(Change::Commits(remembered_commit(id, digest, until_ms, outcome.clone())));
        Ok(answer(outcome))
    }

    /// Returns the duplicates, as the bits of a [`Committed`].
    fn try_commit(
        &mut self,
        mut transaction: Transaction,
        account: &str,
    ) -> Result<Vec<u8>, Fault> {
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
        let (mut bits, mut before) = (Vec::new(), 0);
        for (target, parcel) in &publications {
            for offset in self.store(target, parcel, parcel.span())?.into_iter().flatten() {
                let index = (before + offset) as usize;
                bits.resize(index / 8 + 1, 0);
                bits[index / 8] |= 1 << (index % 8);
            }
            before += length(&parcel.span());
        }
        Ok(bits)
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
            let (to, span) = (&parcel.destination, parcel.span());
            let too_large = self.first_too_large(target, parcel, span.clone());
            if too_large < span.end {
                return Err(target.too_small(
                    to,
                    "a message",
                    parcel.facts(too_large).bytes.into(),
                ));
            }
            // What drops the oldest always has room, but must not drop a part of this commit.
            let dropping = target.onward.filter(|queue| queue.when_full == WhenFull::DropOldest);
            let onward_bytes = dropping.map_or(u64::MAX, |queue| queue.max_bytes);
            let is_limited = target.max_bytes.min(onward_bytes) < u64::MAX;
            for id in target.queues.iter().filter(|_| is_limited) {
                let new =
                    span.clone().filter(|offset| self.would_add(*id, target, parcel, *offset));
                let bytes: u64 = new.map(|offset| u64::from(parcel.facts(offset).bytes)).sum();
                if bytes > onward_bytes {
                    return Err(target.too_small(to, "a commit", bytes));
                }
                let (id, held) = match target.is_outbox {
                    true => (OUTBOXES, self.held_bytes(target)),
                    false => (*id, self.state.queues[id].backlog.bytes),
                };
                let added = added.entry(id).or_default();
                *added += bytes;
                let net = added.saturating_sub(freed.get(&id).copied().unwrap_or(0));
                let drops = target.when_full == WhenFull::DropOldest;
                if *added > target.max_bytes && (drops || net > 0) {
                    return Err(target.too_small(to, "a commit", *added));
                }
                if !drops && net > 0 && held + net > target.max_bytes {
                    return Err(target.full(to));
                }
            }
        }
        Ok(())
    }
}
