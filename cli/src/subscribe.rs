//! `spanmq sub`.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};
use spanmq_api::Pattern;
use spanmq_client::{Consumer, Delivery, Event, Gap, HeaderValue};
use tokio::time::timeout;

use crate::{
    connect::{Connection, DEFAULT_TIMEOUT, duration},
    failure::Failure,
    output::{Format, Stdout, note},
    stop::Stop,
};

/// How long a stuck reader or broker can delay the exit, once that is decided.
const PARTING: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// A topic or a pattern, such as 'topic:prices.*'
    #[arg(value_name = "DEST")]
    destination: String,
    /// Exit after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit after this much silence; with code 3 if --count was not reached
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    args.destination.parse::<Pattern>()?;
    let client = args.connection.client("sub", DEFAULT_TIMEOUT).await?;
    let mut consumer = client.subscribe(&args.destination).await?;
    let mut stop = Stop::listen()?;
    note("ready");

    let mut stdout = Stdout::new();
    let printed = tokio::select! {
        printed = print_all(&args, &mut consumer, &mut stdout) => printed,
        () = stop.requested() => Ok(()),
    };
    let _ = timeout(PARTING, async { tokio::join!(stdout.flush(), consumer.close()) }).await;
    printed
}

async fn print_all(
    args: &Args,
    consumer: &mut Consumer,
    stdout: &mut Stdout,
) -> Result<(), Failure> {
    let mut printed = 0;
    while args.count != Some(printed) {
        let mut event = consumer.buffered();
        if event.is_none() || stdout.is_full() {
            stdout.flush().await?;
        }
        if event.is_none() {
            event = consumer.receive_within(args.timeout.unwrap_or(Duration::MAX)).await?;
        }
        match (event, args.connection.output) {
            (Some(Event::Message(delivery)), format) => {
                printed += 1;
                match format {
                    Format::Text => stdout.line(delivery.body()),
                    Format::Json => stdout.json(&delivery_json(&delivery))?,
                }
            }
            (Some(Event::Gap(gap)), Format::Text) => {
                stdout.flush().await?;
                note(format_args!("gap ({}): {}", gap.reason.as_str(), gap.detail));
            }
            (Some(Event::Gap(gap)), Format::Json) => stdout.json(&gap_json(&gap))?,
            (Some(_), _) => {}
            (None, _) => {
                let Some(count) = args.count else { break };
                let silence = humantime::format_duration(args.timeout.unwrap_or_default());
                let message = format!("nothing for {silence}, after {printed} of {count} messages");
                return Err(Failure::timed_out(message));
            }
        }
    }
    Ok(stdout.flush().await?)
}

fn delivery_json(delivery: &Delivery) -> Value {
    let (body_key, body) = match str::from_utf8(delivery.body()) {
        Ok(text) => ("body", text.to_owned()),
        Err(_) => ("bodyBase64", BASE64_STANDARD.encode(delivery.body())),
    };
    let headers: Map<_, _> =
        delivery.headers().into_iter().map(|(name, value)| (name, header_json(value))).collect();
    json!({
        "id": delivery.id().to_string(),
        "destination": delivery.destination(),
        body_key: body,
        "headers": headers,
        "redelivered": delivery.is_redelivered(),
        "deliveryCount": delivery.delivery_count(),
    })
}

fn header_json(value: HeaderValue) -> Value {
    match value {
        HeaderValue::Text(text) => text.into(),
        HeaderValue::Integer(integer) => integer.into(),
        HeaderValue::Number(number) => number.into(),
        HeaderValue::Flag(flag) => flag.into(),
        _ => Value::Null,
    }
}

fn gap_json(gap: &Gap) -> Value {
    json!({"gap": {"reason": gap.reason.as_str(), "detail": gap.detail}})
}
