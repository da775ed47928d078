//! Resend records, idempotency keys and the outcomes of commits, on their way to another home.
//!
//! They do not say which destination they are for, so all of them go. Each is true wherever it is
//! known, so a target takes them at once, whether or not the move goes through.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{ArchiveKind, Records, Remembered, SeriesTaken, record::Change};
use spanmq_store::StoreResult;

use crate::{
    archiving::{recall::Recall, runs},
    context::Context,
    state::{State, ungrouped},
};

const PER_TRANSFER: usize = 8_192;
/// As many entries, of the 256 pages of a run of the archive.
const PAGES_PER_TRANSFER: usize = 64;
/// With more than this to catch up on, all are sent again.
const MAX_FRESH: usize = 1 << 16;

/// What one target has yet to be sent.
#[derive(Default)]
pub struct Unsent {
    /// Where the rest of each kind starts.
    series: Option<u64>,
    keys: Option<u128>,
    commits: Option<u128>,
    /// The least number of a run that is still to go, and its next page. The runs go last, since
    /// entries move there from memory.
    run: (u64, usize),
    /// What has been logged since the sending began.
    fresh_series: BTreeSet<u64>,
    fresh_keys: Vec<Remembered>,
    fresh_commits: Vec<Remembered>,
}

impl Unsent {
    pub fn all() -> Self {
        Self { series: Some(0), keys: Some(0), commits: Some(0), ..Self::default() }
    }

    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Series(taken) => _ = self.fresh_series.insert(taken.series),
            Change::IdempotencyKeys(keys) => self.fresh_keys.push(keys.clone()),
            Change::Commits(commits) => self.fresh_commits.push(commits.clone()),
            _ => return,
        }
        if self.fresh_series.len() + self.fresh_keys.len() + self.fresh_commits.len() > MAX_FRESH {
            *self = Self { run: self.run, ..Self::all() };
        }
    }

    /// Whether all that is left came since the last [`Self::take`].
    pub fn is_caught_up(&self, state: &State) -> bool {
        self.has_sent_memory() && state.archive.range(self.run.0..).next().is_none()
    }

    fn has_sent_memory(&self) -> bool {
        (self.series, self.keys, self.commits) == (None, None, None)
    }

    /// `None` while it waits for the disk.
    pub fn take(&mut self, cx: &mut Context) -> StoreResult<Option<Records>> {
        let next = cx.state.archive.range(self.run.0..).next().map(|(number, _)| *number);
        let Some(number) = next.filter(|_| self.has_sent_memory()) else {
            return Ok(Some(self.take_from_memory(&cx.state)));
        };
        let first = if number == self.run.0 { self.run.1 } else { 0 };
        let Some(pages) = runs::read_pages(cx, number, first..first + PAGES_PER_TRANSFER)? else {
            return Ok(None);
        };
        self.run = if pages.is_empty() { (number + 1, 0) } else { (number, first + pages.len()) };
        let mut records = self.take_from_memory(&cx.state);
        for page in pages {
            records.series.extend(page.series);
            records.idempotency_keys.extend(page.idempotency_keys);
            records.commits.extend(page.commits);
        }
        Ok(Some(records))
    }

    fn take_from_memory(&mut self, state: &State) -> Records {
        let fresh = std::mem::take(&mut self.fresh_series);
        let mut records = Records {
            series: fresh.iter().filter_map(|&id| Some(state.series.get(id)?.save(id))).collect(),
            idempotency_keys: std::mem::take(&mut self.fresh_keys),
            commits: std::mem::take(&mut self.fresh_commits),
            uptime_ms: state.uptime_ms,
        };
        if let Some(from) = self.series {
            let mut rest = state.series.save(from);
            records.series.extend(rest.by_ref().take(PER_TRANSFER));
            self.series = rest.next().map(|taken| taken.series);
        }
        for (next, table, list) in [
            (&mut self.keys, &state.idempotency_keys, &mut records.idempotency_keys),
            (&mut self.commits, &state.commits, &mut records.commits),
        ] {
            if let Some(from) = *next {
                let (some, rest) = table.save_some(from, PER_TRANSFER);
                list.extend(some);
                *next = rest;
            }
        }
        records
    }
}

/// What the archive here may know of a source's records.
pub fn recall(cx: &Context, records: &Records) -> Recall {
    let mut recall = Recall::default();
    for (kind, list) in [
        (ArchiveKind::IdempotencyKeys, &records.idempotency_keys),
        (ArchiveKind::Commits, &records.commits),
    ] {
        recall =
            recall.hashes(&cx.state, kind, list.iter().flat_map(ungrouped).map(|(hash, _)| hash));
    }
    records.series.iter().fold(recall, |recall, it| recall.series(&cx.state, it.series))
}

/// Logs only what is new in records that have been recalled, or two homes that swap destinations
/// would pass them back and forth for ever.
pub fn log_new(cx: &mut Context, records: Records) {
    let uptime_ms = cx.state.uptime_ms;
    for taken in records.series {
        let known = cx.state.series.get(taken.series);
        if known.is_none_or(|known| known.next_sequence < taken.next_sequence) {
            cx.record(Change::Series(SeriesTaken { uptime_ms, ..taken }));
        }
    }
    let uptimes = (records.uptime_ms, uptime_ms);
    for keys in records.idempotency_keys {
        if let Some(new) = cx.state.idempotency_keys.new_in(keys, uptimes) {
            cx.record(Change::IdempotencyKeys(new));
        }
    }
    for commits in records.commits {
        if let Some(new) = cx.state.commits.new_in(commits, uptimes) {
            cx.record(Change::Commits(new));
        }
    }
}
