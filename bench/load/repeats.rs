//! One home on a real disk, which is sent 20,000 commits or new producers for each second of its
//! clock. That clock runs as fast as the home keeps up, so two hours of it take minutes.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::{Bytes, BytesMut};
use clap::ValueEnum;
use spanmq_api::{
    Destination,
    budget::Budget,
    internal::v1::{
        Append, Ids, Plan, PlannedBroker, Publication, Transaction, envelope::Body,
        to_home::Request,
    },
    packed,
    v1::{DeliveryBatch, Properties},
};
use spanmq_home::{Counted, Home, Output, policy::Policy, to_home};
use spanmq_store::{FileLog, Folder};

const RATE: u64 = 20_000;
const IN_FLIGHT: u64 = 1_000;
/// Nobody subscribes, so the disk keeps only what is remembered.
const TOPIC: &str = "topic:t";
const BROKER: u32 = 1;
const START_MS: u64 = 1_000_000;
const BUDGET_BYTES: usize = 1 << 30;
const REPEAT_ONE_IN: usize = 1_009;

#[derive(clap::Args)]
pub struct Args {
    folder: PathBuf,
    kind: Kind,
    /// For how many seconds of the home's clock
    seconds: u64,
    /// How many of the last seconds are repeated after a restart
    window: u64,
    /// Goes on in a folder that has had so many seconds
    #[arg(long, default_value = "0")]
    after: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Commits,
    Producers,
}

#[derive(Default)]
struct Counts {
    answered: u64,
    stored: u64,
}

impl Output for Counts {
    fn send(&mut self, _: u32, body: Body) {
        self.answered += u64::from(matches!(body, Body::Appended(_) | Body::ToRelay(_)));
    }

    fn has_room(&self, _: u32) -> bool {
        true
    }

    fn may_fan_out(&mut self, _: &Destination) -> bool {
        true
    }

    fn fan_out(&mut self, _: &Destination, _: Publication) -> Vec<Ids> {
        Vec::new()
    }

    fn count(&mut self, _: &Destination, what: Counted, messages: u64) {
        self.stored += if what == Counted::Stored { messages } else { 0 };
    }
}

/// Prints the rate of the slowest minute, and the seconds that a start takes until its first answers.
pub fn run(Args { folder, kind, seconds, window, after }: Args) -> Result<()> {
    let (mut home, mut counts) = (open(&folder)?, Counts::default());
    let mut slowest = Duration::ZERO;
    for minute in after / 60..seconds / 60 {
        let began = Instant::now();
        for first in (minute * 60 * RATE..(minute + 1) * 60 * RATE).step_by(IN_FLIGHT as usize) {
            let now_ms = START_MS + first * 1_000 / RATE;
            send(&mut home, kind, first..first + IN_FLIGHT, now_ms, &mut counts)?;
        }
        slowest = slowest.max(began.elapsed());
    }
    let sent = seconds / 60 * 60 * RATE;
    ensure!(counts.stored + after * RATE == sent, "{} are stored, of {sent}", counts.stored);

    drop(home);
    let (began, now_ms) = (Instant::now(), START_MS + seconds * 1_000);
    let (mut home, mut counts) = (open(&folder)?, Counts::default());
    send(&mut home, kind, [u64::MAX - sent].into_iter(), now_ms, &mut counts)?;
    let start = began.elapsed();
    let repeats = Vec::from_iter((sent.saturating_sub(window * RATE)..sent).step_by(REPEAT_ONE_IN));
    for some in repeats.chunks(IN_FLIGHT as usize) {
        send(&mut home, kind, some.iter().copied(), now_ms, &mut counts)?;
    }
    ensure!(counts.stored == 1, "{} repeats were stored again", counts.stored - 1);
    println!("{} {}", (60 * RATE) as f64 / slowest.as_secs_f64(), start.as_secs_f64());
    Ok(())
}

fn open(folder: &std::path::Path) -> Result<Home> {
    let brokers = vec![PlannedBroker { id: BROKER, name: "a".into(), ..PlannedBroker::default() }];
    let plan = Plan { brokers, default_home: BROKER, ..Plan::default() };
    let log = FileLog::open(Arc::new(Folder::open(folder)?), fastrand::u64(..))?;
    let (mut home, budget) = (Home::recover(log, Policy::new(&plan, BROKER))?, Budget::default());
    budget.set_limit(BUDGET_BYTES);
    home.set_budget(&budget);
    home.opened(BROKER);
    Ok(home)
}

/// Returns when all are answered. The log's jobs run here, and not beside the home as in a broker.
fn send(
    home: &mut Home,
    kind: Kind,
    numbers: impl Iterator<Item = u64>,
    now_ms: u64,
    counts: &mut Counts,
) -> Result<()> {
    let (mut body, mut due) = (BytesMut::new(), counts.answered);
    packed::push(&mut body, &Properties::default(), b"m");
    let packed = body.freeze();
    for number in numbers {
        home.handle(BROKER, request(kind, number, packed.clone()), now_ms)?;
        due += 1;
    }
    let mut waited_ms = 0;
    loop {
        let now_ms = now_ms + waited_ms;
        home.flush(now_ms, counts)?;
        home.end_turn();
        let read = home.log_mut().take_read().map(|job| home.fetched(job.run()));
        let log = home.log_mut();
        let written = log.take_job(now_ms).map(|job| log.finish(job.run())).transpose()?;
        if read.or(written).is_none() && home.next_deadline().is_none_or(|it| it > now_ms) {
            if counts.answered == due {
                return Ok(());
            }
            waited_ms += 1;
            ensure!(waited_ms < 1_000, "the home has kept a request waiting");
        }
    }
}

fn request(kind: Kind, number: u64, packed: Bytes) -> Body {
    let series = fastrand::Rng::with_seed(number).u64(..);
    match kind {
        Kind::Commits => {
            let batch =
                DeliveryBatch { destination: TOPIC.into(), series, packed, ..Default::default() };
            let commit =
                Transaction { id: number.to_string(), batches: vec![batch], ..Default::default() };
            to_home(number, Request::Transaction(commit))
        }
        Kind::Producers => {
            let (destination, first_sequence) = (TOPIC.into(), 1);
            let publication = Some(Publication {
                destination,
                series,
                first_sequence,
                count: 1,
                packed,
                ..Default::default()
            });
            Body::Append(Append { publication, floor: 1, pinned: true, ..Default::default() })
        }
    }
}
