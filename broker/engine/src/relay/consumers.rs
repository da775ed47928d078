//! A relay's consumers: those on a stream, and the short-lived ones behind a unary receive.

use std::{collections::BTreeMap, time::Duration};

use spanmq_api::{
    Error, Kind, Reason, check_tokens,
    checks::{check_label, consumed_name, hold_ms, invalid},
    internal::v1::{Parting, to_relay::Answer},
    limits::{DEFAULT_PREFETCH, EXPIRY_GRACE_MS, MAX_PREFETCH, MAX_SETTLED_TOKENS},
    parse_tokens,
    v1::{
        Action, ConsumeRequest, ConsumeResponse, DeliveryBatch, Drained, Gap, Pull, ReceiveRequest,
        Settle, Subscribe, Subscribed,
    },
};
use spanmq_home::{access::Account, batch_cost};

use super::{
    consumer::{Consumer, WINDOW_BYTES},
    io::{Reply, Result},
    parts::{AWAY_MS, Parts, Progress},
    shared::{Caller, MOVING_MS, REDECLARE_MS, Shared, Timer},
};

const MAX_RANGES: usize = 2 * MAX_PREFETCH as usize;
/// What a response without deliveries counts as.
const NOTICE_BYTES: u64 = 256;
/// How long a quit, or a receive that does not wait, waits for the home's answer.
const PATIENCE_MS: u64 = 5_000;

fn over_limit(what: &str, limit: usize) -> Error {
    Error::new(Reason::LimitReached, format!("the limit of {limit} {what} is reached"))
}

#[derive(Default)]
pub struct Consumers {
    all: BTreeMap<Caller, Box<Consumer>>,
    /// Of those that read several queues. Such a consumer has no declaration of its own.
    parts: BTreeMap<Caller, Parts>,
}

impl Consumers {
    /// Takes a stream's request. An error must end the stream.
    pub fn request(&mut self, cx: &mut Shared, caller: Caller, request: ConsumeRequest) -> Result {
        if let Some(subscribe) = request.subscribe {
            self.add(cx, caller, subscribe)?;
            self.declare(cx, caller);
        }
        let Some(consumer) = self.all.get_mut(&caller).filter(|it| !it.has_quit) else {
            return Ok(());
        };
        if let Some(mut settle) = request.settle {
            Action::try_from(settle.action)
                .map_err(|_| invalid("the settle's action is unknown"))?;
            hold_ms(settle.hold)?;
            settle.ranges.extend(parse_tokens(&settle.tokens)?);
            check_tokens(&settle.ranges)?;
            let in_parts = self.parts.get(&caller).map_or(0, Parts::settle_backlog);
            if consumer.state.settle_backlog() + in_parts + settle.ranges.len() > 2 * MAX_RANGES {
                return Err(over_limit("unanswered settlements", MAX_RANGES));
            }
            consumer.settle(Settle { tokens: Vec::new(), ..settle }, true, cx.out);
        }
        if let Some(pull) = request.pull {
            if !consumer.state.pulls() {
                return Err(invalid("a pull needs prefetch 0"));
            }
            consumer.set_pull(pull, cx.out);
        }
        if request.quit.is_some() {
            consumer.ending = None;
            self.leave(cx, caller);
        }
        self.advance_parts(cx, caller);
        Ok(())
    }

