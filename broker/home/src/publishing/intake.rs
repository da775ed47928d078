//! Numbered messages from producers and outboxes: each is taken once, and in order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::{
    Destination, Error, Kind, Reason,
    checks::invalid,
    internal::v1::{
        Append, Appended, Forward, Forwarded, ToHome, WhenFull, Withdraw, envelope::Body,
        to_home::Request,
    },
};
use spanmq_store::{Room, StoreError};

use super::{resends::RENEW_MS, storing::Target};
use crate::{
    Counted, Home, Route,
    delivery::dead_letters::{NO_SUBSCRIPTION, TOO_LARGE, is_letter},
    effects::{Effect, Turn},
    offsets::{Span, length},
    parcel::Parcel,
    planted::Planted,
    state::MAX_PRODUCERS,
    trace_step::TraceStep,
};

/// Messages that wait for room, for one destination and for all. Past this, senders keep them.
const MAX_LINE_BYTES: usize = 8 << 20;
const MAX_WAITING_BYTES: usize = 64 << 20;
const MAX_SETBACKS: usize = 1 << 16;

#[derive(Default)]
pub struct Intake {
    lines: BTreeMap<Destination, Line>,
    waiting_bytes: usize,
    /// Explains the hole that the next batches of a series will come after.
    setbacks: BTreeMap<u64, Setback>,
}

#[derive(Default)]
struct Line {
    offers: VecDeque<Offer>,
    bytes: usize,
}

enum Setback {
    Dropped,
    Refused { below: u64, error: Error },
}

/// The parcel's offsets are its numbers in `series`.
struct Offer {
    from: u32,
    series: u64,
    floor: u64,
    known_below: u64,
    attempt: u64,
    from_outbox: bool,
    is_pinned: bool,
    parcel: Parcel,
    /// The first that has not been dealt with.
    next: u64,
    /// When it came, or its sender was last told that it waits.
    told_at_ms: u64,
}

/// Why an offer was not taken whole.
enum Halt {
    Wait,
    /// The sender keeps it, and sends it again.
    Drop,
    Refuse(Error),
}

impl Intake {
    pub fn forget(&mut self, peer: u32) {
        let destinations: Vec<_> = self.lines.keys().cloned().collect();
        for destination in destinations {
            self.drop_waiting(&destination, |offer| offer.from == peer);
        }
    }

    /// The size of the first message that waits for room, for each destination that has one.
    pub fn held_back(&self) -> impl Iterator<Item = (&Destination, u64)> {
        self.lines.iter().filter_map(|(destination, line)| {
            let offer = line.offers.front().filter(|it| it.parcel.span().contains(&it.next))?;
            Some((destination, offer.parcel.facts(offer.next).bytes.into()))
        })
    }

    fn drop_waiting(&mut self, destination: &Destination, dropped: impl Fn(&Offer) -> bool) {
        let Some(mut line) = self.lines.remove(destination) else { return };
        self.waiting_bytes -= line.bytes;
        line.offers.retain(|offer| !dropped(offer));
        line.offers.into_iter().for_each(|offer| self.wait(offer));
    }

    fn wait(&mut self, offer: Offer) {
        let line = self.lines.entry(offer.parcel.destination.clone()).or_default();
        line.bytes += offer.parcel.weight();
        self.waiting_bytes += offer.parcel.weight();
        line.offers.push_back(offer);
    }

    fn set_back(&mut self, series: u64, setback: Setback) {
        if self.setbacks.len() == MAX_SETBACKS {
            self.setbacks.pop_first();
        }
        self.setbacks.insert(series, setback);
    }
}

/// The answer that refuses all of an append.
pub fn refuse_whole(append: &Append, error: Error) -> Option<Body> {
    let publication = append.publication.as_ref()?;
    Some(Body::Appended(Appended {
        series: publication.series,
        next_sequence: publication.first_sequence.saturating_add(publication.count.into()),
        refusal: Some(error.into()),
        attempt: append.attempt,
        ..Appended::default()
    }))
}

