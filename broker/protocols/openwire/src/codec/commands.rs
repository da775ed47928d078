//! What a client sends.

use bytes::{Buf, Bytes};
use spanmq_api::v1::header_value::Value;
use spanmq_front::jms::JmsDestination;

use super::{
    ids::{
        CONNECTION_ID, CONSUMER_ID, Coded, ConsumerKey, MessageId, PRODUCER_ID, ProducerId,
        SESSION_ID, TransactionId, connection_id, skip_brokers,
    },
    message::{JmsMessage, Structure},
    primitives::{Malformed, Read, Result},
    replies::{BROKER_INFO, DESTINATION_INFO, KEEP_ALIVE, MAGIC, RESPONSE, WIRE_FORMAT_INFO},
    values::read_headers,
};

pub const CONNECTION_INFO: u8 = 3;
pub const SESSION_INFO: u8 = 4;
pub const CONSUMER_INFO: u8 = 5;
const PRODUCER_INFO: u8 = 6;
const TRANSACTION_INFO: u8 = 7;
const REMOVE_SUBSCRIPTION_INFO: u8 = 9;
pub const SHUTDOWN_INFO: u8 = 11;
pub const REMOVE_INFO: u8 = 12;
pub const CONSUMER_CONTROL: u8 = 17;
const CONNECTION_CONTROL: u8 = 18;
const MESSAGE_PULL: u8 = 20;
pub const MESSAGE_ACK: u8 = 22;

/// A connection's first frame.
#[derive(Debug)]
pub struct Greeting {
    pub version: i32,
    /// After this much silence either side may close the connection. Zero for never.
    pub max_inactivity_ms: u64,
    pub is_from_spanmq: bool,
}

#[derive(Debug)]
pub struct Frame {
    /// The command's ID, if it asks for a response.
    pub awaits: Option<i32>,
    pub command: Command,
}

