//! One series on its way from a producer: to live subscribers, or to its home until confirmed.

use std::collections::VecDeque;

use spanmq_api::{
    Destination, Error, Kind, Reason,
    internal::v1::{Append, Appended, Lane, Publication, Withdraw, envelope::Body},
    limits::MAX_RESEND_MS,
    publication,
    v1::Refusal,
};
use spanmq_home::access::Account;

use super::intake::Run;
use crate::{BrokerId, ClientId, context::Context, network::Cargo};

/// How much of one series may be at its home unconfirmed.
pub const WINDOW_BYTES: usize = 1 << 20;
const RETRY_MS: u64 = 50;

pub struct Chunk {
    pub publication: Publication,
    /// The producer's floor, or the last one that this was sent with.
    floor: Option<u64>,
    /// Set if the broker numbered it: outcomes then name its messages by their place in the stream.
    pub first_index: Option<u64>,
    /// What the chunk itself takes, which is most of the cost of a tiny message.
    overhead_bytes: usize,
    /// In monotonic time, unlike the timestamp.
    taken_at: u64,
    /// Set if it goes nowhere, and is refused once all before it have their outcomes.
    denial: Option<Box<Refusal>>,
}

/// Who numbers the messages.
#[derive(Clone, Copy, Debug)]
pub enum Numbering {
    Producer { floor: u64 },
    Broker { first_index: u64 },
}

impl Chunk {
    fn end(&self) -> u64 {
        publication::end(&self.publication)
    }

    /// What holding this costs, with the outcomes that it will need. A split changes no sum.
    pub fn cost(&self) -> usize {
        self.publication.packed.len() + 16 * self.publication.count as usize + self.overhead_bytes
    }

    fn split_to(&mut self, sequence: u64) -> Self {
        let count = (sequence - self.publication.first_sequence) as u32;
        let publication = publication::split_to(&mut self.publication, count);
        let front = Self { publication, overhead_bytes: 0, denial: self.denial.clone(), ..*self };
        self.first_index = self.first_index.map(|index| index + u64::from(count));
        front
    }
}

/// A chunk whose outcome is known.
pub struct Settled {
    pub chunk: Chunk,
    pub refusal: Option<Refusal>,
    /// Its idempotency keys were taken, so it is confirmed and not stored.
    pub is_duplicate: bool,
}

impl Settled {
    fn new(chunk: Chunk, refusal: Option<Refusal>) -> Self {
        Self { chunk, refusal, is_duplicate: false }
    }
}

#[expect(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub enum Progress {
    /// A transient chunk has gone out.
    Settled(Settled),
    /// A persistent chunk is on its way home.
    Sent,
    /// Waits for room, a subscriber or a time.
    Blocked,
    /// Waits for the producer or the home.
    Idle,
}

pub struct Flow {
    pub client: ClientId,
    pub account: Option<Account>,
    pub destination: Destination,
    pub transient: bool,
    pub series: u64,
    /// Follows the last chunk; zero before a producer's first.
    pub next_sequence: u64,
    /// In the receiver's turn order, or blocked there.
    pub scheduled: bool,
    /// Its producer's messages go through this broker's outbox.
    pub is_pinned: bool,
    chunks: VecDeque<Chunk>,
    /// How many chunks are at `home`.
    sent: usize,
    sent_bytes: usize,
    home: Option<BrokerId>,
    /// Counts the rewinds, in a range of its own for each of the producer's streams.
    attempt: u64,
    retry_at: u64,
    confirmed_below: u64,
    /// The producer's latest floor. It may send all from there again, and must hear the same.
    known_below: u64,
    /// When the home last showed that it keeps this series' resend record.
    heard_at: u64,
    /// Keeps order: nothing is taken until the producer's floor shows that it knows of this.
    refused: Option<(u64, Refusal)>,
}

fn home_of(cx: &Context, destination: &Destination, is_pinned: bool) -> BrokerId {
    let wiring = cx.wiring();
    if is_pinned && wiring.stores_and_forwards() {
        wiring.me()
    } else {
        wiring.home_of(destination)
    }
}

