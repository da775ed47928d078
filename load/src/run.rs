//! What the publishers and the consumers share.

use std::{
    sync::{Arc, Mutex, OnceLock, atomic::AtomicU64},
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use tokio::sync::Notify;

/// A body starts with the run's tag, the message's number and its time, as two `u64`.
pub const STAMP_BYTES: usize = 16;
pub const NUMBER_BITS: u32 = 44;
/// Messages handled between looks at anything else.
pub const STRIDE: u64 = 256;
/// After this much silence, what has not come is lost.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// What the publishers and the consumers of one destination know of each other.
pub struct Run {
    pub start: Instant,
    /// Tells this run's messages from any others on the destination.
    pub tag: u64,
    /// Which destination this is, and of how many.
    pub place: (u64, u64),
    /// No message has this number or a higher one yet.
    pub issued: AtomicU64,
    /// Set once all publishing is over.
    pub has_ended: OnceLock<()>,
    /// For each consumer, one more than the highest number that it has seen.
    pub reached: Vec<AtomicU64>,
    pub progress: Notify,
    /// Shared by all destinations.
    pub latency_us: Arc<Mutex<Histogram<u64>>>,
}
