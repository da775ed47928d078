//! What every part of a home stands on: the state, the log, and the recording of a change in both.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Destination, Error, Pattern, Reason,
    internal::{
        Counts,
        v1::{Record, record::Change, to_relay::Answer},
    },
};
use spanmq_store::{FileLog, Place};

use crate::{
    access::{Account, Grants},
    archive::Archive,
    clock_step::ClockStep,
    deadlines::Deadlines,
    division::Division,
    effects::{Effect, Effects},
    lingering::Lingering,
    memory::Memory,
    policy::Policy,
    request::{ConsumerId, Route, to_relay},
    snapshots::Snapshots,
    state::{Queue, State, is_for_dedup},
    work::Work,
};

/// How soon to ask again when a channel had no room, or a fan-out was held back.
pub const RECHECK_MS: u64 = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Queue(u32),
    Consumer(ConsumerId),
    Session(u32),
    Upkeep,
    Moving,
    TwoPhase,
    Retention,
}

/// The logged state, with the plan, the time, and the effects and timers that are pending.
pub struct Context {
    pub log: FileLog,
    pub state: State,
    pub archive: Archive,
    pub snapshots: Snapshots,
    pub policy: Policy,
    /// The brokers with an open channel, this one included.
    pub open_peers: BTreeSet<u32>,
    /// The longest round trip to another site, or zero.
    pub farthest_ms: u64,
    /// The monotonic time, and what it was at the home's first call. Both are zero before that.
    pub now_ms: u64,
    pub started_at_ms: u64,
    pub clock_step: ClockStep,
    pub memory: Memory,
    pub effects: Effects,
    pub timers: Deadlines<Timer>,
    /// Queues that may have something to do at the next flush.
    pub dirty: BTreeSet<u32>,
    pub work: Work,
    pub lingering: Lingering,
    /// Set while a handover copies: the deduplication records logged since it last looked.
    pub dedup_feed: Option<Vec<Change>>,
    /// The bytes ever stored in queues that were bound for each other broker.
    pub stored_for: BTreeMap<u32, u64>,
    /// The durable subscriptions that a move divides by topic.
    pub divisions: BTreeMap<u32, Division>,
    /// The displaced queues whose messages have yet to join a durable subscription here.
    pub merging: BTreeSet<u32>,
    /// How long the log was when the last of those had joined.
    pub merged_at: u64,
    /// The consumers of wildcards and of partitions, which are told of each new queue that they match.
    pub surveys: BTreeMap<Route, Pattern>,
    pub seal: Option<Seal>,
}

/// The log's seal, with its rules read.
pub struct Seal {
    pub generation: u64,
    pub counts: Counts,
    /// The queues that it covers and that had messages when it began.
    pub occupied: BTreeSet<Destination>,
}

impl Context {
    pub fn new(log: FileLog, state: State, policy: Policy) -> Self {
        let (dirty, open_peers) = (state.queues.keys().copied().collect(), [policy.me].into());
        Self {
            log,
            state,
            archive: Archive::default(),
            snapshots: Snapshots::default(),
            policy,
            open_peers,
            farthest_ms: 0,
            now_ms: 0,
            started_at_ms: 0,
            clock_step: ClockStep::default(),
            memory: Memory::default(),
            effects: Effects::default(),
            timers: Deadlines::default(),
            dirty,
            work: Work::default(),
            lingering: Lingering::default(),
            dedup_feed: None,
            stored_for: BTreeMap::new(),
            divisions: BTreeMap::new(),
            merging: BTreeSet::new(),
            merged_at: 0,
            surveys: BTreeMap::new(),
            seal: None,
        }
    }

    /// Logs a change and applies it. It is promised to nobody until it has committed.
    pub fn record(&mut self, change: Change) -> Place {
        let is_archived = matches!(change, Change::ArchivePage(_) | Change::ArchiveRun(_));
        if let Some(feed) =
            self.dedup_feed.as_mut().filter(|_| is_for_dedup(&change) && !is_archived)
        {
            feed.push(change.clone());
        }
        let record = Record { change: Some(change) };
        let place = self.log.append(&record);
        record.change.iter().for_each(|change| self.snapshots.follow(change, place, &self.policy));
        let applied = record.change.map_or(Ok(()), |change| self.state.apply(change, place));
        // Failing here keeps the record from the disk, where it would fail every replay.
        applied.expect("a home can apply its own records");
        place
    }

    /// Holds an effect until all that is logged so far has committed.
    pub fn after_commit(&mut self, effect: Effect) {
        self.effects.hold(self.log.appended(), effect);
    }

    /// Answers once all that is logged so far has committed.
    pub fn answer(&mut self, route: Route, answer: Answer) {
        self.after_commit(Effect::Send(route.peer, to_relay(route, answer)));
    }

    pub fn refuse(&mut self, route: Route, error: Error) {
        match error.reason() {
            // This says nothing about the log, and must get through when the log does not move.
            Reason::Unavailable => self.effects.tell(route, Answer::Refusal(error.into())),
            _ => self.answer(route, Answer::Refusal(error.into())),
        }
    }

    pub fn queue(&mut self, id: u32) -> &mut Queue {
        self.state.queues.get_mut(&id).expect("a queue's number is checked before it is used")
    }

    /// Whether a queue has used its slice. If so, it goes on in a later one.
    pub fn must_pause(&mut self, queue: u32) -> bool {
        let is_over = self.work.left() == 0;
        if is_over {
            self.work.go_on_later(queue);
        }
        is_over
    }

    /// Has a timer fire after this long, unless it is set to fire sooner.
    pub fn wake_in(&mut self, timer: Timer, ms: u64) {
        self.timers.advance(timer, self.now_ms + ms);
    }

    /// The wall clock, by which a time to live, a delay and a backoff end.
    pub fn wall_ms(&self) -> u64 {
        self.clock_step.wall_ms(self.now_ms)
    }

    /// `None` in a network that lets anybody do anything.
    pub fn grants_of(&self, account: &str) -> Result<Option<Grants>, Error> {
        let Some(access) = &self.policy.access else { return Ok(None) };
        let account = Account::new(account);
        let account = account.ok_or_else(|| self.unavailable("now asks who is calling"))?;
        Ok(Some(access.grants_of(account)))
    }

    pub fn name(&self) -> &str {
        self.policy.name(self.policy.me)
    }

    pub fn unavailable(&self, why: &str) -> Error {
        Error::new(Reason::Unavailable, format!("broker {} {why}", self.name()))
    }

    pub fn limit_reached(&self, why: &str) -> Error {
        Error::new(Reason::LimitReached, format!("broker {} {why}", self.name()))
    }

    /// For what would take memory for good.
    pub fn out_of_memory(&self, what: &str) -> Error {
        self.limit_reached(&format!("has no room for {what}: {}", self.memory.budget.describe()))
    }

    pub fn disk_full(&self) -> Error {
        Error::new(Reason::DiskFull, format!("the disk of broker {} is nearly full", self.name()))
    }
}
