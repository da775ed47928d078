//! `spanmq restore`.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
};

use anyhow::Context;
use bytes::Bytes;
use futures::{StreamExt, stream::FuturesOrdered};
use prost::Message;
use serde_json::json;
use spanmq_api::{counted, internal::v1::BackupPart, v1::RestoreRequest};
use spanmq_client::{Client, Error, internal::ask};

use super::file::{Kind, Reader, Summary};
use crate::{
    admin,
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::progress::progress_bar,
};

const PARTS_AT_ONCE: usize = 64;
const BYTES_AT_ONCE: usize = 4 << 20;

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
    let checked = check(&file).with_context(|| format!("cannot restore {}", file.display()));
    let (summary, bytes) = checked.map_err(|error| Failure::usage(format!("{error:#}")))?;
    let id = if again { format!("{:032x}", fastrand::u128(..)) } else { summary.id };
    let client = connection.client("restore", DEFAULT_TIMEOUT).await?;
    let advice = if again {
        "Part of the backup may be in already, and another run with --again adds that part once more"
    } else {
        "Part of the backup may be in already. Run the same command again within two hours to add \
         only the rest; after that, it adds everything again"
    };
    let sent = send_all(&client, &file, &id, bytes).await;
    let restored = sent.map_err(|failure| failure.followed_by(advice))?;
    let (queues, skipped) = (summary.queues, summary.messages.saturating_sub(restored));
    let json = json!({"queues": queues, "messages": restored, "skipped": skipped});
    let mut done =
        format!("restored {} to {}", counted(restored, "message"), counted(queues, "queue"));
    if skipped > 0 {
        done += &format!("; {skipped} had been restored already, and --again adds them once more");
    }
    admin::print(connection.output, &json, |out| out.line(done.as_bytes())).await
}

/// Sends the parts, which take `bytes`, and counts the messages that they have added.
async fn send_all(client: &Client, file: &Path, id: &str, bytes: u64) -> Result<u64, Failure> {
    let cannot_read = || format!("cannot restore {}", file.display());
    let (bar, mut restored) = (progress_bar("restoring", bytes), 0);
    // What was in an outbox comes after what its queue had, and needs the subscriptions.
    for wanted in [Kind::QueuePart, Kind::OutboxPart] {
        let mut reader = Reader::open(file).with_context(cannot_read)?;
        // The queue and the size of each part that is on its way.
        let (mut sending, mut sent) = (FuturesOrdered::new(), VecDeque::new());
        loop {
            let next = match reader.frame().with_context(cannot_read)? {
                (Kind::Summary, _) => None,
                (kind, part) if kind == wanted => Some((queue_of(&part), part)),
                _ => continue,
            };
            while next.as_ref().is_none_or(|(queue, _)| !may_follow(&sent, queue))
                && let Some(answer) = sending.next().await
            {
                restored += answer?;
                bar.inc(sent.pop_front().map_or(0, |(_, bytes)| bytes as u64));
            }
            let Some((queue, part)) = next else { break };
            sent.push_back((queue, part.len()));
            sending.push_back(send(client, RestoreRequest { id: id.into(), part }));
        }
    }
    Ok(restored)
}

async fn send(client: &Client, request: RestoreRequest) -> Result<u64, Error> {
    Ok(ask(client, async |mut admin| admin.restore(request.clone()).await).await?.restored)
}

/// A pattern and a durable name.
type QueueName = (String, String);

/// The broker is the one to say that a part makes no sense.
fn queue_of(part: &Bytes) -> QueueName {
    let created = BackupPart::decode(part.clone()).ok().and_then(|part| part.created);
    created.map(|it| (it.pattern, it.durable)).unwrap_or_default()
}

/// One queue's parts must arrive in order, so they go one at a time.
fn may_follow(sent: &VecDeque<(QueueName, usize)>, queue: &QueueName) -> bool {
    sent.len() < PARTS_AT_ONCE
        && sent.iter().map(|(_, bytes)| bytes).sum::<usize>() < BYTES_AT_ONCE
        && sent.iter().all(|(other, _)| other != queue)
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
