//! One process of a local network.

use std::ffi::OsString;

use spanmq_control::planner::Addresses;

use super::{child::Child, ports::Port};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaId {
    pub broker: String,
    pub number: u32,
}

impl ReplicaId {
    /// From brokers' names, and how many replicas each has.
    pub fn all<'a>(brokers: impl Iterator<Item = (&'a str, u32)>) -> Vec<Self> {
        let group = |(name, count): (&'a str, u32)| {
            (0..count).map(move |number| Self { broker: name.into(), number })
        };
        brokers.flat_map(group).collect()
    }

    /// Names its folder and its lines in the log: `b`, `b.1`, `b.2`. No broker's name has a dot.
    pub fn label(&self) -> String {
        match self.number {
            0 => self.broker.clone(),
            number => format!("{}.{number}", self.broker),
        }
    }
}

pub struct Replica {
    pub client_port: Port,
    pub peer_port: Port,
    /// `None` until it is in the plan.
    pub child: Option<Child>,
    /// What `child` was started with.
    pub arguments: Vec<OsString>,
}

impl Replica {
    pub fn ports(&self) -> [u16; 2] {
        [self.client_port.address.port(), self.peer_port.address.port()]
    }

    pub fn addresses(&self) -> Addresses {
        let [client, peer] = [&self.client_port, &self.peer_port].map(|it| it.address.to_string());
        Addresses { peer, client }
    }
}
