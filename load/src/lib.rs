//! Drives a load and measures it, for any broker. `spanmq bench` and the benchmarks' other clients
//! share this, so that their figures compare.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    num::NonZeroU64,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use clap::builder::RangedU64ValueParser;
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::{
    sync::Notify,
    task::{JoinSet, spawn_blocking, yield_now},
    time::timeout,
};

/// A body starts with the run's tag, the message's number and its time, as two `u64`.
const STAMP_BYTES: usize = 16;
const NUMBER_BITS: u32 = 44;
/// Messages handled between looks at anything else.
const STRIDE: u64 = 256;
/// The publisher stays within this of the slowest consumer. A broker that has no back-pressure
/// of its own could otherwise be measured only by what it drops.
const LEAD_BYTES: usize = 4 << 20;
/// After this much silence, what has not come is lost.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a consumer that has everything still listens for duplicates.
const LINGER: Duration = Duration::from_millis(200);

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
}

/// Where the load goes in.
#[expect(async_fn_in_trait, reason = "the publisher is never sent to another thread")]
pub trait Sink {
    type Error;
    async fn publish(&mut self, body: &[u8]) -> Result<(), Self::Error>;
    /// Returns once the broker has taken everything.
    async fn finish(self) -> Result<(), Self::Error>;
}

/// Where it comes out. Each source is to get every message.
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

/// What the publisher and the consumers know of each other.
struct Run {
    start: Instant,
    /// Tells this run's messages from any others on the destination.
    tag: u64,
    /// No message has this number or a higher one yet.
    issued: AtomicU64,
    /// How many were published, once that is over.
    published: OnceLock<u64>,
    /// For each consumer, one more than the highest number that it has seen.
    reached: Vec<AtomicU64>,
    progress: Notify,
}

pub async fn run<S: Source>(
    load: &Load,
    sink: impl Sink<Error = S::Error>,
    sources: Vec<S>,
) -> Result<Report, S::Error> {
    let run = Arc::new(Run {
        start: Instant::now(),
        tag: RandomState::new().hash_one(0) >> NUMBER_BITS,
        issued: AtomicU64::new(0),
        published: OnceLock::new(),
        reached: sources.iter().map(|_| AtomicU64::new(0)).collect(),
        progress: Notify::new(),
    });
    let consumers: JoinSet<_> =
        sources.into_iter().enumerate().map(|(at, from)| consume(run.clone(), at, from)).collect();
    let published = publish(&run, load, sink).await?;
    run.published.get_or_init(|| published);

    let (mut lost, mut duplicates, mut end) = (0, 0, Duration::ZERO);
    let mut latency = histogram();
    for tally in consumers.join_all().await {
        let tally = tally?;
        lost += published.saturating_sub(tally.distinct);
        duplicates += tally.duplicates;
        end = end.max(tally.last_arrival);
        latency += tally.latency_us;
    }
    Ok(Report {
        rate: if end.is_zero() { 0 } else { (published as f64 / end.as_secs_f64()).round() as u64 },
        p50_us: latency.value_at_quantile(0.5),
        p99_us: latency.value_at_quantile(0.99),
        lost,
        duplicates,
        published,
    })
}

async fn publish<S: Sink>(run: &Run, load: &Load, mut sink: S) -> Result<u64, S::Error> {
    let mut body = vec![b'x'; load.size];
    let lead = (LEAD_BYTES / load.size).max(2) as u64;
    let mut number = 0;
    // What fell due during a stall is still sent, or the stall would not count against it.
    let end = load.duration.saturating_add(load.rate.map_or(Duration::ZERO, |_| PATIENCE));
    'run: while let Some(left) = end.checked_sub(run.start.elapsed()) {
        let slowest = run.reached.iter().map(|reached| reached.load(Relaxed)).min();
        let limit = slowest.unwrap_or(number) + lead;
        // If all of the lead was lost, nothing would ever arrive: then patience runs out.
        if number >= limit && timeout(PATIENCE.min(left), run.progress.notified()).await.is_ok() {
            continue;
        }
        let stride_end = limit.clamp(number + 1, number + STRIDE);
        run.issued.store(stride_end, Relaxed);
        while number < stride_end {
            let mut time = run.start.elapsed();
            if let Some(rate) = load.rate {
                let due = Duration::from_secs_f64(number as f64 / rate.get() as f64);
                if due >= load.duration {
                    break 'run;
                }
                if let Some(early) = due.checked_sub(time) {
                    // The runtime's timer would add up to a millisecond to every latency.
                    let _ = spawn_blocking(move || std::thread::sleep(early)).await;
                }
                time = due;
            }
            body[..8].copy_from_slice(&(run.tag << NUMBER_BITS | number).to_le_bytes());
            body[8..STAMP_BYTES].copy_from_slice(&(time.as_nanos() as u64).to_le_bytes());
            sink.publish(&body).await?;
            number += 1;
            if time >= load.duration {
                break 'run;
            }
        }
        yield_now().await;
    }
    sink.finish().await?;
    Ok(number)
}

async fn consume<S: Source>(run: Arc<Run>, index: usize, mut source: S) -> Result<Tally, S::Error> {
    let mut tally = Tally::new();
    let mut published_at = None;
    loop {
        let waited = timeout(LINGER, source.wait(|body| tally.count(&run, body))).await.ok();
        if waited.transpose()?.is_some() {
            (1..STRIDE).all(|_| source.poll(|body| tally.count(&run, body)));
            run.reached[index].store(tally.reached, Relaxed);
            run.progress.notify_one();
        }
        if let Some(&published) = run.published.get() {
            let now = run.start.elapsed();
            let quiet_since = tally.last_arrival.max(*published_at.get_or_insert(now));
            if now >= quiet_since + if tally.distinct < published { PATIENCE } else { LINGER } {
                return source.finish().await.map(|()| tally);
            }
        }
    }
}

fn histogram() -> Histogram<u64> {
    const HOUR_US: u64 = 3_600_000_000;
    Histogram::new_with_max(HOUR_US, 3).expect("these bounds are valid")
}

/// What one consumer has seen.
struct Tally {
    /// A bit for each number.
    seen: Vec<u64>,
    distinct: u64,
    duplicates: u64,
    reached: u64,
    last_arrival: Duration,
    latency_us: Histogram<u64>,
}

impl Tally {
    fn new() -> Self {
        let (last_arrival, latency_us) = (Duration::ZERO, histogram());
        Self { seen: Vec::new(), distinct: 0, duplicates: 0, reached: 0, last_arrival, latency_us }
    }

    fn count(&mut self, run: &Run, body: &[u8]) {
        let [label, time, ..] = body.as_chunks().0 else { return };
        let number = u64::from_le_bytes(*label) ^ run.tag << NUMBER_BITS;
        if number >= run.issued.load(Relaxed) {
            return;
        }
        let (word, bit) = ((number / 64) as usize, 1 << (number % 64));
        if word >= self.seen.len() {
            self.seen.resize(word + 1, 0);
        }
        if self.seen[word] & bit != 0 {
            self.duplicates += 1;
            return;
        }
        self.seen[word] |= bit;
        self.distinct += 1;
        self.reached = self.reached.max(number + 1);
        self.last_arrival = run.start.elapsed();
        let nanos = (self.last_arrival.as_nanos() as u64).saturating_sub(u64::from_le_bytes(*time));
        self.latency_us.saturating_record(nanos / 1000);
    }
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
        let load = Load { size: 16, duration: Duration::from_secs(2), rate: NonZeroU64::new(200) };
        run(&load, &mut Faulty { to, number: 0, copies, delay }, vec![from]).await.unwrap()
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
