//! ActiveMQ's queues and their messages, as they are to be here.

use spanmq_api::{
    Destination, Error, Kind, Pattern,
    v1::{HeaderValue, Message, header_value::Value},
};
use spanmq_front::jms::{
    names,
    publishing::{DELAY, REPEATS},
};

use crate::{
    codec::{
        JmsDestination, JmsKind, JmsMessage, Malformed, MessageId, read_headers, write_headers,
    },
    convert::{Intake, inflate},
};

/// ActiveMQ sets this on each of its dead letters.
const FAILURE_CAUSE: &str = "dlqDeliveryFailureCause";
/// Added to those, so that a selector can choose the letters of one queue, to move them back.
const ORIGINAL_DESTINATION: &str = "originalDestination";

/// Names a message to the broker that has dispatched it.
#[derive(Clone)]
pub struct Handle {
    pub consumer: i32,
    pub(super) queue: JmsDestination,
    pub(super) id: MessageId,
}

/// A message that is still in one of ActiveMQ's queues.
pub struct Queued {
    pub handle: Handle,
    pub(super) message: Result<Box<JmsMessage>, Malformed>,
}

impl Handle {
    pub fn queue(&self) -> &str {
        &self.queue.name
    }

    /// What ActiveMQ tells messages apart by.
    pub fn unique_id(&self) -> String {
        self.id.to_string()
    }

    /// The same, unless the message came with an ID of its own in another protocol.
    pub fn jms_message_id(&self) -> String {
        match self.id.text.as_str() {
            "" => self.unique_id(),
            text => format!("ID:{}", text.strip_prefix("ID:").unwrap_or(text)),
        }
    }
}

impl Queued {
    /// A persistent message for the queue of the same name, or why there can be none.
    pub fn convert(self, now_ms: i64, max_body_bytes: usize) -> Result<Message, String> {
        let mut jms = *self.message.map_err(|why| why.0)?;
        inflate(&mut jms, 2 * max_body_bytes + 4).map_err(|why| why.0)?;
        // A message in a queue is due, whatever schedule it names.
        let mut headers = read_headers(jms.properties).map_err(|why| why.0)?;
        headers.typed.retain(|name, _| name != DELAY && !REPEATS.contains(&name.as_str()));
        let origin = jms.original_destination.as_ref().and_then(|it| names::destinations(it).ok());
        if let Some([origin]) = origin.as_deref()
            && headers.typed.contains_key(FAILURE_CAUSE)
        {
            let origin = HeaderValue::from(Value::Text(origin.to_string()));
            headers.typed.entry(ORIGINAL_DESTINATION.into()).or_insert(origin);
        }
        jms.properties = write_headers(&headers);
        (jms.destination, jms.transaction) = (self.handle.queue.clone(), None);
        let intake = Intake { now_ms, max_body_bytes, may_resend: true };
        let mut messages = intake.messages(jms).map_err(|exception| exception.message)?;
        let mut message = messages.pop().ok_or("it has no destination")?;
        message.transient = false;
        message.options.get_or_insert_default().metadata.get_or_insert_default().id =
            self.handle.jms_message_id();
        Ok(message)
    }
}

/// The queue here that has this name in JMS, or why there is none.
pub fn queue_here(name: &str) -> Result<Destination, String> {
    let queue = JmsDestination { kind: JmsKind::Queue, name: name.into() };
    let here = names::destinations(&queue).map_err(|error| error.to_string())?;
    match <[Destination; 1]>::try_from(here) {
        Ok([it]) if names::virtual_topic(&it.clone().into()).is_some() => {
            Err("the queue of a virtual topic is a durable subscription here, and is not moved"
                .into())
        }
        Ok([it]) if it.kind() == Kind::Queue && !it.is_temporary() => Ok(it),
        _ => Err("its name is not that of one queue".into()),
    }
}

/// What matches here all that a name with wildcards or commas matches in ActiveMQ.
pub fn patterns(kind: Kind, name: &str) -> Result<Vec<Pattern>, Error> {
    let kind = if kind == Kind::Queue { JmsKind::Queue } else { JmsKind::Topic };
    names::patterns(&JmsDestination { kind, name: name.into() })
}
