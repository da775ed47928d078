//! The other direction, for reading an ActiveMQ broker's queues: what we ask of it as its client,
//! and what it sends.

use bytes::{Buf, BufMut, Bytes};
use spanmq_front::jms::{JmsDestination, JmsKind};

use super::{
    commands::{
        AckKind, CONNECTION_INFO, CONSUMER_CONTROL, CONSUMER_INFO, MESSAGE_ACK, REMOVE_INFO,
        SESSION_INFO, SHUTDOWN_INFO,
    },
    ids::{CONNECTION_ID, Coded, ConsumerKey, MessageId, SESSION_ID, connection_id},
    message::{JmsMessage, Structure},
    primitives::{Read, Result, Write},
    replies::{
        BROKER_INFO, CONNECTION_ERROR, DESTINATION_INFO, EXCEPTION_RESPONSE, MESSAGE_DISPATCH,
        RESPONSE, Replies,
    },
};

/// A command's ID, and whether it asks for a response.
const HEADER_BYTES: usize = 5;
/// The connection has one session.
const SESSION: i64 = 1;
/// Says that no message has reached an application, so that none counts as redelivered.
const NONE_DELIVERED: i64 = -1;

pub enum Request<'a> {
    Connect { client_id: &'a str, user: &'a str, password: &'a str },
    AddSession,
    AddConsumer { consumer: i64, destination: &'a JmsDestination, prefetch: i32, is_browser: bool },
    Ack { consumer: i64, destination: &'a JmsDestination, kind: AckKind, id: &'a MessageId },
    RemoveConsumer(i64),
    Disconnect,
    Shutdown,
}

#[derive(Debug)]
pub enum FromBroker {
    /// The URL that the broker gives for itself.
    Introduction(String),
    /// To the command of this ID, with the Java class and the message of a failure.
    Response(i32, Option<(String, String)>),
    Dispatch {
        consumer: i64,
        queue: String,
        id: MessageId,
        message: Result<Box<JmsMessage>>,
    },
    EndOfBrowse(i64),
    Advisory {
        /// Set if it announces a queue.
        queue: Option<String>,
    },
    /// The broker has given up on the connection, or on one of its consumers.
    Failure(String),
    /// It asks for nothing that needs doing.
    Notice,
}

impl Request<'_> {
    /// As a frame. With `awaits`, the broker responds under that ID.
    pub fn write(&self, connection: &str, awaits: Option<i32>) -> Vec<u8> {
        let kind = match self {
            Self::Connect { .. } => CONNECTION_INFO,
            Self::AddSession => SESSION_INFO,
            Self::AddConsumer { .. } => CONSUMER_INFO,
            Self::Ack { .. } => MESSAGE_ACK,
            Self::RemoveConsumer(_) | Self::Disconnect => REMOVE_INFO,
            Self::Shutdown => SHUTDOWN_INFO,
        };
        let mut frames = Replies::default();
        frames.frame(kind, |to| {
            to.put_i32(awaits.unwrap_or(0));
            to.flag(awaits.is_some());
            self.write_fields(connection, to);
        });
        frames.0
    }

    fn write_fields(&self, connection: &str, to: &mut Vec<u8>) {
        let key = |number| ConsumerKey { session: SESSION, number };
        match *self {
            Self::Connect { client_id, user, password } => {
                to.object(CONNECTION_ID);
                [connection, client_id, password, user].iter().for_each(|text| to.string(text));
                // No path of brokers, five flags about brokers and failovers, and no address.
                to.put_bytes(0, 7);
            }
            Self::AddSession => {
                to.object(SESSION_ID);
                to.string(connection);
                to.put_i64(SESSION);
            }
            Self::AddConsumer { consumer, destination, prefetch, is_browser } => {
                key(consumer).write(connection, to);
                to.flag(is_browser);
                destination.write(to);
                to.put_i32(prefetch);
                to.put_i32(0);
                // Without asynchronous dispatch, the advisories that the broker replays to a new
                // consumer come before its response.
                to.flag(destination.kind == JmsKind::Queue);
                // No selector, names, options or priority, and nothing about networks.
                to.put_bytes(0, 13);
            }
            Self::Ack { consumer, destination, kind, id } => {
                destination.write(to);
                to.null();
                key(consumer).write(connection, to);
                to.put_u8(kind as u8);
                (0..2).for_each(|_| id.write(to));
                to.put_i32(1);
                to.null();
            }
            Self::RemoveConsumer(consumer) => {
                key(consumer).write(connection, to);
                to.put_i64(NONE_DELIVERED);
            }
            Self::Disconnect => {
                to.object(CONNECTION_ID);
                to.string(connection);
                to.put_i64(NONE_DELIVERED);
            }
            Self::Shutdown => {}
        }
    }
}

impl FromBroker {
    /// Takes a frame without its length. Of a dispatch, the start is enough to name its message.
    pub fn read(mut frame: Bytes) -> Result<Self> {
        let from = &mut frame;
        let kind = from.try_get_u8()?;
        from.exactly(HEADER_BYTES)?;
        Ok(match kind {
            BROKER_INFO => {
                from.object(|from, _| from.string())?;
                Self::Introduction(from.string()?)
            }
            RESPONSE => Self::Response(from.try_get_i32()?, None),
            EXCEPTION_RESPONSE => Self::Response(from.try_get_i32()?, Some(throwable(from)?)),
            MESSAGE_DISPATCH => dispatch(from)?,
            CONNECTION_ERROR => Self::Failure(throwable(from)?.1),
            SHUTDOWN_INFO => Self::Failure("it is shutting down".into()),
            CONSUMER_CONTROL if JmsDestination::read(from).and_then(|_| from.flag())? => {
                Self::Failure("it has closed a consumer".into())
            }
            _ => Self::Notice,
        })
    }
}

fn throwable(from: &mut Bytes) -> Result<(String, String)> {
    Ok(from.optional(|from| Ok((from.string()?, from.string()?)))?.unwrap_or_default())
}

fn dispatch(from: &mut Bytes) -> Result<FromBroker> {
    let (consumer, source) = (ConsumerKey::read(from)?.number, JmsDestination::read(from)?);
    let head = from.object(|from, kind| {
        let structure = Structure::of(kind.into()).ok_or("a message is of an unknown type")?;
        from.exactly(HEADER_BYTES)?;
        JmsMessage::read_head(from, structure)
    })?;
    let Some((head, source)) = head.zip(source) else {
        return Ok(FromBroker::EndOfBrowse(consumer));
    };
    let id = head.id.clone();
    let message = head.read_content(from);
    if source.kind == JmsKind::Topic {
        message?;
        return Ok(FromBroker::Advisory { queue: from.object(added_queue)?.flatten() });
    }
    let message = message.and_then(|it| it.read_tail(from)).map(Box::new);
    Ok(FromBroker::Dispatch { consumer, queue: source.name, id, message })
}

fn added_queue(from: &mut Bytes, kind: u8) -> Result<Option<String>> {
    if kind != DESTINATION_INFO {
        return Ok(None);
    }
    from.exactly(HEADER_BYTES).and_then(|_| connection_id(from))?;
    let (destination, is_gone) = (JmsDestination::required(from)?, from.flag()?);
    Ok((destination.kind == JmsKind::Queue && !is_gone).then_some(destination.name))
}
