//! Which messages a queue has, and which of them can go out next.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    internal::v1::{SavedQueue, SavedRest},
    limits::MAX_PRIORITY,
};

use super::{saved_span, span_from};
use crate::{
    deadlines::Deadlines,
    offsets::{EVERYTHING, Offsets, Span, length},
    parcel::Facts,
    planted::Planted,
};

/// Expiry is tracked for this many offsets together.
pub const EXPIRY_BLOCK: u64 = 1024;
/// The longest run that goes out as one batch.
pub const MAX_RUN: u64 = 1024;
/// Views that are kept after their consumer has left, for the next with the same selector.
const MAX_IDLE_VIEWS: usize = 32;

/// Suspects have a lane beside those of the priorities, and are ready only there.
const SUSPECTS: u8 = u8::MAX;

/// A hash of what a consumer can take: its selector's text, and the size that it can read.
pub type ViewId = u64;

/// A live message is ready, resting, held by a consumer, or waiting for its key.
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
    lanes: BTreeMap<u8, Lane>,
    by_failures: BTreeMap<u32, Offsets>,
    resting: Offsets,
    /// From the time due and the start of a span to its end.
    rests: BTreeMap<(u64, u64), u64>,
    idle_views: VecDeque<ViewId>,
}

/// The messages of one priority.
#[derive(Default)]
struct Lane {
    live: Offsets,
    ready: Offsets,
    views: BTreeMap<ViewId, View>,
}

/// How far a view has looked, so that it rejects no message twice.
#[derive(Default)]
struct View {
    cursor: u64,
    /// Became ready after the cursor had passed.
    again: Offsets,
}

impl Lane {
    fn candidates(&self, view: Option<ViewId>) -> Option<Span> {
        match view.and_then(|id| self.views.get(&id)) {
            None => self.ready.first_run(EVERYTHING, MAX_RUN),
            Some(view) => (view.again.first_run(EVERYTHING, MAX_RUN))
                .or_else(|| self.ready.first_run(view.cursor..u64::MAX, MAX_RUN)),
        }
    }

    fn make_unready(&mut self, span: Span) {
        if self.ready.remove(span.clone()) > 0 {
            for view in self.views.values_mut() {
                view.again.remove(span.clone());
            }
        }
    }
}

impl Backlog {
    /// Adds messages that are alike in priority and delay.
    pub fn add(&mut self, span: Span, facts: &Facts, bytes: u64) {
        self.live.insert(span.clone());
        self.bytes = self.bytes.saturating_add(bytes);
        let lane = self.lanes.entry(facts.priority).or_default();
        lane.live.insert(span.clone());
        match facts.due_ms {
            0 => lane.ready.insert(span),
            _ if Planted::NoDelay.is_on() => lane.ready.insert(span),
            due_ms => self.rest(span, due_ms),
        }
    }

    /// A span from the log may be far longer than memory could hold; its live part cannot.
    pub fn live_runs(&self, span: Span) -> Vec<Span> {
        self.live.runs(span).collect()
    }

    /// Returns how many were live. `bytes` is their size, if that is known.
    pub fn remove(&mut self, span: Span, bytes: Option<u64>) -> u64 {
        self.bytes = self.bytes.saturating_sub(bytes.unwrap_or(0));
        let letters = self.expired_letters.len();
        if let gone @ 1.. = self.expired_letters.remove(span.clone()) {
            let usual = (self.expired_letter_bytes / letters).saturating_mul(gone);
            let gone_bytes = if gone == letters { u64::MAX } else { bytes.unwrap_or(usual) };
            self.expired_letter_bytes = self.expired_letter_bytes.saturating_sub(gone_bytes);
        }
        self.make_unready(span.clone());
        for lane in self.lanes.values_mut() {
            lane.live.remove(span.clone());
        }
        self.set_failures(span.clone(), 0);
        self.seen.remove(span.clone());
        if self.resting.remove(span.clone()) > 0 && self.resting.is_empty() {
            self.rests.clear();
        }
        self.live.remove(span)
    }

