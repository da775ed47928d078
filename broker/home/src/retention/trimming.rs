//! Lets go of retained messages: by age, by bytes, and when no rule retains them any more.

use std::collections::BTreeMap;

use prost::Message;
use spanmq_api::{
    Pattern,
    internal::v1::{Retain, Trimmed, record::Change},
};
use spanmq_state::retention_rules::RECENT;
use spanmq_store::StoreResult;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    batch::IndexedBatch,
    context::{Context, RECHECK_MS, Timer},
    delivery::{Delivery, TRACED_BYTES},
    messages,
    offsets::{Span, length},
    retained::{self, age_rank},
    state::Queue,
    trace_step::TraceStep,
    work::{CLOSE_LOOK, SLICE},
};

/// Messages are let go for their age at most this often.
const AGE_STEP_MS: u64 = 100;
/// Empty stores from earlier homes that a rule keeps. They tell a reader that was away of its gap.
const MAX_EMPTY_STORES: usize = 8;

/// The stores that one rule limits together, oldest first.
pub struct Group {
    pub retain: Option<Retain>,
    pub stores: Vec<u32>,
}

/// Each by its rule's pattern, and by whether it is on request.
pub fn groups(cx: &Context) -> BTreeMap<(Pattern, bool), Group> {
    let mut stores = Vec::from_iter(cx.state.stores().map(|it| (it, retained::limiting(cx, it))));
    stores.sort_by_key(|(it, rule)| {
        (age_rank(it), rule.is_none_or(|rule| rule.pattern == it.pattern))
    });
    let mut groups = BTreeMap::new();
    for (store, rule) in stores {
        let new = Group { retain: rule.and_then(|rule| rule.retain), stores: Vec::new() };
        let pattern = rule.map_or(&store.pattern, |rule| &rule.pattern);
        groups
            .entry((pattern.clone(), store.created.is_on_request))
            .or_insert(new)
            .stores
            .push(store.id());
    }
    groups
}

#[derive(Default)]
pub struct Trimming {
    groups: Vec<Group>,
    /// Of the stores that `groups` was made from. Unset after a new policy.
    pub revision: Option<u64>,
    /// Of the stores at the last look, and when to look again though nothing changes.
    changes: u64,
    due_ms: u64,
    /// The stores whose rules have changed, each with how far it has been checked against them.
    sweeps: BTreeMap<u32, u64>,
}

/// What counts toward `retain.maxBytes`.
fn history_bytes(cx: &Context, id: u32) -> u64 {
    let (backlog, trimmed) = (&cx.state.queues[&id].backlog, &cx.state.retention(id).trimmed);
    let has_any = backlog.live.end() > trimmed.floor;
    if has_any { backlog.bytes.saturating_sub(trimmed.kept_bytes) } else { 0 }
}

/// Whether the plan is older than one that the store has gone by, as a replica's may be.
fn is_plan_behind(cx: &Context, id: u32) -> bool {
    cx.policy.epoch < cx.state.retention(id).trimmed.epoch
}

fn log(cx: &mut Context, queue: u32, change: impl FnOnce(&mut Trimmed)) {
    let before = Trimmed { queue, ..cx.state.retention(queue).trimmed };
    let mut trimmed = before;
    change(&mut trimmed);
    if trimmed != before {
        cx.record(Change::Trimmed(trimmed));
    }
}

fn let_go(cx: &mut Context, id: u32, batch: &IndexedBatch, span: Span) {
    if !span.is_empty() {
        retained::forget_last(cx, id, batch, &span);
        messages::remove(cx, id, &span, batch.bytes(&span));
    }
}

/// In how long to try again, if the next message cannot be read now.
fn pause_ms(cx: &mut Context, id: u32, offset: u64) -> Option<u64> {
    match cx.work.left() {
        0 => Some(0),
        _ => (!messages::fetch(cx, id, offset)).then_some(RECHECK_MS),
    }
}

