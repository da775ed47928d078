//! Consumers: those on a stream, and the short-lived ones behind a unary receive.

use std::time::Duration;

use spanmq_api::{
    Error, Pattern, Reason, check_tokens,
    checks::{check_label, hold_ms, invalid, stored_name},
    internal::v1::{Parting, to_relay::Answer},
    limits::{DEFAULT_PREFETCH, MAX_PREFETCH, MAX_SETTLED_TOKENS},
    parse_tokens,
    v1::{
        Action, ConsumeRequest, ConsumeResponse, DeliveryBatch, Drained, Pull, Quit,
        ReceiveRequest, Settle, Subscribe, Subscribed,
    },
};
use spanmq_home::batch_cost;

use super::{
    Client, MOVING_MS, Output, Relay, Reply, Timer,
    consumer::{Consumer, WINDOW_BYTES},
};

const MAX_CONSUMERS: usize = 200_000;
const MAX_RANGES: usize = 2 * MAX_PREFETCH as usize;
/// What a response without deliveries counts as.
const NOTICE_BYTES: u64 = 256;
const REDECLARE_MS: u64 = 200;
/// How long a quit, or a receive that does not wait, waits for the home's answer.
pub(super) const PATIENCE_MS: u64 = 5_000;

fn over_limit(what: &str, limit: usize) -> Error {
    Error::new(Reason::LimitReached, format!("the limit of {limit} {what} is reached"))
}

impl Relay {
    /// Takes a request of a stream whose first one subscribes to a queue or has a durable name.
    pub fn request(
        &mut self,
        stream: u64,
        request: ConsumeRequest,
        now_ms: u64,
        out: &mut impl Output,
    ) {
        let client = Client::Stream(stream);
        if let Err(error) = self.try_request(client, request, now_ms, out) {
            self.dismiss(client, Parting::Vanished, out);
            out.end(stream, Err(error));
        }
    }

    fn try_request(
        &mut self,
        client: Client,
        request: ConsumeRequest,
        now_ms: u64,
        out: &mut impl Output,
    ) -> Result<(), Error> {
        if let Some(subscribe) = request.subscribe {
            self.add_consumer(client, subscribe)?;
            self.declare(client, out);
        }
        let Some(consumer) = self.consumers.get_mut(&client).filter(|it| it.quit.is_none()) else {
            return Ok(());
        };
        if let Some(mut settle) = request.settle {
            Action::try_from(settle.action)
                .map_err(|_| invalid("the settle's action is unknown"))?;
            hold_ms(settle.hold)?;
            settle.ranges.extend(parse_tokens(&settle.tokens)?);
            check_tokens(&settle.ranges)?;
            if consumer.state.settle_backlog() + settle.ranges.len() > 2 * MAX_RANGES {
                return Err(over_limit("unanswered settlements", MAX_RANGES));
            }
            consumer.settle(Settle { tokens: Vec::new(), ..settle }, true, out);
        }
        if let Some(pull) = request.pull {
            if !consumer.state.pulls() {
                return Err(invalid("a pull needs prefetch 0"));
            }
            consumer.set_pull(pull, out);
        }
        if request.quit.is_some() {
            consumer.ending = None;
            self.leave(client, now_ms, out);
        }
        Ok(())
    }

    fn add_consumer(
        &mut self,
        client: Client,
        mut subscribe: Subscribe,
    ) -> Result<&mut Consumer, Error> {
        if self.consumers.contains_key(&client) {
            return Err(invalid("only the first request may subscribe"));
        }
        let pattern = stored_name(&subscribe.destination, &subscribe.durable)?;
        spanmq_api::Selector::check_syntax(&subscribe.selector)?;
        check_label("consumer ID", &subscribe.consumer_id)?;
        if self.consumers.len() >= MAX_CONSUMERS {
            return Err(over_limit("consumers on one broker", MAX_CONSUMERS));
        }
        if subscribe.held.len() > MAX_RANGES {
            return Err(over_limit("held ranges", MAX_RANGES));
        }
        // No consumer holds this many, so the rest can only be stale.
        let mut tokens = 0;
        subscribe.held.retain(|range| {
            tokens += u64::from(range.count);
            tokens <= MAX_SETTLED_TOKENS
        });
        let home = self.policy.home_of_all(&pattern)?;
        if subscribe.consumer_id.is_empty() {
            (subscribe.consumer_id, subscribe.generation) = (self.made_up_name(), 0);
        }
        subscribe.name.clear();
        subscribe.pod.clear();
        subscribe.prefetch.get_or_insert(DEFAULT_PREFETCH);
        Ok(self.consumers.entry(client).or_insert(Consumer::new(subscribe, pattern, home)))
    }

