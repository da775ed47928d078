//! One series on its way from a producer: to live subscribers, or to its home until confirmed.

use std::collections::VecDeque;

use spanmq_api::{
    Destination, Kind,
    budget::{Budget, Holder, Reservation, user_of},
    internal::v1::{Append, Appended, Lane, Publication, Withdraw, envelope::Body},
    limits::MAX_RESEND_MS,
    publication,
    v1::Refusal,
};
use spanmq_home::{access::Account, trace_step::TraceStep};

use super::{
    intake::CheckedBatch,
    partitioned::{Outcome, Partitioned, RETRY_MS, Sender, WINDOW_BYTES, no_answer},
};
use crate::{
    context::Context,
    fan_out::FanOut,
    io::ClientId,
    network::{BatchSummary, Network},
    plan::{BrokerId, Wiring},
};

/// A batch that has its numbers, and waits for its outcome.
pub struct PendingBatch {
    pub publication: Publication,
    /// The producer's floor, or the last one that this was sent with.
    floor: Option<u64>,
    /// Set if the broker numbered it: outcomes then name its messages by their place in the stream.
    pub first_index: Option<u64>,
    /// What the batch itself takes, which is most of the cost of a tiny message.
    overhead_bytes: usize,
    /// When the broker took it, in monotonic time.
    taken_at: u64,
    /// Set if access was denied. It is refused once all before it have their outcomes.
    denial: Option<Box<Refusal>>,
    /// It has counted toward its account's rate.
    is_counted: bool,
}

impl PendingBatch {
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

/// A batch whose outcome is known.
pub struct SettledBatch {
    pub batch: PendingBatch,
    pub refusal: Option<Refusal>,
    /// Its idempotency keys were taken, so it is confirmed and not stored.
    pub is_duplicate: bool,
}

/// What came of trying to move a flow on.
#[expect(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub enum Progress {
    /// A transient batch has gone out, or a batch has been refused.
    Settled(SettledBatch),
    /// A persistent batch is on its way home.
    Sent,
    /// Waits for room, a subscriber or a time.
    Blocked,
    /// Waits for the producer or the home.
    Idle,
}

/// The batches of one series that have no outcome yet, in order.
pub struct Flow {
    pub client: ClientId,
    pub account: Option<Account>,
    pub destination: Destination,
    pub transient: bool,
    pub series: u64,
    /// The number after the last batch's; zero before a producer's first.
    pub next_sequence: u64,
    /// It is in the Receiver's list of ready flows, or of blocked ones.
    pub scheduled: bool,
    /// Its producer's messages go through this broker's outbox.
    pub is_pinned: bool,
    /// These three are as in `Append`.
    pub spread: u64,
    pub producer_id: String,
    pub seed: u64,
    /// Set while its queue has partitions. It then takes the place of the home.
    partitioned: Option<Box<Partitioned>>,
    batches: VecDeque<PendingBatch>,
    /// For the cost of those.
    memory: Reservation,
    /// How many batches are at `home`.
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
    /// The last refusal, and the number after it. To keep the order, later batches are refused too
    /// until the producer's floor shows that it knows of this one.
    refused: Option<(u64, Refusal)>,
}

