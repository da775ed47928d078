//! Dials another process of the network: a broker, a replica or the operator.

use std::{error::Error, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::sleep;
use tonic::transport::Endpoint;

/// The HTTP/2 window of a bridge. Channels have their own credit, so it only has to be large.
pub const WINDOW_BYTES: u32 = 16 << 20;

/// Fewer and larger frames than HTTP/2's 16 KiB take less CPU.
pub const FRAME_BYTES: u32 = 1 << 20;

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
/// The jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_millis(250))
    .with_jitter()
    .without_max_times();
/// The first failures are only the other side starting, and are not logged.
const QUIET_FAILURES: usize = 6;

/// For a long-lived stream to another process of the network.
pub fn endpoint(address: &str) -> Result<Endpoint, tonic::transport::Error> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?
        .connect_timeout(CONNECT_WITHIN)
        .tcp_nodelay(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(i32::MAX as u32)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(Duration::from_secs(2))
        .keep_alive_timeout(Duration::from_secs(4)))
}

/// The innermost cause, which is the one that tells people something.
pub fn cause_of(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause_of)
}

/// Keeps a connection to `what` open. An attempt gives `Ok` when one that worked has ended. The
/// cause of a failure is logged only when it differs from the last.
pub async fn redial_for_ever<F>(what: &str, mut attempt: impl FnMut() -> F) -> !
where
    F: Future<Output = Result<(), String>>,
{
    loop {
        let mut last_cause = String::new();
        for (failures, pause) in BACKOFF.build().enumerate() {
            let Err(cause) = attempt().await else { break };
            if failures >= QUIET_FAILURES && cause != last_cause {
                tracing::warn!("cannot reach {what}: {}; still trying", cause.escape_debug());
                last_cause = cause;
            }
            sleep(pause).await;
        }
        sleep(BACKOFF.build().next().unwrap_or_default()).await;
    }
}