impl Home {
    pub(crate) fn append(&mut self, from: u32, append: Append) -> Result<(), StoreError> {
        let Append { publication: Some(publication), floor, attempt, pinned, .. } = &append else {
            return Ok(());
        };
        let parcel = Parcel::from_publication(publication.clone())
            .filter(|parcel| length(&parcel.span()) == u64::from(publication.count));
        let Some(parcel) = parcel else {
            let refusal = refuse_whole(&append, invalid("the batch is malformed"));
            refusal.into_iter().for_each(|body| self.after_commit(Effect::Send(from, body)));
            return Ok(());
        };
        self.offer(Offer {
            from,
            series: publication.series,
            floor: *floor,
            known_below: append.known_below,
            attempt: *attempt,
            from_outbox: false,
            is_pinned: *pinned && from == self.policy.me,
            parcel: parcel.sent_by(&append.account),
            next: publication.first_sequence,
            told_at_ms: self.now_ms,
        })
    }

    pub(crate) fn take_forward(
        &mut self,
        route: Route,
        forward: Forward,
    ) -> Result<(), StoreError> {
        let Forward { batch, first_sequence: next, floor, only_for, only_pattern, account } =
            forward;
        let Some(batch) = batch else {
            self.release_outbox(route.handle, floor);
            return Ok(());
        };
        let Some(mut parcel) = Parcel::from_batch(batch, next, only_for) else { return Ok(()) };
        parcel.record.only_pattern = only_pattern;
        self.offer(Offer {
            from: route.peer,
            series: route.handle,
            floor,
            known_below: 0,
            attempt: 0,
            from_outbox: true,
            is_pinned: false,
            parcel: parcel.sent_by(&account),
            next,
            told_at_ms: self.now_ms,
        })
    }

    pub(crate) fn withdraw(&mut self, from: u32, withdraw: &Withdraw) {
        if let Ok(destination) = Destination::from_bytes(&withdraw.destination) {
            let withdrawn = |offer: &Offer| offer.from == from && offer.series == withdraw.series;
            self.intake.drop_waiting(&destination, withdrawn);
        }
    }

    fn offer(&mut self, mut offer: Offer) -> Result<(), StoreError> {
        let line_bytes = self.intake.lines.get(&offer.parcel.destination).map(|line| line.bytes);
        let series = offer.series;
        if self.effects.is_full() {
            self.send_back(&offer);
        } else if (line_bytes.is_none() || self.skips_line(&offer)) && self.deal_with(&mut offer)? {
            // Answered, one way or another.
        } else if line_bytes < Some(MAX_LINE_BYTES) && self.intake.waiting_bytes < MAX_WAITING_BYTES
        {
            self.intake.wait(offer);
        } else {
            self.send_back(&offer);
        }
        self.renew(series);
        Ok(())
    }

    /// A resend needs no room, and for a message that is too large there will never be any.
    fn skips_line(&self, offer: &Offer) -> bool {
        let (parcel, expected) = (&offer.parcel, self.expected(offer));
        let max_bytes = || self.policy.settings(&parcel.destination).max_bytes;
        parcel.span().end <= expected
            || offer.next == expected && u64::from(parcel.facts(expected).bytes) > max_bytes()
    }

    /// Keeps the resend records of the series that wait for room, and tells their producers'
    /// brokers so. However long they wait, they then go on where they stopped.
    pub(crate) fn remember_waiting(&mut self) {
        let mut waiting = BTreeSet::new();
        for offer in self.intake.lines.values_mut().flat_map(|line| &mut line.offers) {
            if offer.told_at_ms + RENEW_MS <= self.now_ms {
                offer.told_at_ms = self.now_ms;
                if waiting.insert((offer.from, offer.series)) && !offer.from_outbox {
                    let held_back = Appended { held_back: true, ..Appended::default() };
                    self.effects.send(offer.from, offer.answer(held_back));
                }
            }
        }
        waiting.into_iter().for_each(|(_, series)| self.renew(series));
    }

    /// Tries the offers that wait for room again.
    pub(crate) fn take_waiting(&mut self) -> Result<(), StoreError> {
        for (destination, mut line) in std::mem::take(&mut self.intake.lines) {
            while let Some(offer) = line.offers.front_mut()
                && self.deal_with(offer)?
            {
                line.bytes -= offer.parcel.weight();
                self.intake.waiting_bytes -= offer.parcel.weight();
                line.offers.pop_front();
            }
            if !line.offers.is_empty() {
                self.intake.lines.insert(destination, line);
            }
        }
        Ok(())
    }

    fn expected(&self, offer: &Offer) -> u64 {
        let next = self.state.series.get(offer.series).map_or(1, |taken| taken.next_sequence);
        if Planted::NoResendRecords.is_on() { offer.next } else { next.max(offer.floor) }
    }

