//! The side of a commit's other homes: they prepare, vote, and wait for the outcome.

use spanmq_api::{
    internal::v1::{CommitVote, Done, Prepare, Prepared, record::Change, to_home::Request},
    span_of,
    v1::TokenRange,
};
use spanmq_store::StoreResult;

use super::{REMIND_MS, is_gone, tell};
use crate::{
    context::{Context, Timer},
    delivery::Delivery,
    placement::{check_may_settle, has_left, queue_of},
    publishing::commit::Commit,
    request::{RequestError, RequestResult, Route},
    state::prepared_span,
};

/// Whether any of these tokens is for a message that is prepared.
pub fn names_prepared(cx: &Context, ranges: &[TokenRange]) -> bool {
    let is_prepared = |range: &TokenRange| {
        let offsets = queue_of(cx, range).and_then(|id| cx.state.in_doubt.offsets(id));
        offsets.is_some_and(|it| it.first(span_of(range)).is_some())
    };
    !cx.state.in_doubt.prepared.is_empty() && ranges.iter().any(is_prepared)
}

pub fn has_prepared(cx: &Context, from: Route) -> bool {
    cx.state.in_doubt.prepared.get(&from.handle).is_some_and(|it| it.coordinator == from.peer)
}

pub fn vote(mut commit: Commit, from: Route, prepare: &Prepare) -> StoreResult {
    let mut vote = CommitVote::default();
    match try_prepare(&mut commit, from, &prepare.acknowledged) {
        Ok(()) => {}
        Err(RequestError::Refused(error)) => vote.refusal = Some(error.into()),
        Err(RequestError::Moving) => vote.moving = true,
        Err(RequestError::Store(error)) => return Err(error),
    }
    tell(commit.cx, from.peer, from.handle, Request::Vote(vote));
    Ok(())
}

fn try_prepare(commit: &mut Commit, from: Route, ranges: &[TokenRange]) -> RequestResult<()> {
    let cx = &mut *commit.cx;
    if has_prepared(cx, from) {
        return Ok(());
    }
    // An attempt's number that another coordinator has prepared under is not to be had.
    let is_taken = cx.state.in_doubt.prepared.contains_key(&from.handle);
    if is_taken
        || ranges.iter().any(|range| has_left(cx, range))
        || cx.snapshots.is_being_taken(cx.now_ms)
    {
        return Err(RequestError::Moving);
    }
    if let Some(grants) = cx.grants_of(commit.account)? {
        check_may_settle(cx, &grants, ranges)?;
    }
    commit.check_tokens(ranges)?;
    let Commit { cx, delivery, .. } = commit;
    let mut holds = Vec::new();
    for range in ranges {
        let id = queue_of(cx, range);
        holds.extend(id.into_iter().flat_map(|id| delivery.queue(cx, id).describe_held(range)));
    }
    let (attempt, coordinator, prepared_at_ms) = (from.handle, from.peer, cx.wall_ms());
    cx.record(Change::Prepared(Prepared { attempt, coordinator, prepared_at_ms, holds }));
    cx.wake_in(Timer::TwoPhase, REMIND_MS);
    Ok(())
}

/// Carries out the outcome that a coordinator tells.
pub fn learn(
    cx: &mut Context,
    delivery: &mut Delivery,
    from: Route,
    is_committed: bool,
) -> StoreResult {
    if has_prepared(cx, from) {
        let holds = cx.state.in_doubt.prepared[&from.handle].holds.clone();
        cx.record(Change::Resolved(from.handle));
        for hold in holds {
            if cx.state.queues.contains_key(&hold.queue) {
                delivery.queue(cx, hold.queue).resolve(prepared_span(&hold), is_committed)?;
            }
        }
    }
    if is_committed {
        tell(cx, from.peer, from.handle, Request::Learnt(Done {}));
    }
    Ok(())
}

/// Asks for the outcomes that it lacks. What a broker that is gone has decided is lost with it, so
/// those messages are delivered again.
pub fn remind(cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
    let all = cx.state.in_doubt.prepared.values();
    let route = |it: &Prepared| Route { peer: it.coordinator, handle: it.attempt };
    for to in all.map(route).collect::<Vec<_>>() {
        match is_gone(cx, to.peer) {
            true => learn(cx, delivery, to, false)?,
            false => tell(cx, to.peer, to.handle, Request::Inquire(Done {})),
        }
        cx.wake_in(Timer::TwoPhase, REMIND_MS);
    }
    Ok(())
}
