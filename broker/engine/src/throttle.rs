//! Holds each account to its `messagesPerSecond` at this broker.

use std::collections::BTreeMap;

use spanmq_api::{Error, unavailable, v1::Cause};
use spanmq_home::{access::Grants, examination::Examination};

/// An account that has been quiet may send this long's worth at once.
const BURST_MS: u64 = 1_000;
const NANOS_PER_MS: u64 = 1_000_000;

#[derive(Default)]
pub struct Throttle(BTreeMap<String, Bucket>);

#[derive(Default)]
struct Bucket {
    /// The time up to which it has used its rate, in nanoseconds.
    used_until: u64,
    /// When it last had to wait, and its limit then.
    held_back: Option<(u64, u64)>,
}

impl Throttle {
    /// Counts as many of these messages as may go now, and says how many those are. With
    /// `as_one`, all go if any may, and later ones wait for longer.
    pub fn take(&mut self, grants: &Grants, messages: u32, as_one: bool, now: u64) -> u32 {
        let Some(rate) = grants.limits().messages_per_second else { return messages };
        let (each, now_ns) =
            ((1_000 * NANOS_PER_MS / rate.max(1)).max(1), now.saturating_mul(NANOS_PER_MS));
        let bucket = self.0.entry(grants.account.to_string()).or_default();
        bucket.used_until = bucket.used_until.max(now_ns.saturating_sub(BURST_MS * NANOS_PER_MS));
        let allowed = (now_ns.saturating_sub(bucket.used_until) / each).min(messages.into()) as u32;
        let taken = if as_one && allowed > 0 { messages } else { allowed };
        bucket.used_until += u64::from(taken) * each;
        if taken < messages {
            bucket.held_back = Some((now, rate));
        }
        taken
    }

    /// A commit cannot go in parts, so it is told to come again.
    pub fn check_commit(
        &mut self,
        grants: &Grants,
        messages: usize,
        now: u64,
    ) -> Result<(), Error> {
        if self.take(grants, messages as u32, true, now) as usize == messages {
            return Ok(());
        }
        let (account, rate) = (&grants.account, grants.limits().messages_per_second.unwrap_or(0));
        Err(unavailable(format!(
            "{account} publishes too fast: in spec.access its limits.messagesPerSecond is {rate}"
        )))
    }

    pub fn examine(&self, exam: &mut Examination) {
        for (account, bucket) in &self.0 {
            if let Some((_, rate)) = bucket.held_back.filter(|(at, _)| exam.is_recent(*at)) {
                let problem = format!(
                    "broker {} holds {account} back, at its quota of {rate} messages a second",
                    exam.broker()
                );
                exam.find(
                    Cause::QuotaReached,
                    None,
                    problem,
                    "raise limits.messagesPerSecond in its rule of spec.access",
                );
            }
        }
    }
}