impl Flow {
    pub fn new(
        client: ClientId,
        is_pinned: bool,
        run: &Run,
        (series, next_sequence): (u64, u64),
    ) -> Self {
        Self {
            client,
            account: None,
            destination: run.destination.clone(),
            transient: run.transient,
            series,
            next_sequence,
            scheduled: false,
            is_pinned,
            chunks: VecDeque::new(),
            sent: 0,
            sent_bytes: 0,
            home: None,
            attempt: client.rotate_left(32),
            retry_at: 0,
            confirmed_below: 0,
            known_below: 0,
            heard_at: 0,
            refused: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Queues a run, and returns its cost.
    pub fn push(
        &mut self,
        run: Run,
        first_sequence: u64,
        numbering: Numbering,
        (now, wall_ms): (u64, u64),
    ) -> usize {
        let publication = Publication {
            destination: self.destination.as_bytes().clone(),
            transient: self.transient,
            series: self.series,
            first_sequence,
            count: run.count,
            published_at_ms: wall_ms,
            packed: run.packed,
        };
        let (floor, first_index) = match numbering {
            Numbering::Producer { floor } => (Some(floor), None),
            Numbering::Broker { first_index } => (None, Some(first_index)),
        };
        self.known_below = self.known_below.max(floor.unwrap_or(0));
        let overhead_bytes =
            size_of::<Chunk>() + run.denial.as_ref().map_or(0, |it| it.message().len());
        let denial = run.denial.map(|error| Box::new(error.into()));
        let chunk =
            Chunk { publication, taken_at: now, floor, first_index, overhead_bytes, denial };
        let cost = chunk.cost();
        self.next_sequence = chunk.end();
        self.chunks.push_back(chunk);
        cost
    }

    /// Moves one chunk on, if it can.
    pub fn step(&mut self, cx: &mut Context) -> Progress {
        if let Some(settled) = self.refuse_follower().or_else(|| self.give_up(cx.now())) {
            return Progress::Settled(settled);
        }
        let own_floor = self.chunks.front().map_or(0, |front| front.publication.first_sequence);
        let Some(chunk) = self.chunks.get_mut(self.sent) else { return Progress::Idle };
        if let Some(denial) = &chunk.denial {
            if self.sent > 0 {
                return Progress::Idle;
            }
            let refusal = Some(Refusal::clone(denial));
            self.refused = refusal.clone().map(|refusal| (chunk.end(), refusal));
            return self
                .pop()
                .map_or(Progress::Idle, |chunk| Progress::Settled(Settled::new(chunk, refusal)));
        }
        if self.transient && self.destination.kind() == Kind::Topic {
            if !cx.try_fan_out(&self.destination, &chunk.publication) {
                return Progress::Blocked;
            }
            return self
                .pop()
                .map_or(Progress::Idle, |chunk| Progress::Settled(Settled::new(chunk, None)));
        }
        if self.sent_bytes >= WINDOW_BYTES {
            return Progress::Idle;
        }
        let home = *self.home.get_or_insert_with(|| home_of(cx, &self.destination, self.is_pinned));
        if cx.now() < self.retry_at || !cx.network.has_room(home, Lane::Homes) {
            return Progress::Blocked;
        }
        // A producer's own floor lags behind what this broker has confirmed to it, and a home
        // with no record of the series would take that for a hole.
        let floor = match (chunk.first_index, chunk.floor) {
            (None, Some(floor)) => floor.max(self.confirmed_below),
            _ => own_floor,
        };
        chunk.floor = Some(floor);
        let cargo =
            Cargo::new(self.destination.clone(), vec![publication::ids(&chunk.publication)]);
        let account = self.account.as_ref().map(Account::to_string).unwrap_or_default();
        let publication = Some(chunk.publication.clone());
        let known_below = if chunk.first_index.is_some() { own_floor } else { self.known_below };
        let (attempt, pinned) = (self.attempt, self.is_pinned);
        let append = Append { publication, floor, known_below, account, attempt, pinned };
        cx.network.multicast(&[home], Lane::Homes, Body::Append(append), Some(cargo));
        self.sent += 1;
        self.sent_bytes += chunk.cost();
        Progress::Sent
    }

    /// The home refuses whatever follows a refusal with an older floor, so this is certain.
    fn refuse_follower(&mut self) -> Option<Settled> {
        let (below, refusal) = self.refused.as_mut()?;
        let front = self.chunks.front()?;
        if front.floor.is_none_or(|floor| floor >= *below) {
            self.refused = None;
            return None;
        }
        *below = front.end();
        let refusal = Some(refusal.clone());
        Some(Settled::new(self.pop()?, refusal))
    }

    /// A resend is safe only while the home is sure to have its record.
    fn give_up(&mut self, now: u64) -> Option<Settled> {
        let front = self.chunks.front().filter(|_| self.sent == 0)?;
        if now < front.taken_at.max(self.heard_at) + MAX_RESEND_MS {
            return None;
        }
        let message = format!("{} did not answer for an hour", self.destination);
        let refusal = Some(Error::new(Reason::OutcomeUnknown, message).into());
        Some(Settled::new(self.pop()?, refusal))
    }

    /// Takes a home's answer.
    pub fn settle(&mut self, appended: &Appended, now: u64) -> Vec<Settled> {
        let mut settled = Vec::new();
        // What it covers is being sent again, and may yet be taken, or may have been before.
        if appended.refusal.is_some() && appended.attempt != self.attempt {
            return settled;
        }
        if appended.held_back || appended.refusal.is_none() && appended.next_sequence > 0 {
            self.heard_at = now;
        }
        // It confirms earlier messages too, without saying which of those were duplicates. An answer
        // for an older attempt is followed by this one's own.
        let first = self.chunks.front().map(|front| front.publication.first_sequence);
        if first.is_some_and(|first| first < appended.duplicates_from) {
            if appended.attempt == self.attempt {
                self.rewind();
            }
            return settled;
        }
        let runs = appended.duplicates.iter();
        let ends =
            runs.flat_map(|it| [(it.start, false), (it.start.saturating_add(it.count), true)]);
        for (end, is_duplicate) in ends.chain([(appended.next_sequence, false)]) {
            while let Some(chunk) = self.pop_below(end) {
                match &appended.refusal {
                    Some(refusal) => self.refused = Some((chunk.end(), refusal.clone())),
                    None => self.confirmed_below = chunk.end(),
                }
                settled.push(Settled { chunk, refusal: appended.refusal.clone(), is_duplicate });
            }
        }
        if appended.retry {
            self.rewind();
            self.retry_at = now + RETRY_MS;
        }
        settled
    }

    fn pop_below(&mut self, sequence: u64) -> Option<Chunk> {
        let front = self.chunks.front_mut().filter(|c| c.publication.first_sequence < sequence)?;
        if front.end() <= sequence {
            return self.pop();
        }
        let part = front.split_to(sequence);
        self.sent_bytes = self.sent_bytes.saturating_sub(part.cost());
        Some(part)
    }

    fn pop(&mut self) -> Option<Chunk> {
        let chunk = self.chunks.pop_front()?;
        self.sent = self.sent.saturating_sub(1);
        self.sent_bytes = self.sent_bytes.saturating_sub(chunk.cost());
        Some(chunk)
    }

    /// Whether what it has sent went over a channel that has `closed`, or to a former home.
    pub fn is_astray(&self, cx: &Context, closed: Option<BrokerId>) -> bool {
        let is_former = |home| home != home_of(cx, &self.destination, self.is_pinned);
        self.home.is_some_and(|home| Some(home) == closed || is_former(home))
    }

    /// Everything unconfirmed will be sent again, to whichever broker is then the home.
    pub fn rewind(&mut self) {
        (self.sent, self.sent_bytes, self.home) = (0, 0, None);
        self.attempt = self.attempt.wrapping_add(1);
    }

    /// Tells the home that nobody waits for what it still holds back.
    pub fn withdraw(&self, cx: &mut Context) {
        if let Some(home) = self.home.filter(|_| self.sent > 0) {
            let destination = self.destination.as_bytes().clone();
            let withdraw = Withdraw { destination, series: self.series };
            cx.network.send(home, Lane::Homes, Body::Withdraw(withdraw));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stream's flow that holds the messages 1 to 3.
    fn flow(client: ClientId) -> Flow {
        let destination = "queue:q".parse().unwrap();
        let run = Run {
            destination,
            transient: false,
            count: 3,
            packed: Default::default(),
            denial: None,
        };
        let mut flow = Flow::new(client, false, &run, (9, 0));
        flow.push(run, 1, Numbering::Producer { floor: 1 }, (0, 0));
        flow
    }

    fn confirm(attempt: u64) -> Appended {
        Appended { next_sequence: 4, attempt, ..Appended::default() }
    }

    fn refusal(attempt: u64) -> Appended {
        let refusal = Some(Error::new(Reason::DestinationFull, "it is full").into());
        Appended { refusal, ..confirm(attempt) }
    }

    /// Whether each chunk that the answer settles was refused.
    fn refused(flow: &mut Flow, answer: &Appended) -> Vec<bool> {
        flow.settle(answer, 0).iter().map(|settled| settled.refusal.is_some()).collect()
    }

    #[test]
    fn a_refusal_from_before_a_resend_settles_nothing_and_a_confirm_does() {
        let mut flow = flow(1);
        let first = flow.attempt;
        flow.settle(&Appended { retry: true, attempt: first, ..Appended::default() }, 0);
        assert!(refused(&mut flow, &refusal(first)).is_empty());
        assert_eq!(refused(&mut flow, &confirm(first)), [false]);
    }

    #[test]
    fn a_confirm_that_leaves_out_earlier_duplicates_settles_nothing() {
        let mut flow = flow(1);
        let first = flow.attempt;
        assert!(flow.settle(&Appended { duplicates_from: 3, ..confirm(first) }, 0).is_empty());
        assert_ne!(flow.attempt, first, "it asks again");

        let duplicates = vec![spanmq_api::internal::v1::Span { start: 2, count: 1 }];
        let settled = flow.settle(&Appended { duplicates, ..confirm(flow.attempt) }, 0);
        assert!(settled.iter().map(|it| it.is_duplicate).eq([false, true, false]));
    }

    #[test]
    fn a_refusal_meant_for_an_older_stream_settles_nothing() {
        let (mut older, mut newer) = (flow(1), flow(2));
        older.rewind();
        assert!(refused(&mut newer, &refusal(older.attempt)).is_empty());
        let own = refusal(newer.attempt);
        assert_eq!(refused(&mut newer, &own), [true]);
    }
}
