//! Shares a queue's ready messages out among the consumers that have credit.

use spanmq_api::{
    Selector,
    internal::v1::{Deliver, Marked, QueueRole, record::Change, to_relay::Answer},
    v1::{DeliveryBatch, Drained},
};
use spanmq_store::StoreError;

use super::{
    consumers::batch_cost,
    desk::{ConsumerId, TooLarge},
};
use crate::{
    Home, Output, RECHECK_MS, Route, Timer, WORK_PER_FLUSH,
    effects::{Effect, to_relay},
    lease::Lease,
    offsets::{EVERYTHING, Span, length},
    parcel::{Parcel, overhead_bytes, runs_by},
    planted::Planted,
    state::{MAX_RUN, Queue},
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
/// A consumer that holds this many has work enough. While its deliveries flow, it waits at a key
/// that is out, which will soon be free: looking past the key means reading messages twice.
const PLENTY: u64 = 256;

/// One consumer's turn.
struct Turn {
    queue: u32,
    consumer: ConsumerId,
    route: Route,
    messages_left: u64,
    /// Other consumers have credit too.
    shared: bool,
    key_window: u32,
    settles_together: bool,
    /// With what it has been given in this turn.
    held: u64,
    max_bytes: u64,
    max_response_bytes: u64,
    bytes: u64,
    batches: Vec<DeliveryBatch>,
    end: Option<End>,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    /// It has had its share.
    Served,
    /// Nothing more is waiting for it.
    Empty,
    /// Something is, once the mark has committed or at a later flush.
    Later,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Take,
    Expired,
    Unselected,
    /// It takes this many bytes, which is more than the consumer can read.
    TooLarge(u64),
    /// A suspect, and the consumer holds something.
    Crowded,
    /// Behind others of its key.
    Waits,
    /// The same, but the queue does not look past it yet.
    Pauses,
    Stop(End),
}

impl Home {
    pub(crate) fn dispatch(&mut self, id: u32, out: &mut dyn Output) -> Result<(), StoreError> {
        let paused_until_ms = self.queue(id).desk.paused_until_ms;
        if self.now_ms < paused_until_ms && !self.queue(id).desk.unclaimed.is_empty() {
            self.timers.advance(Timer::Queue(id), paused_until_ms);
            return Ok(());
        }
        if !self.line_up(id)? {
            self.stirred.insert(id);
            return Ok(());
        }
        let (mut next_turn, mut round_end, mut share, mut work) = (0, 0, 0, 0);
        let mut unfinished = Vec::new();
        loop {
            let clock = self.consumers.clock;
            let queue = self.queue(id);
            let Some((&turn, &consumer)) = queue.desk.hungry.range(next_turn..).next() else {
                break;
            };
            if queue.backlog.ready() == 0 && !queue.desk.keys.has_offers() {
                break;
            }
            if work >= WORK_PER_FLUSH {
                self.stirred.insert(id);
                return Ok(());
            }
            next_turn = turn + 1;
            let sharing = match queue.desk.active {
                Some(only) if only != consumer && !Planted::NoExclusive.is_on() => continue,
                Some(_) => 1,
                None => queue.desk.hungry.len() as u64,
            };
            if turn > round_end {
                round_end = clock;
                share = match sharing {
                    1 => u64::MAX,
                    _ => {
                        queue.backlog.ready_below(queue.desk.safe_below, sharing * MAX_RUN)
                            / sharing
                    }
                };
            }
            if let Some(until_ms) = self.passed_over_until(id, consumer) {
                self.timers.advance(Timer::Queue(id), until_ms);
            } else if self.serve(id, consumer, share.max(1), sharing > 1, &mut work, out)?
                == End::Later
            {
                unfinished.push(consumer);
            }
        }
        self.end_drains(id, &unfinished, out);
        Ok(())
    }

    /// Puts what had come back before a restart or a move in its key's line, so that later messages
    /// cannot pass it. False if there is more to do.
    fn line_up(&mut self, id: u32) -> Result<bool, StoreError> {
        let mut work = 0;
        while let Some(run) = self.queue(id).desk.unlined.first_run(EVERYTHING, MAX_RUN) {
            if work >= WORK_PER_FLUSH {
                return Ok(false);
            }
            let mut end = run.end;
            if let Some((parcel, unheld)) = self.read_unheld(id, run.clone())? {
                let keys = &mut self.queue(id).desk.keys;
                let keyed = unheld.clone().map(|offset| (parcel.facts(offset).key, offset));
                keyed.filter(|(key, _)| *key != 0).for_each(|(key, at)| keys.wait(key, at));
                end = unheld.end;
            }
            work += self.queue(id).desk.unlined.remove(run.start..end);
        }
        Ok(true)
    }

    /// A consumer that seems stuck would keep messages from the others. One that pulls is not stuck.
    fn passed_over_until(&mut self, queue: u32, id: ConsumerId) -> Option<u64> {
        let consumer = self.consumer(id);
        let until_ms = consumer.stuck?.passed_over_until_ms;
        let is_pushed_to = consumer.link.as_ref()?.prefetch > 0;
        let desk = &self.queue(queue).desk;
        let has_others = desk.attached > 1 && desk.active.is_none();
        (is_pushed_to && has_others && self.now_ms < until_ms).then_some(until_ms)
    }

    /// Whether this busy consumer is to get nothing more, until it can take the suspect that waits.
    fn makes_room(&mut self, queue: u32, id: ConsumerId) -> bool {
        let now_ms = self.now_ms;
        if !self.consumer(id).makes_room && self.queue(queue).desk.next_room_ms <= now_ms {
            self.queue(queue).desk.next_room_ms = now_ms + ROOM_MS;
            self.consumer(id).makes_room = true;
        }
        self.consumer(id).makes_room
    }

    fn serve(
        &mut self,
        queue: u32,
        id: ConsumerId,
        share: u64,
        shared: bool,
        work: &mut u64,
        out: &mut dyn Output,
    ) -> Result<End, StoreError> {
        let consumer = self.consumer(id);
        let Some(link) = &consumer.link else { return Ok(End::Empty) };
        let (selector, view, route) = (link.selector.clone(), link.view, link.route);
        let mut turn = Turn {
            queue,
            consumer: id,
            route,
            messages_left: consumer.credit().min(share),
            shared,
            key_window: link.key_window,
            settles_together: link.settles_together,
            held: consumer.held.len(),
            max_bytes: (link.demand.byte_limit.saturating_sub(link.sent_bytes))
                .min(link.max_response_bytes.min(RESPONSE_BYTES)),
            max_response_bytes: link.max_response_bytes,
            bytes: 0,
            batches: Vec::new(),
            end: None,
        };
        if !out.has_room(route.peer) {
            self.timers.advance(Timer::Queue(queue), self.now_ms + RECHECK_MS);
            return Ok(End::Later);
        }
        let (selector, mut reached, mut skips_suspects) =
            (selector.as_ref().filter(|_| !Planted::NoSelector.is_on()), None, false);
        while turn.end.is_none() {
            let suspects = self.queue(queue).backlog.suspect_candidates(view);
            self.consumer(id).makes_room &= suspects.is_some();
            let suspects = suspects.filter(|_| !skips_suspects);
            let Queue { backlog, desk, .. } = self.queue(queue);
            let offer = suspects.is_none().then(|| desk.keys.offer(id, backlog)).flatten();
            let offered_key = offer.as_ref().map(|(key, _)| *key);
            let next = suspects.or(offer.map(|(_, span)| span));
            let Some(span) = next.or_else(|| backlog.candidates(Some(view))) else {
                turn.end = Some(End::Empty);
                break;
            };
            if *work >= WORK_PER_FLUSH {
                self.stirred.insert(queue);
                turn.end = Some(End::Later);
                break;
            }
            let (parcel, span) = self.read(queue, span)?;
            let (run, verdict) = self.judge(&mut turn, &parcel, span, selector);
            *work += length(&run);
            reached = reached.max(Some(run.end));
            let state = self.queue(queue);
            if let Verdict::TooLarge(bytes) = verdict {
                let (offset, max_response_bytes) = (run.start, turn.max_response_bytes);
                state.desk.too_large = Some(TooLarge { offset, bytes, max_response_bytes });
            }
            match (verdict, offered_key) {
                (Verdict::Take, _) => self.deliver(&mut turn, &parcel, run),
                (Verdict::Expired, _) => self.expire(queue, &parcel, run),
                (Verdict::Pauses, None) => {
                    self.timers.advance(Timer::Queue(queue), self.now_ms + RECHECK_MS);
                    turn.end = Some(End::Later);
                }
                (Verdict::Stop(end), _) => turn.end = Some(end),
                (_, Some(key)) => state.desk.keys.decline(id, key),
                (Verdict::Unselected | Verdict::TooLarge(_), _) => {
                    state.backlog.reject(view, parcel.facts(run.start).priority, run);
                }
                (Verdict::Crowded, _) => {
                    skips_suspects = true;
                    turn.end = self.makes_room(queue, id).then_some(End::Empty);
                }
                (Verdict::Waits, _) => {
                    state.backlog.make_unready(run);
                    self.stirred.insert(queue);
                }
            }
        }
        if let Some(reached) = reached {
            let sparse = selector.is_some() || self.queue(queue).role() == QueueRole::Durable;
            let windows = self.consumer(id).window() * self.queue(queue).desk.attached.min(8);
            let ahead = (windows * MARK_WINDOWS).max(MIN_MARK_AHEAD);
            self.mark(queue, reached, ahead * if sparse { SPARSE_MARK_FACTOR } else { 1 });
        }
        Ok(self.end_turn(turn, out))
    }

    /// The verdict on the first candidate, and how many it holds for. The keys are told.
    fn judge(
        &mut self,
        turn: &mut Turn,
        parcel: &Parcel,
        span: Span,
        selector: Option<&Selector>,
    ) -> (Span, Verdict) {
        let (now_ms, wall_ms) = (self.now_ms, self.wall_ms());
        let overhead = overhead_bytes(parcel.destination.as_str());
        let Queue { backlog, desk, .. } = self.queue(turn.queue);
        let suspects = backlog.suspects().filter(|_| !turn.settles_together);
        let (mut end, mut first) = (span.start, None);
        for offset in span.clone() {
            let facts = parcel.facts(offset);
            let cost = u64::from(facts.bytes) + overhead;
            let goes_alone = suspects.is_some_and(|all| all.contains(offset));
            let verdict = if facts.expires_ms <= wall_ms {
                Verdict::Expired
            } else if !parcel.selected_in(backlog, offset, selector) {
                Verdict::Unselected
            } else if facts.key != 0 && !desk.keys.may_take(facts.key, offset, turn.consumer) {
                if turn.held >= PLENTY && now_ms < desk.delivered_at_ms + RECHECK_MS {
                    Verdict::Pauses
                } else if desk.keys.can_wait(facts.key, offset) {
                    Verdict::Waits
                } else {
                    Verdict::Stop(End::Empty)
                }
            } else if cost > turn.max_response_bytes {
                if facts.key == 0 || desk.keys.can_wait(facts.key, offset) {
                    Verdict::TooLarge(cost)
                } else {
                    Verdict::Stop(End::Empty)
                }
            } else if goes_alone && turn.held > 0 {
                Verdict::Crowded
            } else if offset >= desk.safe_below {
                Verdict::Stop(End::Later)
            } else if turn.bytes > 0 && turn.bytes + cost > turn.max_bytes {
                Verdict::Stop(End::Served)
            } else {
                Verdict::Take
            };
            let stops = matches!(verdict, Verdict::Stop(_) | Verdict::Crowded | Verdict::Pauses);
            if *first.get_or_insert(verdict) != verdict || stops {
                break;
            }
            end += 1;
            if facts.key != 0 && matches!(verdict, Verdict::Waits | Verdict::TooLarge(_)) {
                desk.keys.wait(facts.key, offset);
            } else if verdict == Verdict::Take {
                turn.bytes += cost;
                turn.messages_left -= 1;
                turn.held += 1;
                desk.delivered_at_ms = now_ms;
                // With a wide window new keys go round, or the first consumer would own them all.
                let goes_round = turn.shared && turn.key_window > 1;
                let new_key = facts.key != 0 && goes_round && desk.keys.is_free(facts.key);
                if facts.key != 0 {
                    desk.keys.take(facts.key, offset, (turn.consumer, turn.key_window));
                }
                if turn.messages_left == 0 || new_key || goes_alone {
                    turn.end = Some(End::Served);
                    break;
                }
            }
        }
        (span.start..end, first.unwrap_or(Verdict::Stop(End::Empty)))
    }

    fn deliver(&mut self, turn: &mut Turn, parcel: &Parcel, span: Span) {
        let (me, boot, queue) = (self.policy.me, self.state.boot, self.queue(turn.queue));
        let lease = Lease::new(me, turn.queue, boot, queue.desk.returns.next_for(&span));
        let backlog = &queue.backlog;
        let is_suspect = backlog.is_suspect(span.start);
        let all_new = backlog.seen.first(span.clone()).is_none();
        let history =
            |offset| (!all_new && backlog.seen.contains(offset)).then(|| backlog.failures(offset));
        turn.batches.extend(runs_by(span.clone(), history).map(|(run, failures)| DeliveryBatch {
            tokens: Some(lease.range(&run)),
            redelivered: failures.is_some(),
            delivery_count: failures.unwrap_or(0).saturating_add(1),
            ..parcel.batch(&run)
        }));
        self.hold(turn.queue, self.new_hold(parcel, span, lease, turn.consumer));
        if is_suspect {
            // Others may have been making room for it.
            self.stirred.insert(turn.queue);
        }
    }

    fn end_turn(&mut self, turn: Turn, out: &mut dyn Output) -> End {
        let Turn { queue, consumer: id, route, batches, .. } = turn;
        if !batches.is_empty() {
            self.consumers.clock += 1;
            let clock = self.consumers.clock;
            let consumer = self.consumer(id);
            if let Some(link) = &mut consumer.link {
                link.sent_bytes += batches.iter().map(batch_cost).sum::<u64>();
                link.sent_messages += batches
                    .iter()
                    .filter_map(|it| it.tokens)
                    .map(|it| u64::from(it.count))
                    .sum::<u64>();
            }
            let (last_turn, credit) =
                (std::mem::replace(&mut consumer.turn, clock), consumer.credit());
            let hungry = &mut self.queue(queue).desk.hungry;
            hungry.remove(&last_turn);
            if credit > 0 {
                hungry.insert(clock, id);
            }
            out.send(route.peer, to_relay(route, Answer::Deliver(Deliver { batches })));
        }
        turn.end.unwrap_or(End::Served)
    }

    /// Answers the pulls that do not wait, but for those that have more coming.
    fn end_drains(&mut self, queue: u32, unfinished: &[ConsumerId], out: &mut dyn Output) {
        for id in self.queue(queue).desk.draining.clone() {
            let consumer = self.consumer(id);
            let not_reading = consumer.credit() < consumer.wanted();
            if !unfinished.contains(&id)
                && !not_reading
                && let Some(link) = &mut consumer.link
                && let Some(pull) = link.demand.drain.take()
            {
                link.demand.message_limit = 0;
                out.send(
                    link.route.peer,
                    to_relay(link.route, Answer::Drained(Drained { id: pull })),
                );
                self.credit_changed(id);
            }
        }
    }

    /// Keeps the may-have-been-delivered mark ahead of `reached`. Nothing goes out beyond the
    /// committed mark, which also keeps uncommitted messages in.
    pub(crate) fn mark(&mut self, id: u32, reached: u64, ahead: u64) {
        let stream = self.queue(id).stream();
        let end = self.state.streams.end(stream);
        let queue = self.queue(id);
        // The first mark of a boot is always logged, so that the boot has committed before its
        // number is in a lease.
        if queue.desk.has_marked && queue.marked_below >= end.min(reached + ahead / 2) {
            return;
        }
        queue.desk.has_marked = true;
        let below = queue.marked_below.max(end.min(reached + ahead));
        self.record(Change::Marked(Marked { queue: id, below, exclusive: None }));
        self.after_commit(Effect::Marked { queue: id, below });
    }
}
