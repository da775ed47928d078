//! What `spanmq doctor` can find in live subscribers.

use spanmq_api::{
    Pattern, Selector,
    checks::client_title,
    v1::{Cause, Client},
};
use spanmq_home::examination::Examination;

use super::{slow::SlowSubscribers, stream::LiveStream, subscriptions::Subscriptions};

pub fn examine(table: &Subscriptions, slow_ones: &SlowSubscribers, exam: &mut Examination) {
    for (id, pattern, selector) in table.interests.unmatched() {
        if exam.covers(pattern) && !selector.as_str().starts_with(Selector::TRANSIENT_AND) {
            exam.suspect_selector(id, pattern, selector.as_str());
        }
    }
    for (&id, member) in &table.members.by_id {
        let stream = table.streams.get(&member.place.0);
        if slow_ones.is_member_behind(id) || stream.is_some_and(|it| is_slow(it, exam.now)) {
            report(exam, &member.info, slow());
        }
    }
    for stream in table.streams.values().filter(|stream| stream.is_subscribed) {
        if let Some(found) = trouble(stream, exam) {
            report(exam, &stream.info, found);
        }
    }
}

fn is_slow(stream: &LiveStream, now: u64) -> bool {
    stream.is_pausing || stream.buffer.is_lagging(now)
}

/// A cause, what the subscriber does, and the fix.
type Found = (Cause, String, &'static str);

fn trouble(subscriber: &LiveStream, exam: &Examination) -> Option<Found> {
    let is_stalled = !exam.is_recent(subscriber.asked_at_ms);
    if let Some(held) = subscriber.credit.exhausted().filter(|_| is_stalled) {
        let does = format!("holds its whole prefetch of {held} unacknowledged");
        let fix = "have it acknowledge what it gets, or subscribe without confirming";
        Some((Cause::Unacknowledged, does, fix))
    } else if is_stalled && subscriber.credit.available() == 0 {
        // A client of another protocol has its prefetch turned into pulls.
        let (does, fix) = match subscriber.info.client_id.is_empty() {
            true => (
                "its prefetch is 0, and it is not pulling",
                "have it pull again, or give it a prefetch",
            ),
            false => (
                "it is not receiving, or holds its whole prefetch",
                "have it receive what it has been sent",
            ),
        };
        Some((Cause::NoCredit, format!("has no credit: {does}"), fix))
    } else {
        is_slow(subscriber, exam.now).then(slow)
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
        let title = client_title(&subscriber.protocol, &subscriber.client_id);
        let title = title.map(|it| format!(" ({it})")).unwrap_or_default();
        let problem = format!("subscriber {}{title} to {pattern} {does}", subscriber.id);
        exam.find(cause, Some(&pattern), problem, fix);
    }
}
