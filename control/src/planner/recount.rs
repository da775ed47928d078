//! Takes the counts of partitions to where the manifest has them, for each queue once it is empty.
//!
//! A queue that still has messages keeps its count by a rule for its own name, so it holds up no
//! other. The change is a move: while that is prepared, every broker that may hold messages seals
//! the queues, and it is decided once all have found them empty.

use std::collections::BTreeSet;

use spanmq_api::{
    Destination, Pattern,
    internal::{
        Counts,
        v1::{HomeMap, Loss, Move, PartitionRule, Partitioning, Plan, PlannedBroker, Recount},
    },
};

use super::History;
use crate::plan::may_hold_messages;

/// With more queues than this to keep their counts, the whole change waits.
const MAX_KEPT: usize = 256;
/// The oldest go first. They matter only for the two hours that resend records last.
const MAX_FORMER: usize = 512;

pub(super) fn partitioning(
    rules: Vec<PartitionRule>,
    former: Vec<PartitionRule>,
) -> Option<Partitioning> {
    Some(Partitioning { rules, former }).filter(|it| *it != Partitioning::default())
}

fn in_force(plan: &Plan) -> &[PartitionRule] {
    plan.partitioning.as_ref().map_or(&[], |it| &it.rules)
}

/// Whether the counts that the manifest asks for are in force.
pub(super) fn is_done(plan: &Plan) -> bool {
    plan.wanted_partitions() == in_force(plan)
}

/// Whether a queue that the pattern matches has yet to get the count that it is to have.
pub fn is_awaited(plan: &Plan, pattern: &str) -> bool {
    let waiting = Counts::new(in_force(plan)).differences(&Counts::new(&plan.wanted_partitions()));
    pattern.parse::<Pattern>().is_ok_and(|pattern| waiting.iter().any(|it| it.overlaps(&pattern)))
}

fn report<'a>(broker: &PlannedBroker, plan: &Plan, history: &History<'a>) -> Option<&'a Recount> {
    history.holdings(plan, broker.id)?.recount.as_ref()
}

/// The counts to move to now. `brokers` are those of `latest` that have a store.
pub(super) fn goal(
    next: &Plan,
    latest: &Plan,
    brokers: &[&PlannedBroker],
    prepared: Option<&Move>,
    history: &History,
) -> Option<Partitioning> {
    let (wanted, stay) = (next.wanted_partitions(), || latest.partitioning.clone());
    let is_away = |it: &&PlannedBroker| {
        history.report(&it.name).is_none() || it.store.is_some_and(|it| it.loss() != Loss::None)
    };
    let mut holders = brokers.iter().copied().filter(|it| may_hold_messages(latest, it));
    // Brokers report on the counts that their plan wants, so they must have seen these.
    if is_done(next) || wanted != latest.wanted_partitions() || holders.any(|it| is_away(&it)) {
        return stay();
    }
    let reports = || brokers.iter().filter_map(|it| report(it, latest, history));
    let names = reports().flat_map(|it| &it.occupied);
    let occupied = BTreeSet::<Destination>::from_iter(names.flat_map(|name| name.parse()));
    if reports().any(|it| it.has_more) || occupied.len() > MAX_KEPT {
        return stay();
    }
    let counts = Counts::new(in_force(latest));
    let is_recount = |it: &&HomeMap| it.partitioning != latest.partitioning;
    if let Some(to) = prepared.and_then(|it| it.to.as_ref()).filter(is_recount) {
        let sealed = Counts::new(to.partition_rules());
        let is_safe = occupied.iter().all(|queue| sealed.of(queue) == counts.of(queue));
        return if is_safe { to.partitioning.clone() } else { stay() };
    }
    // A broker of a release without partitions never gives this report.
    let has_reported = |it: &&PlannedBroker| {
        let is_current = history.report(&it.name).is_some_and(|it| it.epoch == latest.epoch);
        is_away(it) || is_current && report(it, latest, history).is_some()
    };
    let keep = |it: &Destination| PartitionRule { pattern: it.to_string(), count: counts.of(it) };
    let rules = Vec::from_iter(occupied.iter().map(keep).chain(wanted));
    let changed = counts.differences(&Counts::new(&rules));
    let is_idle = rules == in_force(latest) || changed.is_empty() && !occupied.is_empty();
    if is_idle || !brokers.iter().all(has_reported) {
        return stay();
    }
    partitioning(rules, former(latest, &changed))
}

/// The former rules, with those in force that may give a count to something that changes.
fn former(plan: &Plan, changed: &[Pattern]) -> Vec<PartitionRule> {
    let mut former = plan.partitioning.as_ref().map(|it| it.former.clone()).unwrap_or_default();
    let is_touched = |pattern: Pattern| changed.iter().any(|it| it.overlaps(&pattern));
    for rule in
        in_force(plan).iter().filter(|it| it.count > 1 && it.pattern.parse().is_ok_and(is_touched))
    {
        former.retain(|it| it != rule);
        former.push(rule.clone());
    }
    former.split_off(former.len().saturating_sub(MAX_FORMER))
}

/// Whether a move changes no count, or each broker that may hold messages has sealed for it.
pub(super) fn is_sealed(
    change: &Move,
    plan: &Plan,
    brokers: &[&PlannedBroker],
    history: &History,
) -> bool {
    let mut holders = brokers.iter().filter(|it| may_hold_messages(plan, it));
    change.to.as_ref().is_none_or(|to| to.partition_rules() == in_force(plan))
        || holders
            .all(|it| report(it, plan, history).is_some_and(|it| it.sealed == change.generation))
}
