//! What a change of homes does with a queue, or with one home's part of a durable subscription.

use std::{collections::BTreeSet, sync::Arc};

use spanmq_api::{Destination, Pattern};

use crate::policy::HomeChange;

pub enum Fate {
    Stays,
    /// It goes to this broker whole, with its consumers and their tokens.
    Moves(u32),
    Divided(Division),
}

/// Each message goes with its topic, and joins the part that the topic's new home has.
pub struct Division {
    change: Arc<HomeChange>,
    me: u32,
    pub targets: BTreeSet<u32>,
    /// This home keeps some of the topics.
    pub keeps_some: bool,
}

pub fn fate(change: &Arc<HomeChange>, me: u32, pattern: &Pattern) -> Fate {
    let spread = change.spread(pattern);
    let own = spread.handovers.iter().filter(|it| it.source == me);
    let mut targets = BTreeSet::from_iter(own.map(|it| it.target));
    let keeps_some = spread.to.contains(&me);
    let is_stranded = targets.is_empty() && !keeps_some;
    if is_stranded {
        targets.clone_from(&spread.to);
    }
    let has_no_other_part = |target| {
        !spread.from.contains(&target)
            && spread.handovers.iter().all(|it| it.target != target || it.source == me)
    };
    match targets.first().copied() {
        None => Fate::Stays,
        Some(to) if !keeps_some && targets.len() == 1 && (is_stranded || has_no_other_part(to)) => {
            Fate::Moves(to)
        }
        Some(_) => Fate::Divided(Division { change: change.clone(), me, targets, keeps_some }),
    }
}

impl Division {
    /// The broker that is to have the messages of a topic, unless they stay here.
    pub fn target_of(&self, topic: &Destination) -> Option<u32> {
        let home = Some(self.change.to.home_of(topic)).filter(|it| self.targets.contains(it));
        match self.keeps_some {
            true => home.filter(|_| self.change.from.home_of(topic) == self.me),
            // A move that went on without its target has left messages of other homes' topics.
            false => home.or(self.targets.first().copied()),
        }
    }
}
