//! Who sends and receives what, through which brokers.

use fastrand::Rng;
use spanmq_model::{Colour, Options};

use super::{
    Habits, Output, Part, Role,
    foreign::{Library, Mode, SIDECAR, Settings},
    late_reader, partitions, protocols,
};

/// These never have a consumer, so what they hold at the end is exactly what was stored.
pub const KEPT: [&str; 2] = ["queue:kept", "queue:c.kept"];
/// Jobs with keys. Only those that a worker rejects become dead letters, at another home.
pub const KEYED: &str = "queue:keyed";
pub const REDRIVEN: &str = "queue:c.dlq.keyed";
/// Jobs with colours, delays and times to live. Their dead letters stay, and are read at the end.
pub const TIMED: &str = "queue:c.timed";
pub const DEAD: &str = "queue:dlq.c.timed";
/// Seconds. Many a fault outlasts the short one, and leaves outcomes unknown.
pub const HASTY: u64 = 3;
pub const PATIENT: u64 = 20;

pub fn producer(name: &'static str, brokers: &'static str, timeout_s: u64, output: Output) -> Part {
    Part { name, brokers, timeout_s, role: Role::Producer(output) }
}

pub fn consumer(name: &'static str, brokers: &'static str, timeout_s: u64, habits: Habits) -> Part {
    Part { name, brokers, timeout_s, role: Role::Consumer(habits) }
}

pub fn of(source: &'static str) -> Habits {
    Habits { source, ..Habits::default() }
}

fn plain(_: &mut Rng) -> Options {
    Options::default()
}

pub fn keyed(rng: &mut Rng) -> Options {
    Options { key: Some(rng.u8(..8)), ..Options::default() }
}

/// A grey job always expires, and some others do while a fault keeps them from their worker.
fn timed(rng: &mut Rng) -> Options {
    let colour =
        [Colour::Red, Colour::Red, Colour::Blue, Colour::Blue, Colour::Grey][rng.usize(..5)];
    let (delay_ms, ttl_ms) = match colour {
        Colour::Grey => (0, 500),
        _ => [(0, 0), (1_000, 0), (0, 1_000)][rng.usize(..3)],
    };
    Options { key: None, colour: Some(colour), delay_ms, ttl_ms }
}

pub fn bursts(destinations: &'static [&'static str], large_share: f64) -> Output {
    Output {
        destinations,
        transient: false,
        pause_ms: 20..=120,
        eases_by: 5,
        burst: 1..=3,
        large_share,
        options: plain,
    }
}

fn restless(habits: Habits) -> Habits {
    Habits { comes_and_goes: true, ..habits }
}

/// The clients of a round.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Mix {
    All,
    /// Only those with keys, delays, expiry, selectors, dead letters and exclusive consumers
    Jobs,
    /// Only those on ActiveMQ's client, and the few that they exchange messages with
    Jms,
    /// Only the readers of retained topics that join late, and their producers
    Readers,
    /// Only those of partitioned queues
    Partitions,
    /// Only those of AMQP, STOMP and MQTT
    Protocols,
}

impl Mix {
    pub fn parts(self, large_share: f64) -> Vec<Part> {
        match self {
            Self::All => [varied, jobs, jms, partitions::parts, protocols::parts]
                .into_iter()
                .flat_map(|it| it(large_share))
                .chain(late_reader::parts())
                .collect(),
            Self::Readers => late_reader::parts(),
            Self::Jms => jms(large_share),
            Self::Protocols => protocols::parts(large_share),
            Self::Jobs => jobs(large_share),
            Self::Partitions => partitions::parts(large_share),
        }
    }
}