    /// Takes as much as it can. False if the rest must wait.
    fn deal_with(&mut self, offer: &mut Offer) -> Result<bool, StoreError> {
        let (before, end) = (offer.next, offer.parcel.span().end);
        offer.next = self.expected(offer).clamp(before, end);
        if offer.next > before {
            self.effects.count(&offer.parcel.destination, Counted::Duplicate, offer.next - before);
            let ids = offer.parcel.ids(&(before..offer.next));
            self.effects.trace(&offer.parcel.destination, TraceStep::Duplicate, ids);
            self.repeat_replies(&offer.parcel, before..offer.next);
        }
        let mut halt = None;
        while halt.is_none() && offer.next < end {
            halt = self.take(offer)?;
        }
        if offer.next > before {
            self.reply(offer, self.confirmation(offer.series, before..offer.next));
        }
        match halt {
            None => {}
            Some(Halt::Wait) => return Ok(false),
            // An outbox has confirmed its messages, so it never gives up on them.
            Some(Halt::Refuse(error)) if !offer.from_outbox => {
                if error.reason() != Reason::OutOfSequence {
                    let setback = Setback::Refused { below: end, error: error.clone() };
                    self.intake.set_back(offer.series, setback);
                }
                let refusal = Some(error.into());
                self.reply(offer, Appended { next_sequence: end, refusal, ..Appended::default() });
            }
            Some(Halt::Drop | Halt::Refuse(_)) => self.send_back(offer),
        }
        Ok(true)
    }

    /// Takes some of the rest, or says why it cannot.
    fn take(&mut self, offer: &mut Offer) -> Result<Option<Halt>, StoreError> {
        let (parcel, rest) = (&offer.parcel, offer.next..offer.parcel.span().end);
        if let Some(halt) = self.obstacle(offer) {
            return Ok(Some(halt));
        }
        let target = match self.target(parcel, !self.serves(&parcel.destination)) {
            Ok(target) => target,
            Err(error) => return Ok(Some(Halt::Refuse(error))),
        };
        if target.queues.is_empty() && !parcel.record.only_for.is_empty() {
            // Its subscription was deleted while it was being redriven.
            return Ok(self.turn_away(offer, rest, NO_SUBSCRIPTION));
        }
        let sized = rest.start..self.first_too_large(&target, parcel, rest);
        if sized.is_empty() {
            return self.take_too_large(offer, target);
        }
        let end = match target.when_full {
            WhenFull::DropOldest => sized.end,
            WhenFull::Block | WhenFull::Refuse => self.fitting(&target, parcel, sized.clone()),
        };
        if end > sized.start {
            let duplicates = self.store(&target, parcel, sized.start..end)?;
            self.advance(offer, end, &duplicates);
        }
        let waits = offer.from_outbox || target.when_full == WhenFull::Block;
        Ok((end < sized.end).then(|| match waits {
            true => Halt::Wait,
            false => Halt::Refuse(target.full(&offer.parcel.destination)),
        }))
    }

    /// For an offer whose next message would not fit if all else were gone.
    fn take_too_large(
        &mut self,
        offer: &mut Offer,
        mut target: Target,
    ) -> Result<Option<Halt>, StoreError> {
        let (parcel, message) = (&offer.parcel, offer.next..offer.next + 1);
        if !offer.from_outbox {
            let error = target.too_small(&parcel.destination, "a message", parcel.bytes(&message));
            let text = format!("{}; any sent right behind it are refused too", error.message());
            return Ok(Some(Halt::Refuse(Error::new(error.reason(), text))));
        }
        if !is_letter(parcel, message.start) {
            return Ok(self.turn_away(offer, message, TOO_LARGE));
        }
        // A dead letter has nowhere else to go, so it may overfill an empty queue. Until there is
        // one it waits in its outbox, where it displaces nothing and holds up no producer.
        if self.held_bytes(&target) > 0 {
            return Ok(Some(Halt::Drop));
        }
        target.when_full = WhenFull::Block;
        self.store(&target, parcel, message.clone())?;
        self.advance(offer, message.end, &[]);
        Ok(None)
    }

    /// Makes dead letters of messages from an outbox that have no place here, and never will.
    fn turn_away(&mut self, offer: &mut Offer, span: Span, reason: &str) -> Option<Halt> {
        let parcel = &offer.parcel;
        let subscription = (parcel.record.only_for.as_str(), parcel.record.only_pattern.as_str());
        let Some(letters) = self.letters_from(subscription, parcel, &span, 0, reason) else {
            return Some(Halt::Drop);
        };
        self.effects.trace(&parcel.destination, TraceStep::DeadLettered, parcel.ids(&span));
        self.post(&letters);
        self.advance(offer, span.end, &[]);
        None
    }

