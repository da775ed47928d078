//! What a server sends.

use bytes::BufMut;
use spanmq_api::v1::header_value::Value;
use spanmq_front::jms::{JmsDestination, JmsKind};

use super::{
    ids::{BROKER_ID, Coded, ConsumerKey, MessageId, ProducerId},
    message::JmsMessage,
    primitives::Write,
    values::{Headers, write_headers},
};

pub const MAGIC: &[u8] = b"ActiveMQ";
const VERSION: i32 = 12;

pub const WIRE_FORMAT_INFO: u8 = 1;
pub const BROKER_INFO: u8 = 2;
pub const DESTINATION_INFO: u8 = 8;
pub const KEEP_ALIVE: u8 = 10;
pub const CONNECTION_ERROR: u8 = 16;
const PRODUCER_ACK: u8 = 19;
pub const MESSAGE_DISPATCH: u8 = 21;
pub const RESPONSE: u8 = 30;
pub const EXCEPTION_RESPONSE: u8 = 31;

/// Frames for a client, one after another.
#[derive(Default)]
pub struct Replies(pub Vec<u8>);

/// A Java class, and a message.
type Throwable<'a> = (&'a str, &'a str);

fn throwable(to: &mut Vec<u8>, (class, message): Throwable) {
    to.flag(true);
    to.string(class);
    to.string(message);
}

impl Replies {
    pub(super) fn frame(&mut self, kind: u8, fields: impl FnOnce(&mut Vec<u8>)) {
        let start = self.0.len();
        self.0.extend([0, 0, 0, 0, kind]);
        fields(&mut self.0);
        let length = (self.0.len() - start - 4) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_be_bytes());
    }

    /// It has no command ID, and asks for no response.
    fn command(&mut self, kind: u8, fields: impl FnOnce(&mut Vec<u8>)) {
        self.frame(kind, |to| {
            to.put_bytes(0, 5);
            fields(to);
        });
    }

    /// The other side uses only the features that this names, and the lower of each figure.
    pub fn wire_format(&mut self, max_inactivity_ms: u64, max_frame_bytes: usize) {
        let options = [
            ("MaxInactivityDuration", Value::Integer(max_inactivity_ms as i64)),
            // Sic.
            ("MaxInactivityDurationInitalDelay", Value::Integer(10_000)),
            ("MaxFrameSize", Value::Integer(max_frame_bytes as i64)),
            ("TcpNoDelayEnabled", Value::Flag(true)),
            ("ProviderName", Value::Text("spanmq".into())),
        ];
        let typed = options.map(|(name, value)| (name.to_owned(), value.into())).into();
        self.frame(WIRE_FORMAT_INFO, |to| {
            to.put_slice(MAGIC);
            to.put_i32(VERSION);
            to.flag(true);
            to.long_bytes(&write_headers(&Headers { typed, untyped: Vec::new() }));
        });
    }

    pub fn greeting(&mut self, max_inactivity_ms: u64, max_frame_bytes: usize) {
        self.wire_format(max_inactivity_ms, max_frame_bytes);
        self.command(BROKER_INFO, |to| {
            to.object(BROKER_ID);
            to.string("spanmq");
            // No URL, and no peers.
            to.put_bytes(0, 2);
            to.string("spanmq");
            // Five flags, a connection's number and two strings, all about other brokers.
            to.put_bytes(0, 15);
        });
    }

    pub fn keep_alive(&mut self) {
        self.command(KEEP_ALIVE, |_| {});
    }

    pub fn response(&mut self, to_command: i32, exception: Option<Throwable>) {
        self.command(if exception.is_some() { EXCEPTION_RESPONSE } else { RESPONSE }, |to| {
            to.put_i32(to_command);
            exception.into_iter().for_each(|it| throwable(to, it));
        });
    }

    /// For the connection's exception listener.
    pub fn error(&mut self, exception: Throwable) {
        self.command(CONNECTION_ERROR, |to| {
            throwable(to, exception);
            to.null();
        });
    }

    /// Gives a producer room in its window.
    pub fn producer_ack(&mut self, producer: &ProducerId, bytes: usize) {
        self.command(PRODUCER_ACK, |to| {
            producer.write(to);
            to.put_u32(bytes as u32);
        });
    }

    /// With no message, it ends a pull or a browse.
    pub fn dispatch(&mut self, consumer: (&str, ConsumerKey), message: Option<&JmsMessage>) {
        self.dispatch_with(consumer, message, Vec::null);
    }

    fn dispatch_with(
        &mut self,
        (connection, consumer): (&str, ConsumerKey),
        message: Option<&JmsMessage>,
        attachment: impl FnOnce(&mut Vec<u8>),
    ) {
        self.command(MESSAGE_DISPATCH, |to| {
            consumer.write(connection, to);
            let Some(message) = message else { return to.put_bytes(0, 6) };
            message.destination.write(to);
            message.write(to, attachment);
            to.put_i32(message.redeliveries);
        });
    }

    /// Tells a connection's advisory consumer that a temporary destination is there, or is gone.
    pub fn advisory(
        &mut self,
        consumer: (&str, ConsumerKey),
        about: &JmsDestination,
        is_gone: bool,
    ) {
        let producer = ProducerId { connection: "ID:advisory".into(), ..ProducerId::default() };
        let message = JmsMessage {
            destination: JmsDestination {
                kind: JmsKind::Topic,
                name: "ActiveMQ.Advisory.TempQueue".into(),
            },
            id: MessageId { producer, ..MessageId::default() },
            ..JmsMessage::default()
        };
        self.dispatch_with(consumer, Some(&message), |to| {
            to.object(DESTINATION_INFO);
            // No command ID, no response and no connection.
            to.put_bytes(0, 6);
            about.write(to);
            to.flag(is_gone);
            // No timeout, and no path of brokers.
            to.put_bytes(0, 9);
        });
    }
}
