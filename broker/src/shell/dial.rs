//! Dials another process of the network: a broker, a replica or the operator.

use std::{error::Error, time::Duration};

use tokio::time::sleep;
use tonic::transport::Endpoint;

/// HTTP/2 settings of a bridge. Channels have their own credit, so these are only large.
pub const WINDOW_BYTES: u32 = 16 << 20;
pub const FRAME_BYTES: u32 = 1 << 20;

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const FIRST_PAUSE_MS: u64 = 20;
const LONGEST_PAUSE_MS: u64 = 500;

/// For a long-lived stream to another process of the network.
pub fn endpoint(address: &str) -> Result<Endpoint, tonic::transport::Error> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?
        .connect_timeout(CONNECT_WITHIN)
        .tcp_nodelay(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(i32::MAX as u32)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(Duration::from_secs(5))
        .keep_alive_timeout(Duration::from_secs(5)))
}

/// The innermost cause, which is the one that tells people something.
pub fn cause_of(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause_of)
}

/// Pauses between dials, and logs a cause only when it differs from the last.
#[derive(Default)]
pub struct Backoff {
    pause_ms: u64,
    last_cause: String,
}

impl Backoff {
    pub async fn after(&mut self, what: &str, attempt: Result<(), String>) {
        match attempt {
            Ok(()) => *self = Self::default(),
            // The first failures are only the other side starting.
            Err(cause) if self.pause_ms == LONGEST_PAUSE_MS && cause != self.last_cause => {
                tracing::warn!("cannot reach {what}: {}; still trying", cause.escape_debug());
                self.last_cause = cause;
            }
            Err(_) => {}
        }
        self.pause_ms = (self.pause_ms * 2).clamp(FIRST_PAUSE_MS, LONGEST_PAUSE_MS);
        sleep(Duration::from_millis(fastrand::u64(self.pause_ms / 2..=self.pause_ms))).await;
    }
}
