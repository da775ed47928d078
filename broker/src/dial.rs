//! Dials another process of the network: a broker, a replica or the operator.

use std::{error::Error, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use spanmq_api::budget::Budget;
use tokio::time::sleep;
use tonic::transport::Endpoint;

/// The HTTP/2 window of a local bridge. Channels have their own credit, so it only has to be large.
pub const WINDOW_BYTES: u32 = 16 << 20;
const MOST_WINDOW_BYTES: u32 = 128 << 20;

/// Fewer and larger frames than HTTP/2's 16 KiB take less CPU.
pub const FRAME_BYTES: u32 = 1 << 20;

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
/// The jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_millis(250))
    .with_jitter()
    .without_max_times();
/// A hub's sites all lose it at once, and may be hundreds.
const FAR_BACKOFF: ExponentialBuilder =
    BACKOFF.with_min_delay(Duration::from_millis(100)).with_max_delay(Duration::from_secs(4));
/// For each step of opening a bridge to another site. It leaves TCP time to lose a few packets.
pub const FAR_ANSWER_WITHIN: Duration = Duration::from_secs(10);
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

/// The HTTP/2 window of a bridge that may be long. It is renewed only once half of it is used.
pub fn far_window_bytes(budget: &Budget) -> u32 {
    (budget.limit() / 8).clamp(WINDOW_BYTES as usize, MOST_WINDOW_BYTES as usize) as u32
}

/// For a bridge to another site. Its heartbeats judge it, and pings only clear its connection away.
pub fn far_endpoint(address: &str, budget: &Budget) -> Result<Endpoint, tonic::transport::Error> {
    Ok(endpoint(address)?
        .connect_timeout(FAR_ANSWER_WITHIN)
        .initial_stream_window_size(far_window_bytes(budget))
        .http2_keep_alive_interval(2 * FAR_ANSWER_WITHIN)
        .keep_alive_timeout(2 * FAR_ANSWER_WITHIN))
}

/// The innermost cause, which is the one that tells people something.
pub fn cause_of(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause_of)
}

/// Keeps a connection to `what` open. An attempt gives `Ok` when one that worked has ended. The
/// cause of a failure is logged only when it differs from the last.
pub async fn redial_for_ever<F>(what: &str, is_far: bool, mut attempt: impl FnMut() -> F) -> !
where
    F: Future<Output = Result<(), String>>,
{
    let (backoff, quiet_failures) =
        if is_far { (FAR_BACKOFF, QUIET_FAILURES / 2) } else { (BACKOFF, QUIET_FAILURES) };
    loop {
        let mut last_cause = String::new();
        for (failures, pause) in backoff.build().enumerate() {
            let Err(cause) = attempt().await else { break };
            if failures >= quiet_failures && cause != last_cause {
                tracing::warn!("cannot reach {what}: {}; still trying", cause.escape_debug());
                last_cause = cause;
            }
            sleep(pause).await;
        }
        sleep(backoff.build().next().unwrap_or_default()).await;
    }
}
