//! A batch of messages, indexed so that each can be read by its offset.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use prost::Message;
use spanmq_api::{
    Candidate, Destination, Selector,
    internal::v1::{Ids, Messages, Publication},
    limits::{DEFAULT_PRIORITY, MAX_PRIORITY},
    packed, partitions,
    v1::{DeliveryBatch, Options, Properties, header_value::Value},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::{
    access::digest,
    offsets::{Span, overlap},
};

/// Delays are rounded up to this, so that neighbours share a timer.
const DELAY_STEP_MS: u64 = 10;

/// The header that makes a message a dead letter, and its value for one that expired.
pub const DEAD_REASON: &str = "spanmq-dead-reason";
pub const EXPIRED: &str = "expired";
/// How long the dead letter of an expired message is kept. It is the letter's own time to live.
pub const EXPIRED_KEPT: Duration = Duration::from_hours(7 * 24);

/// A record of packed messages, with what a home needs to know of each. A batch that is not stored
/// yet has its sequence numbers for offsets.
pub struct IndexedBatch {
    pub destination: Destination,
    pub record: Messages,
    info: Vec<MessageInfo>,
}

/// A batch that has been read from the log, and the part of it that was asked for.
pub type BatchPart = (Arc<IndexedBatch>, Span);

/// One message's place in its batch, and its options.
#[derive(Clone, Copy)]
pub struct MessageInfo {
    start: u32,
    pub bytes: u32,
    /// A hash of the ordering key, or zero. Keys that collide are merely ordered together.
    pub key: u64,
    pub is_last_of_key: bool,
    /// Zero when there is no delay.
    pub due_ms: u64,
    /// `u64::MAX` when there is no time to live.
    pub expires_ms: u64,
    pub priority: u8,
    pub idempotent: bool,
    pub asks_to_be_retained: bool,
    /// Whether this is the dead letter of a message that expired.
    pub is_expired_letter: bool,
}

/// [`Properties`] without the cost of decoding the headers.
#[derive(Message)]
struct OnlyOptions {
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
}

impl MessageInfo {
    fn set_options(&mut self, options: &Options, published_at_ms: u64) {
        let after = |ms: u64| (ms > 0).then(|| published_at_ms.saturating_add(ms));
        if !options.key.is_empty() {
            self.key = xxh3_64(options.key.as_bytes()).max(1);
            self.is_last_of_key = options.last_of_key;
        }
        self.expires_ms = options.ttl.map(packed::milliseconds).and_then(after).unwrap_or(u64::MAX);
        if let Some(due_ms) = options.delay.map(packed::milliseconds).and_then(after) {
            let rounded_ms = due_ms.div_ceil(DELAY_STEP_MS).saturating_mul(DELAY_STEP_MS);
            self.due_ms = if rounded_ms < self.expires_ms { rounded_ms } else { due_ms };
        }
        self.priority = options.priority.unwrap_or(DEFAULT_PRIORITY).min(MAX_PRIORITY) as u8;
        self.idempotent = !options.idempotency_key.is_empty();
        self.asks_to_be_retained = options.retain;
    }

    pub fn with_priority(priority: u8) -> Self {
        Self { priority, ..Self::PLAIN }
    }

    pub const PLAIN: Self = Self {
        start: 0,
        bytes: 0,
        key: 0,
        is_last_of_key: false,
        due_ms: 0,
        expires_ms: u64::MAX,
        priority: DEFAULT_PRIORITY as u8,
        idempotent: false,
        asks_to_be_retained: false,
        is_expired_letter: false,
    };
}

impl IndexedBatch {
    /// `None` if the record is empty or malformed. `likely` saves checking the same name again.
    pub fn new(record: Messages, likely: Option<&Destination>) -> Option<Self> {
        let destination = match likely {
            Some(likely) if *likely.as_bytes() == record.destination => likely.clone(),
            _ => Destination::from_bytes(&record.destination).ok()?,
        };
        let total = u32::try_from(record.packed.len()).ok()?;
        // Many have one message.
        let (mut info, mut start) = (Vec::with_capacity(1), 0);
        for item in packed::items(&record.packed) {
            let bytes = item.packed_len as u32;
            let mut found = MessageInfo { start, bytes, ..MessageInfo::PLAIN };
            if !item.properties.is_empty()
                && let Some(options) = OnlyOptions::decode(item.properties).ok()?.options
            {
                found.set_options(&options, record.published_at_ms);
                // The time to live spares reading the headers of nearly every message.
                let (ttl, kept) = (options.ttl.map(|it| it.seconds), EXPIRED_KEPT.as_secs() as i64);
                let expired = |it| text_header(&it, DEAD_REASON) == Some(EXPIRED);
                found.is_expired_letter =
                    ttl >= Some(kept) && item.decode_properties().is_ok_and(expired);
            }
            start += found.bytes;
            info.push(found);
        }
        let positions = &record.positions;
        let reach = positions.last().map_or(info.len() as u64, |last| u64::from(*last) + 1);
        record.first_offset.max(record.first_sequence).checked_add(reach)?;
        let are_ascending = positions.is_empty()
            || positions.len() == info.len()
                && positions[0] == 0
                && positions.is_sorted_by(|a, b| a < b);
        (start == total && total > 0 && are_ascending).then_some(Self { destination, record, info })
    }

    pub fn from_publication(publication: Publication, positions: Vec<u32>) -> Option<Self> {
        let record = Messages {
            positions,
            first_offset: publication.first_sequence,
            destination: publication.destination,
            series: publication.series,
            first_sequence: publication.first_sequence,
            published_at_ms: publication.published_at_ms,
            packed: publication.packed,
            transient: publication.transient,
            ..Messages::default()
        };
        Self::new(record, None)
    }

    pub fn from_delivery(batch: DeliveryBatch, first_offset: u64) -> Option<Self> {
        let record = Messages {
            first_offset,
            destination: batch.destination.into(),
            series: batch.series,
            first_sequence: batch.first_sequence,
            published_at_ms: batch.published_at_ms,
            packed: batch.packed,
            transient: batch.transient,
            ..Messages::default()
        };
        Self::new(record, None)
    }

    /// Makes it and its idempotency keys this account's own.
    pub fn sent_by(mut self, account: &str) -> Self {
        account.clone_into(&mut self.record.account);
        self
    }

    pub fn span(&self) -> Span {
        self.record.first_offset..self.record.first_offset + self.info.len() as u64
    }

    pub fn info(&self, offset: u64) -> &MessageInfo {
        &self.info[(offset - self.record.first_offset) as usize]
    }

    fn byte_range(&self, span: &Span) -> std::ops::Range<usize> {
        let last = self.info(span.end - 1);
        self.info(span.start).start as usize..(last.start + last.bytes) as usize
    }

    pub fn bytes(&self, span: &Span) -> u64 {
        self.byte_range(span).len() as u64
    }

    pub fn packed(&self, span: &Span) -> Bytes {
        self.record.packed.slice(self.byte_range(span))
    }

    /// The bytes of all its messages.
    pub fn size(&self) -> u64 {
        self.record.packed.len() as u64
    }

    /// What this takes in memory, roughly.
    pub fn weight(&self) -> usize {
        self.record.packed.len() + self.info.capacity() * size_of::<MessageInfo>() + 512
    }

    /// A message's properties and body. Headers that do not decode count as none.
    pub fn open(&self, offset: u64) -> (Properties, &[u8]) {
        let item = packed::items(&self.record.packed[self.info(offset).start as usize..]).next();
        item.map(|item| (item.decode_properties().unwrap_or_default(), item.body))
            .unwrap_or_default()
    }

    pub fn is_dead_letter(&self, offset: u64) -> bool {
        self.open(offset).0.headers.contains_key(DEAD_REASON)
    }

    /// Durable subscriptions take no transient messages, unless those are dead letters or were.
    pub fn is_for_durables(&self) -> bool {
        !self.record.transient
            || !self.record.only_for.is_empty()
            || self.is_dead_letter(self.span().start)
    }

    /// Whether a selector chooses a message, as one that has been delivered before or has not.
    pub fn matches(&self, offset: u64, with: &Selector, redelivered: bool, failures: u32) -> bool {
        let (properties, _) = self.open(offset);
        with.matches(Candidate {
            destination: self.destination.as_whole().as_bytes(),
            series: self.record.series,
            sequence: self.sequence(offset),
            published_at_ms: self.record.published_at_ms,
            transient: self.record.transient,
            redelivered,
            failures,
            ..(&properties).into()
        })
    }

    /// A hash of the account, the destination and the message's idempotency key, if it has one.
    pub fn idempotency_key(&self, offset: u64) -> Option<u128> {
        let options = self.info(offset).idempotent.then(|| self.open(offset).0.options)??;
        if !self.record.account.is_empty() {
            let parts =
                [&self.record.account, self.destination.as_whole(), &options.idempotency_key];
            return Some(digest(&parts));
        }
        let seed = xxh3_64(self.destination.as_whole().as_bytes());
        Some(xxh3_128_with_seed(options.idempotency_key.as_bytes(), seed))
    }

    /// A message's number in its series.
    pub fn sequence(&self, offset: u64) -> u64 {
        let place = offset - self.record.first_offset;
        let position = self.record.positions.get(place as usize);
        self.record.first_sequence + position.map_or(place, |it| u64::from(*it))
    }

    /// The start of `span`, as far as its messages are in this batch and have consecutive numbers.
    /// IDs and deliveries can name only such a run.
    pub fn consecutive(&self, span: &Span) -> Span {
        let span = overlap(span, &self.span());
        if self.record.positions.is_empty() {
            return span;
        }
        let is_hole = |at: &u64| self.sequence(*at) != self.sequence(at - 1) + 1;
        span.start..(span.start + 1..span.end).find(is_hole).unwrap_or(span.end)
    }

    /// The IDs of messages that need not be consecutive.
    pub fn all_ids(&self, span: &Span) -> impl Iterator<Item = Ids> {
        let (span, skips) = (overlap(span, &self.span()), !self.record.positions.is_empty());
        let whole = (!skips && !span.is_empty()).then(|| self.ids(&span));
        let numbers = span.take_while(move |_| skips).map(|at| self.sequence(at));
        whole.into_iter().chain(Ids::of(self.record.series, numbers))
    }

    /// The runs of `span` that have consecutive numbers.
    pub fn runs(&self, span: &Span) -> impl Iterator<Item = Span> {
        let mut rest = span.clone();
        std::iter::from_fn(move || {
            let run = Some(self.consecutive(&rest)).filter(|run| !run.is_empty())?;
            rest.start = run.end;
            Some(run)
        })
    }

    /// Its messages as a batch for each of `count` partitions that gets any, with their IDs.
    pub fn partitioned(&self, count: u32, spread: u64) -> Vec<Self> {
        let (to, packed, first) = (&self.destination, &self.record.packed, self.span().start);
        let indexes = Vec::from_iter(partitions::assign(packed, to, count, spread));
        let batch = |share: partitions::Share| {
            let numbers = share.places.iter().map(|place| self.sequence(first + u64::from(*place)));
            let (numbers, to) = (Vec::from_iter(numbers), to.with_partition(share.index, count));
            let record = Messages {
                destination: to.as_bytes().clone(),
                first_sequence: numbers[0],
                positions: partitions::positions(&numbers),
                packed: share.packed,
                ..self.part(&(first..first + 1))
            };
            Self::new(record, Some(&to))
        };
        partitions::divide(packed, &indexes).into_iter().filter_map(batch).collect()
    }

    pub fn ids(&self, span: &Span) -> Ids {
        let (first, count) = (self.sequence(span.start), (span.end - span.start) as u32);
        Ids::consecutive(self.record.series, first, count)
    }

    /// Some of the messages as a record of their own, in no queue yet.
    pub fn part(&self, span: &Span) -> Messages {
        let numbers = span.clone().take_while(|_| !self.record.positions.is_empty());
        Messages {
            positions: partitions::positions(&Vec::from_iter(numbers.map(|at| self.sequence(at)))),
            first_offset: span.start,
            destination: self.destination.as_bytes().clone(),
            first_sequence: self.sequence(span.start),
            packed: self.packed(span),
            only_for: self.record.only_for.clone(),
            only_pattern: self.record.only_pattern.clone(),
            account: self.record.account.clone(),
            queues: Vec::new(),
            ..self.record
        }
    }

    pub fn publication(&self, span: &Span) -> Publication {
        Publication {
            destination: self.destination.as_bytes().clone(),
            transient: self.record.transient,
            series: self.record.series,
            first_sequence: self.sequence(span.start),
            count: (span.end - span.start) as u32,
            published_at_ms: self.record.published_at_ms,
            packed: self.packed(span),
        }
    }

    pub fn delivery(&self, span: &Span) -> DeliveryBatch {
        DeliveryBatch {
            destination: self.destination.as_whole().to_owned(),
            transient: self.record.transient,
            series: self.record.series,
            first_sequence: self.sequence(span.start),
            packed: self.packed(span),
            published_at_ms: self.record.published_at_ms,
            ..DeliveryBatch::default()
        }
    }
}

/// The most that a message takes in a response beside its packed bytes.
pub fn overhead_bytes(destination: &str) -> u64 {
    128 + destination.len() as u64
}

pub fn text_header<'a>(properties: &'a Properties, name: &str) -> Option<&'a str> {
    match properties.headers.get(name)?.value.as_ref()? {
        Value::Text(text) => Some(text),
        _ => None,
    }
}
