//! What a consumer receives.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::{Bytes, BytesMut};
use spanmq_api::{
    Token,
    limits::DEFAULT_PRIORITY,
    packed,
    v1::{self, Action, DeliveryBatch, Properties},
};

use super::{batch::ReceivedBatch, settles::Settlement};
use crate::{Gap, HeaderValue, Message, MessageId};

/// The next thing on a subscription.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A message.
    Message(Delivery),
    /// Messages may be missing here.
    Gap(Gap),
}

/// A received message. It points into the buffer that it arrived in, and keeps all of that
/// alive: to hold on to a small body for long, copy it.
///
/// Any task can settle it, while its consumer is open. One that is dropped unsettled comes again
/// after the `ackTimeout`, a reconnect or a close. Where a live subscriber does not confirm,
/// settling does nothing.
#[derive(Clone)]
pub struct Delivery {
    batch: Arc<ReceivedBatch>,
    /// Which message of the batch this is.
    index: usize,
    start: usize,
    body_start: usize,
    end: usize,
}

impl Delivery {
    /// The ID that the message's producer was given.
    pub fn id(&self) -> MessageId {
        let sequence = self.batch.wire.first_sequence.wrapping_add(self.index as u64);
        MessageId { series: self.batch.wire.series, sequence }
    }

    /// Where the message was published.
    pub fn destination(&self) -> &str {
        &self.batch.wire.destination
    }

