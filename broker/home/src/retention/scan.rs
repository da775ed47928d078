//! Goes through the retained messages that a pattern and a selector choose, from a cursor.

use std::collections::BTreeMap;

use spanmq_api::{
    Pattern, Selector,
    internal::v1::{Cursor, Passage, Position, Shown},
};
use spanmq_store::StoreResult;

use crate::{
    batch::BatchPart,
    context::Context,
    messages,
    offsets::{Span, length, overlap},
    retained::{age_rank, limiting, section_after},
    state::TOPICS,
    work::{CLOSE_LOOK, SLICE, STEP},
};

/// Stores that number their messages together.
pub struct Section {
    pub id: u64,
    pub stream: u32,
    /// Each with whether a rule's `retain` limits it.
    pub stores: Vec<(u32, bool)>,
    passages: Vec<Passage>,
}

/// Those that may have messages for a pattern, oldest first. The last is this home's own.
pub fn sections(cx: &Context, pattern: &Pattern, shown: Shown) -> Vec<Section> {
    let (id, stores, passages) = (section_after(cx, None), Vec::new(), Vec::new());
    let mut all =
        BTreeMap::from([((u64::MAX, id), Section { id, stream: TOPICS, stores, passages })]);
    let stores =
        cx.state.stores().filter(|it| shown == Shown::Snapshot || !it.created.is_on_request);
    for store in stores.filter(|store| store.pattern.overlaps(pattern)) {
        let (stream, passages) = (store.stream(), store.created.passages.clone());
        let id = section_after(cx, passages.last());
        let section = Section { id, stream, stores: Vec::new(), passages };
        let has_history = limiting(cx, store).is_some();
        all.entry((age_rank(store), id)).or_insert(section).stores.push((store.id(), has_history));
    }
    all.into_values().collect()
}

impl Section {
    /// Where a cursor is in it. One that was not made here holds as far as it had got when these
    /// messages left. One that knows nothing of them is older than they are.
    pub fn position(&self, cx: &Context, cursor: &Cursor) -> Position {
        let applies = |it: &&Position| {
            let was_before =
                |from: &Passage| from.section == it.section && it.generation < from.generation;
            it.section == self.id || self.passages.iter().any(was_before)
        };
        let found =
            cursor.positions.iter().filter(applies).max_by_key(|it| (it.next_offset, it.stamp));
        let (generation, home) = (cx.policy.generation(), cx.policy.me);
        Position { section: self.id, generation, home, ..found.copied().unwrap_or_default() }
    }

    /// When a floor last rose.
    pub fn stamp(&self, cx: &Context) -> u64 {
        self.stores.iter().map(|(id, _)| cx.state.retention(*id).trimmed.stamp).max().unwrap_or(0)
    }
}

/// What has come of one step. A position is the one after it.
pub enum Step {
    Messages(BatchPart, Position),
    /// Messages that are not wanted.
    Passed(Position),
    /// A floor has risen past the cursor.
    Gap(Position),
    WaitsForDisk,
    End,
}

pub struct Scan {
    pub pattern: Pattern,
    selector: Option<Selector>,
    shown: Shown,
    pub sections: Vec<(Section, Position)>,
    /// Of the stores that `sections` was made from.
    revision: u64,
    /// It leaves out what has come since it started.
    pub is_bounded: bool,
}

impl Scan {
    pub fn new(cx: &Context, pattern: Pattern, selector: Option<Selector>, from: &Cursor) -> Self {
        let (shown, sections) = (from.shown(), Vec::new());
        let is_bounded = shown == Shown::Snapshot;
        let mut scan = Self { pattern, selector, shown, sections, revision: 0, is_bounded };
        scan.go_to(cx, from);
        scan
    }

    fn go_to(&mut self, cx: &Context, cursor: &Cursor) {
        let placed = |section: Section| (section.position(cx, cursor), section);
        let all = sections(cx, &self.pattern, self.shown).into_iter().map(placed);
        self.sections = all.map(|(position, section)| (section, position)).collect();
        self.revision = cx.state.stores.revision;
    }

    pub fn step(&mut self, cx: &mut Context) -> StoreResult<Step> {
        if self.revision != cx.state.stores.revision {
            let positions = self.sections.iter().map(|(_, position)| *position).collect();
            self.go_to(cx, &Cursor { positions, ..Cursor::default() });
        }
        for at in 0..self.sections.len() {
            match self.step_in(cx, at)? {
                Step::End => {}
                step => return Ok(step),
            }
        }
        Ok(Step::End)
    }

    fn step_in(&mut self, cx: &mut Context, section: usize) -> StoreResult<Step> {
        let (section, at) = &mut self.sections[section];
        cx.work.add(1 + section.stores.len() as u64 / 4);
        let end = if self.is_bounded { at.live_from } else { u64::MAX };
        let mut first: Option<(u32, Span)> = None;
        for &(id, has_history) in &section.stores {
            let retention = cx.state.retention(id);
            let only_lasts = match self.shown {
                Shown::Last | Shown::Snapshot => true,
                Shown::Kept => !has_history,
                Shown::All => false,
            };
            let all_from = at.next_offset.max(if only_lasts { at.live_from } else { 0 });
            if retention.trimmed.floor.min(end) > all_from && retention.trimmed.stamp > at.stamp {
                at.stamp = section.stamp(cx);
                return Ok(Step::Gap(*at));
            }
            let mut lasts = at.next_offset..all_from;
            if !lasts.is_empty()
                && let Some(topic) = self.pattern.literal()
            {
                // One topic's value is found with no look at the others'.
                let last = cx.state.stores.last_values.get(id, topic.as_bytes());
                lasts = last.map_or(0..0, |it| overlap(&lasts, &(it.offset..it.offset + 1)));
            }
            let run = (retention.lasts.first_run(lasts, SLICE))
                .or_else(|| cx.state.queues[&id].backlog.live.first_run(all_from..end, SLICE));
            if let Some(run) =
                run.filter(|run| first.as_ref().is_none_or(|it| run.start < it.1.start))
            {
                first = Some((id, run));
            }
        }
        let Some((id, run)) = first else { return Ok(Step::End) };
        if !messages::fetch(cx, id, run.start) {
            return Ok(Step::WaitsForDisk);
        }
        let each = if self.selector.is_some() { CLOSE_LOOK } else { 1 };
        let (batch, mut run) = messages::read(cx, id, cx.work.within_slice(run, each))?;
        let is_early = run.start < at.live_from && batch.record.published_at_ms < at.since_ms;
        let mut is_wanted = !is_early && self.pattern.matches(&batch.destination);
        if is_wanted {
            let wall_ms = cx.wall_ms();
            let wants = |offset: u64| {
                wall_ms < batch.info(offset).expires_ms
                    && self.selector.as_ref().is_none_or(|it| batch.matches(offset, it, false, 0))
            };
            is_wanted = wants(run.start);
            run.end =
                (run.start + 1..run.end).find(|it| wants(*it) != is_wanted).unwrap_or(run.end);
        }
        cx.work.add(STEP + length(&run) * each);
        at.next_offset = run.end;
        Ok(if is_wanted { Step::Messages((batch, run), *at) } else { Step::Passed(*at) })
    }
}
