//! One live subscriber's bounded buffer: it holds producers back, then sheds.

use std::collections::VecDeque;

use prost::Message;
use spanmq_api::{
    Destination,
    internal::v1::Publication,
    v1::{Client, ConsumeResponse, DeliveryBatch, Gap, GapReason},
};

use crate::core::{ClientId, Effect, context::Context, stats::Count};

/// Responses that the connection may hold unwritten.
pub const UNDRAINED_BYTES: usize = 256 << 10;
const RESPONSE_BYTES: usize = 128 << 10;
const PAUSE_ABOVE_BYTES: usize = 1 << 20;
const RESUME_BELOW_BYTES: usize = 512 << 10;
/// What is already on its way cannot be paused, so there is room for many windows of it.
const SHED_ABOVE_BYTES: usize = 128 << 20;
const BATCH_OVERHEAD_BYTES: usize = 384;

/// A publication, as each of its subscribers buffers it.
#[derive(Clone)]
pub struct Arrived {
    pub destination: Destination,
    pub publication: Publication,
    /// When it is `slowAfter` old.
    pub stale_at: u64,
}

impl Arrived {
    fn cost(&self) -> usize {
        self.publication.packed.len() + BATCH_OVERHEAD_BYTES
    }
}

enum Item {
    Batch(Arrived),
    Gap(Gap),
}

pub struct Subscriber {
    client: ClientId,
    pub info: Client,
    pub interest: u64,
    pub version: u64,
    /// Its subscribe has returned.
    pub is_live: bool,
    pub is_pausing: bool,
    buffer: VecDeque<Item>,
    buffered_bytes: usize,
    undrained_bytes: usize,
    /// Set once it has been shed. It then slows nobody, until its buffer is empty after this time.
    lagging_until: Option<u64>,
}

impl Subscriber {
    pub fn new(client: ClientId, info: Client, interest: u64, version: u64) -> Self {
        Self {
            client,
            info,
            interest,
            version,
            is_live: false,
            is_pausing: false,
            buffer: VecDeque::new(),
            buffered_bytes: 0,
            undrained_bytes: 0,
            lagging_until: None,
        }
    }

    pub fn push(&mut self, arrived: Arrived, now: u64) {
        self.lagging_until.take_if(|until| now >= *until && self.buffer.is_empty());
        let is_lagging = self.lagging_until.is_some();
        if self.buffered_bytes > if is_lagging { PAUSE_ABOVE_BYTES } else { SHED_ABOVE_BYTES } {
            self.shed(arrived.stale_at);
        }
        self.buffered_bytes += arrived.cost();
        self.buffer.push_back(Item::Batch(arrived));
    }

    pub fn push_gap(&mut self, reason: GapReason, detail: &str) {
        if !matches!(self.buffer.back(), Some(Item::Gap(_))) {
            let gap = Gap { reason: reason.into(), detail: detail.to_owned() };
            self.buffer.push_back(Item::Gap(gap));
        }
    }

    pub fn shed_if_stale(&mut self, cx: &Context) {
        let oldest = self.buffer.iter().find_map(|item| match item {
            Item::Batch(arrived) => Some(arrived),
            Item::Gap(_) => None,
        });
        if let Some(oldest) = oldest.filter(|oldest| oldest.stale_at <= cx.now()) {
            self.shed(cx.now() + cx.wiring().slow_after_ms(&oldest.destination));
        }
    }

    fn shed(&mut self, lagging_until: u64) {
        self.buffer.clear();
        self.buffered_bytes = 0;
        self.lagging_until = Some(lagging_until);
        self.push_gap(GapReason::Slow, "the subscriber fell behind, and its buffer was dropped");
    }

    pub fn should_pause(&self) -> bool {
        let limit = if self.is_pausing { RESUME_BELOW_BYTES } else { PAUSE_ABOVE_BYTES };
        self.lagging_until.is_none() && self.buffered_bytes > limit
    }

    pub fn has_backlog(&self) -> bool {
        self.buffered_bytes > 0
    }

    pub fn drained(&mut self, bytes: usize) {
        self.undrained_bytes = self.undrained_bytes.saturating_sub(bytes);
    }

    /// Hands the connection as much as it has room for.
    pub fn flush(&mut self, cx: &mut Context) {
        while self.undrained_bytes < UNDRAINED_BYTES && !self.buffer.is_empty() {
            let response = self.next_response(cx);
            self.respond(cx, response);
        }
    }

    pub fn respond(&mut self, cx: &mut Context, response: ConsumeResponse) {
        self.undrained_bytes += response.encoded_len();
        cx.effects.push(Effect::Consumed { client: self.client, response: response.into() });
    }

    fn next_response(&mut self, cx: &mut Context) -> ConsumeResponse {
        let (mut response, mut bytes) = (ConsumeResponse::default(), 0);
        while let Some(item) = self.buffer.pop_front_if(|item| match item {
            Item::Batch(next) => bytes == 0 || bytes + next.cost() <= RESPONSE_BYTES,
            Item::Gap(_) => bytes == 0,
        }) {
            let arrived = match item {
                Item::Gap(gap) => return ConsumeResponse { gap: Some(gap), ..response },
                Item::Batch(arrived) => arrived,
            };
            bytes += arrived.cost();
            self.buffered_bytes -= arrived.cost();
            let Arrived { destination, publication, .. } = arrived;
            cx.network.stats().add(&destination, Count::Delivered, publication.count);
            self.info.messages += u64::from(publication.count);
            response.batches.push(DeliveryBatch {
                destination: destination.to_string(),
                transient: publication.transient,
                series: publication.series,
                first_sequence: publication.first_sequence,
                packed: publication.packed,
                published_at_ms: publication.published_at_ms,
                delivery_count: 1,
                ..DeliveryBatch::default()
            });
        }
        response
    }
}
