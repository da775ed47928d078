//! `spanmq stats`.

use std::iter::once;

use serde_json::{Map, Value, json};
use spanmq_api::{
    Pattern,
    v1::{Counters, StatsRequest},
};

use crate::{admin, connect::Connection, failure::Failure};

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

#[derive(clap::Args)]
pub struct Args {
    /// Count only this destination or pattern
    #[arg(value_name = "DEST")]
    destination: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let pattern = args.destination.map(|text| text.parse::<Pattern>()).transpose()?;
    let request = &StatsRequest { destination: pattern.map(|p| p.to_string()).unwrap_or_default() };
    let stats =
        admin::ask(&args.connection, |mut admin| async move { admin.stats(request.clone()).await })
            .await?;

    let object = |counters: &Counters| -> Map<_, _> {
        let rows = ROWS.iter().map(|(name, value, _)| (name.to_string(), value(counters).into()));
        rows.chain([("refused".into(), counters.refused.into())]).collect()
    };
    let brokers: Map<_, _> =
        stats.brokers.iter().map(|(name, c)| (name.clone(), Value::from(object(c)))).collect();
    let row = |first: &str, middle: Vec<String>, last: &str| {
        once(first.to_owned()).chain(middle).chain(once(last.to_owned())).collect()
    };
    let headings = row("", stats.brokers.keys().cloned().collect(), "meaning");
    let rows = ROWS.map(|(name, value, meaning)| {
        row(name, stats.brokers.values().map(|c| value(c).to_string()).collect(), meaning)
    });
    admin::print(args.connection.output, &stats.unreachable, json!({"brokers": brokers}), |out| {
        out.table(once(headings).chain(rows));
    })
    .await
}
