//! The planner's part in moves and removals, with no manifest and no verdicts. The real one is
//! tested on real processes.

use spanmq_api::internal::{
    Homes,
    v1::{Handover, Holdings, HomeMap, Move, Plan},
};

/// Each broker's holdings and the epoch that they are under, while it is up.
pub type Reports<'a> = &'a mut dyn FnMut(u32) -> Option<(u64, Holdings)>;

/// Starts a move, in place of any that is being prepared. False if one is switching.
pub fn begin(plan: &mut Plan, to: HomeMap) -> bool {
    if plan.moving.as_ref().is_some_and(|it| it.generation == plan.homes_generation) {
        return false;
    }
    let from = HomeMap::of(plan);
    let handovers = Homes::new(Some(&from)).handovers(&Homes::new(Some(&to)));
    plan.epoch += 1;
    plan.moving = Some(Move { generation: plan.epoch, from: Some(from), to: Some(to), handovers });
    true
}

/// Takes the plan one step on, if the reports allow it. The rules' patterns never change.
pub fn advance(plan: &mut Plan, reports: Reports) -> bool {
    let Some(change) = plan.moving.clone() else { return close(plan, reports) };
    let mut holdings = |broker| reports(broker).unwrap_or_default().1;
    if change.generation > plan.homes_generation {
        let is_ready = |it: &Handover| {
            let mut all = holdings(it.source).departing.into_iter();
            all.any(|d| {
                (d.generation, d.target, d.caught_up) == (change.generation, it.target, true)
            })
        };
        if !change.handovers.iter().all(is_ready) {
            return false;
        }
        let to = change.to.unwrap();
        (plan.homes_generation, plan.default_home) = (change.generation, to.default_home);
        for rule in &mut plan.rules {
            rule.home = to.rules.iter().find(|it| it.pattern == rule.pattern).map(|it| it.home);
        }
    } else {
        let mut ends = change.handovers.iter().flat_map(|it| [it.source, it.target]);
        if !ends.all(|broker| holdings(broker).finished == change.generation) {
            return false;
        }
        plan.moving = None;
    }
    plan.epoch += 1;
    true
}

/// The caller rewires a plan that has lost a broker.
fn close(plan: &mut Plan, reports: Reports) -> bool {
    let (homes, epoch) = (HomeMap::of(plan).brokers(), plan.epoch);
    let is_due = |id| !homes.contains(&id);
    let Some(at) = plan.brokers.iter().position(|it| it.leaving && is_due(it.id)) else {
        return false;
    };
    let broker = &mut plan.brokers[at];
    if std::mem::replace(&mut broker.closing, true) {
        if !reports(broker.id).is_some_and(|(under, it)| under == epoch && it.drained) {
            return false;
        }
        plan.brokers.remove(at);
    }
    plan.epoch += 1;
    true
}
