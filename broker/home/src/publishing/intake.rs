//! Numbered messages from producers and outboxes: each is taken once, and in order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::{
    Destination, Error, Kind, Reason,
    checks::invalid,
    internal::v1::{Append, Appended, Forward, SeriesTaken, WhenFull, Withdraw},
};
use spanmq_store::{Room, StoreResult};

use super::{
    incoming::{IncomingBatch, refuse_whole},
    resends::{self, RENEW_MS},
    storing::{Target, note_duplicates},
};
use crate::{
    access::denied,
    archiving::recall::Recall,
    context::Context,
    dead_letters::{self, NO_SUBSCRIPTION, NOT_GRANTED, TOO_LARGE},
    delivery::Delivery,
    effects::{Effect, TopicEffect},
    fan_out,
    leaf::barred_queue,
    moving::Moves,
    offsets::{Span, saved_span},
    outbox,
    placement::{is_sealed, serves},
    planted::Planted,
    prefetch::Prefetch,
    request::Route,
    trace_step::TraceStep,
};

const MAX_REJECTIONS: usize = 1 << 16;
/// How much of what a leaf may not publish can be on its way to the queue for that.
const MAX_BARRED_BYTES: u64 = 1 << 20;

/// The batches that wait for room, and the series that have been turned back.
#[derive(Default)]
pub struct Intake {
    waiting: BTreeMap<Destination, WaitList>,
    pub waiting_bytes: usize,
    /// Explains the hole that the next batches of a series will come after.
    rejections: BTreeMap<u64, Rejection>,
}

#[derive(Default)]
struct WaitList {
    batches: VecDeque<IncomingBatch>,
    bytes: usize,
}

/// Why a series has not been taken as far as it was sent.
enum Rejection {
    Dropped,
    Refused { below: u64, error: Error },
}

/// Why a batch was not taken whole.
enum Obstacle {
    Wait,
    /// The sender keeps it, and sends it again.
    Drop,
    Refuse(Error),
}

impl Intake {
    pub fn closed(&mut self, peer: u32) {
        for destination in self.waiting.keys().cloned().collect::<Vec<_>>() {
            self.drop_waiting(&destination, |sent| sent.from == peer);
        }
    }

    /// A producer's broker takes back what it has waiting.
    pub fn withdraw(&mut self, from: u32, withdraw: &Withdraw) {
        if let Ok(destination) = Destination::from_bytes(&withdraw.destination) {
            let is_its = |it: &IncomingBatch| it.batch.record.series == withdraw.series;
            self.drop_waiting(&destination, |it| it.from == from && !it.from_outbox && is_its(it));
        }
    }

    /// Keeps the resend records of the series that wait for room, and tells their producers'
    /// brokers so. However long they wait, they then go on where they stopped.
    pub fn renew_waiting(&mut self, cx: &mut Context) {
        let mut waiting = BTreeSet::new();
        for sent in self.waiting.values_mut().flat_map(|list| &mut list.batches) {
            if sent.told_at_ms + RENEW_MS <= cx.now_ms {
                sent.told_at_ms = cx.now_ms;
                if waiting.insert((sent.from, sent.series)) && !sent.from_outbox {
                    let held_back = Appended { held_back: true, ..Appended::default() };
                    cx.effects.send(sent.from, sent.answer(held_back));
                }
            }
        }
        waiting.into_iter().for_each(|(_, series)| resends::renew(cx, series));
    }

    /// The size of the first message that waits for room, for each destination that has one.
    pub fn held_back(&self) -> impl Iterator<Item = (&Destination, u64)> {
        self.waiting.iter().filter_map(|(destination, list)| {
            let sent = list.batches.front().filter(|it| it.batch.span().contains(&it.next))?;
            Some((destination, sent.batch.info(sent.next).bytes.into()))
        })
    }

