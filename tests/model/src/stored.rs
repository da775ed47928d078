//! P2, P3, P4 and P9, for queues and durable subscriptions.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    history::{Event, Id, Outcome, Record, Settling, Source, Work},
    index::{Index, Order, Session},
    verdict::{Kind, Verdict, time},
};

/// What became of one message in one queue.
#[derive(Default)]
struct Fate {
    unmarked_deliveries: u32,
    commits: u32,
    was_nacked: bool,
    rejects: u32,
    /// Failures that may each have made a dead letter, which a redrive brings back as new.
    revivals: u32,
    may_be_acknowledged: bool,
    /// The first confirmation.
    acknowledged_us: Option<u64>,
}

pub(super) fn check(records: &[Record], index: &Index, verdict: &mut Verdict) {
    let mut consumed: BTreeMap<&Source, Vec<&Session>> = BTreeMap::new();
    for session in index.sessions.iter().filter(|session| !session.source.is_live()) {
        consumed.entry(session.source).or_default().push(session);
    }
    let mut found: HashMap<&str, Vec<&Id>> = HashMap::new();
    let mut dead: HashMap<&str, Vec<(&Id, &str)>> = HashMap::new();
    let mut undrained = HashSet::new();
    for record in records {
        match &record.event {
            Event::Found { destination, id } => found.entry(destination).or_default().push(id),
            Event::Dead { destination, id, reason } => {
                dead.entry(destination).or_default().push((id, reason))
            }
            Event::Left { source, is_outbox, messages } => {
                let place = if *is_outbox { "an outbox for " } else { "" };
                verdict.add(Kind::Stuck, format!("{messages} messages stayed in {place}{source}"));
                undrained.insert(source.destination.as_str());
            }
            _ => {}
        }
    }
    // What is missing from these may be waiting still, which has been reported.
    let expected = |source: &Source, after_us| {
        let is_drained = !undrained.contains(source.destination.as_str());
        let keeps_transient = source.durable.is_none();
        let confirmed = index.confirmed(source, after_us);
        confirmed.filter(move |(_, it)| is_drained && (keeps_transient || !it.transient))
    };

    for (source, sessions) in &consumed {
        let fates = fates(sessions);
        for (id, fate) in &fates {
            if fate.unmarked_deliveries > 1 + fate.revivals {
                verdict
                    .add(Kind::Unmarked, format!("{id} came from {source} as new more than once"));
            }
            if fate.commits > 1 {
                verdict.add(Kind::CommittedTwice, format!("{id}, from {source}"));
            }
        }
        sessions.iter().for_each(|session| check_repeats(session, &fates, index, verdict));
        // With several, one may hand back unseen what is older than another has had.
        if let [only] = sessions[..] {
            check_order(only, verdict);
        }
        let letters = dead.get(source.destination.as_str()).map_or(&[][..], Vec::as_slice);
        let letters = check_dead_letters(letters, &fates, index, verdict);
        let since_us = if source.durable.is_some() { sessions[0].subscribed_us } else { 0 };
        for (id, message) in expected(source, since_us) {
            let end = match fates.get(id) {
                _ if letters.contains(id) => continue,
                Some(fate) if fate.may_be_acknowledged => continue,
                Some(_) => "was never acknowledged, and left",
                None => "never came out of",
            };
            let was_rejected = fates.get(id).is_some_and(|fate| fate.rejects > 0);
            let is_owed_a_letter = was_rejected || message.options.ttl_ms > 0;
            verdict.add(
                if is_owed_a_letter { Kind::Vanished } else { Kind::Lost },
                format!("{id}, sent at {}, {end} {source}", time(message.sent_us)),
            );
        }
    }

    let is_kept = |name: &&str| {
        let source = Source::new(name, None);
        !source.is_live() && !consumed.contains_key(&source)
    };
    for queue in index.destinations.iter().copied().filter(is_kept) {
        let held = check_contents(queue, &found.remove(queue).unwrap_or_default(), verdict);
        for (id, message) in
            expected(&Source::new(queue, None), 0).filter(|(id, _)| !held.contains(id))
        {
            let sent = time(message.sent_us);
            verdict.add(Kind::Lost, format!("{id}, sent at {sent}, is not in {queue}"));
        }
    }
}

