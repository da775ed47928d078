//! Resend records, idempotency keys and the outcomes of commits, on their way to another home.
//!
//! They do not say which destination they are for, so all of them go. Each is true wherever it is
//! known, so a target takes them at once, whether or not the move goes through.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{Records, Remembered, SeriesTaken, record::Change};

use crate::{Home, state::State};

const PER_TRANSFER: usize = 8_192;
/// With more than this to catch up on, all are sent again.
const MAX_FRESH: usize = 1 << 16;

/// What one target has yet to be sent.
pub struct Unsent {
    /// Where the rest of each kind starts.
    series: Option<u64>,
    keys: Option<u128>,
    commits: Option<u128>,
    /// Logged since the start.
    fresh_series: BTreeSet<u64>,
    fresh_keys: Vec<Remembered>,
    fresh_commits: Vec<Remembered>,
}

impl Unsent {
    pub fn all() -> Self {
        let (fresh_series, fresh_keys, fresh_commits) = Default::default();
        let (series, keys, commits) = (Some(0), Some(0), Some(0));
        Self { series, keys, commits, fresh_series, fresh_keys, fresh_commits }
    }

    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Series(taken) => _ = self.fresh_series.insert(taken.series),
            Change::IdempotencyKeys(keys) => self.fresh_keys.push(keys.clone()),
            Change::Commits(commits) => self.fresh_commits.push(commits.clone()),
            _ => return,
        }
        if self.fresh_series.len() + self.fresh_keys.len() + self.fresh_commits.len() > MAX_FRESH {
            *self = Self::all();
        }
    }

    /// Whether all that is left came since the last [`Self::take`].
    pub fn is_caught_up(&self) -> bool {
        (self.series, self.keys, self.commits) == (None, None, None)
    }

    pub fn take(&mut self, state: &State) -> Records {
        let fresh = std::mem::take(&mut self.fresh_series);
        let mut records = Records {
            series: fresh.iter().filter_map(|series| state.series.save_one(*series)).collect(),
            idempotency_keys: std::mem::take(&mut self.fresh_keys),
            commits: std::mem::take(&mut self.fresh_commits),
            uptime_ms: state.uptime_ms,
        };
        if let Some(from) = self.series {
            let mut rest = state.series.save(from);
            records.series.extend(rest.by_ref().take(PER_TRANSFER));
            self.series = rest.next().map(|taken| taken.series);
        }
        for (next, memory, list) in [
            (&mut self.keys, &state.idempotency_keys, &mut records.idempotency_keys),
            (&mut self.commits, &state.commits, &mut records.commits),
        ] {
            if let Some(from) = *next {
                let (some, rest) = memory.save_some(from, PER_TRANSFER);
                list.extend(some);
                *next = rest;
            }
        }
        records
    }
}

impl Home {
    /// Logs only what is new, or two homes that swap destinations would pass them back for ever.
    pub(super) fn take_records(&mut self, records: Records) {
        let uptime_ms = self.state.uptime_ms;
        for taken in records.series {
            let known = self.state.series.get(taken.series);
            if known.is_none_or(|known| known.next_sequence < taken.next_sequence) {
                self.record(Change::Series(SeriesTaken { uptime_ms, ..taken }));
            }
        }
        let uptimes = (records.uptime_ms, uptime_ms);
        for keys in records.idempotency_keys {
            if let Some(new) = self.state.idempotency_keys.news_in(keys, uptimes) {
                self.record(Change::IdempotencyKeys(new));
            }
        }
        for commits in records.commits {
            if let Some(new) = self.state.commits.news_in(commits, uptimes) {
                self.record(Change::Commits(new));
            }
        }
    }
}
