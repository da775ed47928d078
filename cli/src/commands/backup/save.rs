//! `spanmq backup`.

use std::path::PathBuf;

use anyhow::Context;
use indicatif::ProgressBar;
use serde_json::json;
use spanmq_api::v1::{BackUpRequest, StatsRequest};
use spanmq_api::{counted, v1::admin_client::AdminClient};
use spanmq_client::Client;
use spanmq_client::internal::ask;

use super::file::{Kind, Summary, Writer};
use crate::{
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::progress::progress_bar,
    signals::Stop,
};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. One that exists is replaced only once the backup is whole
    file: PathBuf,
    /// Leave out a broker that is down or has lost its store
    #[arg(long, value_name = "BROKER")]
    without: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

struct Backup {
    client: Client,
    writer: Writer,
    bar: ProgressBar,
    summary: Summary,
    generation: Option<u64>,
}

pub async fn run(Args { file, without, connection }: Args) -> Result<(), Failure> {
    let cannot_write = || format!("cannot write {}", file.display());
    if file.exists() && !file.is_file() {
        return Err(Failure::usage(format!("{} is not a plain file", file.display())));
    }
    let mut stop = Stop::listen()?;
    let writer = Writer::begin(&file).with_context(cannot_write)?;
    let reading = async {
        let client = connection.client("backup", DEFAULT_TIMEOUT).await?;
        let brokers = brokers(&client, &without).await?;
        let listed = client.queues("").await?;
        let bytes = listed.queues.iter().chain(&listed.outboxes).map(|queue| queue.bytes).sum();
        let summary = Summary { id: format!("{:032x}", fastrand::u128(..)), ..Summary::default() };
        let bar = progress_bar("saving", bytes);
        let mut backup = Backup { client, writer, bar, summary, generation: None };
        // Outboxes first: what leaves one meanwhile is then found in its queue.
        for kind in [Kind::OutboxPart, Kind::QueuePart] {
            for broker in &brokers {
                backup.read(broker, kind).await?;
            }
        }
        Ok::<_, Failure>((backup.writer, backup.summary))
    };
    // Dropping the writer removes what it has written.
    let (writer, summary) = tokio::select! {
        read = reading => read?,
        () = stop.requested() => return Err(Failure::failed("stopped; no backup was made")),
    };
    writer.finish(&file, &summary).with_context(cannot_write)?;
    let Summary { queues, messages, .. } = summary;
    let json = json!({"queues": queues, "messages": messages});
    let done = format!("saved {} of {}", counted(messages, "message"), counted(queues, "queue"));
    crate::admin::print(connection.output, &json, |out| out.line(done.as_bytes())).await
}

async fn brokers(client: &Client, without: &[String]) -> Result<Vec<String>, Failure> {
    let stats = async |mut admin: AdminClient<_>| admin.stats(StatsRequest::default()).await;
    let stats = ask(client, stats).await?;
    let is_known =
        |name: &String| stats.brokers.contains_key(name) || stats.unreachable.contains(name);
    if let Some(name) = without.iter().find(|name| !is_known(name)) {
        return Err(Failure::usage(format!("there is no broker {name:?}")));
    }
    if let Some(name) = stats.unreachable.iter().find(|name| !without.contains(name)) {
        let message = format!("broker {name} does not answer; --without {name} leaves it out");
        return Err(Failure::failed(message));
    }
    Ok(stats.brokers.into_keys().filter(|name| !without.contains(name)).collect())
}

impl Backup {
    async fn read(&mut self, broker: &str, kind: Kind) -> Result<(), Failure> {
        let outboxes = kind == Kind::OutboxPart;
        let mut request = BackUpRequest { broker: broker.into(), outboxes, ..Default::default() };
        loop {
            let next = async |mut admin: AdminClient<_>| admin.back_up(request.clone()).await;
            let response = ask(&self.client, next).await?;
            if *self.generation.get_or_insert(response.generation) != response.generation {
                return Err(Failure::failed("a home moved during the backup; run it again"));
            }
            for part in &response.parts {
                self.writer.push(kind, part).context("cannot write the backup")?;
            }
            self.summary.messages += response.messages;
            self.summary.queues += if outboxes { 0 } else { response.queues };
            self.bar.inc(response.bytes);
            self.bar.set_length(self.bar.position().max(self.bar.length().unwrap_or(0)));
            request.cursor = response.cursor;
            if request.cursor.is_empty() {
                return Ok(());
            }
        }
    }
}
