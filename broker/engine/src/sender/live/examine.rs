//! What `spanmq doctor` can find in live subscribers.

use spanmq_api::{
    Pattern,
    v1::{Cause, Client},
};
use spanmq_home::examination::Examination;

use super::{Live, subscriber::Subscriber};

impl Live {
    pub fn examine(&self, exam: &mut Examination) {
        exam.count_consumers(self.count(exam.filter()) as u64);
        for (id, pattern, selector) in self.interest.unmatched() {
            if exam.covers(pattern) {
                exam.suspect_selector(id, pattern, selector.as_str());
            }
        }
        for (info, stream, is_pausing) in self.members.standing() {
            let is_lagging = |stream: &Subscriber| stream.buffer.is_lagging(exam.now);
            if is_pausing || self.subscribers.get(&stream).is_some_and(is_lagging) {
                report(exam, info, slow());
            }
        }
        for subscriber in self.subscribers.values().filter(|subscriber| subscriber.is_live) {
            if let Some(found) = trouble(subscriber, exam) {
                report(exam, &subscriber.info, found);
            }
        }
    }
}

/// A cause, what the subscriber does, and the fix.
type Found = (Cause, String, &'static str);

fn trouble(subscriber: &Subscriber, exam: &Examination) -> Option<Found> {
    let is_stalled = !exam.is_recent(subscriber.asked_at_ms);
    if let Some(held) = subscriber.credit.exhausted().filter(|_| is_stalled) {
        let does = format!("holds its whole prefetch of {held} unacknowledged");
        let fix = "have it acknowledge what it gets, or subscribe without confirming";
        Some((Cause::Unacknowledged, does, fix))
    } else if is_stalled && subscriber.credit.available() == 0 {
        let does = "has no credit: its prefetch is 0, and it is not pulling";
        Some((Cause::NoCredit, does.into(), "have it pull again, or give it a prefetch"))
    } else {
        (subscriber.is_pausing || subscriber.buffer.is_lagging(exam.now)).then(slow)
    }
}

fn slow() -> Found {
    let does = "is slower than its producers, so it holds them back and then gets gaps";
    (Cause::SlowSubscriber, does.into(), "have it read faster, or give it a durable subscription")
}

fn report(exam: &mut Examination, subscriber: &Client, (cause, does, fix): Found) {
    // A merged stream has no destination, and its members are reported.
    let pattern = subscriber.destination.parse::<Pattern>().ok();
    if let Some(pattern) = pattern.filter(|pattern| exam.covers(pattern)) {
        let problem = format!("subscriber {} to {pattern} {does}", subscriber.id);
        exam.find(cause, Some(&pattern), problem, fix);
    }
}
