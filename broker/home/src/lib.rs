//! A home: the queues, durable subscriptions and outbox of one broker, over its log.
//!
//! It is sans-IO. Give it what arrives, in any amount, then call [`Home::flush`], and then let the
//! log write. Flush again when the log has committed, and at [`Home::next_deadline`].

pub mod access;
mod admin;
pub mod clock_step;
pub mod deadlines;
mod delivery;
mod effects;
pub mod examination;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod lease;
mod live;
mod moving;
mod offsets;
mod parcel;
mod permits;
pub mod planted;
pub mod policy;
mod publishing;
mod state;
#[cfg(feature = "testing")]
pub mod testing;
pub mod trace_step;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use spanmq_api::{
    Destination, Error, Pattern, Reason,
    internal::v1::{
        Checkpoint, Done, Ids, Marked, Publication, QueueCreated, QueueRole, Record, Started,
        ToHome, envelope::Body, record::Change, to_home::Request, to_relay::Answer,
    },
};
use spanmq_store::{Place, Replayed, StoreError};
use xxhash_rust::xxh3::xxh3_64;

pub use self::{
    admin::{backup::read_part, gauges::QueueGauges},
    delivery::{
        commit::{commit_conflict, commit_digest},
        consumers::batch_cost,
    },
    lease::{Lease, span_of},
    publishing::intake::refuse_whole,
};
use self::{
    delivery::{consumers::Consumers, desk::ConsumerId},
    effects::{Effect, Effects},
    state::{Queue, State},
};
use crate::{clock_step::ClockStep, deadlines::Deadlines, policy::Policy, trace_step::TraceStep};

/// How long the deliveries of a consumer that has vanished are kept for it.
const GRACE_MS: u64 = 2_000;
/// How soon to ask again when a channel had no room, or a fan-out was held back.
const RECHECK_MS: u64 = 10;
/// Queues and durable subscriptions at one home.
const MAX_QUEUES: usize = 100_000;
/// About how many messages one flush looks at for one queue, so that none starves the rest.
const WORK_PER_FLUSH: u64 = 8_192;

/// Where a home's effects go.
pub trait Output {
    /// On the homes lane.
    fn send(&mut self, peer: u32, body: Body);
    fn has_room(&self, peer: u32) -> bool;
    /// A fan-out will follow the commit of what is being logged.
    fn expect_fan_out(&mut self, _: &Destination) {}
    /// The brokers that the log is to call informed of this one's topics.
    fn informed(&self) -> Option<&[u32]> {
        None
    }
    fn may_fan_out(&mut self, topic: &Destination) -> bool;
    fn fan_out(&mut self, topic: &Destination, publication: Publication);
    fn count(&mut self, destination: &Destination, what: Counted, messages: u64);
    fn trace(&mut self, _: &Destination, _: TraceStep, _: Ids) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Counted {
    /// Taken into the log, from a producer, a commit or an outbox.
    Stored,
    /// A resend, or a repeated idempotency key.
    Duplicate,
    /// Handed to a consumer; or, after a restart, claimed by one. Each is later one of the next two.
    Dispatched,
    Acknowledged,
    /// Released, failed or timed out.
    Returned,
}

/// A consumer or a call at a relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    peer: u32,
    handle: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Queue(u32),
    Consumer(ConsumerId),
    Upkeep,
    Moving,
}

