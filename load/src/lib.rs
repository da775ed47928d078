//! Drives a load and measures it, for any broker. `spanmq bench` and the benchmarks' other clients
//! share this, so that their figures compare.

mod consume;
mod publish;

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    num::NonZeroU64,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use clap::builder::RangedU64ValueParser;
use futures::future::try_join_all;
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::{sync::Notify, task::JoinSet};

/// A body starts with the run's tag, the message's number and its time, as two `u64`.
const STAMP_BYTES: usize = 16;
const NUMBER_BITS: u32 = 44;
/// Messages handled between looks at anything else.
const STRIDE: u64 = 256;
/// After this much silence, what has not come is lost.
const PATIENCE: Duration = Duration::from_secs(5);
const MOST_SPREAD: u64 = 10_000;
const HOUR_US: u64 = 3_600_000_000;

#[derive(clap::Args)]
pub struct Load {
    /// Bytes in each body; 16 or more, for its number and its time
    #[arg(
        long,
        default_value_t = 128,
        value_name = "N",
        value_parser = RangedU64ValueParser::<usize>::new().range(STAMP_BYTES as u64..=64 << 20)
    )]
    size: usize,
    /// How long to publish for
    #[arg(long, default_value = "5s", value_name = "D", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Messages a second, with latency timed from when each was due [default: flat out]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU64>,
    /// Publish on this many connections
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = spread())]
    pub producers: usize,
    /// Publish to this many destinations, DEST.0 to DEST.N-1 [default: DEST itself]
    #[arg(long, value_name = "N", value_parser = spread())]
    destinations: Option<usize>,
}

fn spread() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MOST_SPREAD)
}

/// One destination of a load, and the connections that serve it.
#[derive(Debug, PartialEq, Eq)]
pub struct Share {
    pub destination: String,
    /// Each is below [`Load::producers`].
    pub producers: Vec<usize>,
    /// The connection of its consumer at each broker. It is below [`Load::consumers`].
    pub consumer: usize,
}

impl Load {
    pub fn is_single(&self) -> bool {
        self.producers == 1 && self.destinations.is_none()
    }

    /// How many connections the consumers have at each of their brokers.
    pub fn consumers(&self) -> usize {
        self.producers.min(self.destinations.unwrap_or(1))
    }

    /// Deals out the producers and the destinations, so that none is left idle.
    pub fn shares(&self, name: &str) -> Vec<Share> {
        let share = |at: usize| Share {
            destination: self.destinations.map_or(name.into(), |_| format!("{name}.{at}")),
            producers: (at % self.producers..self.producers)
                .step_by(self.destinations.unwrap_or(1))
                .collect(),
            consumer: at % self.producers,
        };
        (0..self.destinations.unwrap_or(1)).map(share).collect()
    }
}

/// Where the load goes in.
#[expect(async_fn_in_trait, reason = "the publisher is never sent to another thread")]
pub trait Sink {
    type Error;
    async fn publish(&mut self, body: &[u8]) -> Result<(), Self::Error>;
    /// Returns once the broker has taken everything.
    async fn finish(self) -> Result<(), Self::Error>;
}

/// Where it comes out. Each source is to get every message of its destination.
pub trait Source: Send + 'static {
    type Error: Send;
    /// Waits for a message. Cancelling this must lose none.
    fn wait(
        &mut self,
        take: impl FnOnce(&[u8]) + Send,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
    /// Takes a message if one has arrived.
    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool;
    /// Returns once the broker has taken any acknowledgements.
    fn finish(self) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// Publications a second, timed until the last was consumed.
    rate: u64,
    p50_us: u64,
    p99_us: u64,
    /// These two count copies, over all consumers.
    lost: u64,
    duplicates: u64,
    published: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rate, p50_us, p99_us, lost, duplicates, published } = self;
        write!(f, "{rate} messages/s, p50 {p50_us} µs, p99 {p99_us} µs, ")?;
        write!(f, "{published} published, {lost} lost, {duplicates} duplicates")
    }
}

/// The two ends of one destination.
pub struct Route<K, S> {
    pub sinks: Vec<K>,
    pub sources: Vec<S>,
}

/// What the publishers and the consumers of one destination know of each other.
struct Run {
    start: Instant,
    /// Tells this run's messages from any others on the destination.
    tag: u64,
    /// Which destination this is, and of how many.
    place: (u64, u64),
    /// No message has this number or a higher one yet.
    issued: AtomicU64,
    /// Set once all publishing is over.
    has_ended: OnceLock<()>,
    /// For each consumer, one more than the highest number that it has seen.
    reached: Vec<AtomicU64>,
    progress: Notify,
    /// Shared by all destinations.
    latency_us: Arc<Mutex<Histogram<u64>>>,
}

