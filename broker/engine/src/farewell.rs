//! Sends the clients of a broker that is about to be removed elsewhere.

use std::collections::BTreeMap;

use spanmq_api::{Error, Reason};

use super::{ClientId, Input, context::Context};
use crate::relay::Call;

/// How long producers have to hear their outcomes.
const PATIENCE_MS: u64 = 5_000;

#[derive(Clone, Copy, PartialEq)]
enum Guest {
    Producer,
    /// A stream, or a receive. What it holds waits for it at its home.
    Consumer,
}

#[derive(Default)]
pub struct Farewell {
    guests: BTreeMap<ClientId, Guest>,
    deadline: Option<u64>,
}

fn sent_away(cx: &Context) -> Error {
    let message = format!("broker {} is being removed; use another", cx.wiring().my_name());
    Error::new(Reason::Unavailable, message)
}

impl Farewell {
    /// Notes who comes and goes. False for a client that has been turned away.
    pub fn admit(&mut self, cx: &mut Context, input: &Input) -> bool {
        let (client, guest) = match input {
            Input::ProducerConnected { client, .. } => (*client, Some(Guest::Producer)),
            Input::ConsumerConnected { client, .. } => (*client, Some(Guest::Consumer)),
            Input::Call { client, call, .. } => {
                (*client, matches!(**call, Call::Receive(_)).then_some(Guest::Consumer))
            }
            Input::Disconnected { client } => {
                self.guests.remove(client);
                return true;
            }
            _ => return true,
        };
        if cx.wiring().is_closed() {
            cx.close(client, Some(sent_away(cx)));
            return false;
        }
        self.guests.extend(guest.map(|guest| (client, guest)));
        true
    }

    /// After a new plan: what ends the streams, if it closes this broker.
    pub fn begin(&mut self, cx: &mut Context) -> Vec<Input> {
        if !cx.wiring().is_closed() {
            return Vec::new();
        }
        self.deadline.get_or_insert(cx.now() + PATIENCE_MS);
        let end = |(&client, guest): (&ClientId, &Guest)| match guest {
            Guest::Producer => Input::ProducerFinished { client, error: Some(sent_away(cx)) },
            Guest::Consumer => {
                cx.close(client, Some(sent_away(cx)));
                Input::Disconnected { client }
            }
        };
        self.guests.iter().map(end).collect()
    }

    /// Ends the producers that still wait, as for a full queue, and returns them.
    pub fn overdue(&mut self, cx: &mut Context) -> Vec<ClientId> {
        if self.deadline.take_if(|due| *due <= cx.now()).is_none() || !cx.wiring().is_closed() {
            return Vec::new();
        }
        self.guests.keys().for_each(|client| cx.close(*client, Some(sent_away(cx))));
        self.guests.keys().copied().collect()
    }

    pub fn is_busy(&self) -> bool {
        self.deadline.is_some() && !self.guests.is_empty()
    }
}
