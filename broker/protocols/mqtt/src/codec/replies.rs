//! Writes the packets that a server sends.

use bytes::BufMut;
use spanmq_api::Error;

use super::{
    codes::{SUCCESS, UNSPECIFIED, before_5},
    packets::{Step, Version},
    properties::*,
};

/// The most that a packet's length can say.
const LONGEST: usize = (1 << 28) - 1;

/// The bytes for a client, in its version and within its limit.
#[derive(Default)]
pub struct Replies {
    pub bytes: Vec<u8>,
    pub version: Version,
    pub maximum_packet: Option<u32>,
    /// Only a CONNACK and a DISCONNECT may then have a reason in words.
    pub wants_no_problems: bool,
}

/// A PUBLISH.
pub struct Outgoing<'a> {
    pub topic: &'a str,
    pub qos: u8,
    pub id: u16,
    pub is_repeat: bool,
    pub retain: bool,
    pub properties: &'a [u8],
    pub payload: &'a [u8],
}

fn varint_bytes(number: usize) -> usize {
    number.max(1).ilog2() as usize / 7 + 1
}

/// Properties with their length before them.
fn block(properties: &[u8]) -> Vec<u8> {
    let mut block = Vec::new();
    put_varint(&mut block, properties.len());
    block.extend(properties);
    block
}

impl Replies {
    /// Begins a packet, unless the client could not take it.
    fn begin(&mut self, first: u8, rest: usize) -> bool {
        let bytes = 1 + varint_bytes(rest) + rest;
        let fits = rest <= LONGEST && self.maximum_packet.is_none_or(|most| bytes <= most as usize);
        if fits {
            self.bytes.reserve(bytes);
            self.bytes.push(first);
            put_varint(&mut self.bytes, rest);
        }
        fits
    }

    fn put(&mut self, first: u8, parts: &[&[u8]]) -> bool {
        let fits = self.begin(first, parts.iter().map(|it| it.len()).sum());
        parts.iter().filter(|_| fits).for_each(|part| self.bytes.extend_from_slice(part));
        fits
    }

    /// A packet of MQTT 5 with a reason in words between its two parts, if that fits. Otherwise it
    /// has `plain` there.
    fn put_explained(
        &mut self,
        first: u8,
        (head, plain, tail): (&[u8], &[u8], &[u8]),
        why: Option<&Error>,
    ) {
        let explained = why.is_some_and(|why| {
            let mut reason = vec![REASON];
            put_text(&mut reason, &format!("{}: {}", why.reason().as_str(), why.message()));
            self.put(first, &[head, &block(&reason), tail])
        });
        if !explained {
            self.put(first, &[head, plain, tail]);
        }
    }

    /// False if the client could not take it.
    pub fn accept(
        &mut self,
        is_present: bool,
        (aliases, window): (u16, u16),
        assigned_id: Option<&str>,
    ) -> bool {
        let head = [u8::from(is_present && self.version != Version::V3_1), SUCCESS];
        if self.version != Version::V5 {
            return self.put(0x20, &[&head]);
        }
        let mut properties = vec![ALIAS_MAXIMUM];
        properties.put_u16(aliases);
        if let Some(id) = assigned_id {
            properties.push(ASSIGNED_ID);
            put_text(&mut properties, id);
        }
        properties.push(RECEIVE_MAXIMUM);
        properties.put_u16(window);
        self.put(0x20, &[&head, &block(&properties)])
    }

    pub fn refuse(&mut self, code: u8, why: Option<&Error>) {
        match self.version {
            Version::V5 => self.put_explained(0x20, (&[0, code], &[0], &[]), why),
            _ => _ = before_5(code).map(|code| self.put(0x20, &[&[0, code]])),
        }
    }

    pub fn disconnect(&mut self, code: u8, why: Option<&Error>) {
        if self.version == Version::V5 {
            self.put_explained(0xE0, (&[code], &[], &[]), why);
        }
    }

    pub fn step(&mut self, step: Step, id: u16) {
        self.put((step as u8) << 4 | if step == Step::Rel { 2 } else { 0 }, &[&id.to_be_bytes()]);
    }

    /// Only MQTT 5 has this.
    pub fn refuse_publish(&mut self, step: Step, id: u16, code: u8, why: &Error) {
        let ([high, low], why) = (id.to_be_bytes(), Some(why).filter(|_| !self.wants_no_problems));
        self.put_explained((step as u8) << 4, (&[high, low, code], &[], &[]), why);
    }

    pub fn subscribed(&mut self, id: u16, codes: &[u8], why: Option<&Error>) {
        if self.version == Version::V5 {
            let why = why.filter(|_| !self.wants_no_problems);
            return self.put_explained(0x90, (&id.to_be_bytes(), &[0], codes), why);
        }
        let codes = Vec::from_iter(codes.iter().map(|code| UNSPECIFIED.min(*code)));
        self.put(0x90, &[&id.to_be_bytes(), &codes]);
    }

    pub fn unsubscribed(&mut self, id: u16, codes: &[u8]) {
        match self.version {
            Version::V5 => self.put(0xB0, &[&id.to_be_bytes(), &[0], codes]),
            _ => self.put(0xB0, &[&id.to_be_bytes()]),
        };
    }

    pub fn pong(&mut self) {
        self.put(0xD0, &[]);
    }

    /// False if the client could not take it.
    pub fn publish(&mut self, it: Outgoing) -> bool {
        let has_properties = self.version == Version::V5;
        let properties = varint_bytes(it.properties.len()) + it.properties.len();
        let rest = 2
            + it.topic.len()
            + 2 * usize::from(it.qos > 0)
            + properties * usize::from(has_properties)
            + it.payload.len();
        if !self.begin(0x30 | u8::from(it.is_repeat) << 3 | it.qos << 1 | u8::from(it.retain), rest)
        {
            return false;
        }
        put_binary(&mut self.bytes, it.topic.as_bytes());
        if it.qos > 0 {
            self.bytes.put_u16(it.id);
        }
        if has_properties {
            put_varint(&mut self.bytes, it.properties.len());
            self.bytes.extend_from_slice(it.properties);
        }
        self.bytes.extend_from_slice(it.payload);
        true
    }
}
