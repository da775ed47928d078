//! Transactions: acknowledgements and messages that are logged together or not at all.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Reason,
    checks::invalid,
    internal::v1::{
        ArchiveKind, Committed, Decision, Done, Transaction, WhenFull, record::Change,
        to_relay::Answer,
    },
    partitions,
    v1::{DeliveryBatch, TokenRange},
};
use spanmq_store::{Room, StoreResult};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use super::storing::Target;
use crate::{
    access::Grants,
    archiving::recall::Recall,
    batch::IndexedBatch,
    context::Context,
    delivery::{Delivery, Outcome, Settlement},
    fan_out,
    offsets::{Offsets, length},
    outbox,
    placement::{check_may_settle, has_left, is_sealed, queue_of, serves},
    prefetch::Prefetch,
    request::{RequestError, RequestResult},
    state::{CommitOutcome, RESEND_MS, remembered_commit},
};

/// Stands for all outboxes, which share one limit.
const OUTBOXES: u32 = 0;
const ACKNOWLEDGE: Settlement = Settlement::End(Outcome::Acknowledged);

/// A hash of all that the client asked for, and of nothing that depends on which broker it asked,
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

fn commit_conflict() -> Error {
    let message = "this commit ID was used before, with other tokens or messages; nothing was done";
    Error::new(Reason::CommitConflict, message)
}

/// Whether a commit can run now: the archive has been asked, and there is memory for its outcome.
pub fn is_ready(
    (cx, delivery): (&mut Context, &Delivery),
    it: &Transaction,
    account: &str,
    has_fetched: &mut bool,
) -> StoreResult<bool> {
    let id = xxh3_128(it.id.as_bytes());
    let mut recall = Recall::default().hashes(&cx.state, ArchiveKind::Commits, [id]);
    for batch in it.batches.iter().filter(|_| !cx.state.archive.is_empty()) {
        if let Some(batch) = IndexedBatch::from_delivery(batch.clone(), 0) {
            recall = recall.keys_of(&cx.state, &batch.sent_by(account), 0, true);
        }
    }
    let mut reads = Prefetch::default();
    delivery.read_to_claim(cx, &it.acknowledged, &mut reads);
    for batch in &it.batches {
        if let Ok(to) = batch.destination.parse() {
            for (to, _) in cx.policy.parts_of(&to) {
                delivery.read_to_store(cx, &to, batch.packed.len() as u64, &mut reads);
            }
        }
    }
    Ok(recall.try_now(cx, reads, has_fetched)?
        && (cx.memory.has_room_for_repeats
            || cx.state.commits.get(id, cx.state.uptime_ms).is_some()))
}

/// Each range of tokens with its home, as the relay sees it.
pub fn by_home(me: u32, it: &Transaction) -> impl Iterator<Item = (u32, &TokenRange)> {
    it.homes.iter().copied().chain(std::iter::repeat(me)).zip(&it.acknowledged)
}

/// Only the home that a repeat would reach may decide a commit, and only with its own tokens there.
fn is_elsewhere(cx: &Context, it: &Transaction) -> bool {
    match it.batches.first().filter(|_| it.acknowledged.is_empty() && it.coordinator == 0) {
        _ if ![0, cx.policy.me].contains(&it.coordinator) => true,
        Some(batch) => batch.destination.parse().is_ok_and(|to| {
            !serves(
                cx,
                &partitions::of_first(&batch.packed, &to, cx.policy.partitions(&to), it.spread),
            )
        }),
        None => {
            by_home(cx.policy.me, it).any(|(home, it)| home == cx.policy.me && has_left(cx, it))
        }
    }
}

fn waits_for_recount(cx: &Context, it: &Transaction) -> bool {
    let mut names = it.batches.iter().flat_map(|batch| batch.destination.parse());
    cx.seal.is_some() && names.any(|to| is_sealed(cx, &to))
}

/// Whether a commit that is ready would be carried out here, and is no repeat.
pub fn is_undecided(cx: &Context, it: &Transaction) -> bool {
    let first = cx.state.commits.get(xxh3_128(it.id.as_bytes()), cx.state.uptime_ms);
    first.is_none() && !is_elsewhere(cx, it) && !waits_for_recount(cx, it) && !it.is_id_taken
}

/// What the other homes of a commit have said.
pub struct Ballot {
    /// To be logged if the commit succeeds.
    pub decision: Decision,
    pub objection: Option<RequestError>,
}

