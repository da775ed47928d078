//! `spanmq sub`.

use std::{num::NonZeroU32, time::Duration};

use clap::builder::NonEmptyStringValueParser;
use serde_json::json;
use spanmq_api::{Kind, Pattern, Selector, limits::MAX_PREFETCH};
use spanmq_client::{Client, Consumer, Delivery, Event, Reason, Start, Subscription};
use tokio::time::timeout;

use crate::{
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    flags::{duration, set, start},
    output::{Format, Stdout, delivery, note},
    signals::StopSignals,
};

/// How long a stuck reader can delay the exit, or a stuck broker that owes no confirmation.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// The least that `--timeout` leaves for subscribing: a round trip to a home, or the wait for a
/// broker that has just died.
const TO_REACH_HOME: Duration = Duration::from_secs(2);
const TO_REACH_ALL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// A queue, a topic or a pattern, such as 'topic:prices.*'
    #[arg(value_name = "DEST")]
    destination: String,
    /// Exit after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit after this much silence; with code 3 if --count was not reached
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// How many messages may be unacknowledged; 0 fetches one at a time [default: 32]
    #[arg(long, value_name = "N")]
    prefetch: Option<u32>,
    /// How many messages of one key may be unacknowledged [default: 1]
    #[arg(long, value_name = "N")]
    key_window: Option<NonZeroU32>,
    /// Keep each key that it is given, until it exits or a message is the last of that key
    #[arg(long)]
    sticky_keys: bool,
    /// Name a subscription to topics that keeps messages while nobody reads
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    durable: Option<String>,
    /// Start among retained messages: at beginning, at last, after a message's ID, at a time
    /// (RFC 3339) or at an age such as 10m. With --durable, where a new subscription starts
    #[arg(long, value_name = "WHERE", value_parser = start)]
    from: Option<Start>,
    /// Take only messages whose headers match, such as "region = 'eu'"
    #[arg(long, value_name = "EXPR")]
    selector: Option<String>,
    /// Take every message of the queue, or stand by while an older exclusive consumer does
    #[arg(long)]
    exclusive: bool,
    /// Fail each message, so that it comes again or becomes a dead letter
    #[arg(long, conflicts_with = "no_ack")]
    nack: bool,
    /// Make each message a dead letter at once
    #[arg(long, conflicts_with_all = ["nack", "no_ack"])]
    reject: bool,
    /// Hold each message, and hand it back at the exit
    #[arg(long)]
    no_ack: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    async fn subscribe(&self, client: &Client, is_stored: bool) -> Result<Consumer, Failure> {
        let (least, awaited) = match is_stored || self.from.is_some() {
            true => (TO_REACH_HOME, "its home"),
            false => (TO_REACH_ALL, "another broker"),
        };
        let limit =
            self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.clamp(least, DEFAULT_TIMEOUT));
        match timeout(limit, client.subscribe(self.subscription(is_stored))).await {
            Ok(Err(error)) if error.reason() != Reason::TimedOut => Err(error.into()),
            Ok(Ok(consumer)) => Ok(consumer),
            _ => Err(Failure::timed_out(format!(
                "not subscribed to {} in {}: the server or {awaited} does not answer",
                self.destination,
                humantime::format_duration(limit)
            ))),
        }
    }

    fn subscription(&self, is_stored: bool) -> Subscription {
        // Held messages count against the prefetch, so the default one would stop it at 32.
        let all = self.count.and_then(|count| count.try_into().ok()).unwrap_or(MAX_PREFETCH);
        let prefetch = self.prefetch.or((self.no_ack && is_stored).then_some(all));
        let mut subscription = Subscription::new(&self.destination)
            .exclusive(self.exclusive)
            .sticky_keys(self.sticky_keys)
            .settles_together(self.no_ack)
            .confirm(!is_stored && prefetch.is_some_and(|prefetch| prefetch > 0));
        subscription = set(subscription, prefetch, Subscription::prefetch);
        subscription = set(subscription, self.key_window.map(u32::from), Subscription::key_window);
        subscription = set(subscription, self.durable.as_ref(), Subscription::durable);
        subscription = set(subscription, self.from.clone(), Subscription::start);
        set(subscription, self.selector.as_ref(), Subscription::selector)
    }
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let is_queue = args.destination.parse::<Pattern>()?.kind() == Kind::Queue;
    Selector::check_syntax(args.selector.as_deref().unwrap_or_default())?;
    let is_stored = is_queue || args.durable.is_some();
    if is_queue && args.durable.is_some() {
        return Err(Failure::usage("--durable is for topics; a queue always keeps its messages"));
    }
    if is_queue && args.from.is_some() {
        return Err(Failure::usage(
            "--from is for topics; a queue is read from its oldest message",
        ));
    }
    let for_stored = [
        ("--exclusive", args.exclusive),
        ("--key-window", args.key_window.is_some()),
        ("--sticky-keys", args.sticky_keys),
        ("--reject", args.reject),
    ];
    if let Some((flag, _)) = for_stored.iter().find(|(_, is_given)| *is_given && !is_stored) {
        return Err(Failure::usage(format!("{flag} needs a queue or --durable")));
    }
    let client = args.connection.client("sub", DEFAULT_TIMEOUT).await?;
    let mut consumer = args.subscribe(&client, is_stored).await?;
    let mut stop = StopSignals::listen()?;
    note("ready");

    let mut printer =
        Printer { args: &args, stdout: Stdout::new(), unflushed: Vec::new(), held: Vec::new() };
    let printed = tokio::select! {
        printed = printer.print_all(&mut consumer) => printed,
        () = stop.requested() => Ok(()),
    };
    let _ = timeout(EXIT_GRACE, printer.flush()).await;
    if !is_stored {
        let _ = timeout(EXIT_GRACE, consumer.close()).await;
        return printed;
    }
    let closed = tokio::select! {
        closed = consumer.close() => match closed {
            // As at-least-once delivery allows, after a timeout or a long outage.
            Err(error) if error.reason() == Reason::StaleToken => {
                note("spanmq: some acknowledgements came too late, and their messages go out again");
                Ok(())
            }
            closed => closed.map_err(Failure::from),
        },
        () = stop.requested() => Err(Failure::failed("stopped before the broker had confirmed")),
    };
    match printed {
        Ok(()) | Err(Failure::PipeClosed) => closed,
        failed => failed,
    }
}