/// Why a request was not carried out.
enum Fault {
    Refused(Error),
    /// It is for another home, or not yet for this one.
    Moving,
    Store(StoreError),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

/// After any [`StoreError`], drop the home and stop the broker.
pub struct Home {
    log: spanmq_store::FileLog,
    state: State,
    policy: Policy,
    now_ms: u64,
    clock_step: ClockStep,
    open_peers: BTreeSet<u32>,
    consumers: Consumers,
    effects: Effects,
    intake: publishing::intake::Intake,
    redrives: BTreeMap<Route, admin::redrive::Redrive>,
    /// The outboxes that hold messages, by their series.
    outboxes: BTreeMap<u64, u32>,
    upkeep: upkeep::Upkeep,
    snapshots: admin::snapshots::Snapshots,
    moves: moving::Moves,
    live: live::Live,
    timers: Deadlines<Timer>,
    /// Queues that may have something to do.
    stirred: BTreeSet<u32>,
}

/// What a log amounts to so far. A follower keeps one current, so that it can take over at once.
#[derive(Default)]
pub struct Replay(State);

impl Replay {
    pub fn apply(&mut self, replayed: Replayed) -> Result<(), String> {
        match replayed {
            Replayed::Checkpoint(saved) => {
                // The old state goes first, or memory would hold two.
                self.0 = State::default();
                self.0 = State::restore(Checkpoint::decode(saved).map_err(|why| why.to_string())?)?;
                Ok(())
            }
            Replayed::Record(place, record) => {
                let record = Record::decode(record).map_err(|why| why.to_string())?;
                self.0.apply(record.change.ok_or("the record is of an unknown kind")?, place)
            }
        }
    }
}

impl Home {
    /// Replays the log. The home's clock starts at its first call after this, so the time that
    /// the replay takes is not taken from the grace.
    pub fn recover(log: spanmq_store::FileLog, policy: Policy) -> Result<Self, StoreError> {
        let mut replay = Replay::default();
        log.replay(|replayed| replay.apply(replayed))?;
        Ok(Self::resume(log, replay, policy))
    }

    /// For a log that has been replayed to its end.
    pub fn resume(log: spanmq_store::FileLog, Replay(state): Replay, policy: Policy) -> Self {
        let mut home = Self {
            log,
            stirred: state.queues.keys().copied().collect(),
            state,
            open_peers: [policy.me].into(),
            policy,
            now_ms: 0,
            clock_step: ClockStep::default(),
            consumers: Consumers::default(),
            effects: Effects::default(),
            intake: publishing::intake::Intake::default(),
            redrives: BTreeMap::new(),
            outboxes: BTreeMap::new(),
            upkeep: upkeep::Upkeep::default(),
            snapshots: admin::snapshots::Snapshots::default(),
            moves: moving::Moves::default(),
            live: live::Live::default(),
            timers: Deadlines::default(),
        };
        // Each store has its own offsets, so that a token from a lost disk settles nothing.
        let first_offset = xxh3_64(&home.log.identity().store_id.to_le_bytes()) >> 16;
        home.record(Change::Started(Started { boot: home.state.boot + 1, first_offset }));
        home
    }

    fn set_time(&mut self, now_ms: u64) {
        if self.now_ms == 0 {
            self.now_ms = now_ms.max(1);
            self.live.started_at_ms = now_ms;
            let wall_ms = self.wall_ms();
            self.state.queues.values_mut().for_each(|queue| queue.start(now_ms, wall_ms));
            let named = self.state.queues.iter().filter(|(_, queue)| queue.is_named());
            for id in named.map(|(id, _)| *id).collect::<Vec<_>>() {
                self.reserve_exclusive(id);
            }
        }
        self.state.uptime_ms += now_ms.saturating_sub(self.now_ms);
        self.now_ms = self.now_ms.max(now_ms);
    }

    /// What the ends of a time to live, a delay and a backoff are held against.
    fn wall_ms(&self) -> u64 {
        self.clock_step.wall_ms(self.now_ms)
    }

    pub fn set_clock_step(&mut self, step: ClockStep) {
        if std::mem::replace(&mut self.clock_step, step) != step {
            // Each has its timer set by the old reading.
            self.stirred.extend(self.state.queues.keys());
        }
    }

    pub fn log(&self) -> &spanmq_store::FileLog {
        &self.log
    }

    /// For taking the log's jobs and giving back their results.
    pub fn log_mut(&mut self) -> &mut spanmq_store::FileLog {
        &mut self.log
    }

    /// Numbers new messages by the clock, above all that this store has numbered before: also in a
    /// life that it does not remember, because it is an older copy. Otherwise other homes would
    /// drop what its outbox sends as resends, and old tokens would settle new messages.
    pub fn skip_ahead(&mut self, now_ms: u64) {
        self.record(Change::SkippedTo(now_ms.min(1 << 46) << 16));
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
        self.moves.has_followed = false;
    }

