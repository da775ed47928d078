//! `spanmq queue browse`.

use std::{pin::pin, time::SystemTime};

use futures::FutureExt;
use serde_json::{Value, json};
use spanmq_api::checks::client_title;
use spanmq_client::{Client, Delivery, Holder, MessageState};

use super::target::Selection;
use crate::{
    admin::{self, or_null},
    commands::trace::time::rfc_3339,
    failure::Failure,
    output::{Format, Stdout, delivery::delivery_json},
};

/// A table is lined up in memory, so a long one is printed as several.
const TABLE_ROWS: usize = 1_000;
const BODY_CHARS: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub selection: Selection,
    /// Print a table, with each message's ID, its times and who holds it
    #[arg(short, long)]
    long: bool,
}

pub async fn run(
    client: &Client,
    Args { selection, long }: Args,
    format: Format,
) -> Result<(), Failure> {
    let mut browser = selection.target.queue(client).browse(selection.selector);
    let (mut stdout, mut rows) = (Stdout::new(), Vec::new());
    for _ in 0..selection.count.map_or(u64::MAX, u64::from) {
        // A message that is not there at once is on the next page.
        let mut next = pin!(browser.next_with_state());
        let next = match (&mut next).now_or_never() {
            Some(next) => next,
            None => {
                stdout.flush().await?;
                next.await
            }
        };
        let Some((message, state)) = next? else { break };
        match format {
            Format::Json => stdout.json(&browsed_json(&message, &state))?,
            Format::Text if long => rows.push(row(&message, &state)),
            Format::Text => stdout.line(message.body()),
        }
        if rows.len() == TABLE_ROWS {
            print_table(&mut stdout, &mut rows);
        }
    }
    print_table(&mut stdout, &mut rows);
    Ok(stdout.flush().await?)
}

fn time_json(time: Option<SystemTime>) -> Value {
    time.map(|time| rfc_3339(time.into())).into()
}

/// A message as `sub` shows it, and how it stands.
pub fn browsed_json(message: &Delivery, state: &MessageState) -> Value {
    let holder = |it: &Holder| {
        json!({
            "id": or_null(&it.id),
            "broker": or_null(&it.broker),
            "name": or_null(&it.name),
            "pod": or_null(&it.pod),
            "protocol": or_null(&it.protocol),
            "clientId": or_null(&it.client_id),
        })
    };
    let mut json = delivery_json(message);
    for (key, value) in [
        ("publishedAt", time_json(Some(message.published_at()))),
        ("dueAt", time_json(state.due_at)),
        ("expiresAt", time_json(state.expires_at)),
        ("heldBy", state.holder.as_ref().map(holder).into()),
        ("prepared", state.is_prepared.then_some(true).into()),
    ] {
        if !value.is_null() {
            json[key] = value;
        }
    }
    json
}

fn describe(holder: &Holder) -> String {
    let title = client_title(&holder.protocol, &holder.client_id).unwrap_or(holder.name.clone());
    let words = [&holder.id, &title, &holder.pod].map(String::as_str);
    match Vec::from_iter(words.into_iter().filter(|it| !it.is_empty())).join(" ") {
        words if !words.is_empty() => words,
        _ if holder.broker.is_empty() => "a consumer".into(),
        _ => format!("a Receive at {}", holder.broker),
    }
}

fn row(message: &Delivery, state: &MessageState) -> Value {
    let holder = state.is_prepared.then(|| "a commit".into());
    let start = &message.body()[..message.body().len().min(4 * BODY_CHARS + 1)];
    let text = String::from_utf8_lossy(start);
    let mut chars = text.chars();
    let mut body: String = chars.by_ref().take(BODY_CHARS).collect();
    body.extend(chars.next().map(|_| '…'));
    json!({
        "id": message.id().to_string(),
        "published": time_json(Some(message.published_at())),
        "due": time_json(state.due_at),
        "expires": time_json(state.expires_at),
        "holder": holder.or_else(|| state.holder.as_ref().map(describe)),
        "body": body,
    })
}

fn print_table(stdout: &mut Stdout, rows: &mut Vec<Value>) {
    if !rows.is_empty() {
        let keys = ["id", "published", "due", "expires", "holder", "body"];
        stdout.table(admin::rows(&keys, &std::mem::take(rows)));
    }
}
