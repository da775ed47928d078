//! P2: only what was published to a destination comes out of it.

use crate::{
    history::{Event, Id, Outcome, Record},
    index::Index,
    verdict::{Kind, Verdict},
};

pub fn check(records: &[Record], index: &Index, verdict: &mut Verdict) {
    let mut check_one = |id: &Id, came_from: &str, covered: &[&str]| {
        let why = match index.messages.get(id) {
            None => "was never sent",
            Some(message) if !covered.contains(&message.destination) => "was sent elsewhere",
            Some(message) if message.outcome == Outcome::Refused => "was refused",
            Some(_) => return,
        };
        verdict.add(Kind::Phantom, format!("{id} came out of {came_from}, and {why}"));
    };
    for session in &index.sessions {
        let covered = index.covered_by(session.source);
        session
            .deliveries()
            .for_each(|(_, id, _)| check_one(id, &session.source.destination, &covered));
    }
    for record in records {
        if let Event::Found { destination, id } | Event::Dead { destination, id, .. } =
            &record.event
        {
            check_one(id, destination, &[destination]);
        }
    }
}
