//! Logs go to stderr, as text or as JSON.

use std::{
    env,
    io::{self, IsTerminal},
};

use tracing_subscriber::EnvFilter;

use crate::failure::Failure;

pub fn start(is_server: bool) -> Result<(), Failure> {
    // openraft logs each missed heartbeat; the broker says what comes of them.
    let default = if is_server { "info,openraft=off" } else { "warn" };
    let filter = EnvFilter::try_from_env("SPANMQ_LOG").unwrap_or_else(|_| EnvFilter::new(default));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match &*env::var("SPANMQ_LOG_FORMAT").unwrap_or_default() {
        "" | "text" => logs.with_ansi(io::stderr().is_terminal()).init(),
        "json" => logs.json().flatten_event(true).with_span_list(false).init(),
        other => {
            let message = format!("SPANMQ_LOG_FORMAT is {other:?}, not text or json");
            return Err(Failure::Usage(message));
        }
    }
    Ok(())
}
