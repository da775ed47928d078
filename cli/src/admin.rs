//! What the commands that look into a network share.

use std::{fmt::Display, time::Duration};

use serde_json::Value;
use spanmq_api::v1::admin_client::AdminClient;
use spanmq_client::internal::Channel;
use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::{Response, Status};

use crate::{
    connect::Connection,
    failure::Failure,
    output::{Format, Stdout, note},
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Connects and makes one `Admin` call.
pub async fn ask<T, F>(
    connection: &Connection,
    call: impl Fn(AdminClient<Channel>) -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let client = connection.client("admin", TIMEOUT).await?;
    Ok(client.call(|channel| call(AdminClient::new(channel))).await?)
}

/// Fails unless the answer on stdin is yes.
pub async fn confirm(question: impl Display) -> Result<(), Failure> {
    note(format_args!("{question} [y/N]"));
    let answer = BufReader::new(tokio::io::stdin()).lines().next_line().await?;
    match answer.unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::failed("nothing was changed; --yes skips the question")),
    }
}

/// Prints an answer as `json` or by `text`, and names the brokers that are missing from it.
pub async fn print(
    format: Format,
    unreachable: &[String],
    mut json: Value,
    text: impl FnOnce(&mut Stdout),
) -> Result<(), Failure> {
    if !unreachable.is_empty() {
        note(format_args!("spanmq: no answer from these brokers: {}", unreachable.join(", ")));
        json["unreachable"] = unreachable.into();
    }
    let mut stdout = Stdout::new();
    match format {
        Format::Text => text(&mut stdout),
        Format::Json => stdout.json(&json)?,
    }
    Ok(stdout.flush().await?)
}

/// A table with a heading for each of these keys, and a row for each of these JSON objects.
pub fn rows(keys: &[&str], objects: &[Value]) -> Vec<Vec<String>> {
    let cell = |value: &Value| match value {
        Value::Null => "-".to_owned(),
        Value::String(text) if text.is_empty() => "-".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let headings = keys.iter().map(|key| key.to_uppercase()).collect();
    let rows = objects.iter().map(|object| keys.iter().map(|key| cell(&object[key])).collect());
    std::iter::once(headings).chain(rows).collect()
}
