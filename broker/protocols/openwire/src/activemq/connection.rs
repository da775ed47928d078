//! A connection to an ActiveMQ broker. Requests go out at once, and their answers come as events.

use std::{collections::VecDeque, io};

use super::{
    queued::{Handle, Queued},
    socket::Socket,
};
use crate::codec::{AckKind, FromBroker, JmsDestination, JmsKind, Malformed, Request};

/// ActiveMQ allows one connection to have it. So a new import cannot begin while the broker still
/// holds messages for the last one, and cannot pass those.
const CLIENT_ID: &str = "spanmq-import";
/// ActiveMQ's own default. It keeps what a consumer has left in order only for one that takes all
/// of that at once.
const PREFETCH: i32 = 1_000;
/// Advisories are not acknowledged, so this is how many a connection can get.
const ADVISORY_PREFETCH: i32 = 1_000_000;
/// Room in a frame for all but the body.
const ENVELOPE_BYTES: usize = 1 << 20;

/// Empty for a broker that asks for none.
#[derive(Default)]
pub struct Login {
    pub user: String,
    pub password: String,
}

pub enum ConnectError {
    /// Another import is connected, or the broker has yet to notice that it has gone.
    InUse,
    Failed(io::Error),
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

pub enum Event {
    /// To the request of this number, with ActiveMQ's reason for a refusal.
    Answer(i32, Result<(), String>),
    Message(Queued),
    /// This browser has shown all that it will.
    EndOfBrowse(i32),
    /// The broker has a queue of this name.
    Queue(String),
}

pub struct Connection {
    socket: Socket,
    id: String,
    url: String,
    max_frame_bytes: usize,
    /// A consumer has the number of the request that made it.
    last_request: i32,
    advisories: u64,
    /// The queues that were announced while a request was awaited.
    announced: VecDeque<String>,
}

impl Connection {
    /// A message with a body over `max_body_bytes` may be named without being read.
    pub async fn open(
        address: &str,
        Login { user, password }: &Login,
        max_body_bytes: usize,
    ) -> Result<Self, ConnectError> {
        // Java's form of a text can be twice as long as ours.
        let max_frame_bytes = 2 * max_body_bytes + ENVELOPE_BYTES;
        let mut connection = Self {
            socket: Socket::open(address, max_frame_bytes).await?,
            id: format!("ID:{CLIENT_ID}-{:016x}", fastrand::u64(..)),
            url: address.into(),
            max_frame_bytes,
            last_request: 0,
            advisories: 0,
            announced: VecDeque::new(),
        };
        let login = Request::Connect { client_id: CLIENT_ID, user, password };
        for request in [login, Request::AddSession] {
            let number = connection.ask(|_| request);
            match connection.refusal_of(number).await? {
                None => {}
                Some((class, _)) if class.ends_with(".InvalidClientIDException") => {
                    return Err(ConnectError::InUse);
                }
                Some((_, why)) => return Err(io::Error::other(why).into()),
            }
        }
        Ok(connection)
    }

    /// What the broker calls itself, which tells it from others that were dialled by one address.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Has the broker announce its queues, those of the future too. Call it before any consumer is
    /// made. The inner error says why it will not.
    pub async fn watch_queues(&mut self) -> io::Result<Result<(), String>> {
        // A broker with no queue still announces this very connection, if it announces anything.
        for topic in ["ActiveMQ.Advisory.Queue", "ActiveMQ.Advisory.Connection"] {
            let topic = JmsDestination { kind: JmsKind::Topic, name: topic.into() };
            let number = self.add_consumer(&topic, ADVISORY_PREFETCH, false);
            if let Some((_, why)) = self.refusal_of(number).await? {
                return Ok(Err(why));
            }
            if topic.name.ends_with("Connection") {
                self.cancel(number);
            }
            if self.advisories > 0 {
                return Ok(Ok(()));
            }
        }
        Ok(Err("its advisorySupport is off".into()))
    }

    /// Gives the number of the consumer, which is also that of its answer.
    pub fn consume(&mut self, queue: &str) -> i32 {
        self.add_consumer(&named(queue), PREFETCH, false)
    }

    /// As [`Self::consume`]. A browser also sees what consumers hold, and by default 400 at most.
    pub fn browse(&mut self, queue: &str) -> i32 {
        self.add_consumer(&named(queue), PREFETCH, true)
    }