    /// The body.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.batch.wire.packed[self.body_start..self.end]
    }

    /// The body, owned but not copied.
    pub fn body_bytes(&self) -> Bytes {
        self.batch.wire.packed.slice(self.body_start..self.end)
    }

    /// The headers, decoded on each call.
    pub fn headers(&self) -> BTreeMap<String, HeaderValue> {
        let headers = self.properties().headers.into_iter();
        headers.map(|(name, value)| (name, HeaderValue::from_wire(value))).collect()
    }

    /// The body, if it was sent as a text.
    pub fn text(&self) -> Option<&str> {
        str::from_utf8(self.body()).ok().filter(|_| self.metadata().is_text)
    }

    /// What its sender says that the body is.
    pub fn content_type(&self) -> Option<String> {
        Some(self.metadata().content_type).filter(|it| !it.is_empty())
    }

    /// Its sender's own type for it, which is `JMSType`.
    pub fn message_type(&self) -> Option<String> {
        Some(self.metadata().r#type).filter(|it| !it.is_empty())
    }

    /// Its sender's own ID for it, which is `JMSMessageID`.
    pub fn sender_id(&self) -> Option<String> {
        Some(self.metadata().id).filter(|it| !it.is_empty())
    }

    /// Its sender's own time, which is `JMSTimestamp`.
    pub fn sent_at(&self) -> Option<SystemTime> {
        self.metadata().sent_at?.try_into().ok()
    }

    fn metadata(&self) -> spanmq_api::v1::Metadata {
        *self.properties().options.and_then(|it| it.metadata).unwrap_or_default()
    }

    /// The key that orders it.
    pub fn key(&self) -> Option<String> {
        Some(self.properties().options?.key).filter(|key| !key.is_empty())
    }

    /// Whether its key has come to this consumer with it, and now
    /// [sticks](crate::Subscription::sticky_keys) there.
    pub fn is_first_of_key(&self) -> bool {
        self.batch.wire.first_of_key
    }

    /// Whether its sender has made it the [last of its key](Message::last_of_key).
    pub fn is_last_of_key(&self) -> bool {
        self.properties().options.is_some_and(|options| options.last_of_key)
    }

    /// From 0 to 9.
    pub fn priority(&self) -> u8 {
        let priority = self.properties().options.and_then(|options| options.priority);
        priority.unwrap_or(DEFAULT_PRIORITY).try_into().unwrap_or(u8::MAX)
    }

    /// The destination that an answer should go to.
    pub fn reply_to(&self) -> Option<String> {
        Some(self.properties().options?.reply_to).filter(|name| !name.is_empty())
    }

    /// What ties an answer to its request.
    pub fn correlation_id(&self) -> Option<String> {
        Some(self.properties().options?.correlation_id).filter(|id| !id.is_empty())
    }

    /// Whether the message was published as transient.
    pub fn is_transient(&self) -> bool {
        self.batch.wire.transient
    }

    /// When a broker took the message in, by that broker's clock.
    pub fn published_at(&self) -> SystemTime {
        let since_epoch = Duration::from_millis(self.batch.wire.published_at_ms);
        SystemTime::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Whether the message may have been delivered before.
    pub fn is_redelivered(&self) -> bool {
        self.batch.wire.redelivered
    }

    /// 1 on the first delivery.
    pub fn delivery_count(&self) -> u32 {
        self.batch.wire.delivery_count.max(1)
    }

    /// The answer to this message, if it asks for one: to publish, or to add to a transaction.
    pub fn reply<'a>(&self, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Option<Message<'a>> {
        let message = Message { destination: self.reply_to()?.into(), ..Message::new("", body) };
        Some(message.correlation_id(self.correlation_id().unwrap_or_else(|| self.id().to_string())))
    }

    /// Done with, for good.
    #[inline]
    pub fn ack(&self) -> Settlement {
        self.settle(Action::Ack)
    }

    /// Failed: it comes again after a backoff, or becomes a dead letter.
    pub fn nack(&self) -> Settlement {
        self.settle(Action::Nack)
    }

    /// Can never succeed: it becomes a dead letter at once.
    pub fn reject(&self) -> Settlement {
        self.settle(Action::Reject)
    }

    /// Not acted on: it goes back in its place at once, as if it had never been delivered.
    pub fn release(&self) -> Settlement {
        self.settle(Action::Release)
    }

    /// Still at work: starts its `ackTimeout` again.
    pub fn extend(&self) -> Settlement {
        self.settle(Action::Extend)
    }

    #[inline]
    fn settle(&self, action: Action) -> Settlement {
        self.batch.settle(self.index, action, || self.key())
    }

    #[inline]
    pub(crate) fn is_revoked(&self) -> bool {
        self.batch.tokens().is_some_and(|tokens| tokens.is_revoked(self.index))
    }

    pub(crate) fn stored_token(&self) -> Option<Token> {
        self.batch.stored_token(self.index)
    }

    /// A commit has acknowledged it.
    pub(crate) fn mark_settled(&self) {
        self.batch.tokens().inspect(|tokens| tokens.mark_settled(self.index));
    }

    pub(crate) fn browsed(wire: v1::Delivery) -> Option<Self> {
        let id = MessageId::parse(&wire.id).unwrap_or(MessageId { series: 0, sequence: 0 });
        let published_at = wire.published_at.and_then(|time| SystemTime::try_from(time).ok());
        let since_epoch =
            published_at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        let properties = Properties { headers: wire.headers, options: wire.options };
        let mut bytes = BytesMut::new();
        packed::push(&mut bytes, &properties, &wire.body);
        let batch = DeliveryBatch {
            destination: wire.destination,
            transient: wire.transient,
            series: id.series,
            first_sequence: id.sequence,
            packed: bytes.freeze(),
            published_at_ms: since_epoch.unwrap_or_default().as_millis() as u64,
            tokens: None,
            redelivered: wire.redelivered,
            delivery_count: wire.delivery_count.saturating_add(1),
            first_of_key: false,
        };
        Deliveries::new(Arc::new(ReceivedBatch::without_tokens(batch))).next()
    }

    /// The producer's broker has checked that these decode.
    fn properties(&self) -> Properties {
        let item = packed::items(&self.batch.wire.packed[self.start..self.end]).next();
        item.and_then(|item| item.decode_properties().ok()).unwrap_or_default()
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("id", &self.id())
            .field("destination", &self.destination())
            .field("body_len", &self.body().len())
            .finish_non_exhaustive()
    }
}

/// The messages of a batch that have not been handed out yet.
#[derive(Default)]
pub(super) struct Deliveries {
    batch: Arc<ReceivedBatch>,
    index: usize,
    offset: usize,
}

impl Deliveries {
    pub fn new(batch: Arc<ReceivedBatch>) -> Self {
        Self { batch, index: 0, offset: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.offset == self.batch.wire.packed.len()
    }

    /// Whether one that has been handed out is still held.
    pub fn has_unsettled(&self) -> bool {
        self.batch.tokens().is_some_and(|tokens| (0..self.index).any(|it| tokens.is_held(it)))
    }

    /// What is left, if it has tokens to give back.
    pub fn abandon(self) -> Option<DeliveryBatch> {
        self.batch.split_off(self.index, self.offset)
    }
}

impl Iterator for Deliveries {
    type Item = Delivery;

    #[inline]
    fn next(&mut self) -> Option<Delivery> {
        let (index, start) = (self.index, self.offset);
        let item = packed::items(&self.batch.wire.packed[start..]).next()?;
        let end = start + item.packed_len;
        let body_start = end - item.body.len();
        (self.index, self.offset) = (index + 1, end);
        Some(Delivery { batch: self.batch.clone(), index, start, body_start, end })
    }
}
