//! A count of something that is in use, which each user gives back when it is dropped.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Clones share one count.
#[derive(Clone, Default)]
pub struct Quota(Arc<AtomicUsize>);

/// One user's part of a [`Quota`].
pub struct Share {
    quota: Quota,
    amount: usize,
}

impl Quota {
    /// `None` if it would take the count past `limit`.
    pub fn take(&self, amount: usize, limit: usize) -> Option<Share> {
        let grown = |used: usize| used.checked_add(amount).filter(|used| *used <= limit);
        self.0.fetch_update(Relaxed, Relaxed, grown).ok()?;
        Some(Share { quota: self.clone(), amount })
    }

    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.quota.0.fetch_sub(self.amount, Relaxed);
    }
}
