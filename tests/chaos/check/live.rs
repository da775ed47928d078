//! P1, P3 and P5, for live subscribers.

use std::collections::{BTreeMap, HashMap};

use super::{Index, Kind, Order, Session, Verdict, time};
use crate::history::{Event, Id, Record};

pub(super) fn check(index: &Index, verdict: &mut Verdict) {
    let sessions: Vec<_> = index.sessions.iter().filter(|it| it.source.is_live()).collect();
    for (number, session) in sessions.iter().enumerate() {
        let places = check_copies(session, verdict);
        check_gaps(session, &places, index, verdict);
        for other in sessions[..number].iter().filter(|other| other.source == session.source) {
            check_one_order(session, &places, other, index, verdict);
        }
    }
}

/// Whether a subscriber has neither got a confirmed message nor heard of a gap in its place.
pub fn is_owed_more(records: &[Record]) -> bool {
    let mut verdict = Verdict::default();
    check(&Index::new(records), &mut verdict);
    verdict.has(Kind::SilentLoss)
}

/// Where each message came among a session's records.
type Places<'a> = BTreeMap<&'a Id, usize>;

fn check_copies<'a>(session: &Session<'a>, verdict: &mut Verdict) -> Places<'a> {
    let (mut order, mut places) = (Order::default(), Places::new());
    for (place, record) in session.records.iter().enumerate() {
        let Event::Received { id, .. } = &record.event else { continue };
        let detail = || format!("{} got {id} at {}", session.consumer, time(record.at_us));
        if *places.entry(id).or_insert(place) != place {
            verdict.add(Kind::DoubleCopy, detail());
        } else if let Some(later) = order.overtaken_by(id) {
            verdict.add(Kind::Reordered, format!("{}, after {later}", detail()));
        }
    }
    places
}

fn check_gaps(session: &Session, places: &Places, index: &Index, verdict: &mut Verdict) {
    let is_gap = |record: &&Record| matches!(record.event, Event::Gap { .. });
    let last_gap_us = session.records.iter().copied().rfind(is_gap).map(|gap| gap.at_us);
    let mut has_gap_between = HashMap::new();
    for (id, message) in index.confirmed(&session.source.destination, session.subscribed_us) {
        if places.contains_key(id) {
            continue;
        }
        let of_producer = |(other, place): (&&Id, &usize)| (other.0 == id.0).then_some(*place);
        let before = places.range::<&Id, _>(..id).next_back().and_then(of_producer);
        let after = places.range::<&Id, _>(id..).next().and_then(of_producer);
        let is_covered = if message.transient {
            // Its producer may have moved on to another broker before anybody missed the first.
            session.has_left_early || last_gap_us > Some(message.sent_us)
        } else {
            let between = before.unwrap_or(0)..after.unwrap_or(session.records.len());
            let search =
                || session.records.get(between.clone()).is_none_or(|it| it.iter().any(is_gap));
            after.is_none() && session.has_left_early
                || *has_gap_between.entry(between.clone()).or_insert_with(search)
        };
        if !is_covered {
            let (consumer, sent) = (session.consumer, time(message.sent_us));
            verdict.add(Kind::SilentLoss, format!("{consumer} missed {id}, sent at {sent}"));
        }
    }
}

/// A home fans its persistent messages out in one order, whoever sent them.
fn check_one_order(
    session: &Session,
    places: &Places,
    other: &Session,
    index: &Index,
    verdict: &mut Verdict,
) {
    let is_persistent = |id: &&Id| index.messages.get(id).is_some_and(|it| !it.transient);
    let shared = other.deliveries().map(|(_, id, _)| id).filter(is_persistent);
    let shared: Vec<_> = shared.filter_map(|id| Some((id, places.get(id)?))).collect();
    for pair in shared.windows(2) {
        if let [(first, place), (second, next_place)] = pair
            && first.0 != second.0
            && place > next_place
        {
            let (one, another) = (other.consumer, session.consumer);
            let detail = format!("{one} got {first} before {second}, and {another} after it");
            verdict.add(Kind::Reordered, detail);
        }
    }
}
