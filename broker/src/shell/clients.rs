//! Where each open stream's responses go.

use foldhash::HashMap;
use prost::Message;
use spanmq_api::{
    Error,
    v1::{ConsumeResponse, ProduceResponse},
};
use tokio::sync::{mpsc, oneshot, watch};

use super::handle::{Command, Handle, unavailable};
use crate::core::{Actor, ClientId, Effect, Input, Reply, Supervisor};

/// Unbounded in type only: a producer's gate and a consumer's undrained bytes bound them.
pub type Responses<T> = mpsc::UnboundedSender<Result<T, Error>>;

pub enum Outlet {
    Producer {
        responses: Responses<ProduceResponse>,
        gate: watch::Sender<Gate>,
    },
    /// Each response comes with the cost to give back once it is written.
    Consumer(Responses<(ConsumeResponse, u64)>),
    Asker(oneshot::Sender<Result<Reply, Error>>),
}

impl Outlet {
    pub fn fail(self, error: Error) {
        match self {
            Self::Producer { responses, .. } => drop(responses.send(Err(error))),
            Self::Consumer(responses) => drop(responses.send(Err(error))),
            Self::Asker(reply) => drop(reply.send(Err(error))),
        }
    }
}

/// Decides whether a producer's stream is read. One that is not is held by its own HTTP/2 window.
#[derive(Clone, Copy, Debug)]
pub struct Gate {
    /// What the core last allowed.
    pub room: usize,
    /// Requests that the core has not seen, and responses that the connection has not taken.
    pub waiting: usize,
}

impl Gate {
    pub fn is_open(&self) -> bool {
        self.waiting < self.room
    }

    /// Wakes the stream's reader only if this opens the gate.
    pub fn update(gate: &watch::Sender<Self>, change: impl FnOnce(&mut Self)) {
        gate.send_if_modified(|gate| {
            let was_open = gate.is_open();
            change(gate);
            gate.is_open() && !was_open
        });
    }
}

/// Tells the core that a client has gone, however its call ends.
pub struct Presence {
    pub client: ClientId,
    pub handle: Handle,
}

impl Presence {
    pub fn new(handle: &Handle) -> Self {
        Self { client: handle.new_id(), handle: handle.clone() }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.handle.notify(Command::Input(Input::Disconnected { client: self.client }));
    }
}

/// Makes a unary call on the core.
pub async fn call(handle: &Handle, input: impl FnOnce(ClientId) -> Input) -> Result<Reply, Error> {
    let presence = Presence::new(handle);
    let (client, (asker, reply)) = (presence.client, oneshot::channel());
    handle.send(Command::Open { client, outlet: Outlet::Asker(asker), input: input(client) }).await;
    reply.await.unwrap_or_else(|_| Err(unavailable("the broker is stopping")))
}

#[derive(Default)]
pub struct Clients(HashMap<ClientId, Outlet>);

impl Clients {
    pub fn open(&mut self, client: ClientId, outlet: Outlet) {
        self.0.insert(client, outlet);
    }

    pub fn remove(&mut self, client: ClientId) {
        self.0.remove(&client);
    }

    /// The core has taken in a request of this size.
    pub fn produced(&self, core: &Supervisor, client: ClientId, bytes: usize) {
        if let Some(Outlet::Producer { gate, .. }) = self.0.get(&client) {
            let room = core.producer_room(client);
            Gate::update(gate, |gate| *gate = Gate { room, waiting: gate.waiting - bytes });
        }
    }

    pub fn carry_out(&mut self, core: &Supervisor, effect: Effect) {
        match effect {
            Effect::Produced { client, response } => {
                if let Some(Outlet::Producer { responses, gate }) = self.0.get(&client) {
                    let (room, bytes) = (core.producer_room(client), response.encoded_len());
                    Gate::update(gate, |gate| *gate = Gate { room, waiting: gate.waiting + bytes });
                    let _ = responses.send(Ok(response));
                }
            }
            Effect::Consumed { client, response, cost } => {
                if let Some(Outlet::Consumer(responses)) = self.0.get(&client) {
                    let _ = responses.send(Ok((*response, cost)));
                }
            }
            Effect::Answered { client, reply } => {
                if let Some(Outlet::Asker(asker)) = self.0.remove(&client) {
                    let _ = asker.send(Ok(reply));
                }
            }
            Effect::Close { client, error } => {
                if let (Some(outlet), Some(error)) = (self.0.remove(&client), error) {
                    outlet.fail(error);
                }
            }
            Effect::Restarted(failure) => {
                tracing::error!("{failure}; it was restarted");
                self.dismiss("the broker restarted a part of itself", |outlet| match outlet {
                    Outlet::Producer { .. } => failure.actor == Actor::Receiver,
                    Outlet::Consumer(_) | Outlet::Asker(_) => failure.actor == Actor::Sender,
                });
            }
        }
    }

    /// Tells the chosen clients to try again, and returns them.
    pub fn dismiss(&mut self, why: &str, chosen: impl Fn(&Outlet) -> bool) -> Vec<ClientId> {
        let dismissed = self.0.extract_if(|_, outlet| chosen(outlet)).map(|(client, outlet)| {
            outlet.fail(unavailable(why));
            client
        });
        dismissed.collect()
    }
}
