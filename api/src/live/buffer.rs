//! One live subscriber's bounded buffer: it holds producers back, then sheds. A sidecar keeps one
//! for each of its subscribers too.

use std::collections::{BTreeSet, VecDeque};

use super::credit::{Credit, DeliveryStats};
use crate::{
    Destination,
    budget::{Budget, Holder, Reservation},
    internal::v1::{Ids, Publication},
    publication,
    v1::{ConsumeResponse, DeliveryBatch, Gap, GapReason, MergedBatch},
};

const RESPONSE_BYTES: usize = 128 << 10;
const PAUSE_ABOVE_BYTES: usize = 1 << 20;
const RESUME_BELOW_BYTES: usize = 512 << 10;
/// While memory is short, a subscriber may be no further behind than this.
const PRESSED_SLOW_AFTER_MS: u64 = 1_000;
const UNCOUNTED_ITEMS: usize = 8;
/// What a batch takes in memory beside its messages.
pub const BATCH_OVERHEAD_BYTES: usize = 384;

/// The broker that keeps a reply, and is to hear of its delivery.
#[derive(Clone, Copy)]
pub struct ReplySource {
    pub broker: u32,
    /// The subscriber would take a repeat for a new reply, so the broker must hear at once.
    pub is_urgent: bool,
}

/// A publication, as each of its subscribers buffers it.
#[derive(Clone)]
pub struct LiveBatch {
    pub destination: Destination,
    pub publication: Publication,
    /// Whom it is for, on a merged stream.
    pub members: Vec<u64>,
    pub slow_after_ms: u64,
    /// Set for a reply on its way to a subscriber of its address.
    pub reply_source: Option<ReplySource>,
}

impl LiveBatch {
    /// What a merged stream brought, without its members.
    pub fn from_merged(merged: MergedBatch) -> Option<Self> {
        let batch = merged.batch?;
        let destination: Destination = batch.destination.parse().ok()?;
        let publication = Publication {
            destination: destination.as_bytes().clone(),
            transient: batch.transient,
            series: batch.series,
            first_sequence: batch.first_sequence,
            count: merged.count,
            published_at_ms: batch.published_at_ms,
            packed: batch.packed,
        };
        let slow_after_ms = merged.slow_after_ms;
        Some(Self {
            destination,
            publication,
            members: Vec::new(),
            slow_after_ms,
            reply_source: None,
        })
    }

    #[inline]
    fn cost(&self) -> usize {
        self.publication.packed.len() + size_of_val(&self.members[..]) + BATCH_OVERHEAD_BYTES
    }
}

enum Item {
    /// With the time when it is `slowAfter` old.
    Batch(LiveBatch, u64),
    /// With the members of a merged stream that it is for. With none, it is for all.
    Gap(Gap, BTreeSet<u64>),
}

/// The batches and gaps that a subscriber has yet to be given, in order.
pub struct LiveBuffer {
    items: VecDeque<Item>,
    bytes: usize,
    /// For the items. Their messages are shared, and are counted where they come in.
    memory: Reservation,
    /// Set once it has been shed. It then slows nobody, until it is empty after this time.
    lagging_until: Option<u64>,
    /// How much more it may hold before it counts as behind, since its producers are far away.
    pub slack_bytes: usize,
    /// How many messages it has given out.
    pub delivered: u64,
    /// The replies among them that their sources have yet to hear of.
    pub delivered_replies: Vec<(ReplySource, Ids)>,
}

