//! P1, P3 and P5, for live subscribers.

use std::collections::{BTreeMap, HashMap};

use crate::{
    history::{Event, Id, Record},
    index::{Index, Order, Session},
    verdict::{Kind, Verdict, time},
};

pub(super) fn check(index: &Index, verdict: &mut Verdict) {
    let sessions: Vec<_> = index.sessions.iter().filter(|it| it.source.is_live()).collect();
    for (number, session) in sessions.iter().enumerate() {
        let places = check_copies(session, verdict);
        if !session.records.iter().any(|it| matches!(it.event, Event::HearsNoGaps { .. })) {
            check_gaps(session, &places, index, verdict);
        }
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
    let last_gap_us = |records: &[&Record]| {
        records.iter().rfind(|it| matches!(it.event, Event::Gap { .. })).map(|gap| gap.at_us)
    };
    let (last_of_all_us, mut gaps_between) = (last_gap_us(&session.records), HashMap::new());
    for (id, message) in index.confirmed(session.source, session.subscribed_us) {
        if places.contains_key(id) || !session.selects(message) {
            continue;
        }
        let of_producer = |(other, place): (&&Id, &usize)| (other.0 == id.0).then_some(*place);
        let before = places.range::<&Id, _>(..id).next_back().and_then(of_producer);
        let after = places.range::<&Id, _>(id..).next().and_then(of_producer);
        let is_covered = if message.has_one_path && !session.began_apart {
            let between = before.unwrap_or(0)..after.unwrap_or(session.records.len());
            let search =
                || session.records.get(between.clone()).map_or(Some(u64::MAX), last_gap_us);
            let gap_us = *gaps_between.entry(between.clone()).or_insert_with(search);
            // A persistent message may be sent, and resent, long before it is fanned out.
            let due_us = if message.transient { message.sent_us } else { 0 };
            after.is_none() && session.has_left_early || gap_us >= Some(due_us)
        } else {
            session.has_left_early || last_of_all_us > Some(message.sent_us)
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
    let is_persistent =
        |id: &&Id| index.messages.get(id).is_some_and(|it| !it.transient && it.has_one_path);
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
