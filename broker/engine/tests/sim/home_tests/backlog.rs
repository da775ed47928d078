//! Measures one home on a real disk, with no network. docs/disk-format.md has the command.

use std::{fs, sync::Arc, time::Instant};

use spanmq_api::internal::v1::{Declare, Demand, ToHome, to_home::Request, to_relay::Answer};
use spanmq_store::Folder;

use super::world::*;

const QUEUE: &str = "queue:backlog";
/// Messages in flight, in filling and in draining.
const WINDOW: u64 = 4_000;

#[derive(Default)]
struct Tokens(Vec<TokenRange>);

impl home::Output for Tokens {
    fn send(&mut self, _: u32, body: Body) {
        if let Body::ToRelay(message) = body
            && let Some(Answer::Deliver(deliver)) = message.answer
        {
            self.0.extend(deliver.batches.iter().filter_map(|batch| batch.tokens));
        }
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

    fn count(&mut self, _: &Destination, _: Counted, _: u64) {}
}

struct Rig {
    home: Home,
    started: Instant,
    tokens: Tokens,
}

impl Rig {
    fn open(folder: &std::path::Path) -> Self {
        let log = FileLog::open(Arc::new(Folder::open(folder).unwrap()), 1).unwrap();
        let home = Home::recover(log, Policy::new(&Plan { default_home: 1, ..Plan::default() }, 1));
        Self { home: home.unwrap(), started: Instant::now(), tokens: Tokens::default() }
    }

    fn now(&self) -> u64 {
        1 + self.started.elapsed().as_millis() as u64
    }

    fn request(&mut self, handle: u64, request: Request) {
        let body = Body::ToHome(ToHome { handle, request: Some(request), ..ToHome::default() });
        self.home.handle(1, body, self.now()).unwrap();
    }

    fn turn(&mut self) {
        let now = self.now();
        self.home.flush(now, &mut self.tokens).unwrap();
        self.home.end_turn();
        self.home.log_mut().take_read().into_iter().for_each(|job| self.home.fetched(job.run()));
        if let Some(job) = self.home.log_mut().take_job(now) {
            self.home.log_mut().finish(job.run()).unwrap();
        }
    }

    /// Returns how many messages it acknowledged.
    fn consume(&mut self) -> u64 {
        self.turn();
        let mut ranges = Vec::new();
        for range in self.tokens.0.drain(..) {
            let offsets = spanmq_api::span_of(&range);
            offsets.for_each(|offset| Token { lease: range.lease, offset }.push_onto(&mut ranges));
        }
        let count = ranges.iter().map(|range| u64::from(range.count)).sum();
        self.request(0, Request::Settle(Settle { ranges, ..Settle::default() }));
        count
    }

    fn attach(&mut self, handle: u64, selector: &str) {
        let (consumer_id, selector) = (handle.to_string(), selector.into());
        let subscribe = Some(Subscribe { consumer_id, selector, ..to(QUEUE, WINDOW as u32) });
        let demand = Some(Demand { byte_limit: u64::MAX, ..Demand::default() });
        self.request(
            handle,
            Request::Declare(
                Declare { subscribe, demand, is_first: true, ..Declare::default() }.into(),
            ),
        );
    }
}

fn cpu_ns() -> u64 {
    let times = fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    times.split(' ').next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "a measurement"]
fn measure() {
    let case = std::env::var("SPANMQ_BACKLOG").unwrap();
    let (shape, count) = case.split_once(':').unwrap();
    let count: u64 = count.parse().unwrap();
    let body = " ".repeat(128);
    let make = |number: u64| match shape {
        "keys" => with(&body, |it| it.key = number.to_string()),
        "hot-keys" => with(&body, |it| it.key = (number % 100).to_string()),
        "selector" => (numbered(number % 2).0, body.clone()),
        _ => (Properties::default(), body.clone()),
    };
    let batch = if shape == "single" { 1 } else { 250 };
    let folder = tempfile::tempdir().unwrap();

    let (mut rig, mut fill_ns) = (Rig::open(folder.path()), 0);
    for first in (0..count).step_by(WINDOW as usize) {
        let pack = |first| {
            append(QUEUE, 1, first + 1, &(first..first + batch).map(make).collect::<Vec<_>>(), 1)
        };
        let appends: Vec<_> = (first..first + WINDOW).step_by(batch as usize).map(pack).collect();
        let (began, now) = (cpu_ns(), rig.now());
        appends.into_iter().for_each(|it| rig.home.handle(1, Body::Append(it), now).unwrap());
        rig.turn();
        fill_ns += cpu_ns() - began;
    }
    drop(rig);

    let (began, restarted) = (cpu_ns(), Instant::now());
    let mut rig = Rig::open(folder.path());
    rig.attach(1, if shape == "selector" { "n = 1" } else { "" });
    let mut drained = 0;
    while drained == 0 {
        drained = rig.consume();
    }
    let (restart_ms, restart_cpu_ms) =
        (restarted.elapsed().as_millis(), (cpu_ns() - began) / 1_000_000);

    let (began, mut alone) = (cpu_ns(), true);
    while drained < count {
        drained += rig.consume();
        if alone && (shape == "hot-keys" || shape == "selector" && drained >= count / 2) {
            rig.attach(2, "");
            alone = false;
        }
    }
    let (fill_ns, drain_ns) = (fill_ns / count, (cpu_ns() - began) / count);
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap().trim();
    assert_eq!(drained, count);
    println!(
        "{case}: CPU a message: fill {fill_ns} ns, drain {drain_ns} ns; \
         restart {restart_ms} ms ({restart_cpu_ms} of CPU); peak memory {peak}"
    );
}
