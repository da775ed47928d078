//! Plans for tests, and what the simulator does to a broker that no input can.

use spanmq_api::{
    budget::Budget,
    internal::{
        PLAN_FORMAT,
        v1::{Lane, Link, Plan, PlannedBroker, envelope::Body},
    },
};

use crate::{io::Actor, plan::BrokerId, supervisor::Supervisor};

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

impl Supervisor {
    /// Makes an actor panic the next time it runs.
    pub fn plant_fault(&mut self, actor: Actor) {
        match actor {
            Actor::Receiver => self.receiver.planted_faults += 1,
            Actor::Sender => self.sender.planted_faults += 1,
            Actor::Ledger => self.sender.state.ledger.planted_faults += 1,
        }
    }

    /// Sends what no honest broker would.
    pub fn forge(&mut self, to: BrokerId, lane: Lane, body: Body) {
        self.cx.network.send(to, lane, body);
    }

    pub fn has_planted_fault(&self) -> bool {
        let Self { receiver, sender, .. } = self;
        receiver.planted_faults + sender.planted_faults + sender.ledger.planted_faults > 0
    }

    pub fn budget(&self) -> &Budget {
        self.cx.budget()
    }

    pub fn knows_no_interest(&self) -> bool {
        self.fan_out.index.is_empty()
    }
}
