//! Reads the packets that a client sends.

use bytes::Bytes;
use spanmq_front::session::Size;

use super::{
    codes::{BAD_VERSION, PROTOCOL_ERROR, QUOTA_EXCEEDED, Violation, malformed},
    properties::*,
    reader::{Read, Reader, varint},
};

/// In one packet, and in one session.
pub const MAX_FILTERS: usize = 1_000;

const OF_CONNECT: &[u8] = &[
    SESSION_EXPIRY,
    RECEIVE_MAXIMUM,
    MAXIMUM_PACKET,
    ALIAS_MAXIMUM,
    WANTS_RESPONSE,
    WANTS_PROBLEMS,
    METHOD,
    METHOD_DATA,
];
const OF_WILL: &[u8] =
    &[PAYLOAD_FORMAT, MESSAGE_EXPIRY, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION, WILL_DELAY];
const OF_PUBLISH: &[u8] =
    &[PAYLOAD_FORMAT, MESSAGE_EXPIRY, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION, ALIAS];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Version {
    V3_1,
    #[default]
    V3_1_1,
    V5,
}

pub struct Connect {
    pub starts_anew: bool,
    pub keep_alive_seconds: u16,
    pub properties: Properties,
    pub client_id: String,
    pub will: Option<Will>,
    pub user: String,
    pub password: String,
}

pub type Will = Publish;

pub struct Publish {
    /// Empty where an alias stands for it.
    pub topic: String,
    pub qos: u8,
    pub retain: bool,
    /// Zero at QoS 0.
    pub id: u16,
    pub properties: Option<Box<Properties>>,
    pub payload: Bytes,
}

/// One of a SUBSCRIBE's.
pub struct Filter {
    pub text: String,
    pub qos: u8,
    pub no_local: bool,
    pub retain_as_published: bool,
    /// Retained messages are sent always at 0, to a new subscription at 1, and never at 2.
    pub retain_handling: u8,
}

/// The packets that follow a PUBLISH, by their types.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Ack = 4,
    Rec = 5,
    Rel = 6,
    Comp = 7,
}

pub enum Packet {
    Publish(Publish),
    Step { step: Step, id: u16, code: u8 },
    Subscribe { id: u16, subscription_id: u32, filters: Vec<Filter> },
    Unsubscribe { id: u16, filters: Vec<String> },
    Ping,
    Disconnect { code: u8, session_expiry: Option<u32> },
}

pub fn size_of_next(unread: &[u8]) -> Read<Size> {
    let length = varint(unread.get(1..).unwrap_or_default())?;
    Ok(length.map_or(Size::Unknown, |(rest, bytes)| Size::Exactly(1 + bytes + rest as usize)))
}

/// A whole packet's first byte, and what follows its length.
fn open(frame: Bytes) -> Read<(u8, Reader)> {
    let mut from = Reader(frame);
    let first = from.u8()?;
    from.varint().map(|_| (first, from))
}

fn properties(from: &mut Reader, version: Version, allowed: &[u8]) -> Read<Properties> {
    if version == Version::V5 { Properties::read(from, allowed) } else { Ok(Properties::default()) }
}

fn check_name(topic: &str) -> Read<()> {
    match topic.is_empty() || topic.contains(['+', '#']) {
        true => Err(Violation::new(PROTOCOL_ERROR, "a topic is empty, or has a wildcard")),
        false => Ok(()),
    }
}

fn message_properties(
    from: &mut Reader,
    version: Version,
    allowed: &[u8],
) -> Read<Option<Box<Properties>>> {
    match from.0.first() {
        _ if version != Version::V5 => Ok(None),
        Some(0) => from.u8().map(|_| None),
        _ => {
            let properties = Properties::read(from, allowed)?;
            properties.response_topic.as_deref().map_or(Ok(()), check_name)?;
            Ok(Some(properties.into()))
        }
    }
}

fn filter(from: &mut Reader) -> Read<String> {
    let text = from.topic()?;
    let mut levels = text.split('/').peekable();
    while let Some(level) = levels.next() {
        if level.contains(['+', '#']) && level != "+" && (level != "#" || levels.peek().is_some()) {
            return Err(malformed("a wildcard is not a whole level, or \"#\" is not the last"));
        }
    }
    if text.is_empty() { Err(malformed("a filter is empty")) } else { Ok(text) }
}

/// Reads to the end of a packet, which has at least one.
fn list<T>(from: &mut Reader, read: impl Fn(&mut Reader) -> Read<T>) -> Read<Vec<T>> {
    let mut all = vec![read(from)?];
    while !from.is_empty() {
        if all.len() == MAX_FILTERS {
            let why = format!("it has more than the limit of {MAX_FILTERS} filters");
            return Err(Violation::new(QUOTA_EXCEEDED, why));
        }
        all.push(read(from)?);
    }
    Ok(all)
}

