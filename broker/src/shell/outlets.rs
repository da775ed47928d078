//! Where each open stream's responses go.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use prost::Message;
use spanmq_api::{
    Error, Reason,
    v1::{ConsumeResponse, ProduceResponse},
};
use spanmq_engine::{Actor, ClientId, Effect, Input, Reply, Supervisor, relay::Call};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::sleep,
};

use super::{
    handle::{Command, Handle, unavailable},
    port::tokens::{Bearer, EXPIRED, GRACE},
};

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
    pub fn new(handle: &Handle, bearer: Option<&Bearer>) -> Self {
        let client = handle.new_id();
        if let Some(account) = bearer.map(|it| it.account.clone()) {
            handle.notify(Command::Input(Input::Identified { client, account }));
        }
        Self { client, handle: handle.clone() }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.handle.notify(Command::Input(Input::Disconnected { client: self.client }));
    }
}

/// Makes a unary call on the core. A receive ends when its token expires, and others soon after.
pub async fn call(
    handle: &Handle,
    bearer: Option<Bearer>,
    input: impl FnOnce(ClientId) -> Input,
) -> Result<Reply, Error> {
    // A request can come long after the headers that were checked.
    if bearer.as_ref().is_some_and(Bearer::has_expired) {
        return Err(unavailable(EXPIRED));
    }
    let presence = Presence::new(handle, bearer.as_ref());
    let (client, (asker, mut reply)) = (presence.client, oneshot::channel());
    let input = input(client);
    let once = matches!(&input, Input::Call { call, .. }
        if matches!(**call, Call::PurgeQueue(_) | Call::RedriveQueue(_) | Call::DeleteQueue(_)));
    let receives = matches!(&input, Input::Call { call, .. } if matches!(**call, Call::Receive(_)));
    handle.send(Command::Open { client, outlet: Outlet::Asker(asker), input, once }).await;
    let overdue = async {
        bearer.as_ref()?.expired().await;
        sleep(if receives { Duration::ZERO } else { GRACE }).await;
        Some(())
    };
    let reply = tokio::select! {
        biased;
        reply = &mut reply => reply,
        // The driver decides between the two, so that no delivery is taken and then dropped here.
        Some(()) = overdue => {
            handle.notify(Command::Dismiss { client, why: EXPIRED });
            reply.await
        }
    };
    reply.unwrap_or_else(|_| Err(cut_short("the broker is stopping", once)))
}

/// `UNAVAILABLE` asks for a repeat, so a call that may have had its one effect never gets it.
pub fn cut_short(why: &str, once: bool) -> Error {
    match once {
        true => {
            Error::new(Reason::OutcomeUnknown, format!("{why}; the call may have taken effect"))
        }
        false => unavailable(why),
    }
}

#[derive(Default)]
pub struct Clients {
    outlets: HashMap<ClientId, Outlet>,
    /// Calls that are not safe to repeat.
    once: HashSet<ClientId>,
    stream_window: usize,
}

impl Clients {
    pub fn open(&mut self, client: ClientId, outlet: Outlet, once: bool) {
        self.once.extend(once.then_some(client));
        self.outlets.insert(client, outlet);
    }

    pub fn remove(&mut self, client: ClientId) {
        self.once.remove(&client);
        self.outlets.remove(&client);
    }

    /// The core has taken in a request of this size.
    pub fn produced(&self, core: &Supervisor, client: ClientId, bytes: usize) {
        if let Some(Outlet::Producer { gate, .. }) = self.outlets.get(&client) {
            let room = core.producer_room(client);
            Gate::update(gate, |gate| *gate = Gate { room, waiting: gate.waiting - bytes });
        }
    }

    /// When memory is no longer short, opens the gates that no request or outcome would.
    pub fn follow_window(&mut self, core: &Supervisor) {
        if std::mem::replace(&mut self.stream_window, core.stream_window()) < self.stream_window {
            self.outlets.keys().for_each(|client| self.produced(core, *client, 0));
        }
    }

    pub fn carry_out(&mut self, core: &Supervisor, effect: Effect) {
        match effect {
            Effect::Produced { client, response } => {
                if let Some(Outlet::Producer { responses, gate }) = self.outlets.get(&client) {
                    let (room, bytes) = (core.producer_room(client), response.encoded_len());
                    Gate::update(gate, |gate| *gate = Gate { room, waiting: gate.waiting + bytes });
                    let _ = responses.send(Ok(response));
                }
            }
            Effect::Consumed { client, response, cost } => {
                if let Some(Outlet::Consumer(responses)) = self.outlets.get(&client) {
                    let _ = responses.send(Ok((*response, cost)));
                }
            }
            Effect::Answered { client, reply } => {
                if let Some(Outlet::Asker(asker)) = self.outlets.remove(&client) {
                    let _ = asker.send(Ok(reply));
                }
            }
            Effect::Close { client, error } => {
                if let (Some(outlet), Some(error)) = (self.outlets.remove(&client), error) {
                    outlet.fail(error);
                }
            }
            // The driver has recorded it.
            Effect::Denied(_) => {}
            Effect::Restarted(failure) => {
                tracing::error!("{failure}; it was restarted");
                self.dismiss("the broker restarted a part of itself", |outlet| match outlet {
                    Outlet::Producer { .. } => failure.actor == Actor::Receiver,
                    Outlet::Consumer(_) | Outlet::Asker(_) => failure.actor == Actor::Sender,
                });
            }
        }
    }

    /// False if it has ended already.
    pub fn dismiss_one(&mut self, client: ClientId, why: &str) -> bool {
        let error = cut_short(why, self.once.contains(&client));
        self.outlets.remove(&client).map(|outlet| outlet.fail(error)).is_some()
    }

    /// Sends the chosen clients away, and returns them.
    pub fn dismiss(&mut self, why: &str, chosen: impl Fn(&Outlet) -> bool) -> Vec<ClientId> {
        let dismissed =
            self.outlets.extract_if(|_, outlet| chosen(outlet)).map(|(client, outlet)| {
                outlet.fail(cut_short(why, self.once.contains(&client)));
                client
            });
        dismissed.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_is_safe_to_repeat_is_told_to_try_again() {
        let mut clients = Clients::default();
        let replies = [false, true].map(|once| {
            let (asker, reply) = oneshot::channel();
            clients.open(once.into(), Outlet::Asker(asker), once);
            reply
        });
        clients.dismiss("stopping", |_| true);
        let reasons = replies.map(|mut reply| reply.try_recv().unwrap().unwrap_err().reason());
        assert_eq!(reasons, [Reason::Unavailable, Reason::OutcomeUnknown]);
    }
}
