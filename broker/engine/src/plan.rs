//! A plan, checked and laid out for one broker's lookups.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::{
    Pattern,
    internal::{
        PLAN_FORMAT,
        v1::{KnownStore, Link, Move, Plan, PlannedBroker, PlannedReplica},
    },
    limits::MAX_BROKERS,
};
use spanmq_home::{access::Access, policy::Policy};

/// A broker's number in the plan.
pub type BrokerId = u32;

/// Why a plan cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("the plan has format {0} and this build reads up to {PLAN_FORMAT}; upgrade spanmq")]
    NewerFormat(u32),
    #[error("the plan has no broker named {0:?}")]
    NotPlanned(String),
    #[error("the plan is malformed: {0}")]
    Malformed(String),
}

/// One broker's view of the plan: who it is, where the homes are, and the way to each other broker.
#[derive(Clone, Debug)]
pub struct Wiring {
    plan: Plan,
    policy: Policy,
    /// The plan's bridges, until the engine routes around some.
    tree: Vec<Link>,
    next_hops: BTreeMap<BrokerId, BrokerId>,
}

impl Wiring {
    pub fn new(plan: Plan, name: &str) -> Result<Self, PlanError> {
        if plan.format > PLAN_FORMAT {
            return Err(PlanError::NewerFormat(plan.format));
        }
        if plan.brokers.len() > MAX_BROKERS {
            return Err(PlanError::Malformed(format!("it has over {MAX_BROKERS} brokers")));
        }
        let me = plan.brokers.iter().find(|broker| broker.name == name);
        let me = me.ok_or_else(|| PlanError::NotPlanned(name.to_owned()))?.id;
        let policy = Policy::new(&plan, me);
        let ends = dialled(&plan).chain(&plan.standby).flat_map(|link| [link.from, link.to]);
        let homes = plan.rules.iter().flat_map(|rule| rule.all_homes()).chain([plan.default_home]);
        if let Some(id) = ends.chain(homes).find(|id| !policy.contains(*id)) {
            return Err(PlanError::Malformed(format!("it names an unknown broker {id}")));
        }
        // A token has 16 bits for its home, and zero stands for none.
        if let Some(id) = policy.brokers().find(|id| !(1..=u16::MAX.into()).contains(id)) {
            return Err(PlanError::Malformed(format!("broker number {id} is out of range")));
        }
        if let Some(error) =
            plan.rules.iter().find_map(|rule| rule.pattern.parse::<Pattern>().err())
        {
            return Err(PlanError::Malformed(error.to_string()));
        }
        let (next_hops, tree) = (next_hops(&plan.bridges, me), plan.bridges.clone());
        Ok(Self { plan, policy, tree, next_hops })
    }

    pub fn tree(&self) -> &[Link] {
        &self.tree
    }

    /// Says whether the tree has other links now, and not only another order.
    pub(crate) fn reroute(&mut self, tree: Vec<Link>) -> bool {
        let ends = |tree: &[Link]| BTreeSet::from_iter(tree.iter().map(|it| (it.from, it.to)));
        let has_changed = ends(&tree) != ends(&self.tree);
        if has_changed {
            self.next_hops = next_hops(&tree, self.me());
        }
        self.tree = tree;
        has_changed
    }

