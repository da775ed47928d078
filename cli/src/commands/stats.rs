//! `spanmq stats`.

use std::{iter::once, time::Duration};

use serde_json::{Map, Value, json};
use spanmq_api::v1::{ClientCounters, Counters, StatsRequest};
use spanmq_client::{Client, Error, Reason, internal::ask};
use tokio::time::{Instant, MissedTickBehavior, interval};

use crate::{
    admin,
    connect::Connection,
    failure::Failure,
    flags::positive_duration,
    output::{Stdout, note},
    signals::StopSignals,
};

/// With more brokers than this, each gets a row in place of a column.
const MAX_COLUMNS: usize = 8;

/// A counter's name, its value and its meaning.
type Row = (&'static str, fn(&Counters) -> u64, &'static str);

const ROWS: [Row; 7] = [
    ("enqueue", |c| c.enqueue, "taken in, from a producer or a bridge"),
    (
        "dequeue",
        |c| c.dequeue,
        "copies done with: confirmed by a consumer, or passed on where none is owed",
    ),
    ("dispatch", |c| c.dispatch, "copies handed to a consumer or a bridge"),
    ("forward", |c| c.forward, "of those, to a bridge"),
    ("inflight", |c| c.inflight, "dispatched and not yet confirmed"),
    ("consumers", |c| c.consumers, "local consumers, plus bridges with a consumer beyond"),
    ("duplicates", |c| c.duplicates, "resent copies that were dropped"),
];

/// These are shown where anything is retained.
const RETAINED: [Row; 2] = [
    ("retained", |c| c.retained, "messages that its home retains for readers"),
    ("retainedBytes", |c| c.retained_bytes, "their size"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Count only this destination or pattern
    #[arg(value_name = "DEST")]
    destination: Option<String>,
    /// Go on showing them, with rates, until interrupted
    #[arg(short, long)]
    watch: bool,
    /// How often --watch looks
    #[arg(long, requires = "watch", value_name = "DURATION", default_value = "1s", value_parser = positive_duration)]
    interval: Duration,
    #[command(flatten)]
    connection: Connection,
}

pub async fn json(client: &Client, destination: &str) -> Result<Value, Error> {
    let request = || StatsRequest { destination: destination.into() };
    let stats = ask(client, async |mut admin| admin.stats(request()).await).await?;
    let retains = stats.brokers.values().any(|it| it.retained_bytes > 0);
    let object = |counters: &Counters| -> Map<_, _> {
        let rows = ROWS.iter().map(|(name, value, _)| (name.to_string(), value(counters).into()));
        let retained = RETAINED
            .iter()
            .filter(|_| retains)
            .map(|(name, value, _)| (name.to_string(), value(counters).into()));
        rows.chain([("refused".into(), counters.refused.into())]).chain(retained).collect()
    };
    let brokers: Map<_, _> =
        stats.brokers.iter().map(|(name, c)| (name.clone(), Value::from(object(c)))).collect();
    let mut json = json!({"brokers": brokers});
    if !stats.clients.is_empty() {
        json["clients"] = stats.clients.iter().map(client_json).collect();
    }
    if stats.omitted > 0 {
        json["moreClients"] = stats.omitted.into();
    }
    Ok(admin::partial(json, stats.unreachable, 0))
}

fn client_json(client: &ClientCounters) -> Value {
    json!({
        "protocol": client.protocol,
        "clientId": client.client_id,
        "broker": client.broker,
        "published": client.published,
        "delivered": client.delivered,
    })
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let filter = admin::filter(args.destination.as_deref())?;
    let client = admin::connect(&args.connection).await?;
    if args.watch {
        let mut stop = StopSignals::listen()?;
        return tokio::select! {
            failed = watch(&args, &client, &filter) => failed,
            () = stop.requested() => Ok(()),
        };
    }
    let stats = json(&client, &filter).await?;
    admin::print(args.connection.output, &stats, |out| table(out, &stats, None)).await
}

async fn watch(args: &Args, client: &Client, filter: &str) -> Result<(), Failure> {
    let (mut ticks, mut last) = (interval(args.interval), (Value::Null, Instant::now()));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let stats = match json(client, filter).await {
            Err(error) if matches!(error.reason(), Reason::TimedOut | Reason::Unavailable) => {
                note(format_args!("spanmq: {error}"));
                continue;
            }
            stats => stats?,
        };
        let (before, then) = std::mem::replace(&mut last, (stats.clone(), Instant::now()));
        let show = |out: &mut Stdout| {
            out.next_page();
            table(out, &stats, Some((&before, then.elapsed())));
        };
        admin::print(args.connection.output, &stats, show).await?;
    }
}

/// Writes the counters as a table. Given an earlier answer and its age, the table has rates too.
fn table(out: &mut Stdout, stats: &Value, earlier: Option<(&Value, Duration)>) {
    let Some(brokers) = stats["brokers"].as_object() else { return };
    let row = |first: &str, cell: &dyn Fn(&String, &Value) -> String, last: &str| -> Vec<_> {
        let cells = brokers.iter().map(|(name, counters)| cell(name, counters));
        once(first.to_owned()).chain(cells).chain(once(last.to_owned())).collect()
    };
    let mut rows = vec![row("", &|name, _| name.clone(), "meaning")];
    let retained =
        RETAINED.iter().filter(|(key, ..)| brokers.values().any(|it| it.get(key).is_some()));
    rows.extend(
        ROWS.iter()
            .chain(retained)
            .map(|(key, _, meaning)| row(key, &|_, it| it[key].to_string(), meaning)),
    );
    if let Some((before, age)) = earlier {
        rows.extend(["enqueue", "dequeue"].map(|key| {
            let rate = |name: &String, now: &Value| {
                let since = now[key].as_u64().zip(before["brokers"][name][key].as_u64());
                let since = since.and_then(|(now, before)| now.checked_sub(before));
                since.map_or("-".into(), |count| format!("{:.0}", count as f64 / age.as_secs_f64()))
            };
            row(&format!("{key}/s"), &rate, "a second, since the last look")
        }));
    }
    match brokers.len() {
        ..=MAX_COLUMNS => out.table(rows),
        last => out.table((0..=last).map(|n| rows.iter().map(|row| row[n].clone()).collect())),
    }
    if let clients @ [_, ..] = admin::items(&stats["clients"]) {
        out.line(b"");
        out.table(admin::rows(
            &["protocol", "clientId", "broker", "published", "delivered"],
            clients,
        ));
    }
    if let Some(more) = stats.get("moreClients") {
        out.line(format!("and {more} more, which `spanmq clients` lists").as_bytes());
    }
}
