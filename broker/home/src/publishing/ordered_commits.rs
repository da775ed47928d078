//! Holds back the answer to a commit until its messages have left the outbox.
//!
//! With partitions, one client's commits are decided by different homes. A later commit's message
//! would otherwise pass one that still waits in another home's outbox.

use std::collections::BTreeSet;

use spanmq_api::{
    Destination, Error, Reason,
    internal::v1::{Transaction, to_relay::Answer},
    partitions::assign,
};

use crate::{context::Context, outbox, placement::queue_of, request::Route};

const MAX_HELD: usize = 16_384;

struct Held {
    route: Route,
    answer: Answer,
    /// The offset that each outbox must get past.
    ends: Vec<(Destination, u64)>,
}

#[derive(Default)]
pub struct OrderedCommits {
    held: Vec<Held>,
    /// An outbox has had a confirm since they were last looked at.
    pub has_news: bool,
}

/// The names under which a commit stores messages that its client's next commit could pass. Those
/// are all of them if it reads partitions, and the partitions among them if it has no tokens.
pub fn awaited(cx: &Context, it: &Transaction) -> Vec<Destination> {
    let mut queues = it.acknowledged.iter().filter_map(|range| queue_of(cx, range));
    let reads_partitions = queues.any(|id| cx.state.queues[&id].pattern.partition().is_some());
    let mut names = Vec::new();
    for batch in it.batches.iter().filter(|_| reads_partitions || it.acknowledged.is_empty()) {
        let Ok(to) = batch.destination.parse::<Destination>() else { continue };
        match cx.policy.partitions(&to) {
            1 => names.extend(reads_partitions.then_some(to)),
            count => {
                let indexes = BTreeSet::from_iter(assign(&batch.packed, &to, count, it.spread));
                names.extend(indexes.into_iter().map(|index| to.with_partition(index, count)));
            }
        }
    }
    names
}

impl OrderedCommits {
    /// Answers a commit, or its repeat, once all that these outboxes hold now has been stored.
    pub fn answer(&mut self, cx: &mut Context, route: Route, answer: Answer, to: Vec<Destination>) {
        let end = |to: Destination| outbox::waiting(cx, &to).map(|waiting| (to, waiting.end()));
        let ends = Vec::from_iter(to.into_iter().filter_map(end));
        if ends.is_empty() || matches!(answer, Answer::Refusal(_)) {
            cx.answer(route, answer);
        } else if self.held.len() < MAX_HELD {
            self.held.push(Held { route, answer, ends });
        } else {
            let message =
                format!("the commit's messages wait for {}; repeat it", ends[0].0.title());
            cx.refuse(route, Error::new(Reason::OutcomeUnknown, message));
        }
    }

    pub fn advance(&mut self, cx: &mut Context) {
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        let has_passed = |(to, end): &(Destination, u64)| {
            outbox::waiting(cx, to).is_none_or(|waiting| waiting.first(0..*end).is_none())
        };
        let due = Vec::from_iter(self.held.extract_if(.., |it| it.ends.iter().all(has_passed)));
        due.into_iter().for_each(|it| cx.answer(it.route, it.answer));
    }

    pub fn closed(&mut self, peer: u32) {
        self.held.retain(|it| it.route.peer != peer);
    }
}
