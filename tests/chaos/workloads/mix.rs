//! Who sends and receives what, through which brokers.

use super::{Habits, Output, Part, Role};

/// These never have a consumer, so what they hold at the end is exactly what was stored.
pub const KEPT: [&str; 2] = ["queue:kept", "queue:c.kept"];
/// Seconds. Many a fault outlasts the short one, and leaves outcomes unknown.
const HASTY: u64 = 3;
const PATIENT: u64 = 20;

fn producer(name: &'static str, brokers: &'static str, timeout_s: u64, output: Output) -> Part {
    Part { name, brokers, timeout_s, role: Role::Producer(output) }
}

fn consumer(name: &'static str, brokers: &'static str, timeout_s: u64, habits: Habits) -> Part {
    Part { name, brokers, timeout_s, role: Role::Consumer(habits) }
}

fn of(source: &'static str) -> Habits {
    Habits { source, ..Habits::default() }
}

/// A little of everything.
pub fn varied(large_share: f64) -> Vec<Part> {
    let to = |destinations| Output {
        destinations,
        transient: false,
        pause_ms: 20..=120,
        eases_by: 5,
        burst: 1..=3,
        large_share,
    };
    let ticks = Output { transient: true, pause_ms: 50..=200, ..to(&["topic:ticks"]) };
    let pulls = |source| Habits { prefetch: Some(0), ..of(source) };
    let audits = |source| Habits { durable: Some("audit"), ..of(source) };
    let restless = |habits| Habits { comes_and_goes: true, ..habits };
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
    };
    let drains = |source| Habits { prefetch: Some(1024), ..of(source) };
    vec![
        producer("near", "b", PATIENT, to(&["queue:near", "queue:kept"])),
        producer("far", "d", PATIENT, to(&["queue:far", "queue:kept"])),
        consumer("near", "b", PATIENT, drains("queue:near")),
        consumer("far", "d", PATIENT, drains("queue:far")),
    ]
}
