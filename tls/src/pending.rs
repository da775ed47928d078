//! Bounds the connections that have yet to show who they are.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

pub const IDENTIFY_WITHIN: Duration = Duration::from_secs(10);

/// The connections of a port that are not identified yet. At the limit the oldest is evicted, so
/// those that stall keep nobody else out. Clones share one list.
#[derive(Clone)]
pub struct PendingConnections {
    limit: usize,
    /// By order of arrival. Dropping a sender evicts its connection.
    slots: Arc<Mutex<BTreeMap<u64, oneshot::Sender<()>>>>,
    arrivals: Arc<AtomicU64>,
}

/// Frees a connection's slot when it is dropped.
struct Slot(PendingConnections, u64);

impl PendingConnections {
    pub fn new(limit: usize) -> Self {
        Self { limit, slots: Arc::default(), arrivals: Arc::default() }
    }

    /// Takes a slot at once. The result ends when the connection is evicted or out of time, and
    /// holds the slot until then or until it is dropped.
    pub fn add(&self) -> impl Future<Output = ()> + Send + use<> {
        let ((sender, evicted), mut slots) = (oneshot::channel(), self.slots.lock());
        if slots.len() >= self.limit {
            slots.pop_first();
        }
        let slot = Slot(self.clone(), self.arrivals.fetch_add(1, Relaxed));
        slots.insert(slot.1, sender);
        timeout(IDENTIFY_WITHIN, evicted).map(|_| drop(slot))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.slots.lock().remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_oldest_makes_room_and_one_who_has_left_takes_none() {
        let pending = PendingConnections::new(2);
        let mut first = pending.add().boxed();
        drop(pending.add());
        let second = pending.add();
        assert_eq!((&mut first).now_or_never(), None);
        let third = pending.add();
        assert_eq!(first.now_or_never(), Some(()));
        assert_eq!([second, third].map(FutureExt::now_or_never), [None, None]);
    }
}
