//! What a consumer receives.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use spanmq_api::{
    packed,
    v1::{self, DeliveryBatch, Properties},
};

use crate::{HeaderValue, MessageId};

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
#[derive(Clone)]
pub struct Delivery {
    batch: Arc<DeliveryBatch>,
    /// Which message of the batch this is.
    index: u64,
    start: usize,
    body_start: usize,
    end: usize,
}

impl Delivery {
    /// The ID that the message's producer was given.
    pub fn id(&self) -> MessageId {
        let sequence = self.batch.first_sequence.wrapping_add(self.index);
        MessageId { series: self.batch.series, sequence }
    }

    /// Where the message was published.
    pub fn destination(&self) -> &str {
        &self.batch.destination
    }

    /// The body.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.batch.packed[self.body_start..self.end]
    }

    /// The body, owned but not copied.
    pub fn body_bytes(&self) -> Bytes {
        self.batch.packed.slice(self.body_start..self.end)
    }

    /// The headers, decoded on each call.
    pub fn headers(&self) -> BTreeMap<String, HeaderValue> {
        let headers = self.properties().headers.into_iter();
        headers.filter_map(|(name, value)| Some((name, HeaderValue::from_wire(value)?))).collect()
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
        self.batch.transient
    }

    /// When a broker took the message in, by that broker's clock.
    pub fn published_at(&self) -> SystemTime {
        let since_epoch = Duration::from_millis(self.batch.published_at_ms);
        SystemTime::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Whether the message may have been delivered before.
    pub fn is_redelivered(&self) -> bool {
        self.batch.redelivered
    }

    /// 1 on the first delivery.
    pub fn delivery_count(&self) -> u32 {
        self.batch.delivery_count.max(1)
    }

    /// The producer's broker has checked that these decode.
    fn properties(&self) -> Properties {
        let item = packed::items(&self.batch.packed[self.start..self.end]).next();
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
#[derive(Debug, Default)]
pub(crate) struct Deliveries {
    batch: Arc<DeliveryBatch>,
    index: u64,
    offset: usize,
}

impl Deliveries {
    pub fn new(batch: DeliveryBatch) -> Self {
        Self { batch: Arc::new(batch), index: 0, offset: 0 }
    }
}

impl Iterator for Deliveries {
    type Item = Delivery;

    #[inline]
    fn next(&mut self) -> Option<Delivery> {
        let (index, start) = (self.index, self.offset);
        let item = packed::items(&self.batch.packed[start..]).next()?;
        let end = start + item.packed_len;
        let body_start = end - item.body.len();
        (self.index, self.offset) = (index + 1, end);
        Some(Delivery { batch: self.batch.clone(), index, start, body_start, end })
    }
}

/// A notice that a live subscriber may have missed messages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// For programs.
    pub reason: GapReason,
    /// For people.
    pub detail: String,
}

/// Why messages may be missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GapReason {
    /// The subscriber fell behind for longer than the destination's `slowAfter`.
    Slow,
    /// Another broker restarted, left, or was out of reach.
    Network,
    /// A message came after a later one from its producer, and was dropped.
    Late,
    /// This client lost its connection. It is subscribed again by the time this is received.
    Reconnected,
    /// A reason that this build does not know.
    Other,
}

impl GapReason {
    /// The name in the gRPC API, without its prefix: `SLOW`, `NETWORK` and so on.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Slow => "SLOW",
            Self::Network => "NETWORK",
            Self::Late => "LATE",
            Self::Reconnected => "RECONNECTED",
            Self::Other => "OTHER",
        }
    }
}

impl Gap {
    pub(crate) fn from_wire(gap: v1::Gap) -> Self {
        let reason = match gap.reason() {
            v1::GapReason::Slow => GapReason::Slow,
            v1::GapReason::Network => GapReason::Network,
            v1::GapReason::Late => GapReason::Late,
            v1::GapReason::Reconnected => GapReason::Reconnected,
            v1::GapReason::Unspecified => GapReason::Other,
        };
        Self { reason, detail: gap.detail }
    }
}
