//! What an AMQP client sends, as messages here.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::{
    Error, Reason,
    checks::invalid,
    limits::{MAX_HEADER_BYTES, MAX_PRIORITY, RESERVED_PREFIX},
    packed::check_body,
    timestamp,
    v1::{HeaderValue, Message, Metadata, Options, Properties},
};
use spanmq_front::jms::{
    JmsDestination, lacks, names,
    publishing::{addressed, delay_of},
};

use super::{
    headers::{GROUP_SEQUENCE, header_of},
    ids,
    opaque::{ENCODED_BODY, Opaque, Piece, fingerprint},
    sections::{Header, KIND_OF_DESTINATION, KIND_OF_REPLY_TO, Sections},
};
use crate::{
    addresses::{self, kind_by_annotation},
    codec::{
        self, Scalar, Value,
        descriptors::{APPLICATION_PROPERTIES, SEQUENCE},
        extend_map,
    },
    failure::Failure,
};

const REPEATS: [&str; 3] =
    ["x-opt-delivery-cron", "x-opt-delivery-period", "x-opt-delivery-repeat"];
/// The number of a `BytesMessage` in `x-opt-jms-msg-type`.
const JMS_BYTES: i8 = 3;
/// More would not fit the limit on headers.
const MAX_PIECES: usize = 4_096;

/// How a connection's messages are taken.
pub struct Intake {
    pub now_ms: i64,
    pub max_body_bytes: usize,
    /// As in [`Opaque`].
    pub sender: u64,
    /// Only a JMS program has chosen to send a message that is not durable. For others it is the default.
    pub is_jms: bool,
}

/// The properties section.
struct Fields<'a> {
    id: Value<'a>,
    to: Option<&'a str>,
    subject: &'a str,
    reply_to: Option<&'a str>,
    correlation_id: Value<'a>,
    content_type: &'a str,
    is_compressed: bool,
    expires_ms: i64,
    created_ms: i64,
    group: &'a str,
    /// JMS takes it for signed.
    group_sequence: i32,
}

impl<'a> Fields<'a> {
    fn read(list: Value<'a>) -> codec::Result<Self> {
        let [
            id,
            _,
            to,
            subject,
            reply_to,
            correlation_id,
            kind,
            coding,
            expires,
            created,
            group,
            at,
        ] = list.fields()?;
        Ok(Self {
            id,
            to: to.text()?,
            subject: subject.text()?.unwrap_or_default(),
            reply_to: reply_to.text()?,
            correlation_id,
            content_type: kind.text()?.unwrap_or_default(),
            is_compressed: coding.text()?.is_some_and(|it| !it.is_empty() && it != "identity"),
            expires_ms: expires.integer()?.unwrap_or_default(),
            created_ms: created.integer()?.unwrap_or_default(),
            group: group.text()?.unwrap_or_default(),
            group_sequence: at.integer::<i64>()?.unwrap_or_default() as i32,
        })
    }
}

fn too_large(what: &str) -> Error {
    Error::new(Reason::HeadersTooLarge, format!("a message has at most {what}"))
}

/// Whether data of this type is text, as a JMS client would take it.
fn is_textual(content_type: &str) -> bool {
    let kind = content_type.split(';').next().unwrap_or_default().trim();
    kind.starts_with("text/")
        || ["/json", "+json", "/xml", "+xml"].iter().any(|it| kind.ends_with(it))
}

struct Body {
    bytes: Bytes,
    pieces: Vec<Piece>,
    /// It was a string.
    is_text: bool,
    is_encoded: bool,
}

impl Body {
    /// Text and bytes are taken out of their sections, without a copy if there is only one.
    fn of(message: &Bytes, sections: &Sections) -> Result<Self, Error> {
        let (mut pieces, mut contents, mut is_text) = (Vec::new(), Vec::new(), false);
        for section in Value::all(sections.body) {
            let (descriptor, value) = section.described().unwrap_or_default();
            let content = value.content().or(value.is_null().then_some((&[][..], false)));
            let Some((content, is_string)) = content.filter(|_| descriptor != SEQUENCE) else {
                let bytes = message.slice_ref(sections.body);
                let pieces = vec![Piece { prefix: Bytes::new(), bytes: bytes.len() as u32 }];
                return Ok(Self { bytes, pieces, is_text: false, is_encoded: true });
            };
            if pieces.len() == MAX_PIECES {
                return Err(too_large(&format!("{MAX_PIECES} data sections")));
            }
            let prefix = message.slice_ref(&section.raw[..section.raw.len() - content.len()]);
            pieces.push(Piece { prefix, bytes: content.len() as u32 });
            contents.push(content);
            is_text = is_string;
        }
        let bytes = match contents[..] {
            [only] => message.slice_ref(only),
            _ => contents.concat().into(),
        };
        Ok(Self { bytes, pieces, is_text, is_encoded: false })
    }
}

/// The headers, and the section to keep. That loses what a broker has added to a dead letter.
fn headers_of(message: &Bytes, sections: &Sections) -> (BTreeMap<String, HeaderValue>, Bytes) {
    let entries = sections.application.value.entries().into_iter().flatten();
    let typed = entries.clone().filter_map(|(name, value)| {
        Some((name.text().ok()??.to_owned(), header_of(value.scalar()?)))
    });
    let headers = BTreeMap::from_iter(typed);
    if !headers.keys().any(|name| name.starts_with(RESERVED_PREFIX)) {
        return (headers, message.slice_ref(sections.application.raw));
    }
    let is_reserved =
        |name: Value| matches!(name.text(), Ok(Some(it)) if it.starts_with(RESERVED_PREFIX));
    let (kept, mut section) = (entries.filter(|it| !is_reserved(it.0)), Vec::new());
    extend_map(APPLICATION_PROPERTIES, kept, std::iter::empty::<((), ())>(), &mut section);
    (headers, section.into())
}