impl LiveBuffer {
    pub fn new(budget: &Budget) -> Self {
        Self {
            items: VecDeque::new(),
            bytes: 0,
            memory: budget.charge(Holder::Deliveries, None, 0),
            lagging_until: None,
            slack_bytes: 0,
            delivered: 0,
            delivered_replies: Vec::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, arrived: LiveBatch, now: u64) {
        let stale_at = now.saturating_add(arrived.slow_after_ms);
        self.lagging_until.take_if(|until| now >= *until && self.items.is_empty());
        if self.lagging_until.is_some() && self.bytes > PAUSE_ABOVE_BYTES + self.slack_bytes {
            self.shed(stale_at);
        }
        self.bytes += arrived.cost();
        self.items.push_back(Item::Batch(arrived, stale_at));
        self.count_memory();
    }

    /// Counts the room for items, and gives it up when there are none. A few are a stream's own.
    #[inline]
    fn count_memory(&mut self) {
        if self.items.is_empty() {
            self.items.shrink_to(UNCOUNTED_ITEMS);
        }
        self.memory
            .resize(self.items.capacity().saturating_sub(UNCOUNTED_ITEMS) * size_of::<Item>());
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn push_gap(&mut self, reason: GapReason, detail: &str) {
        self.push_gap_for(&[], reason, detail);
    }

    /// A gap for some members of a merged stream. One straight after another joins it.
    pub fn push_gap_for(&mut self, members: &[u64], reason: GapReason, detail: &str) {
        match self.items.back_mut() {
            Some(Item::Gap(_, told)) if told.is_empty() || members.is_empty() => told.clear(),
            Some(Item::Gap(_, told)) => told.extend(members),
            _ => {
                let gap = Gap { reason: reason.into(), detail: detail.to_owned() };
                self.items.push_back(Item::Gap(gap, members.iter().copied().collect()));
            }
        }
    }

    fn oldest(&self) -> Option<(&LiveBatch, u64)> {
        self.items.iter().find_map(|item| match item {
            Item::Batch(arrived, stale_at) => Some((arrived, *stale_at)),
            Item::Gap(..) => None,
        })
    }

    /// When it is to be shed, if it holds a message.
    #[inline]
    pub fn stale_at(&self) -> Option<u64> {
        self.oldest().map(|(_, stale_at)| stale_at)
    }

    pub fn shed_if_stale(&mut self, now: u64) {
        if let Some((oldest, _)) = self.oldest().filter(|(_, stale_at)| *stale_at <= now) {
            self.shed(now.saturating_add(oldest.slow_after_ms));
        }
    }

    /// Sheds it sooner than `slowAfter`, since others need its memory.
    pub fn shed_for_memory(&mut self, now: u64) {
        let Some((oldest, stale_at)) = self.oldest() else { return };
        let age_ms = now.saturating_sub(stale_at.saturating_sub(oldest.slow_after_ms));
        if age_ms >= PRESSED_SLOW_AFTER_MS || self.lagging_until.is_some() {
            self.shed(now.saturating_add(oldest.slow_after_ms));
        }
    }

    fn shed(&mut self, lagging_until: u64) {
        self.items.clear();
        self.count_memory();
        self.bytes = 0;
        self.lagging_until = Some(lagging_until);
        self.push_gap(GapReason::Slow, "the subscriber fell behind, and its buffer was dropped");
    }

    /// Whether it has been shed, and has had no time to catch up.
    pub fn is_lagging(&self, now: u64) -> bool {
        self.lagging_until.is_some_and(|until| now < until || !self.items.is_empty())
    }

    #[inline]
    pub fn should_pause(&self, is_pausing: bool) -> bool {
        let limit = if is_pausing { RESUME_BELOW_BYTES } else { PAUSE_ABOVE_BYTES };
        self.lagging_until.is_none() && self.bytes > limit + self.slack_bytes
    }

    /// What comes next, as far as the credit goes.
    pub fn respond(
        &mut self,
        credit: &mut Credit,
        stats: &mut impl DeliveryStats,
    ) -> Option<ConsumeResponse> {
        let mut response = ConsumeResponse::default();
        if let Some(Item::Gap(gap, members)) =
            self.items.pop_front_if(|item| matches!(item, Item::Gap(..)))
        {
            (response.gap, response.gap_members) = (Some(gap), members.into_iter().collect());
            return Some(response);
        }
        let mut bytes = 0;
        while let Some(Item::Batch(arrived, _)) = self.items.front_mut()
            && (bytes == 0 || bytes + arrived.cost() <= RESPONSE_BYTES)
            && credit.available() > 0
        {
            bytes += arrived.cost();
            let part = publication::split_to(&mut arrived.publication, credit.available());
            self.bytes -= part.packed.len();
            self.delivered += u64::from(part.count);
            let ids = publication::ids(&part);
            self.delivered_replies
                .extend(arrived.reply_source.map(|reply_source| (reply_source, ids)));
            let batch = DeliveryBatch {
                destination: arrived.destination.to_string(),
                transient: part.transient,
                series: part.series,
                first_sequence: part.first_sequence,
                packed: part.packed,
                published_at_ms: part.published_at_ms,
                tokens: credit.spend(stats, &arrived.destination, ids),
                redelivered: false,
                delivery_count: 1,
                first_of_key: false,
            };
            if arrived.members.is_empty() {
                response.batches.push(batch);
            } else {
                response.merged.push(MergedBatch {
                    batch: Some(batch),
                    count: part.count,
                    members: arrived.members.clone(),
                    slow_after_ms: arrived.slow_after_ms,
                });
            }
            if arrived.publication.count == 0 {
                self.bytes -= arrived.cost();
                self.items.pop_front();
            }
        }
        self.count_memory();
        if bytes == 0 {
            response.drained = Some(credit.take_drained()?);
        }
        Some(response)
    }
}
