//! What a home holds that no client could reach under a plan.

use spanmq_api::internal::v1::{QueueCreated, QueueRole, Stranded};

use super::{Home, Policy, state::Queue};
use crate::store::Log;

const MAX_EXAMPLES: usize = 3;
/// A busy queue is often empty for a moment, and would fill again before the next plan came.
const QUIET_MS: u64 = 2_000;

impl<L: Log> Home<L> {
    /// What `proposal` would strand, or with none, what the plan in force has.
    pub fn stranded(&self, proposal: Option<&Policy>, now_ms: u64) -> Stranded {
        let is_stranded = |queue: &&Queue| match proposal {
            None => is_homeless(queue, &self.policy),
            Some(next) if next.brokers().all(|broker| broker != next.me) => true,
            Some(next) if queue.role() == QueueRole::Outbox => {
                self.policy.outbox_bytes.is_some() && next.outbox_bytes.is_none()
            }
            Some(next) => is_homeless(queue, next) && !is_homeless(queue, &self.policy),
        };
        let matters = |queue: &&Queue| {
            let is_busy = queue.desk.stored_at_ms.is_some_and(|at| now_ms < at + QUIET_MS);
            queue.role() == QueueRole::Durable
                || !queue.backlog.live.is_empty()
                || is_busy && proposal.is_some()
        };
        let mut all = self.state.queues.values().filter(matters).filter(is_stranded);
        let example = |it: &Queue| QueueCreated { selector: String::new(), ..it.created.clone() };
        let examples: Vec<_> = all.by_ref().take(MAX_EXAMPLES).map(example).collect();
        Stranded { count: (examples.len() + all.count()) as u64, examples }
    }
}

/// Outboxes and delayed messages go out from wherever they are.
fn is_homeless(queue: &Queue, policy: &Policy) -> bool {
    matches!(queue.role(), QueueRole::Queue | QueueRole::Durable)
        && policy.home_of_all(&queue.pattern) != Ok(policy.me)
}
