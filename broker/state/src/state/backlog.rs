//! Which messages a queue has, and which of them can go out next.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Selector,
    internal::v1::{SavedOffsets, SavedQueue, SavedRest},
    limits::MAX_PRIORITY,
};

use crate::{
    batch::{IndexedBatch, MessageInfo},
    deadlines::Deadlines,
    offsets::{EVERYTHING, Offsets, Span, length, runs_by, saved_span, span_from},
    planted::Planted,
};

/// Expiry is tracked for this many offsets together.
pub const EXPIRY_BLOCK: u64 = 1024;
/// The longest run that goes out as one batch.
pub const MAX_RUN: u64 = 1024;
/// Filters that are kept after their consumer has left, for the next with the same selector.
const MAX_IDLE_FILTERS: usize = 32;

/// Suspects have a level beside those of the priorities, and are ready only there.
const SUSPECTS: u8 = u8::MAX;

/// A hash of what a consumer can take: its selector's text, and the size that it can read.
pub type FilterId = u64;

/// The offsets that a queue has. Each is ready, delayed, held by a consumer or waiting for its key.
#[derive(Default)]
pub struct Backlog {
    pub live: Offsets,
    pub bytes: u64,
    /// Delivered before, or perhaps so.
    pub seen: Offsets,
    /// When each block next has a message expire.
    pub expiries: Deadlines<u64>,
    /// The dead letters of expired messages, and their share of `bytes`.
    pub expired_letters: Offsets,
    pub expired_letter_bytes: u64,
    /// From the lowest priority. Suspects come last.
    levels: Vec<Level>,
    by_failures: BTreeMap<u32, Offsets>,
    /// Waiting out a delay, or the backoff after a failure.
    delayed: Offsets,
    /// The end of each delayed span, by the time that it is due and its start.
    delays: BTreeMap<(u64, u64), u64>,
    idle_filters: VecDeque<FilterId>,
}

/// The messages of one priority.
#[derive(Default)]
struct Level {
    priority: u8,
    live: Offsets,
    ready: Offsets,
    filters: BTreeMap<FilterId, Filter>,
}

/// How far a filter has looked, so that it rejects no message twice.
#[derive(Default)]
struct Filter {
    cursor: u64,
    /// Messages that became ready after the cursor had passed.
    again: Offsets,
}

impl Level {
    fn candidates(&self, filter: Option<FilterId>) -> Option<Span> {
        match filter.and_then(|id| self.filters.get(&id)) {
            None => self.ready.first_run(EVERYTHING, MAX_RUN),
            Some(filter) => (filter.again.first_run(EVERYTHING, MAX_RUN))
                .or_else(|| self.ready.first_run(filter.cursor..u64::MAX, MAX_RUN)),
        }
    }

    fn make_unready(&mut self, span: Span) {
        if self.ready.remove(span.clone()) > 0 {
            self.filters.values_mut().for_each(|filter| _ = filter.again.remove(span.clone()));
        }
    }
}

impl Backlog {
    fn level(&mut self, priority: u8) -> &mut Level {
        let at = self.levels.partition_point(|it| it.priority < priority);
        if self.levels.get(at).is_none_or(|it| it.priority != priority) {
            self.levels.reserve_exact(1);
            self.levels.insert(at, Level { priority, ..Level::default() });
        }
        &mut self.levels[at]
    }

    fn priorities(&self) -> impl DoubleEndedIterator<Item = &Level> {
        self.levels.iter().filter(|it| it.priority != SUSPECTS)
    }

    fn suspect_level(&self) -> Option<&Level> {
        self.levels.last().filter(|it| it.priority == SUSPECTS)
    }

