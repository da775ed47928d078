//! Whole networks of cores in one thread, from one seed.
//!
//! `SPANMQ_SEED=7` replays one run, and `SPANMQ_SEEDS=10000` tries more. Together they go on from a seed.

mod blocking_tests;
mod chaos;
mod consumer;
mod distance;
mod distance_tests;
mod gap_tests;
mod history;
mod home_tests;
mod hub_tests;
mod job_tests;
mod jobs;
mod leaf_tests;
mod leaves;
mod mover;
mod node;
mod partition_run;
mod partition_tests;
mod producer;
mod reader;
mod reply_tests;
mod retention_tests;
mod rewiring_tests;
mod routing_tests;
mod scale_tests;
mod store_tests;
mod subscriber;
mod supervision_tests;
mod world;

use std::{env, panic};

use spanmq_engine::testing::plan;

/// Runs `scenario` on many seeds, and names the one that fails.
fn for_each_seed(default_count: u64, mut scenario: impl FnMut(u64)) {
    let number = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let (first, count) = number("SPANMQ_SEED").map_or((0, default_count), |seed| (seed, 1));
    for seed in first..first + number("SPANMQ_SEEDS").unwrap_or(count) {
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| scenario(seed)));
        assert!(outcome.is_ok(), "seed {seed} failed; replay it with SPANMQ_SEED={seed}");
    }
}
