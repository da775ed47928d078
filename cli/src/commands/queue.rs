//! `spanmq queue`.

use std::{
    io::{self, IsTerminal},
    num::NonZeroU64,
    pin::pin,
};

use clap::builder::NonEmptyStringValueParser;
use futures::FutureExt;
use serde_json::{Value, json};
use spanmq_api::{Kind, Pattern, Selector, counted};
use spanmq_client::{Client, Error, Kept, Queue, QueueInfo, Redrive};

use crate::{
    admin,
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    flags::set,
    output::{Format, Stdout, delivery, note, progress::with_spinner},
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
    },
    /// Print stored messages, oldest first, and leave them as they are
    Browse(Selection),
    /// Drop every message that no consumer holds
    Purge(Removal),
    /// Send dead letters back to where they came from
    Redrive(Selection),
    /// Remove a queue or durable subscription, with its messages
    Delete(Removal),
}

#[derive(clap::Args)]
struct Target {
    /// A queue, or the topic pattern of a durable subscription
    #[arg(value_name = "DEST")]
    destination: String,
    /// The name of the durable subscription
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    durable: Option<String>,
}

#[derive(clap::Args)]
struct Selection {
    #[command(flatten)]
    target: Target,
    /// Only messages whose headers match
    #[arg(long, value_name = "EXPR", default_value = "", hide_default_value = true)]
    selector: String,
    /// No more than this many [default: all]
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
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
        Action::Ls { pattern } => drop(admin::filter(pattern.as_deref())?),
        Action::Purge(removal) | Action::Delete(removal) => removal.target.check()?,
        Action::Browse(selection) | Action::Redrive(selection) => {
            selection.target.check()?;
            selection.selector.parse::<Selector>()?;
        }
    }
    let (client, format) = (&connection.client("queue", DEFAULT_TIMEOUT).await?, connection.output);
    let (count, done) = match action {
        Action::Ls { pattern } => return list(client, &pattern.unwrap_or_default(), format).await,
        Action::Browse(selection) => return browse(client, selection, format).await,
        Action::Purge(removal) => {
            removal.confirm(client, "Purge").await?;
            let count = with_spinner("purging", removal.target.queue(client).purge()).await?;
            (count, format!("purged {} from {}", messages(count), removal.target.name()))
        }
        Action::Delete(removal) => {
            removal.confirm(client, "Delete").await?;
            let count = removal.target.queue(client).delete().await?;
            (count, format!("deleted {} and {}", removal.target.name(), messages(count)))
        }
        Action::Redrive(selection) => return redrive(client, selection, format).await,
    };
    admin::print(format, &json!({"purged": count}), |out| out.line(done.as_bytes())).await
}

/// Fails if any dead letter that was chosen stays.
async fn redrive(client: &Client, selection: Selection, format: Format) -> Result<(), Failure> {
    let Selection { target, selector, count } = selection;
    let queue = target.queue(client);
    let redriving = queue.redrive_with_outcomes(&selector, count.map(u64::from));
    let done = with_spinner("redriving", redriving).await?;
    admin::print(format, &redrive_json(&done), |out| {
        let sent = format!("sent {} back from {}", messages(done.redriven), target.name());
        out.line(sent.as_bytes());
        for Kept { count, cause, .. } in &done.kept {
            let reason = cause.reason().as_str();
            out.line(format!("kept {}: {cause} ({reason})", messages(*count)).as_bytes());
        }
    })
    .await?;
    match done.kept.iter().map(|kept| kept.count).sum() {
        0 => Ok(()),
        kept => Err(Failure::failed(format!("{} could not be sent back", messages(kept)))),
    }
}

pub fn redrive_json(done: &Redrive) -> Value {
    let kept = |Kept { count, cause, .. }: &Kept| json!({"count": count, "reason": cause.reason().as_str(), "message": cause.message()});
    let mut json = json!({"redriven": done.redriven});
    if !done.kept.is_empty() {
        json["kept"] = done.kept.iter().map(kept).collect();
    }
    json
}

fn messages(count: u64) -> String {
    counted(count, "message")
}

