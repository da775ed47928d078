//! What the commands that look into a network share.

use std::{fmt::Display, time::Duration};

use serde_json::Value;
use spanmq_api::{Error, Pattern};
use spanmq_client::Client;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    connect::Connection,
    failure::Failure,
    output::{Format, Stdout, note},
};

const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn connect(connection: &Connection) -> Result<Client, Failure> {
    connection.client("admin", TIMEOUT).await
}

/// Checks a pattern that may be left out. Empty stands for all.
pub fn filter(pattern: Option<&str>) -> Result<String, Error> {
    pattern.map_or(Ok(String::new()), |text| Ok(text.parse::<Pattern>()?.to_string()))
}

/// Marks an answer as incomplete, if brokers did not answer or items were left out.
pub fn partial(mut json: Value, unreachable: Vec<String>, omitted: u64) -> Value {
    if omitted > 0 {
        json["omitted"] = omitted.into();
    }
    if !unreachable.is_empty() {
        json["unreachable"] = unreachable.into();
    }
    json
}

pub fn or_null(text: &str) -> Value {
    if text.is_empty() { Value::Null } else { text.into() }
}

/// What is in a JSON list, which may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A JSON text, which may be absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A JSON list of names, for a sentence.
pub fn names(list: &Value) -> String {
    items(list).iter().map(text).collect::<Vec<_>>().join(", ")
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

/// Prints an answer as `json` or by `text`, and says what is missing from it.
pub async fn print(
    format: Format,
    json: &Value,
    text: impl FnOnce(&mut Stdout),
) -> Result<(), Failure> {
    let mut stdout = Stdout::new();
    match format {
        Format::Text => text(&mut stdout),
        Format::Json => stdout.json(json)?,
    }
    stdout.flush().await?;
    if let Some(brokers) = json.get("unreachable") {
        note(format_args!("spanmq: no answer from these brokers: {}", names(brokers)));
    }
    if let Some(omitted) = json.get("omitted") {
        note(format_args!("spanmq: {omitted} more are not listed"));
    }
    Ok(())
}

/// A table with a heading for each of these keys, and a row for each of these JSON objects.
pub fn rows(keys: &[&str], objects: &[Value]) -> Vec<Vec<String>> {
    let cell = |value: &Value| match value {
        Value::Null => "-".to_owned(),
        Value::String(text) if text.is_empty() => "-".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let headings = keys.iter().map(|key| key.replace("Id", " ID").to_uppercase()).collect();
    let rows = objects.iter().map(|object| keys.iter().map(|key| cell(&object[key])).collect());
    std::iter::once(headings).chain(rows).collect()
}