    /// What the consumer holds goes back to its queue, and does not count as redelivered.
    pub fn cancel(&mut self, consumer: i32) {
        self.tell(&Request::RemoveConsumer(consumer.into()));
    }

    /// Lets another message come in the place of one that stays unacknowledged.
    pub fn pass_over(&mut self, handle: &Handle) {
        self.tell(&ack(handle, AckKind::Delivered));
    }

    /// Removes messages from their queue. The answer comes once the broker has stored that.
    pub fn acknowledge<'a>(&mut self, handles: impl Iterator<Item = &'a Handle>) -> Option<i32> {
        let mut acks = handles.map(|handle| ack(handle, AckKind::Individual));
        let mut last = acks.next()?;
        for next in acks {
            self.tell(&std::mem::replace(&mut last, next));
        }
        Some(self.ask(|_| last))
    }

    /// As [`Self::cancel`], for every consumer. Its answer is the last.
    pub fn disconnect(&mut self) -> i32 {
        self.ask(|_| Request::Disconnect)
    }

    /// Spares the broker's log a warning about a broken connection.
    pub async fn close(mut self) {
        self.tell(&Request::Shutdown);
        while self.read().await.is_ok() {}
    }

    /// Cancelling this loses nothing.
    pub async fn next(&mut self) -> io::Result<Event> {
        loop {
            if let Some(queue) = self.announced.pop_front() {
                return Ok(Event::Queue(queue));
            }
            return Ok(match self.read().await? {
                FromBroker::Response(number, refusal) => {
                    Event::Answer(number, refusal.map_or(Ok(()), |(_, why)| Err(why)))
                }
                FromBroker::Dispatch { consumer, queue, id, message } => {
                    let handle = Handle { consumer: consumer as i32, queue: named(&queue), id };
                    Event::Message(Queued { handle, message })
                }
                FromBroker::EndOfBrowse(browser) => Event::EndOfBrowse(browser as i32),
                _ => continue,
            });
        }
    }

    async fn read(&mut self) -> io::Result<FromBroker> {
        let (frame, bytes) = self.socket.read().await?;
        let malformed = |Malformed(why)| io::Error::other(format!("a frame is malformed: {why}"));
        let mut frame = FromBroker::read(frame).map_err(malformed)?;
        match &mut frame {
            FromBroker::Introduction(url) if !url.is_empty() => self.url = std::mem::take(url),
            FromBroker::Failure(why) => return Err(io::Error::other(std::mem::take(why))),
            FromBroker::Dispatch { message, .. } if bytes > self.max_frame_bytes => {
                let why = format!("it has {bytes} bytes, which is over limits.maxBodyBytes");
                *message = Err(Malformed(why.into()));
            }
            FromBroker::Advisory { queue } => {
                self.advisories += 1;
                self.announced.extend(queue.take());
            }
            _ => {}
        }
        Ok(frame)
    }

    /// Waits for an answer, while nothing but advisories can come.
    async fn refusal_of(&mut self, request: i32) -> io::Result<Option<(String, String)>> {
        loop {
            match self.read().await? {
                FromBroker::Response(number, refusal) if number == request => return Ok(refusal),
                _ => {}
            }
        }
    }

    fn add_consumer(
        &mut self,
        destination: &JmsDestination,
        prefetch: i32,
        is_browser: bool,
    ) -> i32 {
        self.ask(|number| Request::AddConsumer {
            consumer: number.into(),
            destination,
            prefetch,
            is_browser,
        })
    }

    fn ask<'a>(&mut self, request: impl FnOnce(i32) -> Request<'a>) -> i32 {
        self.last_request = self.last_request.wrapping_add(1);
        self.socket.write(request(self.last_request).write(&self.id, Some(self.last_request)));
        self.last_request
    }

    fn tell(&self, request: &Request) {
        self.socket.write(request.write(&self.id, None));
    }
}

fn named(queue: &str) -> JmsDestination {
    JmsDestination { kind: JmsKind::Queue, name: queue.into() }
}

fn ack(Handle { consumer, queue, id }: &Handle, kind: AckKind) -> Request<'_> {
    Request::Ack { consumer: (*consumer).into(), destination: queue, kind, id }
}