fn fates<'a>(sessions: &[&Session<'a>]) -> BTreeMap<&'a Id, Fate> {
    let mut fates: BTreeMap<_, Fate> = BTreeMap::new();
    for record in sessions.iter().flat_map(|session| &session.records) {
        match &record.event {
            Event::Received { id, redelivered, .. } => {
                fates.entry(id).or_default().unmarked_deliveries += u32::from(!redelivered);
            }
            Event::Settled { id, how: Settling::Nack, .. } => {
                fates.entry(id).or_default().was_nacked = true;
            }
            Event::Settled { id, how: Settling::Reject, .. } => {
                let fate = fates.entry(id).or_default();
                (fate.rejects, fate.revivals) = (fate.rejects + 1, fate.revivals + 1);
            }
            Event::Worked { id, result: Work::Crashed, .. } => {
                fates.entry(id).or_default().revivals += 1;
            }
            Event::Settled {
                id, how: how @ (Settling::Ack | Settling::Commit), outcome, ..
            } => {
                let fate = fates.entry(id).or_default();
                fate.may_be_acknowledged |= *outcome != Outcome::Refused;
                if *outcome == Outcome::Confirmed {
                    // A resent acknowledgement is confirmed if anybody's has removed the message.
                    fate.commits += u32::from(*how == Settling::Commit);
                    fate.acknowledged_us =
                        fate.acknowledged_us.into_iter().chain([record.at_us]).min();
                }
            }
            _ => {}
        }
    }
    fates
}

/// Each is there once, and for a reason that the history bears out. Returns their messages.
fn check_dead_letters<'a>(
    letters: &[(&'a Id, &str)],
    fates: &BTreeMap<&Id, Fate>,
    index: &Index,
    verdict: &mut Verdict,
) -> HashSet<&'a Id> {
    let mut dead = HashSet::new();
    for &(id, reason) in letters {
        if !dead.insert(id) {
            verdict.add(Kind::StoredTwice, format!("{id}, as a dead letter"));
        }
        let is_founded = match reason {
            "expired" => index.messages.get(id).is_some_and(|it| it.options.ttl_ms > 0),
            "nacked" => fates.get(id).is_some_and(|fate| fate.was_nacked),
            "rejected" => fates.get(id).is_some_and(|fate| fate.rejects > 0),
            // A delivery may be lost on its way, which no client sees. None is held until it times out.
            _ => reason == "consumer-lost",
        };
        if !is_founded {
            verdict.add(Kind::WronglyDead, format!("{id} is marked {reason:?}"));
        }
    }
    dead
}

/// A stale copy may be slow, and reach one consumer after another has acknowledged the message. So a
/// delivery counts as too late only where the home must have sent it after the acknowledgement.
fn check_repeats(
    session: &Session,
    fates: &BTreeMap<&Id, Fate>,
    index: &Index,
    verdict: &mut Verdict,
) {
    let Session { consumer, source, .. } = session;
    let (mut seen, mut acknowledged) = (HashSet::new(), HashSet::new());
    // The home has sent the next delivery after this.
    let mut horizon_us = session.asked_us;
    for record in &session.records {
        match &record.event {
            Event::Received { id, redelivered, .. } => {
                let detail =
                    || format!("{consumer} got {id} from {source} at {}", time(record.at_us));
                // A resent acknowledgement is confirmed too if the message has left as a dead letter.
                let Some(fate) = fates.get(id).filter(|fate| fate.revivals == 0) else { continue };
                if acknowledged.contains(id)
                    || fate.acknowledged_us.is_some_and(|at| at < horizon_us)
                {
                    verdict.add(Kind::Resurrected, detail());
                }
                if !seen.insert(id) && !redelivered && fate.unmarked_deliveries == 1 {
                    verdict.add(Kind::Unmarked, detail());
                }
                horizon_us = horizon_us.max(index.messages.get(id).map_or(0, |it| it.sent_us));
            }
            Event::Settled {
                id,
                how: Settling::Ack | Settling::Commit,
                outcome: Outcome::Confirmed,
                ..
            } => {
                acknowledged.insert(id);
            }
            _ => {}
        }
    }
}

fn check_order(session: &Session, verdict: &mut Verdict) {
    let (mut order, mut seen) = (Order::default(), HashSet::new());
    for (record, id, redelivered) in session.deliveries() {
        let (later, is_first) = (order.overtaken_by(id), seen.insert(id));
        if let Some(later) = later.filter(|_| is_first && !redelivered) {
            let (consumer, at) = (session.consumer, time(record.at_us));
            verdict.add(Kind::Reordered, format!("{consumer} got {id} at {at}, after {later}"));
        }
    }
}

/// No redelivery can blur what a queue holds that never had a consumer.
pub(crate) fn check_contents<'a>(
    queue: &str,
    contents: &[&'a Id],
    verdict: &mut Verdict,
) -> HashSet<&'a Id> {
    let (mut order, mut held) = (Order::default(), HashSet::new());
    for &id in contents {
        if !held.insert(id) {
            verdict.add(Kind::StoredTwice, format!("{id}, in {queue}"));
        } else if let Some(later) = order.overtaken_by(id) {
            verdict.add(Kind::Reordered, format!("{queue} holds {id} after {later}"));
        }
    }
    held
}
