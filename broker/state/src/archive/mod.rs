//! The archive: resend records, idempotency keys and outcomes of commits that have left memory.
//!
//! Once a table has two runs' worth of entries, one run's worth is logged in 256 pages, by the
//! first byte of each hash. Memory keeps only a Bloom filter of them. Whoever is about to look in a
//! table first has the entries recalled, which logs those that are found, and so brings them back.

pub mod filters;

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{ArchiveKind, ArchiveRun, SavedRun};
use spanmq_store::Place;

use self::filters::Filters;
use crate::state::State;

pub const PAGES: usize = 256;

/// What finds entries in the runs that the state lists. It is not logged, and is read in again
/// after a start.
#[derive(Default)]
pub struct Archive {
    /// By kind.
    pub filters: [Filters; 3],
    /// Where each page of a run ends, from where its first starts.
    page_ends: BTreeMap<u64, Box<[u32]>>,
}

/// A series as a hash with the same first byte.
pub fn hash_of_series(series: u64) -> u128 {
    u128::from(series) << 64
}

pub fn page_of(hash: u128) -> usize {
    (hash >> 120) as usize
}

pub fn place_of(run: &SavedRun) -> Place {
    Place { segment: run.segment, offset: run.offset, bytes: run.bytes }
}

impl Archive {
    pub fn memory_bytes(&self) -> usize {
        self.filters.iter().map(Filters::memory_bytes).sum::<usize>()
            + self.page_ends.len() * PAGES * 5
    }

    /// The first run of a kind, or of any, that has yet to be read in.
    pub fn unread<'a>(&self, state: &'a State, kind: Option<ArchiveKind>) -> Option<&'a SavedRun> {
        let runs = state.archive.values().filter(|run| kind.is_none_or(|kind| run.kind() == kind));
        let mut runs = runs.take(if self.is_read_in(state) { 0 } else { usize::MAX });
        runs.find(|run| !self.page_ends.contains_key(&run.number))
    }

    pub fn is_read_in(&self, state: &State) -> bool {
        self.page_ends.len() == state.archive.len()
    }

    pub fn insert(&mut self, number: u64, run: &ArchiveRun) {
        let ends = run.page_bytes.iter().scan(0_u32, |end, bytes| {
            *end = end.saturating_add(*bytes);
            Some(*end)
        });
        self.page_ends.insert(number, ends.collect());
        self.filters[run.kind() as usize].insert(number, &run.filter);
    }

    /// The places of a run's pages, in order. None if it has yet to be read in.
    pub fn pages(&self, run: &SavedRun) -> impl Iterator<Item = Place> {
        (0..PAGES).map_while(|page| self.page(run, page))
    }

    pub fn page(&self, run: &SavedRun, page: usize) -> Option<Place> {
        let ends = self.page_ends.get(&run.number)?;
        let (start, end) =
            (*page.checked_sub(1).map_or(Some(&0), |before| ends.get(before))?, *ends.get(page)?);
        let offset = run.offset.checked_sub(run.pages_bytes)? + u64::from(start);
        Some(Place { segment: run.segment, offset, bytes: (end - start).into() })
    }

    /// Forgets the runs whose entries have all expired.
    pub fn forget_expired(&mut self, state: &mut State) {
        state.archive.retain(|_, run| state.uptime_ms < run.until_ms);
        self.page_ends.retain(|number, _| state.archive.contains_key(number));
        self.filters
            .iter_mut()
            .for_each(|it| it.retain(|number| state.archive.contains_key(&number)));
    }
}
