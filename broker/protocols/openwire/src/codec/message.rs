//! A JMS message, as it is sent and as it is dispatched.

use bytes::{Buf, BufMut, Bytes};
use spanmq_front::jms::JmsDestination;

use super::{
    ids::{Coded, MessageId, ProducerId, TransactionId, skip_brokers},
    primitives::{Read, Result, Write},
};

/// The kinds of JMS message, by their types in OpenWire.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Structure {
    #[default]
    Plain = 23,
    Bytes = 24,
    Map = 25,
    Object = 26,
    Stream = 27,
    Text = 28,
    Blob = 29,
}

impl Structure {
    pub fn of(kind: u32) -> Option<Self> {
        let all = [
            Self::Plain,
            Self::Bytes,
            Self::Map,
            Self::Object,
            Self::Stream,
            Self::Text,
            Self::Blob,
        ];
        all.into_iter().find(|it| *it as u32 == kind)
    }
}

#[derive(Debug, Default)]
pub struct JmsMessage {
    pub structure: Structure,
    pub destination: JmsDestination,
    pub transaction: Option<TransactionId>,
    /// Where it was sent, if a broker has passed it on to another destination.
    pub original_destination: Option<JmsDestination>,
    pub id: MessageId,
    pub group: String,
    pub group_sequence: i32,
    pub correlation_id: String,
    pub is_persistent: bool,
    pub expiration_ms: i64,
    pub priority: i8,
    pub reply_to: Option<JmsDestination>,
    pub timestamp_ms: i64,
    pub jms_type: String,
    pub content: Option<Bytes>,
    pub properties: Bytes,
    pub is_compressed: bool,
    pub redeliveries: i32,
    pub user_id: String,
    /// These three are the broker's to set.
    pub received_ms: i64,
    pub dispatched_ms: i64,
    pub is_first_of_group: bool,
}

impl JmsMessage {
    /// The fields after its `user_id` are for brokers.
    pub fn read(from: &mut Bytes, structure: Structure) -> Result<Self> {
        Self::read_head(from, structure)?.read_content(from)?.read_tail(from)
    }

    /// Its fields up to its ID.
    pub(super) fn read_head(from: &mut Bytes, structure: Structure) -> Result<Self> {
        let mut it = Self { structure, ..Self::default() };
        // An advisory has no producer.
        from.object(|from, _| ProducerId::read_fields(from))?;
        (it.destination, it.transaction) =
            (JmsDestination::required(from)?, TransactionId::read(from)?);
        it.original_destination = JmsDestination::read(from)?;
        it.id = MessageId::read(from)?.ok_or("a message has no ID")?;
        Ok(it)
    }

    /// Those that follow, up to the object that an advisory carries.
    pub(super) fn read_content(self, from: &mut Bytes) -> Result<Self> {
        let mut it = self;
        TransactionId::read(from)?;
        (it.group, it.group_sequence) = (from.string()?, from.try_get_i32()?);
        (it.correlation_id, it.is_persistent) = (from.string()?, from.flag()?);
        (it.expiration_ms, it.priority) = (from.try_get_i64()?, from.try_get_i8()?);
        (it.reply_to, it.timestamp_ms) = (JmsDestination::read(from)?, from.try_get_i64()?);
        (it.jms_type, it.content) = (from.string()?, from.optional(Bytes::long_bytes)?);
        it.properties = from.optional(Bytes::long_bytes)?.unwrap_or_default();
        Ok(it)
    }

    pub(super) fn read_tail(self, from: &mut Bytes) -> Result<Self> {
        let mut it = self;
        from.null().and_then(|()| from.null())?;
        (it.is_compressed, it.redeliveries) = (from.flag()?, from.try_get_i32()?);
        skip_brokers(from)?;
        from.try_get_i64()?;
        it.user_id = from.string()?;
        Ok(it)
    }

    /// `attachment` writes the object that an advisory carries, or null.
    pub fn write(&self, to: &mut Vec<u8>, attachment: impl FnOnce(&mut Vec<u8>)) {
        to.object(self.structure as u8);
        // It has no command ID, and asks for no response.
        to.put_bytes(0, 5);
        self.id.producer.write(to);
        self.destination.write(to);
        // No transaction.
        to.null();
        match &self.original_destination {
            Some(original) => original.write(to),
            None => to.null(),
        }
        self.id.write(to);
        to.null();
        to.string(&self.group);
        to.put_i32(self.group_sequence);
        to.string(&self.correlation_id);
        to.flag(self.is_persistent);
        to.put_i64(self.expiration_ms);
        to.put_i8(self.priority);
        match &self.reply_to {
            Some(reply_to) => reply_to.write(to),
            None => to.null(),
        }
        to.put_i64(self.timestamp_ms);
        to.string(&self.jms_type);
        for part in [self.content.as_ref(), Some(&self.properties).filter(|it| !it.is_empty())] {
            to.flag(part.is_some());
            part.into_iter().for_each(|bytes| to.long_bytes(bytes));
        }
        attachment(to);
        to.null();
        to.flag(self.is_compressed);
        to.put_i32(self.redeliveries);
        // No path of brokers, and no time of arrival.
        to.put_bytes(0, 9);
        to.string(&self.user_id);
        // Two flags, and no cluster.
        to.put_bytes(0, 3);
        to.put_i64(self.received_ms);
        to.put_i64(self.dispatched_ms);
        to.flag(self.is_first_of_group);
    }

    /// What the client counts it as, in its producer's window.
    pub fn window_bytes(&self) -> usize {
        1_024 + self.properties.len() + self.content.as_ref().map_or(0, Bytes::len)
    }
}