    /// Responses of this cost have been written out.
    pub fn drained(&mut self, stream: u64, cost: u64, out: &mut impl Output) {
        if let Some(consumer) = self.consumers.get_mut(&Client::Stream(stream)) {
            consumer.unread_bytes = consumer.unread_bytes.saturating_sub(cost);
            consumer.update_demand(out);
        }
    }

    /// The stream has ended without a quit. Its deliveries are kept for a grace.
    pub fn gone(&mut self, stream: u64, out: &mut impl Output) {
        self.dismiss(Client::Stream(stream), Parting::Vanished, out);
    }

    /// Sends a client away for good, and hands back its deliveries at no cost.
    pub fn quit(&mut self, stream: u64, reason: String, out: &mut impl Output) {
        if self.dismiss(Client::Stream(stream), Parting::Quit, out) {
            let quit = Some(Quit { reason });
            out.respond(stream, ConsumeResponse { quit, ..ConsumeResponse::default() }, 0);
            out.end(stream, Ok(()));
        }
    }

    /// Ends the streams and receives that `why` has an error for, and hands back their deliveries
    /// at no cost.
    pub fn expel<O: Output>(
        &mut self,
        out: &mut O,
        why: impl Fn(&O, u64, &Pattern) -> Option<Error>,
    ) {
        let error_of = |(client, consumer): (&Client, &Consumer)| {
            let (Client::Stream(id) | Client::Call(id)) = *client;
            Some((*client, why(out, id, &consumer.pattern)?))
        };
        for (client, error) in self.consumers.iter().filter_map(error_of).collect::<Vec<_>>() {
            self.dismiss(client, Parting::Quit, out);
            self.end(client, Err(error), out);
        }
    }

    pub(super) fn receive(
        &mut self,
        call: u64,
        request: ReceiveRequest,
        (now_ms, deadline_ms): (u64, u64),
        out: &mut impl Output,
    ) -> Result<(), Error> {
        let ReceiveRequest {
            destination,
            selector,
            durable,
            max_messages,
            wait,
            consumer_id,
            generation,
            hold,
            key_window,
            max_response_bytes,
        } = request;
        let hold_ms = hold_ms(hold)?;
        let wait =
            wait.map(Duration::try_from).transpose().map_err(|_| invalid("wait is negative"))?;
        let wait_ms = wait.map_or(u64::MAX, |wait| wait.as_millis().try_into().unwrap_or(u64::MAX));
        let subscribe = Subscribe {
            destination,
            selector,
            durable,
            consumer_id,
            generation,
            key_window,
            max_response_bytes,
            prefetch: Some(0),
            ..Subscribe::default()
        };
        let client = Client::Call(call);
        let consumer = self.add_consumer(client, subscribe)?;
        (consumer.deadline_ms, consumer.hold_ms) = (deadline_ms, hold_ms);
        consumer.set_pull(Pull { id: 0, count: max_messages.max(1), no_wait: wait_ms == 0 }, out);
        let end_ms = now_ms.saturating_add(if wait_ms == 0 { PATIENCE_MS } else { wait_ms });
        self.timers.set(Timer::GiveUp(client), end_ms.min(deadline_ms));
        self.declare(client, out);
        Ok(())
    }

    pub(super) fn consumers_at(&self, home: u32) -> Vec<Client> {
        self.consumers.iter().filter(|(_, it)| it.home == home).map(|(client, _)| *client).collect()
    }

    /// One that is declared stays until its home sends it on, after all that the home owes it.
    pub(super) fn declare(&mut self, client: Client, out: &mut impl Output) {
        let Some(consumer) = self.consumers.get_mut(&client).filter(|it| it.link.is_none()) else {
            return;
        };
        match self.policy.home_of_all(&consumer.pattern) {
            Ok(home) => consumer.home = home,
            Err(error) => return self.end(client, Err(error), out),
        }
        if self.open_peers.contains(&consumer.home) {
            let handle = self.new_handle(client);
            self.consumers.entry(client).and_modify(|consumer| consumer.declare(handle, out));
        }
    }

    pub(super) fn unlink(&mut self, client: Client) {
        if let Some(link) = self.consumers.get_mut(&client).and_then(|it| it.link.take()) {
            self.handles.remove(&link.handle);
        }
    }

