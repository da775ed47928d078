//! One live subscriber's bounded buffer: it holds producers back, then sheds.

use std::collections::VecDeque;

use prost::Message;
use spanmq_api::{
    Destination, Error, Reason,
    internal::v1::Publication,
    v1::{Client, ConsumeResponse, DeliveryBatch, Gap, GapReason, Settle},
};

use super::credit::Credit;
use crate::core::{ClientId, Effect, context::Context, publication};

/// Responses that the connection may hold unwritten.
pub const UNDRAINED_BYTES: u64 = 256 << 10;
const RESPONSE_BYTES: usize = 128 << 10;
const PAUSE_ABOVE_BYTES: usize = 1 << 20;
const RESUME_BELOW_BYTES: usize = 512 << 10;
/// What is already on its way cannot be paused, so there is room for many windows of it.
const SHED_ABOVE_BYTES: usize = 128 << 20;
const BATCH_OVERHEAD_BYTES: usize = 384;

/// A publication, as each of its subscribers buffers it.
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
    pub credit: Credit,
    buffer: VecDeque<Item>,
    buffered_bytes: usize,
    undrained_bytes: u64,
    /// Set once it has been shed. It then slows nobody, until its buffer is empty after this time.
    lagging_until: Option<u64>,
}

impl Subscriber {
    pub fn new(
        client: ClientId,
        info: Client,
        credit: Credit,
        (interest, version): (u64, u64),
    ) -> Self {
        Self {
            client,
            info,
            interest,
            version,
            is_live: false,
            is_pausing: false,
            credit,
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

    pub fn drained(&mut self, bytes: u64) {
        self.undrained_bytes = self.undrained_bytes.saturating_sub(bytes);
    }

    /// Hands the connection as much as it has room for.
    pub fn flush(&mut self, cx: &mut Context) {
        while self.is_live && self.undrained_bytes < UNDRAINED_BYTES {
            let mut response = ConsumeResponse::default();
            if let Some(Item::Gap(gap)) =
                self.buffer.pop_front_if(|item| matches!(item, Item::Gap(_)))
            {
                response.gap = Some(gap);
            } else {
                response.batches = self.take_batches(cx);
                if response.batches.is_empty() {
                    let Some(drained) = self.credit.take_drained() else { return };
                    response.drained = Some(drained);
                }
            }
            self.respond(cx, response);
        }
    }

    pub fn respond(&mut self, cx: &mut Context, response: ConsumeResponse) {
        let cost = (response.encoded_len() + BATCH_OVERHEAD_BYTES) as u64;
        self.undrained_bytes += cost;
        cx.effects.push(Effect::Consumed { client: self.client, response: response.into(), cost });
    }

    pub fn settle(&mut self, cx: &mut Context, settle: Settle) -> Result<(), Error> {
        let Some(settled) = self.credit.settle(cx.network.stats(), settle)? else { return Ok(()) };
        // Deliveries stop long before this. Only answers to its own requests can pile up so far.
        if self.undrained_bytes > SHED_ABOVE_BYTES as u64 {
            let message = "this consumer sends requests and does not read the responses";
            return Err(Error::new(Reason::LimitReached, message));
        }
        self.respond(cx, ConsumeResponse { settled: Some(settled), ..ConsumeResponse::default() });
        Ok(())
    }

    fn take_batches(&mut self, cx: &mut Context) -> Vec<DeliveryBatch> {
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(Item::Batch(arrived)) = self.buffer.front_mut()
            && (bytes == 0 || bytes + arrived.cost() <= RESPONSE_BYTES)
            && self.credit.available() > 0
        {
            bytes += arrived.cost();
            let part = publication::split_to(&mut arrived.publication, self.credit.available());
            self.buffered_bytes -= part.packed.len();
            self.info.messages += u64::from(part.count);
            batches.push(DeliveryBatch {
                destination: arrived.destination.to_string(),
                transient: part.transient,
                series: part.series,
                first_sequence: part.first_sequence,
                packed: part.packed,
                published_at_ms: part.published_at_ms,
                tokens: self.credit.spend(cx.network.stats(), &arrived.destination, part.count),
                redelivered: false,
                delivery_count: 1,
            });
            if arrived.publication.count == 0 {
                self.buffered_bytes -= arrived.cost();
                self.buffer.pop_front();
            }
        }
        batches
    }
}
