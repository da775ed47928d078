//! Takes a target's share out of the durable subscriptions that a move divides.
//!
//! Only the messages say whose they are, so all of them are read. The handover stays pending until
//! that is done: the subscription is not served meanwhile, and a restart begins the sweep again.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::Alias;
use spanmq_store::StoreResult;

use super::aliases;
use crate::{
    context::{Context, RECHECK_MS, Timer},
    delivery::Delivery,
    messages,
    offsets::length,
    placement::{is_pending, origin_of, target_of, was_divided},
    state::{MAX_RUN, RESEND_MS},
    trace_step::TraceStep,
    work::STEP,
};

/// For each target that has taken over: the queues that are left, each with its next offset.
#[derive(Default)]
pub struct Sweeps(BTreeMap<u32, Vec<(u32, u64)>>);

fn shared_with(cx: &Context, target: u32) -> Vec<u32> {
    let shared = cx.divisions.iter().filter(|(_, it)| it.targets.contains(&target));
    shared.map(|(id, _)| *id).filter(|id| cx.state.queues.contains_key(id)).collect()
}

impl Sweeps {
    pub fn begin(&mut self, cx: &Context, target: u32) {
        let all = || shared_with(cx, target).into_iter().map(|id| (id, 0)).collect();
        self.0.entry(target).or_insert_with(all);
    }

    /// Does a slice of the work, and returns the targets for which all is done.
    pub fn advance(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult<Vec<u32>> {
        self.0.retain(|target, _| is_pending(cx, cx.policy.me, *target));
        if self.0.values().any(|queues| !queues.is_empty()) {
            cx.work.begin_slice();
        }
        for (target, queues) in &mut self.0 {
            while let Some((id, next)) = queues.last_mut()
                && sweep(cx, delivery, (*id, next), *target)?
            {
                queues.pop();
            }
        }
        Ok(self.0.extract_if(.., |_, queues| queues.is_empty()).map(|(target, _)| target).collect())
    }
}

/// True once the queue has nothing of the target's.
fn sweep(
    cx: &mut Context,
    delivery: &mut Delivery,
    (id, next): (u32, &mut u64),
    target: u32,
) -> StoreResult<bool> {
    while let Some(queue) = cx.state.queues.get(&id)
        && let Some(run) = queue.backlog.live.first_run(*next..u64::MAX, MAX_RUN)
    {
        if cx.work.left() == 0 || !messages::fetch(cx, id, run.start) {
            cx.wake_in(Timer::Moving, if cx.work.left() == 0 { 0 } else { RECHECK_MS });
            return Ok(false);
        }
        let (batch, run) = messages::read(cx, id, run)?;
        cx.work.add(STEP + length(&run));
        *next = run.end;
        if target_of(cx, id, &batch.destination) == Some(target) {
            if run.start < cx.queue(id).marked_below && !was_divided(cx, id) {
                let own = Alias { origin: origin_of(cx, id), queue: id, until_ms: RESEND_MS };
                aliases::log(cx, &[own], id);
            }
            delivery.queue(cx, id).discard(&batch, run, TraceStep::Moved);
        }
    }
    Ok(true)
}

/// Deletes the parts that this home is not to keep, once every target has its share.
pub fn delete_emptied(cx: &mut Context, delivery: &mut Delivery, target: u32) {
    for id in shared_with(cx, target) {
        let division = &cx.divisions[&id];
        if !division.keeps_some
            && !division.targets.iter().any(|other| is_pending(cx, cx.policy.me, *other))
            && cx.queue(id).backlog.live.is_empty()
        {
            delivery.delete(cx, id);
        }
    }
}
