//! What a home tells the operator of its part in a move.

use spanmq_api::internal::v1::{Holdings, QueueCreated, QueueRole, Stranded};

use crate::{Home, state::Queue};

const MAX_EXAMPLES: usize = 3;

impl Home {
    /// `None` until the home has caught up with its policy.
    pub fn holdings(&self) -> Option<Holdings> {
        let ownership = &self.state.ownership;
        let is_finished = ownership.pending.is_empty()
            && ownership.behind.is_empty()
            && self.log.committed() >= self.moves.logged;
        let is_stranded = |queue: &Queue| {
            let home = || self.policy.home_of_all(&queue.pattern);
            queue.desk.custody.is_some()
                && (queue.role() == QueueRole::Durable || !queue.backlog.live.is_empty())
                && !home()
                    .is_ok_and(|it| it == self.policy.me || self.is_pending(self.policy.me, it))
        };
        let would_span = |queue: &Queue| {
            let next = self.policy.next.as_ref().filter(|_| queue.desk.custody.is_none());
            next.is_some_and(|next| next.to.home_of_all(&queue.pattern).is_err())
        };
        self.moves.has_followed.then(|| Holdings {
            finished: if is_finished { self.policy.generation() } else { 0 },
            departing: self.departing(),
            stranded: self.some_queues(is_stranded),
            spanning: self.some_queues(would_span),
            drained: self.is_drained(),
            outbox_bytes: if self.policy.is_closing || !ownership.behind.is_empty() {
                self.outbox_bytes()
            } else {
                0
            },
        })
    }

    /// Whether [`Self::holdings`] will stay as they are until the next policy.
    pub fn is_at_rest(&self) -> bool {
        let policy = &self.policy;
        policy.next.is_none()
            && !policy.is_closing
            && policy.homes.said.handovers.is_empty()
            && self.moves.has_followed
            && self.log.committed() >= self.moves.logged
    }

    fn some_queues(&self, chosen: impl Fn(&Queue) -> bool) -> Option<Stranded> {
        let mut all = self.state.queues.values().filter(|queue| queue.is_named() && chosen(queue));
        let example = |it: &Queue| QueueCreated { selector: String::new(), ..it.created.clone() };
        let examples: Vec<_> = all.by_ref().take(MAX_EXAMPLES).map(example).collect();
        let count = (examples.len() + all.count()) as u64;
        (count > 0).then_some(Stranded { count, examples })
    }
}
