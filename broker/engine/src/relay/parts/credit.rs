//! Shares one consumer's credit out among its parts.
//!
//! Only parts that have messages share it, each by a grant that its home uses up or gives back at
//! once. An idle part may send one message on top, which shows that it is idle no more. What comes
//! when the client has no room goes back, so the client never gets more than it has asked for.

use spanmq_api::internal::v1::Demand;

/// After this a grant is shared out again, so that a silent home does not stop the others.
pub const LATE_MS: u64 = 500;

/// What the client wants of all its parts together.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub messages: u64,
    pub bytes: u64,
    /// Idle parts may send. A prefetch leaves them so while it is full, to save withdrawing that.
    pub listens: bool,
    /// The number of its pull, if that does not wait.
    pub drain: Option<u64>,
    pub waits_until_ms: u64,
    /// The handle of a part that is to get all the credit.
    pub only_from: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Idle,
    /// It may have more, and waits for a grant.
    Busy,
    Granted {
        late_at_ms: u64,
    },
    Late,
}

/// One part's credit, and what it has delivered since it was declared.
pub struct Credit {
    flow: Flow,
    messages: u64,
    bytes: u64,
    told: Demand,
    /// The part with the lowest gets the next grant.
    turn: u64,
    last_drain: u64,
    /// The client's pull that does not wait: that it was last asked for, and had nothing more for.
    asked_for: Option<u64>,
    drained_for: Option<u64>,
    /// How many releases its home has yet to answer. What comes meanwhile would pass those messages.
    pub releasing: usize,
}

impl Credit {
    pub fn new(handle: u64, has_messages: bool) -> Self {
        Self {
            flow: if has_messages { Flow::Busy } else { Flow::Idle },
            messages: 0,
            bytes: 0,
            told: Demand::default(),
            // Scattered, so that one receive after another does not always begin at the same part.
            turn: xxhash_rust::xxh3::xxh3_64(&handle.to_le_bytes()) >> 32,
            last_drain: 0,
            asked_for: None,
            drained_for: None,
            releasing: 0,
        }
    }

    /// How many more messages its home may send.
    fn open(&self) -> u64 {
        let reads = self.bytes < self.told.byte_limit;
        if reads { self.told.message_limit.saturating_sub(self.messages) } else { 0 }
    }

    /// Whether more is likely to come soon.
    pub fn is_flowing(&self) -> bool {
        matches!(self.flow, Flow::Busy | Flow::Granted { .. })
    }

    /// The same, if its grant is looked at now.
    pub fn is_flowing_at(&self, now_ms: u64) -> bool {
        self.is_flowing() && self.late_at_ms().is_none_or(|at_ms| now_ms < at_ms)
    }

    pub fn is_drained_for(&self, pull: u64) -> bool {
        self.flow == Flow::Idle && self.drained_for == Some(pull)
    }

    pub fn late_at_ms(&self) -> Option<u64> {
        if let Flow::Granted { late_at_ms } = self.flow { Some(late_at_ms) } else { None }
    }

    pub fn delivered(&mut self, messages: u64, bytes: u64) {
        (self.messages, self.bytes) = (self.messages + messages, self.bytes + bytes);
        if self.open() == 0 || self.flow == Flow::Idle {
            self.flow = Flow::Busy;
        }
    }

    /// Its home has sent all that it can for a demand, and has dropped the rest of that.
    pub fn drained(&mut self, id: u64) {
        if self.told.drain == Some(id) && self.open() > 0 {
            (self.flow, self.drained_for) = (Flow::Idle, self.asked_for);
            self.told = Demand::default();
        }
    }

    fn ask(&mut self, (messages, bytes): (u64, u64), drains: bool, wanted: &Wanted) -> Demand {
        self.last_drain += 1;
        self.asked_for = wanted.drain;
        self.told = Demand {
            byte_limit: self.bytes + bytes,
            message_limit: self.messages + messages,
            drain: drains.then_some(self.last_drain),
            waits_until_ms: if drains { 0 } else { wanted.waits_until_ms },
        };
        self.told
    }

    /// The demand to send for a part that is to get no grant, if that has changed.
    fn review(&mut self, wanted: &Wanted, now_ms: u64) -> Option<Demand> {
        if self.late_at_ms().is_some_and(|at_ms| at_ms <= now_ms) {
            self.flow = Flow::Late;
        }
        if !wanted.listens {
            self.flow = if self.flow == Flow::Idle { Flow::Idle } else { Flow::Busy };
            let was_open = self.open() > 0;
            self.told = Demand::default();
            return was_open.then_some(self.told);
        }
        let is_asked = match wanted.drain {
            Some(_) => self.asked_for == wanted.drain,
            None => self.open() > 0 && self.told.waits_until_ms == wanted.waits_until_ms,
        };
        (self.flow == Flow::Idle && !is_asked)
            .then(|| self.ask((1, 1), wanted.drain.is_some(), wanted))
    }
}

/// Gives `send` the new demand of each part that has one. A part is its home and its handle.
pub fn share<'a>(
    parts: impl Iterator<Item = ((u32, u64), &'a mut Credit)>,
    wanted: &Wanted,
    (now_ms, late_ms): (u64, u64),
    mut send: impl FnMut((u32, u64), Demand),
) {
    let (mut waiting, mut flowing, mut granted, mut last_turn) = (Vec::new(), 0, 0, 1 << 32);
    for (part, credit) in parts {
        credit.review(wanted, now_ms).into_iter().for_each(|demand| send(part, demand));
        flowing += u64::from(credit.is_flowing());
        last_turn = credit.turn.max(last_turn);
        match credit.flow {
            Flow::Granted { .. } => granted += credit.open(),
            Flow::Busy if wanted.only_from.is_some_and(|only| only != part.1) => {}
            Flow::Busy if credit.releasing == 0 => waiting.push((part, credit)),
            _ => {}
        }
    }
    let mut free = if wanted.bytes > 0 { wanted.messages.saturating_sub(granted) } else { 0 };
    waiting.sort_unstable_by_key(|(_, credit)| credit.turn);
    for (part, credit) in waiting {
        let messages @ 1.. = free.min(wanted.messages.div_ceil(flowing)) else { break };
        (free, last_turn) = (free - messages, last_turn + 1);
        (credit.flow, credit.turn) = (Flow::Granted { late_at_ms: now_ms + late_ms }, last_turn);
        send(part, credit.ask((messages, wanted.bytes.div_ceil(flowing)), true, wanted));
    }
}