    fn add(&mut self, cx: &mut Shared, caller: Caller, mut to: Subscribe) -> Result<&mut Consumer> {
        if self.all.contains_key(&caller) {
            return Err(invalid("only the first request may subscribe"));
        }
        let pattern = consumed_name(&to.destination, &to.durable)?;
        if pattern.partition().is_some() {
            let message = format!("a consumer reads all partitions: name {}", pattern.whole());
            return Err(Error::new(Reason::InvalidPattern, message));
        }
        spanmq_api::Selector::check_syntax(&to.selector)?;
        check_label("consumer ID", &to.consumer_id)?;
        to.start.take_if(|it| it.or_live && !cx.routes.policy.retention.retains_any(&pattern));
        if let Some(start) = &to.start {
            start.check()?;
            cx.routes.policy.retention.check(&pattern)?;
        }
        if to.held.len() > MAX_RANGES {
            return Err(over_limit("held ranges", MAX_RANGES));
        }
        // No consumer holds this many, so the rest can only be stale.
        let mut tokens = 0;
        to.held.retain(|range| {
            tokens += u64::from(range.count);
            tokens <= MAX_SETTLED_TOKENS
        });
        let (Caller::Stream(client) | Caller::Call(client)) = caller;
        let mut account = cx.out.account_of(client);
        // From a site the ID goes with its account, and the home makes it that one's own.
        let owner = cx.routes.policy.site().is_empty().then(|| std::mem::take(&mut account));
        if to.consumer_id.is_empty() {
            (to.consumer_id, to.generation) = (cx.made_up_name(), 0);
        } else if let Some(owner) = owner.and_then(|it| Account::new(&it)) {
            to.consumer_id = owner.seal(&to.consumer_id);
        }
        to.prefetch.get_or_insert(DEFAULT_PREFETCH);
        let mut consumer = Consumer::new(to, pattern);
        consumer.account = account.into();
        Ok(self.all.entry(caller).or_insert(consumer.into()))
    }

    /// Starts a unary receive, as a consumer that pulls once.
    pub fn receive(
        &mut self,
        cx: &mut Shared,
        call: u64,
        request: ReceiveRequest,
        deadline_ms: u64,
    ) -> Result {
        let hold_ms = hold_ms(request.hold)?;
        let wait = request.wait.map(Duration::try_from).transpose();
        let wait = wait.map_err(|_| invalid("wait is negative"))?;
        let wait_ms = wait.map_or(u64::MAX, |wait| wait.as_millis().try_into().unwrap_or(u64::MAX));
        let subscribe = Subscribe {
            destination: request.destination,
            selector: request.selector,
            durable: request.durable,
            consumer_id: request.consumer_id,
            generation: request.generation,
            key_window: request.key_window,
            max_response_bytes: request.max_response_bytes,
            prefetch: Some(0),
            ..Subscribe::default()
        };
        let (caller, count) = (Caller::Call(call), request.max_messages.max(1));
        let consumer = self.add(cx, caller, subscribe)?;
        (consumer.deadline_ms, consumer.hold_ms) = (deadline_ms, hold_ms);
        consumer.set_pull(Pull { count, no_wait: wait_ms == 0, ..Pull::default() }, cx.out);
        let end_ms = cx.now_ms.saturating_add(if wait_ms == 0 { PATIENCE_MS } else { wait_ms });
        cx.timers.set(Timer::GiveUp(caller), end_ms.min(deadline_ms));
        self.declare(cx, caller);
        Ok(())
    }

    pub fn drained(&mut self, cx: &mut Shared, stream: u64, cost: u64) {
        if let Some(consumer) = self.all.get_mut(&Caller::Stream(stream)) {
            let was_full = consumer.unread_bytes >= WINDOW_BYTES;
            consumer.unread_bytes = consumer.unread_bytes.saturating_sub(cost);
            consumer.update_demand(cx.out);
            if was_full {
                self.advance_parts(cx, Caller::Stream(stream));
            }
        }
    }

    /// Ends the consumers that have lost their grant, and hands back their deliveries at no cost.
    /// Then looks again for the homes of those that are not declared.
    pub fn replan(&mut self, cx: &mut Shared) {
        let revoked = self.all.iter().filter_map(|(caller, consumer)| {
            let (Caller::Stream(id) | Caller::Call(id)) = *caller;
            Some((*caller, cx.out.revocation(id, &consumer.pattern)?))
        });
        for (caller, error) in revoked.collect::<Vec<_>>() {
            self.remove(cx, caller, Parting::Quit);
            self.end(cx, caller, Err(error));
        }
        for caller in self.all.keys().copied().collect::<Vec<_>>() {
            self.declare(cx, caller);
        }
    }

