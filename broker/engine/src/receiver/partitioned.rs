//! One series on its way to a partitioned queue.
//!
//! Each partition has a lane, which sends its share of each batch to its own home and waits for no
//! other. The producer still hears its outcomes in the order of its messages.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use spanmq_api::{
    Destination, Error, Reason,
    budget::{Budget, Holder, Reservation, user_of},
    internal::v1::{self, Append, Appended, Ids, Publication, envelope::Body},
    limits::MAX_RESEND_MS,
    packed,
    partitions::{assign, divide, positions},
    v1::Refusal,
};
use spanmq_home::access::Account;

use crate::{
    context::Context,
    network::{BatchSummary, Network},
    plan::{BrokerId, Wiring},
};

/// How much of one series may be unconfirmed at its home, or at one partition's, unless that is far.
pub const WINDOW_BYTES: usize = 1 << 20;
pub const RETRY_MS: u64 = 50;

/// For a batch that has waited so long that its home may have lost its resend record.
pub fn no_answer(to: &Destination) -> Refusal {
    Error::new(Reason::OutcomeUnknown, format!("{} did not answer for an hour", to.title())).into()
}

/// What a flow tells homes of its producer.
pub struct Sender<'a> {
    pub series: u64,
    pub account: Option<&'a Account>,
    pub producer_id: &'a str,
    pub seed: u64,
    pub is_pinned: bool,
    pub spread: u64,
    pub known_below: u64,
}

#[derive(Clone, PartialEq)]
pub struct Outcome {
    pub refusal: Option<Refusal>,
    pub is_duplicate: bool,
}

/// One partition's messages of one batch, as far as they have no outcome.
struct Share {
    numbers: Vec<u64>,
    packed: Bytes,
    transient: bool,
    published_at_ms: u64,
    /// Its producer has numbered it, and gave the floor.
    is_numbered: bool,
    /// Otherwise this is set when it is first sent, so that it is refused behind a refusal.
    floor: Option<u64>,
    taken_at: u64,
    /// What it takes beside its batch.
    extra_bytes: usize,
}

impl Share {
    fn end(&self) -> u64 {
        self.numbers.last().map_or(0, |last| last + 1)
    }
}

struct Lane {
    destination: Destination,
    shares: VecDeque<Share>,
    /// How many of them are at `home`.
    sent: usize,
    sent_bytes: usize,
    home: Option<BrokerId>,
    attempt: u64,
    retry_at: u64,
    heard_at: u64,
    /// The end of the share before the first, if that was refused.
    refused_below: u64,
    /// For runs of its messages, oldest first, until the producer is told.
    outcomes: VecDeque<(u32, Outcome)>,
}

pub struct Partitioned {
    queue: Destination,
    count: u32,
    first_attempt: u64,
    /// By index, from their first use.
    lanes: BTreeMap<u32, Lane>,
    /// The runs of messages that the producer has yet to hear of, each as its lane and its length.
    order: VecDeque<(u32, u32)>,
    memory: Reservation,
}

fn find_home(wiring: &Wiring, is_pinned: bool, to: &Destination) -> BrokerId {
    if is_pinned && wiring.stores_and_forwards() {
        wiring.me()
    } else {
        wiring.policy().home_of(to)
    }
}

impl Lane {
    fn new(destination: Destination, attempt: u64) -> Self {
        let (shares, sent, sent_bytes, home, retry_at, heard_at, refused_below, outcomes) =
            Default::default();
        Self {
            destination,
            shares,
            sent,
            sent_bytes,
            home,
            attempt,
            retry_at,
            heard_at,
            refused_below,
            outcomes,
        }
    }

    fn has_more(&self, network: &Network) -> bool {
        let extra_bytes = || self.home.map_or(0, |home| network.extra_bytes_to(home));
        self.sent < self.shares.len() && self.sent_bytes < WINDOW_BYTES + extra_bytes()
    }

