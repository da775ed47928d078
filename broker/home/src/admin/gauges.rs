//! How much a home holds, for `queue ls` and for metrics.

use std::cmp::Reverse;

use spanmq_api::{internal::v1::QueueRole, v1};
use spanmq_store::Room;

use crate::{Home, state::Queue};

/// Bounds the labels that users' names can make.
const MAX_SHOWN: usize = 500;

/// What a home holds.
#[derive(Debug, Default)]
pub struct QueueGauges {
    /// The fullest queues and durable subscriptions, each with its `maxBytes` if it has one.
    pub shown: Vec<(v1::Queue, Option<u64>)>,
    /// This and the next three are over all of them.
    pub queues: u64,
    pub depth: u64,
    pub inflight: u64,
    pub bytes: u64,
    pub outbox_depth: u64,
    pub is_disk_full: bool,
}

impl Home {
    pub(crate) fn describe(&self, queue: &Queue) -> v1::Queue {
        v1::Queue {
            name: queue.created.pattern.clone(),
            durable: queue.created.durable.clone(),
            selector: queue.created.selector.clone(),
            home: self.name().to_owned(),
            depth: queue.depth(),
            inflight: queue.inflight(),
            consumers: queue.desk.attached,
            bytes: queue.backlog.bytes,
        }
    }

    /// The queues and durable subscriptions.
    pub(crate) fn consumable(&self) -> impl Iterator<Item = &Queue> {
        let of = |role| self.state.with_role(role).map(|(_, queue)| queue);
        of(QueueRole::Queue).chain(of(QueueRole::Durable))
    }

    /// Whether it refuses a batch of the usual size.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.log.room(128 << 10) == Room::Full
    }

    pub fn gauges(&self) -> QueueGauges {
        let mut all: Vec<_> = self.consumable().collect();
        let outboxes = self.state.with_role(QueueRole::Outbox);
        let totals = QueueGauges {
            shown: Vec::new(),
            queues: all.len() as u64,
            depth: all.iter().map(|queue| queue.depth()).sum(),
            inflight: all.iter().map(|queue| queue.inflight()).sum(),
            bytes: all.iter().map(|queue| queue.backlog.bytes).sum(),
            outbox_depth: outboxes.map(|(_, outbox)| outbox.backlog.live.len()).sum(),
            is_disk_full: self.is_disk_full(),
        };
        if all.len() > MAX_SHOWN {
            let rank = |queue: &&Queue| (Reverse(queue.backlog.live.len()), queue.created.queue);
            all.select_nth_unstable_by_key(MAX_SHOWN, rank);
            all.truncate(MAX_SHOWN);
        }
        let show = |queue: &Queue| {
            let max_bytes = self.policy.settings_of_all(&queue.pattern).max_bytes;
            (self.describe(queue), Some(max_bytes).filter(|bytes| *bytes < u64::MAX))
        };
        QueueGauges { shown: all.into_iter().map(show).collect(), ..totals }
    }
}
