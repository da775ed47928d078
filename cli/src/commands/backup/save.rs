//! `spanmq backup`.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::Context;
use serde_json::json;
use spanmq_api::{
    counted,
    v1::{BackUpResponse, BrokerInfo, TopologyRequest},
};
use spanmq_client::{Client, internal::ask};

use super::{
    file::{Kind, Summary, Writer},
    snapshot::{Interruption, SnapshotReader},
};
use crate::{
    admin,
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::{note, progress::progress_bar},
    signals::StopSignals,
};

/// A restart or a move makes a backup start again, up to this many times in all.
const ATTEMPTS: u32 = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. One that exists is replaced only once the backup is whole
    file: PathBuf,
    /// Leave out a broker that is down or has lost its store
    #[arg(long, value_name = "BROKER")]
    without: Vec<String>,
    /// Leave out the brokers of every site, so that one that is away does not fail the backup
    #[arg(long)]
    without_sites: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let Args { file, connection, .. } = &args;
    if file.exists() && !file.is_file() {
        return Err(Failure::usage(format!("{} is not a plain file", file.display())));
    }
    let mut stop = StopSignals::listen()?;
    let mut attempts = 1..ATTEMPTS;
    let Summary { queues, messages, .. } = loop {
        match attempt(&args, &mut stop).await {
            Ok(summary) => break summary,
            Err(Interruption::Transient(why)) if attempts.next().is_some() => {
                note(format!("{why}; starting again"))
            }
            Err(Interruption::Transient(why)) => {
                let message = format!("{why}; no backup was made in {ATTEMPTS} attempts");
                return Err(Failure::Failed(message));
            }
            Err(Interruption::Failure(failure)) => return Err(failure),
        }
    };
    let json = json!({"queues": queues, "messages": messages});
    let done = format!("saved {} of {}", counted(messages, "message"), counted(queues, "queue"));
    admin::print(connection.output, &json, |out| out.line(done.as_bytes())).await
}

async fn attempt(args: &Args, stop: &mut StopSignals) -> Result<Summary, Interruption> {
    let Args { file, connection, .. } = args;
    let cannot_write = || format!("cannot write {}", file.display());
    let stopped = || Failure::failed("stopped; no backup was made");
    // Dropping the writer removes what it has written.
    let mut writer = Writer::begin(file).with_context(cannot_write).map_err(Failure::from)?;
    let survey = async {
        let client = connection.client("backup", DEFAULT_TIMEOUT).await?;
        let (brokers, listed) = (brokers(&client, args).await?, client.queues("").await?);
        let bytes = listed.queues.iter().chain(&listed.outboxes).map(|queue| queue.bytes).sum();
        Ok::<_, Failure>((client, brokers, progress_bar("saving", bytes)))
    };
    let (client, brokers, bar) = tokio::select! {
        surveyed = survey => surveyed?,
        () = stop.requested() => return Err(stopped().into()),
    };
    let mut summary = Summary { id: format!("{:032x}", fastrand::u128(..)), ..Summary::default() };
    let mut reader = SnapshotReader::new(&client, &brokers, summary.id.clone());
    let mut partitioned = BTreeSet::new();
    let take = |kind, response: &BackUpResponse| {
        for part in &response.parts {
            writer.push(kind, part).with_context(cannot_write)?;
        }
        summary.messages += response.messages;
        if kind != Kind::OutboxPart {
            let new =
                response.partitioned.iter().filter(|name| partitioned.insert((*name).clone()));
            summary.queues += response.queues + new.count() as u64;
        }
        bar.inc(response.bytes);
        bar.set_length(bar.position().max(bar.length().unwrap_or(0)));
        Ok(())
    };
    let read = tokio::select! {
        read = reader.read(take) => read,
        () = stop.requested() => Err(stopped().into()),
    };
    reader.release().await;
    read?;
    writer.finish(file, &summary).with_context(cannot_write).map_err(Failure::from)?;
    Ok(summary)
}

async fn brokers(client: &Client, args: &Args) -> Result<Vec<String>, Failure> {
    let network = ask(client, async |mut admin| admin.topology(TopologyRequest {}).await).await?;
    let is_known = |name: &String| network.brokers.iter().any(|it| it.name == *name);
    if let Some(name) = args.without.iter().find(|name| !is_known(name)) {
        return Err(Failure::usage(format!("there is no broker {name:?}")));
    }
    let is_left_out = |it: &BrokerInfo| {
        args.without.contains(&it.name) || args.without_sites && !it.site.is_empty()
    };
    let wanted = network.brokers.iter().filter(|it| !is_left_out(it));
    let silent = wanted.clone().find(|it| network.unreachable.contains(&it.name));
    if let Some(BrokerInfo { name, site, .. }) = silent {
        let or_all = if site.is_empty() { "" } else { ", and --without-sites every site" };
        let message = format!("broker {name} does not answer; --without {name} leaves it out");
        return Err(Failure::failed(message + or_all));
    }
    Ok(wanted.map(|it| it.name.clone()).collect())
}
