//! Clients of partitioned queues. Each move of a home moves some of their partitions.

use fastrand::Rng;
use spanmq_model::Options;

use super::{Habits, Output, Part, Role};

/// Jobs with keys, for workers that acknowledge.
const KEYED: &str = "queue:split.keyed";
/// Jobs with keys, for workers that commit several at once, and so over several partitions.
const WORK: &str = "queue:split.work";
/// Has no keys and one consumer, which must see each producer's and each worker's order.
const SOLE: &str = "queue:split.sole";

pub fn parts(large_share: f64) -> Vec<Part> {
    let to = |destinations, options| Output {
        destinations,
        transient: false,
        pause_ms: 80..=250,
        eases_by: 5,
        burst: 1..=3,
        large_share,
        options,
    };
    let keyed = |rng: &mut Rng| Options { key: Some(rng.u8(..24)), ..Options::default() };
    let plain = |_: &mut Rng| Options::default();
    let part = |name, brokers, timeout_s, role| Part { name, brokers, timeout_s, role };
    let of = |source| Habits { source, ..Habits::default() };
    let commits = |prefetch| {
        Role::Consumer(Habits {
            commits_to: &["queue:kept", SOLE],
            prefetch,
            nacks: true,
            ..of(WORK)
        })
    };
    vec![
        part("split-roaming", "ecbd", 3, Role::Producer(to(&[KEYED, WORK], keyed))),
        part("split-edge", "a", 20, Role::Producer(to(&[KEYED, WORK], keyed))),
        part("split-plain", "dc", 20, Role::Producer(to(&[SOLE], plain))),
        part("split-worker", "ba", 20, Role::Consumer(Habits { nacks: true, ..of(KEYED) })),
        part(
            "split-visitor",
            "edc",
            3,
            Role::Consumer(Habits { comes_and_goes: true, ..of(KEYED) }),
        ),
        part("split-committer", "bd", 20, commits(Some(8))),
        part("split-far-committer", "edc", 3, commits(Some(0))),
        part("split-sole", "cb", 20, Role::Consumer(of(SOLE))),
    ]
}
