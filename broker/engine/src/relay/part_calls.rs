//! Admin calls on a durable subscription that has several homes, or on a partitioned queue. Each
//! goes to one part after another, and adds their answers up. One that cannot be undone first hears
//! from every home, since a channel may still be open to one that has died.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Destination, Error, Pattern, Reason,
    checks::{check_edit, check_label, parse_selector, stored_name},
    counted,
    internal::v1::{Restore, to_home::Request, to_relay::Answer},
    v1::{BrowseQueueRequest, Kept, RedriveQueueResponse, RewindSubscriptionResponse},
};
use spanmq_home::{policy::Policy, read_part};

use super::{
    calls::is_destructive,
    io::{Call, Reply, Result},
    shared::{Caller, MOVING_MS, Shared, Timer},
};

/// What the calls may take in all, each counting as at least `CALL_BYTES`.
const MAX_CALLS_BYTES: usize = 64 << 20;
const CALL_BYTES: usize = 64 << 10;
/// A browse's cursor has the place of its home above these bits, and that home's own cursor in them.
const CURSOR_BITS: u32 = 58;

/// A request, if it is for something that has several parts.
pub fn request_of(policy: &Policy, call: &Call) -> Result<Option<(Pattern, Request)>> {
    let (pattern, request) = match call {
        Call::BrowseQueue(it) => {
            parse_selector(&it.selector)?;
            (stored_name(&it.destination, &it.durable)?, Request::Browse(it.clone()))
        }
        Call::RedriveQueue(it) => {
            parse_selector(&it.selector)?;
            (stored_name(&it.destination, &it.durable)?, Request::Redrive(it.clone()))
        }
        Call::PurgeQueue(it) => {
            (stored_name(&it.destination, &it.durable)?, Request::Purge(it.clone()))
        }
        Call::Edit(it) => {
            check_edit(it)?;
            (stored_name(&it.destination, &it.durable)?, Request::Edit(it.clone().into()))
        }
        Call::SetPaused(it) => {
            (stored_name(&it.destination, &it.durable)?, Request::SetPaused(it.clone()))
        }
        Call::DeleteQueue(it) => {
            (stored_name(&it.destination, &it.durable)?, Request::Delete(it.clone()))
        }
        // This goes the same way with one home.
        Call::RewindSubscription(it) => {
            let pattern = stored_name(&it.destination, &it.durable)?;
            it.start.clone().unwrap_or_default().check()?;
            policy.retention.check(&pattern)?;
            return Ok(Some((pattern, Request::Rewind(it.clone().into()))));
        }
        Call::Restore(it) => {
            check_label("restore ID", &it.id)?;
            let part = read_part(it.part.clone())?;
            let pattern: Pattern = part.created.as_ref().map_or("", |it| &it.pattern).parse()?;
            (
                pattern.whole(),
                Request::Restore(Restore { id: it.id.clone(), part: Some(part) }.into()),
            )
        }
        _ => return Ok(None),
    };
    if let Some(one) =
        pattern.literal().filter(|it| it.partition().is_some() && !policy.is_current(it))
    {
        let has = counted(policy.partitions(one).into(), "partition");
        return Err(Error::new(
            Reason::NotFound,
            format!("there is no {one}: its queue has {has}"),
        ));
    }
    let has_parts = policy.only_home_of(&pattern).is_none() || policy.is_partitioned(&pattern);
    Ok(has_parts.then_some((pattern, request)))
}

/// A partition, which is the same part wherever it moves, or else all that one home has.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Partition(Destination),
    At(u32),
}

struct PartCall {
    pattern: Pattern,
    request: Request,
    account: String,
    bytes: usize,
    /// The parts that have answered, and the generation of the homes that they answered under.
    done: BTreeSet<Part>,
    generation: u64,
    /// The home that is working on it, and the handle.
    asked: Option<(u32, u64)>,
    /// What was asked last is only whether the home is up.
    is_probing: bool,
    /// The homes that have answered that.
    heard: BTreeSet<u32>,
    /// The part that was asked last.
    part: Part,
    /// A browse has passed its last part.
    is_over: bool,
    /// Some home has had the subscription.
    was_found: bool,
    not_found: Option<Error>,
    count: u64,
    kept: Vec<Kept>,
    /// As in the response to a rewind.
    is_partial: bool,
}

#[derive(Default)]
pub struct PartCalls {
    pending: BTreeMap<u64, PartCall>,
    bytes: usize,
}

