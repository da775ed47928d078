//! What the memory budget leaves for each lane.

use super::lane::WINDOW_BYTES;

/// As of the last tick.
pub struct Shares {
    /// The most that a lane may have on its way from here.
    pub window_bytes: usize,
    /// The same for a lane that leads here, as its sender is told.
    pub credit_bytes: usize,
    /// The most that one producer's flow may have beyond its local window.
    pub flow_bytes: usize,
    /// The most that live lanes bring here in a round trip.
    pub live_bytes: usize,
}

impl Default for Shares {
    fn default() -> Self {
        Self {
            window_bytes: WINDOW_BYTES,
            credit_bytes: WINDOW_BYTES,
            flow_bytes: 0,
            live_bytes: 0,
        }
    }
}