impl Flow {
    /// `series` is the series and its next number.
    pub fn new(
        client: ClientId,
        is_pinned: bool,
        of: &CheckedBatch,
        series: (u64, u64),
        budget: &Budget,
    ) -> Self {
        Self {
            client,
            account: None,
            destination: of.destination.clone(),
            transient: of.transient,
            series: series.0,
            next_sequence: series.1,
            scheduled: false,
            is_pinned,
            spread: 0,
            producer_id: String::new(),
            seed: 0,
            partitioned: None,
            // A unary call has one batch, and a batch is large.
            batches: VecDeque::with_capacity(1),
            memory: budget.charge(Holder::Publishing, Some(user_of(&of.destination)), 0),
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

    /// The broker that stores its messages first: this one, if they go through its outbox.
    fn find_home(&self, wiring: &Wiring) -> BrokerId {
        let uses_outbox = self.is_pinned && wiring.stores_and_forwards();
        if uses_outbox { wiring.me() } else { wiring.policy().home_of(&self.destination) }
    }

    pub fn is_idle(&self) -> bool {
        self.batches.is_empty()
    }

    /// How much more than the usual window it may have unconfirmed, since a home is far.
    pub fn extra_bytes(&self, network: &Network) -> usize {
        let partitions = self.partitioned.iter().flat_map(|it| it.waiting_at()).map(|it| it.0);
        let homes = self.home.into_iter().chain(partitions);
        homes.map(|home| network.extra_bytes_to(home)).max().unwrap_or(0)
    }

    /// Queues a batch, and returns its cost. `index` is an unnumbered one's place in its stream.
    pub fn push(&mut self, batch: CheckedBatch, index: u64, now: u64, wall_ms: u64) -> usize {
        let (first, floor) = batch.numbers.unzip();
        let publication = Publication {
            destination: self.destination.as_bytes().clone(),
            transient: self.transient,
            series: self.series,
            first_sequence: first.unwrap_or(self.next_sequence),
            count: batch.count,
            published_at_ms: wall_ms,
            packed: batch.packed,
        };
        let first_index = first.is_none().then_some(index);
        self.known_below = self.known_below.max(floor.unwrap_or(0));
        let overhead_bytes =
            size_of::<PendingBatch>() + batch.denial.as_ref().map_or(0, |it| it.message().len());
        let denial = batch.denial.map(|error| Box::new(error.into()));
        let batch = PendingBatch {
            publication,
            taken_at: now,
            floor,
            first_index,
            overhead_bytes,
            denial,
            is_counted: false,
        };
        let cost = batch.cost();
        self.next_sequence = batch.end();
        self.batches.push_back(batch);
        self.memory.resize(self.memory.bytes() + cost);
        cost
    }

    /// Moves one batch on, if it can.
    pub fn advance(&mut self, cx: &mut Context, fan_out: &mut FanOut) -> Progress {
        let settled = self.refuse_follower().or_else(|| self.give_up(cx.now()));
        if let Some(settled) = settled.or_else(|| self.settle_by_partitions()) {
            return Progress::Settled(settled);
        }
        let progress = self.advance_next(cx, fan_out);
        let (Progress::Idle | Progress::Blocked, Some(partitioned)) =
            (&progress, &mut self.partitioned)
        else {
            return progress;
        };
        let Self { series, is_pinned, spread, known_below, seed, .. } = *self;
        let (account, producer_id) = (self.account.as_ref(), self.producer_id.as_str());
        let sender = Sender { series, is_pinned, spread, known_below, account, producer_id, seed };
        match partitioned.send(cx, &sender) {
            true => Progress::Sent,
            false if partitioned.is_blocked(&cx.network) => Progress::Blocked,
            false => progress,
        }
    }

    /// Moves on the first batch that has not been sent.
    fn advance_next(&mut self, cx: &mut Context, fan_out: &mut FanOut) -> Progress {
        if self.account.is_some() && !self.is_within_rate(cx) {
            return Progress::Blocked;
        }
        let Context { network, telemetry, .. } = cx;
        let own_floor = self.batches.front().map_or(0, |front| front.publication.first_sequence);
        let Some(batch) = self.batches.get(self.sent) else { return Progress::Idle };
        if let Some(denial) = &batch.denial {
            if self.sent > 0 {
                return Progress::Idle;
            }
            let refusal = Some(Refusal::clone(denial));
            self.refused = refusal.clone().map(|refusal| (batch.end(), refusal));
            return self.settle_front(refusal).map_or(Progress::Idle, Progress::Settled);
        }
        // A topic that retains its messages has them all go through its home.
        let is_direct = || {
            self.sent == 0 && network.wiring().policy().retention.of(&self.destination).is_none()
        };
        if self.transient && self.destination.kind() == Kind::Topic && is_direct() {
            if !fan_out.may_send(network, &self.destination) {
                return Progress::Blocked;
            }
            for ids in
                fan_out.send(network, telemetry, &self.destination, batch.publication.clone())
            {
                telemetry.trace.record(TraceStep::Unwanted, ids, &self.destination);
            }
            self.confirmed_below = batch.end();
            return self.settle_front(None).map_or(Progress::Idle, Progress::Settled);
        }
        if self.home.is_none()
            && self.partitioned.is_none()
            && let count @ 2.. = network.wiring().policy().partitions(&self.destination)
        {
            let new = Partitioned::new(&self.destination, count, self.attempt, network.budget());
            self.partitioned = Some(new.into());
        }
        if let Some(partitioned) = &mut self.partitioned {
            let floor = batch.floor.filter(|_| batch.first_index.is_none());
            partitioned.push(&batch.publication, floor, self.spread, network.now());
            self.sent += 1;
            return Progress::Sent;
        }
        if self.sent_bytes >= WINDOW_BYTES + self.extra_bytes(network) {
            return Progress::Idle;
        }
        let home = self.home.unwrap_or_else(|| self.find_home(network.wiring()));
        self.home = Some(home);
        if network.now() < self.retry_at || !network.has_room(home, Lane::Homes) {
            return Progress::Blocked;
        }
        // A producer's own floor lags behind what this broker has confirmed to it, and a home
        // with no record of the series would take that for a hole.
        let floor = match (batch.first_index, batch.floor) {
            (None, Some(floor)) => floor.max(self.confirmed_below),
            _ => own_floor,
        };
        let ids = vec![publication::ids(&batch.publication)];
        let summary = BatchSummary::new(self.destination.clone(), ids);
        let account = self.account.as_ref().map(Account::to_string).unwrap_or_default();
        let publication = Some(batch.publication.clone());
        let known_below = if batch.first_index.is_some() { own_floor } else { self.known_below };
        let Self { attempt, is_pinned: pinned, spread, .. } = *self;
        let append = Append {
            publication,
            floor,
            known_below,
            account,
            attempt,
            pinned,
            spread,
            producer_id: self.producer_id.clone(),
            seed: self.seed,
            ..Append::default()
        };
        network.multicast(&[home], Lane::Homes, Body::Append(append), Some((summary, telemetry)));
        self.sent_bytes += batch.cost();
        self.batches[self.sent].floor = Some(floor);
        self.sent += 1;
        Progress::Sent
    }

    /// Whether its account may publish the next batch now. If only a part, that becomes a batch.
    fn is_within_rate(&mut self, cx: &mut Context) -> bool {
        let next =
            self.batches.get_mut(self.sent).filter(|it| !it.is_counted && it.denial.is_none());
        let (Some(batch), Ok(Some(grants))) = (next, cx.grants.of(self.client)) else {
            return true;
        };
        let Publication { first_sequence, count, .. } = batch.publication;
        match cx.throttle.take(grants, count, false, cx.network.now()) {
            0 => return false,
            all if all == count => batch.is_counted = true,
            some => {
                let front = batch.split_to(first_sequence + u64::from(some));
                self.batches.insert(self.sent, PendingBatch { is_counted: true, ..front });
            }
        }
        true
    }

    /// Refuses a batch whose producer did not know of the last refusal, as the home would.
    fn refuse_follower(&mut self) -> Option<SettledBatch> {
        let (below, refusal) = self.refused.as_mut()?;
        let front = self.batches.front()?;
        if front.floor.is_none_or(|floor| floor >= *below) {
            self.refused = None;
            return None;
        }
        *below = front.end();
        let refusal = Some(refusal.clone());
        self.settle_front(refusal)
    }

    /// Gives up on a batch that has waited so long that the home may have lost its resend record.
    fn give_up(&mut self, now: u64) -> Option<SettledBatch> {
        let front = self.batches.front().filter(|_| self.sent == 0)?;
        if now < front.taken_at.max(self.heard_at) + MAX_RESEND_MS {
            return None;
        }
        self.settle_front(Some(no_answer(&self.destination)))
    }

    /// The first messages, as far as their partitions have given them one outcome.
    fn settle_by_partitions(&mut self) -> Option<SettledBatch> {
        let Publication { first_sequence, count, .. } = self.batches.front()?.publication;
        let (count, Outcome { refusal, is_duplicate }) =
            self.partitioned.as_mut()?.next_outcome(count)?;
        let batch = self.pop_below(first_sequence + u64::from(count))?;
        if refusal.is_none() {
            self.confirmed_below = batch.end();
        }
        Some(SettledBatch { batch, refusal, is_duplicate })
    }

    /// Takes a home's answer.
    pub fn settle(&mut self, appended: &Appended, now: u64) -> Vec<SettledBatch> {
        if let Some(partitioned) = &mut self.partitioned {
            partitioned.settle(appended, now);
            return std::iter::from_fn(|| self.settle_by_partitions()).collect();
        }
        let mut settled = Vec::new();
        if appended.partitions > 0 {
            return settled;
        }
        // A refusal of an earlier attempt says nothing: the resend may yet be stored.
        if appended.refusal.is_some() && appended.attempt != self.attempt {
            return settled;
        }
        if appended.held_back || appended.refusal.is_none() && appended.next_sequence > 0 {
            self.heard_at = now;
        }
        // The answer confirms earlier messages too, without saying which of those were duplicates,
        // so ask again. If it is for an older attempt, the latest one's answer is still to come.
        let first = self.batches.front().map(|front| front.publication.first_sequence);
        if first.is_some_and(|first| first < appended.duplicates_from) {
            if appended.attempt == self.attempt {
                self.rewind();
            }
            return settled;
        }
        let spans = appended.duplicates.iter();
        let ends =
            spans.flat_map(|it| [(it.start, false), (it.start.saturating_add(it.count), true)]);
        for (end, is_duplicate) in ends.chain([(appended.next_sequence, false)]) {
            while let Some(batch) = self.pop_below(end) {
                let refusal = appended.refusal.clone();
                match &refusal {
                    Some(refusal) => self.refused = Some((batch.end(), refusal.clone())),
                    None => self.confirmed_below = batch.end(),
                }
                settled.push(SettledBatch { batch, refusal, is_duplicate });
            }
        }
        if appended.retry {
            self.rewind();
            self.retry_at = now + RETRY_MS;
        }
        settled
    }

    fn settle_front(&mut self, refusal: Option<Refusal>) -> Option<SettledBatch> {
        Some(SettledBatch { batch: self.pop()?, refusal, is_duplicate: false })
    }

    fn pop_below(&mut self, sequence: u64) -> Option<PendingBatch> {
        let front =
            self.batches.front_mut().filter(|it| it.publication.first_sequence < sequence)?;
        if front.end() <= sequence {
            return self.pop();
        }
        let part = front.split_to(sequence);
        self.sent_bytes = self.sent_bytes.saturating_sub(part.cost());
        self.memory.resize(self.memory.bytes() - part.cost());
        Some(part)
    }

    fn pop(&mut self) -> Option<PendingBatch> {
        let batch = self.batches.pop_front()?;
        self.sent = self.sent.saturating_sub(1);
        self.sent_bytes = self.sent_bytes.saturating_sub(batch.cost());
        self.memory.resize(self.memory.bytes() - batch.cost());
        Some(batch)
    }

    /// Rewinds what went over a channel that has `closed`, to a former home, or under another count
    /// of partitions. True if there was any.
    pub fn resend(&mut self, wiring: &Wiring, closed: Option<BrokerId>) -> bool {
        let count = wiring.policy().partitions(&self.destination);
        if let Some(partitioned) = self.partitioned.as_mut().filter(|it| it.count() == count) {
            return partitioned.resend(wiring, self.is_pinned, closed);
        }
        let is_stale = |home| count > 1 || Some(home) == closed || home != self.find_home(wiring);
        let must = self.home.is_some_and(is_stale) || self.partitioned.is_some();
        if let Some(partitioned) = self.partitioned.take() {
            self.attempt = partitioned.last_attempt();
        }
        if must {
            self.rewind();
        }
        must
    }

    /// Everything unconfirmed will be sent again, to whichever broker is then the home.
    fn rewind(&mut self) {
        (self.sent, self.sent_bytes, self.home) = (0, 0, None);
        self.attempt = self.attempt.wrapping_add(1);
    }

    /// Tells the home that nobody waits for what it still holds back.
    pub fn withdraw(&self, network: &mut Network) {
        let own = self.home.filter(|_| self.sent > 0).map(|home| (home, &self.destination));
        for (home, destination) in
            own.into_iter().chain(self.partitioned.iter().flat_map(|it| it.waiting_at()))
        {
            let destination = destination.as_bytes().clone();
            let withdraw = Withdraw { destination, series: self.series };
            network.send(home, Lane::Homes, Body::Withdraw(withdraw));
        }
    }
}

#[cfg(test)]
mod tests {
    use spanmq_api::{Error, Reason};

    use super::*;

    /// A stream's flow that holds the messages 1 to 3.
    fn flow(client: ClientId) -> Flow {
        let empty = CheckedBatch::empty("queue:q".parse().unwrap(), false);
        let batch = CheckedBatch { numbers: Some((1, 1)), count: 3, ..empty };
        let mut flow = Flow::new(client, false, &batch, (9, 0), &Budget::default());
        flow.push(batch, 0, 0, 0);
        flow
    }

    fn confirm(attempt: u64) -> Appended {
        Appended { next_sequence: 4, attempt, ..Appended::default() }
    }

    fn refusal(attempt: u64) -> Appended {
        let refusal = Some(Error::new(Reason::DestinationFull, "it is full").into());
        Appended { refusal, ..confirm(attempt) }
    }

    /// Whether each batch that the answer settles was refused.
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