impl Trimming {
    /// Does a slice of what is due.
    pub fn advance(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
        if cx.state.stores.ids.is_empty() {
            return Ok(());
        }
        if self.revision != Some(cx.state.stores.revision) {
            self.review(cx, delivery);
        } else if self.changes == cx.state.stores.changes && cx.now_ms < self.due_ms {
            cx.timers.advance(Timer::Retention, self.due_ms);
            return Ok(());
        }
        // The wall clock may step, so no wait is long.
        let mut wait_ms = 60_000;
        cx.work.begin_slice();
        for group in &self.groups {
            let Retain { max_age_ms, max_bytes } = group.retain.unwrap_or(RECENT);
            let bytes: u64 = group.stores.iter().map(|id| history_bytes(cx, *id)).sum();
            let mut excess = bytes.saturating_sub(max_bytes.unwrap_or(u64::MAX));
            for &id in &group.stores {
                if !is_plan_behind(cx, id) {
                    wait_ms = wait_ms.min(trim(cx, id, max_age_ms, &mut excess)?);
                }
                // A later store gives up nothing while an earlier one still can.
                excess *= u64::from(history_bytes(cx, id) == 0);
            }
        }
        // So that a busy rule does not starve the others.
        let turn = self.groups.len().min(1);
        self.groups.rotate_left(turn);
        cx.work.begin_slice();
        while let Some(mut entry) = self.sweeps.first_entry() {
            if let Some(ms) = sweep(cx, *entry.key(), entry.get_mut())? {
                wait_ms = wait_ms.min(ms);
                break;
            }
            entry.remove();
        }
        (self.changes, self.due_ms) = (cx.state.stores.changes, cx.now_ms + wait_ms);
        cx.timers.advance(Timer::Retention, self.due_ms);
        Ok(())
    }

    /// Follows a change to the rules, or to which stores there are.
    fn review(&mut self, cx: &mut Context, delivery: &mut Delivery) {
        let (rules, epoch) = (cx.policy.retention.clone(), cx.policy.epoch);
        let sweeps = std::mem::take(&mut self.sweeps);
        let (has_same_rules, mut traced_bytes) = (self.revision.is_some(), TRACED_BYTES);
        for group in groups(cx).into_values() {
            let (limits, mut empty) = (xxh3_64(&group.retain.unwrap_or(RECENT).encode_to_vec()), 0);
            for id in group.stores.into_iter().rev() {
                let (Queue { pattern, backlog, created, .. }, trimmed) =
                    (&*cx.state.queues[&id], cx.state.retention(id).trimmed);
                let is_spent = backlog.live.is_empty() && created.closed_in > 0;
                empty += usize::from(is_spent);
                if is_plan_behind(cx, id) {
                    continue;
                } else if !created.is_on_request && !rules.retains_any(pattern)
                    || is_spent && empty > MAX_EMPTY_STORES
                {
                    delivery.queue(cx, id).trace_unheld(TraceStep::Unretained, &mut traced_bytes);
                    delivery.delete(cx, id);
                    continue;
                } else if created.is_on_request {
                    continue;
                }
                let digest = rules.digest(pattern);
                if trimmed.rules != digest {
                    let from = sweeps.get(&id).filter(|_| has_same_rules);
                    self.sweeps.insert(id, from.copied().unwrap_or(0));
                }
                if (trimmed.rules, trimmed.limits) != (digest, limits) {
                    log(cx, id, |it| (it.limits, it.epoch) = (limits, epoch));
                }
            }
        }
        self.groups = groups(cx).into_values().collect();
        self.revision = Some(cx.state.stores.revision);
    }
}

