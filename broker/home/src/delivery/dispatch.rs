//! Shares a queue's ready messages out among the consumers that have credit.

use spanmq_api::{
    Lease, Selector,
    internal::v1::{Deliver, QueueRole, to_relay::Answer},
    v1::{DeliveryBatch, Drained},
};
use spanmq_store::StoreResult;

use super::{
    consumers::{Attachment, batch_cost, number_of, turn},
    holds::Hold,
    queue::{QueueDelivery, TooLarge},
    verdict::{End, Response, Verdict},
};
use crate::{
    batch::IndexedBatch,
    context::{RECHECK_MS, Timer},
    effects::Output,
    messages,
    offsets::{EVERYTHING, Span, length, runs_by},
    planted::Planted,
    request::{ConsumerId, to_relay},
    state::{FilterId, MAX_RUN, Queue},
    work::{CLOSE_LOOK, STEP, VISIT},
};

/// The most that one response carries, unless it is a single message.
const RESPONSE_BYTES: u64 = 1 << 20;
/// How far the mark runs ahead of dispatch, in consumers' windows, and at least.
const MARK_WINDOWS: u64 = 4;
const MIN_MARK_AHEAD: u64 = 256;
/// A selector or a subscription may want only a few of the offsets that it passes.
const SPARSE_MARK_FACTOR: u64 = 64;
/// While a suspect waits, one more consumer is left to run empty this often. The first may be slow.
const ROOM_MS: u64 = 1_000;

