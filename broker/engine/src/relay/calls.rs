//! Unary calls that go to one home or to several, and are sent again when that is safe.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Pattern, Reason,
    checks::{check_edit, check_label, hold_ms, invalid, parse_selector},
    internal::v1::{Restore, ToHome, envelope::Body, to_home::Request, to_relay::Answer},
    parse_tokens,
    v1::{Action, ExtendRequest, ListQueuesResponse, Queue, RedriveQueueResponse, Settle},
};
use spanmq_home::{access::Account, read_part};

use super::{
    commit::{self, UsedIds},
    consumers::Consumers,
    io::{Call, Output, Reply, Result},
    listing::add_missing_partitions,
    routes::Routes,
    shared::{Caller, MOVING_MS, Shared, Timer},
};

/// What the calls that wait for a home may take in all, each counting as at least `CALL_BYTES`.
/// It is well under the backlog at which a lane resets.
const MAX_CALLS_BYTES: usize = 128 << 20;
const CALL_BYTES: usize = 1 << 10;
/// No call is resent for longer, as homes remember commits only for so long.
const MAX_CALL_MS: u64 = 3_600_000;
/// How long a listing waits for the slowest broker.
const LIST_MS: u64 = 3_000;

/// A call that waits for one home or several.
struct PendingCall {
    handle: u64,
    account: String,
    /// The request for each home that has yet to answer.
    requests: BTreeMap<u32, Request>,
    /// Requests whose homes are still to be found.
    unrouted: Vec<Request>,
    was_sent: bool,
    /// What the answers so far add up to.
    reply: Reply,
    /// How many of its tokens the homes have found stale.
    stale: u64,
    bytes: usize,
}

fn is_read_only(request: &Request) -> bool {
    matches!(request, Request::List(_) | Request::Browse(_) | Request::BackUp(_))
}

/// A second one could take messages that the first was not meant for, or undo a later call.
pub fn is_destructive(request: &Request) -> bool {
    matches!(
        request,
        Request::Purge(_)
            | Request::Redrive(_)
            | Request::Edit(_)
            | Request::SetPaused(_)
            | Request::Delete(_)
    )
}

#[derive(Default)]
pub struct Calls {
    pending: BTreeMap<u64, PendingCall>,
    bytes: usize,
    used_ids: UsedIds,
}

impl Calls {
    /// Checks a call and sends it to its homes. A receive becomes one of the `consumers` instead.
    pub fn start(
        &mut self,
        cx: &mut Shared,
        consumers: &mut Consumers,
        id: u64,
        (call, account): (Call, String),
        deadline_ms: u64,
    ) -> Result {
        let list_ms = LIST_MS + 4 * cx.out.farthest_ms();
        let longest_ms = if matches!(call, Call::ListQueues(_)) { list_ms } else { MAX_CALL_MS };
        let settle = |tokens: &[String], action: Action, resent| {
            let (action, ranges) = (action.into(), parse_tokens(tokens)?);
            Ok::<_, Error>(Settle { action, ranges, resent, ..Settle::default() })
        };
        let mut reply = Reply::Settled;
        let request = match call {
            Call::Receive(request) => {
                return consumers.receive(cx, id, request, deadline_ms);
            }
            Call::Ack(ack) => Request::Settle(settle(&ack.tokens, Action::Ack, ack.resent)?),
            Call::Nack(nack) => {
                let action = match (nack.release, nack.reject) {
                    (false, false) => Action::Nack,
                    (true, false) => Action::Release,
                    (false, true) => Action::Reject,
                    (true, true) => return Err(invalid("a nack cannot both release and reject")),
                };
                Request::Settle(settle(&nack.tokens, action, nack.resent)?)
            }
            Call::Extend(ExtendRequest { tokens, hold }) => {
                hold_ms(hold)?;
                Request::Settle(Settle { hold, ..settle(&tokens, Action::Extend, false)? })
            }
            Call::Commit(request) => {
                let (transaction, response) =
                    commit::prepare(cx, &self.used_ids, request, &account)?;
                reply = Reply::Committed(response);
                Request::Transaction(transaction)
            }
            Call::ListQueues(it) if it.destination.is_empty() => Request::List(it),
            Call::ListQueues(it) => it.destination.parse::<Pattern>().map(|_| Request::List(it))?,
            Call::BrowseQueue(it) => parse_selector(&it.selector).map(|_| Request::Browse(it))?,
            Call::PurgeQueue(it) => Request::Purge(it),
            Call::RedriveQueue(it) => {
                reply = Reply::Redriven(RedriveQueueResponse::default());
                parse_selector(&it.selector).map(|_| Request::Redrive(it))?
            }
            Call::Edit(it) => {
                reply = Reply::Edited { count: 0, kept: Vec::new() };
                check_edit(&it).map(|_| Request::Edit(it.into()))?
            }
            Call::SetPaused(it) => Request::SetPaused(it),
            Call::DeleteQueue(it) => Request::Delete(it),
            Call::RewindSubscription(it) => Request::Rewind(it.into()),
            Call::BackUp(it) => {
                check_label("broker", &it.broker)?;
                check_label("snapshot", &it.snapshot).map(|()| Request::BackUp(it))?
            }
            Call::Restore(it) => {
                check_label("restore ID", &it.id)?;
                Request::Restore(Restore { id: it.id, part: Some(read_part(it.part)?) }.into())
            }
        };
        let Routes { policy, open_peers, .. } = cx.routes;
        let requests: BTreeMap<_, _> = if let Request::List(_) = request {
            let (open, closed) =
                policy.brokers().partition::<Vec<_>, _>(|it| open_peers.contains(it));
            let unreachable = closed.into_iter().map(|it| policy.name(it).into()).collect();
            reply = Reply::Listed(ListQueuesResponse { unreachable, ..Default::default() });
            open.into_iter().map(|home| (home, request.clone())).collect()
        } else {
            cx.routes.route(request, &account)?.into_iter().collect()
        };
        let bytes = CALL_BYTES + requests.values().map(Request::encoded_len).sum::<usize>();
        if self.bytes + bytes > MAX_CALLS_BYTES {
            let message = "too many calls are waiting for their homes";
            return Err(Error::new(Reason::Unavailable, message));
        }
        self.bytes += bytes;
        let handle = cx.new_handle(Caller::Call(id));
        let homes: Vec<_> = requests.keys().copied().filter(|it| open_peers.contains(it)).collect();
        let (unrouted, was_sent, stale) = Default::default();
        let mut pending =
            PendingCall { handle, account, requests, unrouted, was_sent, reply, stale, bytes };
        homes.into_iter().for_each(|home| pending.send(home, cx.out));
        self.pending.insert(id, pending);
        cx.timers.set(Timer::GiveUp(Caller::Call(id)), deadline_ms.min(cx.now_ms + longest_ms));
        self.finish_if_answered(cx, id);
        Ok(())
    }

