//! Unary calls that go to one home or to several, and are sent again when that is safe.

use std::collections::BTreeMap;

use prost::Message;
use spanmq_api::{
    Error, Pattern, Reason,
    checks::{check_label, hold_ms, invalid, parse_selector},
    internal::v1::{Parting, Restore, ToHome, envelope::Body, to_home::Request, to_relay::Answer},
    parse_tokens,
    v1::{Action, ExtendRequest, ListQueuesResponse, RedriveQueueResponse, Settle},
};
use spanmq_home::{commit_digest, read_part};

use super::{Call, Client, MOVING_MS, Output, Relay, Reply, Timer};

/// What the calls that wait for a home may take in all, each counting as at least `CALL_BYTES`.
/// It is well under the backlog at which a lane resets.
const MAX_CALLS_BYTES: usize = 128 << 20;
const CALL_BYTES: usize = 1 << 10;
/// No call is resent for longer, as homes remember commits only for so long.
const MAX_CALL_MS: u64 = 3_600_000;
/// How long a listing waits for the slowest broker.
const LIST_MS: u64 = 3_000;
const MAX_LIST_BYTES: usize = 3 << 20;

pub struct Pending {
    handle: u64,
    account: String,
    /// For each home that has yet to answer.
    requests: BTreeMap<u32, Request>,
    /// Whose home is still to be found.
    unrouted: Vec<Request>,
    was_sent: bool,
    /// What the answers so far add up to.
    reply: Reply,
    stale: u64,
    bytes: usize,
}

fn is_read_only(request: &Request) -> bool {
    matches!(request, Request::List(_) | Request::Browse(_) | Request::BackUp(_))
}

impl Relay {
    /// Ends with one [`Output::finish`], by `deadline_ms` at the latest, unless it is cancelled.
    /// The call comes with its account, which is empty in a network that asks for no tokens.
    pub fn call(
        &mut self,
        id: u64,
        call: (Call, String),
        deadline_ms: u64,
        now_ms: u64,
        out: &mut impl Output,
    ) {
        if let Err(error) = self.try_call(id, call, deadline_ms, now_ms, out) {
            out.finish(id, Err(error));
        }
    }

    /// The caller has gone.
    pub fn cancel(&mut self, id: u64, out: &mut impl Output) {
        self.dismiss(Client::Call(id), Parting::Received, out);
        self.take_call(id);
    }