    /// Adds messages that are alike in priority and delay.
    pub fn add(&mut self, span: Span, info: &MessageInfo, bytes: u64) {
        self.live.insert(span.clone());
        self.bytes = self.bytes.saturating_add(bytes);
        let level = self.level(info.priority);
        level.live.insert(span.clone());
        match info.due_ms {
            0 => level.ready.insert(span),
            _ if Planted::NoDelay.is_on() => level.ready.insert(span),
            due_ms => self.delay(span, due_ms),
        }
    }

    /// The live parts of a span. One from the log may be far longer than memory could hold.
    pub fn live_runs(&self, span: Span) -> Vec<Span> {
        self.live.runs(span).collect()
    }

    /// Removes messages, and returns how many were live. `bytes` is their size, if that is known.
    pub fn remove(&mut self, span: Span, bytes: Option<u64>) -> u64 {
        self.bytes = self.bytes.saturating_sub(bytes.unwrap_or(0));
        let letters = self.expired_letters.len();
        if let gone @ 1.. = self.expired_letters.remove(span.clone()) {
            let usual = (self.expired_letter_bytes / letters).saturating_mul(gone);
            let gone_bytes = if gone == letters { u64::MAX } else { bytes.unwrap_or(usual) };
            self.expired_letter_bytes = self.expired_letter_bytes.saturating_sub(gone_bytes);
        }
        self.make_unready(span.clone());
        self.levels.iter_mut().for_each(|level| _ = level.live.remove(span.clone()));
        self.set_failures(span.clone(), 0);
        self.seen.remove(span.clone());
        if self.delayed.remove(span.clone()) > 0 && self.delayed.is_empty() {
            self.delays.clear();
        }
        self.live.remove(span)
    }

    pub fn make_ready(&mut self, span: Span) {
        for level in &mut self.levels {
            for run in level.live.runs(span.clone()) {
                for filter in level.filters.values_mut() {
                    filter.again.insert(run.start..run.end.min(filter.cursor));
                }
                level.ready.insert(run);
            }
        }
        let suspects = self.suspects().into_iter().flat_map(|all| all.runs(span.clone()));
        for run in suspects.collect::<Vec<_>>() {
            let priorities = self.levels.iter_mut().filter(|it| it.priority != SUSPECTS);
            priorities.for_each(|it| it.make_unready(run.clone()));
        }
    }

    /// Makes all that is not delayed ready, as after a restart.
    pub fn make_all_ready(&mut self) {
        self.make_ready(EVERYTHING);
        for run in self.delayed.runs(EVERYTHING).collect::<Vec<_>>() {
            self.make_unready(run);
        }
    }

    pub fn make_unready(&mut self, span: Span) {
        self.levels.iter_mut().for_each(|level| level.make_unready(span.clone()));
    }

    /// Makes messages suspects, which they stay until they are removed.
    pub fn suspect(&mut self, span: Span) {
        self.level(SUSPECTS).live.insert(span);
    }

    /// The messages that were lost together with a consumer, or `None` while there is none.
    pub fn suspects(&self) -> Option<&Offsets> {
        self.suspect_level().map(|level| &level.live).filter(|live| !live.is_empty())
    }

    pub fn is_suspect(&self, offset: u64) -> bool {
        self.suspects().is_some_and(|suspects| suspects.contains(offset))
    }

    /// The suspects, and all that have failed a delivery.
    pub fn failed_or_suspect(&self) -> Offsets {
        let sets = self.by_failures.values().chain(self.suspects());
        sets.flat_map(|set| set.runs(EVERYTHING)).collect()
    }

    /// Whether a selector chooses a message, given how often that has been delivered.
    pub fn selects(&self, selector: Option<&Selector>, batch: &IndexedBatch, at: u64) -> bool {
        selector.is_none_or(|it| batch.matches(at, it, self.seen.contains(at), self.failures(at)))
    }

    pub fn ready(&self) -> u64 {
        self.levels.iter().map(|level| level.ready.len()).sum()
    }