    /// Sends the next share, if it can.
    fn send(&mut self, cx: &mut Context, by: &Sender) -> bool {
        let Context { network, telemetry, .. } = cx;
        let find = || find_home(network.wiring(), by.is_pinned, &self.destination);
        let home = *self.home.get_or_insert_with(find);
        if network.now() < self.retry_at || !network.has_room(home, v1::Lane::Homes) {
            return false;
        }
        let own_floor = self.shares[0].numbers[0];
        let follows =
            self.sent.checked_sub(1).map_or(self.refused_below, |at| self.shares[at].end());
        let (series, share) = (by.series, &mut self.shares[self.sent]);
        let append = Append {
            publication: Some(Publication {
                destination: self.destination.as_bytes().clone(),
                transient: share.transient,
                series,
                first_sequence: share.numbers[0],
                count: share.numbers.len() as u32,
                published_at_ms: share.published_at_ms,
                packed: share.packed.clone(),
            }),
            floor: *share.floor.get_or_insert(own_floor),
            account: by.account.map(Account::to_string).unwrap_or_default(),
            attempt: self.attempt,
            pinned: by.is_pinned,
            known_below: if share.is_numbered { by.known_below } else { own_floor },
            positions: positions(&share.numbers),
            follows,
            spread: by.spread,
            producer_id: by.producer_id.into(),
            seed: by.seed,
            ..Append::default()
        };
        let ids = Ids::of(series, share.numbers.iter().copied()).collect();
        let summary = BatchSummary::new(self.destination.whole(), ids);
        network.multicast(
            &[home],
            v1::Lane::Homes,
            Body::Append(append),
            Some((summary, telemetry)),
        );
        (self.sent, self.sent_bytes) = (self.sent + 1, self.sent_bytes + share.packed.len());
        true
    }

    /// Gives an outcome to all below this number. Returns how many bytes that frees.
    fn decide(&mut self, below: u64, outcome: &Outcome) -> usize {
        let mut freed = 0;
        while let Some(share) = self.shares.front_mut().filter(|it| it.numbers[0] < below) {
            let count = share.numbers.partition_point(|number| *number < below);
            self.outcomes.push_back((count as u32, outcome.clone()));
            self.refused_below =
                outcome.refusal.as_ref().map_or(0, |_| share.numbers[count - 1] + 1);
            let bytes = match count < share.numbers.len() {
                true => packed::split_to(&mut share.packed, count).len(),
                false => share.packed.len(),
            };
            self.sent_bytes = self.sent_bytes.saturating_sub(bytes);
            share.numbers.drain(..count);
            if let Some(share) = self.shares.pop_front_if(|it| it.numbers.is_empty()) {
                (self.sent, freed) = (self.sent.saturating_sub(1), freed + share.extra_bytes);
            }
        }
        freed
    }

    /// Takes its home's answer, by the same rules as a plain flow.
    fn settle(&mut self, appended: &Appended, now: u64) -> usize {
        let is_latest = appended.attempt == self.attempt;
        if appended.refusal.is_some() && !is_latest {
            return 0;
        }
        if appended.held_back || appended.refusal.is_none() && appended.next_sequence > 0 {
            self.heard_at = now;
        }
        if self.shares.front().is_some_and(|it| it.numbers[0] < appended.duplicates_from) {
            if is_latest {
                self.rewind();
            }
            return 0;
        }
        let spans = appended.duplicates.iter();
        let ends =
            spans.flat_map(|it| [(it.start, false), (it.start.saturating_add(it.count), true)]);
        let mut freed = 0;
        for (end, is_duplicate) in ends.chain([(appended.next_sequence, false)]) {
            freed += self.decide(end, &Outcome { refusal: appended.refusal.clone(), is_duplicate });
        }
        if appended.retry {
            self.rewind();
            self.retry_at = now + RETRY_MS;
        }
        freed
    }

    fn give_up(&mut self, now: u64) -> Option<usize> {
        let is_overdue = |it: &&Share| now >= it.taken_at.max(self.heard_at) + MAX_RESEND_MS;
        let end = self.shares.front().filter(|_| self.sent == 0).filter(is_overdue)?.end();
        let refusal = Some(no_answer(&self.destination));
        Some(self.decide(end, &Outcome { refusal, is_duplicate: false }))
    }

    fn rewind(&mut self) {
        (self.sent, self.sent_bytes, self.home) = (0, 0, None);
        self.attempt = self.attempt.wrapping_add(1);
    }
}