    fn try_call(
        &mut self,
        id: u64,
        (call, account): (Call, String),
        deadline_ms: u64,
        now_ms: u64,
        out: &mut impl Output,
    ) -> Result<(), Error> {
        let longest_ms = if matches!(call, Call::ListQueues(_)) { LIST_MS } else { MAX_CALL_MS };
        let settle = |tokens: &[String], action: Action, resent| {
            let (action, ranges) = (action.into(), parse_tokens(tokens)?);
            Ok::<_, Error>(Settle { action, ranges, resent, ..Settle::default() })
        };
        let mut reply = Reply::Settled;
        let request = match call {
            Call::Receive(request) => return self.receive(id, request, (now_ms, deadline_ms), out),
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
                let (transaction, response) = self.transaction(request, now_ms)?;
                reply = Reply::Committed(response);
                Request::Transaction(transaction)
            }
            Call::ListQueues(list) if list.destination.is_empty() => Request::List(list),
            Call::ListQueues(list) => {
                list.destination.parse::<Pattern>().map(|_| Request::List(list))?
            }
            Call::BrowseQueue(it) => parse_selector(&it.selector).map(|_| Request::Browse(it))?,
            Call::PurgeQueue(it) => Request::Purge(it),
            Call::RedriveQueue(it) => {
                reply = Reply::Redriven(RedriveQueueResponse::default());
                parse_selector(&it.selector).map(|_| Request::Redrive(it))?
            }
            Call::DeleteQueue(it) => Request::Delete(it),
            Call::BackUp(it) => {
                check_label("broker", &it.broker)?;
                check_label("snapshot", &it.snapshot).map(|()| Request::BackUp(it))?
            }
            Call::Restore(it) => {
                check_label("restore ID", &it.id)?;
                Request::Restore(Restore { id: it.id, part: Some(read_part(it.part)?) }.into())
            }
        };
        let requests: BTreeMap<_, _> = if let Request::List(_) = request {
            let (open, closed) =
                self.policy.brokers().partition::<Vec<_>, _>(|it| self.open_peers.contains(it));
            let unreachable = closed.into_iter().map(|it| self.policy.name(it).into()).collect();
            reply = Reply::Listed(ListQueuesResponse { unreachable, ..Default::default() });
            open.into_iter().map(|home| (home, request.clone())).collect()
        } else {
            self.route(request)?.into_iter().collect()
        };
        let bytes = CALL_BYTES + requests.values().map(Request::encoded_len).sum::<usize>();
        if self.calls_bytes + bytes > MAX_CALLS_BYTES {
            return Err(Error::new(
                Reason::Unavailable,
                "too many calls are waiting for their homes",
            ));
        }
        self.calls_bytes += bytes;
        let (handle, unrouted) = (self.new_handle(Client::Call(id)), Vec::new());
        let mut pending = Pending {
            handle,
            account,
            requests,
            unrouted,
            was_sent: false,
            reply,
            stale: 0,
            bytes,
        };
        let homes = pending.requests.keys().filter(|home| self.open_peers.contains(home));
        for home in homes.copied().collect::<Vec<_>>() {
            pending.send(home, out);
        }
        self.calls.insert(id, pending);
        self.timers.set(Timer::GiveUp(Client::Call(id)), deadline_ms.min(now_ms + longest_ms));
        self.finish_if_answered(id, out);
        Ok(())
    }

    pub(super) fn reroute_all(&mut self, out: &mut impl Output) {
        for id in self.calls.keys().copied().collect::<Vec<_>>() {
            self.reroute(id, out);
        }
    }

    /// Finds the home again for each request that no home is working on.
    pub(super) fn reroute(&mut self, id: u64, out: &mut impl Output) {
        let Some(pending) = self.calls.get_mut(&id) else { return };
        let is_idle = |home: &u32, request: &mut Request| {
            !self.open_peers.contains(home) && !matches!(request, Request::List(_))
        };
        let mut requests = std::mem::take(&mut pending.unrouted);
        requests.extend(pending.requests.extract_if(.., is_idle).map(|(_, request)| request));
        for request in requests {
            let parts = match self.route(request) {
                Ok(parts) => parts,
                Err(error) => return self.fail(id, error, out),
            };
            let Some(pending) = self.calls.get_mut(&id) else { return };
            for (home, part) in parts {
                if pending.requests.contains_key(&home) {
                    pending.unrouted.push(part);
                    continue;
                }
                pending.requests.insert(home, part);
                if self.open_peers.contains(&home) {
                    pending.send(home, out);
                }
            }
        }
    }

    fn take_call(&mut self, id: u64) -> Option<Pending> {
        let pending = self.calls.remove(&id)?;
        self.calls_bytes -= pending.bytes;
        self.handles.remove(&pending.handle);
        self.timers.remove(Timer::GiveUp(Client::Call(id)));
        self.timers.remove(Timer::Reroute(id));
        Some(pending)
    }

    fn fail(&mut self, id: u64, error: Error, out: &mut impl Output) {
        self.take_call(id);
        out.finish(id, Err(error));
    }

    fn finish_if_answered(&mut self, id: u64, out: &mut impl Output) {
        if self.calls.get(&id).is_some_and(|it| it.requests.is_empty() && it.unrouted.is_empty())
            && let Some(Pending { mut reply, stale, .. }) = self.take_call(id)
        {
            if let Reply::Listed(listed) = &mut reply {
                for list in [&mut listed.queues, &mut listed.outboxes] {
                    list.sort_by(|a, b| {
                        (&a.name, &a.durable, &a.home).cmp(&(&b.name, &b.durable, &b.home))
                    });
                }
            }
            let message =
                || format!("{stale} of the tokens are no longer valid; it was done for any others");
            out.finish(
                id,
                if stale == 0 { Ok(reply) } else { Err(Error::new(Reason::StaleToken, message())) },
            );
        }
    }

    pub(super) fn call_answered(
        &mut self,
        id: u64,
        from: u32,
        answer: Answer,
        now_ms: u64,
        out: &mut impl Output,
    ) {
        let Some(pending) = self.calls.get_mut(&id) else { return };
        if let (Answer::Kept(kept), Reply::Redriven(response)) = (&answer, &mut pending.reply) {
            return response.kept.push(kept.clone());
        }
        let Some(request) = pending.requests.remove(&from) else { return };
        match (answer, &mut pending.reply) {
            (Answer::Moving(_), _) => pending.unrouted.push(request),
            (Answer::Refusal(refusal), Reply::Listed(all)) => {
                let is_lost = refusal.reason == Reason::StoreLost.as_str();
                let brokers = if is_lost { &mut all.lost } else { &mut all.unreachable };
                brokers.push(self.policy.name(from).to_owned())
            }
            (Answer::Refusal(refusal), _) => return self.fail(id, refusal.into(), out),
            (Answer::Settled(settled), _) => pending.stale += u64::from(settled.stale),
            (Answer::Listed(some), Reply::Listed(all)) => merge(all, some),
            (Answer::Browsed(it), reply) => {
                *reply = Reply::Browsed { batches: it.batches, cursor: it.cursor }
            }
            (Answer::Affected(count), Reply::Redriven(response)) => response.redriven = count,
            (Answer::Affected(count), reply) => *reply = Reply::Affected(count),
            (Answer::Committed(committed), Reply::Committed(response)) => {
                if let Request::Transaction(sent) = &request {
                    super::transaction::mark_duplicates(response, sent, &committed);
                    self.used_ids.insert(&sent.id, commit_digest(sent), now_ms);
                }
            }
            (Answer::BackedUp(it), reply) => *reply = Reply::BackedUp(it),
            _ => {}
        }
        if !pending.unrouted.is_empty() {
            self.timers.advance(Timer::Reroute(id), now_ms + MOVING_MS);
        }
        self.finish_if_answered(id, out);
    }

    pub(super) fn send_calls(&mut self, home: u32, out: &mut impl Output) {
        self.calls.values_mut().for_each(|pending| pending.send(home, out));
    }

    /// A second purge, redrive or delete could take messages that the first was not meant for.
    pub(super) fn calls_cut_off(&mut self, home: u32, out: &mut impl Output) {
        let once = |it: &Request| {
            matches!(it, Request::Purge(_) | Request::Redrive(_) | Request::Delete(_))
        };
        let lost = self
            .calls
            .iter()
            .filter(|(_, it)| it.was_sent && it.requests.get(&home).is_some_and(once));
        for id in lost.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.fail(id, self.outcome_unknown(home), out);
        }
    }

    pub(super) fn call_timed_out(&mut self, id: u64, out: &mut impl Output) {
        let Some(pending) = self.calls.get_mut(&id) else { return };
        let requests = std::mem::take(&mut pending.requests);
        if let Reply::Listed(all) = &mut pending.reply {
            all.unreachable.extend(requests.keys().map(|home| self.policy.name(*home).to_owned()));
            return self.finish_if_answered(id, out);
        }
        let Some((&home, request)) = requests.first_key_value() else {
            let message = "the destination is moving to another home";
            // A part of it may have been done, at another home or before a reset.
            let is_safe = pending.unrouted.iter().all(is_read_only);
            let reason = if is_safe { Reason::Unavailable } else { Reason::OutcomeUnknown };
            return self.fail(id, Error::new(reason, message), out);
        };
        let may_be_done = pending.was_sent && !is_read_only(request);
        self.fail(
            id,
            if may_be_done { self.outcome_unknown(home) } else { self.out_of_reach(home) },
            out,
        );
    }

    fn outcome_unknown(&self, home: u32) -> Error {
        let message =
            format!("broker {} did not answer; it may have done this", self.policy.name(home));
        Error::new(Reason::OutcomeUnknown, message)
    }
}

impl Pending {
    fn send(&mut self, home: u32, out: &mut impl Output) {
        let Some(request) = self.requests.get_mut(&home) else { return };
        let (handle, account) = (self.handle, self.account.clone());
        out.send(home, Body::ToHome(ToHome { handle, request: Some(request.clone()), account }));
        self.was_sent = true;
        if let Request::Settle(settle) = request {
            settle.resent = true;
        }
    }
}

fn merge(all: &mut ListQueuesResponse, some: ListQueuesResponse) {
    all.omitted += some.omitted;
    if all.encoded_len() + some.encoded_len() > MAX_LIST_BYTES {
        all.omitted += (some.queues.len() + some.outboxes.len()) as u64;
    } else {
        all.queues.extend(some.queues);
        all.outboxes.extend(some.outboxes);
    }
}
