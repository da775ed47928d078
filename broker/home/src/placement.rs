//! Which destinations, queues and tokens this home serves. The log says so, and not the plan alone.

use spanmq_api::{
    Destination, Error, Lease, Pattern, Reason,
    internal::{
        NO_HOME,
        v1::{Handover, QueueRole, to_home::Request},
    },
    v1::TokenRange,
};

use crate::{
    access::Grants,
    context::Context,
    division::{Fate, fate},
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
    let is_awaited = || match homes.from.home_of(destination) {
        // Its count has changed, and any of its old homes may have the record of a resend.
        NO_HOME => homes.from.parts_of(destination).iter().any(|it| is_pending(cx, it.1, me)),
        source => is_pending(cx, source, me),
    };
    homes.to.home_of(destination) == me
        && !(awaits_any(cx) && is_awaited())
        // A topic's new messages must not pass those that have come from its last home.
        && !(cx.merging.iter().any(|id| cx.state.queues[id].pattern.matches(destination))
            && homes.from.home_of(destination) != me)
}

/// Whether a queue is about to get another count of partitions, and takes nothing until then.
pub fn is_sealed(cx: &Context, queue: &Destination) -> bool {
    cx.seal.as_ref().is_some_and(|seal| seal.counts.of(queue) != cx.policy.partitions(queue))
}

/// Whether this home has yet to give or to get something that a pattern matches.
pub fn is_changing_hands(cx: &Context, pattern: &Pattern) -> bool {
    let pending = &cx.state.ownership.pending;
    !pending.is_empty()
        && cx.policy.homes.spread(pattern).handovers.iter().any(|it| pending.contains(it))
}

/// Checks that this home serves all that it is to have of what a pattern matches.
pub fn check_serves(cx: &Context, pattern: &Pattern) -> RequestResult<()> {
    let is_home = match pattern.literal() {
        Some(one) => cx.policy.home_of(one) == cx.policy.me,
        None => cx.policy.homes_of(pattern).contains(&cx.policy.me),
    };
    (is_home && !is_changing_hands(cx, pattern)).then_some(()).ok_or(RequestError::Moving)
}

/// Checks that a relay knows of every home of the subscription that it names. Otherwise it would
/// take a part for the whole.
pub fn check_routed(cx: &Context, request: &Request, for_part: Option<u64>) -> RequestResult<()> {
    let (name, is_call) = match request {
        Request::Declare(it) => (it.subscribe.as_ref().map(|it| &it.destination), false),
        Request::Locate(it) => (Some(&it.destination), true),
        Request::Read(it) => (Some(&it.destination), true),
        Request::Rewind(it) => (Some(&it.destination), true),
        Request::Browse(it) => (Some(&it.destination), true),
        Request::Purge(it) => (Some(&it.destination), true),
        Request::Redrive(it) => (Some(&it.destination), true),
        Request::Edit(it) => (Some(&it.destination), true),
        Request::SetPaused(it) => (Some(&it.destination), true),
        Request::Delete(it) => (Some(&it.destination), true),
        Request::Restore(it) => {
            (it.part.as_ref().and_then(|it| Some(&it.created.as_ref()?.pattern)), true)
        }
        _ => return Ok(()),
    };
    let mut pattern = name.and_then(|name| name.parse::<Pattern>().ok());
    if let Request::Restore(_) = request {
        pattern = pattern.as_ref().map(Pattern::whole);
    }
    let is_right = match for_part {
        // A consumer follows a change of homes by itself.
        Some(generation) => !is_call || generation == cx.policy.generation(),
        None => pattern.is_none_or(|it| cx.policy.only_home_of(&it).is_some()),
    };
    is_right.then_some(()).ok_or(RequestError::Moving)
}

/// Notes which other brokers are to have a queue, if any.
pub fn note_bound_for(cx: &mut Context, id: u32) {
    let queue = &cx.state.queues[&id];
    let homes = cx.policy.next.as_ref().unwrap_or(&cx.policy.homes);
    let moves = queue.is_named() && queue.role() != QueueRole::Outbox;
    let fate = if moves { fate(homes, cx.policy.me, &queue.pattern) } else { Fate::Stays };
    cx.queue(id).bound_for = if let Fate::Moves(target) = fate { Some(target) } else { None };
    match fate {
        Fate::Divided(division) => cx.divisions.insert(id, division),
        _ => cx.divisions.remove(&id),
    };
}

/// The other broker that is to have what a queue holds of one destination.
pub fn target_of(cx: &Context, id: u32, destination: &Destination) -> Option<u32> {
    cx.state.queues.get(&id)?.bound_for.or_else(|| cx.divisions.get(&id)?.target_of(destination))
}

/// The origin of the tokens that a queue gives out here.
pub fn origin_of(cx: &Context, id: u32) -> u64 {
    Lease::new(cx.policy.me, id, 0, 0).origin()
}

/// Whether a queue has lately given delivered messages to another home. It then has an alias for
/// its own tokens.
pub fn was_divided(cx: &Context, id: u32) -> bool {
    cx.state.aliases.get(&origin_of(cx, id)).is_some_and(|alias| alias.queue == id)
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
