//! The planner's part in moves and removals, with no manifest and no verdicts. The real one is
//! tested on real processes.

use spanmq_api::internal::{
    Homes,
    v1::{
        Handover, Holdings, HomeMap, Move, PartitionRule, Partitioning, Plan, PlannedBroker, Rule,
    },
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

/// Gives a plan a rule for partitions that are in force from the start.
pub fn partition(plan: &mut Plan, pattern: &str, count: u32, homes: &[u32]) {
    let (home, homes, partitions) = (Some(homes[0]), homes.into(), Some(count));
    plan.rules
        .insert(0, Rule { pattern: pattern.into(), home, homes, partitions, ..Rule::default() });
    plan.partitioning = Some(Partitioning { rules: plan.wanted_partitions(), former: Vec::new() });
}

/// Starts the move that gives the rule for `pattern` another count, whatever its queues hold.
pub fn begin_recount(plan: &mut Plan, pattern: &str, count: u32) -> bool {
    let mut to = HomeMap::of(plan);
    let Partitioning { rules, former } = to.partitioning.as_mut().unwrap();
    let rule = rules.iter_mut().find(|it| it.pattern == pattern).unwrap();
    former.push(std::mem::replace(rule, PartitionRule { pattern: pattern.into(), count }));
    plan.rules.iter_mut().find(|it| it.pattern == pattern).unwrap().partitions = Some(count);
    begin(plan, to)
}

/// Calls off a change of count that is being prepared, if a broker has found a queue occupied.
pub fn call_off_if_occupied(plan: &mut Plan, reports: Reports) -> bool {
    let is_occupied = |it: &PlannedBroker| {
        reports(it.id).and_then(|it| it.1.recount).is_some_and(|it| !it.occupied.is_empty())
    };
    let to = plan.moving.as_ref().and_then(|it| it.to.as_ref());
    let must = to.is_some_and(|it| it.partitioning != plan.partitioning)
        && plan.brokers.iter().any(is_occupied);
    if must {
        (plan.moving, plan.epoch) = (None, plan.epoch + 1);
    }
    must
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
        let is_sealed = |it: &PlannedBroker| {
            holdings(it.id).recount.is_some_and(|it| it.sealed == change.generation)
        };
        if to.partitioning != plan.partitioning && !plan.brokers.iter().all(is_sealed) {
            return false;
        }
        plan.partitioning.clone_from(&to.partitioning);
        (plan.homes_generation, plan.default_home) = (change.generation, to.default_home);
        for rule in &mut plan.rules {
            let new = to.rules.iter().find(|it| it.pattern == rule.pattern);
            rule.home = new.map(|it| it.home);
            rule.homes = new.map(|it| it.homes.clone()).unwrap_or_default();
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
