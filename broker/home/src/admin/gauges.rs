//! How much a home holds, for `queue ls` and for metrics.

use std::cmp::Reverse;

use spanmq_api::{internal::v1::QueueRole, pages::join_partitions, v1};

use super::purge::bound_of;
use crate::{context::Context, delivery::Delivery, disk_share, state::Queue};

/// Bounds the labels that users' names can make.
const MAX_SHOWN: usize = 500;

#[derive(Debug, Default)]
pub struct QueueGauges {
    /// The paused queues and durable subscriptions, and then the fullest.
    pub shown: Vec<v1::Queue>,
    /// This and the next four are over all of them.
    pub queues: u64,
    pub paused: u64,
    pub depth: u64,
    pub inflight: u64,
    pub bytes: u64,
    pub outbox_depth: u64,
    pub is_disk_full: bool,
    /// How many its log has taken since it was opened.
    pub records: u64,
    /// One for each rule.
    pub retained: Vec<v1::Retained>,
}

/// A partition is described as its queue, with only this one of its partitions.
pub fn describe(cx: &Context, delivery: &Delivery, queue: &Queue) -> v1::Queue {
    let max_bytes = cx.policy.settings_of_all(&queue.pattern).max_bytes;
    let depth = delivery.depth(queue);
    let mut it = v1::Queue {
        name: queue.pattern.whole().to_string(),
        durable: queue.created.durable.clone(),
        selector: queue.created.selector.clone(),
        home: cx.name().to_owned(),
        depth,
        inflight: delivery.of(queue).inflight(),
        consumers: delivery.attached(queue),
        bytes: queue.backlog.bytes,
        max_bytes: Some(max_bytes).filter(|bytes| *bytes < u64::MAX),
        paused: queue.created.is_paused,
        purge_bound: bound_of(cx, queue, depth),
        takes_dead_letters: Some(cx.policy.takes_dead_letters(&queue.pattern.whole())),
        partitions: Vec::new(),
    };
    if let Some(partition) = queue.pattern.partition() {
        it.partitions.push(v1::QueuePartition {
            index: partition.index,
            name: queue.created.pattern.clone(),
            home: it.home.clone(),
            depth: it.depth,
            inflight: it.inflight,
            consumers: it.consumers,
            bytes: it.bytes,
            max_bytes: it.max_bytes,
            is_unknown: false,
            is_paused: it.paused,
        });
    }
    it
}

impl QueueGauges {
    pub(crate) fn new(cx: &Context, delivery: &Delivery) -> Self {
        let mut all: Vec<_> = cx.state.consumable().collect();
        let outboxes = cx.state.with_role(QueueRole::Outbox);
        let totals = Self {
            records: cx.log.appended(),
            shown: Vec::new(),
            retained: Vec::new(),
            queues: 0,
            paused: 0,
            depth: all.iter().map(|queue| delivery.depth(queue)).sum(),
            inflight: all.iter().map(|queue| delivery.of(queue).inflight()).sum(),
            bytes: all.iter().map(|queue| queue.backlog.bytes).sum(),
            outbox_depth: outboxes.map(|outbox| outbox.backlog.live.len()).sum(),
            is_disk_full: disk_share::refuses_any(cx),
        };
        let partitions = all.extract_if(.., |queue| queue.pattern.partition().is_some());
        let mut shown = Vec::from_iter(partitions.map(|queue| describe(cx, delivery, queue)));
        join_partitions(&mut shown, false);
        let queues = (all.len() + shown.len()) as u64;
        let paused =
            all.iter().map(|it| it.created.is_paused).chain(shown.iter().map(|it| it.paused));
        let paused = paused.map(u64::from).sum();
        if all.len() > MAX_SHOWN {
            let rank =
                |it: &&Queue| (Reverse((it.created.is_paused, it.backlog.live.len())), it.id());
            all.select_nth_unstable_by_key(MAX_SHOWN, rank);
            all.truncate(MAX_SHOWN);
        }
        shown.extend(all.into_iter().map(|queue| describe(cx, delivery, queue)));
        if shown.len() > MAX_SHOWN {
            shown.sort_by_key(|queue| Reverse(queue.depth + queue.inflight));
            shown.truncate(MAX_SHOWN);
        }
        Self { shown, queues, paused, ..totals }
    }
}