impl Intake {
    /// A checked message for each destination. With no `target`, the message names them itself.
    pub fn messages(
        &self,
        message: &Bytes,
        target: Option<&JmsDestination>,
    ) -> Result<Vec<Message>, Failure> {
        let sections = Sections::read(message).map_err(Failure::of_message)?;
        if message.len() - sections.body.len() > MAX_HEADER_BYTES {
            return Err(too_large(&format!("{MAX_HEADER_BYTES} bytes beside its body")).into());
        }
        let header = Header::read(sections.header.value).map_err(Failure::of_message)?;
        let fields = Fields::read(sections.properties.value).map_err(Failure::of_message)?;
        let (annotations, body) = (sections.annotations.value, Body::of(message, &sections)?);
        check_body(body.bytes.len(), self.max_body_bytes)?;
        let (mut headers, application) = headers_of(message, &sections);
        let delay = self.delay(annotations)?.or(delay_of(&mut headers)?);
        if fields.group_sequence != 0 {
            let sequence = Scalar::Signed(fields.group_sequence.into(), 4);
            headers.insert(GROUP_SEQUENCE.into(), header_of(sequence));
        }
        let mut options = self.options(header, &fields, annotations);
        options.delay = delay.and_then(|it| it.try_into().ok());
        let mut metadata = metadata(&fields, annotations, &body);
        let opaque = Opaque {
            fingerprint: fingerprint(&headers, (&options, &metadata), &body.bytes),
            sender: self.sender,
            header: message.slice_ref(sections.header.raw),
            annotations: message.slice_ref(sections.annotations.raw),
            properties: message.slice_ref(sections.properties.raw),
            application,
            pieces: body.pieces,
            footer: message.slice_ref(sections.footer.raw),
            expires_ms: fields.expires_ms,
        };
        metadata.amqp = opaque.encode_to_vec().into();
        options.metadata = Some(metadata.into());
        let own;
        let to = match (target, fields.to) {
            (Some(target), _) => target,
            (None, Some(to)) => {
                let kind = kind_by_annotation(annotations.get(KIND_OF_DESTINATION));
                own = addresses::checked(to, kind)?;
                &own
            }
            (None, None) => {
                return Err(invalid("a message needs `to` on a link that has no address").into());
            }
        };
        let properties = Properties { headers, options: Some(options) };
        let mut messages = addressed(to, header.is_durable, properties, body.bytes)?;
        // A queue stores it in any case, and only a persistent one is resent after a failover.
        for message in messages.iter_mut().filter(|it| it.destination.starts_with("queue:")) {
            message.transient &= self.is_jms;
        }
        Ok(messages)
    }

    fn options(&self, header: Header, fields: &Fields, annotations: Value) -> Options {
        let ttl_ms = match fields.expires_ms {
            ..=0 => header.ttl_ms.map(u64::from),
            at_ms => Some(at_ms.saturating_sub(self.now_ms).max(1) as u64),
        };
        // Any text may stand there. Other protocols see only one that names a destination.
        let reply_to = fields.reply_to.and_then(|address| {
            let kind = kind_by_annotation(annotations.get(KIND_OF_REPLY_TO));
            let named = names::destinations(&addresses::destination(address, kind)).ok()?;
            <[_; 1]>::try_from(named).ok().map(|[one]| one.to_string())
        });
        Options {
            key: fields.group.into(),
            last_of_key: fields.group_sequence < 0 && !fields.group.is_empty(),
            priority: header.priority.map(|it| u32::from(it).min(MAX_PRIORITY)),
            ttl: ttl_ms.and_then(|ms| Duration::from_millis(ms).try_into().ok()),
            reply_to: reply_to.unwrap_or_default(),
            correlation_id: ids::text_of(fields.correlation_id),
            ..Options::default()
        }
    }

    fn delay(&self, annotations: Value) -> Result<Option<Duration>, Error> {
        let is_set = |it: Value| !matches!(it.integer::<i64>(), Ok(None | Some(0)));
        if let Some(name) = REPEATS.iter().find(|name| annotations.get(name).is_some_and(is_set)) {
            return Err(lacks(&format!("repeating schedules, which {name} asks for")));
        }
        let milliseconds = |name| match annotations.get(name).unwrap_or_default().scalar() {
            // JavaScript has no other numbers.
            Some(Scalar::Double(ms)) => Ok(Some(ms as i64)),
            _ => (annotations.get(name).unwrap_or_default().integer::<i64>())
                .map_err(|_| invalid(format!("{name} is no number of milliseconds"))),
        };
        let ms = match milliseconds("x-opt-delivery-time")? {
            Some(at_ms) => at_ms.saturating_sub(self.now_ms),
            None => milliseconds("x-opt-delivery-delay")?.unwrap_or_default(),
        };
        Ok((ms > 0).then(|| Duration::from_millis(ms as u64)))
    }
}

fn metadata(fields: &Fields, annotations: Value, body: &Body) -> Metadata {
    let is_text_data = || {
        let jms_kind = annotations.get("x-opt-jms-msg-type").unwrap_or_default();
        is_textual(fields.content_type)
            && !(fields.is_compressed || body.is_encoded)
            && jms_kind.integer() != Ok(Some(JMS_BYTES))
            && str::from_utf8(&body.bytes).is_ok()
    };
    Metadata {
        is_text: body.is_text || is_text_data(),
        content_type: if body.is_encoded { ENCODED_BODY } else { fields.content_type }.into(),
        id: ids::text_of(fields.id),
        sent_at: (fields.created_ms > 0).then(|| timestamp(fields.created_ms as u64)),
        r#type: fields.subject.into(),
        ..Metadata::default()
    }
}
