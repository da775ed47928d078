//! Finds the sections of a message, and checks them.

use crate::codec::{
    Described, Encode, List, Malformed, Result, Value,
    descriptors::{
        APPLICATION_PROPERTIES, DATA, DELIVERY_ANNOTATIONS, FOOTER, HEADER, MESSAGE_ANNOTATIONS,
        PROPERTIES, SEQUENCE, VALUE,
    },
};

pub const KIND_OF_DESTINATION: &str = "x-opt-jms-dest";
pub const KIND_OF_REPLY_TO: &str = "x-opt-jms-reply-to";

#[derive(Clone, Copy, Default)]
pub struct Section<'a> {
    /// Empty if the message does not have it.
    pub raw: &'a [u8],
    /// Without its descriptor.
    pub value: Value<'a>,
}

/// Delivery annotations are for one hop, and are left out.
#[derive(Default)]
pub struct Sections<'a> {
    pub header: Section<'a>,
    pub annotations: Section<'a>,
    pub properties: Section<'a>,
    pub application: Section<'a>,
    /// All the sections of the body.
    pub body: &'a [u8],
    /// The descriptor that they share.
    pub body_kind: Option<u64>,
    pub footer: Section<'a>,
}

#[derive(Clone, Copy, Default)]
pub struct Header {
    pub is_durable: bool,
    pub priority: Option<u8>,
    pub ttl_ms: Option<u32>,
    /// How many of its deliveries have failed.
    pub failures: u32,
}

impl<'a> Section<'a> {
    /// Of one that has been checked.
    pub fn of(raw: &'a [u8]) -> Self {
        let described = Value::all(raw).next().and_then(Value::described);
        Self { raw, value: described.unwrap_or_default().1 }
    }
}

impl<'a> Sections<'a> {
    /// It takes them in any order, since not every client keeps to the specification's.
    pub fn read(message: &'a [u8]) -> Result<Self> {
        let (mut all, mut rest, mut last) = (Self::default(), message, 0);
        while !rest.is_empty() {
            let whole = Value::read(&mut rest)?;
            let (descriptor, value) = whole.described().unwrap_or_default();
            let follows_its_like = std::mem::replace(&mut last, descriptor) == descriptor;
            let slot = match descriptor {
                DELIVERY_ANNOTATIONS => continue,
                HEADER => value.fields::<0>().map(|_| &mut all.header)?,
                MESSAGE_ANNOTATIONS => value.entries().map(|_| &mut all.annotations)?,
                PROPERTIES => value.fields::<0>().map(|_| &mut all.properties)?,
                APPLICATION_PROPERTIES => value.entries().map(|_| &mut all.application)?,
                FOOTER => value.entries().map(|_| &mut all.footer)?,
                DATA | SEQUENCE | VALUE => {
                    let may_repeat = follows_its_like && descriptor != VALUE;
                    if all.body_kind.replace(descriptor).is_some() && !may_repeat {
                        return Err(Malformed("it has two bodies"));
                    }
                    if descriptor == DATA {
                        value.binary()?;
                    }
                    let end = message.len() - rest.len();
                    all.body = &message[end - whole.raw.len() - all.body.len()..end];
                    continue;
                }
                _ => return Err(Malformed("a section is of an unknown kind")),
            };
            if !std::mem::replace(slot, Section { raw: whole.raw, value }).raw.is_empty() {
                return Err(Malformed("it has a section twice"));
            }
        }
        Ok(all)
    }

    /// Null unless the body is one value.
    pub fn value(&self) -> Value<'a> {
        Section::of(if self.body_kind == Some(VALUE) { self.body } else { &[] }).value
    }
}

impl Header {
    pub fn read(list: Value) -> Result<Self> {
        let [durable, priority, ttl, _, failures] = list.fields()?;
        Ok(Self {
            is_durable: durable.flag()?,
            priority: priority.integer()?,
            ttl_ms: ttl.integer()?.filter(|ms| *ms > 0),
            failures: failures.integer()?.unwrap_or_default(),
        })
    }
}

impl Encode for Header {
    fn encode(&self, to: &mut Vec<u8>) {
        let Self { is_durable, priority, ttl_ms, failures } = self;
        Described(HEADER, List(&[is_durable, priority, ttl_ms, &(), failures])).encode(to);
    }
}