impl QueueDelivery<'_> {
    /// Serves the consumers that have credit in turn, each with an equal share of what is ready.
    pub fn dispatch(&mut self, out: &mut dyn Output) -> StoreResult {
        // A consumer at another site needs a bridge and a channel before it can say what it holds.
        let paused_until_ms = self.state.paused_until_ms + 4 * self.cx.farthest_ms;
        let awaits_any = self.state.awaited.as_ref().is_none_or(|awaited| !awaited.is_empty());
        if self.cx.now_ms < paused_until_ms && awaits_any && !self.state.unclaimed.is_empty() {
            self.cx.timers.advance(Timer::Queue(self.id), paused_until_ms);
            return Ok(());
        }
        self.begin_roster();
        if !self.restore_key_order()? {
            return Ok(());
        }
        let may_deliver = self.advance_takeover() && !self.cx.queue(self.id).created.is_paused;
        let (mut next_turn, mut round_end, mut share) = (0, 0, 0);
        let mut unfinished = Vec::new();
        while let Some((&turn, &consumer)) = self.state.with_credit.range(next_turn..).next()
            && may_deliver
            && (self.backlog().ready() > 0 || self.state.keys.has_offers())
        {
            if self.cx.must_pause(self.id) {
                return Ok(());
            }
            next_turn = turn + 1;
            let sharing = match self.state.active {
                Some(only) if only != consumer && !Planted::NoExclusive.is_on() => continue,
                Some(_) => 1,
                None => self.state.with_credit.len() as u64,
            };
            if number_of(turn) > round_end {
                round_end = self.consumers.counter;
                let Queue { backlog, safe_below, .. } = self.cx.queue(self.id);
                share = match sharing {
                    1 => u64::MAX,
                    _ => backlog.ready_below(*safe_below, sharing * MAX_RUN) / sharing,
                };
            }
            if let Some(until_ms) = self.passed_over_until(consumer) {
                self.cx.timers.advance(Timer::Queue(self.id), until_ms);
            } else if self.serve(consumer, share.max(1), sharing > 1, out)? == End::Later {
                unfinished.push(consumer);
            }
        }
        self.end_drains(&unfinished, out);
        self.note_waits();
        Ok(())
    }

    /// Has what came back before a restart or a move wait under its key, so that later messages
    /// cannot pass it. False if there is more to do.
    fn restore_key_order(&mut self) -> StoreResult<bool> {
        while let Some(run) = self.state.unordered.first_run(EVERYTHING, MAX_RUN) {
            if self.cx.must_pause(self.id) || !self.fetch_unheld(run.clone()) {
                return Ok(false);
            }
            let mut end = run.end;
            if let Some((batch, unheld)) = self.read_unheld(run.clone())? {
                let keys = &mut self.state.keys;
                let keyed = unheld.clone().map(|offset| (batch.info(offset).key, offset));
                keyed.filter(|(key, _)| *key != 0).for_each(|(key, at)| keys.wait(key, at));
                end = unheld.end;
            }
            self.cx.work.add(self.state.unordered.remove(run.start..end));
        }
        Ok(true)
    }

    /// Until when a consumer that seems stuck gets nothing, since it would keep messages from the
    /// others. One that pulls is not stuck.
    fn passed_over_until(&mut self, id: ConsumerId) -> Option<u64> {
        let consumer = self.consumers.get(id);
        let until_ms = consumer.stuck?.passed_over_until_ms;
        let is_pushed_to = consumer.attachment.as_ref()?.prefetch > 0;
        let has_others = self.state.attached > 1 && self.state.active.is_none();
        (is_pushed_to && has_others && self.cx.now_ms < until_ms).then_some(until_ms)
    }

    /// Whether this busy consumer is to get nothing more, until it can take the suspect that waits.
    fn makes_room(&mut self, id: ConsumerId) -> bool {
        let consumer = self.consumers.get(id);
        if !consumer.makes_room && self.state.next_room_ms <= self.cx.now_ms {
            (consumer.makes_room, self.state.next_room_ms) = (true, self.cx.now_ms + ROOM_MS);
        }
        consumer.makes_room
    }

    /// Fills and sends one response, of at most `share` messages.
    fn serve(
        &mut self,
        id: ConsumerId,
        share: u64,
        shared: bool,
        out: &mut dyn Output,
    ) -> StoreResult<End> {
        self.cx.work.add(VISIT);
        let consumer = self.consumers.get(id);
        let Some(it) = &consumer.attachment else { return Ok(End::Empty) };
        if !out.may_deliver(it.route.peer) {
            self.cx.wake_in(Timer::Queue(self.id), RECHECK_MS);
            return Ok(End::Later);
        }
        let (filter, may_read) = (it.filter, it.demand.byte_limit.saturating_sub(it.sent_bytes));
        // A unary receive has only its first response.
        let mut first_since_ms = (it.prefetch == 0 && it.sent_messages == 0).then_some(it.since_ms);
        let selector = it.selector.clone().filter(|_| !Planted::NoSelector.is_on());
        let mut response = Response {
            consumer: id,
            messages_left: consumer.credit().min(share),
            shared,
            key_window: it.key_window,
            settles_together: it.settles_together,
            has_sticky_keys: consumer.has_sticky_keys,
            held: consumer.held.len(),
            max_bytes: may_read.min(it.max_response_bytes).min(RESPONSE_BYTES),
            max_response_bytes: it.max_response_bytes,
            ..Response::default()
        };
        let correlation_id = selector.as_ref().and_then(Selector::correlation_id);
        let (mut reached, mut skips_suspects) = (None, false);
        let Queue { ref pattern, safe_below, .. } = *self.cx.queue(self.id);
        let is_partition = pattern.partition().is_some();
        while response.end.is_none() {
            let backlog = &self.cx.queue(self.id).backlog;
            let suspects = backlog.suspect_candidates(filter);
            self.consumers.get(id).makes_room &= suspects.is_some();
            let suspects = suspects.filter(|_| !skips_suspects);
            let offer = suspects.is_none().then(|| self.state.keys.offer(id, backlog)).flatten();
            let (offered_key, offered) = offer.unzip();
            let next = suspects.or(offered).or_else(|| backlog.candidates(Some(filter)));
            let Some(span) = next else {
                response.end = Some(End::Empty);
                break;
            };
            // A message that has just been stored need not be looked at before its mark commits.
            if span.start >= safe_below && selector.is_none() && first_since_ms.is_none() {
                (reached, response.end) = (reached.max(Some(span.start)), Some(End::Later));
                break;
            }
            let is_candidate = match correlation_id.filter(|_| offered_key.is_none()) {
                _ if self.cx.must_pause(self.id) => None,
                Some(wanted) => self.may_have(wanted, span.start, filter)?,
                None => Some(true),
            };
            if is_candidate == Some(false) {
                continue;
            }
            let (count, since_ms) =
                first_since_ms.take().map_or((1, 0), |ms| (response.messages_left, ms));
            if is_candidate.is_none()
                || !messages::fetch_page(self.cx, self.id, span.start, count, since_ms)
            {
                response.end = Some(End::Later);
                break;
            }
            let each = if selector.is_some() { CLOSE_LOOK } else { 1 };
            let asked = self.cx.work.within_slice(span, each);
            let (batch, mut span) = messages::read(self.cx, self.id, asked.clone())?;
            if is_partition {
                // Its numbers skip at nearly every message, and a hold for each would cost too much.
                span.end = asked.end.min(batch.span().end);
            }
            let (run, verdict) = self.judge(&mut response, &batch, span, selector.as_ref());
            self.cx.work.add(STEP + length(&run) * each);
            reached = reached.max(Some(run.end));
            if let Verdict::TooLarge(bytes) = verdict {
                let (offset, max_response_bytes) = (run.start, response.max_response_bytes);
                self.state.too_large = Some(TooLarge { offset, bytes, max_response_bytes });
            }
            match (verdict, offered_key) {
                (Verdict::Take, _) => self.deliver(&mut response, &batch, run, is_partition),
                (Verdict::Expired, _) => batch.runs(&run).for_each(|it| self.expire(&batch, it)),
                (Verdict::Pauses, None) => {
                    self.cx.wake_in(Timer::Queue(self.id), RECHECK_MS);
                    response.end = Some(End::Later);
                }
                (Verdict::Stop(end), _) => response.end = Some(end),
                (_, Some(key)) => self.decline(id, key, run.start),
                (Verdict::Unselected | Verdict::TooLarge(_), _) => {
                    self.backlog().reject(filter, run)
                }
                (Verdict::Crowded, _) => {
                    skips_suspects = true;
                    response.end = self.makes_room(id).then_some(End::Empty);
                }
                (Verdict::Waits, _) => {
                    self.backlog().make_unready(run);
                    self.set_dirty();
                }
            }
        }
        if let Some(reached) = reached {
            let is_durable = self.cx.queue(self.id).role() == QueueRole::Durable;
            let windows = self.consumers.get(id).window() * self.state.attached.min(8);
            let factor = if is_durable || selector.is_some() { SPARSE_MARK_FACTOR } else { 1 };
            let ahead = (windows * MARK_WINDOWS).max(MIN_MARK_AHEAD) * factor;
            messages::mark(self.cx, self.id, reached, ahead);
        }
        let end = response.end.unwrap_or(End::Served);
        if !response.batches.is_empty() {
            self.send(response, out);
        }
        Ok(end)
    }

    /// A key does not stick to a consumer that cannot take its next message.
    fn decline(&mut self, id: ConsumerId, key: u64, offset: u64) {
        if self.state.keys.decline(key, (id, offset), &mut self.cx.queue(self.id).backlog) {
            self.consumers.sticky.remove((self.id, key));
            self.set_dirty();
        }
    }

    /// Whether a filter's first candidate may have the correlation ID that it wants. If not, either
    /// the index has grown, or the filter has passed over all that cannot have it. `None` until the
    /// log has read what the index needs.
    fn may_have(&mut self, id: &str, first: u64, filter: FilterId) -> StoreResult<Option<bool>> {
        let (index, backlog) = (&mut self.state.correlations, &mut self.cx.queue(self.id).backlog);
        let unindexed = backlog.live.first_run(index.end()..u64::MAX, MAX_RUN);
        if let Some(run) = unindexed.filter(|_| first >= index.end()) {
            if !messages::fetch(self.cx, self.id, run.start) {
                return Ok(None);
            }
            let run = self.cx.work.within_slice(run, CLOSE_LOOK);
            let (batch, run) = messages::read(self.cx, self.id, run)?;
            self.cx.work.add(length(&run) * CLOSE_LOOK);
            index.add(&batch, run, &self.cx.queue(self.id).backlog.live);
            return Ok(Some(false));
        }
        let mut work = VISIT;
        let next = index.next(id, first, &mut work);
        if next > first {
            backlog.reject(filter, first..next);
        }
        self.cx.work.add(work);
        Ok(Some(next == first))
    }

    /// Adds messages to a response, and holds them for its consumer.
    fn deliver(
        &mut self,
        response: &mut Response,
        batch: &IndexedBatch,
        span: Span,
        is_partition: bool,
    ) {
        let returns = self.state.leases.next_for(&span);
        let lease = Lease::new(self.cx.policy.me, self.id, self.cx.state.boot, returns);
        let backlog = self.backlog();
        let is_suspect = backlog.is_suspect(span.start);
        let all_new = backlog.seen.first(span.clone()).is_none();
        let history = |at| (!all_new && backlog.seen.contains(at)).then(|| backlog.failures(at));
        let firsts = std::mem::take(&mut response.firsts);
        let marks = |at| (history(at), firsts.binary_search(&at).is_ok());
        let delivery = |(run, (failures, first_of_key)): (Span, (Option<u32>, _))| DeliveryBatch {
            first_of_key,
            tokens: Some(lease.range(&run)),
            redelivered: failures.is_some(),
            delivery_count: failures.unwrap_or(0).saturating_add(1),
            ..batch.delivery(&run)
        };
        for (run, marks) in runs_by(span.clone(), marks) {
            if is_partition {
                let first = batch.sequence(run.start);
                response
                    .positions
                    .extend(run.clone().map(|at| (batch.sequence(at) - first) as u32));
            }
            response.batches.push(delivery((run, marks)));
        }
        let mut hold = Hold::new(self.cx, batch, span, lease, response.consumer);
        hold.timeout_ms = self.consumers.get(response.consumer).hold_ms.unwrap_or(hold.timeout_ms);
        self.hold(hold);
        if is_suspect {
            // Other consumers may have been making room for it.
            self.set_dirty();
        }
    }

    /// Sends a response, and moves its consumer to the end of the round.
    fn send(&mut self, response: Response, out: &mut dyn Output) {
        let Response { consumer: id, batches, positions, .. } = response;
        let (number, consumer) = (self.consumers.next_number(), self.consumers.get(id));
        let turn = turn(consumer.priority, number);
        if let Some(it) = &mut consumer.attachment {
            self.state.changed_pulls.extend((it.demand.waits_until_ms != 0).then_some(id));
            for batch in &batches {
                it.sent_bytes += batch_cost(batch);
                it.sent_messages += batch.tokens.map_or(0, |tokens| u64::from(tokens.count));
            }
            let is_suspect = consumer.holds_suspect && !it.settles_together;
            let deliver = Deliver { batches, is_suspect, positions };
            out.send(it.route.peer, to_relay(it.route, Answer::Deliver(deliver)));
        }
        self.state.with_credit.remove(&std::mem::replace(&mut consumer.turn, turn));
        if consumer.credit() > 0 {
            self.state.with_credit.insert(turn, id);
        }
    }

    /// Answers the pulls that do not wait, but for those that have more coming.
    fn end_drains(&mut self, unfinished: &[ConsumerId], out: &mut dyn Output) {
        for id in self.state.draining.clone() {
            let consumer = self.consumers.get(id);
            let is_reading = consumer.credit() == consumer.wanted();
            if is_reading
                && !unfinished.contains(&id)
                && let Some(Attachment { route, demand, .. }) = &mut consumer.attachment
                && let Some(pull) = demand.drain.take()
            {
                demand.message_limit = 0;
                out.send(route.peer, to_relay(*route, Answer::Drained(Drained { id: pull })));
                self.credit_changed(id);
            }
        }
    }
}
