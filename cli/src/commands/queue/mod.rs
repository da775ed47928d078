//! `spanmq queue`.

pub mod browse;
pub mod edit;
pub mod redrive;
pub mod retained;
mod target;

use std::io::{self, IsTerminal};

use clap::builder::NonEmptyStringValueParser;
use serde_json::{Value, json};
use spanmq_api::Pattern;
use spanmq_client::{Client, Error, PartitionInfo, QueueInfo};

pub use self::redrive::redrive_json;
use self::target::{Selection, Target, messages};
use crate::{
    admin,
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::{Format, note, progress::with_spinner},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the queues and durable subscriptions
    Ls {
        /// List only this destination or pattern
        #[arg(value_name = "DEST")]
        pattern: Option<String>,
        /// Show each partition of a partitioned queue too
        #[arg(long)]
        partitions: bool,
    },
    /// Print stored messages, oldest first, and leave them as they are
    Browse(browse::Args),
    /// Drop every message that no consumer holds
    Purge {
        #[command(flatten)]
        removal: Removal,
        /// Only what was waiting when `queue ls -o json` gave this purgeBound
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        bound: Option<String>,
    },
    /// Drop the chosen messages, also delayed ones and those that consumers hold
    Remove(edit::Remove),
    /// Put the chosen messages at the end of another queue
    Move(edit::Move),
    /// Take back what consumers hold, so that it goes out again
    Release(edit::Release),
    /// Stop delivery; producers go on
    Pause(Target),
    /// Start delivery again
    Resume(Target),
    /// Send dead letters back to where they came from; a pattern names several queues
    Redrive(Selection),
    /// Wind a durable subscription back, so that it gets retained messages again
    Rewind(retained::RewindArgs),
    /// Remove a queue or durable subscription, with its messages
    Delete(Removal),
}