    /// How many ready messages lie below an offset, counting no further than `enough`.
    pub fn ready_below(&self, end: u64, enough: u64) -> u64 {
        let mut count = 0;
        for level in &self.levels {
            let mut from = 0;
            while count < enough
                && let Some(run) = level.ready.first_run(from..end, enough - count)
            {
                count += length(&run);
                from = run.end;
            }
        }
        count
    }

    /// The next ready messages of the highest priority that this filter has not rejected, but for
    /// suspects.
    pub fn candidates(&self, filter: Option<FilterId>) -> Option<Span> {
        self.priorities().rev().find_map(|level| level.candidates(filter))
    }

    pub fn suspect_candidates(&self, filter: FilterId) -> Option<Span> {
        self.suspect_level()?.candidates(Some(filter))
    }

    /// Whether anything is ready that the filter has not rejected.
    pub fn has_candidates(&self, filter: FilterId) -> bool {
        self.levels.iter().any(|level| level.candidates(Some(filter)).is_some())
    }

    /// Notes that a filter wants nothing in a span, which must begin with its first candidate.
    pub fn reject(&mut self, filter: FilterId, span: Span) {
        let level = self.levels.iter_mut().rev().find(|level| level.ready.contains(span.start));
        let Some(filter) = level.map(|it| it.filters.entry(filter).or_default()) else { return };
        filter.cursor = filter.cursor.max(span.end);
        filter.again.remove(span);
    }

    pub fn filter_used(&mut self, filter: FilterId) {
        self.idle_filters.retain(|idle| *idle != filter);
    }

    pub fn filter_left(&mut self, filter: FilterId) {
        self.filter_used(filter);
        self.idle_filters.push_back(filter);
        if self.idle_filters.len() > MAX_IDLE_FILTERS
            && let Some(oldest) = self.idle_filters.pop_front()
        {
            self.levels.iter_mut().for_each(|level| _ = level.filters.remove(&oldest));
        }
    }

    pub fn failures(&self, offset: u64) -> u32 {
        self.by_failures.iter().find(|(_, offsets)| offsets.contains(offset)).map_or(0, |(n, _)| *n)
    }

    /// Cuts a span into runs whose messages have failed equally often.
    pub fn runs_by_failures(&self, span: Span) -> Vec<(Span, u32)> {
        runs_by(span, |offset| self.failures(offset)).collect()
    }

    pub fn set_failures(&mut self, span: Span, failures: u32) {
        self.by_failures
            .retain(|_, offsets| offsets.remove(span.clone()) == 0 || !offsets.is_empty());
        if failures > 0 {
            self.by_failures.entry(failures).or_default().insert(span);
        }
    }

    /// Keeps messages back until `due_ms`.
    pub fn delay(&mut self, span: Span, due_ms: u64) {
        self.make_unready(span.clone());
        self.delayed.insert(span.clone());
        match self.delays.range_mut((due_ms, 0)..(due_ms, span.start)).next_back() {
            Some((_, end)) if *end == span.start => *end = span.end,
            _ => {
                let end = self.delays.entry((due_ms, span.start)).or_default();
                *end = span.end.max(*end);
            }
        }
    }

    /// Keeps only each message's last delay. A replay also lists those that had already ended.
    pub fn forget_earlier_delays(&mut self) {
        let mut covered = Offsets::default();
        for ((due_ms, start), end) in std::mem::take(&mut self.delays).into_iter().rev() {
            for run in covered.gaps(start..end).flat_map(|gap| self.delayed.runs(gap)) {
                self.delays.insert((due_ms, run.start), run.end);
            }
            covered.insert(start..end);
        }
    }

    pub fn end_delay(&mut self, span: Span) {
        self.delayed.remove(span.clone());
        self.make_ready(span);
    }

    pub fn delayed(&self) -> &Offsets {
        &self.delayed
    }

