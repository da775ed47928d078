//! `spanmq pub`.

use std::{collections::HashMap, future::poll_fn, num::NonZeroU64, time::Duration};

use futures::FutureExt;
use ring::digest::{SHA256, digest};
use serde_json::json;
use spanmq_api::Destination;
use spanmq_client::{Error, Message, Producer, Published, Reason, Receipt};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use crate::{
    connect::Connection,
    failure::Failure,
    flags::{positive_duration, set},
    input::{Lines, Source},
    message_flags::MessageFlags,
    output::{Format, Stdout, note},
};

/// Lines sent whose IDs are not printed yet.
const PIPELINE: usize = 16 << 10;
/// After a pause in the input, `--rate` makes up for no more than this.
const CATCH_UP: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// Where to publish, such as topic:prices.gold
    #[arg(value_name = "DEST")]
    destination: String,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    message: MessageFlags,
    /// Name the destination that an answer should go to
    #[arg(long, value_name = "DEST")]
    reply_to: Option<String>,
    /// Tie an answer to its request
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// Publish no more than this many messages a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU64>,
    /// How long each message may take to be confirmed
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    connection: Connection,
}

/// A message on its way, or why it could not be sent.
type Sent = Result<(Receipt, Instant), Failure>;

pub async fn run(args: Args) -> Result<(), Failure> {
    Destination::for_publishing(&args.destination)?;
    let body = args.source.read().await?;
    let producer = args.connection.client("pub", args.timeout).await?.producer().await?;
    let (sent, receipts) = mpsc::channel(PIPELINE);
    let send = async {
        if let Err(failure) = send_all(&args, body.as_deref(), &producer, &sent).await {
            let _ = sent.send(Err(failure)).await;
        }
        drop(sent);
        std::future::pending().await
    };
    let mut stdout = Stdout::new();
    let printed = tokio::select! {
        never = send => never,
        printed = print_ids(&args, body.is_none(), receipts, &mut stdout) => printed,
    };
    let flushed = stdout.flush().await;
    match printed {
        // Unlike a reader's leaving `sub`, this leaves work undone.
        Err(Failure::PipeClosed) => {
            Err(Failure::failed("stdout was closed; the rest of the input was not published"))
        }
        Err(failure) => Err(failure),
        Ok(()) => {
            producer.close().await?;
            Ok(flushed?)
        }
    }
}

/// Sends the body, or without one each line of stdin.
async fn send_all(
    args: &Args,
    body: Option<&[u8]>,
    producer: &Producer,
    sent: &mpsc::Sender<Sent>,
) -> Result<(), Failure> {
    let send = async |body: &[u8], line_key: Option<String>| {
        let mut message = args.message.message(&args.destination, body);
        message = set(message, args.reply_to.as_ref(), Message::reply_to);
        message = set(message, args.correlation_id.as_ref(), Message::correlation_id);
        message = set(message, line_key, Message::idempotency_key);
        let started = Instant::now();
        let receipt = producer.send(message).await?;
        let _ = sent.send(Ok((receipt, started))).await;
        Ok(())
    };
    if let Some(body) = body {
        return send(body, None).await;
    }

    let mut lines = Lines::new(tokio::io::stdin());
    let mut keys = args.message.idempotency_key.as_deref().map(LineKeys::new);
    let mut due = Instant::now();
    loop {
        let line = tokio::select! {
            biased;
            line = lines.next() => line?,
            error = producer.ended() => return Err(error.into()),
        };
        let Some(line) = line else { return Ok(()) };
        if let Some(rate) = args.rate {
            let now = Instant::now();
            if due > now {
                sleep_until(due).await;
            }
            let interval = Duration::from_secs(1).div_f64(rate.get() as f64);
            due = due.max(now.checked_sub(CATCH_UP).unwrap_or(now)) + interval;
        }
        send(line.as_bytes(), keys.as_mut().map(|keys| keys.next(line))).await?;
    }
}

/// Gives each line an idempotency key that does not depend on the other lines, but for those
/// that are identical. So input can be piped again with lines added or removed.
struct LineKeys<'a> {
    key: &'a str,
    /// How often each content has come, by its hash.
    counts: HashMap<[u8; 16], u64>,
}

impl<'a> LineKeys<'a> {
    fn new(key: &'a str) -> Self {
        Self { key, counts: HashMap::new() }
    }

    /// Brokers remember these across an upgrade of the command, so the form must stay.
    fn next(&mut self, line: &str) -> String {
        let mut hash = [0; 16];
        hash.copy_from_slice(&digest(&SHA256, line.as_bytes()).as_ref()[..16]);
        let count = self.counts.entry(hash).or_default();
        let before = std::mem::replace(count, *count + 1);
        format!("{}#{:032x}#{before}", self.key, u128::from_be_bytes(hash))
    }
}

/// Stops at the first message that fails, so that the Nth ID is always that of the Nth line.
async fn print_ids(
    args: &Args,
    has_lines: bool,
    mut receipts: mpsc::Receiver<Sent>,
    stdout: &mut Stdout,
) -> Result<(), Failure> {
    for line in (1u64..).map(|number| has_lines.then_some(number)) {
        if receipts.is_empty() && !receipts.is_closed() || stdout.is_full() {
            stdout.flush().await?;
        }
        let Some(sent) = receipts.recv().await else { break };
        let (mut receipt, started) = sent.map_err(|failure| at_line(line, failure, ""))?;
        let outcome = match poll_fn(|cx| receipt.poll_outcome(cx)).now_or_never() {
            Some(outcome) => outcome,
            None => {
                stdout.flush().await?;
                receipt.outcome().await
            }
        };
        let Published { id, is_duplicate, .. } = outcome.map_err(|error| {
            let failure = unconfirmed(error, started.elapsed(), args.timeout);
            at_line(line, failure, "; later lines may have been published")
        })?;
        let id = id.to_string();
        match (args.connection.output, is_duplicate) {
            (Format::Text, false) => stdout.line(id.as_bytes()),
            (Format::Text, true) => {
                stdout.line(id.as_bytes());
                let what = line.map_or("the message".into(), |line| format!("line {line}"));
                note(format!("{what} is a duplicate, and was not stored again"));
            }
            (Format::Json, _) => stdout.json(&json!({"id": id, "duplicate": is_duplicate}))?,
        }
    }
    Ok(())
}

/// An outcome is unknown because time ran out, or sooner because a connection was lost. A
/// message shares the deadline of its batch, which can be a little before its own.
fn unconfirmed(error: Error, waited: Duration, timeout: Duration) -> Failure {
    let ran_out = error.reason() == Reason::OutcomeUnknown && waited >= timeout.mul_f64(0.9);
    match error.into() {
        Failure::Failed(message) if ran_out => Failure::TimedOut(message),
        failure => failure,
    }
}

fn at_line(line: Option<u64>, mut failure: Failure, rest: &str) -> Failure {
    if let (Some(line), Failure::Failed(message) | Failure::TimedOut(message)) =
        (line, &mut failure)
    {
        *message = format!("line {line}: {message}{rest}");
    }
    failure
}
