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
        let mut share = self.empty_share();
        share.grow_to(amount, limit).then_some(share)
    }

    pub fn empty_share(&self) -> Share {
        Share { quota: self.clone(), amount: 0 }
    }
}

impl Share {
    /// False, with nothing changed, if it would take the count past `limit`.
    pub fn grow_to(&mut self, amount: usize, limit: usize) -> bool {
        let more = amount.saturating_sub(self.amount);
        let grown = |used: usize| used.checked_add(more).filter(|used| *used <= limit);
        self.quota.0.fetch_update(Relaxed, Relaxed, grown).map(|_| self.amount += more).is_ok()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.quota.0.fetch_sub(self.amount, Relaxed);
    }
}