    /// When each of these delayed messages is due. It looks no further than the last of them.
    pub fn due_times(&self, mut wanted: Offsets) -> BTreeMap<u64, u64> {
        let (mut found, mut delays) = (BTreeMap::new(), self.delays.iter());
        while !wanted.is_empty()
            && let Some((&(due_ms, start), &end)) = delays.next()
        {
            found.extend(wanted.runs(start..end).flatten().map(|offset| (offset, due_ms)));
            wanted.remove(start..end);
        }
        found
    }

    pub fn delay_count(&self) -> usize {
        self.delays.len()
    }

    /// Ends one delay that is over, if there is one.
    pub fn wake_one(&mut self, wall_ms: u64) -> bool {
        let Some(delay) = self.delays.first_entry().filter(|delay| delay.key().0 <= wall_ms) else {
            return false;
        };
        let ((_, start), end) = delay.remove_entry();
        while let Some(run) = self.delayed.first_run(start..end, u64::MAX) {
            self.end_delay(run);
        }
        true
    }

    pub fn next_wake(&self) -> Option<u64> {
        self.delays.first_key_value().map(|((due_ms, _), _)| *due_ms)
    }

    /// About the most that [`Self::save`] takes, with what has been seen and what is unclaimed.
    pub fn state_bytes(&self) -> usize {
        let sets = self.levels.iter().map(|level| &level.live).chain(self.by_failures.values());
        let offsets = sets
            .chain([&self.seen, &self.seen, &self.expired_letters])
            .map(Offsets::saved_bytes)
            .sum::<usize>();
        offsets + 28 * self.delays.len() + 20 * self.expiries.all().len()
    }

    pub fn save(&self, save: fn(&Offsets) -> SavedOffsets) -> SavedQueue {
        let delays = self.delays.iter().flat_map(|(&(due_ms, start), &end)| {
            let runs = self.delayed.runs(start..end);
            runs.map(move |run| SavedRest { span: saved_span(&run), due_ms })
        });
        let (priorities, letters) = (self.priorities(), &self.expired_letters);
        SavedQueue {
            bytes: self.bytes,
            by_priority: priorities
                .map(|level| (level.priority.into(), save(&level.live)))
                .collect(),
            by_failures: self.by_failures.iter().map(|(n, offsets)| (*n, save(offsets))).collect(),
            resting: delays.collect(),
            expiries: self.expiries.all().clone(),
            suspects: self.suspects().map(save),
            expired_letters: (!letters.is_empty()).then(|| save(letters)),
            expired_letter_bytes: self.expired_letter_bytes,
            ..SavedQueue::default()
        }
    }

    pub fn restore(saved: SavedQueue) -> Result<Self, String> {
        let mut backlog = Self { bytes: saved.bytes, ..Self::default() };
        for (priority, offsets) in saved.by_priority {
            if priority > MAX_PRIORITY {
                return Err(format!("there is no priority {priority}"));
            }
            let live = Offsets::restore(offsets)?;
            live.runs(EVERYTHING).for_each(|run| backlog.live.insert(run));
            let level = backlog.level(priority as u8);
            (level.ready, level.live) = (live.clone(), live);
        }
        for (failures, offsets) in saved.by_failures {
            backlog.by_failures.insert(failures, Offsets::restore(offsets)?);
        }
        for run in Offsets::restore(saved.suspects.unwrap_or_default())?.runs(EVERYTHING) {
            for span in backlog.live_runs(run) {
                backlog.suspect(span.clone());
                backlog.make_ready(span);
            }
        }
        let letters = Offsets::restore(saved.expired_letters.unwrap_or_default())?;
        backlog.expired_letters = backlog.live.intersection(&letters);
        backlog.expired_letter_bytes = saved.expired_letter_bytes.min(saved.bytes);
        for delay in saved.resting {
            for span in backlog.live_runs(span_from(delay.span)) {
                backlog.delay(span, delay.due_ms);
            }
        }
        for (block, due_ms) in saved.expiries {
            backlog.expiries.set(block, due_ms);
        }
        Ok(backlog)
    }
}