#[derive(Debug)]
pub enum Command {
    Connect {
        connection: String,
        client_id: String,
        user: String,
        password: String,
        /// It has a `failover:` transport.
        reconnects: bool,
        has_reconnected: bool,
    },
    AddConsumer(ConsumerInfo),
    AddProducer {
        id: ProducerId,
        destination: Option<JmsDestination>,
        has_window: bool,
    },
    AddDestination(JmsDestination),
    RemoveDestination(JmsDestination),
    Remove {
        removed: Removed,
        /// The last dispatch that reached the application. It is -1 for none, and -2 if unknown.
        last_delivered: i64,
    },
    Unsubscribe(String),
    Send(Box<JmsMessage>),
    Ack(Ack),
    Pull {
        consumer: ConsumerKey,
        /// Zero waits for ever, and a negative one not at all.
        timeout_ms: i64,
    },
    SetPrefetch(ConsumerKey, i32),
    Transaction(i64, TransactionStep),
    KeepAlive,
    Shutdown,
    /// It asks for nothing that needs doing here.
    Notice,
    /// A feature that spanmq lacks.
    Unsupported(&'static str),
}

#[derive(Debug)]
pub struct ConsumerInfo {
    pub key: ConsumerKey,
    pub is_browser: bool,
    pub destination: JmsDestination,
    pub prefetch: i32,
    pub max_pending: i32,
    pub selector: String,
    pub subscription: String,
    pub is_no_local: bool,
    pub is_exclusive: bool,
    pub is_retroactive: bool,
    pub priority: i8,
}

#[derive(Debug)]
pub enum Removed {
    Connection,
    Session(i64),
    Consumer(ConsumerKey),
    Producer(ProducerId),
}

#[derive(Clone, Copy, Debug)]
pub enum TransactionStep {
    Begin,
    Commit,
    Rollback,
}

#[derive(Debug)]
pub struct Ack {
    pub consumer: ConsumerKey,
    pub transaction: Option<i64>,
    pub kind: AckKind,
    pub first: Option<MessageId>,
    pub last: MessageId,
    pub count: i32,
    /// Why a message is poison.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AckKind {
    Delivered,
    Poison,
    Standard,
    Redelivered,
    Individual,
    Unmatched,
    Expired,
}

const XA: Command = Command::Unsupported("XA transactions");

impl Greeting {
    pub fn read(mut from: Bytes) -> Result<Self> {
        if from.try_get_u8()? != WIRE_FORMAT_INFO || from.exactly(MAGIC.len())? != MAGIC {
            return Err("it is no greeting".into());
        }
        let version = from.try_get_i32()?;
        let options = read_headers(from.optional(Bytes::long_bytes)?.unwrap_or_default())?.typed;
        let max_inactivity_ms =
            match options.get("MaxInactivityDuration").and_then(|it| it.value.as_ref()) {
                Some(Value::Integer(ms)) => (*ms).try_into().unwrap_or(0),
                _ => 0,
            };
        let provider = options.get("ProviderName").and_then(|it| it.value.as_ref());
        let is_from_spanmq = matches!(provider, Some(Value::Text(name)) if name == "spanmq");
        Ok(Self { version, max_inactivity_ms, is_from_spanmq })
    }
}

impl Frame {
    /// Takes a frame without its length. Fields that nothing here needs are left unread at its end.
    pub fn read(mut frame: Bytes) -> Result<Self> {
        let from = &mut frame;
        let (kind, id) = (from.try_get_u8()?, from.try_get_i32()?);
        let awaits = from.flag()?.then_some(id);
        let command = match kind {
            MESSAGE_ACK => ack(from)?,
            MESSAGE_PULL => {
                let (consumer, _) = (ConsumerKey::read(from)?, JmsDestination::read(from)?);
                Command::Pull { consumer, timeout_ms: from.try_get_i64()? }
            }
            TRANSACTION_INFO => transaction(from)?,
            CONNECTION_INFO => connect(from)?,
            CONSUMER_INFO => Command::AddConsumer(consumer(from)?),
            PRODUCER_INFO => {
                let (id, destination) = (ProducerId::read(from)?, JmsDestination::read(from)?);
                skip_brokers(from).and_then(|()| from.flag())?;
                Command::AddProducer { id, destination, has_window: from.try_get_i32()? > 0 }
            }
            DESTINATION_INFO => {
                let (_, destination) = (connection_id(from)?, JmsDestination::required(from)?);
                if from.flag()? {
                    Command::RemoveDestination(destination)
                } else {
                    Command::AddDestination(destination)
                }
            }
            REMOVE_SUBSCRIPTION_INFO => {
                Command::Unsubscribe(connection_id(from).and_then(|_| from.string())?)
            }
            REMOVE_INFO => {
                Command::Remove { removed: removed(from)?, last_delivered: from.try_get_i64()? }
            }
            CONSUMER_CONTROL => {
                JmsDestination::read(from).and_then(|_| from.flag())?;
                Command::SetPrefetch(ConsumerKey::read(from)?, from.try_get_i32()?)
            }
            KEEP_ALIVE => Command::KeepAlive,
            SHUTDOWN_INFO => Command::Shutdown,
            // A failover transport replays the responses that it has made up for itself.
            SESSION_INFO | CONNECTION_CONTROL | RESPONSE => Command::Notice,
            BROKER_INFO => Command::Unsupported("network connectors from ActiveMQ brokers"),
            _ => {
                let unknown = || Malformed(format!("it is of the unknown type {kind}").into());
                let message =
                    JmsMessage::read(from, Structure::of(kind.into()).ok_or_else(unknown)?)?;
                if message.transaction == Some(TransactionId::Xa) {
                    XA
                } else {
                    Command::Send(message.into())
                }
            }
        };
        Ok(Self { awaits, command })
    }
}

fn connect(from: &mut Bytes) -> Result<Command> {
    let (connection, client_id, password) = (connection_id(from)?, from.string()?, from.string()?);
    let user = from.string()?;
    // Three flags that are about brokers.
    skip_brokers(from).and_then(|()| from.exactly(3))?;
    Ok(Command::Connect {
        connection,
        client_id,
        user,
        password,
        reconnects: from.flag()?,
        has_reconnected: from.flag()?,
    })
}

fn consumer(from: &mut Bytes) -> Result<ConsumerInfo> {
    Ok(ConsumerInfo {
        key: ConsumerKey::read(from)?,
        is_browser: from.flag()?,
        destination: JmsDestination::required(from)?,
        prefetch: from.try_get_i32()?,
        max_pending: from.try_get_i32()?,
        // These two come after a flag for asynchronous dispatch, and after the client's ID.
        selector: from.flag().and_then(|_| from.string())?,
        subscription: from.string().and_then(|_| from.string())?,
        is_no_local: from.flag()?,
        is_exclusive: from.flag()?,
        is_retroactive: from.flag()?,
        priority: from.try_get_i8()?,
    })
}

fn removed(from: &mut Bytes) -> Result<Removed> {
    let removed = from.object(|from, kind| match kind {
        CONNECTION_ID => from.string().map(|_| Removed::Connection),
        SESSION_ID => from.string().and_then(|_| Ok(Removed::Session(from.try_get_i64()?))),
        CONSUMER_ID => ConsumerKey::read_fields(from).map(Removed::Consumer),
        PRODUCER_ID => ProducerId::read_fields(from).map(Removed::Producer),
        _ => Err("what it removes is of an unknown type".into()),
    });
    removed?.ok_or("it removes nothing".into())
}

fn transaction(from: &mut Bytes) -> Result<Command> {
    connection_id(from)?;
    Ok(match (TransactionId::read(from)?, from.try_get_u8()?) {
        (Some(TransactionId::Local(id)), 0) => Command::Transaction(id, TransactionStep::Begin),
        (Some(TransactionId::Local(id)), 2) => Command::Transaction(id, TransactionStep::Commit),
        (Some(TransactionId::Local(id)), 4) => Command::Transaction(id, TransactionStep::Rollback),
        _ => XA,
    })
}

fn ack(from: &mut Bytes) -> Result<Command> {
    use AckKind::{Delivered, Expired, Individual, Poison, Redelivered, Standard, Unmatched};
    JmsDestination::read(from)?;
    let transaction = match TransactionId::read(from)? {
        Some(TransactionId::Xa) => return Ok(XA),
        Some(TransactionId::Local(id)) => Some(id),
        None => None,
    };
    let kinds = [Delivered, Poison, Standard, Redelivered, Individual, Unmatched, Expired];
    Ok(Command::Ack(Ack {
        transaction,
        consumer: ConsumerKey::read(from)?,
        kind: *kinds.get(usize::from(from.try_get_u8()?)).ok_or("an ack is of an unknown kind")?,
        first: MessageId::read(from)?,
        last: MessageId::read(from)?.ok_or("an ack names no message")?,
        count: from.try_get_i32()?,
        // A throwable is its class and its message.
        cause: from.optional(|from| from.string().and_then(|_| from.string()))?.unwrap_or_default(),
    }))
}
