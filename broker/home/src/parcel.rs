//! A batch of messages, with what a home needs to know of each.

use bytes::Bytes;
use prost::Message;
use spanmq_api::{
    Candidate, Destination, Selector,
    internal::v1::{Ids, Messages, Publication},
    limits::{DEFAULT_PRIORITY, MAX_PRIORITY},
    packed,
    v1::{DeliveryBatch, Options, Properties},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::{delivery::dead_letters, offsets::Span, state::Backlog};
use crate::access::digest;

/// Delays are rounded up to this, so that neighbours share a timer.
const DELAY_STEP_MS: u64 = 10;

/// Offsets name its messages. One that is not stored yet takes its sequence numbers for them.
pub struct Parcel {
    pub destination: Destination,
    pub record: Messages,
    facts: Vec<Facts>,
}

#[derive(Clone, Copy)]
pub struct Facts {
    start: u32,
    pub bytes: u32,
    /// A hash of the ordering key, or zero. Keys that collide are merely ordered together.
    pub key: u64,
    /// Zero when there is no delay.
    pub due_ms: u64,
    /// `u64::MAX` when there is no time to live.
    pub expires_ms: u64,
    pub priority: u8,
    pub idempotent: bool,
    /// It is the dead letter of a message that expired.
    pub is_expired_letter: bool,
}

/// [`Properties`] without the cost of decoding the headers.
#[derive(Message)]
struct OnlyOptions {
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
}

impl Facts {
    fn set_options(&mut self, options: &Options, published_at_ms: u64) {
        let after = |ms: u64| (ms > 0).then(|| published_at_ms.saturating_add(ms));
        if !options.key.is_empty() {
            self.key = xxh3_64(options.key.as_bytes()).max(1);
        }
        self.expires_ms = options.ttl.map(packed::milliseconds).and_then(after).unwrap_or(u64::MAX);
        if let Some(due_ms) = options.delay.map(packed::milliseconds).and_then(after) {
            let rounded_ms = due_ms.div_ceil(DELAY_STEP_MS).saturating_mul(DELAY_STEP_MS);
            self.due_ms = if rounded_ms < self.expires_ms { rounded_ms } else { due_ms };
        }
        self.priority = options.priority.unwrap_or(DEFAULT_PRIORITY).min(MAX_PRIORITY) as u8;
        self.idempotent = !options.idempotency_key.is_empty();
    }

    pub const PLAIN: Self = Self {
        start: 0,
        bytes: 0,
        key: 0,
        due_ms: 0,
        expires_ms: u64::MAX,
        priority: DEFAULT_PRIORITY as u8,
        idempotent: false,
        is_expired_letter: false,
    };
}

impl Parcel {
    /// `None` if it is empty or malformed. `likely` saves checking the same name again.
    pub fn new(record: Messages, likely: Option<&Destination>) -> Option<Self> {
        let destination = match likely {
            Some(likely) if *likely.as_bytes() == record.destination => likely.clone(),
            _ => Destination::from_bytes(&record.destination).ok()?,
        };
        let total = u32::try_from(record.packed.len()).ok()?;
        let (mut facts, mut start) = (Vec::new(), 0);
        for item in packed::items(&record.packed) {
            let mut found = Facts { start, bytes: item.packed_len as u32, ..Facts::PLAIN };
            if !item.properties.is_empty()
                && let Some(options) = OnlyOptions::decode(item.properties).ok()?.options
            {
                found.set_options(&options, record.published_at_ms);
                found.is_expired_letter = dead_letters::may_be_of_expired(&options)
                    && item.decode_properties().is_ok_and(|it| dead_letters::is_of_expired(&it));
            }
            start += found.bytes;
            facts.push(found);
        }
        record.first_offset.max(record.first_sequence).checked_add(facts.len() as u64)?;
        (start == total && total > 0).then_some(Self { destination, record, facts })
    }

    pub fn from_publication(publication: Publication) -> Option<Self> {
        let record = Messages {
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

    pub fn from_batch(batch: DeliveryBatch, first_offset: u64, only_for: String) -> Option<Self> {
        let record = Messages {
            first_offset,
            destination: batch.destination.into(),
            series: batch.series,
            first_sequence: batch.first_sequence,
            published_at_ms: batch.published_at_ms,
            packed: batch.packed,
            transient: batch.transient,
            only_for,
            ..Messages::default()
        };
        Self::new(record, None)
    }

    /// Makes its idempotency keys this account's own.
    pub fn sent_by(mut self, account: &str) -> Self {
        if !account.is_empty() && self.facts.iter().any(|facts| facts.idempotent) {
            self.record.account = account.into();
        }
        self
    }

    pub fn span(&self) -> Span {
        self.record.first_offset..self.record.first_offset + self.facts.len() as u64
    }

    pub fn facts(&self, offset: u64) -> &Facts {
        &self.facts[(offset - self.record.first_offset) as usize]
    }

    fn byte_range(&self, span: &Span) -> std::ops::Range<usize> {
        let last = self.facts(span.end - 1);
        self.facts(span.start).start as usize..(last.start + last.bytes) as usize
    }

    pub fn bytes(&self, span: &Span) -> u64 {
        self.byte_range(span).len() as u64
    }

    pub fn packed(&self, span: &Span) -> Bytes {
        self.record.packed.slice(self.byte_range(span))
    }

    /// What this takes in memory, roughly.
    pub fn weight(&self) -> usize {
        self.record.packed.len() + self.facts.capacity() * size_of::<Facts>() + 512
    }

    /// A message's properties and body. Headers that do not decode count as none.
    pub fn open(&self, offset: u64) -> (Properties, &[u8]) {
        let item = packed::items(&self.record.packed[self.facts(offset).start as usize..]).next();
        item.map(|item| (item.decode_properties().unwrap_or_default(), item.body))
            .unwrap_or_default()
    }

    /// Whether a selector chooses a message that has not been delivered yet.
    pub fn selected(&self, offset: u64, selector: Option<&Selector>) -> bool {
        selector.is_none_or(|it| it.matches(self.candidate(offset, &self.open(offset).0)))
    }

    /// As [`Self::selected`], for a message of this backlog, whose deliveries count.
    pub fn selected_in(&self, backlog: &Backlog, offset: u64, selector: Option<&Selector>) -> bool {
        selector.is_none_or(|selector| {
            selector.matches(Candidate {
                redelivered: backlog.seen.contains(offset),
                failures: backlog.failures(offset),
                ..self.candidate(offset, &self.open(offset).0)
            })
        })
    }

    fn candidate<'a>(&'a self, offset: u64, properties: &'a Properties) -> Candidate<'a> {
        Candidate {
            destination: self.destination.as_bytes(),
            series: self.record.series,
            sequence: self.sequence(offset),
            published_at_ms: self.record.published_at_ms,
            transient: self.record.transient,
            ..properties.into()
        }
    }

    /// A hash of the account, the destination and the message's idempotency key, if it has one.
    pub fn idempotency_key(&self, offset: u64) -> Option<u128> {
        let options = self.facts(offset).idempotent.then(|| self.open(offset).0.options)??;
        if !self.record.account.is_empty() {
            let parts = [&self.record.account, self.destination.as_str(), &options.idempotency_key];
            return Some(digest(&parts));
        }
        let seed = xxh3_64(self.destination.as_bytes());
        Some(xxh3_128_with_seed(options.idempotency_key.as_bytes(), seed))
    }

    fn sequence(&self, offset: u64) -> u64 {
        self.record.first_sequence + (offset - self.record.first_offset)
    }

    pub fn ids(&self, span: &Span) -> Ids {
        let (first, count) = (self.sequence(span.start), (span.end - span.start) as u32);
        Ids { series: self.record.series, first, count }
    }

    /// Some of the messages as a record of their own, in no queue yet.
    pub fn part(&self, span: &Span) -> Messages {
        Messages {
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

    pub fn batch(&self, span: &Span) -> DeliveryBatch {
        DeliveryBatch {
            destination: self.destination.as_str().to_owned(),
            transient: self.record.transient,
            series: self.record.series,
            first_sequence: self.sequence(span.start),
            packed: self.packed(span),
            published_at_ms: self.record.published_at_ms,
            ..DeliveryBatch::default()
        }
    }
}

/// Cuts a span wherever `class` changes.
pub fn runs_by<T: PartialEq>(
    span: Span,
    mut class: impl FnMut(u64) -> T,
) -> impl Iterator<Item = (Span, T)> {
    let mut classes = span.map(move |offset| (offset, class(offset))).peekable();
    std::iter::from_fn(move || {
        let (start, class) = classes.next()?;
        let mut end = start + 1;
        while classes.next_if(|(_, next)| *next == class).is_some() {
            end += 1;
        }
        Some((start..end, class))
    })
}

/// The most that a message takes in a response beside its packed bytes.
pub fn overhead_bytes(destination: &str) -> u64 {
    128 + destination.len() as u64
}
