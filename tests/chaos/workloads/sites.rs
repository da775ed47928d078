//! The clients of a network with sites: the hub `b`, the shop `a`, the region `c`, which is a home,
//! and the far leaf `d`. They send no more than a long path lets a worker take.

use super::{
    Habits, Output, Part,
    mix::{HASTY, KEYED, PATIENT, bursts, consumer, keyed, of, producer},
};

pub fn parts(large_share: f64) -> Vec<Part> {
    let to = |destinations| Output {
        pause_ms: 60..=200,
        eases_by: 2,
        ..bursts(destinations, large_share)
    };
    let every = &["queue:kept", "queue:c.kept", "queue:sole", "queue:c.shared", "topic:news"];
    let roaming = &["queue:kept", "queue:c.kept", "queue:split.all", "topic:c.news"];
    let ticks = Output { transient: true, ..to(&["topic:ticks"]) };
    let slowly = |destinations| Output {
        pause_ms: 500..=1_000,
        eases_by: 1,
        burst: 1..=1,
        ..to(destinations)
    };
    let audits = |source| Habits { durable: Some("audit"), ..of(source) };
    let commits_to = &["queue:kept", "queue:c.kept"];
    vec![
        producer("hub", "b", PATIENT, to(every)),
        producer("till", "a", PATIENT, to(every)),
        producer("far", "d", PATIENT, to(every)),
        producer("roaming", "cd", HASTY, to(roaming)),
        producer("hub-ticker", "b", HASTY, ticks.clone()),
        producer("till-ticker", "a", HASTY, ticks),
        producer(
            "keyer",
            "a",
            PATIENT,
            Output { options: keyed, burst: 2..=3, ..slowly(&[KEYED]) },
        ),
        producer("boss", "d", PATIENT, slowly(&["queue:work"])),
        consumer("sole", "d", PATIENT, of("queue:sole")),
        consumer("steady", "a", PATIENT, of("queue:c.shared")),
        consumer("visitor", "b", HASTY, Habits { comes_and_goes: true, ..of("queue:c.shared") }),
        consumer("splitter", "dc", PATIENT, of("queue:split.all")),
        consumer("key-worker", "c", PATIENT, Habits { nacks: true, ..of(KEYED) }),
        consumer("hub-key-worker", "b", PATIENT, Habits { nacks: true, ..of(KEYED) }),
        consumer("worker", "c", PATIENT, Habits { commits_to, ..of("queue:work") }),
        consumer("auditor", "c", PATIENT, audits("topic:news")),
        consumer("far-auditor", "d", PATIENT, audits("topic:c.news")),
        consumer("reader", "b", PATIENT, of("topic:news")),
        consumer("far-reader", "d", PATIENT, of("topic:news")),
        consumer("till-reader", "a", HASTY, Habits { comes_and_goes: true, ..of("topic:c.news") }),
        consumer("watcher", "c", PATIENT, of("topic:ticks")),
        consumer("far-watcher", "d", PATIENT, Habits { comes_and_goes: true, ..of("topic:ticks") }),
        consumer("till-watcher", "a", PATIENT, of("topic:ticks")),
    ]
}
