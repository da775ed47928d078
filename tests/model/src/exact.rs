//! Rules that need what only the simulator knows. Its clients see the brokers' own clock and tokens,
//! and it can read a home's disk. Each rule says what else it takes for granted.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::{
    history::{Event, Id, Outcome, Record, Settling, Source, Stamp, Work},
    index::Index,
    stored::check_contents,
    verdict::{Kind, Verdict, time},
};

pub type Rule = fn(&[Record], &mut Verdict);

/// The events of each consumer of a queue or a durable subscription, with its source, in order.
fn by_source(records: &[Record]) -> impl Iterator<Item = (&Source, &Record)> {
    let mut sources = HashMap::new();
    records.iter().filter_map(move |record| match &record.event {
        Event::Subscribed { consumer, source, .. } => {
            sources.insert(consumer, source);
            None
        }
        Event::Received { consumer, .. } | Event::Settled { consumer, .. } => {
            Some((*sources.get(consumer)?, record)).filter(|(source, _)| !source.is_live())
        }
        Event::Inspected { source, .. } => Some((source, record)),
        _ => None,
    })
}

fn confirmed_acknowledgement(event: &Event) -> Option<&Id> {
    match event {
        Event::Settled {
            id,
            how: Settling::Ack | Settling::Commit,
            outcome: Outcome::Confirmed,
            ..
        } => Some(id),
        _ => None,
    }
}

/// P2, P3 and P4: a message has one ID and one place, behind its producer's earlier ones, and each
/// delivery has a token of its own. Nothing may have been redriven.
pub fn stored_once_and_in_order(records: &[Record], verdict: &mut Verdict) {
    let (mut firsts, mut tokens) = (BTreeMap::<_, &Stamp>::new(), BTreeSet::new());
    for (source, record) in by_source(records) {
        let Event::Received { id, stamp: Some(stamp), .. } = &record.event else { continue };
        let first = firsts.entry((source, id)).or_insert(stamp);
        if (first.offset, &first.message_id) != (stamp.offset, &stamp.message_id) {
            verdict.add(Kind::StoredTwice, format!("{id}, in {source}"));
        }
        if !tokens.insert((source, id, stamp.lease, stamp.offset)) {
            verdict.add(Kind::TokenReused, format!("{id}, from {source}"));
        }
    }
    for ((before, earlier), (after, later)) in firsts.iter().zip(firsts.iter().skip(1)) {
        let ((source, id), (next_source, next)) = (before, after);
        if (source, &id.0) == (next_source, &next.0) && earlier.offset >= later.offset {
            verdict.add(Kind::Reordered, format!("{source} holds {next} before {id}"));
        }
    }
}

/// P3 and P4: a disk holds each producer's messages in order, and none that was acknowledged.
pub fn disks_are_right(records: &[Record], verdict: &mut Verdict) {
    let mut acknowledged = BTreeSet::new();
    for (source, record) in by_source(records) {
        acknowledged.extend(confirmed_acknowledgement(&record.event).map(|id| (source, id)));
        let Event::Inspected { ids, .. } = &record.event else { continue };
        check_contents(&source.to_string(), &Vec::from_iter(ids), verdict);
        for id in ids.iter().filter(|id| acknowledged.contains(&(source, *id))) {
            verdict.add(Kind::Resurrected, format!("{id} is back in {source}"));
        }
    }
}

/// P4: nobody gets a message once anybody's acknowledgement of it is confirmed. Consumers must read
/// as soon as something is sent to them. Even so, a first delivery may still be on its way from a
/// home that the queue has left, and then comes after a redelivery.
pub fn acknowledgements_are_final(records: &[Record], verdict: &mut Verdict) {
    let (mut acknowledged, mut firsts) = (BTreeSet::new(), BTreeSet::new());
    for (source, record) in by_source(records) {
        acknowledged.extend(confirmed_acknowledgement(&record.event).map(|id| (source, id)));
        if let Event::Received { consumer, id, redelivered, .. } = &record.event
            && (*redelivered || !firsts.insert((source, id)))
            && acknowledged.contains(&(source, id))
        {
            let at = time(record.at_us);
            verdict.add(Kind::Resurrected, format!("{consumer} got {id} from {source} at {at}"));
        }
    }
}

/// No message comes even a millisecond before its delay is over.
pub fn delays_are_kept(records: &[Record], verdict: &mut Verdict) {
    let index = Index::new(records);
    for (record, id, _) in index.sessions.iter().flat_map(|session| session.deliveries()) {
        let due_ms = index.messages.get(id).map(|it| it.sent_us / 1_000 + it.options.delay_ms);
        if Some(record.at_us / 1_000) < due_ms {
            verdict.add(Kind::Early, format!("{id} came at {}", time(record.at_us)));
        }
    }
}

/// P8: a message is charged no more failures than its workers had with it. No worker may have been
/// cut off, since it could be so with the one message that it is about to get.
pub fn only_work_is_charged(records: &[Record], verdict: &mut Verdict) {
    let (mut failed, mut charged) = (HashMap::<_, u32>::new(), BTreeMap::<_, u32>::new());
    for record in records {
        match &record.event {
            Event::Worked { id, result: Work::Failed | Work::Crashed, .. } => {
                *failed.entry(id).or_default() += 1
            }
            Event::Received { id, failures, .. } => {
                let most = charged.entry(id).or_default();
                *most = (*most).max(*failures);
            }
            _ => {}
        }
    }
    for (id, charged) in charged.into_iter().filter(|(id, it)| it > failed.get(id).unwrap_or(&0)) {
        verdict.add(Kind::Overcharged, format!("{id} was charged {charged}"));
    }
}

/// The first exclusive consumer stays the active one. It may not have been cut off.
pub fn no_standby_takes_over(records: &[Record], verdict: &mut Verdict) {
    let (index, mut active) = (Index::new(records), HashSet::new());
    for session in index.sessions.iter().filter(|session| session.exclusive) {
        if !active.insert(session.source)
            && let Some((_, id, _)) = session.deliveries().next()
        {
            verdict.add(Kind::TwoActive, format!("the standby {} got {id}", session.consumer));
        }
    }
}
