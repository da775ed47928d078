//! The Events of a network.

use kube::runtime::events::{Event, EventType};
use spanmq_control::manifest::printable;
use xxhash_rust::xxh3::xxh3_64;

use super::{Problem, SiteState, Status};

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
    let (normal, warning) = (EventType::Normal, EventType::Warning);
    for (kind, type_) in [("Ready", normal), ("Degraded", warning), ("Attached", normal)] {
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
    // One event for all the sites that have changed alike, as a hub's failure takes many with it.
    for (state, sites) in new.sites_changed_since(old) {
        let (type_, reason, what) = match state {
            SiteState::NotInvited => {
                (EventType::Normal, "SiteNotInvited", "in need of an invitation")
            }
            SiteState::Invited => (EventType::Normal, "SiteInvited", "invited"),
            SiteState::Attached => (EventType::Normal, "SiteAttached", "attached"),
            SiteState::Away => (EventType::Warning, "SiteAway", "not heard"),
            SiteState::Removed => (EventType::Normal, "SiteRemoved", "removed, and shut out"),
        };
        let note = printable(&format!("{what}: {}", sites.join(", ")));
        let action = format!("Sites{:x}", xxh3_64(note.as_bytes()));
        events.push(Event { action, ..event(type_, reason, note) });
    }
    let is_told = |it: &&Problem| old.problems.contains(it) || it.reason.starts_with("Site");
    for problem in new.problems.iter().filter(|it| !is_told(it)) {
        let action = format!("Problem{:x}", xxh3_64(problem.message.as_bytes()));
        events.push(Event {
            action,
            ..event(EventType::Warning, &problem.reason, problem.message.clone())
        });
    }
    events
}
