//! What the brokers of one network have reported, and what follows from it.

use std::{collections::BTreeMap, sync::Arc};

use spanmq_api::{
    internal::v1::{Link, Loss, OpenStore, Plan, PlannedBroker, Stranded},
    v1::Counters,
};

use crate::planner::{History, broker_name, edits, stores};

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The plan that was last handed out.
    pub sent: Option<Arc<Plan>>,
    /// The brokers that are attached, by name.
    pub brokers: BTreeMap<String, Attached>,
    /// How far each store has got. It outlasts the broker's stream, to judge its next start by.
    pub progress: BTreeMap<String, OpenStore>,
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
    pub store: Option<OpenStore>,
    pub stranded: Option<Stranded>,
}

/// Something that a person must put right.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// As in a condition.
    pub reason: &'static str,
    pub message: String,
}

impl Observed {
    pub fn history<'a>(&'a self, saved: Option<&'a Plan>) -> History<'a> {
        let brought = self.brokers.values().filter_map(|broker| broker.brought.as_deref());
        History {
            saved,
            in_force: brought.chain(self.sent.as_deref()).collect(),
            highest_epoch: self.brokers.values().map(|broker| broker.epoch).max().unwrap_or(0),
            reports: Some(&self.brokers),
            progress: Some(&self.progress),
        }
    }

    pub(crate) fn note_progress(&mut self, name: &str) {
        let planned = self.sent.iter().flat_map(|plan| &plan.brokers).find(|it| it.name == name);
        if let Some(known) = planned.and_then(|broker| broker.store)
            && let Some(open) = self.brokers.get(name).and_then(|broker| broker.store)
            && stores::vouches_for(&known, &open)
        {
            self.progress.insert(name.into(), open);
        }
    }

    /// Lost stores, and then stranded messages.
    pub fn faults(&self, plan: &Plan) -> Vec<Fault> {
        let lost = |PlannedBroker { name, store, .. }: &PlannedBroker| {
            let (what, or_else) = match store.as_ref()?.loss() {
                Loss::None => return None,
                Loss::Replaced => ("an empty or a different store", ", or its own store is back"),
                Loss::Older => ("an older copy of its store", ""),
            };
            let message = format!(
                "broker {name} came back with {what}; its home is closed until \
                 `spanmq forget {name}` accepts the loss{or_else}"
            );
            Some(Fault { reason: "StoreLost", message })
        };
        let stranded = |(name, broker): (&String, &Attached)| {
            let is_about_plan = plan.proposal.is_none() && broker.epoch == plan.epoch;
            let stranded = broker.stranded.as_ref().filter(|it| is_about_plan && it.count > 0)?;
            let message = format!(
                "broker {name} holds {} and is no longer the home: make it the home again, and \
                 drain or delete what it holds",
                edits::describe(stranded)
            );
            Some(Fault { reason: "MessagesStranded", message })
        };
        plan.brokers
            .iter()
            .filter_map(lost)
            .chain(self.brokers.iter().filter_map(stranded))
            .collect()
    }

    /// Whether the plan has judged the broker's store, so that no other is about to follow.
    fn is_judged(&self, broker: &PlannedBroker) -> bool {
        let open = self.brokers.get(&broker.name).and_then(|it| it.store);
        open.is_some_and(|open| broker.store == Some(stores::judge(broker.store, &open)))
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
        plan.brokers
            .iter()
            .all(|broker| self.is_current(plan, &broker.name) && self.is_judged(broker))
            && self.brokers.values().all(reaches_all)
            && plan.bridges.iter().all(|bridge| self.is_up(plan, bridge))
    }
}
