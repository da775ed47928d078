//! `spanmq restore`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::json;
use spanmq_api::{counted, v1::RestoreRequest};
use spanmq_client::internal::ask;

use super::file::{Kind, Reader, Summary};
use crate::{
    admin,
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::progress::progress_bar,
};

#[derive(clap::Args)]
pub struct Args {
    /// A file that `spanmq backup` wrote
    file: PathBuf,
    /// Add every message again. Without this, a second run within two hours only finishes the first
    #[arg(long)]
    again: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { file, again, connection }: Args) -> Result<(), Failure> {
    let cannot_read = || format!("cannot restore {}", file.display());
    let checked = check(&file).with_context(cannot_read);
    let (summary, bytes) = checked.map_err(|error| Failure::usage(format!("{error:#}")))?;
    let id = if again { format!("{:032x}", fastrand::u128(..)) } else { summary.id };
    let client = connection.client("restore", DEFAULT_TIMEOUT).await?;
    let (bar, mut restored) = (progress_bar("restoring", bytes), 0);
    // What was in an outbox comes after what its queue had, and needs the subscriptions.
    for wanted in [Kind::QueuePart, Kind::OutboxPart] {
        let mut reader = Reader::open(&file).with_context(cannot_read)?;
        loop {
            let part = match reader.frame().with_context(cannot_read)? {
                (Kind::Summary, _) => break,
                (kind, part) if kind == wanted => part,
                _ => continue,
            };
            let request = RestoreRequest { id: id.clone(), part };
            let sent = ask(&client, async |mut admin| admin.restore(request.clone()).await);
            restored += sent.await?.restored;
            bar.inc(request.part.len() as u64);
        }
    }
    drop(bar);
    let (queues, skipped) = (summary.queues, summary.messages.saturating_sub(restored));
    let json = json!({"queues": queues, "messages": restored, "skipped": skipped});
    let mut done =
        format!("restored {} to {}", counted(restored, "message"), counted(queues, "queue"));
    if skipped > 0 {
        done += &format!("; {skipped} had been restored already, and --again adds them once more");
    }
    admin::print(connection.output, &json, |out| out.line(done.as_bytes())).await
}

/// Reads the whole file, so that a damaged one changes nothing. Gives the size of its parts too.
fn check(file: &Path) -> anyhow::Result<(Summary, u64)> {
    let (mut reader, mut bytes) = (Reader::open(file)?, 0);
    let bar = progress_bar("checking", file.metadata()?.len());
    loop {
        match reader.frame()? {
            (Kind::Summary, summary) => return Ok((serde_json::from_slice(&summary)?, bytes)),
            (_, part) => bytes += part.len() as u64,
        }
        bar.set_position(bytes);
    }
}
