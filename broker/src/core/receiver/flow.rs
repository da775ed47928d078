//! One series on its way from a producer: to live subscribers, or to its home until confirmed.

use std::collections::VecDeque;

use spanmq_api::{
    Destination,
    internal::v1::{Append, Appended, Lane, Publication, Withdraw, envelope::Body},
    packed,
    v1::Refusal,
};

use super::intake::Run;
use crate::core::{BrokerId, ClientId, context::Context, network::Cargo};

/// How much of one series may be at its home unconfirmed.
pub const WINDOW_BYTES: usize = 1 << 20;
const RETRY_MS: u64 = 50;

/// Who numbers the messages.
#[derive(Clone, Copy, Debug)]
pub enum Numbering {
    Producer {
        floor: u64,
    },
    /// Outcomes name these messages by their place in the stream.
    Broker {
        first_index: u64,
    },
}

pub struct Chunk {
    pub publication: Publication,
    pub numbering: Numbering,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.publication.first_sequence + u64::from(self.publication.count)
    }

    /// What holding this costs, with the outcomes that it will need. A split changes no sum.
    pub fn cost(&self) -> usize {
        self.publication.packed.len() + 16 * self.publication.count as usize
    }

    fn split_to(&mut self, sequence: u64) -> Self {
        let count = (sequence - self.publication.first_sequence) as u32;
        let packed = packed::split_to(&mut self.publication.packed, count as usize);
        let publication = Publication { count, packed, ..self.publication.clone() };
        let front = Self { publication, numbering: self.numbering };
        self.publication.first_sequence = sequence;
        self.publication.count -= count;
        if let Numbering::Broker { first_index } = &mut self.numbering {
            *first_index += u64::from(count);
        }
        front
    }
}

/// A chunk whose outcome is known.
pub struct Settled {
    pub chunk: Chunk,
    pub refusal: Option<Refusal>,
}

pub enum Step {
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
    pub destination: Destination,
    pub transient: bool,
    pub series: u64,
    /// Follows the last chunk; zero before a producer's first.
    pub next_sequence: u64,
    /// In the receiver's turn order, or blocked there.
    pub scheduled: bool,
    chunks: VecDeque<Chunk>,
    /// How many chunks are at `home`.
    sent: usize,
    sent_bytes: usize,
    home: Option<BrokerId>,
    retry_at: u64,
    confirmed_below: u64,
    /// Keeps order: nothing is taken until the producer's floor shows that it knows of this.
    refused: Option<(u64, Refusal)>,
}

impl Flow {
    pub fn new(client: ClientId, run: &Run, series: u64, next_sequence: u64) -> Self {
        Self {
            client,
            destination: run.destination.clone(),
            transient: run.transient,
            series,
            next_sequence,
            scheduled: false,
            chunks: VecDeque::new(),
            sent: 0,
            sent_bytes: 0,
            home: None,
            retry_at: 0,
            confirmed_below: 0,
            refused: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Queues a run, and returns its cost.
    pub fn push(&mut self, run: Run, first_sequence: u64, numbering: Numbering, now: u64) -> usize {
        let publication = Publication {
            destination: self.destination.as_bytes().clone(),
            transient: self.transient,
            series: self.series,
            first_sequence,
            count: run.count,
            published_at_ms: now,
            packed: run.packed,
        };
        let chunk = Chunk { publication, numbering };
        let cost = chunk.cost();
        self.next_sequence = chunk.end();
        self.chunks.push_back(chunk);
        cost
    }

    /// Moves one chunk on, if it can.
    pub fn step(&mut self, cx: &mut Context) -> Step {
        if let Some(settled) = self.refuse_follower() {
            return Step::Settled(settled);
        }
        let Some(chunk) = self.chunks.get(self.sent) else { return Step::Idle };
        if self.transient {
            if !cx.try_fan_out(&self.destination, &chunk.publication) {
                return Step::Blocked;
            }
            return self
                .pop()
                .map_or(Step::Idle, |chunk| Step::Settled(Settled { chunk, refusal: None }));
        }
        if self.sent_bytes >= WINDOW_BYTES {
            return Step::Idle;
        }
        let home = *self.home.get_or_insert_with(|| cx.wiring().home_of(&self.destination));
        if cx.now() < self.retry_at || !cx.network.has_room(home, Lane::Homes) {
            return Step::Blocked;
        }
        // A producer's own floor lags behind what this broker has confirmed to it, and a home
        // with no record of the series would take that for a hole.
        let floor = match chunk.numbering {
            Numbering::Producer { floor } => floor.max(self.confirmed_below),
            Numbering::Broker { .. } => self.chunks[0].publication.first_sequence,
        };
        let cargo =
            Cargo { destination: self.destination.clone(), messages: chunk.publication.count };
        let append = Append { publication: Some(chunk.publication.clone()), floor };
        cx.network.multicast(&[home], Lane::Homes, Body::Append(append), Some(cargo));
        self.sent += 1;
        self.sent_bytes += chunk.cost();
        Step::Sent
    }

    fn refuse_follower(&mut self) -> Option<Settled> {
        let (below, refusal) = self.refused.as_mut()?;
        let front = self.chunks.front()?;
        if !matches!(front.numbering, Numbering::Producer { floor } if floor < *below) {
            self.refused = None;
            return None;
        }
        *below = front.end();
        let refusal = Some(refusal.clone());
        Some(Settled { chunk: self.pop()?, refusal })
    }

    /// Takes a home's answer.
    pub fn settle(&mut self, appended: &Appended, now: u64) -> Vec<Settled> {
        let mut settled = Vec::new();
        let next = appended.next_sequence;
        let taken_below = if appended.refusal.is_some() { appended.refused_sequence } else { next };
        while let Some(chunk) = self.pop_below(taken_below) {
            self.confirmed_below = chunk.end();
            settled.push(Settled { chunk, refusal: None });
        }
        if let Some(refusal) = &appended.refusal {
            while let Some(chunk) = self.pop_below(next) {
                self.refused = Some((chunk.end(), refusal.clone()));
                settled.push(Settled { chunk, refusal: Some(refusal.clone()) });
            }
        }
        if appended.retry || self.refused.is_some() {
            self.rewind();
            self.retry_at = if appended.retry { now + RETRY_MS } else { now };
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

    pub fn home(&self) -> Option<BrokerId> {
        self.home
    }

    /// Everything unconfirmed will be sent again, to whichever broker is then the home.
    pub fn rewind(&mut self) {
        (self.sent, self.sent_bytes, self.home) = (0, 0, None);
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
