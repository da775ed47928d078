//! Which destinations, queues and tokens this home serves. The log says so, and not the plan alone.

use spanmq_api::{
    Destination, Error, Lease, Pattern, Reason,
    internal::v1::{Handover, QueueRole},
    v1::TokenRange,
};

use crate::{
    access::Grants,
    context::Context,
    request::{RequestError, RequestResult},
};

/// Whether the log has a handover between two brokers as unfinished.
pub fn is_pending(cx: &Context, source: u32, target: u32) -> bool {
    cx.state.ownership.pending.contains(&Handover { source, target })
}

/// Whether another home has yet to release something to this one.
pub fn awaits_any(cx: &Context) -> bool {
    cx.state.ownership.pending.iter().any(|handover| handover.target == cx.policy.me)
}

pub fn serves(cx: &Context, destination: &Destination) -> bool {
    let (homes, me) = (&cx.policy.homes, cx.policy.me);
    homes.to.home_of(destination) == me
        && !(awaits_any(cx) && is_pending(cx, homes.from.home_of(destination), me))
}

/// Checks that this home serves all that a pattern matches.
pub fn check_serves(cx: &Context, pattern: &Pattern) -> RequestResult<()> {
    let (homes, me) = (&cx.policy.homes, cx.policy.me);
    let has_come = || homes.from.home_of_all(pattern).is_ok_and(|it| !is_pending(cx, it, me));
    let serves = homes.to.home_of_all(pattern) == Ok(me) && (!awaits_any(cx) || has_come());
    serves.then_some(()).ok_or(RequestError::Moving)
}

/// Notes which other broker is to have a queue, if any.
pub fn note_bound_for(cx: &mut Context, id: u32) {
    let (queue, me) = (&cx.state.queues[&id], cx.policy.me);
    let homes = cx.policy.next.as_ref().unwrap_or(&cx.policy.homes);
    let moves = queue.is_named() && queue.role() != QueueRole::Outbox;
    let home = homes.to.home_of_all(&queue.pattern).ok().filter(|home| moves && *home != me);
    cx.queue(id).bound_for = home;
}

/// The queue that a token is from, if this home serves that.
pub fn queue_of(cx: &Context, range: &TokenRange) -> Option<u32> {
    number_of(cx, Lease(range.lease)).filter(|id| cx.state.is_served(*id))
}

/// Whether a token is from a queue that was here, and has moved or is moving.
pub fn has_left(cx: &Context, range: &TokenRange) -> bool {
    let is_stopped = |id| cx.state.queues.get(&id).is_some_and(|it| it.is_stopped());
    number_of(cx, Lease(range.lease)).is_some_and(|id| id == 0 || is_stopped(id))
}

/// The number that a lease's queue has here, or zero if the queue has left.
fn number_of(cx: &Context, lease: Lease) -> Option<u32> {
    let alias = cx.state.aliases.get(&lease.origin()).map(|alias| alias.queue);
    alias.or((lease.home() == cx.policy.me && lease.queue() != 0).then(|| lease.queue()))
}

/// Checks that an account may consume the queues of these tokens. Holding a token proves nothing,
/// since tokens can be guessed.
pub fn check_may_settle(cx: &Context, grants: &Grants, ranges: &[TokenRange]) -> Result<(), Error> {
    let mut queues: Vec<_> = ranges.iter().filter_map(|it| queue_of(cx, it)).collect();
    queues.dedup();
    let mut queues = queues.iter().map(|id| &cx.state.queues[id]);
    if queues.all(|queue| grants.may_settle(&queue.pattern, &queue.created.durable)) {
        return Ok(());
    }
    let account = &grants.account;
    let message = format!("a token is from a queue or subscription that {account} may not consume");
    Err(Error::new(Reason::PermissionDenied, message))
}
