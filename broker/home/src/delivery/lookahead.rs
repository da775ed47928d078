//! Which messages a request will have its queue read, so that they can be fetched before it runs.

use spanmq_api::{
    Destination, Kind,
    internal::v1::{Declare, QueueRole, WhenFull},
    span_of,
    v1::{Action, Settle, TokenRange},
};

use super::Delivery;
use crate::{context::Context, placement::queue_of, prefetch::Prefetch, queues};

impl Delivery {
    /// What tokens from before a restart would claim.
    pub fn read_to_claim(&self, cx: &Context, ranges: &[TokenRange], reads: &mut Prefetch) {
        for (id, range) in ranges.iter().filter_map(|it| Some((queue_of(cx, it)?, it))) {
            let unclaimed = &self.of(&cx.state.queues[&id]).unclaimed;
            if let Some(first) = unclaimed.first(span_of(range)) {
                reads.add(&cx.state, id, first..span_of(range).end, u64::MAX);
            }
        }
    }

    /// Those, and what may become a dead letter.
    pub fn read_to_settle(&self, cx: &Context, settle: &Settle, reads: &mut Prefetch) {
        self.read_to_claim(cx, &settle.ranges, reads);
        if matches!(settle.action(), Action::Nack | Action::Reject | Action::Abandon) {
            for (id, range) in settle.ranges.iter().filter_map(|it| Some((queue_of(cx, it)?, it))) {
                reads.add(&cx.state, id, span_of(range), u64::MAX);
            }
        }
    }

    /// What a consumer declares, and what its earlier process may be charged for.
    pub fn read_to_declare(&self, cx: &Context, declare: &Declare, reads: &mut Prefetch) {
        let Some(it) = &declare.subscribe else { return };
        self.read_to_claim(cx, &it.held, reads);
        if declare.is_first
            && let Ok(id) = queues::existing(cx, &it.destination, &it.durable)
            && let Some(earlier) = self.consumers.named(id, &it.consumer_id)
            && let Some(first) = self.of(&cx.state.queues[&id]).holds.of(earlier).next()
        {
            reads.add(&cx.state, id, first.span(), 1);
        }
    }

    /// The oldest messages, if they are to make room for so many bytes.
    pub fn read_to_store(
        &self,
        cx: &mut Context,
        to: &Destination,
        bytes: u64,
        reads: &mut Prefetch,
    ) {
        let settings = cx.policy.settings(to);
        if settings.when_full != WhenFull::DropOldest {
            return;
        }
        let queues = match to.kind() {
            Kind::Queue => Vec::from_iter(cx.state.find(QueueRole::Queue, &to.clone().into(), "")),
            Kind::Topic => cx.state.subscriptions(to),
        };
        for queue in queues.iter().map(|id| &cx.state.queues[id]) {
            let excess = (queue.backlog.bytes + bytes).saturating_sub(settings.max_bytes);
            let first = self.of(queue).first_unheld(&queue.backlog, 0..u64::MAX);
            if let Some(first) = first.filter(|_| excess > 0) {
                // The log has each message with a little more than its own bytes.
                reads.add(&cx.state, queue.id(), first.start..u64::MAX, 2 * excess);
            }
        }
    }
}
