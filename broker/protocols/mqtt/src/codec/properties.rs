//! The properties of MQTT 5.

use bytes::{BufMut, Bytes};
use spanmq_api::limits::MAX_HEADER_BYTES;

use super::{
    codes::{MALFORMED, PROTOCOL_ERROR, TOO_LARGE, Violation, malformed},
    reader::{Read, Reader},
};

pub const PAYLOAD_FORMAT: u8 = 1;
pub const MESSAGE_EXPIRY: u8 = 2;
pub const CONTENT_TYPE: u8 = 3;
pub const RESPONSE_TOPIC: u8 = 8;
pub const CORRELATION: u8 = 9;
pub const SUBSCRIPTION_ID: u8 = 11;
pub const SESSION_EXPIRY: u8 = 17;
pub const ASSIGNED_ID: u8 = 18;
pub const METHOD: u8 = 21;
pub const METHOD_DATA: u8 = 22;
pub const WANTS_PROBLEMS: u8 = 23;
pub const WILL_DELAY: u8 = 24;
pub const WANTS_RESPONSE: u8 = 25;
pub const REASON: u8 = 31;
pub const RECEIVE_MAXIMUM: u8 = 33;
pub const ALIAS_MAXIMUM: u8 = 34;
pub const ALIAS: u8 = 35;
pub const USER: u8 = 38;
pub const MAXIMUM_PACKET: u8 = 39;

/// Those that go on to a message's subscribers as they are.
const FORWARDED: [u8; 5] = [PAYLOAD_FORMAT, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION, USER];

#[derive(Default)]
pub struct Properties {
    pub is_text: bool,
    pub message_expiry: Option<u32>,
    pub content_type: String,
    pub response_topic: Option<String>,
    pub correlation: Bytes,
    pub user: Vec<(String, String)>,
    /// The bytes of those that go on to subscribers, in their order.
    pub forwarded: Vec<u8>,
    pub subscription_id: u32,
    pub session_expiry: Option<u32>,
    pub has_method: bool,
    pub wants_no_problems: bool,
    pub will_delay: u32,
    pub receive_maximum: Option<u16>,
    pub alias: Option<u16>,
    pub maximum_packet: Option<u32>,
}

fn not_zero<T: Default + PartialEq>(number: T, code: u8) -> Read<T> {
    let number = Some(number).filter(|it| *it != T::default());
    number.ok_or_else(|| Violation::new(code, "a property is zero that cannot be"))
}

fn flag(byte: u8) -> Read<bool> {
    let flag = (byte <= 1).then_some(byte == 1);
    flag.ok_or_else(|| Violation::new(PROTOCOL_ERROR, "a property is neither 0 nor 1"))
}

impl Properties {
    /// Reads those of a packet that may have user properties and the `allowed` ones.
    pub(super) fn read(from: &mut Reader, allowed: &[u8]) -> Read<Self> {
        let bytes = from.varint()? as usize;
        let from = Reader(from.take(bytes)?);
        if bytes > MAX_HEADER_BYTES {
            let why =
                format!("its properties have {bytes} bytes and the limit is {MAX_HEADER_BYTES}");
            return Err(Violation::new(TOO_LARGE, why));
        }
        Self::read_all(from, allowed)
    }

    /// Whether these bytes could be the `forwarded` ones of a message.
    pub fn are_forwardable(bytes: &Bytes) -> bool {
        Self::read_all(Reader(bytes.clone()), &FORWARDED).is_ok()
    }

    fn read_all(mut from: Reader, allowed: &[u8]) -> Read<Self> {
        let (mut all, mut seen) = (Self::default(), 0_u64);
        while !from.is_empty() {
            let (before, id) = (from.0.clone(), from.u8()?);
            if id != USER && !allowed.contains(&id) {
                return Err(malformed("it has a property that is not for such a packet"));
            } else if id != USER && seen >> id & 1 == 1 {
                return Err(Violation::new(PROTOCOL_ERROR, "it has a property twice"));
            }
            seen |= 1 << id;
            all.read_one(id, &mut from)?;
            if FORWARDED.contains(&id) {
                all.forwarded.extend(&before[..before.len() - from.0.len()]);
            }
        }
        Ok(all)
    }

    fn read_one(&mut self, id: u8, from: &mut Reader) -> Read<()> {
        match id {
            PAYLOAD_FORMAT => self.is_text = from.u8()? == 1,
            MESSAGE_EXPIRY => self.message_expiry = Some(from.u32()?),
            CONTENT_TYPE => self.content_type = from.text()?,
            RESPONSE_TOPIC => self.response_topic = Some(from.topic()?),
            CORRELATION => self.correlation = from.binary()?,
            SUBSCRIPTION_ID => self.subscription_id = not_zero(from.varint()?, MALFORMED)?,
            SESSION_EXPIRY => self.session_expiry = Some(from.u32()?),
            METHOD => self.has_method = from.text().map(|_| true)?,
            METHOD_DATA => _ = from.binary()?,
            WANTS_PROBLEMS => self.wants_no_problems = !flag(from.u8()?)?,
            WANTS_RESPONSE => _ = flag(from.u8()?)?,
            WILL_DELAY => self.will_delay = from.u32()?,
            RECEIVE_MAXIMUM => self.receive_maximum = Some(not_zero(from.u16()?, PROTOCOL_ERROR)?),
            ALIAS_MAXIMUM => _ = from.u16()?,
            ALIAS => self.alias = Some(from.u16()?),
            MAXIMUM_PACKET => self.maximum_packet = Some(not_zero(from.u32()?, PROTOCOL_ERROR)?),
            USER => self.user.push((from.text()?, from.text()?)),
            _ => _ = from.text()?,
        }
        Ok(())
    }
}

pub fn put_varint(to: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        to.push(number as u8 | 0x80);
        number >>= 7;
    }
    to.push(number as u8);
}

pub fn put_binary(to: &mut Vec<u8>, bytes: &[u8]) {
    let bytes = &bytes[..bytes.len().min(u16::MAX.into())];
    to.put_u16(bytes.len() as u16);
    to.extend(bytes);
}

/// A client may close its connection at a control character or a noncharacter, so those are replaced.
pub fn put_text(to: &mut Vec<u8>, text: &str) {
    let is_barred = |it: char| {
        it.is_control() || it as u32 & 0xFFFE == 0xFFFE || ('\u{FDD0}'..='\u{FDEF}').contains(&it)
    };
    let text = text.replace(is_barred, "\u{FFFD}");
    put_binary(to, &text.as_bytes()[..text.floor_char_boundary(u16::MAX.into())]);
}