    fn drop_waiting(&mut self, to: &Destination, dropped: impl Fn(&IncomingBatch) -> bool) {
        let Some(mut list) = self.waiting.remove(to) else { return };
        self.waiting_bytes -= list.bytes;
        list.batches.retain(|sent| !dropped(sent));
        list.batches.into_iter().for_each(|sent| self.wait(sent));
    }

    fn wait(&mut self, sent: IncomingBatch) {
        let list = self.waiting.entry(sent.batch.destination.clone()).or_default();
        list.bytes += sent.batch.weight();
        self.waiting_bytes += sent.batch.weight();
        list.batches.push_back(sent);
    }

    fn note_rejection(&mut self, series: u64, rejection: Rejection) {
        if self.rejections.len() == MAX_REJECTIONS {
            self.rejections.pop_first();
        }
        self.rejections.insert(series, rejection);
    }
}

/// The intake, borrowed with all that storing a batch takes.
pub struct Admission<'a> {
    pub intake: &'a mut Intake,
    pub cx: &'a mut Context,
    /// For a queue that drops its oldest messages to make room.
    pub delivery: &'a mut Delivery,
    pub moves: &'a Moves,
}

impl Admission<'_> {
    /// Takes a batch from a producer's broker.
    pub fn append(&mut self, from: u32, append: Append) -> StoreResult {
        if let Some(sent) = IncomingBatch::appended(self.cx, from, &append) {
            return self.receive(sent);
        }
        let refusal = refuse_whole(&append, invalid("the batch is malformed"));
        refusal.into_iter().for_each(|body| self.cx.after_commit(Effect::Send(from, body)));
        Ok(())
    }

    /// Takes a batch from an outbox, or its word that it is empty.
    pub fn forward(&mut self, route: Route, it: Forward) -> StoreResult {
        if it.batch.is_none() {
            resends::release_outbox(self.cx, route.handle, it.floor);
        }
        IncomingBatch::forwarded(self.cx, route, it).map_or(Ok(()), |sent| self.receive(sent))
    }

    /// Takes a batch, has it wait for room, or asks its sender to try again.
    fn receive(&mut self, mut sent: IncomingBatch) -> StoreResult {
        let waiting = self.intake.waiting.get(&sent.batch.destination).map(|list| list.bytes);
        let series = sent.series;
        if self.cx.effects.is_full() {
            self.ask_to_resend(&sent);
        } else if (waiting.is_none() || self.needs_no_room(&sent)) && self.process(&mut sent)? {
            // Answered, one way or another.
        } else if waiting.unwrap_or(0) + self.intake.waiting_bytes < self.cx.memory.storing_bytes {
            // One destination may have half of the room. Past that, its senders keep their messages.
            if waiting.is_some() {
                // Its reads then share a job with those of the batches ahead of it.
                self.recall(&sent).fetch(self.cx);
            }
            self.intake.wait(sent);
        } else {
            self.ask_to_resend(&sent);
        }
        resends::renew(self.cx, series);
        Ok(())
    }

    /// Whether a batch may pass those that wait. A resend needs no room, and for a message that is
    /// too large there will never be any.
    fn needs_no_room(&self, sent: &IncomingBatch) -> bool {
        let (batch, expected) = (&sent.batch, self.expected(sent));
        let max_bytes = || self.cx.policy.settings(&batch.destination).max_bytes;
        let is_due = sent.follows <= expected && sent.offset_of(expected) == sent.next;
        sent.offset_of(expected) == batch.span().end
            || is_due && u64::from(batch.info(sent.next).bytes) > max_bytes()
    }

    /// Tries the batches that wait for room again.
    pub fn retry_waiting(&mut self) -> StoreResult {
        for (destination, mut list) in std::mem::take(&mut self.intake.waiting) {
            while let Some(sent) = list.batches.front_mut()
                && self.process(sent)?
            {
                list.bytes -= sent.batch.weight();
                self.intake.waiting_bytes -= sent.batch.weight();
                list.batches.pop_front();
            }
            if !list.batches.is_empty() {
                self.intake.waiting.insert(destination, list);
            }
        }
        Ok(())
    }

    /// The number that is due next in a batch's series.
    fn expected(&self, sent: &IncomingBatch) -> u64 {
        let next = self.cx.state.series.get(sent.series).map_or(1, |taken| taken.next_sequence);
        if Planted::NoResendRecords.is_on() { sent.number(sent.next) } else { next.max(sent.floor) }
    }

    /// What the archive may know of a batch.
    fn recall(&self, sent: &IncomingBatch) -> Recall {
        let state = &self.cx.state;
        let all = sent.former_keys().chain([sent.series]);
        let recall = all.fold(Recall::default(), |recall, key| recall.series(state, key));
        recall.keys_of(state, &sent.batch, sent.next, sent.is_pinned)
    }

    /// Takes as much as it can. False if the rest must wait.
    fn process(&mut self, sent: &mut IncomingBatch) -> StoreResult<bool> {
        let recall = self.recall(sent);
        let mut reads = Prefetch::default();
        self.delivery.read_to_store(
            self.cx,
            &sent.batch.destination,
            sent.batch.size(),
            &mut reads,
        );
        if !recall.try_now(self.cx, reads, &mut sent.has_fetched)? {
            return Ok(false);
        }
        let (before, end) = (sent.next, sent.batch.span().end);
        sent.next = sent.offset_of(self.expected(sent)).max(before);
        if sent.next > before {
            note_duplicates(self.cx, &sent.batch, &(before..sent.next));
            fan_out::repeat_replies(self.cx, &sent.batch, before..sent.next);
        }
        let mut obstacle = None;
        while obstacle.is_none() && sent.next < end {
            obstacle = self.take(sent)?;
        }
        if sent.next > before {
            self.reply(
                sent,
                resends::confirmation(self.cx, sent.series, sent.numbers(&(before..sent.next))),
            );
        }
        let end = sent.numbers(&sent.batch.span()).end;
        match obstacle {
            None => {}
            Some(Obstacle::Wait) => return Ok(false),
            // An outbox has confirmed its messages, so it never gives up on them.
            Some(Obstacle::Refuse(error)) if !sent.from_outbox => {
                if error.reason() != Reason::OutOfSequence {
                    let rejection = Rejection::Refused { below: end, error: error.clone() };
                    self.intake.note_rejection(sent.series, rejection);
                }
                let refusal = Some(error.into());
                self.reply(sent, Appended { next_sequence: end, refusal, ..Appended::default() });
            }
            Some(Obstacle::Drop | Obstacle::Refuse(_)) => self.ask_to_resend(sent),
        }
        Ok(true)
    }

    /// Takes some of the rest, or says why it cannot.
    fn take(&mut self, sent: &mut IncomingBatch) -> StoreResult<Option<Obstacle>> {
        let (batch, mut rest) = (&sent.batch, sent.next..sent.batch.span().end);
        if let Some(obstacle) = self.obstacle(sent) {
            return Ok(Some(obstacle));
        }
        if let Some((run, was_taken)) = sent.next_by_former_records(&self.cx.state) {
            if was_taken {
                note_duplicates(self.cx, batch, &run);
                self.advance(sent, run.end, &[]);
                return Ok(None);
            }
            rest = run;
        }
        match sent.denial.clone() {
            Some(site) if sent.from_outbox => return Ok(self.set_aside(sent, rest, &site)),
            Some(why) => return Ok(Some(Obstacle::Refuse(denied(why.into())))),
            None => {}
        }
        let mut target = match Target::new(self.cx, batch, !serves(self.cx, &batch.destination)) {
            Ok(target) => target,
            Err(error) => return Ok(Some(Obstacle::Refuse(error))),
        };
        if target.queues.is_empty() && !batch.record.only_for.is_empty() {
            // Its subscription was deleted while it was being redriven.
            return Ok(self.dead_letter(sent, rest, NO_SUBSCRIPTION));
        }
        rest.end = target.first_too_large(self.cx, rest.clone()).unwrap_or(rest.end);
        let mut obstacle = None;
        if rest.is_empty() {
            // The next message would not fit if all else were gone.
            rest.end += 1;
            if !sent.from_outbox {
                let error = target.too_small("a message", batch.bytes(&rest));
                let text = format!("{}; any sent right behind it are refused too", error.message());
                return Ok(Some(Obstacle::Refuse(Error::new(error.reason(), text))));
            } else if !batch.is_dead_letter(rest.start) {
                return Ok(self.dead_letter(sent, rest, TOO_LARGE));
            }
            // A dead letter has nowhere else to go, so it may overfill an empty queue. Until there
            // is one it waits in its outbox, where it displaces nothing and holds up no producer.
            if target.queues.iter().any(|id| target.held_bytes(self.cx, *id) > 0) {
                return Ok(Some(Obstacle::Drop));
            }
            target.when_full = WhenFull::Block;
        } else if let Some(end) = target.first_without_room(self.cx, rest.clone()) {
            let waits = sent.from_outbox || target.when_full == WhenFull::Block;
            rest.end = end;
            obstacle = Some(if waits { Obstacle::Wait } else { Obstacle::Refuse(target.full()) });
        }
        // An outbox has confirmed its messages, and they have counted there.
        if !sent.from_outbox
            && let Some((end, error)) = target.first_over_quota(self.cx, rest.clone(), &mut 0)
        {
            (rest.end, obstacle) = (end, Some(Obstacle::Refuse(error)));
        }
        if !rest.is_empty() {
            let duplicates = target.store(self.cx, self.delivery, rest.clone())?;
            self.advance(sent, rest.end, &duplicates);
        }
        Ok(obstacle)
    }

    /// Makes dead letters of messages from an outbox that have no place here, and never will.
    fn dead_letter(&mut self, sent: &mut IncomingBatch, span: Span, why: &str) -> Option<Obstacle> {
        let batch = &sent.batch;
        if dead_letters::send(self.cx, None, (batch, &span), 0, why).is_none() {
            return Some(Obstacle::Drop);
        }
        self.cx.effects.trace(&batch.destination, TraceStep::DeadLettered, batch.ids(&span));
        self.advance(sent, span.end, &[]);
        None
    }

    /// A leaf's outbox has confirmed these, so they are kept, but apart from any other's messages.
    fn set_aside(&mut self, sent: &mut IncomingBatch, span: Span, site: &str) -> Option<Obstacle> {
        let (cx, batch) = (&mut *self.cx, &sent.batch);
        let to = barred_queue(site).filter(|to| outbox::bytes_for(cx, to) < MAX_BARRED_BYTES);
        let send = |to| dead_letters::send_to(cx, to, None, (batch, &span), 0, NOT_GRANTED);
        if to.and_then(send).is_none() {
            return Some(Obstacle::Drop);
        }
        cx.effects.trace(&batch.destination, TraceStep::DeadLettered, batch.ids(&span));
        self.advance(sent, span.end, &[]);
        None
    }

    /// Logs that the batch is taken up to `end`.
    fn advance(&mut self, sent: &mut IncomingBatch, end: u64, duplicates: &[Span]) {
        let IncomingBatch { known_below, from_outbox: lasting, .. } = *sent;
        let duplicates = duplicates.iter().filter(|_| !lasting);
        let duplicates = duplicates.filter_map(|run| saved_span(&sent.numbers(run))).collect();
        let rest = SeriesTaken { duplicates, known_below, lasting, ..SeriesTaken::default() };
        resends::log(self.cx, sent.series, sent.numbers(&(sent.next..end)).end, rest);
        self.intake.rejections.remove(&sent.series);
        sent.next = end;
    }

    /// What keeps the next message out, whichever queues it is for.
    fn obstacle(&self, sent: &IncomingBatch) -> Option<Obstacle> {
        let (destination, expected) = (&sent.batch.destination, self.expected(sent));
        // This comes first, since only a destination's home has its resend records.
        if !self.has_place_for(sent) {
            return Some(Obstacle::Drop);
        }
        match self.intake.rejections.get(&sent.series) {
            Some(Rejection::Refused { below, error }) if expected < *below => {
                return Some(Obstacle::Refuse(error.clone()));
            }
            _ if sent.follows <= expected => {}
            Some(Rejection::Dropped) => return Some(Obstacle::Drop),
            Some(Rejection::Refused { error, .. }) => return Some(Obstacle::Refuse(error.clone())),
            None => {
                let message =
                    format!("number {} came while {expected} was due", sent.number(sent.next));
                return Some(Obstacle::Refuse(Error::new(Reason::OutOfSequence, message)));
            }
        }
        let adds_entries = || {
            let has_keys = sent.batch.span().any(|offset| sent.batch.info(offset).idempotent);
            self.cx.state.series.get(sent.series).is_none() && !sent.from_outbox
                || has_keys && serves(self.cx, destination)
        };
        if !self.cx.memory.has_room_for_repeats && adds_entries() {
            return Some(Obstacle::Wait);
        }
        match self.cx.log.room(sent.batch.size()) {
            Room::Full => Some(Obstacle::Refuse(self.cx.disk_full())),
            Room::Busy => Some(Obstacle::Wait),
            Room::Enough
                if !self.cx.effects.can_fan_out_more(destination, self.cx.memory.storing_bytes) =>
            {
                Some(Obstacle::Wait)
            }
            Room::Enough => self.moves.outruns_copy(self.cx, destination).then_some(Obstacle::Wait),
        }
    }

    /// Whether this home may take a batch. If not, a plan is behind or a move is under way, and the
    /// sender tries again.
    fn has_place_for(&self, sent: &IncomingBatch) -> bool {
        let destination = &sent.batch.destination;
        if is_sealed(self.cx, destination) || !self.cx.policy.is_current(destination) {
            return false;
        }
        match serves(self.cx, destination) {
            // It must not pass what its producer sent before this broker was the home.
            true => !sent.is_pinned || outbox::waiting(self.cx, destination).is_none(),
            false => sent.is_pinned && self.moves.closing.takes_outbox_messages(self.cx),
        }
    }

    /// Drops a batch, and all that waits of its series, since the sender will resend it all.
    fn ask_to_resend(&mut self, sent: &IncomingBatch) {
        let same = |other: &IncomingBatch| other.from == sent.from && other.series == sent.series;
        self.intake.drop_waiting(&sent.batch.destination, same);
        if !matches!(self.intake.rejections.get(&sent.series), Some(Rejection::Refused { .. })) {
            self.intake.note_rejection(sent.series, Rejection::Dropped);
        }
        let held_back = self.has_place_for(sent);
        let retry = sent.answer(Appended { retry: true, held_back, ..Appended::default() });
        self.cx.effects.send(sent.from, retry);
    }

    fn reply(&mut self, sent: &IncomingBatch, appended: Appended) {
        // A refusal confirms what came before it, so it can go first only if that has been
        // confirmed. It should: on a disk with no space at all, the log does not move.
        let urgent = appended.refusal.is_some()
            && self.cx.log.room(0) == Room::Full
            && !self.cx.effects.owes_answer(sent.batch.record.series);
        let (to, body) = (&sent.batch.destination, sent.answer(appended));
        if urgent || Planted::ConfirmBeforeSync.is_on() {
            return self.cx.effects.send(sent.from, body);
        }
        self.cx.after_commit(match to.kind() {
            Kind::Queue => Effect::Send(sent.from, body),
            Kind::Topic => Effect::OnTopic(to.clone(), TopicEffect::Send(sent.from, body)),
        });
    }
}
