//! Sends the clients of a broker that is about to be removed to other brokers.

use std::collections::BTreeMap;

use spanmq_api::{Error, Reason};

use crate::{
    io::{ClientId, Effects, Input},
    plan::Wiring,
    relay::Call,
};

/// How long producers have to hear their outcomes.
const GRACE_MS: u64 = 5_000;

enum Role {
    Producer,
    /// A stream, or a unary receive. The deliveries that it holds wait for it at their home.
    Consumer,
}

#[derive(Default)]
pub struct Eviction {
    clients: BTreeMap<ClientId, Role>,
    deadline: Option<u64>,
}

fn evicted(wiring: &Wiring) -> Option<Error> {
    let message = format!("broker {} is being removed; use another", wiring.my_name());
    Some(Error::new(Reason::Unavailable, message))
}

impl Eviction {
    /// Notes who comes and goes. False for a new client that has been turned away.
    pub fn admit(&mut self, wiring: &Wiring, effects: &mut Effects, input: &Input) -> bool {
        let (client, role) = match input {
            Input::ProducerConnected { client, .. } => (*client, Some(Role::Producer)),
            Input::ConsumerConnected { client, .. } => (*client, Some(Role::Consumer)),
            Input::Call { client, call, .. } => {
                (*client, matches!(**call, Call::Receive(_)).then_some(Role::Consumer))
            }
            Input::Disconnected { client } => {
                self.clients.remove(client);
                return true;
            }
            _ => return true,
        };
        if wiring.is_closed() {
            effects.close(client, evicted(wiring));
            return false;
        }
        self.clients.extend(role.map(|role| (client, role)));
        true
    }

    /// For a plan that closes this broker. Returns the inputs that end its clients' streams.
    pub fn begin(&mut self, wiring: &Wiring, effects: &mut Effects, now: u64) -> Vec<Input> {
        if !wiring.is_closed() {
            return Vec::new();
        }
        self.deadline.get_or_insert(now + GRACE_MS);
        let end = |(&client, role): (&ClientId, &Role)| match role {
            Role::Producer => Input::ProducerFinished { client, error: evicted(wiring) },
            Role::Consumer => {
                effects.close(client, evicted(wiring));
                Input::Disconnected { client }
            }
        };
        self.clients.iter().map(end).collect()
    }

    /// Closes the producers that still wait after the grace, as for a full queue, and returns them.
    pub fn overdue(&mut self, wiring: &Wiring, effects: &mut Effects, now: u64) -> Vec<ClientId> {
        if self.deadline.take_if(|due| *due <= now).is_none() || !wiring.is_closed() {
            return Vec::new();
        }
        self.clients.keys().for_each(|client| effects.close(*client, evicted(wiring)));
        self.clients.keys().copied().collect()
    }

    pub fn is_busy(&self) -> bool {
        self.deadline.is_some() && !self.clients.is_empty()
    }
}
