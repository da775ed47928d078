//! Aliases: which queue settles the tokens that a queue gave out at an earlier home.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{Alias, record::Change};

use crate::{
    context::Context,
    delivery::{Delivery, TOMBSTONE_MS},
    offsets::EVERYTHING,
    placement::origin_of,
    state::RESEND_MS,
};

/// The origins that each of these queues answers for, with how much longer it must. Its own is first,
/// and comes again if the queue has been divided.
pub fn origins(cx: &Context, queues: &[u32]) -> BTreeMap<u32, Vec<Alias>> {
    let own = |id: &u32| {
        let origin = origin_of(cx, *id);
        (*id, vec![Alias { origin, queue: *id, until_ms: RESEND_MS }])
    };
    let mut origins: BTreeMap<_, _> = queues.iter().map(own).collect();
    for alias in cx.state.aliases.values() {
        let until_ms = alias.until_ms.saturating_sub(cx.state.uptime_ms);
        origins.entry(alias.queue).and_modify(|it| it.push(Alias { until_ms, ..*alias }));
    }
    origins
}

/// Has the tokens of these origins settled by `queue`, or with zero, sent on.
pub fn log(cx: &mut Context, aliases: &[Alias], queue: u32) {
    for Alias { origin, until_ms, .. } in aliases {
        // An alias that is due to go may be kept by a delivery, which a restart must not lose.
        let until_ms = cx.state.uptime_ms + (*until_ms).clamp(TOMBSTONE_MS, RESEND_MS);
        cx.record(Change::Alias(Alias { origin: *origin, queue, until_ms }));
    }
}

/// Has a queue that has arrived answer for its [`origins`]. One that was divided stays so.
pub fn adopt(cx: &mut Context, origins: &[Alias], queue: u32) {
    log(cx, origins, queue);
    if let [own, others @ ..] = origins
        && let Some(divided) = others.iter().find(|it| it.origin == own.origin)
    {
        log(cx, &[Alias { origin: origin_of(cx, queue), ..*divided }], queue);
    }
}

/// An alias lasts for as long as a commit may be repeated, or a consumer holds a token of it.
/// Drops the others, and says whether there were any.
pub fn forget_old(cx: &mut Context, delivery: &Delivery) -> bool {
    let (queues, uptime_ms) = (&cx.state.queues, cx.state.uptime_ms);
    let old = cx.state.aliases.values().filter(|alias| alias.until_ms <= uptime_ms);
    let old: BTreeSet<_> = old.map(|alias| alias.queue).collect();
    let (mut in_use, mut unsure) = (BTreeSet::new(), BTreeSet::new());
    for (id, queue) in old.iter().filter_map(|id| Some((id, queues.get(id)?))) {
        let state = delivery.of(queue);
        in_use.extend(state.holds.overlapping(EVERYTHING).map(|it| it.lease.origin()));
        if !state.unclaimed.is_empty() || queue.is_stopped() {
            unsure.insert(*id);
        }
    }
    let before = cx.state.aliases.len();
    cx.state.aliases.retain(|origin, alias| {
        uptime_ms < alias.until_ms || in_use.contains(origin) || unsure.contains(&alias.queue)
    });
    cx.state.aliases.len() < before
}
