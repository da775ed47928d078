//! `spanmq queue rewind`, and what `spanmq queue ls` shows of retained messages.

use serde_json::{Value, json};
use spanmq_client::{Client, RetainedInfo, Rewind, Start};

use super::target::{Target, messages};
use crate::{
    admin,
    failure::Failure,
    flags::start,
    output::{Format, Stdout, note, progress::with_spinner},
};

#[derive(clap::Args)]
pub struct RewindArgs {
    #[command(flatten)]
    pub(super) target: Target,
    /// beginning, last, a message's ID to go on after, a time (RFC 3339) or an age such as 10m
    #[arg(long, visible_alias = "from", value_name = "WHERE", value_parser = start)]
    to: Start,
}

impl RewindArgs {
    pub async fn run(self, client: &Client, format: Format) -> Result<(), Failure> {
        let done = with_spinner("rewinding", self.target.queue(client).rewind(self.to)).await?;
        if done.is_partial {
            note("gap (RETENTION): messages from before this point are no longer retained");
        }
        let line = format!("gave {} back to {}", messages(done.rewound), self.target.name());
        admin::print(format, &rewind_json(done), |out| out.line(line.as_bytes())).await
    }
}

pub fn json(it: &RetainedInfo) -> Value {
    json!({
        "name": it.name,
        "home": it.home,
        "messages": it.messages,
        "bytes": it.bytes,
        "lastValues": it.last_values,
        "readers": it.readers,
        "oldest": it.oldest.map(|time| humantime::format_rfc3339_millis(time).to_string()),
        "maxBytes": it.max_bytes,
        "maxAge": it.max_age.map(|age| humantime::format_duration(age).to_string()),
        "keepLast": it.keep_last,
    })
}

pub fn rewind_json(done: Rewind) -> Value {
    json!({"rewound": done.rewound, "partial": done.is_partial})
}

/// Follows the table of queues, unless nothing is retained.
pub fn table(out: &mut Stdout, retained: &[Value]) {
    if !retained.is_empty() {
        out.line(b"");
        out.line(b"retained:");
        let keys = [
            "name",
            "home",
            "messages",
            "bytes",
            "lastValues",
            "readers",
            "oldest",
            "maxAge",
            "maxBytes",
        ];
        out.table(admin::rows(&keys, retained));
    }
}
