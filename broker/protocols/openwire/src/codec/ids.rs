//! The small objects within commands: IDs and destinations.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};
use spanmq_front::jms::{JmsDestination, JmsKind};

use super::primitives::{Read, Result, Write};

const MESSAGE_ID: u8 = 110;
const LOCAL_TRANSACTION_ID: u8 = 111;
const XA_TRANSACTION_ID: u8 = 112;
pub const CONNECTION_ID: u8 = 120;
pub const SESSION_ID: u8 = 121;
pub const CONSUMER_ID: u8 = 122;
pub const PRODUCER_ID: u8 = 123;
pub const BROKER_ID: u8 = 124;

const KINDS: [(u8, JmsKind); 4] = [
    (100, JmsKind::Queue),
    (101, JmsKind::Topic),
    (102, JmsKind::TempQueue),
    (103, JmsKind::TempTopic),
];

/// A socket carries one JMS connection, so this tells its consumers apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerKey {
    pub session: i64,
    pub number: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ProducerId {
    pub connection: String,
    pub session: i64,
    pub number: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MessageId {
    /// If set, what applications see in place of the producer and the sequence.
    pub text: String,
    pub producer: ProducerId,
    pub sequence: i64,
    /// The broker's own number for a delivery, which comes back in acknowledgements.
    pub dispatch: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TransactionId {
    Local(i64),
    Xa,
}

/// An object that must be there, and of this type.
pub fn required<T>(
    from: &mut Bytes,
    kind: u8,
    read: impl FnOnce(&mut Bytes) -> Result<T>,
) -> Result<T> {
    let read = |from: &mut Bytes, found| {
        if found == kind { read(from) } else { Err("an ID is of the wrong type".into()) }
    };
    from.object(read)?.ok_or("an ID is missing".into())
}

pub fn connection_id(from: &mut Bytes) -> Result<String> {
    Ok(from.object(|from, _| from.string())?.unwrap_or_default())
}

/// Passes over an array of brokers' IDs.
pub fn skip_brokers(from: &mut Bytes) -> Result<()> {
    let skip = |from: &mut Bytes| {
        (0..from.try_get_u16()?)
            .try_for_each(|_| required(from, BROKER_ID, Bytes::string).map(drop))
    };
    from.optional(skip).map(drop)
}

/// The bytes of a destination.
pub trait Coded: Sized {
    fn read(from: &mut Bytes) -> Result<Option<Self>>;
    fn required(from: &mut Bytes) -> Result<Self>;
    fn write(&self, to: &mut Vec<u8>);
}

impl Coded for JmsDestination {
    fn read(from: &mut Bytes) -> Result<Option<Self>> {
        from.object(|from, found| {
            let kind = KINDS.into_iter().find(|it| it.0 == found).map(|it| it.1);
            Ok(Self {
                kind: kind.ok_or("a destination is of an unknown type")?,
                name: from.string()?,
            })
        })
    }

    fn required(from: &mut Bytes) -> Result<Self> {
        Self::read(from)?.ok_or("a destination is missing".into())
    }

    fn write(&self, to: &mut Vec<u8>) {
        KINDS.iter().filter(|it| it.1 == self.kind).for_each(|it| to.object(it.0));
        to.string(&self.name);
    }
}

impl ConsumerKey {
    pub fn read(from: &mut Bytes) -> Result<Self> {
        required(from, CONSUMER_ID, Self::read_fields)
    }

    pub fn read_fields(from: &mut Bytes) -> Result<Self> {
        from.optional(Bytes::short_bytes)?;
        Ok(Self { session: from.try_get_i64()?, number: from.try_get_i64()? })
    }

    pub fn write(self, connection: &str, to: &mut Vec<u8>) {
        to.object(CONSUMER_ID);
        to.string(connection);
        to.put_i64(self.session);
        to.put_i64(self.number);
    }
}

impl ProducerId {
    pub fn read(from: &mut Bytes) -> Result<Self> {
        required(from, PRODUCER_ID, Self::read_fields)
    }

    pub fn read_fields(from: &mut Bytes) -> Result<Self> {
        Ok(Self {
            connection: from.string()?,
            number: from.try_get_i64()?,
            session: from.try_get_i64()?,
        })
    }

    pub fn write(&self, to: &mut Vec<u8>) {
        to.object(PRODUCER_ID);
        to.string(&self.connection);
        to.put_i64(self.number);
        to.put_i64(self.session);
    }
}

impl MessageId {
    pub fn read(from: &mut Bytes) -> Result<Option<Self>> {
        from.object(|from, kind| match kind {
            MESSAGE_ID => Ok(Self {
                text: from.string()?,
                producer: ProducerId::read(from)?,
                sequence: from.try_get_i64()?,
                dispatch: from.try_get_i64()?,
            }),
            _ => Err("a message's ID is of the wrong type".into()),
        })
    }

    pub fn write(&self, to: &mut Vec<u8>) {
        to.object(MESSAGE_ID);
        to.string(&self.text);
        self.producer.write(to);
        to.put_i64(self.sequence);
        to.put_i64(self.dispatch);
    }

    /// The reverse of its display.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.rsplitn(4, ':');
        let [sequence, number, session] = [(); 3].map(|()| parts.next()?.parse().ok());
        let producer =
            ProducerId { connection: parts.next()?.into(), session: session?, number: number? };
        Some(Self { producer, sequence: sequence?, ..Self::default() })
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ProducerId { connection, session, number } = &self.producer;
        write!(f, "{connection}:{session}:{number}:{}", self.sequence)
    }
}

impl TransactionId {
    pub fn read(from: &mut Bytes) -> Result<Option<Self>> {
        from.object(|from, kind| match kind {
            LOCAL_TRANSACTION_ID => {
                let number = from.try_get_i64()?;
                connection_id(from).map(|_| Self::Local(number))
            }
            XA_TRANSACTION_ID => {
                from.try_get_i32()?;
                (0..2)
                    .try_for_each(|_| from.optional(Bytes::long_bytes).map(drop))
                    .map(|()| Self::Xa)
            }
            _ => Err("a transaction's ID is of an unknown type".into()),
        })
    }
}