/// Jobs with options, and workers that fail, reject, crash and stand by.
fn jobs(large_share: f64) -> Vec<Part> {
    let to = |destinations, options| Output {
        pause_ms: 100..=250,
        options,
        ..bursts(destinations, large_share)
    };
    let batches = Output {
        pause_ms: 500..=900,
        eases_by: 2,
        burst: 8..=8,
        ..bursts(&["queue:fragile"], 0.0)
    };
    let fallible = |source| Habits { nacks: true, rejects: true, ..of(source) };
    let picks = |colour| Habits { selects: Some(colour), ..fallible(TIMED) };
    let solo = Habits { exclusive: true, ..of("queue:solo") };
    vec![
        producer("keyer", "dc", PATIENT, to(&[KEYED], keyed)),
        producer("timer", "ab", PATIENT, to(&[TIMED], timed)),
        producer("soloist", "cb", HASTY, to(&["queue:solo"], plain)),
        producer("batcher", "bc", PATIENT, batches),
        consumer("key-worker", "ba", PATIENT, fallible(KEYED)),
        consumer("visiting-key-worker", "edc", HASTY, restless(fallible(KEYED))),
        consumer("red-worker", "cd", PATIENT, picks(Colour::Red)),
        consumer("blue-worker", "ab", HASTY, picks(Colour::Blue)),
        consumer("solo/visiting", "ab", HASTY, restless(solo)),
        consumer("solo/near", "bc", PATIENT, solo),
        consumer("solo/far", "d", PATIENT, solo),
        consumer("crasher", "cb", PATIENT, Habits { crashes: true, ..of("queue:fragile") }),
        Part { name: "redriver", brokers: "bd", timeout_s: HASTY, role: Role::Redriver(REDRIVEN) },
    ]
}

/// Plain messages, for every kind of destination and of consumer.
fn varied(large_share: f64) -> Vec<Part> {
    let to = |destinations| bursts(destinations, large_share);
    let ticks = Output { transient: true, pause_ms: 50..=200, ..to(&["topic:ticks"]) };
    let pulls = |source| Habits { prefetch: Some(0), ..of(source) };
    let audits = |source| Habits { durable: Some("audit"), ..of(source) };
    let work = |commits_to| Habits { commits_to, nacks: true, ..pulls("queue:work") };
    let direct =
        &["queue:kept", "queue:c.kept", "queue:sole", "queue:shared", "queue:work", "topic:news"];
    let roaming = &[
        "queue:kept",
        "queue:c.kept",
        "queue:sole",
        "queue:c.polled",
        "topic:news",
        "topic:c.news",
    ];
    let edge =
        &["queue:kept", "queue:c.kept", "queue:sole", "queue:shared", "queue:work", "topic:news"];
    let far = &[
        "queue:kept",
        "queue:c.kept",
        "queue:sole",
        "queue:pulled",
        "queue:shared",
        "topic:c.news",
    ];
    vec![
        producer("direct", "b", PATIENT, to(direct)),
        producer("roaming", "ecbda", HASTY, to(roaming)),
        producer("edge", "a", PATIENT, to(edge)),
        producer("far", "dc", PATIENT, to(far)),
        producer("ticker", "dbc", HASTY, ticks.clone()),
        producer("edge-ticker", "a", HASTY, ticks),
        consumer("sole", "bd", PATIENT, of("queue:sole")),
        consumer("puller", "d", PATIENT, pulls("queue:pulled")),
        consumer("poller", "bd", HASTY, Habits { polls: true, ..pulls("queue:c.polled") }),
        consumer("steady", "a", PATIENT, Habits { prefetch: Some(4), ..of("queue:shared") }),
        consumer("nacker", "cd", HASTY, Habits { nacks: true, ..of("queue:shared") }),
        consumer("visitor", "edcb", HASTY, restless(of("queue:shared"))),
        consumer("worker", "b", PATIENT, work(&["queue:kept", "queue:c.done"])),
        consumer("far-worker", "edc", HASTY, work(&["queue:c.kept", "topic:news"])),
        consumer("finisher", "ca", PATIENT, of("queue:c.done")),
        consumer("auditor", "cb", PATIENT, audits("topic:news")),
        consumer("visiting-auditor", "bd", HASTY, restless(audits("topic:c.news"))),
        consumer("reader", "b", PATIENT, of("topic:news")),
        consumer("far-reader", "edcb", PATIENT, of("topic:news")),
        consumer("visiting-reader", "ab", HASTY, restless(of("topic:c.news"))),
        consumer("watcher", "cd", PATIENT, of("topic:ticks")),
        consumer("edge-watcher", "a", PATIENT, of("topic:ticks")),
    ]
}

