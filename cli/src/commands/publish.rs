//! `spanmq pub`.

use std::{ffi::OsString, num::NonZeroU64, os::unix::ffi::OsStrExt, time::Duration};

use futures::FutureExt;
use serde_json::json;
use spanmq_api::{Destination, limits::MAX_BODY_BYTES};
use spanmq_client::{Error, Message, Producer, Reason, Receipt};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    sync::mpsc,
    time::{Instant, sleep_until},
};

use crate::{
    compose::Compose,
    connect::Connection,
    failure::Failure,
    flags::{positive_duration, set},
    output::{Format, Stdout},
};

/// Lines sent whose IDs are not printed yet.
const PIPELINE: usize = 16 << 10;
const LINE_BYTES: usize = MAX_BODY_BYTES + "\r\n".len();
const READ_BYTES: usize = 64 << 10;
/// After a pause in the input, `--rate` makes up for no more than this.
const CATCH_UP: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// Where to publish, such as topic:prices.gold
    #[arg(value_name = "DEST")]
    destination: String,
    /// The body; without it, each line of stdin is a message
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    #[command(flatten)]
    compose: Compose,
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
    args.destination.parse::<Destination>()?;
    let producer = args.connection.client("pub", args.timeout).await?.producer().await?;
    let (sent, receipts) = mpsc::channel(PIPELINE);
    let send = async {
        if let Err(failure) = send_all(&args, &producer, &sent).await {
            let _ = sent.send(Err(failure)).await;
        }
        drop(sent);
        std::future::pending().await
    };
    let mut stdout = Stdout::new();
    let printed = tokio::select! {
        never = send => never,
        printed = print_ids(&args, receipts, &mut stdout) => printed,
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

async fn send_all(
    args: &Args,
    producer: &Producer,
    sent: &mpsc::Sender<Sent>,
) -> Result<(), Failure> {
    let send = async |body: &[u8], number: u64| {
        let mut message = args.compose.message(&args.destination, body);
        message = set(message, args.reply_to.as_ref(), Message::reply_to);
        message = set(message, args.correlation_id.as_ref(), Message::correlation_id);
        if let (None, Some(key)) = (&args.body, &args.compose.idempotency_key) {
            // One key for all lines would drop all but the first.
            message = message.idempotency_key(line_key(key, number));
        }
        let started = Instant::now();
        let receipt = producer.send(message).await?;
        let _ = sent.send(Ok((receipt, started))).await;
        Ok(())
    };
    if let Some(body) = &args.body {
        return send(body.as_bytes(), 1).await;
    }

    let mut stdin = BufReader::with_capacity(READ_BYTES, tokio::io::stdin());
    let mut line = Vec::new();
    let mut due = Instant::now();
    for number in 1.. {
        line.clear();
        let mut bounded = (&mut stdin).take(LINE_BYTES as u64);
        let read = tokio::select! {
            biased;
            read = bounded.read_until(b'\n', &mut line) => read,
            error = producer.ended() => return Err(error.into()),
        };
        if read.map_err(|error| Failure::failed(format!("cannot read stdin: {error}")))? == 0 {
            break;
        }
        if line.len() == LINE_BYTES && !line.ends_with(b"\n") {
            let message =
                format!("the body is over {MAX_BODY_BYTES} bytes, which no network allows");
            return Err(Error::new(Reason::BodyTooLarge, message).into());
        }
        if let Some(rate) = args.rate {
            let now = Instant::now();
            if due > now {
                sleep_until(due).await;
            }
            let interval = Duration::from_secs(1).div_f64(rate.get() as f64);
            due = due.max(now.checked_sub(CATCH_UP).unwrap_or(now)) + interval;
        }
        let body = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(&line);
        send(body, number).await?;
    }
    Ok(())
}

/// The first line has the key itself, as a body on the command line does.
fn line_key(key: &str, number: u64) -> String {
    if number == 1 { key.to_owned() } else { format!("{key}#{number}") }
}

/// Stops at the first message that fails, so that the Nth ID is always that of the Nth line.
async fn print_ids(
    args: &Args,
    mut receipts: mpsc::Receiver<Sent>,
    stdout: &mut Stdout,
) -> Result<(), Failure> {
    for line in 1u64.. {
        if receipts.is_empty() && !receipts.is_closed() || stdout.is_full() {
            stdout.flush().await?;
        }
        let Some(sent) = receipts.recv().await else { break };
        let (mut receipt, started) = sent.map_err(|failure| at_line(args, line, failure, ""))?;
        let outcome = match (&mut receipt).now_or_never() {
            Some(outcome) => outcome,
            None => {
                stdout.flush().await?;
                receipt.await
            }
        };
        let id = outcome.map_err(|error| {
            let failure = unconfirmed(error, started.elapsed(), args.timeout);
            at_line(args, line, failure, "; later lines may have been published")
        })?;
        match args.connection.output {
            Format::Text => stdout.line(id.to_string().as_bytes()),
            Format::Json => stdout.json(&json!({"id": id.to_string()}))?,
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

fn at_line(args: &Args, line: u64, mut failure: Failure, rest: &str) -> Failure {
    if let (None, Failure::Failed(message) | Failure::TimedOut(message)) =
        (&args.body, &mut failure)
    {
        *message = format!("line {line}: {message}{rest}");
    }
    failure
}