    pub fn make_ready(&mut self, span: Span) {
        for lane in self.lanes.values_mut() {
            for run in lane.live.runs(span.clone()) {
                for view in lane.views.values_mut() {
                    view.again.insert(run.start..run.end.min(view.cursor));
                }
                lane.ready.insert(run);
            }
        }
        let suspects = self.suspects().into_iter().flat_map(|all| all.runs(span.clone()));
        for run in suspects.collect::<Vec<_>>() {
            self.lanes.range_mut(..SUSPECTS).for_each(|(_, lane)| lane.make_unready(run.clone()));
        }
    }

    /// As after a restart: all that does not rest.
    pub fn make_all_ready(&mut self) {
        self.make_ready(EVERYTHING);
        for run in self.resting.runs(EVERYTHING).collect::<Vec<_>>() {
            self.make_unready(run);
        }
    }

    pub fn make_unready(&mut self, span: Span) {
        self.lanes.values_mut().for_each(|lane| lane.make_unready(span.clone()));
    }

    /// They stay suspects until they are removed.
    pub fn suspect(&mut self, span: Span) {
        self.lanes.entry(SUSPECTS).or_default().live.insert(span);
    }

    /// `None` while there is none.
    pub fn suspects(&self) -> Option<&Offsets> {
        self.lanes.get(&SUSPECTS).map(|lane| &lane.live).filter(|live| !live.is_empty())
    }

    pub fn is_suspect(&self, offset: u64) -> bool {
        self.suspects().is_some_and(|suspects| suspects.contains(offset))
    }

    /// The suspects, and all that have failed a delivery.
    pub fn troubled(&self) -> Offsets {
        let mut all = Offsets::default();
        let sets = self.by_failures.values().chain(self.suspects());
        sets.flat_map(|set| set.runs(EVERYTHING)).for_each(|run| all.insert(run));
        all
    }

    pub fn ready(&self) -> u64 {
        self.lanes.values().map(|lane| lane.ready.len()).sum()
    }

    /// How many ready messages lie below an offset, counting no further than `enough`.
    pub fn ready_below(&self, end: u64, enough: u64) -> u64 {
        let mut count = 0;
        for lane in self.lanes.values() {
            let mut from = 0;
            while count < enough
                && let Some(run) = lane.ready.first_run(from..end, enough - count)
            {
                count += length(&run);
                from = run.end;
            }
        }
        count
    }

    /// The next ready messages of the highest priority that this view has not rejected, but for
    /// suspects.
    pub fn candidates(&self, view: Option<ViewId>) -> Option<Span> {
        self.lanes.range(..SUSPECTS).rev().find_map(|(_, lane)| lane.candidates(view))
    }

    pub fn suspect_candidates(&self, view: ViewId) -> Option<Span> {
        self.lanes.get(&SUSPECTS)?.candidates(Some(view))
    }

    /// Whether anything is ready that the view has not rejected.
    pub fn offers(&self, view: ViewId) -> bool {
        self.lanes.values().any(|lane| lane.candidates(Some(view)).is_some())
    }

    /// The view does not want these, which began its candidates.
    pub fn reject(&mut self, view: ViewId, priority: u8, span: Span) {
        let lane = if self.is_suspect(span.start) { SUSPECTS } else { priority };
        let view = self.lanes.entry(lane).or_default().views.entry(view).or_default();
        view.cursor = view.cursor.max(span.end);
        view.again.remove(span);
    }

    pub fn view_used(&mut self, view: ViewId) {
        self.idle_views.retain(|idle| *idle != view);
    }

    pub fn view_left(&mut self, view: ViewId) {
        self.view_used(view);
        self.idle_views.push_back(view);
        if self.idle_views.len() > MAX_IDLE_VIEWS
            && let Some(oldest) = self.idle_views.pop_front()
        {
            self.lanes.values_mut().for_each(|lane| _ = lane.views.remove(&oldest));
        }
    }

    pub fn failures(&self, offset: u64) -> u32 {
        self.by_failures.iter().find(|(_, offsets)| offsets.contains(offset)).map_or(0, |(n, _)| *n)
    }