    /// Takes what is for a home on the homes lane, and ignores the rest.
    pub fn handle(&mut self, from: u32, body: Body, now_ms: u64) -> Result<(), StoreError> {
        self.set_time(now_ms);
        self.follow_plan()?;
        match body {
            Body::Transfer(transfer) => self.take_transfer(from, *transfer),
            Body::Transferred(answer) => {
                self.transferred(from, answer);
                Ok(())
            }
            Body::HomeNews(news) => self.take_news(from, &news),
            Body::Append(append) => self.append(from, append),
            Body::Withdraw(withdraw) => {
                self.withdraw(from, &withdraw);
                Ok(())
            }
            Body::ToHome(ToHome { handle, request: Some(request), account }) => {
                let route = Route { peer: from, handle };
                match self.request(route, request, &account) {
                    Ok(()) => {}
                    Err(Fault::Refused(error)) => self.refuse(route, error),
                    Err(Fault::Moving) => self.answer(route, Answer::Moving(Done {})),
                    Err(Fault::Store(error)) => return Err(error),
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn request(&mut self, route: Route, request: Request, account: &str) -> Result<(), Fault> {
        let answer = match request {
            Request::Demand(demand) => {
                self.demand(route, demand);
                return Ok(());
            }
            Request::Forward(forward) => return Ok(self.take_forward(route, *forward)?),
            Request::Forwarded(forwarded) => {
                self.forwarded(route, forwarded);
                return Ok(());
            }
            Request::Lookup(lookup) => {
                let found = self.look_up(&lookup);
                self.tell_home(route.peer, Request::Found(found));
                return Ok(());
            }
            Request::Found(found) => {
                self.found(route.peer, &found);
                return Ok(());
            }
            Request::Leave(leave) => self.leave(route, &leave)?,
            _ if self.effects.is_full() => {
                self.detach_route(route);
                return Err(self.unavailable("is waiting for its disk").into());
            }
            Request::Declare(declare) => return self.declare(route, *declare),
            Request::Redrive(request) => return self.begin_redrive(route, &request, account),
            Request::Settle(settle) => self.settle(route, &settle, account)?,
            Request::Transaction(transaction) => self.commit_and_reply(transaction, account)?,
            Request::List(request) => self.list(&request)?,
            Request::Browse(request) => self.browse(&request)?,
            Request::Purge(request) => self.purge(&request)?,
            Request::Delete(request) => self.delete(&request)?,
            Request::BackUp(request) => self.back_up(&request)?,
            Request::Restore(restore) => self.restore(*restore)?,
        };
        self.answer(route, answer);
        Ok(())
    }

    pub fn opened(&mut self, peer: u32) {
        self.open_peers.insert(peer);
        self.moves.opened(peer);
        self.stir_outboxes();
    }

    pub fn closed(&mut self, peer: u32, now_ms: u64) {
        self.set_time(now_ms);
        self.open_peers.remove(&peer);
        self.detach_peer(peer);
        self.intake.forget(peer);
        self.redrives.retain(|route, _| route.peer != peer);
        self.effects.forget(peer);
        self.moves.closed(peer);
        for queue in self.state.queues.values_mut() {
            queue.desk.sending.closed(peer);
        }
    }

    /// Does all that is due, and gives out the effects.
    pub fn flush(&mut self, now_ms: u64, out: &mut dyn Output) -> Result<(), StoreError> {
        self.set_time(now_ms);
        self.log_informed(out);
        self.follow_plan()?;
        while let Some(timer) = self.timers.pop_due(self.now_ms) {
            match timer {
                Timer::Queue(queue) => _ = self.stirred.insert(queue),
                Timer::Consumer(consumer) => self.consumer_timed_out(consumer)?,
                Timer::Upkeep => self.tidy()?,
                Timer::Moving => {}
            }
        }
        self.give_out(out);
        self.take_waiting()?;
        self.go_on_redriving()?;
        for queue in std::mem::take(&mut self.stirred) {
            if self.state.queues.contains_key(&queue) {
                self.work(queue, out)?;
            }
        }
        self.log_informed(out);
        self.go_on_moving(out)?;
        self.plan_upkeep();
        self.give_out(out);
        self.log_informed(out);
        Ok(())
    }

    fn work(&mut self, id: u32, out: &mut dyn Output) -> Result<(), StoreError> {
        self.timers.remove(Timer::Queue(id));
        if self.queue(id).created.displaced {
            return self.merge_displaced(id);
        }
        if !self.is_served(id) {
            return Ok(());
        }
        self.time_out_holds(id)?;
        self.wake_and_expire(id)?;
        // What has come back is traced before it goes out again.
        self.effects.give_steps(out);
        match self.queue(id).role() {
            QueueRole::Queue | QueueRole::Durable => self.dispatch(id, out)?,
            QueueRole::Outbox => self.drain_outbox(id, out)?,
            QueueRole::Schedule => self.fan_out_due(id)?,
        }
        let (now_ms, step) = (self.now_ms, self.clock_step);
        let Queue { backlog, desk, .. } = self.queue(id);
        desk.holds.start_clocks(now_ms);
        let timeout = desk.holds.earliest().map(|hold| hold.deadline_ms);
        let by_wall = [backlog.next_wake(), backlog.expiries.next()].into_iter().flatten();
        if let Some(due_ms) = by_wall.map(|ms| step.monotonic_ms(ms)).chain(timeout).min() {
            self.timers.advance(Timer::Queue(id), due_ms);
        }
        Ok(())
    }

    /// When to flush though nothing has arrived. It may be now.
    pub fn next_deadline(&self) -> Option<u64> {
        let held_back = self.effects.is_held_back() || !self.redrives.is_empty();
        let soon = held_back.then_some(self.now_ms + RECHECK_MS);
        let has_work = !self.stirred.is_empty() || self.can_redrive() || !self.moves.has_followed;
        let now = has_work.then_some(self.now_ms);
        [now, soon, self.timers.next()].into_iter().flatten().min()
    }

    /// Notes exactly what has been delivered, so that the next start marks no other message as
    /// redelivered. Let the log commit after this, and use the home no more.
    pub fn shut_down(&mut self) {
        for id in self.state.queues.keys().copied().collect::<Vec<_>>() {
            if self.is_served(id) {
                self.lower_mark(id);
            }
        }
    }

    fn lower_mark(&mut self, id: u32) {
        let queue = self.queue(id);
        let below = queue.backlog.seen.end().max(queue.desk.holds.offsets().end());
        if below < queue.marked_below {
            self.record(Change::Marked(Marked { queue: id, below, exclusive: None }));
        }
    }

    /// Logs a change and applies it. It is promised to nobody until it has committed.
    fn record(&mut self, change: Change) -> Place {
        self.moves.note(&change);
        let record = Record { change: Some(change) };
        let place = self.log.append(&record);
        record.change.iter().for_each(|change| self.snapshots.follow(change, place, &self.policy));
        let applied = record.change.map_or(Ok(()), |change| self.state.apply(change, place));
        // Failing here keeps the record from the disk, where it would fail every replay.
        applied.expect("a home can apply its own records");
        place
    }

    fn queue(&mut self, id: u32) -> &mut Queue {
        self.state.queues.get_mut(&id).expect("a queue's number is checked before it is used")
    }

    fn check_queue_limit(&self) -> Result<(), Error> {
        if self.state.queues.len() < MAX_QUEUES {
            return Ok(());
        }
        let message = format!("broker {} has its limit of {MAX_QUEUES} queues", self.name());
        Err(Error::new(Reason::LimitReached, message))
    }

    fn create(
        &mut self,
        role: QueueRole,
        pattern: &Pattern,
        durable: &str,
        (selector, selector_version): (&str, u32),
    ) -> u32 {
        let queue = self.state.unused_queue_number();
        self.record(Change::Created(QueueCreated {
            queue,
            role: role.into(),
            pattern: pattern.to_string(),
            durable: durable.to_owned(),
            selector: selector.to_owned(),
            selector_version,
            ..QueueCreated::default()
        }));
        self.queue(queue).desk.used_at_ms = self.now_ms;
        self.note_bound_for(queue);
        queue
    }

    fn name(&self) -> &str {
        self.policy.name(self.policy.me)
    }

    fn unavailable(&self, why: &str) -> Error {
        Error::new(Reason::Unavailable, format!("broker {} {why}", self.name()))
    }

    /// Answers once all that is logged so far has committed.
    fn answer(&mut self, route: Route, answer: Answer) {
        self.after_commit(Effect::Send(route.peer, effects::to_relay(route, answer)));
    }

    fn refuse(&mut self, route: Route, error: Error) {
        // It says nothing about the log, and must get through when the log does not move.
        if error.reason() == Reason::Unavailable {
            self.effects.tell(route, Answer::Refusal(error.into()));
        } else {
            self.answer(route, Answer::Refusal(error.into()));
        }
    }
}
