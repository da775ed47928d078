//! Passes the messages of a displaced queue to the one that has its name. It is a share of a durable
//! subscription, or it was stranded.

use spanmq_api::internal::v1::{Failed, record::Change};
use spanmq_store::{Room, StoreResult};

use crate::{
    context::{Context, RECHECK_MS, Timer},
    delivery::Delivery,
    messages,
    offsets::{EVERYTHING, Span, length, runs_by, saved_span},
    outbox,
    placement::is_changing_hands,
    queues,
    state::{MAX_RUN, Queue},
};

/// Whether a queue is to be merged now. It waits while the one that has its name is stopped for a
/// handover, and will then be served here.
pub fn is_due(cx: &Context, queue: &Queue) -> bool {
    queue.created.displaced
        && !(is_changing_hands(cx, &queue.pattern)
            && cx.policy.homes_of(&queue.pattern).contains(&cx.policy.me))
}

pub fn merge_displaced(cx: &mut Context, delivery: &mut Delivery, id: u32) -> StoreResult {
    if !is_due(cx, &cx.state.queues[&id]) {
        return Ok(());
    }
    let ((role, pattern, durable), created) = (cx.queue(id).name(), cx.queue(id).created.clone());
    while let Some(run) = cx.queue(id).backlog.live.first_run(EVERYTHING, MAX_RUN) {
        if cx.work.left() == 0
            || cx.log.room(0) != Room::Enough
            || !messages::fetch(cx, id, run.start)
        {
            cx.wake_in(Timer::Queue(id), RECHECK_MS);
            return Ok(());
        }
        let named = cx.state.find(role, &pattern, &durable);
        let named = named.unwrap_or_else(|| queues::create(cx, created.clone()));
        let (batch, run) = messages::read(cx, id, run)?;
        for (run, history) in histories(cx.queue(id), run.clone()) {
            let start = cx.state.streams.end(cx.state.queues[&named].stream());
            match history {
                None => messages::append(cx, &[named], batch.part(&run)),
                Some(_) => messages::append_as_seen(cx, named, batch.part(&run)),
            }
            if let Some((failures, suspect)) = history.filter(|it| *it != (0, false)) {
                let span = saved_span(&(start..start + length(&run)));
                let failed = Failed { queue: named, span, failures, due_ms: 0, suspect };
                cx.record(Change::Failed(failed));
            }
        }
        messages::remove(cx, id, &run, batch.bytes(&run));
        cx.work.add(length(&run));
    }
    delivery.delete(cx, id);
    if cx.merging.remove(&id) {
        cx.merged_at = cx.log.appended();
        outbox::wake_all(cx);
    }
    Ok(())
}

/// For messages that may have been delivered: how often they have failed, and whether they are
/// suspects.
fn histories(queue: &Queue, span: Span) -> Vec<(Span, Option<(u32, bool)>)> {
    let Queue { backlog, marked_below, .. } = queue;
    let history = |at| (at < *marked_below).then(|| (backlog.failures(at), backlog.is_suspect(at)));
    runs_by(span, history).collect()
}
