//! Plans for tests.

use spanmq_api::internal::{
    PLAN_FORMAT,
    v1::{Link, Plan, PlannedBroker},
};

use crate::plan::BrokerId;

/// A plan over brokers `b1`, `b2`…, with these bridges and `b1` as the home.
pub fn plan(epoch: u64, bridges: &[(BrokerId, BrokerId)]) -> Plan {
    let count = bridges.iter().map(|(from, to)| *from.max(to)).max().unwrap_or(1);
    let broker = |id| PlannedBroker {
        id,
        name: format!("b{id}"),
        peer_address: format!("b{id}:7401"),
        ..PlannedBroker::default()
    };
    Plan {
        format: PLAN_FORMAT,
        network: "sim/net".into(),
        epoch,
        brokers: (1..=count).map(broker).collect(),
        next_broker_id: count + 1,
        bridges: bridges.iter().map(|&(from, to)| Link { from, to }).collect(),
        default_home: 1,
        ..Plan::default()
    }
}
