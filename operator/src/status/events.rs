//! The Events of a network.

use kube::runtime::events::{Event, EventType};
use xxhash_rust::xxh3::xxh3_64;

use super::Status;

/// What is worth telling of the step from one status to the next.
pub fn events(old: &Status, new: &Status) -> Vec<Event> {
    // The recorder folds events with one reason and action into the first, and drops their notes.
    let event = |type_, reason: &str, note: String| Event {
        type_,
        reason: reason.into(),
        note: Some(note),
        action: format!("Generation{}Epoch{}", new.observed_generation, new.epoch),
        secondary: None,
    };
    let mut events = Vec::new();
    if new.epoch != old.epoch {
        let note = format!("epoch {}, with default home {}", new.epoch, new.default_home);
        events.push(event(EventType::Normal, "Planned", note));
    }
    if let Some((reason, note)) = new.certificates.event_since(&old.certificates) {
        events.push(event(EventType::Normal, reason, note.into()));
    }
    for (kind, type_) in [("Ready", EventType::Normal), ("Degraded", EventType::Warning)] {
        let [before, after] =
            [old, new].map(|status| status.condition(kind).filter(|it| it.status == "True"));
        if let Some(after) = after
            && before.is_none_or(|before| {
                (&before.reason, before.observed_generation)
                    != (&after.reason, after.observed_generation)
            })
        {
            events.push(event(type_, &after.reason, after.message.clone()));
        }
    }
    for problem in new.problems.iter().filter(|it| !old.problems.contains(it)) {
        let action = format!("Problem{:x}", xxh3_64(problem.message.as_bytes()));
        events.push(Event {
            action,
            ..event(EventType::Warning, &problem.reason, problem.message.clone())
        });
    }
    events
}
