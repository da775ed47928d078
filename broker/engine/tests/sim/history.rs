//! What a simulation's clients saw, for the model of the promises to judge.

use spanmq_api::{
    message_id,
    v1::{Action, DeliveryBatch},
};
use spanmq_model::{
    Colour, Event, Id, Record, Settling, Stamp, Verdict, check_safety, exact::Rule,
};

#[derive(Default)]
pub struct History(pub Vec<Record>);

impl History {
    /// The microseconds only keep the events of one millisecond in order.
    pub fn record(&mut self, now_ms: u64, event: Event) {
        self.0.push(Record { at_us: self.now_us(now_ms), event });
    }

    pub fn now_us(&self, now_ms: u64) -> u64 {
        self.0.last().map_or(0, |last| last.at_us + 1).max(now_ms * 1_000)
    }

    /// By the rules that always hold, and by these.
    pub fn verdict(&self, exact: &[Rule]) -> Verdict {
        let mut verdict = check_safety(&self.0);
        exact.iter().for_each(|rule| rule(&self.0, &mut verdict));
        verdict
    }

    #[track_caller]
    pub fn check(&self, exact: &[Rule]) {
        let verdict = self.verdict(exact);
        assert!(verdict.is_clean(), "a promise was broken:\n{verdict}");
    }

    /// Notes that a producer's messages, the earlier ones too, no longer all take one path.
    pub fn reroute(&mut self, producer: usize) {
        let name = id(producer, 0).0;
        for record in &mut self.0 {
            if let Event::Sent { id, has_one_path, .. } = &mut record.event {
                *has_one_path &= id.0 != name;
            }
        }
    }
}

pub fn id(producer: usize, number: u64) -> Id {
    Id(format!("p{producer}"), number)
}

/// The model's name for a message's header `n`, which is its number modulo 3.
pub fn colour(number: u64) -> Colour {
    [Colour::Red, Colour::Blue, Colour::Grey][(number % 3) as usize]
}

/// Of the message at this index of a batch.
pub fn stamp(batch: &DeliveryBatch, index: u64) -> Option<Stamp> {
    let (tokens, message_id) =
        (batch.tokens?, message_id(batch.series, batch.first_sequence + index));
    Some(Stamp { message_id, offset: tokens.first_offset + index, lease: tokens.lease })
}

pub fn settling(action: Action) -> Settling {
    match action {
        Action::Ack => Settling::Ack,
        Action::Reject => Settling::Reject,
        _ => Settling::Nack,
    }
}
