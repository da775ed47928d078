//! What a home tells the operator of its part in a move.

use spanmq_api::internal::v1::{Holdings, Ownership, QueueCreated, Stranded};

use super::Moves;
use crate::{context::Context, outbox, placement::is_pending, policy::Policy, state::Queue};

const MAX_EXAMPLES: usize = 3;

impl Moves {
    pub fn holdings(&self, cx: &Context) -> Option<Holdings> {
        let (policy, Ownership { pending, behind, .. }) = (&cx.policy, &cx.state.ownership);
        let is_over = pending.is_empty() && behind.is_empty() && self.ownership.is_committed(cx);
        let has_home = |queue: &Queue| {
            let home = policy.home_of_all(&queue.pattern);
            home.is_ok_and(|home| home == policy.me || is_pending(cx, policy.me, home))
        };
        let would_span = |queue: &Queue| {
            let next = policy.next.as_ref().filter(|_| !queue.is_stopped());
            next.is_some_and(|next| next.to.home_of_all(&queue.pattern).is_err())
        };
        let waits_for_outbox = policy.is_closing || !behind.is_empty();
        self.follows_plan.then(|| Holdings {
            finished: if is_over { policy.generation() } else { 0 },
            departing: self.departures.describe(cx),
            stranded: some_queues(cx, |it| it.is_stopped() && it.has_content() && !has_home(it)),
            spanning: some_queues(cx, would_span),
            drained: self.is_drained(cx),
            outbox_bytes: if waits_for_outbox { outbox::total_bytes(cx) } else { 0 },
        })
    }

    pub fn is_at_rest(&self, cx: &Context) -> bool {
        let Policy { next, is_closing, homes, .. } = &cx.policy;
        let is_moving = next.is_some() || *is_closing || !homes.said.handovers.is_empty();
        !is_moving && self.follows_plan && self.ownership.is_committed(cx)
    }

    /// Whether a broker that is closing has passed on all that it must.
    fn is_drained(&self, cx: &Context) -> bool {
        let has_records = |home| self.departures.by_target.get(&home).is_some_and(|it| it.is_done);
        self.closing.successors(cx).is_some_and(|homes| homes.into_iter().all(has_records))
            && !(cx.policy.is_leaving && cx.state.queues.values().any(Queue::has_content))
    }
}

/// Counts the chosen queues, and gives a few of them.
fn some_queues(cx: &Context, chosen: impl Fn(&Queue) -> bool) -> Option<Stranded> {
    let mut all = cx.state.queues.values().filter(|queue| queue.is_named() && chosen(queue));
    let example = |it: &Queue| QueueCreated { selector: String::new(), ..it.created.clone() };
    let examples: Vec<_> = all.by_ref().take(MAX_EXAMPLES).map(example).collect();
    let count = (examples.len() + all.count()) as u64;
    (count > 0).then_some(Stranded { count, examples })
}
