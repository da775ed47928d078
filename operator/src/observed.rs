//! What the brokers of one network have reported, and what follows from it.

use std::{collections::BTreeMap, sync::Arc};

use spanmq_api::{
    internal::v1::{Link, Plan},
    v1::Counters,
};

use crate::planner::{History, broker_name};

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The plan that was last handed out.
    pub sent: Option<Arc<Plan>>,
    /// The brokers that are attached, by name.
    pub brokers: BTreeMap<String, Attached>,
}

/// One broker's latest report.
#[derive(Clone, Debug, Default)]
pub struct Attached {
    /// Tells this control stream from the broker's earlier ones.
    pub(crate) stream: u64,
    pub incarnation: u64,
    /// The plan that it came with, until it takes a newer one.
    pub brought: Option<Arc<Plan>>,
    pub epoch: u64,
    pub bridges_up: Vec<u32>,
    pub reachable: u32,
    pub counters: Counters,
}

impl Observed {
    pub fn history<'a>(&'a self, saved: Option<&'a Plan>) -> History<'a> {
        let brought = self.brokers.values().filter_map(|broker| broker.brought.as_deref());
        History {
            saved,
            in_force: brought.chain(self.sent.as_deref()).collect(),
            highest_epoch: self.brokers.values().map(|broker| broker.epoch).max().unwrap_or(0),
        }
    }

    /// Whether both ends say that the bridge is up.
    pub fn is_up(&self, plan: &Plan, bridge: &Link) -> bool {
        let sees = |id, peer| {
            let broker = broker_name(plan, id).and_then(|name| self.brokers.get(name));
            broker.is_some_and(|broker| broker.bridges_up.contains(&peer))
        };
        sees(bridge.from, bridge.to) && sees(bridge.to, bridge.from)
    }

    /// Whether the broker is attached and runs `plan`.
    pub fn is_current(&self, plan: &Plan, name: &str) -> bool {
        self.brokers.get(name).is_some_and(|broker| broker.epoch == plan.epoch)
    }

    /// Whether every broker runs `plan`, has its bridges up and reaches all the others.
    pub fn is_settled(&self, plan: &Plan) -> bool {
        let reaches_all = |broker: &Attached| broker.reachable as usize + 1 == plan.brokers.len();
        plan.brokers.iter().all(|broker| self.is_current(plan, &broker.name))
            && self.brokers.values().all(reaches_all)
            && plan.bridges.iter().all(|bridge| self.is_up(plan, bridge))
    }
}