    pub fn set_failures(&mut self, span: Span, failures: u32) {
        self.by_failures
            .retain(|_, offsets| offsets.remove(span.clone()) == 0 || !offsets.is_empty());
        if failures > 0 {
            self.by_failures.entry(failures).or_default().insert(span);
        }
    }

    /// Keeps messages back until `due_ms`.
    pub fn rest(&mut self, span: Span, due_ms: u64) {
        self.make_unready(span.clone());
        self.resting.insert(span.clone());
        match self.rests.range_mut((due_ms, 0)..(due_ms, span.start)).next_back() {
            Some((_, end)) if *end == span.start => *end = span.end,
            _ => {
                let end = self.rests.entry((due_ms, span.start)).or_default();
                *end = span.end.max(*end);
            }
        }
    }

    /// In a replay, a rest that was over before the message failed again is still listed.
    pub fn forget_earlier_rests(&mut self) {
        let mut covered = Offsets::default();
        for ((due_ms, start), end) in std::mem::take(&mut self.rests).into_iter().rev() {
            let mut from = start;
            for later in covered.runs(start..end).chain(std::iter::once(end..end)) {
                for run in self.resting.runs(from..later.start) {
                    self.rests.insert((due_ms, run.start), run.end);
                }
                from = later.end;
            }
            covered.insert(start..end);
        }
    }

    pub fn end_rest(&mut self, span: Span) {
        self.resting.remove(span.clone());
        self.make_ready(span);
    }

    pub fn resting(&self) -> &Offsets {
        &self.resting
    }

    pub fn rests(&self) -> usize {
        self.rests.len()
    }

    /// Ends one rest that is over, if there is one.
    pub fn wake_one(&mut self, wall_ms: u64) -> bool {
        let Some(rest) = self.rests.first_entry().filter(|rest| rest.key().0 <= wall_ms) else {
            return false;
        };
        let ((_, start), end) = rest.remove_entry();
        while let Some(run) = self.resting.first_run(start..end, u64::MAX) {
            self.end_rest(run);
        }
        true
    }

    pub fn next_wake(&self) -> Option<u64> {
        self.rests.first_key_value().map(|((due_ms, _), _)| *due_ms)
    }

    /// About the most that [`Self::save`] takes, with what has been seen and what is unclaimed.
    pub fn state_bytes(&self) -> usize {
        let sets = self.lanes.values().map(|lane| &lane.live).chain(self.by_failures.values());
        let offsets = sets
            .chain([&self.seen, &self.seen, &self.expired_letters])
            .map(Offsets::saved_bytes)
            .sum::<usize>();
        offsets + 28 * self.rests.len() + 20 * self.expiries.all().len()
    }

    pub fn save(&self) -> SavedQueue {
        let rests = self.rests.iter().flat_map(|(&(due_ms, start), &end)| {
            self.resting
                .runs(start..end)
                .map(move |run| SavedRest { span: saved_span(&run), due_ms })
        });
        SavedQueue {
            bytes: self.bytes,
            by_priority: self
                .lanes
                .range(..SUSPECTS)
                .map(|(n, lane)| ((*n).into(), lane.live.save()))
                .collect(),
            by_failures: self.by_failures.iter().map(|(n, offsets)| (*n, offsets.save())).collect(),
            resting: rests.collect(),
            expiries: self.expiries.all().clone(),
            suspects: self.suspects().map(Offsets::save),
            expired_letters: Some(&self.expired_letters)
                .filter(|it| !it.is_empty())
                .map(Offsets::save),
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
            backlog
                .lanes
                .insert(priority as u8, Lane { ready: live.clone(), live, ..Lane::default() });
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
        for run in Offsets::restore(saved.expired_letters.unwrap_or_default())?.runs(EVERYTHING) {
            backlog.live.runs(run).for_each(|span| backlog.expired_letters.insert(span));
        }
        backlog.expired_letter_bytes = saved.expired_letter_bytes.min(saved.bytes);
        for rest in saved.resting {
            for span in backlog.live_runs(span_from(rest.span)) {
                backlog.rest(span, rest.due_ms);
            }
        }
        for (block, due_ms) in saved.expiries {
            backlog.expiries.set(block, due_ms);
        }
        Ok(backlog)
    }
}
