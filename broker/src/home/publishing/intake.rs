//! Numbered messages from producers and outboxes: each is taken once, and in order.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination, Error, Kind, Reason,
    internal::v1::{
        Append, Appended, Forward, Forwarded, SeriesTaken, ToHome, WhenFull, Withdraw,
        envelope::Body, record::Change, to_home::Request,
    },
};

use crate::{
    checks::invalid,
    home::{
        Counted, Home, Route,
        effects::{Effect, Turn},
        offsets::length,
        parcel::Parcel,
    },
    planted::Planted,
    store::{Log, Room, StoreError},
    trace::Step,
};

/// Messages that wait for room, for one destination and for all. Past this, senders keep them.
const MAX_LINE_BYTES: usize = 8 << 20;
const MAX_WAITING_BYTES: usize = 64 << 20;
const MAX_SETBACKS: usize = 1 << 16;
/// Resend records.
const MAX_SERIES: usize = 1_000_000;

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
    attempt: u64,
    from_outbox: bool,
    is_pinned: bool,
    parcel: Parcel,
    /// The first that has not been dealt with.
    next: u64,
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
        retry: false,
        attempt: append.attempt,
    }))
}

impl<L: Log> Home<L> {
    pub(in crate::home) fn append(&mut self, from: u32, append: Append) -> Result<(), StoreError> {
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
            attempt: *attempt,
            from_outbox: false,
            is_pinned: *pinned && from == self.policy.me,
            parcel: parcel.sent_by(&append.account),
            next: publication.first_sequence,
        })
    }

    pub(in crate::home) fn take_forward(
        &mut self,
        route: Route,
        forward: Forward,
    ) -> Result<(), StoreError> {
        let Forward { batch, first_sequence: next, floor, only_for, only_pattern, account } =
            forward;
        let Some(mut parcel) = batch.and_then(|batch| Parcel::from_batch(batch, next, only_for))
        else {
            return Ok(());
        };
        parcel.record.only_pattern = only_pattern;
        self.offer(Offer {
            from: route.peer,
            series: route.handle,
            floor,
            attempt: 0,
            from_outbox: true,
            is_pinned: false,
            parcel: parcel.sent_by(&account),
            next,
        })
    }

    pub(in crate::home) fn withdraw(&mut self, from: u32, withdraw: &Withdraw) {
        if let Ok(destination) = Destination::from_bytes(&withdraw.destination) {
            let withdrawn = |offer: &Offer| offer.from == from && offer.series == withdraw.series;
            self.intake.drop_waiting(&destination, withdrawn);
        }
    }

    fn offer(&mut self, mut offer: Offer) -> Result<(), StoreError> {
        let line_bytes = self.intake.lines.get(&offer.parcel.destination).map(|line| line.bytes);
        let is_resend = offer.parcel.span().end <= self.expected(&offer);
        if self.effects.is_full() {
            self.send_back(&offer);
        } else if (line_bytes.is_none() || is_resend) && self.deal_with(&mut offer)? {
            // Answered, one way or another.
        } else if line_bytes < Some(MAX_LINE_BYTES) && self.intake.waiting_bytes < MAX_WAITING_BYTES
        {
            self.intake.wait(offer);
        } else {
            self.send_back(&offer);
        }
        Ok(())
    }

    /// Tries the offers that wait for room again.
    pub(in crate::home) fn take_waiting(&mut self) -> Result<(), StoreError> {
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
        let next = self.state.series.get(&offer.series).map_or(1, |taken| taken.next_sequence);
        if Planted::NoResendRecords.is_on() { offer.next } else { next.max(offer.floor) }
    }

    /// Takes as much as it can. False if the rest must wait.
    fn deal_with(&mut self, offer: &mut Offer) -> Result<bool, StoreError> {
        let (before, end) = (offer.next, offer.parcel.span().end);
        offer.next = self.expected(offer).clamp(before, end);
        if offer.next > before {
            self.effects.count(&offer.parcel.destination, Counted::Duplicate, offer.next - before);
            let ids = offer.parcel.ids(&(before..offer.next));
            self.effects.trace(&offer.parcel.destination, Step::Duplicate, ids);
            self.repeat_replies(&offer.parcel, before..offer.next);
        }
        let halt = if offer.next < end { self.take(offer)? } else { None };
        if offer.next > before {
            self.reply(offer, Appended { next_sequence: offer.next, ..Appended::default() });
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

    fn take(&mut self, offer: &mut Offer) -> Result<Option<Halt>, StoreError> {
        let (parcel, rest) = (&offer.parcel, offer.next..offer.parcel.span().end);
        if let Some(halt) = self.obstacle(offer) {
            return Ok(Some(halt));
        }
        let target = match self.target(parcel, !self.serves(&parcel.destination)) {
            Ok(target) => target,
            Err(error) => return Ok(Some(Halt::Refuse(error))),
        };
        let fitting = match target.when_full {
            WhenFull::DropOldest => rest.end,
            WhenFull::Block | WhenFull::Refuse => self.fitting(&target, parcel, rest.clone()),
        };
        // A message from an outbox has nowhere else to go, so it may overfill an empty queue.
        let oversized =
            fitting < rest.end && u64::from(parcel.facts(fitting).bytes) > target.max_bytes;
        let squeezed = oversized && offer.from_outbox && self.held_bytes(&target) == 0;
        let end = fitting + u64::from(squeezed);
        if end > rest.start {
            self.store(&target, parcel, rest.start..end)?;
            self.record(Change::Series(SeriesTaken {
                series: offer.series,
                next_sequence: end,
                uptime_ms: self.state.uptime_ms,
                lasting: offer.from_outbox,
            }));
            self.intake.setbacks.remove(&offer.series);
            offer.next = end;
        }
        let waits = offer.from_outbox || target.when_full == WhenFull::Block && !oversized;
        Ok((end < rest.end).then(|| {
            if waits { Halt::Wait } else { Halt::Refuse(target.full(&parcel.destination)) }
        }))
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
        if self.state.series.len() >= MAX_SERIES && !self.state.series.contains_key(&offer.series) {
            let message =
                format!("broker {} remembers its limit of {MAX_SERIES} producers", self.name());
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
        let retry = offer.answer(Appended { retry: true, ..Appended::default() });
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
