//! Homes do not move their messages, so an edit that could strand some is first put to the
//! brokers as a proposal, and waits until none of them objects.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{Plan, PlannedBroker, QueueCreated, QueueRole, Rule, Stranded};

use crate::{
    manifest::{ABANDON_ANNOTATION, Network, printable},
    observed::Attached,
};

/// Why a proposal has not been carried out.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    /// For a moment: the brokers that it concerns have not all answered.
    Asking,
    /// Until a person acts, as this says.
    Blocked(String),
}

/// As much of `wanted` as decides where messages can be reached.
pub(super) fn proposal(wanted: &Plan) -> Plan {
    let broker = |it: &PlannedBroker| PlannedBroker {
        id: it.id,
        store_and_forward: it.store_and_forward,
        ..PlannedBroker::default()
    };
    let homes = wanted.rules.iter().filter(|rule| rule.home.is_some());
    let rule = |it: &Rule| Rule { pattern: it.pattern.clone(), home: it.home, ..Rule::default() };
    Plan {
        brokers: wanted.brokers.iter().map(broker).collect(),
        default_home: wanted.default_home,
        rules: homes.map(rule).collect(),
        ..Plan::default()
    }
}

/// `None` if `proposed` can take the place of `running`.
pub(super) fn hold(
    network: &Network,
    running: &Plan,
    proposed: &Plan,
    reports: &BTreeMap<String, Attached>,
) -> Option<Hold> {
    let now = proposal(running);
    let homes_change = (now.default_home, &now.rules) != (proposed.default_home, &proposed.rules);
    let is_home = |id| now.default_home == id || now.rules.iter().any(|it| it.home == Some(id));
    let is_asked = running.proposal.as_deref() == Some(proposed);
    let mut hold = None;
    // A broker that has never reported a store holds nothing that the network knows of.
    for broker in running.brokers.iter().filter(|broker| broker.store.is_some()) {
        let (name, next) = (&broker.name, proposed.brokers.iter().find(|it| it.id == broker.id));
        let is_concerned = next.map_or(!network.abandons(name), |next| {
            homes_change && is_home(broker.id)
                || broker.store_and_forward.is_some() && next.store_and_forward.is_none()
        });
        if !is_concerned {
            continue;
        }
        let or_else =
            format!("or remove the broker with the annotation {ABANDON_ANNOTATION}: {name}");
        let Some(report) = reports.get(name) else {
            return Some(Hold::Blocked(format!(
                "broker {name} is not reporting, and the edit may strand its messages: bring it \
                 back, undo the edit, {or_else}"
            )));
        };
        match report.stranded.as_ref().filter(|_| is_asked && report.epoch == running.epoch) {
            None => hold = Some(Hold::Asking),
            Some(stranded) if stranded.count == 0 => {}
            Some(stranded) => {
                return Some(Hold::Blocked(format!(
                    "the edit would strand {} on broker {name}: stop its producers and drain \
                     or `spanmq queue delete` it, undo the edit, {or_else}",
                    describe(stranded)
                )));
            }
        }
    }
    hold
}

pub fn describe(stranded: &Stranded) -> String {
    let one = |QueueCreated { pattern, durable, role, .. }: &QueueCreated| {
        printable(&match QueueRole::try_from(*role).unwrap_or_default() {
            QueueRole::Queue => pattern.clone(),
            QueueRole::Durable => format!("the durable subscription {durable:?} to {pattern}"),
            QueueRole::Outbox => format!("the outbox for {pattern}"),
            QueueRole::Schedule => "delayed topic messages".into(),
        })
    };
    let named = stranded.examples.iter().map(one).collect::<Vec<_>>().join(", ");
    match stranded.count.saturating_sub(stranded.examples.len() as u64) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
