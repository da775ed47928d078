//! Puts off the part of a change of homes that needs a site which is not there, so that the rest
//! need not wait for it.

use std::collections::BTreeSet;

use spanmq_api::internal::{
    Homes,
    v1::{Handover, HomeMap, HomeRule, Plan},
};

use super::History;

/// The brokers of sites that are away, removed or yet to join. That may last for weeks.
pub(super) fn missing(plan: &Plan, history: &History) -> BTreeSet<u32> {
    let remote = plan.brokers.iter().filter(|it| !it.site.is_empty() && !it.forgotten);
    let missing = remote.filter(|it| {
        let is_gone = it.store.is_none() || history.assessment.absent.contains(&it.name);
        plan.is_removed(&it.site) || is_gone && history.report(&it.name).is_none()
    });
    missing.map(|it| it.id).collect()
}

pub(super) fn needs(handovers: &[Handover], missing: &BTreeSet<u32>) -> bool {
    handovers.iter().any(|it| missing.contains(&it.source) || missing.contains(&it.target))
}

/// Homes on the way from `current` to `goal` that can be had without the `missing` brokers: a rule
/// that names one of those, before or after, stays as it is. `None` if there is no such step.
pub(super) fn step(current: &HomeMap, goal: &HomeMap, missing: &BTreeSet<u32>) -> Option<HomeMap> {
    if missing.is_empty() || current == goal {
        return None;
    }
    let is_stuck = |it: &HomeRule| it.homes.iter().chain([&it.home]).any(|it| missing.contains(it));
    let same_in = |map: &'_ HomeMap, rule: &HomeRule| {
        map.rules.iter().find(|it| it.pattern == rule.pattern).cloned()
    };
    let dropped = current.rules.iter().filter(|it| is_stuck(it) && same_in(goal, it).is_none());
    let kept = goal.rules.iter().filter_map(|rule| match same_in(current, rule) {
        before if is_stuck(rule) || before.as_ref().is_some_and(is_stuck) => before,
        _ => Some(rule.clone()),
    });
    let is_default_stuck = [current, goal].iter().any(|it| missing.contains(&it.default_home));
    let step = HomeMap {
        rules: dropped.cloned().chain(kept).collect(),
        default_home: if is_default_stuck { current.default_home } else { goal.default_home },
        partitioning: goal.partitioning.clone(),
    };
    // Rules that overlap can defeat that, and then the whole change waits.
    let handovers = |to| Homes::new(Some(current)).handovers(&Homes::new(Some(to)));
    let (some, all) = (handovers(&step), handovers(goal));
    let is_part = !some.is_empty() && some.iter().all(|it| all.contains(it));
    (is_part && needs(&all, missing) && !needs(&some, missing)).then_some(step)
}