fn destination_of(request: &mut Request) -> Option<&mut String> {
    match request {
        Request::Browse(it) => Some(&mut it.destination),
        Request::Purge(it) => Some(&mut it.destination),
        Request::Redrive(it) => Some(&mut it.destination),
        Request::Edit(it) => Some(&mut it.destination),
        Request::SetPaused(it) => Some(&mut it.destination),
        Request::Delete(it) => Some(&mut it.destination),
        _ => None,
    }
}

fn durable_of(request: &Request) -> &str {
    match request {
        Request::Purge(it) => &it.durable,
        Request::Redrive(it) => &it.durable,
        Request::Edit(it) => &it.durable,
        Request::SetPaused(it) => &it.durable,
        Request::Delete(it) => &it.durable,
        _ => "",
    }
}

impl PartCall {
    fn is_destructive(&self) -> bool {
        is_destructive(&self.request)
    }

    /// Whether the home that is being asked may have changed something.
    fn is_in_doubt(&self) -> bool {
        self.is_destructive() && !self.is_probing
    }

    /// A part whose home must show that it is up before the call goes on.
    fn unheard(&self, parts: &[(Part, u32)]) -> Option<(Part, u32)> {
        let is_spread = parts.iter().any(|(_, home)| *home != parts[0].1);
        let mut left = parts.iter().filter(|(part, _)| !self.done.contains(part));
        left.find(|(_, home)| !self.heard.contains(home))
            .filter(|_| is_spread && self.is_destructive())
            .cloned()
    }

    /// Each part with its home. A home restores all its partitions at once.
    fn parts(&self, policy: &Policy) -> Vec<(Part, u32)> {
        let by_partition =
            policy.is_partitioned(&self.pattern) && !matches!(self.request, Request::Restore(_));
        match self.pattern.literal().filter(|_| by_partition) {
            Some(queue) => policy
                .parts_of(queue)
                .into_iter()
                .map(|(name, home)| (Part::Partition(name), home))
                .collect(),
            None => {
                policy.homes_of(&self.pattern).into_iter().map(|it| (Part::At(it), it)).collect()
            }
        }
    }

    fn next_part(&self, parts: &[(Part, u32)]) -> Option<(Part, u32)> {
        let mut parts = parts.iter().cloned();
        match &self.request {
            _ if self.is_over => None,
            Request::Browse(it) => parts.nth((it.cursor >> CURSOR_BITS) as usize),
            Request::Redrive(it) if (1..=self.count).contains(&it.max_messages) => None,
            _ => parts.find(|(part, _)| !self.done.contains(part)),
        }
    }

    fn request_for_one(&self) -> Request {
        let mut request = self.request.clone();
        if self.is_probing {
            // A browse from past the end reads no message, and a home of any release answers it.
            request = Request::Browse(BrowseQueueRequest {
                destination: self.pattern.to_string(),
                durable: durable_of(&request).into(),
                cursor: u64::MAX,
                ..Default::default()
            });
        }
        match &mut request {
            Request::Browse(it) => it.cursor &= (1 << CURSOR_BITS) - 1,
            Request::Redrive(it) => it.max_messages = it.max_messages.saturating_sub(self.count),
            _ => {}
        }
        if let (Part::Partition(name), Some(destination)) =
            (&self.part, destination_of(&mut request))
        {
            *destination = name.to_string();
        }
        request
    }

    /// Moves a browse's cursor to where a home's page has ended, which is zero at its end.
    fn turn_page(&mut self, homes: usize, ended_at: u64) -> Result<u64> {
        let Request::Browse(it) = &mut self.request else { return Ok(0) };
        let place = (it.cursor >> CURSOR_BITS) + u64::from(ended_at == 0);
        if ended_at >> CURSOR_BITS > 0 || homes > 1 << (u64::BITS - CURSOR_BITS) {
            let message = format!("a cursor has no room for the {homes} homes of {}", self.pattern);
            return Err(Error::new(Reason::LimitReached, message));
        }
        self.is_over = place >= homes as u64;
        it.cursor = if self.is_over { 0 } else { place << CURSOR_BITS | ended_at };
        Ok(it.cursor)
    }

    fn in_no_partition(&self) -> Error {
        let message = match &self.request {
            Request::Edit(it) if !it.id.is_empty() => {
                format!("{} has no message with the ID {:?}", self.pattern, it.id)
            }
            _ => format!("there is no {}", self.pattern),
        };
        Error::new(Reason::NotFound, message)
    }

