//! P1, where there is no fault: one crossing of each bridge on the way, and no other.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    history::{Event, Probe, Record},
    verdict::{Kind, Verdict},
};

pub(super) fn check(records: &[Record], verdict: &mut Verdict) {
    for record in records {
        match &record.event {
            Event::Probed { probe } => check_probe(probe, verdict),
            Event::Duplicates { broker, count: count @ 1.. } => {
                verdict.add(Kind::DuplicatesCounted, format!("broker {broker} dropped {count}"));
            }
            _ => {}
        }
    }
}

fn check_probe(probe: &Probe, verdict: &mut Verdict) {
    let Probe { publisher, home, subscribers, publications, crossings } = probe;
    // Where the fan-out starts.
    let root = home.as_ref().unwrap_or(publisher).as_str();
    let mut parents = BTreeMap::new();
    let mut frontier = vec![root];
    while let Some(near) = frontier.pop() {
        for (_, far, _) in crossings.iter().filter(|(from, to, _)| from == near && to != root) {
            if !parents.contains_key(far.as_str()) {
                parents.insert(far.as_str(), near);
                frontier.push(far);
            }
        }
    }
    if crossings.len() != 2 * parents.len() {
        return verdict.add(Kind::Misrouted, format!("the bridges are no tree: {crossings:?}"));
    }

    let way_to_root = |broker: &str| {
        let step = |broker: &str| parents.get_key_value(broker).map(|(far, near)| (*far, *near));
        std::iter::successors(step(broker), move |(_, near)| step(near))
    };
    let outward = subscribers.iter().flat_map(|it| way_to_root(it)).map(|(far, near)| (near, far));
    let on_the_way: BTreeSet<_> = way_to_root(publisher).chain(outward).collect();
    for (from, to, count) in crossings {
        let due =
            if on_the_way.contains(&(from.as_str(), to.as_str())) { *publications } else { 0 };
        if *count != due {
            let detail = format!("{count} messages went from {from} to {to}, and {due} were due");
            verdict.add(Kind::Misrouted, detail);
        }
    }
}