/// JMS clients. The feeder and the witness are Rust clients, at the other ends of their destinations.
fn jms(large_share: f64) -> Vec<Part> {
    const DEFAULTS: &str = "";
    // The client's own filter would hide a second copy, or after a reconnect make it a dead letter.
    const UNFILTERED: &str = "jms.checkForDuplicates=false";
    let part = |name, brokers, role| Part { name, brokers, timeout_s: PATIENT, role };
    let sends = |name, brokers, output| {
        let settings =
            Settings { library: Library::Jms, mode: Mode::AutoAcknowledge, options: DEFAULTS };
        part(name, brokers, Role::ForeignProducer(output, settings))
    };
    let takes = |name, brokers, mode, options, habits| {
        part(
            name,
            brokers,
            Role::ForeignConsumer(habits, Settings { library: Library::Jms, mode, options }),
        )
    };
    let to = |destinations| Output { pause_ms: 60..=200, ..bursts(destinations, large_share) };
    let every = &[
        "queue:kept",
        "queue:c.kept",
        "queue:j.sole",
        "queue:c.j.shared",
        "queue:j.work",
        "topic:j.news",
    ];
    let ticks = Output { transient: true, pause_ms: 200..=400, ..to(&["topic:j.ticks"]) };
    let pulls = |source| Habits { prefetch: Some(0), ..of(source) };
    let work =
        |habits| Habits { commits_to: &["queue:kept", "queue:c.kept"], nacks: true, ..habits };
    let few = |source| Habits { prefetch: Some(2), ..of(source) };
    let audits = Habits { durable: Some("audit"), ..of("topic:j.news") };
    let (auto, by_hand) = (Mode::AutoAcknowledge, Mode::ClientAcknowledge);
    vec![
        sends("jms-roaming", "bcd", to(every)),
        sends("jms-edge", "a", Output { pause_ms: 200..=400, ..to(every) }),
        sends("jms-sheltered", SIDECAR, to(every)),
        sends("jms-ticker", SIDECAR, ticks),
        producer(
            "jms-feeder",
            "dc",
            PATIENT,
            Output { burst: 1..=1, ..to(&["queue:j.pulled", "queue:c.j.polled"]) },
        ),
        takes("jms-sole", "bd", by_hand, UNFILTERED, of("queue:j.sole")),
        takes("jms-puller", "bc", auto, UNFILTERED, pulls("queue:j.pulled")),
        takes(
            "jms-poller",
            SIDECAR,
            auto,
            UNFILTERED,
            Habits { polls: true, ..pulls("queue:c.j.polled") },
        ),
        takes("jms-visitor", "abcd", auto, UNFILTERED, restless(of("queue:c.j.shared"))),
        takes("jms-steady", SIDECAR, by_hand, DEFAULTS, few("queue:c.j.shared")),
        takes(
            "jms-worker",
            "bd",
            Mode::Transacted,
            "jms.redeliveryPolicy.maximumRedeliveries=-1",
            work(few("queue:j.work")),
        ),
        takes(
            "jms-sheltered-worker",
            SIDECAR,
            Mode::Transacted,
            DEFAULTS,
            work(pulls("queue:j.work")),
        ),
        takes(
            "jms-auditor",
            "cb",
            auto,
            "jms.clientID=auditor&jms.checkForDuplicates=false",
            audits,
        ),
        takes("jms-reader", SIDECAR, auto, UNFILTERED, of("topic:j.news")),
        takes("jms-watcher", "cd", auto, UNFILTERED, of("topic:j.ticks")),
        consumer("jms-witness", "cb", PATIENT, of("topic:j.news")),
    ]
}

/// An even flow through the home `b`, in which a pause shows to a few milliseconds: on the home
/// itself, and two bridges away.
pub fn even() -> Vec<Part> {
    let to = |destinations| Output {
        destinations,
        transient: false,
        pause_ms: 4..=4,
        eases_by: 1,
        burst: 5..=5,
        large_share: 0.0,
        options: plain,
    };
    let drains = |source| Habits { prefetch: Some(1024), ..of(source) };
    vec![
        producer("near", "b", PATIENT, to(&["queue:near", "queue:kept"])),
        producer("far", "d", PATIENT, to(&["queue:far", "queue:kept"])),
        consumer("near", "b", PATIENT, drains("queue:near")),
        consumer("far", "d", PATIENT, drains("queue:far")),
    ]
}
