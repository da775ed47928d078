//! Takes the homes from where they are to where the manifest has them, one move at a time.

use spanmq_api::internal::{
    Homes,
    v1::{Departing, Handover, HomeMap, Move, Plan, PlannedBroker, Rule},
};

use super::{History, deferral, recount};
use crate::plan::broker_name;

/// Makes `next`, which has the manifest's homes, the plan that follows `latest`.
pub(super) fn advance(next: &mut Plan, latest: &Plan, history: &History) {
    if latest.brokers.is_empty() {
        next.partitioning = recount::partitioning(next.wanted_partitions(), Vec::new());
        return;
    }
    next.partitioning.clone_from(&latest.partitioning);
    let (mut goal, mut current) = (HomeMap::of(next), HomeMap::of(latest));
    let counts = |id: u32| next.brokers.iter().any(|it| it.id == id && has_store(it, history));
    let is_there = |id: u32| next.brokers.iter().any(|it| it.id == id && !it.forgotten);
    let (mut generation, mut moving) = (latest.homes_generation, latest.moving.clone());

    if let Some(change) = moving.as_mut().filter(|it| it.generation == generation) {
        change.handovers.retain(|it| is_there(it.source) && is_there(it.target));
        let has_finished = |id| {
            history.holdings(latest, id).is_some_and(|holdings| holdings.finished == generation)
        };
        if change.handovers.iter().all(|it| has_finished(it.source) && has_finished(it.target)) {
            moving = None;
        }
    }
    if moving.as_ref().is_none_or(|it| it.generation > generation) {
        let prepared = moving.take();
        goal = deferral::step(&current, &goal, &deferral::missing(next, history)).unwrap_or(goal);
        // Counts change by a move of their own, so that no queue is sealed while a backlog is copied.
        let holders = Vec::from_iter(latest.brokers.iter().filter(|it| counts(it.id)));
        if current == goal {
            goal.partitioning = recount::goal(next, latest, &holders, prepared.as_ref(), history);
        }
        if current != goal {
            let mut handovers = Homes::new(Some(&current)).handovers(&Homes::new(Some(&goal)));
            handovers.retain(|it| counts(it.source));
            let still_fits = |it: &Move| {
                it.to.as_ref() == Some(&goal)
                    && handovers.iter().all(|new| it.handovers.contains(new))
            };
            // A new move takes the epoch of its first plan, which no earlier move can have had.
            let fresh = latest.epoch.max(history.highest_epoch).max(generation).saturating_add(1);
            let change = Move {
                generation: prepared.filter(still_fits).map_or(fresh, |it| it.generation),
                to: Some(goal.clone()),
                from: Some(current.clone()),
                handovers,
            };
            if change.handovers.iter().all(|it| is_ready(it, &change, latest, history))
                && recount::is_sealed(&change, latest, &holders, history)
            {
                (generation, current) = (change.generation, goal.clone());
            }
            moving =
                Some(change).filter(|it| !it.handovers.is_empty() || it.generation > generation);
        }
    }
    (next.homes_generation, next.moving) = (generation, moving);
    next.partitioning.clone_from(&current.partitioning);
    if current != HomeMap::of(next) {
        keep_homes(next, current);
    }
}

/// A broker that has never reported a store holds nothing that the network knows of.
pub(super) fn has_store(broker: &PlannedBroker, history: &History) -> bool {
    !broker.forgotten && (broker.store.is_some() || history.report(&broker.name).is_some())
}

/// Whether the source could hand over now with only a short pause.
fn is_ready(handover: &Handover, change: &Move, latest: &Plan, history: &History) -> bool {
    let has_target =
        broker_name(latest, handover.target).and_then(|it| history.report(it)).is_some();
    // Only a broker of the release before reports these, since it cannot divide them.
    let is_whole =
        history.holdings(latest, handover.source).is_some_and(|it| it.spanning.is_none());
    has_target
        && is_whole
        && departing(handover, change, latest, history).is_some_and(|it| it.caught_up)
}

/// What the source last said of a handover.
pub fn departing<'a>(
    handover: &Handover,
    change: &Move,
    plan: &Plan,
    history: &History<'a>,
) -> Option<&'a Departing> {
    let all = &history.holdings(plan, handover.source)?.departing;
    all.iter().find(|it| (it.generation, it.target) == (change.generation, handover.target))
}

/// Gives `plan` the current homes in place of the manifest's. They go into rules of their own, so
/// that the manifest's other settings take effect without waiting for a move.
fn keep_homes(plan: &mut Plan, homes: HomeMap) {
    plan.default_home = homes.default_home;
    plan.rules.iter_mut().for_each(|rule| (rule.home, rule.homes) = (None, Vec::new()));
    let rules = homes.rules.into_iter();
    plan.rules.extend(rules.map(|it| Rule {
        pattern: it.pattern,
        home: Some(it.home),
        homes: it.homes,
        ..Rule::default()
    }));
}