    /// Declares the consumers of a home again, since the channel to it has opened or closed.
    pub fn redeclare_at(&mut self, cx: &mut Shared, home: u32) {
        let there = self.all.iter().filter(|(_, it)| it.home == home).map(|(caller, _)| *caller);
        for caller in there.collect::<Vec<_>>() {
            self.undeclare(cx, caller);
            self.declare(cx, caller);
        }
        self.parts.values_mut().for_each(|parts| parts.reset(cx, home));
        for caller in self.parts.keys().copied().collect::<Vec<_>>() {
            self.advance_parts(cx, caller);
        }
    }

    /// Finds a consumer's home, and declares it there if the channel is open. One that is declared
    /// already stays where it is until its home sends it on, after all that the home owes it.
    pub fn declare(&mut self, cx: &mut Shared, caller: Caller) {
        let Some(consumer) = self.all.get_mut(&caller).filter(|it| it.declared.is_none()) else {
            return;
        };
        let (pattern, homes) = (&consumer.pattern, cx.routes.policy.homes_of(&consumer.pattern));
        let is_wildcard_queue = pattern.kind() == Kind::Queue && pattern.literal().is_none();
        let is_partitioned = cx.routes.policy.is_partitioned(pattern);
        if homes.len() > 1
            || is_wildcard_queue
            || is_partitioned
            || self.parts.contains_key(&caller)
        {
            consumer.home = 0;
            let parts = self.parts.entry(caller).or_insert_with(|| Parts::new(consumer, cx));
            parts.set_homes(cx, homes);
            return self.advance_parts(cx, caller);
        }
        consumer.home = homes.first().copied().unwrap_or_default();
        if cx.routes.open_peers.contains(&consumer.home) {
            consumer.declare(cx.new_handle(caller), matches!(caller, Caller::Stream(_)), cx.out);
        }
    }

    /// Does what is due for a consumer that reads several queues.
    fn advance_parts(&mut self, cx: &mut Shared, caller: Caller) {
        let Some(parts) = self.parts.get_mut(&caller) else { return };
        let Some(consumer) = self.all.get_mut(&caller) else { return };
        let Progress { responses, has_ended } = match parts.advance(cx, caller, consumer) {
            Ok(progress) => progress,
            Err(error) => return self.end(cx, caller, Err(error)),
        };
        responses.into_iter().for_each(|response| self.respond(cx, caller, response));
        if has_ended {
            self.left(cx, caller);
        }
        self.leave_if_settled(cx, caller);
    }

    fn undeclare(&mut self, cx: &mut Shared, caller: Caller) {
        if let Some(declared) = self.all.get_mut(&caller).and_then(|it| it.declared.take()) {
            cx.handles.owners.remove(&declared.handle);
        }
    }

    /// Stops a stream whose token has run out. Settlements are taken for a while, and it then
    /// leaves its home as after a quit, so that no message is charged a failure.
    pub fn wind_down(&mut self, cx: &mut Shared, caller: Caller, error: Error) {
        if let Some(consumer) = self.all.get_mut(&caller).filter(|it| !it.has_quit) {
            consumer.stop(error, cx.out);
            cx.timers.set(Timer::GiveUp(caller), cx.now_ms + EXPIRY_GRACE_MS);
            self.advance_parts(cx, caller);
            self.leave_if_settled(cx, caller);
        }
    }

    pub fn leave_if_settled(&mut self, cx: &mut Shared, caller: Caller) {
        if self.all.get(&caller).is_some_and(|it| it.is_winding_down() && it.held.is_empty()) {
            self.leave(cx, caller);
        }
    }