impl Partitioned {
    pub fn new(queue: &Destination, count: u32, first_attempt: u64, budget: &Budget) -> Self {
        let (lanes, order) = Default::default();
        let memory = budget.charge(Holder::Publishing, Some(user_of(queue)), 0);
        Self { queue: queue.clone(), count, first_attempt, lanes, order, memory }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn last_attempt(&self) -> u64 {
        self.lanes.values().map(|lane| lane.attempt).max().unwrap_or(self.first_attempt)
    }

    /// Shares a batch out among the lanes. `floor` is its producer's, if that numbered it.
    pub fn push(&mut self, batch: &Publication, floor: Option<u64>, spread: u64, now: u64) {
        let indexes = Vec::from_iter(assign(&batch.packed, &self.queue, self.count, spread));
        self.order.extend(indexes.chunk_by(u32::eq).map(|run| (run[0], run.len() as u32)));
        for it in divide(&batch.packed, &indexes) {
            let copied = if it.places.len() < indexes.len() { it.packed.len() } else { 0 };
            let share = Share {
                numbers: it.places.iter().map(|at| batch.first_sequence + u64::from(*at)).collect(),
                packed: it.packed,
                transient: batch.transient,
                published_at_ms: batch.published_at_ms,
                is_numbered: floor.is_some(),
                floor,
                taken_at: now,
                extra_bytes: size_of::<Share>() + copied + 16 * it.places.len(),
            };
            self.memory.resize(self.memory.bytes() + share.extra_bytes);
            let new =
                || Lane::new(self.queue.with_partition(it.index, self.count), self.first_attempt);
            self.lanes.entry(it.index).or_insert_with(new).shares.push_back(share);
        }
    }

    /// Moves on one share in each lane that can. False if none could.
    pub fn send(&mut self, cx: &mut Context, by: &Sender) -> bool {
        let mut has_moved = false;
        for lane in self.lanes.values_mut() {
            if !lane.has_more(&cx.network) {
                continue;
            }
            let freed = lane.give_up(cx.now());
            self.memory.resize(self.memory.bytes() - freed.unwrap_or(0));
            has_moved |= freed.is_some() || lane.send(cx, by);
        }
        has_moved
    }

    /// Whether a lane waits for room or a time, once none can send.
    pub fn is_blocked(&self, network: &Network) -> bool {
        self.lanes.values().any(|lane| lane.has_more(network))
    }

    pub fn settle(&mut self, appended: &Appended, now: u64) {
        let lane = self.lanes.get_mut(&appended.partition);
        if let Some(lane) = lane.filter(|_| appended.partitions == self.count) {
            self.memory.resize(self.memory.bytes() - lane.settle(appended, now));
        }
    }

    /// The outcome of the oldest message, if it has one, and how many in a row have it, up to `most`.
    pub fn next_outcome(&mut self, most: u32) -> Option<(u32, Outcome)> {
        let (mut total, mut found) = (0, None);
        while total < most
            && let Some((index, waiting)) = self.order.front_mut()
            && let Some(lane) = self.lanes.get_mut(index)
            && let Some((decided, outcome)) = lane.outcomes.front_mut()
            && found.get_or_insert_with(|| outcome.clone()) == outcome
        {
            let count = (most - total).min(*waiting).min(*decided);
            (total, *waiting, *decided) = (total + count, *waiting - count, *decided - count);
            lane.outcomes.pop_front_if(|(decided, _)| *decided == 0);
            self.order.pop_front_if(|(_, waiting)| *waiting == 0);
        }
        Some((total, found?))
    }

    /// Rewinds the lanes whose channel has `closed` or whose home has changed. True if there were any.
    pub fn resend(&mut self, wiring: &Wiring, is_pinned: bool, closed: Option<BrokerId>) -> bool {
        let is_stale = |lane: &&mut Lane| {
            let now_at = || find_home(wiring, is_pinned, &lane.destination);
            lane.home.is_some_and(|home| Some(home) == closed || home != now_at())
        };
        self.lanes.values_mut().filter(is_stale).map(Lane::rewind).count() > 0
    }

    /// The homes that have yet to answer, each with its partition.
    pub fn waiting_at(&self) -> impl Iterator<Item = (BrokerId, &Destination)> {
        let busy = self.lanes.values().filter(|lane| lane.sent > 0);
        busy.filter_map(|lane| Some((lane.home?, &lane.destination)))
    }
}