    fn result(&mut self) -> Result<Reply> {
        self.not_found.take().filter(|_| !self.was_found).map_or(Ok(()), Err)?;
        let (redriven, kept) = (self.count, std::mem::take(&mut self.kept));
        Ok(match self.request {
            Request::Browse(_) => {
                Reply::Browsed { batches: Vec::new(), states: Vec::new(), cursor: 0 }
            }
            Request::Edit(_) => Reply::Edited { count: self.count, kept },
            Request::Redrive(_) => Reply::Redriven(RedriveQueueResponse { redriven, kept }),
            Request::Rewind(_) => Reply::Rewound(RewindSubscriptionResponse {
                rewound: self.count,
                is_partial: self.is_partial,
            }),
            _ => Reply::Affected(self.count),
        })
    }
}

impl PartCalls {
    pub fn start(
        &mut self,
        cx: &mut Shared,
        id: u64,
        ((pattern, request), account): ((Pattern, Request), String),
        deadline_ms: u64,
    ) -> Result {
        let homes = cx.routes.policy.homes_of(&pattern);
        homes.into_iter().try_for_each(|home| cx.routes.check_understood(home, &request))?;
        let bytes = CALL_BYTES + request.encoded_len();
        if self.bytes > 0 && self.bytes + bytes > MAX_CALLS_BYTES {
            return Err(Error::new(
                Reason::Unavailable,
                "too many calls are waiting for their homes",
            ));
        }
        self.bytes += bytes;
        let was_found = matches!(&request, Request::Browse(it) if it.cursor != 0);
        let (done, generation, asked, not_found, count, kept) = Default::default();
        let call = PartCall {
            pattern,
            request,
            account,
            bytes,
            done,
            generation,
            asked,
            is_probing: false,
            heard: BTreeSet::new(),
            part: Part::At(0),
            is_over: false,
            was_found,
            not_found,
            count,
            kept,
            is_partial: false,
        };
        self.pending.insert(id, call);
        cx.timers.set(Timer::GiveUp(Caller::Call(id)), deadline_ms);
        self.advance(cx, id);
        Ok(())
    }

    pub fn contains(&self, id: u64) -> bool {
        self.pending.contains_key(&id)
    }

    /// Asks the next home, or answers the call if there is none.
    pub fn advance(&mut self, cx: &mut Shared, id: u64) {
        let Some(call) = self.pending.get_mut(&id).filter(|it| it.asked.is_none()) else { return };
        let (policy, open_peers) = (&cx.routes.policy, &cx.routes.open_peers);
        if std::mem::replace(&mut call.generation, policy.generation()) != policy.generation() {
            // Messages may have moved to a home that has had its turn.
            call.done.retain(|part| matches!(part, Part::Partition(_)));
        }
        let parts = call.parts(policy);
        let Some((part, home)) = call.next_part(&parts) else {
            let result = call.result();
            return self.finish(cx, id, result);
        };
        // What cannot be undone begins only if it can end.
        let is_ready =
            |(part, home): &(Part, u32)| call.done.contains(part) || open_peers.contains(home);
        if open_peers.contains(&home) && (!call.is_destructive() || parts.iter().all(is_ready)) {
            let unheard = call.unheard(&parts);
            call.is_probing = unheard.is_some();
            let (part, home) = unheard.unwrap_or((part, home));
            let handle = cx.new_handle(Caller::Call(id));
            (call.asked, call.part) = (Some((home, handle)), part);
            cx.send_for_part(home, handle, call.request_for_one(), &call.account);
        }
    }

    /// The plan has changed, or a channel has opened.
    pub fn advance_all(&mut self, cx: &mut Shared) {
        for id in self.pending.keys().copied().collect::<Vec<_>>() {
            self.advance(cx, id);
        }
    }