    /// Quits. The stream ends with the home's answer, which follows those to its settlements.
    fn leave(&mut self, cx: &mut Shared, caller: Caller) {
        if let Some(consumer) = self.all.get_mut(&caller) {
            consumer.has_quit = true;
            consumer.state.quit();
            consumer.leave(Parting::Quit, cx.out);
            let away_ms = if self.parts.contains_key(&caller) { AWAY_MS } else { 0 };
            cx.timers.set(Timer::GiveUp(caller), cx.now_ms + away_ms + PATIENCE_MS);
            self.advance_parts(cx, caller);
        }
    }

    /// Ends the stream of a consumer whose quit has been answered.
    fn left(&mut self, cx: &mut Shared, caller: Caller) {
        if let Some(consumer) = self.all.get_mut(&caller) {
            let result = consumer.ending.take().map_or(Ok(Vec::new()), Err);
            self.end(cx, caller, result);
        }
    }

    /// Tells the home that a consumer has gone, and forgets it. False if there was none.
    pub fn remove(&mut self, cx: &mut Shared, caller: Caller, parting: Parting) -> bool {
        if let Some(consumer) = self.all.get(&caller).filter(|it| !it.has_quit) {
            consumer.leave(parting, cx.out);
        }
        if let Some((parts, consumer)) = self.parts.remove(&caller).zip(self.all.get_mut(&caller)) {
            parts.close(cx, consumer, parting);
        }
        self.undeclare(cx, caller);
        cx.timers.remove(Timer::Redeclare(caller));
        cx.timers.remove(Timer::GiveUp(caller));
        self.all.remove(&caller).is_some()
    }

    /// Removes a consumer, and ends its stream or answers its receive.
    pub fn end(&mut self, cx: &mut Shared, caller: Caller, with: Result<Vec<DeliveryBatch>>) {
        match caller {
            Caller::Stream(stream) => {
                self.remove(cx, caller, Parting::Vanished);
                cx.out.end(stream, with.map(drop));
            }
            Caller::Call(call) => {
                self.remove(cx, caller, Parting::Received);
                cx.out.finish(call, with.map(Reply::Received));
            }
        }
    }

    /// The time is up for a receive, a quit or a wind-down.
    pub fn timed_out(&mut self, cx: &mut Shared, caller: Caller) {
        let Some(consumer) = self.all.get_mut(&caller) else { return };
        let parts = self.parts.get_mut(&caller);
        let waited = !consumer.has_quit && (consumer.declared.is_some() || parts.is_some());
        let (pull, mut home, mut batches) = (consumer.state.pull(), consumer.home, Vec::new());
        let mut is_over = consumer.attached;
        if let Some(parts) = parts {
            (home, batches) = (parts.missing_home().unwrap_or(home), parts.take_batches());
            let may_look_again = !pull.no_wait && cx.now_ms < consumer.deadline_ms;
            is_over &= !(batches.is_empty() && parts.is_flowing() && may_look_again);
        }
        if consumer.is_winding_down() {
            self.leave(cx, caller);
        } else if waited && is_over {
            self.end(cx, caller, Ok(batches));
        } else if waited && !pull.no_wait && cx.now_ms < consumer.deadline_ms {
            // The wait was shorter than the way to the home, which may well have a message.
            consumer.set_pull(Pull { no_wait: true, ..pull }, cx.out);
            cx.timers.set(Timer::GiveUp(caller), consumer.deadline_ms.min(cx.now_ms + PATIENCE_MS));
            self.advance_parts(cx, caller);
        } else {
            self.end(cx, caller, Err(cx.routes.out_of_reach(home)));
        }
    }

