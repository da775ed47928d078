//! Remembers the pulls that wait, for clients that forget theirs in a failover.

use spanmq_api::internal::v1::{Marked, record::Change, to_relay::Answer};

use super::{Delivery, queue::QueueDelivery};
use crate::{
    context::Context,
    request::{ConsumerId, Route},
};

/// For each queue. A pull past these waits like any other, and is not remembered.
const MAX_WAITS: usize = 10_000;
/// How long a pull is remembered while its consumer is away.
const KEPT_MS: u64 = 3_600_000;

fn log(cx: &mut Context, queue: u32, consumer: String, until_ms: u64) {
    let (below, waits) = (cx.queue(queue).marked_below, [(consumer, until_ms)].into());
    cx.record(Change::Marked(Marked { queue, below, waits, ..Marked::default() }));
}

impl QueueDelivery<'_> {
    /// Comes after a dispatch, so that a pull which is served at once is never logged.
    pub(super) fn note_waits(&mut self) {
        std::mem::take(&mut self.state.changed_pulls).into_iter().for_each(|id| self.note_wait(id));
    }

    pub(super) fn note_wait(&mut self, id: ConsumerId) {
        let consumer = &*self.consumers.get(id);
        let waiting =
            consumer.attachment.as_ref().filter(|it| it.sent_messages < it.demand.message_limit);
        let until_ms = waiting.map_or(0, |it| it.demand.waits_until_ms);
        let waits = &self.cx.queue(self.id).waits;
        let known_ms = waits.get(&consumer.name).map_or(0, |wait| wait.until_ms);
        if until_ms != known_ms && (known_ms != 0 || waits.len() < MAX_WAITS) {
            log(self.cx, self.id, consumer.name.clone(), until_ms);
        }
    }

    /// Tells a consumer that has just attached of the pull that it had.
    pub(super) fn tell_wait(&mut self, id: ConsumerId, route: Route) {
        let consumer = self.consumers.get(id);
        if let Some(wait) = self.cx.queue(self.id).waits.get_mut(&consumer.name) {
            wait.away_since_ms = None;
            let answer = Answer::WaitedUntilMs(wait.until_ms);
            self.cx.effects.tell(route, answer);
        }
        if consumer.attachment.as_ref().is_some_and(|it| it.demand.waits_until_ms != 0) {
            self.state.changed_pulls.insert(id);
        }
    }
}

impl Delivery {
    /// Forgets the pulls of consumers that have not come back.
    pub fn forget_old_waits(&self, cx: &mut Context) {
        let now_ms = cx.now_ms;
        for queue in cx.state.ids_where(|it| it.is_served() && !it.waits.is_empty()) {
            let mut gone = Vec::new();
            for (name, wait) in &mut cx.queue(queue).waits {
                let consumer = self.consumers.named(queue, name).and_then(|id| self.consumer(id));
                if consumer.is_none_or(|it| it.attachment.is_none())
                    && now_ms >= *wait.away_since_ms.get_or_insert(now_ms) + KEPT_MS
                {
                    gone.push(name.clone());
                }
            }
            gone.into_iter().for_each(|name| log(cx, queue, name, 0));
        }
    }
}