    pub fn answered(&mut self, cx: &mut Shared, id: u64, from: u32, answer: Answer) {
        let call = self.pending.get_mut(&id).filter(|it| it.asked.is_some_and(|it| it.0 == from));
        let Some(call) = call else { return };
        if let Answer::Kept(kept) = answer {
            return match call.kept.iter_mut().find(|it| it.refusal == kept.refusal) {
                Some(same) => same.count += kept.count,
                None => call.kept.push(kept),
            };
        }
        let Some((home, handle)) = call.asked.take() else { return };
        cx.handles.owners.remove(&handle);
        let (mut batches, mut states, mut ended_at) = (Vec::new(), Vec::new(), 0);
        match answer {
            Answer::Moving(_) => return cx.timers.set(Timer::Reroute(id), cx.now_ms + MOVING_MS),
            Answer::Refusal(it) if it.reason != Reason::NotFound.as_str() => {
                return self.fail(cx, id, it.into());
            }
            _ if call.is_probing => {
                call.heard.insert(home);
                return self.advance(cx, id);
            }
            Answer::Refusal(it) => {
                call.not_found = Some(if let Part::At(_) = call.part {
                    it.into()
                } else {
                    call.in_no_partition()
                });
            }
            Answer::Affected(count) => (call.count, call.was_found) = (call.count + count, true),
            Answer::Rewound(it) => {
                (call.count, call.was_found) = (call.count + it.rewound, true);
                call.is_partial |= it.is_partial;
            }
            Answer::Browsed(it) => {
                (batches, states, ended_at, call.was_found) =
                    (it.batches, it.states, it.cursor, true)
            }
            _ => {}
        }
        call.done.insert(call.part.clone());
        match call.turn_page(call.parts(&cx.routes.policy).len(), ended_at) {
            Ok(_) if batches.is_empty() && ended_at == 0 => self.advance(cx, id),
            page => {
                self.finish(cx, id, page.map(|cursor| Reply::Browsed { batches, states, cursor }))
            }
        }
    }

    pub fn closed(&mut self, cx: &mut Shared, home: u32) {
        self.pending.values_mut().for_each(|call| _ = call.heard.remove(&home));
        let lost = self.pending.iter().filter(|(_, it)| it.asked.is_some_and(|it| it.0 == home));
        for id in lost.map(|(id, _)| *id).collect::<Vec<_>>() {
            match self.pending.get_mut(&id).filter(|it| !it.is_in_doubt()) {
                Some(call) => _ = call.asked.take().map(|it| cx.handles.owners.remove(&it.1)),
                None => self.give_up(cx, id),
            }
        }
    }

    pub fn give_up(&mut self, cx: &mut Shared, id: u64) {
        let Some(call) = self.pending.get(&id) else { return };
        let mut homes = cx.routes.policy.homes_of(&call.pattern).into_iter();
        let error = match (call.asked, homes.find(|it| !cx.routes.open_peers.contains(it))) {
            (Some((home, _)), _) if call.is_in_doubt() => {
                let name = cx.routes.policy.name(home);
                let message = format!("broker {name} did not answer; it may have done this");
                Error::new(Reason::OutcomeUnknown, message)
            }
            (Some((home, _)), _) | (None, Some(home)) => cx.routes.out_of_reach(home),
            (None, None) => Error::new(
                Reason::Unavailable,
                format!("{} is moving to another home", call.pattern),
            ),
        };
        self.fail(cx, id, error);
    }

    /// The error says what other homes have done.
    fn fail(&mut self, cx: &mut Shared, id: u64, mut error: Error) {
        if let Some(call) = self.pending.get(&id).filter(|it| it.is_destructive() && it.was_found) {
            let others = if let Part::At(_) = call.part { "homes" } else { "partitions" };
            let mut message = format!("{}; other {others} have done it", error.message());
            if !matches!(call.request, Request::SetPaused(_)) {
                message += &format!(", for {} messages", call.count);
            }
            // UNAVAILABLE would say that nothing was done, and have the call repeated.
            let is_passing = error.reason() == Reason::Unavailable;
            error = Error::new(
                if is_passing { Reason::OutcomeUnknown } else { error.reason() },
                message,
            );
        }
        self.finish(cx, id, Err(error));
    }

    fn finish(&mut self, cx: &mut Shared, id: u64, result: Result<Reply>) {
        self.remove(cx, id);
        cx.out.finish(id, result);
    }

    pub fn remove(&mut self, cx: &mut Shared, id: u64) {
        let Some(call) = self.pending.remove(&id) else { return };
        self.bytes -= call.bytes;
        call.asked.iter().for_each(|(_, handle)| _ = cx.handles.owners.remove(handle));
        cx.timers.remove(Timer::GiveUp(Caller::Call(id)));
        cx.timers.remove(Timer::Reroute(id));
    }
}
