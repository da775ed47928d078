//! Lets a metrics server read a running sidecar.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};

use super::Shared;

/// Give a clone to [`Sidecar::run`](super::Sidecar::run).
#[derive(Clone, Default)]
pub struct Meter(Arc<OnceLock<Arc<Shared>>>);

/// One sidecar, now.
#[derive(Debug, Default)]
pub struct Readings {
    pub streams: usize,
    /// Unary ones that wait for their answer.
    pub calls: usize,
    pub unconfirmed_bytes: usize,
    /// Its last attempt on upstream failed.
    pub is_cut_off: bool,
}

impl Meter {
    pub(super) fn connect(&self, shared: Arc<Shared>) {
        self.0.get_or_init(|| shared);
    }

    /// `None` until the sidecar has started.
    pub fn read(&self) -> Option<Readings> {
        self.0.get().map(|shared| Readings {
            streams: shared.streams.len(),
            calls: shared.calls.len(),
            unconfirmed_bytes: shared.unconfirmed.load(Relaxed),
            is_cut_off: shared.upstream.last_failure().is_some(),
        })
    }
}
