//! What `spanmq doctor` can find in live subscribers.

use spanmq_api::{Pattern, v1::Cause};

use super::Live;
use crate::doctor::Examination;

impl Live {
    pub fn examine(&self, exam: &mut Examination) {
        exam.count_consumers(self.count(exam.filter()) as u64);
        for (id, pattern, selector) in self.interest.unmatched() {
            if exam.covers(pattern) {
                exam.suspect_selector(id, pattern, selector.as_str());
            }
        }
        for subscriber in self.subscribers.values().filter(|subscriber| subscriber.is_live) {
            let Ok(pattern) = subscriber.info.destination.parse::<Pattern>() else { continue };
            if !exam.covers(&pattern) {
                continue;
            }
            let (who, buffer) = (&subscriber.info.id, &subscriber.buffer);
            let who = format!("subscriber {who} to {pattern}");
            let (cause, problem, fix) = if let Some(held) = subscriber.credit.exhausted() {
                (
                    Cause::Unacknowledged,
                    format!("{who} holds its whole prefetch of {held} unacknowledged"),
                    "have it acknowledge what it gets, or subscribe without confirming",
                )
            } else if subscriber.credit.available() == 0 {
                (
                    Cause::NoCredit,
                    format!("{who} has no credit: its prefetch is 0, and it is not pulling"),
                    "have it pull again, or give it a prefetch",
                )
            } else if subscriber.is_pausing || buffer.is_lagging(exam.now) {
                (
                    Cause::SlowSubscriber,
                    format!(
                        "{who} is slower than its producers, so it holds them back and then gets gaps"
                    ),
                    "have it read faster, or give it a durable subscription",
                )
            } else {
                continue;
            };
            exam.find(cause, Some(&pattern), problem, fix);
        }
    }
}
