//! A broker and a sidecar stay inside their memory budgets. `make budget` runs the ignored tests,
//! which have ten times the clients.

mod broker;
mod loads;
mod pages;
mod sidecar;

use std::fs;

use serde_json::json;

use crate::harness::{Network, Shape};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Gives each broker a budget of 256 MiB.
fn small(shape: Shape) -> Shape {
    shape.with("template", json!({"resources": {"limits": {"memory": "256Mi"}}}))
}

/// `VmHWM` is the most that a process has ever had, and `VmRSS` what it has now.
fn resident_mib(pid: u32, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mib = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() / KIB
    };
    // The code of a debug build counts as that of a release.
    mib(field) - if cfg!(debug_assertions) { mib("RssFile").saturating_sub(16) } else { 0 }
}

/// Every process of the network, none of which may have been started again.
#[track_caller]
fn assert_inside_budget(network: &Network) {
    let pids = network.brokers().into_iter().flat_map(|broker| network.pids(&broker));
    let peaks: Vec<_> = pids.map(|pid| resident_mib(pid.unwrap(), "VmHWM")).collect();
    println!("peak MiB: {peaks:?}");
    assert!(peaks.iter().all(|peak| *peak < 256), "{peaks:?}");
    assert!(!network.log().contains("starting it again"), "{}", network.log());
}
