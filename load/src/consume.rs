//! One consumer of a load, and what it has seen.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::timeout;

use crate::{
    ends::Source,
    run::{NUMBER_BITS, PATIENCE, Run, STRIDE},
};

/// How long a consumer that has everything still listens for duplicates.
const LINGER: Duration = Duration::from_millis(200);

pub async fn all<S: Source>(run: Arc<Run>, index: usize, mut source: S) -> Result<Tally, S::Error> {
    let mut tally = Tally::default();
    let mut ended_at = None;
    loop {
        let waited = timeout(LINGER, source.wait(|body| tally.count(&run, body))).await.ok();
        if waited.transpose()?.is_some() {
            (1..STRIDE).all(|_| source.poll(|body| tally.count(&run, body)));
            run.reached[index].store(tally.reached, Relaxed);
            run.progress.notify_waiters();
            if !tally.sent_at_ns.is_empty() {
                tally.last_arrival = run.start.elapsed();
            }
            let now_ns = tally.last_arrival.as_nanos() as u64;
            let mut latency_us = run.latency_us.lock().expect("no consumer has panicked");
            for sent_at_ns in tally.sent_at_ns.drain(..) {
                latency_us.saturating_record(now_ns.saturating_sub(sent_at_ns) / 1000);
            }
        }
        if run.has_ended.get().is_some() {
            let now = run.start.elapsed();
            let quiet_since = tally.last_arrival.max(*ended_at.get_or_insert(now));
            tally.lost = run.issued.load(Relaxed) - tally.distinct;
            if now >= quiet_since + if tally.lost > 0 { PATIENCE } else { LINGER } {
                return source.finish().await.map(|()| tally);
            }
        }
    }
}

#[derive(Default)]
pub struct Tally {
    /// A bit for each number.
    seen: Vec<u64>,
    distinct: u64,
    pub lost: u64,
    pub duplicates: u64,
    reached: u64,
    pub last_arrival: Duration,
    /// Of those that have just come together. The clock is read once for all of them.
    sent_at_ns: Vec<u64>,
}

impl Tally {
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
        self.sent_at_ns.push(u64::from_le_bytes(*time));
    }
}