#[derive(clap::Args)]
struct Removal {
    #[command(flatten)]
    target: Target,
    /// Do not ask first, even on a terminal
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(Args { action, connection }: Args) -> Result<(), Failure> {
    match &action {
        Action::Ls { pattern, .. } => drop(admin::filter(pattern.as_deref())?),
        Action::Purge { removal, .. } | Action::Delete(removal) => removal.target.check()?,
        Action::Browse(args) => args.selection.check()?,
        Action::Redrive(selection) => selection.check()?,
        Action::Remove(args) => args.check()?,
        Action::Move(args) => args.check()?,
        Action::Rewind(args) => args.target.check()?,
        Action::Release(edit::Release { target, .. })
        | Action::Pause(target)
        | Action::Resume(target) => target.check()?,
    }
    let (client, format) = (&connection.client("queue", DEFAULT_TIMEOUT).await?, connection.output);
    let (count, done) = match action {
        Action::Ls { pattern, partitions } => {
            return list(client, &pattern.unwrap_or_default(), partitions, format).await;
        }
        Action::Browse(args) => return browse::run(client, args, format).await,
        Action::Remove(args) => return args.run(client, format).await,
        Action::Move(args) => return args.run(client, format).await,
        Action::Rewind(args) => return args.run(client, format).await,
        Action::Release(args) => return args.run(client, format).await,
        Action::Pause(target) => return set_paused(client, target, true, format).await,
        Action::Resume(target) => return set_paused(client, target, false, format).await,
        Action::Purge { removal, bound } => {
            let queue = removal.target.queue(client);
            let asked = removal.confirm(client, "Purge").await?;
            let count = match bound.or(asked) {
                Some(bound) => with_spinner("purging", queue.purge_listed(&bound)).await?,
                None => with_spinner("purging", queue.purge()).await?,
            };
            (count, format!("purged {} from {}", messages(count), removal.target.name()))
        }
        Action::Delete(removal) => {
            removal.confirm(client, "Delete").await?;
            let count = removal.target.queue(client).delete().await?;
            (count, format!("deleted {} and {}", removal.target.name(), messages(count)))
        }
        Action::Redrive(selection) => return redrive::run(client, selection, format).await,
    };
    admin::print(format, &json!({"purged": count}), |out| out.line(done.as_bytes())).await
}

async fn set_paused(
    client: &Client,
    target: Target,
    is_paused: bool,
    format: Format,
) -> Result<(), Failure> {
    let queue = target.queue(client);
    let done = match is_paused {
        true => queue.pause().await.map(|()| "paused")?,
        false => queue.resume().await.map(|()| "resumed")?,
    };
    let done = format!("{done} {}", target.name());
    admin::print(format, &json!({"paused": is_paused}), |out| out.line(done.as_bytes())).await
}

impl Removal {
    /// Asks a person, and returns the bound of what they were asked about. A script has said what it
    /// wants by naming the queue.
    async fn confirm(&self, client: &Client, verb: &str) -> Result<Option<String>, Failure> {
        if self.yes || !io::stdin().is_terminal() {
            return Ok(None);
        }
        let (name, durable) =
            (self.target.destination.parse::<Pattern>()?.to_string(), &self.target.durable);
        let listed = client.queues(&name).await?;
        let rows = listed.queues.iter().filter(|it| it.name == name && it.durable == *durable);
        let waiting = messages(rows.map(|it| it.depth).sum());
        // With no bound, no number could be kept to.
        let bound = listed.purge_bound(&name, durable.as_deref());
        let size =
            bound.as_ref().map_or("all that is waiting".into(), |_| format!("{waiting} waiting"));
        admin::confirm(format_args!("{verb} {}, with {size}?", self.target.name())).await?;
        Ok(bound)
    }
}

pub async fn json(client: &Client, pattern: &str) -> Result<Value, Error> {
    let listed = client.queues(pattern).await?;
    let mut json = json!({
        "queues": listed.queues.iter().map(queue_json).collect::<Value>(),
        "outboxes": listed.outboxes.iter().map(outbox_json).collect::<Value>(),
    });
    if !listed.retained.is_empty() {
        json["retained"] = listed.retained.iter().map(retained::json).collect();
    }
    if !listed.lost.is_empty() {
        json["lost"] = listed.lost.into();
    }
    Ok(admin::partial(json, listed.unreachable, listed.omitted))
}

async fn list(
    client: &Client,
    pattern: &str,
    shows_partitions: bool,
    format: Format,
) -> Result<(), Failure> {
    let listed = json(client, pattern).await?;
    let [queues, outboxes, lost] =
        ["queues", "outboxes", "lost"].map(|it| admin::items(&listed[it]));
    for broker in lost.iter().map(admin::text) {
        note(format_args!(
            "spanmq: broker {broker} has lost its store: see `spanmq forget {broker}`"
        ));
    }
    admin::print(format, &listed, |out| {
        let mut keys =
            vec!["name", "durable", "home", "depth", "inflight", "consumers", "bytes", "maxBytes"];
        keys.extend(queues.iter().any(|it| it["paused"] == true).then_some("paused"));
        let mut rows = Vec::new();
        for queue in queues {
            let partitions = admin::items(&queue["partitions"]).iter().filter(|_| shows_partitions);
            rows.extend([queue].into_iter().chain(partitions).cloned());
        }
        out.table(admin::rows(&keys, &rows));
        retained::table(out, admin::items(&listed["retained"]));
        if !outboxes.is_empty() {
            out.line(b"");
            out.line(b"in outboxes, on their way to their homes:");
            out.table(admin::rows(&["name", "broker", "depth", "bytes"], outboxes));
        }
    })
    .await
}

fn queue_json(queue: &QueueInfo) -> Value {
    let mut json = json!({
        "name": queue.name,
        "durable": queue.durable,
        "selector": queue.selector,
        "home": queue.home,
        "depth": queue.depth,
        "inflight": queue.inflight,
        "consumers": queue.consumers,
        "bytes": queue.bytes,
        "maxBytes": queue.max_bytes,
        "paused": queue.is_paused,
        "purgeBound": queue.purge_bound,
        "takesDeadLetters": queue.takes_dead_letters,
    });
    if !queue.partitions.is_empty() {
        json["partitions"] = queue.partitions.iter().map(partition_json).collect();
    }
    json
}

/// Its numbers are null while its home does not answer.
fn partition_json(partition: &PartitionInfo) -> Value {
    let known = |number: u64| (!partition.is_unknown).then_some(number);
    json!({
        "index": partition.index,
        "name": partition.name,
        "home": partition.home,
        "depth": known(partition.depth),
        "inflight": known(partition.inflight),
        "consumers": known(partition.consumers),
        "bytes": known(partition.bytes),
        "maxBytes": partition.max_bytes,
        "paused": (!partition.is_unknown).then_some(partition.is_paused),
    })
}

fn outbox_json(outbox: &QueueInfo) -> Value {
    let depth = outbox.depth + outbox.inflight;
    json!({"name": outbox.name, "broker": outbox.home, "depth": depth, "bytes": outbox.bytes})
}
