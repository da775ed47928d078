//! Unary calls that go to one home or to several, and are sent again when that is safe.

use std::collections::BTreeMap;

use prost::Message;
use spanmq_api::{
    Error, Pattern, Reason, Token,
    internal::v1::{Parting, ToHome, envelope::Body, to_home::Request, to_relay::Answer},
    limits::MAX_PREFETCH,
    v1::{Action, ListQueuesResponse, Settle, TokenRange},
};

use super::{Call, Client, Output, Relay, Reply, Timer};
use crate::home::{Lease, parse_selector, stored_name};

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
    was_sent: bool,
    /// What the answers so far add up to.
    reply: Reply,
    stale: u64,
    bytes: usize,
}

pub fn parse_tokens(tokens: &[String]) -> Result<Vec<TokenRange>, Error> {
    if tokens.len() > MAX_PREFETCH as usize {
        let message = format!("one request settles at most {MAX_PREFETCH} tokens");
        return Err(Error::new(Reason::LimitReached, message));
    }
    let mut tokens = tokens.iter().map(|text| text.parse()).collect::<Result<Vec<Token>, _>>()?;
    tokens.sort_unstable();
    tokens.dedup();
    let mut ranges = Vec::new();
    tokens.into_iter().for_each(|token| token.push_onto(&mut ranges));
    Ok(ranges)
}

fn is_read_only(request: &Request) -> bool {
    matches!(request, Request::List(_) | Request::Browse(_))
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
        let (requests, reply) = match call {
            Call::Receive(request) => return self.receive(id, request, (now_ms, deadline_ms), out),
            Call::Ack(ack) => {
                (self.settlements(&ack.tokens, Action::Ack, ack.resent)?, Reply::Settled)
            }
            Call::Nack(nack) => {
                let action = if nack.release { Action::Release } else { Action::Nack };
                (self.settlements(&nack.tokens, action, nack.resent)?, Reply::Settled)
            }
            Call::Commit(request) => {
                let (home, transaction, response) = self.transaction(request, now_ms)?;
                ([(home, Request::Transaction(transaction))].into(), Reply::Committed(response))
            }
            Call::ListQueues(list) => {
                if !list.destination.is_empty() {
                    list.destination.parse::<Pattern>()?;
                }
                let (open, closed) =
                    self.policy.brokers().partition::<Vec<_>, _>(|it| self.open_peers.contains(it));
                let unreachable =
                    closed.into_iter().map(|it| self.policy.name(it).to_owned()).collect();
                let requests = open.into_iter().map(|home| (home, Request::List(list.clone())));
                (
                    requests.collect(),
                    Reply::Listed(ListQueuesResponse { unreachable, ..Default::default() }),
                )
            }
            Call::BrowseQueue(it) => self.for_queue(
                &it.destination,
                &it.durable,
                &it.selector,
                Request::Browse(it.clone()),
            )?,
            Call::PurgeQueue(it) => {
                self.for_queue(&it.destination, &it.durable, "", Request::Purge(it.clone()))?
            }
            Call::RedriveQueue(it) => self.for_queue(
                &it.destination,
                &it.durable,
                &it.selector,
                Request::Redrive(it.clone()),
            )?,
            Call::DeleteQueue(it) => {
                self.for_queue(&it.destination, &it.durable, "", Request::Delete(it.clone()))?
            }
        };
        let bytes = CALL_BYTES + requests.values().map(Request::encoded_len).sum::<usize>();
        if self.calls_bytes + bytes > MAX_CALLS_BYTES {
            return Err(Error::new(
                Reason::Unavailable,
                "too many calls are waiting for their homes",
            ));
        }
        self.calls_bytes += bytes;
        let handle = self.new_handle(Client::Call(id));
        let mut pending =
            Pending { handle, account, requests, was_sent: false, reply, stale: 0, bytes };
        let homes = pending.requests.keys().filter(|home| self.open_peers.contains(home));
        for home in homes.copied().collect::<Vec<_>>() {
            pending.send(home, out);
        }
        self.calls.insert(id, pending);
        self.timers.set(Timer::GiveUp(Client::Call(id)), deadline_ms.min(now_ms + longest_ms));
        self.finish_if_answered(id, out);
        Ok(())
    }

    fn for_queue(
        &self,
        destination: &str,
        durable: &str,
        selector: &str,
        request: Request,
    ) -> Result<(BTreeMap<u32, Request>, Reply), Error> {
        parse_selector(selector)?;
        let home = self.policy.home_of_all(&stored_name(destination, durable)?)?;
        Ok(([(home, request)].into(), Reply::Affected(0)))
    }

    pub(super) fn by_home(
        &self,
        ranges: Vec<TokenRange>,
    ) -> Result<BTreeMap<u32, Vec<TokenRange>>, Error> {
        let mut by_home = BTreeMap::<_, Vec<_>>::new();
        for range in ranges {
            by_home.entry(Lease(range.lease).home()).or_default().push(range);
        }
        if by_home.keys().all(|home| self.policy.contains(*home)) {
            return Ok(by_home);
        }
        Err(Error::new(Reason::InvalidToken, "a token is not from any broker of this network"))
    }

    fn settlements(
        &self,
        tokens: &[String],
        action: Action,
        resent: bool,
    ) -> Result<BTreeMap<u32, Request>, Error> {
        let settle = |ranges| {
            Request::Settle(Settle { action: action.into(), ranges, resent, ..Settle::default() })
        };
        Ok(self
            .by_home(parse_tokens(tokens)?)?
            .into_iter()
            .map(|(home, it)| (home, settle(it)))
            .collect())
    }

    fn take_call(&mut self, id: u64) -> Option<Pending> {
        let pending = self.calls.remove(&id)?;
        self.calls_bytes -= pending.bytes;
        self.handles.remove(&pending.handle);
        self.timers.remove(Timer::GiveUp(Client::Call(id)));
        Some(pending)
    }

    fn fail(&mut self, id: u64, error: Error, out: &mut impl Output) {
        self.take_call(id);
        out.finish(id, Err(error));
    }

    fn finish_if_answered(&mut self, id: u64, out: &mut impl Output) {
        if self.calls.get(&id).is_some_and(|pending| pending.requests.is_empty())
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
                || format!("{stale} of the tokens are no longer valid; any others were settled");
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
        out: &mut impl Output,
    ) {
        let Some(pending) = self.calls.get_mut(&id) else { return };
        if pending.requests.remove(&from).is_none() {
            return;
        }
        match (answer, &mut pending.reply) {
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
            (Answer::Affected(count), reply) => *reply = Reply::Affected(count),
            _ => {}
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
        let Some((&home, request)) = requests.first_key_value() else { return };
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