impl Connect {
    /// Sets `version` as soon as that is known, since a refusal is written in it.
    pub fn read(frame: Bytes, version: &mut Version) -> Read<Self> {
        let (0x10, mut from) = open(frame)? else {
            return Err(malformed("the first packet is no CONNECT"));
        };
        *version = match (&from.binary()?[..], from.u8()?) {
            (b"MQIsdp", 3) => Version::V3_1,
            (b"MQTT", 4) => Version::V3_1_1,
            (b"MQTT", 5) => Version::V5,
            (_, level) => {
                let why = format!("its version is {level}, and those here are 3.1, 3.1.1 and 5");
                return Err(Violation::new(BAD_VERSION, why));
            }
        };
        let (version, flags, keep_alive_seconds) = (*version, from.u8()?, from.u16()?);
        let [reserved, starts_anew, has_will, retain, has_password, has_user] =
            [0, 1, 2, 5, 6, 7].map(|bit| flags >> bit & 1 == 1);
        let qos = flags >> 3 & 3;
        if reserved
            || qos == 3
            || !has_will && (qos > 0 || retain)
            || has_password && !has_user && version != Version::V5
        {
            return Err(malformed("its flags contradict each other"));
        }
        let properties = properties(&mut from, version, OF_CONNECT)?;
        // Some clients leave an empty ID out altogether.
        let client_id = if from.is_empty() { String::new() } else { from.text()? };
        let mut will = None;
        if has_will {
            let properties = message_properties(&mut from, version, OF_WILL)?;
            let (topic, payload) = (from.topic()?, Bytes::copy_from_slice(&from.binary()?));
            check_name(&topic)?;
            will = Some(Will { topic, qos, retain, id: 0, properties, payload });
        }
        let user = if has_user { from.text()? } else { String::new() };
        let password = if has_password { from.binary()? } else { Bytes::new() };
        let password = String::from_utf8_lossy(&password).into();
        from.end()?;
        Ok(Self { starts_anew, keep_alive_seconds, properties, client_id, will, user, password })
    }
}

impl Publish {
    fn read(flags: u8, mut from: Reader, version: Version) -> Read<Self> {
        let (qos, retain, topic) = (flags >> 1 & 3, flags & 1 == 1, from.topic()?);
        let id = match qos {
            0 => 0,
            3 => return Err(malformed("its QoS is 3")),
            _ => from.packet_id()?,
        };
        let properties = message_properties(&mut from, version, OF_PUBLISH)?;
        if !topic.is_empty() || properties.as_ref().is_none_or(|it| it.alias.is_none()) {
            check_name(&topic)?;
        }
        Ok(Self { topic, qos, retain, id, properties, payload: from.0 })
    }
}

impl Filter {
    fn read(from: &mut Reader, version: Version) -> Read<Self> {
        let (text, options) = (filter(from)?, from.u8()?);
        let (qos, retain_handling) = (options & 3, options >> 4);
        if qos == 3 || retain_handling > 2 || version != Version::V5 && options > 2 {
            return Err(malformed("a subscription's options are out of range"));
        }
        let (no_local, retain_as_published) = (options & 4 != 0, options & 8 != 0);
        if no_local && text.starts_with("$share/") {
            return Err(Violation::new(PROTOCOL_ERROR, "a shared subscription has No Local"));
        }
        Ok(Self { text, qos, no_local, retain_as_published, retain_handling })
    }
}

/// A reason code and properties, each of which may be left off the end.
fn ending(from: &mut Reader, version: Version, allowed: &[u8]) -> Read<(u8, Option<u32>)> {
    let code = if version != Version::V5 || from.is_empty() { 0 } else { from.u8()? };
    Ok((
        code,
        if from.is_empty() { None } else { properties(from, version, allowed)?.session_expiry },
    ))
}

impl Packet {
    /// Reads any but a connection's first.
    pub fn read(frame: Bytes, version: Version) -> Read<Self> {
        let (first, mut from) = open(frame)?;
        // MQTT 3.1 marks any packet that it repeats.
        let flags = first & if version == Version::V3_1 { 7 } else { 15 };
        let mut step = |step| {
            Ok(Self::Step {
                step,
                id: from.packet_id()?,
                code: ending(&mut from, version, &[REASON])?.0,
            })
        };
        let packet = match (first >> 4, flags) {
            (3, _) => return Publish::read(flags, from, version).map(Self::Publish),
            (4, 0) => step(Step::Ack)?,
            (5, 0) => step(Step::Rec)?,
            (6, 2) => step(Step::Rel)?,
            (7, 0) => step(Step::Comp)?,
            (8, 2) => Self::Subscribe {
                id: from.packet_id()?,
                subscription_id: properties(&mut from, version, &[SUBSCRIPTION_ID])?
                    .subscription_id,
                filters: list(&mut from, |from| Filter::read(from, version))?,
            },
            (10, 2) => {
                let (id, _) = (from.packet_id()?, properties(&mut from, version, &[])?);
                Self::Unsubscribe { id, filters: list(&mut from, filter)? }
            }
            (12, 0) => Self::Ping,
            (14, 0) => {
                let (code, session_expiry) = ending(&mut from, version, &[SESSION_EXPIRY, REASON])?;
                Self::Disconnect { code, session_expiry }
            }
            (0 | 4..=8 | 10 | 12 | 14, _) => return Err(malformed("its first byte is reserved")),
            _ => {
                return Err(Violation::new(
                    PROTOCOL_ERROR,
                    "it is a server's packet, an AUTH or a second CONNECT",
                ));
            }
        };
        from.end().map(|()| packet)
    }
}