    /// Tells the home, and forgets the consumer. False if there was none.
    pub(super) fn dismiss(
        &mut self,
        client: Client,
        parting: Parting,
        out: &mut impl Output,
    ) -> bool {
        if let Some(consumer) = self.consumers.get(&client).filter(|it| it.quit.is_none()) {
            consumer.leave(parting, out);
        }
        self.unlink(client);
        self.timers.remove(Timer::Redeclare(client));
        self.timers.remove(Timer::GiveUp(client));
        self.consumers.remove(&client).is_some()
    }

    fn end(
        &mut self,
        client: Client,
        result: Result<Vec<DeliveryBatch>, Error>,
        out: &mut impl Output,
    ) {
        match client {
            Client::Stream(stream) => {
                self.dismiss(client, Parting::Vanished, out);
                out.end(stream, result.map(drop));
            }
            Client::Call(call) => {
                self.dismiss(client, Parting::Received, out);
                out.finish(call, result.map(Reply::Received));
            }
        }
    }

    pub(super) fn consumer_timed_out(
        &mut self,
        client: Client,
        now_ms: u64,
        out: &mut impl Output,
    ) {
        let Some(consumer) = self.consumers.get_mut(&client) else { return };
        let (waited, home) = (consumer.quit.is_none() && consumer.link.is_some(), consumer.home);
        if waited
            && !consumer.attached
            && !consumer.state.pull().no_wait
            && now_ms < consumer.deadline_ms
        {
            // The wait was shorter than the way to the home, which may well have a message.
            consumer.set_pull(Pull { no_wait: true, ..consumer.state.pull() }, out);
            self.timers.set(Timer::GiveUp(client), consumer.deadline_ms.min(now_ms + PATIENCE_MS));
        } else if waited && consumer.attached {
            self.end(client, Ok(Vec::new()), out);
        } else {
            self.end(client, Err(self.out_of_reach(home)), out);
        }
    }

    pub(super) fn consumer_answered(
        &mut self,
        client: Client,
        answer: Answer,
        now_ms: u64,
        out: &mut impl Output,
    ) {
        let Some(consumer) = self.consumers.get_mut(&client) else { return };
        let mut response = ConsumeResponse::default();
        match answer {
            Answer::Done(_) if !consumer.attached => {
                consumer.attached = true;
                let broker = self.policy.name(self.policy.me).to_owned();
                response.subscribed = Some(Subscribed { broker });
            }
            Answer::Deliver(deliver) if consumer.is_winding_down() => {
                consumer.turn_back(&deliver.batches, out);
            }
            Answer::Deliver(deliver) => response.batches = consumer.accept(deliver.batches, out),
            Answer::Settled(settled) => response.settled = consumer.settled(settled),
            Answer::Drained(drained) => {
                response.drained = consumer.drained(drained.id).map(|id| Drained { id });
            }
            Answer::Revoked(revoked) => consumer.revoke(revoked.ranges),
            Answer::Left(_) => {
                let result = consumer.ending.take().map_or(Ok(Vec::new()), Err);
                return self.end(client, result, out);
            }
            Answer::Moving(_) => {
                self.unlink(client);
                return self.timers.set(Timer::Redeclare(client), now_ms + MOVING_MS);
            }
            Answer::Refusal(refusal) => {
                self.unlink(client);
                return match Error::from(refusal) {
                    error if error.reason() == Reason::Unavailable => {
                        self.timers.set(Timer::Redeclare(client), now_ms + REDECLARE_MS);
                    }
                    error => self.end(client, Err(error), out),
                };
            }
            _ => {}
        }
        response.revoked = consumer.take_revoked();
        match client {
            Client::Stream(stream) => self.respond(stream, response, out),
            Client::Call(_) if !response.batches.is_empty() || response.drained.is_some() => {
                self.end(client, Ok(response.batches), out);
            }
            Client::Call(_) => {}
        }
    }

    fn respond(&mut self, stream: u64, response: ConsumeResponse, out: &mut impl Output) {
        let Some(consumer) = self.consumers.get_mut(&Client::Stream(stream)) else { return };
        if response != ConsumeResponse::default() {
            let cost = response.batches.iter().map(batch_cost).sum::<u64>().max(NOTICE_BYTES);
            consumer.unread_bytes += cost;
            consumer.largest_delivery_bytes = consumer.largest_delivery_bytes.max(cost);
            // Deliveries stop at the window. Only answers to its own requests can pile up past it.
            if consumer.unread_bytes > 32 * WINDOW_BYTES + consumer.largest_delivery_bytes {
                let message = "this consumer sends requests and does not read the responses";
                return self.end(
                    Client::Stream(stream),
                    Err(Error::new(Reason::LimitReached, message)),
                    out,
                );
            }
            out.respond(stream, response, cost);
        }
        consumer.update_demand(out);
    }
}
