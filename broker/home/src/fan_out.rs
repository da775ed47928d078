//! Gives logged topic messages to the live subscribers, so that a restart loses none in silence.

use spanmq_api::{
    internal::v1::{Informed, record::Change},
    limits::REPLY_KEEP_MS,
};
use spanmq_store::StoreResult;

use crate::{
    batch::{IndexedBatch, MessageInfo},
    context::{Context, RECHECK_MS, Timer},
    effects::{Effect, Output, TopicEffect},
    messages,
    offsets::{Offsets, Span, length, runs_by},
    placement::serves,
    retained,
};

/// Keeps the log's list of the brokers that know every topic that this one fans out to, and sets
/// `logged_at` to how many records must commit for a new list to count.
///
/// Must run between a topic message's record and the end of its group, which a checkpoint ends too.
/// A crash after the commit loses the fan-out, and a resend is only confirmed.
pub fn log_informed(cx: &mut Context, out: &mut dyn Output, logged_at: &mut u64) {
    cx.effects.new_topics.drain(..).for_each(|topic| out.expect_fan_out(&topic));
    if let Some(brokers) = out.informed().filter(|brokers| *brokers != cx.state.informed) {
        cx.record(Change::Informed(Informed { brokers: brokers.to_vec() }));
        *logged_at = cx.log.appended();
    }
}

/// Fans messages out once the log has committed, but for those that have expired. Delayed ones go
/// only if they are due. `kept` has the offsets of those that this home keeps for somebody.
pub fn send(cx: &mut Context, batch: &IndexedBatch, span: Span, are_due: bool, kept: &Offsets) {
    let wall_ms = cx.wall_ms();
    let goes = |info: &MessageInfo| (are_due || info.due_ms == 0) && wall_ms < info.expires_ms;
    for (run, _) in runs_by(span, |at| goes(batch.info(at))).filter(|(_, goes)| *goes) {
        let places = kept.runs(run.clone()).map(|it| it.start - run.start..it.end - run.start);
        let effect = TopicEffect::FanOut(batch.publication(&run), places.collect());
        cx.after_commit(Effect::OnTopic(batch.destination.clone(), effect));
    }
}

/// Fans out the delayed messages of a schedule that are due, at most once.
pub fn send_due(cx: &mut Context, id: u32) -> StoreResult {
    while let Some(due) = cx.queue(id).backlog.candidates(None)
        && !cx.must_pause(id)
        && messages::fetch(cx, id, due.start)
    {
        let (batch, run) = messages::read(cx, id, due)?;
        if !cx.effects.can_fan_out_more(&batch.destination, cx.memory.storing_bytes) {
            cx.wake_in(Timer::Queue(id), RECHECK_MS);
            break;
        }
        cx.work.add(length(&run));
        messages::remove(cx, id, &run, batch.bytes(&run));
        cx.dirty.insert(id);
        // It is retained from now on, so that a reader does not get it early.
        let store = serves(cx, &batch.destination)
            .then(|| retained::store_for(cx, &batch.destination))
            .flatten();
        if let Some(store) = store {
            retained::append(cx, store, &[], batch.part(&run));
        }
        let subscriptions = cx.state.subscriptions(&batch.destination);
        let is_kept = |at: &u64| {
            store.is_some() || subscriptions.iter().any(|id| cx.state.queues[id].wants(&batch, *at))
        };
        let kept = run.clone().filter(is_kept).map(|at| at..at + 1).collect();
        send(cx, &batch, run, true, &kept);
    }
    Ok(())
}

/// Whether a requester may still wait for a reply that the last run logged and never fanned out.
pub fn may_owe_replies(cx: &Context) -> bool {
    cx.now_ms < cx.started_at_ms + REPLY_KEEP_MS
}

/// Fans out resent replies again after a restart. The requester's broker drops those it has had.
pub fn repeat_replies(cx: &mut Context, batch: &IndexedBatch, span: Span) {
    let to = &batch.destination;
    if to.reply_address().is_some() && may_owe_replies(cx) && serves(cx, to) {
        // A reply with an idempotency key may never have been meant to go out.
        let runs = runs_by(span, |offset| batch.info(offset).idempotent);
        runs.filter(|(_, has_key)| !has_key)
            .for_each(|(run, _)| send(cx, batch, run, false, &Offsets::default()));
    }
}