struct Printer<'a> {
    args: &'a Args,
    stdout: Stdout,
    /// A message is settled only once it has been written out.
    unflushed: Vec<Delivery>,
    /// The deliveries that `--no-ack` holds. A reconnect would hand back any that were dropped.
    held: Vec<Delivery>,
}

impl Printer<'_> {
    async fn print_all(&mut self, consumer: &mut Consumer) -> Result<(), Failure> {
        let (args, mut printed) = (self.args, 0);
        while args.count != Some(printed) {
            let mut event = consumer.buffered();
            if event.is_none() {
                self.flush().await?;
                event = match args.timeout.unwrap_or(Duration::MAX) {
                    Duration::ZERO => consumer.try_receive().await?,
                    wait => consumer.receive_within(wait).await?,
                };
            }
            match (event, args.connection.output) {
                (Some(Event::Message(message)), format) => {
                    printed += 1;
                    delivery::print(&mut self.stdout, format, &message)?;
                    self.unflushed.push(message);
                }
                (Some(Event::Gap(gap)), Format::Text) => {
                    self.flush().await?;
                    note(format_args!("gap ({}): {}", gap.reason.as_str(), gap.detail));
                }
                (Some(Event::Gap(gap)), Format::Json) => {
                    let gap = json!({"reason": gap.reason.as_str(), "detail": gap.detail});
                    self.stdout.json(&json!({"gap": gap}))?;
                }
                (Some(_), _) => {}
                (None, _) => {
                    let Some(count) = args.count else { break };
                    let silence = humantime::format_duration(args.timeout.unwrap_or_default());
                    let message =
                        format!("nothing for {silence}, after {printed} of {count} messages");
                    return Err(Failure::timed_out(message));
                }
            }
            if self.stdout.is_full() {
                self.flush().await?;
            }
        }
        self.flush().await
    }

    async fn flush(&mut self) -> Result<(), Failure> {
        if let Err(error) = self.stdout.flush().await {
            // The error is told only once, and a later flush must not take these for written.
            self.unflushed.clear();
            return Err(error.into());
        }
        for message in self.unflushed.drain(..) {
            if self.args.nack {
                message.nack();
            } else if self.args.reject {
                message.reject();
            } else if !self.args.no_ack {
                message.ack();
            } else if self.held.len() < MAX_PREFETCH as usize {
                self.held.push(message);
            }
        }
        Ok(())
    }
}
