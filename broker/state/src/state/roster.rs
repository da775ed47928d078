//! The consumers that may hold a queue's messages, as far as the log has them all.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{self as saved, Marked};

/// It is whole only for one boot. Another may have been of a release that kept none.
pub struct Roster {
    pub boot: u64,
    pub consumers: BTreeSet<u64>,
}

impl Roster {
    pub fn restore(saved: saved::Roster) -> Option<Box<Self>> {
        let (boot, consumers) = (saved.boot, saved.consumers.into_iter().collect());
        (boot > 0).then(|| Self { boot, consumers }.into())
    }

    pub fn save(&self) -> saved::Roster {
        saved::Roster { boot: self.boot, consumers: self.consumers.iter().copied().collect() }
    }

    /// Takes what a record says of it.
    pub fn change(roster: &mut Option<Box<Self>>, marked: &mut Marked) {
        if let Some(new) = marked.roster.take() {
            *roster = Self::restore(*new);
        }
        if let Some(roster) = roster {
            roster.consumers.extend(marked.joined);
            marked.left.iter().for_each(|left| _ = roster.consumers.remove(left));
        }
    }
}
