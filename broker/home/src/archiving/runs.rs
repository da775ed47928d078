//! Writing an archive's runs, reading them in after a start, and copying them for a compaction.

use spanmq_api::internal::v1::{
    ArchiveKind, ArchivePage, ArchiveRun, Record, SavedRun, record::Change,
};
use spanmq_store::{Room, StoreResult};

use crate::archive::{
    PAGES,
    filters::{RUN_ENTRIES, filter_of},
    hash_of_series, page_of, place_of,
};
use crate::{context::Context, state::State};

/// Does one step of what is due: reads a run in, or writes one. True if there may be more to do.
pub fn advance(cx: &mut Context) -> StoreResult<bool> {
    if let Some(&run) = cx.archive.unread(&cx.state, None) {
        let is_at_hand = cx.log.fetch(&[place_of(&run)]);
        return if is_at_hand { read_in(cx, &run).map(|()| true) } else { Ok(false) };
    }
    let State { series, idempotency_keys: keys, commits, .. } = &cx.state;
    let is_due = |entries: usize| entries >= 2 * RUN_ENTRIES && cx.log.room(0) != Room::Full;
    let (kind, entries): (_, Vec<_>) = if is_due(series.producers()) {
        (
            ArchiveKind::Series,
            series.expiries().map(|(it, until)| (hash_of_series(it), until)).collect(),
        )
    } else if is_due(keys.count()) {
        (ArchiveKind::IdempotencyKeys, keys.expiries().collect())
    } else if is_due(commits.count()) {
        (ArchiveKind::Commits, commits.expiries().collect())
    } else {
        return Ok(false);
    };
    write(cx, kind, entries);
    Ok(true)
}

fn read_in(cx: &mut Context, run: &SavedRun) -> StoreResult {
    let head = match cx.log.read::<Record>(&[place_of(run)])?.pop().and_then(|it| it.change) {
        Some(Change::ArchiveRun(head)) => *head,
        _ => ArchiveRun::default(),
    };
    cx.archive.insert(run.number, &head);
    Ok(())
}

/// A run lasts as long as its last entry. So it takes those that expire first, unless those that
/// expire last are much more alike, as when destinations have very different windows.
fn choose(mut entries: Vec<(u128, u64)>) -> (Vec<u128>, u64) {
    let mut times: Vec<_> = entries.iter().map(|(_, until_ms)| *until_ms).collect();
    times.sort_unstable();
    let (first, last) = (&times[..RUN_ENTRIES], &times[times.len() - RUN_ENTRIES..]);
    let spread = |times: &[u64]| times[RUN_ENTRIES - 1] - times[0];
    let chosen = if spread(last) < spread(first) / 16 { last } else { first };
    let (from, to) = (chosen[0], chosen[RUN_ENTRIES - 1]);
    entries.retain(|(_, until_ms)| (from..=to).contains(until_ms));
    (entries.into_iter().take(RUN_ENTRIES).map(|(hash, _)| hash).collect(), to)
}

fn write(cx: &mut Context, kind: ArchiveKind, entries: Vec<(u128, u64)>) {
    let ((hashes, until_ms), mut page_bytes) = (choose(entries), Vec::new());
    let mut rest = &hashes[..];
    for number in 0..PAGES {
        let own = rest
            .split_off(..rest.partition_point(|hash| page_of(*hash) == number))
            .unwrap_or_default();
        let (State { series, idempotency_keys, commits, .. }, mut page) =
            (&cx.state, ArchivePage::default());
        match kind {
            ArchiveKind::Series => {
                let ids = own.iter().map(|hash| (hash >> 64) as u64);
                page.series = ids.filter_map(|id| Some(series.get(id)?.save(id))).collect();
            }
            ArchiveKind::IdempotencyKeys => {
                page.idempotency_keys = idempotency_keys.save_these(own)
            }
            ArchiveKind::Commits => page.commits = commits.save_these(own),
        }
        page_bytes.push(cx.record(Change::ArchivePage(page.into())).bytes as u32);
    }
    // Above all that this store has had, so that a move's target is sent it after those.
    let number =
        cx.state.archive.keys().next_back().map_or(0, |last| last + 1).max(cx.state.uptime_ms);
    let head = ArchiveRun {
        number,
        kind: kind.into(),
        until_ms,
        page_bytes,
        filter: filter_of(&hashes).into(),
    };
    cx.archive.insert(number, &head);
    cx.record(Change::ArchiveRun(head.into()));
}

/// Some of a run's pages. `None` until they are at hand.
pub fn read_pages(
    cx: &mut Context,
    number: u64,
    pages: std::ops::Range<usize>,
) -> StoreResult<Option<Vec<ArchivePage>>> {
    let Some(run) = cx.state.archive.get(&number) else { return Ok(Some(Vec::new())) };
    let places: Vec<_> = cx.archive.pages(run).take(pages.end).skip(pages.start).collect();
    if !cx.archive.is_read_in(&cx.state) || !cx.log.fetch(&places) {
        return Ok(None);
    }
    let page = |record: Record| match record.change {
        Some(Change::ArchivePage(page)) => Some(*page),
        _ => None,
    };
    Ok(Some(cx.log.read(&places)?.into_iter().filter_map(page).collect()))
}

/// Logs a run again, so that its segment can go, and gives its size. `None` until it is at hand.
pub fn copy_forward(cx: &mut Context, number: u64) -> StoreResult<Option<u64>> {
    let Some(&run) = cx.state.archive.get(&number) else { return Ok(Some(0)) };
    let places: Vec<_> = cx.archive.pages(&run).chain([place_of(&run)]).collect();
    if !cx.archive.is_read_in(&cx.state) || !cx.log.fetch(&places) {
        return Ok(None);
    }
    for change in cx.log.read::<Record>(&places)?.into_iter().filter_map(|it| it.change) {
        cx.record(change);
    }
    Ok(Some(run.pages_bytes + run.bytes))
}