    /// Takes a home's answer, and passes on what the client is to hear.
    pub fn answered(
        &mut self,
        cx: &mut Shared,
        caller: Caller,
        from: (u32, u64),
        mut answer: Answer,
    ) {
        let Some(consumer) = self.all.get_mut(&caller) else { return };
        if !self.parts.get(&caller).map_or(consumer.home == from.0, |it| it.has_asked(from)) {
            return;
        }
        if let Answer::IsPartial(is_partial) = answer {
            return *consumer.is_partial.get_or_insert_default() |= is_partial;
        }
        if let Answer::Deliver(deliver) = &mut answer {
            deliver.make_consecutive();
        }
        if let Some(parts) = self.parts.get_mut(&caller) {
            return match parts.answered(cx, (caller, consumer), from, answer) {
                Ok(()) => self.advance_parts(cx, caller),
                Err(error) => self.end(cx, caller, Err(error)),
            };
        }
        let mut response = ConsumeResponse::default();
        match answer {
            Answer::Done(_) if !consumer.attached => {
                consumer.attached = true;
                let broker = cx.routes.policy.name(cx.routes.policy.me).to_owned();
                let (waited_until_ms, session) =
                    (consumer.waited_until_ms, consumer.session.take());
                response.subscribed = Some(Subscribed { broker, waited_until_ms, session });
                consumer.state.keep_session();
            }
            Answer::Session(session) => consumer.session = Some(session.into()),
            Answer::WaitedUntilMs(until_ms) => consumer.waited_until_ms = until_ms,
            Answer::Deliver(deliver) if consumer.is_winding_down() => {
                let tokens = deliver.batches.iter().filter_map(|batch| batch.tokens);
                consumer.release(tokens.collect(), cx.out);
            }
            Answer::Deliver(deliver) => response.batches = consumer.accept(deliver.batches, cx.out),
            Answer::Settled(settled) => response.settled = consumer.settled(settled),
            Answer::Drained(drained) => {
                response.drained = consumer.drained(drained.id).map(|id| Drained { id });
            }
            Answer::Revoked(revoked) => consumer.revoke(revoked.ranges),
            Answer::Left(_) => return self.left(cx, caller),
            Answer::Moving(_) => {
                self.undeclare(cx, caller);
                return cx.timers.set(Timer::Redeclare(caller), cx.now_ms + MOVING_MS);
            }
            Answer::Refusal(refusal) => {
                self.undeclare(cx, caller);
                return match Error::from(refusal) {
                    error if error.reason() == Reason::Unavailable => {
                        cx.timers.set(Timer::Redeclare(caller), cx.now_ms + REDECLARE_MS);
                    }
                    error => self.end(cx, caller, Err(error)),
                };
            }
            _ => {}
        }
        response.revoked = consumer.take_revoked();
        self.respond(cx, caller, response);
    }

    /// Gives the client a response, unless that is empty. It may be the end of a receive.
    fn respond(&mut self, cx: &mut Shared, caller: Caller, response: ConsumeResponse) {
        let Some(consumer) = self.all.get_mut(&caller) else { return };
        if response.subscribed.is_some() && consumer.state.subscribe.start.take().is_some() {
            // A home of an earlier release has said nothing.
            let (knows_start, has_gap) =
                (consumer.is_partial.is_some(), consumer.is_partial == Some(true));
            self.respond(cx, caller, ConsumeResponse { knows_start, ..response });
            let gap = has_gap.then(Gap::of_retention);
            return self.respond(cx, caller, ConsumeResponse { gap, ..Default::default() });
        }
        let Caller::Stream(stream) = caller else {
            if !response.batches.is_empty() || response.drained.is_some() {
                self.end(cx, caller, Ok(response.batches));
            }
            return;
        };
        if response != ConsumeResponse::default() {
            let cost = response.batches.iter().map(batch_cost).sum::<u64>().max(NOTICE_BYTES);
            consumer.unread_bytes += cost;
            consumer.largest_delivery_bytes = consumer.largest_delivery_bytes.max(cost);
            // Deliveries stop at the window. Only answers to its own requests can pile up past it.
            let sent_bytes = consumer.most_extra_bytes + consumer.largest_delivery_bytes;
            if consumer.unread_bytes > 32 * WINDOW_BYTES + sent_bytes {
                let message = "this consumer sends requests and does not read the responses";
                return self.end(cx, caller, Err(Error::new(Reason::LimitReached, message)));
            }
            cx.out.respond(stream, response, cost);
        }
        consumer.update_demand(cx.out);
    }
}