pub async fn run<S: Source>(
    load: &Load,
    routes: Vec<Route<impl Sink<Error = S::Error>, S>>,
) -> Result<Report, S::Error> {
    let latency_us = Histogram::new_with_max(HOUR_US, 3).expect("these bounds are valid");
    let (latency_us, count) = (Arc::new(Mutex::new(latency_us)), routes.len() as u64);
    let (start, tag) = (Instant::now(), RandomState::new().hash_one(0) >> NUMBER_BITS);
    let (mut runs, mut publishers, mut consumers) = (Vec::new(), Vec::new(), JoinSet::new());
    for (at, Route { sinks, sources }) in (0..).zip(routes) {
        let run = Arc::new(Run {
            start,
            tag,
            place: (at, count),
            issued: AtomicU64::new(0),
            has_ended: OnceLock::new(),
            reached: sources.iter().map(|_| AtomicU64::new(0)).collect(),
            progress: Notify::new(),
            latency_us: latency_us.clone(),
        });
        for (index, source) in sources.into_iter().enumerate() {
            consumers.spawn(consume::all(run.clone(), index, source));
        }
        publishers.extend(sinks.into_iter().map(|sink| publish::all(run.clone(), load, sink)));
        runs.push(run);
    }
    try_join_all(publishers).await?;
    runs.iter().for_each(|run| _ = run.has_ended.set(()));

    let (mut lost, mut duplicates, mut end) = (0, 0, Duration::ZERO);
    for tally in consumers.join_all().await {
        let tally = tally?;
        lost += tally.lost;
        duplicates += tally.duplicates;
        end = end.max(tally.last_arrival);
    }
    let published = runs.iter().map(|run| run.issued.load(Relaxed)).sum();
    let latency_us = latency_us.lock().expect("no consumer has panicked");
    Ok(Report {
        rate: if end.is_zero() { 0 } else { (published as f64 / end.as_secs_f64()).round() as u64 },
        p50_us: latency_us.value_at_quantile(0.5),
        p99_us: latency_us.value_at_quantile(0.99),
        lost,
        duplicates,
        published,
    })
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use tokio::sync::mpsc;

    use super::*;

    /// A broker that makes as many copies of message N as `copies(N)` says, after `delay(N)`.
    struct Faulty {
        to: mpsc::UnboundedSender<Vec<u8>>,
        number: u64,
        copies: fn(u64) -> usize,
        delay: fn(u64) -> Duration,
    }

    impl Sink for &mut Faulty {
        type Error = Infallible;

        async fn publish(&mut self, body: &[u8]) -> Result<(), Infallible> {
            std::thread::sleep((self.delay)(self.number));
            let foreign = [vec![], vec![0xff; 16]];
            for body in vec![body.to_vec(); (self.copies)(self.number)].into_iter().chain(foreign) {
                self.to.send(body).unwrap();
            }
            self.number += 1;
            Ok(())
        }

        async fn finish(self) -> Result<(), Infallible> {
            Ok(())
        }
    }

    impl Source for mpsc::UnboundedReceiver<Vec<u8>> {
        type Error = Infallible;

        async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<(), Infallible> {
            take(&self.recv().await.unwrap());
            Ok(())
        }

        fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
            self.try_recv().map(|body| take(&body)).is_ok()
        }

        async fn finish(self) -> Result<(), Infallible> {
            Ok(())
        }
    }

    async fn measure(copies: fn(u64) -> usize, delay: fn(u64) -> Duration) -> Report {
        let (to, from) = mpsc::unbounded_channel();
        let sink = &mut Faulty { to, number: 0, copies, delay };
        run(&load(1, None), vec![Route { sinks: vec![sink], sources: vec![from] }]).await.unwrap()
    }

    fn load(producers: usize, destinations: Option<usize>) -> Load {
        let (duration, rate) = (Duration::from_secs(2), NonZeroU64::new(200));
        Load { size: 16, duration, rate, producers, destinations }
    }

    #[test]
    fn every_producer_and_every_destination_has_a_share() {
        let dealt = |producers, destinations| {
            let shares = load(producers, destinations).shares("q").into_iter();
            let text = |it: Share| format!("{} {:?} {}", it.destination, it.producers, it.consumer);
            shares.map(text).collect::<Vec<_>>()
        };
        assert_eq!(dealt(2, None), ["q [0, 1] 0"]);
        assert_eq!(dealt(3, Some(2)), ["q.0 [0, 2] 0", "q.1 [1] 1"]);
        assert_eq!(dealt(2, Some(3)), ["q.0 [0] 0", "q.1 [1] 1", "q.2 [0] 0"]);
    }

    #[tokio::test]
    async fn a_rate_is_that_of_all_producers_and_a_loss_at_any_counts() {
        let loses_one: fn(u64) -> usize = |number| usize::from(number != 3);
        let (mut sinks, mut sources) = (Vec::new(), Vec::new());
        for copies in [|_| 1, loses_one] {
            let (to, from) = mpsc::unbounded_channel();
            let sink =
                |copies| Faulty { to: to.clone(), number: 0, copies, delay: |_| Duration::ZERO };
            sinks.push([sink(copies), sink(|_| 1)]);
            sources.push(from);
        }
        let routes = sinks.iter_mut().zip(sources);
        let routes =
            routes.map(|(to, from)| Route { sinks: to.iter_mut().collect(), sources: vec![from] });
        let report = run(&load(4, Some(2)), routes.collect()).await.unwrap();
        assert_eq!((report.published, report.lost, report.duplicates), (400, 1, 0));
    }

    #[tokio::test]
    async fn a_duplicate_does_not_hide_a_loss() {
        let copies = |number| [1, 0, 3, 0].get(number as usize).copied().unwrap_or(1);
        let report = measure(copies, |_| Duration::ZERO).await;
        assert_eq!((report.lost, report.duplicates), (2, 2));
    }

    #[tokio::test]
    async fn a_stall_counts_against_every_message_that_was_due_in_it() {
        let stall = |number| Duration::from_millis(if number == 0 { 2100 } else { 0 });
        let report = measure(|_| 1, stall).await;
        assert!(report.p50_us >= 1_000_000, "{report}");
        assert_eq!((report.published, report.lost), (400, 0));
    }
}
