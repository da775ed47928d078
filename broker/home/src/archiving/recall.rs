//! Brings entries back from the archive, before somebody looks for them.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{ArchiveKind, ArchivePage, Record, record::Change};
use spanmq_store::{Place, Position, StoreResult};

use crate::{
    archive::{hash_of_series, page_of},
    batch::IndexedBatch,
    context::Context,
    prefetch::Prefetch,
    state::{RESEND_MS, State, only},
};

/// Sets the keys that an outbox has taken apart from those that a home has stored. Otherwise a home
/// that knew of both would take a message from an outbox for a repeat of itself.
pub const OUTBOX_SALT: u128 = u128::from_le_bytes(*b"spanmq outbox 01");

/// The entries that somebody is about to look for, and that may be in the archive.
#[derive(Default)]
pub struct Recall(Vec<(ArchiveKind, u128)>);

impl Recall {
    pub fn series(mut self, state: &State, series: u64) -> Self {
        if !state.archive.is_empty() && state.series.get(series).is_none() {
            self.0.push((ArchiveKind::Series, hash_of_series(series)));
        }
        self
    }

    /// For idempotency keys or commits.
    pub fn hashes(
        mut self,
        state: &State,
        kind: ArchiveKind,
        hashes: impl IntoIterator<Item = u128>,
    ) -> Self {
        let table =
            if kind == ArchiveKind::Commits { &state.commits } else { &state.idempotency_keys };
        if !state.archive.is_empty() {
            let absent =
                hashes.into_iter().filter(|hash| table.get(*hash, state.uptime_ms).is_none());
            self.0.extend(absent.map(|hash| (kind, hash)));
        }
        self
    }

    pub fn keys_of(
        self,
        state: &State,
        batch: &IndexedBatch,
        from: u64,
        may_be_for_outbox: bool,
    ) -> Self {
        let keys = (from..batch.span().end).filter_map(|offset| batch.idempotency_key(offset));
        let forms = |key: u128| {
            [key, key ^ OUTBOX_SALT].into_iter().take(1 + usize::from(may_be_for_outbox))
        };
        self.hashes(state, ArchiveKind::IdempotencyKeys, keys.flat_map(forms))
    }

    /// The pages that may have any of them, in the order of the log, each with those.
    fn pages(&self, cx: &Context) -> (Vec<Place>, Vec<Vec<(ArchiveKind, u128)>>) {
        let mut pages = BTreeMap::<Position, (Place, Vec<_>)>::new();
        for &(kind, hash) in &self.0 {
            let runs = cx.archive.filters[kind as usize]
                .matches(hash)
                .filter_map(|it| cx.state.archive.get(&it));
            for place in runs.filter_map(|run| cx.archive.page(run, page_of(hash))) {
                let at = Position { segment: place.segment, offset: place.offset };
                pages.entry(at).or_insert((place, Vec::new())).1.push((kind, hash));
            }
        }
        pages.into_values().unzip()
    }

    fn has_unread_run(&self, cx: &Context) -> bool {
        let kinds = [ArchiveKind::Series, ArchiveKind::IdempotencyKeys, ArchiveKind::Commits];
        let mut wanted = kinds.into_iter().filter(|kind| self.0.iter().any(|it| it.0 == *kind));
        wanted.any(|kind| cx.archive.unread(&cx.state, Some(kind)).is_some())
    }

    /// Has the log begin to read what [`Self::try_now`] will need.
    pub fn fetch(self, cx: &mut Context) {
        let (places, _) = self.pages(cx);
        cx.log.fetch(&places);
    }

    /// Recalls them, once they and what `also` has can be read with no wait. If that is not yet,
    /// try again after the next read.
    pub fn try_now(
        self,
        cx: &mut Context,
        also: Prefetch,
        has_fetched: &mut bool,
    ) -> StoreResult<bool> {
        if !self.0.is_empty() && self.has_unread_run(cx) {
            return Ok(false);
        }
        let (places, wanted) = self.pages(cx);
        if !also.with(&places).is_ready(&mut cx.log, has_fetched) {
            return Ok(false);
        }
        take_from(cx, &places, wanted).map(|()| true)
    }
}

fn take_from(
    cx: &mut Context,
    places: &[Place],
    wanted: Vec<Vec<(ArchiveKind, u128)>>,
) -> StoreResult {
    for (place, wanted) in places.iter().zip(wanted) {
        if let Some(Change::ArchivePage(page)) =
            cx.log.read::<Record>(&[*place])?.pop().and_then(|it| it.change)
        {
            for (kind, hash) in wanted {
                find(&cx.state, &page, kind, hash)
                    .into_iter()
                    .for_each(|found| _ = cx.record(found));
            }
        }
    }
    Ok(())
}

/// What to log, if a page has an entry that is still good, and newer than what memory has.
fn find(state: &State, page: &ArchivePage, kind: ArchiveKind, hash: u128) -> Option<Change> {
    let (records, change): (_, fn(_) -> _) = match kind {
        ArchiveKind::IdempotencyKeys => (&page.idempotency_keys, Change::IdempotencyKeys),
        ArchiveKind::Commits => (&page.commits, Change::Commits),
        ArchiveKind::Series => {
            let taken = page.series.iter().find(|it| hash_of_series(it.series) == hash)?;
            let known = state.series.get(taken.series).map(|it| (it.next_sequence, it.uptime_ms));
            let is_good = state.uptime_ms < taken.uptime_ms.saturating_add(RESEND_MS);
            return (is_good && known < Some((taken.next_sequence, taken.uptime_ms)))
                .then(|| Change::Series(taken.clone()));
        }
    };
    records
        .iter()
        .filter(|it| state.uptime_ms < it.until_ms)
        .find_map(|it| only(it, hash))
        .map(change)
}