    /// Whether the operator has found that another broker would serve this one's clients better.
    pub fn is_cut_off(&self) -> bool {
        self.planned().is_some_and(|broker| broker.cut_off)
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Routes by a change of homes that another broker has told of, if the plan is behind.
    pub fn learn(&mut self, change: &Move) {
        self.policy.learn(change);
    }

    /// Whether its clients are to go elsewhere, since it is about to be removed.
    pub fn is_closed(&self) -> bool {
        self.policy.is_leaving && self.policy.is_closing
    }

    /// `None` if anybody may do anything.
    pub fn access(&self) -> Option<&Access> {
        self.policy.access.as_deref()
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn me(&self) -> BrokerId {
        self.policy.me
    }

    /// Every broker, this one included.
    pub fn brokers(&self) -> impl ExactSizeIterator<Item = BrokerId> {
        self.policy.brokers()
    }

    pub fn contains(&self, broker: BrokerId) -> bool {
        self.policy.contains(broker)
    }

    pub fn name(&self, broker: BrokerId) -> &str {
        self.policy.name(broker)
    }

    pub fn my_name(&self) -> &str {
        self.name(self.me())
    }

    /// Empty in the first cluster.
    pub fn my_site(&self) -> &str {
        self.policy.site()
    }

    pub fn named(&self, name: &str) -> Option<&PlannedBroker> {
        self.plan.brokers.iter().find(|broker| broker.name == name)
    }

    fn planned(&self) -> Option<&PlannedBroker> {
        self.plan.brokers.iter().find(|broker| broker.id == self.me())
    }

    /// What the network remembers of this broker's store.
    pub fn known_store(&self) -> Option<KnownStore> {
        self.planned()?.store
    }

    /// This broker's replicas, or none if it has only the first.
    pub fn replicas(&self) -> &[PlannedReplica] {
        self.planned().map_or(&[], |broker| &broker.replicas)
    }

    /// Whether a broker is of another site than this one.
    pub fn is_far(&self, broker: BrokerId) -> bool {
        self.plan.brokers.iter().any(|it| it.id == broker && it.site != self.my_site())
    }

    /// Whether `from` is to dial `to`.
    pub fn dials(&self, from: BrokerId, to: BrokerId) -> bool {
        !self.policy.shuts_out(from, to) && dialled(&self.plan).any(|it| *it == Link { from, to })
    }

    /// The neighbour on the way to `target`.
    pub fn next_hop(&self, target: BrokerId) -> Option<BrokerId> {
        self.next_hops.get(&target).copied()
    }

    pub fn stores_and_forwards(&self) -> bool {
        self.policy.outbox_bytes.is_some()
    }

    /// The memory limit that the manifest gives this broker.
    pub fn memory_bytes(&self) -> Option<usize> {
        self.planned()?.memory_bytes.map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
    }

    pub fn max_body_bytes(&self) -> usize {
        self.policy.max_body_bytes
    }
}

/// The bridges, and the links that are kept ready to take their place.
fn dialled(plan: &Plan) -> impl Iterator<Item = &Link> {
    plan.bridges.iter().chain(&plan.spares).chain(&plan.avoided)
}

/// For each broker that `tree` joins to `from`, the first step towards it.
pub fn next_hops(tree: &[Link], from: BrokerId) -> BTreeMap<BrokerId, BrokerId> {
    let mut neighbours = BTreeMap::<_, Vec<_>>::new();
    for link in tree {
        neighbours.entry(link.from).or_default().push(link.to);
        neighbours.entry(link.to).or_default().push(link.from);
    }
    let mut hops = BTreeMap::new();
    let mut frontier = VecDeque::from([(from, None)]);
    while let Some((broker, first_step)) = frontier.pop_front() {
        for next in neighbours.remove(&broker).unwrap_or_default() {
            if next != from && !hops.contains_key(&next) {
                let step = first_step.unwrap_or(next);
                hops.insert(next, step);
                frontier.push_back((next, Some(step)));
            }
        }
    }
    hops
}

#[cfg(test)]
mod tests {
    use spanmq_api::internal::v1::Rule;

    use super::*;
    use crate::testing::plan;

    #[test]
    fn each_setting_comes_from_the_first_rule_that_has_it() {
        let mut plan = plan(1, &[(1, 2), (3, 2)]);
        plan.rules = vec![
            Rule { pattern: "topic:a.b".into(), slow_after_ms: Some(7), ..Rule::default() },
            Rule { pattern: "topic:a.*".into(), home: Some(3), ..Rule::default() },
            Rule { pattern: "topic:a.>".into(), home: Some(2), ..Rule::default() },
        ];
        let wiring = Wiring::new(plan, "b1").unwrap();
        let settings = |name: &str| {
            let destination = name.parse().unwrap();
            (wiring.policy().home_of(&destination), wiring.policy().slow_after_ms(&destination))
        };
        assert_eq!(settings("topic:a.b"), (3, 7));
        assert_eq!(settings("topic:a.b.c"), (2, 2_000));
        assert_eq!(settings("topic:z"), (1, 2_000));
        assert_eq!([1, 2, 3].map(|id| wiring.next_hop(id)), [None, Some(2), Some(2)]);
    }

    #[test]
    fn an_unusable_plan_is_refused() {
        let good = plan(1, &[(1, 2)]);
        let refusal = |plan, name| Wiring::new(plan, name).unwrap_err().to_string();
        assert!(refusal(good.clone(), "x").contains("no broker named \"x\""));
        assert!(refusal(Plan { format: 99, ..good.clone() }, "b1").contains("format 99"));
        assert!(refusal(Plan { default_home: 9, ..good }, "b1").contains("unknown broker 9"));
    }
}
