//! Where each open stream's responses go.

use foldhash::HashMap;
use futures::channel::mpsc;
use prost::Message;
use spanmq_api::{Error, Reason, unavailable, v1::ProduceResponse};
use spanmq_engine::{Actor, ClientId, Effect, Reply, Supervisor};
use spanmq_front::Outgoing;
use tokio::sync::{oneshot, watch};

/// Unbounded in type only: a producer's window and a consumer's undrained bytes bound them. Unlike
/// tokio's channel, it keeps no room while it is idle. Dropping it ends the stream.
pub struct Responses<T>(pub mpsc::UnboundedSender<Result<T, Error>>);

impl<T> Responses<T> {
    pub fn send(&self, response: Result<T, Error>) {
        let _ = self.0.unbounded_send(response);
    }
}

impl<T> Drop for Responses<T> {
    fn drop(&mut self) {
        self.0.close_channel();
    }
}

/// The way back to one stream or call.
pub enum Responder {
    Producer(Responses<Box<ProduceResponse>>, ReadWindow),
    /// A producer of one message.
    Publish(oneshot::Sender<Result<ProduceResponse, Error>>),
    Consumer(Responses<Outgoing>),
    Call(oneshot::Sender<Result<Reply, Error>>),
}

impl Responder {
    pub fn fail(self, error: Error) {
        match self {
            Self::Producer(responses, _) => responses.send(Err(error)),
            Self::Publish(reply) => drop(reply.send(Err(error))),
            Self::Consumer(responses) => responses.send(Err(error)),
            Self::Call(reply) => drop(reply.send(Err(error))),
        }
    }
}

/// Decides whether a producer's stream is read. One that is not is held by its own HTTP/2 window.
#[derive(Clone)]
pub struct ReadWindow(pub watch::Sender<WindowBytes>);

pub struct WindowBytes {
    /// What the engine last allowed.
    room: usize,
    /// Requests that the engine has not seen, and responses that the connection has not taken.
    pub waiting: usize,
}

impl WindowBytes {
    pub fn is_open(&self) -> bool {
        self.waiting < self.room
    }
}

impl ReadWindow {
    /// It has room for one request, until the engine has seen that.
    pub fn new() -> Self {
        Self(watch::Sender::new(WindowBytes { room: 1, waiting: 0 }))
    }

    /// Wakes the stream's reader only if this opens the window.
    pub fn update(&self, change: impl FnOnce(&mut WindowBytes)) {
        self.0.send_if_modified(|window| {
            let was_open = window.is_open();
            change(window);
            window.is_open() && !was_open
        });
    }
}

/// `UNAVAILABLE` asks for a repeat, so a call that may have had its one effect never gets it.
pub fn cut_short(why: &str, unsafe_to_repeat: bool) -> Error {
    match unsafe_to_repeat {
        true => {
            Error::new(Reason::OutcomeUnknown, format!("{why}; the call may have taken effect"))
        }
        false => unavailable(why),
    }
}

/// Hands the engine's effects to the clients that they are for.
#[derive(Default)]
pub struct Responders {
    /// With each, whether its call is unsafe to repeat.
    open: HashMap<ClientId, (Responder, bool)>,
    stream_window: usize,
}

impl Responders {
    pub fn open(&mut self, client: ClientId, responder: Responder, unsafe_to_repeat: bool) {
        self.open.insert(client, (responder, unsafe_to_repeat));
    }

    pub fn remove(&mut self, client: ClientId) -> Option<Responder> {
        Some(self.open.remove(&client)?.0)
    }

    /// The engine has taken in a request of this size.
    pub fn produced(&self, engine: &Supervisor, client: ClientId, bytes: usize) {
        if let Some((Responder::Producer(_, window), _)) = self.open.get(&client) {
            let room = engine.producer_room(client);
            window.update(|it| (it.room, it.waiting) = (room, it.waiting - bytes));
        }
    }

    /// When memory is no longer short, opens the windows that no request or outcome would.
    pub fn follow_window(&mut self, engine: &Supervisor) {
        if std::mem::replace(&mut self.stream_window, engine.stream_window()) < self.stream_window {
            self.open.keys().for_each(|client| self.produced(engine, *client, 0));
        }
    }

    pub fn carry_out(&mut self, engine: &Supervisor, effect: Effect) {
        match effect {
            Effect::Produced { client, response } => {
                if let Some((Responder::Producer(responses, window), _)) = self.open.get(&client) {
                    let (room, bytes) = (engine.producer_room(client), response.encoded_len());
                    window.update(|it| (it.room, it.waiting) = (room, it.waiting + bytes));
                    responses.send(Ok(response.into()));
                } else if let Some(Responder::Publish(reply)) = self.remove(client) {
                    let _ = reply.send(Ok(response));
                }
            }
            Effect::Consumed { client, response, cost, memory } => {
                if let Some((Responder::Consumer(responses), _)) = self.open.get(&client) {
                    responses.send(Ok(Outgoing { response, cost, memory: Some(memory) }));
                }
            }
            Effect::Answered { client, reply } => {
                if let Some(Responder::Call(sender)) = self.remove(client) {
                    let _ = sender.send(Ok(reply));
                }
            }
            Effect::Close { client, error } => {
                if let (Some(responder), Some(error)) = (self.remove(client), error) {
                    responder.fail(error);
                }
            }
            // The driver has recorded it.
            Effect::Denied(_) => {}
            Effect::Restarted(failure) => {
                tracing::error!("{failure}; it was restarted");
                let is_its_client = |it: &Responder| match it {
                    Responder::Producer(..) | Responder::Publish(_) => {
                        failure.actor == Actor::Receiver
                    }
                    _ => failure.actor == Actor::Sender,
                };
                self.dismiss("the broker restarted a part of itself", is_its_client);
            }
        }
    }

    /// False if it has ended already.
    pub fn dismiss_one(&mut self, client: ClientId, why: &str) -> bool {
        let Some((responder, unsafe_to_repeat)) = self.open.remove(&client) else { return false };
        responder.fail(cut_short(why, unsafe_to_repeat));
        true
    }

    /// Sends the chosen clients away, and returns them.
    pub fn dismiss(&mut self, why: &str, chosen: impl Fn(&Responder) -> bool) -> Vec<ClientId> {
        let clients = self.open.iter().filter(|(_, (it, _))| chosen(it)).map(|(client, _)| *client);
        let mut clients: Vec<_> = clients.collect();
        clients.retain(|client| self.dismiss_one(*client, why));
        clients
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_is_safe_to_repeat_is_told_to_try_again() {
        let mut clients = Responders::default();
        let replies = [false, true].map(|unsafe_to_repeat| {
            let (sender, reply) = oneshot::channel();
            clients.open(unsafe_to_repeat.into(), Responder::Call(sender), unsafe_to_repeat);
            reply
        });
        clients.dismiss("stopping", |_| true);
        let reasons = replies.map(|mut reply| reply.try_recv().unwrap().unwrap_err().reason());
        assert_eq!(reasons, [Reason::Unavailable, Reason::OutcomeUnknown]);
    }
}
