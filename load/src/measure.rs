//! Runs a load to its end, and reports on it.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::{sync::Notify, task::JoinSet};

use crate::{
    consume,
    ends::{Route, Sink, Source},
    load::Load,
    publish,
    run::{NUMBER_BITS, Run},
};

const HOUR_US: u64 = 3_600_000_000;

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
    // At a set rate, the last message's turn lasts until the next one would have been due.
    let turns = load.rate.map_or(0.0, |rate| published as f64 / rate.get() as f64);
    let seconds = end.as_secs_f64().max(turns);
    let latency_us = latency_us.lock().expect("no consumer has panicked");
    Ok(Report {
        rate: if end.is_zero() { 0 } else { (published as f64 / seconds).round() as u64 },
        p50_us: latency_us.value_at_quantile(0.5),
        p99_us: latency_us.value_at_quantile(0.99),
        lost,
        duplicates,
        published,
    })
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, num::NonZeroU64};

    use tokio::sync::mpsc;

    use super::*;
    use crate::load::Share;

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
        Load { size: 16, duration, rate, producers, destinations, is_stopped: false.into() }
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
    async fn a_low_rate_is_not_overstated() {
        let (to, from) = mpsc::unbounded_channel();
        let sink = &mut Faulty { to, number: 0, copies: |_| 1, delay: |_| Duration::ZERO };
        let load = Load { rate: NonZeroU64::new(1), ..load(1, None) };
        let report = run(&load, vec![Route { sinks: vec![sink], sources: vec![from] }]).await;
        assert!(report.as_ref().is_ok_and(|it| it.published == 2 && it.rate <= 1), "{report:?}");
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
