//! P8, and what else decides who gets a message and when: delays, selectors and exclusive consumers.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use crate::{
    history::{Event, Id, Record, Settling, Source, Work},
    index::{Index, Session},
    verdict::{Kind, Verdict, time},
};

/// How long a home keeps the place and the deliveries of a consumer that has vanished.
const GRACE_US: u64 = 2_000_000;
/// A delay begins on one broker's clock and ends on another's, and a busy machine may set them apart.
const CLOCK_SLACK_US: u64 = 250_000;

pub(super) fn check(records: &[Record], index: &Index, verdict: &mut Verdict) {
    check_key_order(index, verdict);
    check_charges(records, index, verdict);
    let mut exclusive: BTreeMap<&Source, Vec<&Session>> = BTreeMap::new();
    for session in &index.sessions {
        check_options(session, index, verdict);
        if session.exclusive {
            exclusive.entry(session.source).or_default().push(session);
        }
    }
    exclusive.values().for_each(|sessions| check_takeovers(sessions, index, verdict));
}

/// Where the work itself is not recorded, a job succeeds with the first delivery that its worker
/// acknowledges. One that was rejected has left its key's line, and a redrive puts it at the end.
fn check_key_order(index: &Index, verdict: &mut Verdict) {
    let (mut acknowledged, mut worked, mut rejected) = (Vec::new(), Vec::new(), HashSet::new());
    for session in &index.sessions {
        let mut unsettled: HashMap<&Id, VecDeque<u64>> = HashMap::new();
        for record in &session.records {
            match &record.event {
                Event::Received { id, .. } => {
                    unsettled.entry(id).or_default().push_back(record.at_us)
                }
                Event::Worked { id, result: Work::Succeeded, .. } => {
                    worked.push((record.at_us, id))
                }
                Event::Worked { id, result: Work::Crashed, .. } => _ = rejected.insert(id),
                Event::Settled { id, how, .. } => {
                    let received_us = unsettled.get_mut(id).and_then(VecDeque::pop_front);
                    match how {
                        Settling::Ack => acknowledged.extend(received_us.map(|at_us| (at_us, id))),
                        Settling::Reject => _ = rejected.insert(id),
                        Settling::Nack | Settling::Commit => {}
                    }
                }
                _ => {}
            }
        }
    }
    let mut successes = if worked.is_empty() { acknowledged } else { worked };
    successes.sort_unstable();
    let (mut latest, mut done) = (HashMap::new(), HashSet::new());
    for (at_us, id) in successes {
        let Some(message) = index.messages.get(id) else { continue };
        let Some(key) = message.options.key else { continue };
        if rejected.contains(id) || !done.insert(id) {
            continue;
        }
        let latest = latest.entry((&id.0, message.destination, key)).or_insert(id.1);
        *latest = id.1.max(*latest);
        if *latest > id.1 {
            let detail = format!("{id} succeeded at {}, after {latest} of key {key}", time(at_us));
            verdict.add(Kind::KeyPassed, detail);
        }
    }
}

/// A worker that crashes with several messages has none charged. But each may then be lost alone, on
/// its way to a consumer that is cut off, and no client sees that. So this allows one charge for each
/// grace period, and one each for the worker's sessions before and after the crash.
fn check_charges(records: &[Record], index: &Index, verdict: &mut Verdict) {
    for (place, crash) in records.iter().enumerate() {
        let Event::Crashed { consumer, held } = &crash.event else { continue };
        let sent_us = held.iter().filter_map(|id| Some(index.messages.get(id)?.sent_us)).min();
        let (mut awaited, mut charged) = (HashSet::<_>::from_iter(held), 0);
        for record in &records[place..] {
            if awaited.is_empty() {
                break;
            }
            let Event::Received { id, failures, .. } = &record.event else { continue };
            charged += u64::from(awaited.remove(id) && *failures > 0);
            if charged > 2 + record.at_us.saturating_sub(sent_us.unwrap_or(0)) / GRACE_US {
                let (count, at) = (held.len(), time(crash.at_us));
                let detail = format!("{charged} or more of {count} that {consumer} held at {at}");
                verdict.add(Kind::Overcharged, detail);
                break;
            }
        }
    }
}

fn check_options(session: &Session, index: &Index, verdict: &mut Verdict) {
    for (record, id, _) in session.deliveries() {
        let Some(message) = index.messages.get(id) else { continue };
        let detail = || format!("{} got {id} at {}", session.consumer, time(record.at_us));
        let due_us = message.sent_us + message.options.delay_ms * 1_000;
        if record.at_us + CLOCK_SLACK_US < due_us {
            verdict.add(Kind::Early, format!("{}, and it was due at {}", detail(), time(due_us)));
        }
        if !session.selects(message) {
            verdict.add(Kind::Unselected, detail());
        }
    }
}

/// A standby may take over after any cut, but only once the active consumer has closed or its grace
/// is over. So two never both get a message in much less time than that from its sending.
fn check_takeovers(sessions: &[&Session], index: &Index, verdict: &mut Verdict) {
    let mut deliveries = Vec::new();
    for session in sessions {
        let closed = session.records.iter().find(|it| matches!(it.event, Event::Closed { .. }));
        let closed_us = closed.map_or(u64::MAX, |record| record.at_us);
        for (record, id, _) in session.deliveries() {
            let Some(message) = index.messages.get(id) else { continue };
            deliveries.push((message.sent_us, record.at_us, closed_us, session.consumer, id));
        }
    }
    deliveries.sort_unstable();
    for (first, second) in deliveries.iter().zip(deliveries.iter().skip(1)) {
        let (sent_us, first_us, first_closed_us, one, first_id) = *first;
        let (_, second_us, second_closed_us, other, second_id) = *second;
        let excused_from_us = (sent_us + GRACE_US / 2).min(first_closed_us).min(second_closed_us);
        if one != other && first_us.max(second_us) < excused_from_us {
            let at = time(second_us);
            let detail = format!("{one} got {first_id}, and {other} got {second_id} at {at}");
            verdict.add(Kind::TwoActive, detail);
        }
    }
}