impl Target {
    fn check(&self) -> Result<(), Failure> {
        match (self.destination.parse::<Pattern>()?.kind(), &self.durable) {
            (Kind::Topic, None) => Err(Failure::usage(
                "a topic keeps messages only for durable subscriptions; name one with --durable",
            )),
            (Kind::Queue, Some(_)) => Err(Failure::usage("--durable is for topics")),
            _ => Ok(()),
        }
    }

    fn queue(&self, client: &Client) -> Queue {
        set(client.queue(&self.destination), self.durable.as_ref(), Queue::durable)
    }

    fn name(&self) -> String {
        match &self.durable {
            Some(name) => format!("durable subscription {name:?} to {}", self.destination),
            None => self.destination.clone(),
        }
    }
}

impl Removal {
    /// Asks a person. A script has said what it wants by naming the queue.
    async fn confirm(&self, client: &Client, verb: &str) -> Result<(), Failure> {
        if self.yes || !io::stdin().is_terminal() {
            return Ok(());
        }
        let name = self.target.destination.parse::<Pattern>()?.to_string();
        let listed = client.queues(&name).await?.queues;
        let found = listed.iter().find(|it| it.name == name && it.durable == self.target.durable);
        let size = found.map(|queue| format!(", with {} waiting", messages(queue.depth)));
        admin::confirm(format_args!("{verb} {}{}?", self.target.name(), size.unwrap_or_default()))
            .await
    }
}

pub async fn json(client: &Client, pattern: &str) -> Result<Value, Error> {
    let listed = client.queues(pattern).await?;
    let mut json = json!({
        "queues": listed.queues.iter().map(queue_json).collect::<Value>(),
        "outboxes": listed.outboxes.iter().map(outbox_json).collect::<Value>(),
    });
    if !listed.lost.is_empty() {
        json["lost"] = listed.lost.into();
    }
    Ok(admin::partial(json, listed.unreachable, listed.omitted))
}

async fn list(client: &Client, pattern: &str, format: Format) -> Result<(), Failure> {
    let listed = json(client, pattern).await?;
    let [queues, outboxes, lost] =
        ["queues", "outboxes", "lost"].map(|it| admin::items(&listed[it]));
    for broker in lost.iter().map(admin::text) {
        note(format_args!(
            "spanmq: broker {broker} has lost its store: see `spanmq forget {broker}`"
        ));
    }
    admin::print(format, &listed, |out| {
        let keys =
            ["name", "durable", "home", "depth", "inflight", "consumers", "bytes", "maxBytes"];
        out.table(admin::rows(&keys, queues));
        if !outboxes.is_empty() {
            out.line(b"");
            out.line(b"in outboxes, on their way to their homes:");
            out.table(admin::rows(&["name", "broker", "depth", "bytes"], outboxes));
        }
    })
    .await
}

fn queue_json(queue: &QueueInfo) -> Value {
    json!({
        "name": queue.name,
        "durable": queue.durable,
        "selector": queue.selector,
        "home": queue.home,
        "depth": queue.depth,
        "inflight": queue.inflight,
        "consumers": queue.consumers,
        "bytes": queue.bytes,
        "maxBytes": queue.max_bytes,
    })
}

fn outbox_json(outbox: &QueueInfo) -> Value {
    let depth = outbox.depth + outbox.inflight;
    json!({"name": outbox.name, "broker": outbox.home, "depth": depth, "bytes": outbox.bytes})
}

async fn browse(client: &Client, selection: Selection, format: Format) -> Result<(), Failure> {
    let mut browser = selection.target.queue(client).browse(selection.selector);
    let mut stdout = Stdout::new();
    for _ in 0..selection.count.map_or(u64::MAX, u64::from) {
        // A message that is not there at once is on the next page.
        let mut next = pin!(browser.next());
        let next = match (&mut next).now_or_never() {
            Some(next) => next,
            None => {
                stdout.flush().await?;
                next.await
            }
        };
        let Some(message) = next? else { break };
        delivery::print(&mut stdout, format, &message)?;
    }
    Ok(stdout.flush().await?)
}
