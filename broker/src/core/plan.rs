//! A plan, checked and laid out for one broker's lookups.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination, Pattern,
    internal::{
        PLAN_FORMAT,
        v1::{Link, Plan, Rule},
    },
    limits::{DEFAULT_MAX_BODY_BYTES, MAX_BODY_BYTES, MAX_BROKERS},
};

/// A broker's number in the plan.
pub type BrokerId = u32;

const DEFAULT_SLOW_AFTER_MS: u64 = 2_000;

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

#[derive(Clone, Debug)]
pub struct Wiring {
    plan: Plan,
    me: BrokerId,
    names: BTreeMap<BrokerId, String>,
    next_hops: BTreeMap<BrokerId, BrokerId>,
    rules: Vec<(Pattern, Rule)>,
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
        let names: BTreeMap<_, _> = plan.brokers.iter().map(|b| (b.id, b.name.clone())).collect();
        let ends = plan.bridges.iter().chain(&plan.standby).flat_map(|link| [link.from, link.to]);
        let homes = plan.rules.iter().filter_map(|rule| rule.home).chain([plan.default_home]);
        if let Some(id) = ends.chain(homes).find(|id| !names.contains_key(id)) {
            return Err(PlanError::Malformed(format!("it names an unknown broker {id}")));
        }
        let rules = plan.rules.iter().map(|rule| Ok((rule.pattern.parse()?, rule.clone())));
        let rules = rules
            .collect::<Result<_, spanmq_api::Error>>()
            .map_err(|error| PlanError::Malformed(error.to_string()))?;
        Ok(Self { next_hops: next_hops(&plan.bridges, me), plan, me, names, rules })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn me(&self) -> BrokerId {
        self.me
    }

    /// Every broker, this one included.
    pub fn brokers(&self) -> impl ExactSizeIterator<Item = BrokerId> {
        self.names.keys().copied()
    }

    pub fn contains(&self, broker: BrokerId) -> bool {
        self.names.contains_key(&broker)
    }

    pub fn name(&self, broker: BrokerId) -> &str {
        self.names.get(&broker).map_or("unknown", String::as_str)
    }

    pub fn my_name(&self) -> &str {
        self.name(self.me)
    }

    /// The neighbour on the way to `target`.
    pub fn next_hop(&self, target: BrokerId) -> Option<BrokerId> {
        self.next_hops.get(&target).copied()
    }

    pub fn home_of(&self, destination: &Destination) -> BrokerId {
        self.setting(destination, |rule| rule.home).unwrap_or(self.plan.default_home)
    }

    pub fn stores_and_forwards(&self) -> bool {
        self.is_store_and_forward(self.my_name())
    }

    pub fn is_store_and_forward(&self, name: &str) -> bool {
        self.plan.brokers.iter().any(|b| b.store_and_forward.is_some() && b.name == name)
    }

    pub fn slow_after_ms(&self, destination: &Destination) -> u64 {
        self.setting(destination, |rule| rule.slow_after_ms).unwrap_or(DEFAULT_SLOW_AFTER_MS)
    }

    /// A setting from the first matching rule that has it.
    pub fn setting<T>(&self, to: &Destination, field: impl Fn(&Rule) -> Option<T>) -> Option<T> {
        self.rules.iter().find_map(|(pattern, rule)| field(rule).filter(|_| pattern.matches(to)))
    }

    pub fn max_body_bytes(&self) -> usize {
        match usize::try_from(self.plan.max_body_bytes) {
            Ok(0) => DEFAULT_MAX_BODY_BYTES,
            bytes => bytes.unwrap_or(usize::MAX).min(MAX_BODY_BYTES),
        }
    }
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
    use super::*;
    use crate::sim::plan;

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
            (wiring.home_of(&destination), wiring.slow_after_ms(&destination))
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