/// A commit by an account.
pub struct Commit<'a> {
    pub cx: &'a mut Context,
    pub delivery: &'a mut Delivery,
    pub account: &'a str,
}

impl Commit<'_> {
    /// Carries out the commit, or gives the outcome of its first try.
    pub fn run(&mut self, transaction: Transaction, ballot: Option<Ballot>) -> RequestResult {
        let Self { cx, account, .. } = self;
        let (id, digest) = (xxh3_128(transaction.id.as_bytes()), commit_digest(&transaction));
        let wants_duplicates = transaction.wants_duplicates;
        let answer = |outcome: CommitOutcome| match outcome {
            Ok(bits) if wants_duplicates => {
                Answer::Committed(Committed { duplicates: bits.into() })
            }
            Ok(_) => Answer::Done(Done {}),
            Err(refusal) => Answer::Refusal(refusal),
        };
        if let Some(first) = cx.state.commits.get(id, cx.state.uptime_ms) {
            if !first.is_of(digest) {
                return Err(commit_conflict().into());
            }
            let outcome = first.outcome();
            if outcome.is_ok() && fan_out::may_owe_replies(cx) {
                repeat_replies(cx, transaction.batches, account);
            }
            return Ok(answer(outcome));
        }
        if is_elsewhere(cx, &transaction) || waits_for_recount(cx, &transaction) {
            return Err(RequestError::Moving);
        }
        if transaction.is_id_taken {
            return Err(commit_conflict().into());
        }
        let tried = match ballot {
            Some(ballot) => self.try_own_part(transaction, ballot),
            None => self.try_once(transaction),
        };
        let outcome = match tried {
            Ok(duplicates) => Ok(duplicates),
            Err(RequestError::Refused(error)) if error.reason() != Reason::Unavailable => {
                Err(error.into())
            }
            Err(error) => return Err(error),
        };
        let until_ms = self.cx.state.uptime_ms + RESEND_MS;
        self.cx.record(Change::Commits(remembered_commit(id, digest, until_ms, outcome.clone())));
        Ok(answer(outcome))
    }

    /// Decides a commit whose other homes have voted.
    fn try_own_part(&mut self, mut it: Transaction, ballot: Ballot) -> RequestResult<Vec<u8>> {
        ballot.objection.map_or(Ok(()), Err)?;
        let me = self.cx.policy.me;
        it.acknowledged = by_home(me, &it).filter(|it| it.0 == me).map(|it| *it.1).collect();
        let duplicates = self.try_once(it)?;
        self.cx.record(Change::Decision(ballot.decision));
        Ok(duplicates)
    }

    /// Checks all of it, and then logs it. Returns the duplicates, as the bits of a [`Committed`].
    fn try_once(&mut self, transaction: Transaction) -> RequestResult<Vec<u8>> {
        let Transaction { acknowledged, mut batches, spread, .. } = transaction;
        if let Some(grants) = self.cx.grants_of(self.account)? {
            check_may_settle(self.cx, &grants, &acknowledged)?;
            batches.iter_mut().try_for_each(|batch| screen(&grants, batch))?;
        }
        let freed = self.check_tokens(&acknowledged)?;
        let Self { cx, delivery, account } = self;
        // Each part comes with the place in the commit that its batch's first number has.
        let (mut parts, mut before) = (Vec::new(), 0);
        for batch in batches {
            let batch = IndexedBatch::from_delivery(batch, 0).map(|it| it.sent_by(account));
            let batch = batch.ok_or_else(|| invalid("a batch is malformed"))?;
            let origin = (before, batch.record.first_sequence);
            before += length(&batch.span());
            let shares = match cx.policy.partitions(&batch.destination) {
                1 => vec![batch],
                count => batch.partitioned(count, spread),
            };
            parts.extend(shares.into_iter().map(|share| (share, origin)));
        }
        let mut targets = Vec::new();
        for (batch, _) in &parts {
            let to = &batch.destination;
            // It must not pass an earlier commit's batch, which may be on its way since a move.
            let is_behind = || outbox::waiting(cx, to).is_some() || outbox::fence(cx, to).is_some();
            let is_outbox = !serves(cx, to) || is_behind();
            targets.push(Target::new(cx, batch, is_outbox)?);
        }
        check_room(cx, &targets, &freed)?;

        for range in &acknowledged {
            if let Some(id) = queue_of(cx, range) {
                delivery.queue(cx, id).settle(range, ACKNOWLEDGE, None)?;
            }
        }
        let mut bits = Vec::new();
        for (target, (batch, (before, first))) in targets.iter().zip(&parts) {
            for offset in target.store(cx, delivery, target.batch.span())?.into_iter().flatten() {
                let index = (before + (batch.sequence(offset) - first)) as usize;
                bits.resize(bits.len().max(index / 8 + 1), 0);
                bits[index / 8] |= 1 << (index % 8);
            }
        }
        Ok(bits)
    }

    /// The bytes that acknowledging these would free in each queue, if every token is valid.
    pub fn check_tokens(&mut self, ranges: &[TokenRange]) -> RequestResult<BTreeMap<u32, u64>> {
        let Self { cx, delivery, .. } = self;
        let (mut freed, mut counted) = (BTreeMap::new(), BTreeMap::<_, Offsets>::new());
        for range in ranges {
            let mut valid = 0;
            if let Some(id) = queue_of(cx, range) {
                let counted = counted.entry(id).or_default();
                delivery.queue(cx, id).claim(range)?;
                for (hold, part) in delivery.of(cx.queue(id)).holds.named_by(range) {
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
}

/// Fans out the replies of a commit again, as far as the account may still send them.
fn repeat_replies(cx: &mut Context, batches: Vec<DeliveryBatch>, account: &str) {
    let Ok(grants) = cx.grants_of(account) else { return };
    for mut batch in batches {
        _ = grants.as_ref().map(|grants| screen(grants, &mut batch));
        if let Some(batch) = IndexedBatch::from_delivery(batch, 0) {
            fan_out::repeat_replies(cx, &batch, batch.span());
        }
    }
}

/// Leaves in a batch only what an account may publish, and says why if that is not all of it.
fn screen(grants: &Grants, batch: &mut DeliveryBatch) -> Result<(), Error> {
    let (mut packed, to) = (std::mem::take(&mut batch.packed), batch.destination.parse()?);
    grants.check_publish(&to)?;
    let screened = grants.screen(&to, &mut packed);
    batch.packed = screened.packed;
    screened.refusal.map_or(Ok(()), Err)
}

fn check_room(cx: &Context, targets: &[Target], freed: &BTreeMap<u32, u64>) -> Result<(), Error> {
    let total = targets.iter().map(|target| target.batch.size()).sum();
    let fans_out = targets
        .iter()
        .all(|it| cx.effects.can_fan_out_more(&it.batch.destination, cx.memory.storing_bytes));
    match cx.log.room(total) {
        _ if total == 0 => return Ok(()),
        Room::Full => return Err(cx.disk_full()),
        Room::Enough if fans_out => {}
        Room::Enough | Room::Busy => return Err(cx.unavailable("is busy")),
    }
    let (mut added, mut owned) = (BTreeMap::<u32, u64>::new(), 0);
    for target in targets {
        let (batch, span) = (target.batch, target.batch.span());
        if let Some((_, error)) = target.first_over_quota(cx, span.clone(), &mut owned) {
            return Err(error);
        }
        if let Some(offset) = target.first_too_large(cx, span.clone()) {
            return Err(target.too_small("a message", batch.info(offset).bytes.into()));
        }
        // What drops the oldest always has room, but must not drop a part of this commit.
        let dropping = target.onward.filter(|queue| queue.when_full == WhenFull::DropOldest);
        let onward_bytes = dropping.map_or(u64::MAX, |queue| queue.max_bytes);
        let is_limited = target.max_bytes.min(onward_bytes) < u64::MAX;
        for id in target.queues.iter().filter(|_| is_limited) {
            let bytes = span.clone().map(|offset| target.added_bytes(cx, *id, offset)).sum();
            if bytes > onward_bytes {
                return Err(target.too_small("a commit", bytes));
            }
            let held = target.held_bytes(cx, *id);
            let id = if target.is_outbox { OUTBOXES } else { *id };
            let added = added.entry(id).or_default();
            *added += bytes;
            let net = added.saturating_sub(freed.get(&id).copied().unwrap_or(0));
            let drops = target.when_full == WhenFull::DropOldest;
            if *added > target.max_bytes && (drops || net > 0) {
                return Err(target.too_small("a commit", *added));
            }
            if !drops && net > 0 && held + net > target.max_bytes {
                return Err(target.full());
            }
        }
    }
    Ok(())
}