    pub fn contains(&self, id: u64) -> bool {
        self.pending.contains_key(&id)
    }

    pub fn reroute_all(&mut self, cx: &mut Shared) {
        for id in self.pending.keys().copied().collect::<Vec<_>>() {
            self.reroute(cx, id);
        }
    }

    /// Finds the home again for each request that no home is working on.
    pub fn reroute(&mut self, cx: &mut Shared, id: u64) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let is_idle = |home: &u32, request: &mut Request| {
            !cx.routes.open_peers.contains(home) && !matches!(request, Request::List(_))
        };
        let mut requests = std::mem::take(&mut pending.unrouted);
        requests.extend(pending.requests.extract_if(.., is_idle).map(|(_, request)| request));
        let account = pending.account.clone();
        for request in requests {
            let parts = match cx.routes.route(request, &account) {
                Ok(parts) => parts,
                Err(error) => return self.fail(cx, id, error),
            };
            let Some(pending) = self.pending.get_mut(&id) else { return };
            for (home, part) in parts {
                if pending.requests.contains_key(&home) {
                    pending.unrouted.push(part);
                    continue;
                }
                pending.requests.insert(home, part);
                if cx.routes.open_peers.contains(&home) {
                    pending.send(home, cx.out);
                }
            }
        }
    }

    /// Forgets a call, and returns its reply so far and how many of its tokens were stale.
    pub fn remove(&mut self, cx: &mut Shared, id: u64) -> Option<(Reply, u64)> {
        let pending = self.pending.remove(&id)?;
        self.bytes -= pending.bytes;
        cx.handles.owners.remove(&pending.handle);
        cx.timers.remove(Timer::GiveUp(Caller::Call(id)));
        cx.timers.remove(Timer::Reroute(id));
        Some((pending.reply, pending.stale))
    }

    fn fail(&mut self, cx: &mut Shared, id: u64, error: Error) {
        self.remove(cx, id);
        cx.out.finish(id, Err(error));
    }

    fn finish_if_answered(&mut self, cx: &mut Shared, id: u64) {
        if self.pending.get(&id).is_some_and(|it| it.requests.is_empty() && it.unrouted.is_empty())
            && let Some((mut reply, stale)) = self.remove(cx, id)
        {
            if let Reply::Listed(listed) = &mut reply {
                add_missing_partitions(&cx.routes.policy, listed);
            }
            let message =
                || format!("{stale} of the tokens are no longer valid; it was done for any others");
            let error = (stale > 0).then(|| Error::new(Reason::StaleToken, message()));
            cx.out.finish(id, error.map_or(Ok(reply), Err));
        }
    }

    pub fn answered(&mut self, cx: &mut Shared, id: u64, from: u32, answer: Answer) {
        let pending = self.pending.get_mut(&id).filter(|it| it.requests.contains_key(&from));
        let Some(pending) = pending else { return };
        if let Answer::Kept(some) = &answer
            && let Reply::Redriven(RedriveQueueResponse { kept, .. }) | Reply::Edited { kept, .. } =
                &mut pending.reply
        {
            return kept.push(some.clone());
        }
        let Some(request) = pending.requests.remove(&from) else { return };
        if let Request::Transaction(sent) = &request {
            self.used_ids.note(sent, &answer, cx.now_ms);
        }
        match (answer, &mut pending.reply) {
            (Answer::Moving(_), _) => pending.unrouted.push(request),
            (Answer::Refusal(refusal), Reply::Listed(all)) => {
                let is_lost = refusal.reason == Reason::StoreLost.as_str();
                let brokers = if is_lost { &mut all.lost } else { &mut all.unreachable };
                brokers.push(cx.routes.policy.name(from).to_owned())
            }
            (Answer::Refusal(refusal), _) => return self.fail(cx, id, refusal.into()),
            (Answer::Settled(settled), _) => pending.stale += u64::from(settled.stale),
            (Answer::Listed(mut some), Reply::Listed(all)) => {
                // A home of the release before lists everything, whoever asks.
                let access = cx.routes.policy.access.as_ref().zip(Account::new(&pending.account));
                let grants = access.map(|(access, account)| access.grants_of(account));
                if let Request::List(asked) = &request {
                    let is_shown = |it: &Queue| match (&grants, asked.own_durable.as_str()) {
                        (None, "") => true,
                        (Some(grants), "") => {
                            it.name.parse().is_ok_and(|name| grants.may_list(&name, &it.durable))
                        }
                        (_, own) => it.durable == own,
                    };
                    some.queues.retain(is_shown);
                    some.outboxes.retain(is_shown);
                    all.add_share(some, &asked.page_token);
                }
            }
            (Answer::Browsed(it), reply) => {
                *reply =
                    Reply::Browsed { batches: it.batches, states: it.states, cursor: it.cursor }
            }
            (Answer::Affected(count), Reply::Redriven(response)) => response.redriven = count,
            (Answer::Affected(done), Reply::Edited { count, .. }) => *count = done,
            (Answer::Affected(count), reply) => *reply = Reply::Affected(count),
            (Answer::Committed(committed), Reply::Committed(response)) => {
                if let Request::Transaction(sent) = &request {
                    commit::mark_duplicates(response, sent, &committed);
                }
            }
            (Answer::BackedUp(it), reply) => *reply = Reply::BackedUp(it),
            _ => {}
        }
        if !pending.unrouted.is_empty() {
            cx.timers.advance(Timer::Reroute(id), cx.now_ms + MOVING_MS);
        }
        self.finish_if_answered(cx, id);
    }

    /// Sends the requests that were waiting for the channel to `home`, or were lost with it.
    pub fn opened(&mut self, home: u32, out: &mut dyn Output) {
        self.pending.values_mut().for_each(|pending| pending.send(home, out));
    }

    /// Fails the calls that may have reached `home` and must not be sent again. Reroutes the rest.
    pub fn closed(&mut self, cx: &mut Shared, home: u32) {
        let sent = self.pending.iter().filter(|(_, it)| it.was_sent);
        let lost = sent.filter(|(_, it)| it.requests.get(&home).is_some_and(is_destructive));
        for id in lost.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.fail(cx, id, outcome_unknown(cx.routes, home));
        }
        self.reroute_all(cx);
    }

    pub fn timed_out(&mut self, cx: &mut Shared, id: u64) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let requests = std::mem::take(&mut pending.requests);
        if let Reply::Listed(all) = &mut pending.reply {
            all.unreachable.extend(requests.keys().map(|it| cx.routes.policy.name(*it).into()));
            return self.finish_if_answered(cx, id);
        }
        let Some((&home, request)) = requests.first_key_value() else {
            let message = "the destination is moving to another home";
            // A part of it may have been done, at another home or before a reset.
            let is_safe = pending.unrouted.iter().all(is_read_only);
            let reason = if is_safe { Reason::Unavailable } else { Reason::OutcomeUnknown };
            return self.fail(cx, id, Error::new(reason, message));
        };
        let may_be_done = pending.was_sent && !is_read_only(request);
        let error = if may_be_done { outcome_unknown } else { Routes::out_of_reach };
        self.fail(cx, id, error(cx.routes, home));
    }
}

fn outcome_unknown(routes: &Routes, home: u32) -> Error {
    let name = routes.policy.name(home);
    let message = format!("broker {name} did not answer; it may have done this");
    Error::new(Reason::OutcomeUnknown, message)
}

impl PendingCall {
    fn send(&mut self, home: u32, out: &mut dyn Output) {
        let Some(request) = self.requests.get_mut(&home) else { return };
        let (handle, account) = (self.handle, self.account.clone());
        let sent = ToHome { handle, request: Some(request.clone()), account, for_part: None };
        out.send(home, Body::ToHome(sent));
        self.was_sent = true;
        if let Request::Settle(settle) = request {
            settle.resent = true;
        }
    }
}