/// Raises a store's floor past what is too old, and past `excess` bytes. Says in how long there may
/// be more to do.
fn trim(cx: &mut Context, id: u32, max_age_ms: Option<u64>, excess: &mut u64) -> StoreResult<u64> {
    let Trimmed { mut floor, mut passed_ms, .. } = cx.state.retention(id).trimmed;
    let (wall_ms, first_floor, mut kept_bytes) = (cx.wall_ms(), floor, 0);
    let left_ms = |at_ms: u64| {
        max_age_ms.map_or(u64::MAX, |ms| at_ms.saturating_add(ms).saturating_sub(wall_ms))
    };
    let wait_ms = loop {
        let Some(run) = cx.queue(id).backlog.live.first_run(floor..u64::MAX, SLICE) else {
            break u64::MAX;
        };
        let oldest = cx.state.retention(id).oldest.filter(|(offset, _)| *offset == run.start);
        if let Some(ms @ 1..) = oldest.map(|(_, at_ms)| left_ms(at_ms)).filter(|_| *excess == 0) {
            break ms.max(AGE_STEP_MS);
        } else if let Some(ms) = pause_ms(cx, id, run.start) {
            break ms;
        }
        let (batch, mut run) = messages::read(cx, id, run)?;
        let at_ms = batch.record.published_at_ms;
        cx.queue(id).retention.iter_mut().for_each(|it| it.oldest = Some((run.start, at_ms)));
        if left_ms(at_ms) > 0 {
            let is_enough = |end: &u64| batch.bytes(&(run.start..*end)) >= *excess;
            if *excess == 0 {
                continue;
            }
            run.end = (run.start + 1..run.end).find(is_enough).unwrap_or(run.end);
        }
        cx.work.add(CLOSE_LOOK + length(&run) / 4);
        *excess = excess.saturating_sub(batch.bytes(&run));
        (floor, passed_ms) = (run.end, passed_ms.max(at_ms));
        let keeps_last = cx.queue(id).created.is_on_request
            || cx.policy.retention.of(&batch.destination).is_some_and(|it| it.keeps_last);
        // A batch has one topic, so only its last message can be a last value.
        if keeps_last && cx.state.retention(id).lasts.contains(run.end - 1) {
            run.end -= 1;
            kept_bytes += u64::from(batch.info(run.end).bytes);
        }
        let_go(cx, id, &batch, run);
    };
    if floor > first_floor {
        let stamps = cx.state.stores.ids.iter().map(|id| cx.state.retention(*id).trimmed.stamp);
        let stamp = wall_ms.max(stamps.max().unwrap_or(0).saturating_add(1));
        log(cx, id, |it| {
            *it = Trimmed { floor, passed_ms, stamp, kept_bytes: it.kept_bytes + kept_bytes, ..*it }
        });
    }
    Ok(wait_ms)
}

/// Takes out of a store what the rules no longer retain. Until that is done, it says in how long to
/// go on.
fn sweep(cx: &mut Context, id: u32, next: &mut u64) -> StoreResult<Option<u64>> {
    let rules = cx.policy.retention.clone();
    // Where all keep their last value there is nothing to find.
    let is_needed = !rules.keeps_last(&cx.queue(id).pattern).1;
    while let Some(mut run) =
        cx.queue(id).backlog.live.first_run(*next..u64::MAX, SLICE).filter(|_| is_needed)
    {
        if let Some(ms) = pause_ms(cx, id, run.start) {
            return Ok(Some(ms));
        }
        let floor = cx.state.retention(id).trimmed.floor;
        if run.start < floor {
            run.end = run.end.min(floor);
        }
        let (batch, run) = messages::read(cx, id, run)?;
        cx.work.add(CLOSE_LOOK + length(&run) / 4);
        *next = run.end;
        if rules.of(&batch.destination).is_none_or(|it| run.start < floor && !it.keeps_last) {
            messages::trace_after_commit(cx, &batch, &run, TraceStep::Unretained);
            let_go(cx, id, &batch, run);
        }
    }
    let digest = rules.digest(&cx.queue(id).pattern);
    log(cx, id, |it| it.rules = digest);
    Ok(None)
}