    /// Logs that the offer is taken up to `end`.
    fn advance(&mut self, offer: &mut Offer, end: u64, duplicates: &[Span]) {
        match offer.from_outbox {
            true => self.record_outbox(offer.series, end),
            false => self.record_producer(offer.series, end, duplicates, offer.known_below),
        }
        self.intake.setbacks.remove(&offer.series);
        offer.next = end;
    }

    fn obstacle(&self, offer: &Offer) -> Option<Halt> {
        let (destination, expected) = (&offer.parcel.destination, self.expected(offer));
        let refuse = |reason, message| Some(Halt::Refuse(Error::new(reason, message)));
        // This comes first, since only a destination's home has its resend records.
        if !self.has_place_for(offer) {
            return Some(Halt::Drop);
        }
        match self.intake.setbacks.get(&offer.series) {
            Some(Setback::Refused { below, error }) if expected < *below => {
                return Some(Halt::Refuse(error.clone()));
            }
            _ if offer.next == expected => {}
            Some(Setback::Dropped) => return Some(Halt::Drop),
            Some(Setback::Refused { error, .. }) => return Some(Halt::Refuse(error.clone())),
            None => {
                let message = format!("number {} came while {expected} was due", offer.next);
                return refuse(Reason::OutOfSequence, message);
            }
        }
        if !offer.from_outbox && !self.state.series.has_room_for_producer(offer.series) {
            let message =
                format!("broker {} remembers its limit of {MAX_PRODUCERS} producers", self.name());
            return refuse(Reason::LimitReached, message);
        }
        match self.log.room(offer.parcel.record.packed.len() as u64) {
            Room::Full => Some(Halt::Refuse(self.disk_full())),
            Room::Busy => Some(Halt::Wait),
            Room::Enough => {
                let waits =
                    !self.effects.can_fan_out_more(destination) || self.outruns_copy(destination);
                waits.then_some(Halt::Wait)
            }
        }
    }

    /// If not, one of the two plans is behind or a move is under way, and it will have later.
    fn has_place_for(&self, offer: &Offer) -> bool {
        let destination = &offer.parcel.destination;
        match self.serves(destination) {
            // It must not pass what its producer sent before this broker was the home.
            true => !offer.is_pinned || !self.has_posted(destination),
            false => offer.is_pinned && self.policy.outbox_bytes.is_some() && !self.is_sealed(),
        }
    }

    /// Drops an offer, and all that waits of its series, since the sender will resend it all.
    fn send_back(&mut self, offer: &Offer) {
        let same = |other: &Offer| other.from == offer.from && other.series == offer.series;
        self.intake.drop_waiting(&offer.parcel.destination, same);
        if !matches!(self.intake.setbacks.get(&offer.series), Some(Setback::Refused { .. })) {
            self.intake.set_back(offer.series, Setback::Dropped);
        }
        let held_back = self.has_place_for(offer);
        let retry = offer.answer(Appended { retry: true, held_back, ..Appended::default() });
        self.effects.send(offer.from, retry);
    }

    fn reply(&mut self, offer: &Offer, appended: Appended) {
        // A refusal confirms what came before it, so it can go first only if that has been
        // confirmed. It should: on a disk with no space at all, the log does not move.
        let urgent = appended.refusal.is_some()
            && self.log.room(0) == Room::Full
            && !self.effects.owes_answer(offer.series);
        let (destination, body) = (&offer.parcel.destination, offer.answer(appended));
        if urgent || Planted::ConfirmBeforeSync.is_on() {
            return self.effects.send(offer.from, body);
        }
        self.after_commit(match destination.kind() {
            Kind::Queue => Effect::Send(offer.from, body),
            Kind::Topic => Effect::InTurn(destination.clone(), Turn::Send(offer.from, body)),
        });
    }
}

impl Offer {
    fn answer(&self, appended: Appended) -> Body {
        if !self.from_outbox {
            return Body::Appended(Appended {
                series: self.series,
                attempt: self.attempt,
                ..appended
            });
        }
        let forwarded = Forwarded { next_sequence: appended.next_sequence, retry: appended.retry };
        let request = Some(Request::Forwarded(forwarded));
        Body::ToHome(ToHome { handle: self.series, request, ..ToHome::default() })
    }
}
