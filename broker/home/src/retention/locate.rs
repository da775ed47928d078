//! Turns a start into a cursor.

use spanmq_api::{
    Error, Pattern, Reason,
    checks::invalid,
    internal::v1::{Cursor, Locate, Located, Position, Shown, to_home::Request, to_relay::Answer},
    parse_message_id, unix_ms,
    v1::{Start, start::Point},
};
use spanmq_store::StoreResult;

use super::scan::{Section, sections};
use crate::{
    context::Context,
    messages,
    offsets::Span,
    placement::check_serves,
    prefetch::Prefetch,
    request::{RequestError, RequestResult},
    state::{BLOCK_BYTES, MAX_RUN, Queue},
};

/// The most blocks that are read for one ID. Only a clash of hashes makes it more than one.
const MAX_CANDIDATES: usize = 16;
/// How far ahead of a home's clock a start may be, since clocks differ.
const MAX_AHEAD_MINUTES: u64 = 5;

/// The message with an ID: the place of its section, its offset, and when it was published.
type Found = (usize, u64, u64);

/// The blocks that may have an ID, each with the place of its section and its store.
fn candidates(cx: &Context, sections: &[Section], id: (u64, u64)) -> Vec<(usize, u32, Span)> {
    let stores =
        sections.iter().enumerate().flat_map(|(at, it)| it.stores.iter().map(move |it| (at, it.0)));
    let blocks = stores.flat_map(|(at, store)| {
        cx.state.retention(store).blocks.candidates(id).map(move |span| (at, store, span))
    });
    blocks.take(MAX_CANDIDATES).collect()
}

/// Adds the blocks in which a request will look for its ID or its time, so that one read brings them.
pub fn read_to_find(cx: &Context, request: &Request, reads: &mut Prefetch) {
    let (destination, start) = match request {
        Request::Locate(it) => (&it.destination, &it.start),
        Request::Rewind(it) => (&it.destination, &it.start),
        Request::Declare(it) => match &it.subscribe {
            Some(it) => (&it.destination, &it.start),
            None => return,
        },
        _ => return,
    };
    let (Some(Start { point: Some(point), .. }), Ok(pattern)) = (start, destination.parse()) else {
        return;
    };
    let sections = sections(cx, &pattern, Shown::Kept);
    match point {
        Point::AfterId(id) => {
            let blocks =
                parse_message_id(id).into_iter().flat_map(|id| candidates(cx, &sections, id));
            blocks.for_each(|(_, store, span)| reads.add(&cx.state, store, span, u64::MAX));
        }
        Point::Time(time) => {
            for &(store, _) in sections.iter().flat_map(|section| &section.stores) {
                if let Some(first) =
                    cx.state.retention(store).blocks.first_since(unix_ms(*time).max(0) as u64)
                {
                    reads.add(&cx.state, store, first..u64::MAX, BLOCK_BYTES);
                }
            }
        }
        Point::Beginning(_) | Point::Last(_) | Point::Snapshot(_) => {}
    }
}

fn find(
    cx: &mut Context,
    (pattern, sections): (&Pattern, &[Section]),
    id: (u64, u64),
) -> StoreResult<Option<Found>> {
    for (section, store, mut rest) in candidates(cx, sections, id) {
        while let Some(run) = cx.queue(store).backlog.live.first_run(rest.clone(), MAX_RUN) {
            let (batch, run) = messages::read(cx, store, run)?;
            let ids = batch.ids(&run);
            if ids.contains(id.0, id.1) && pattern.matches(&batch.destination) {
                let offset = run.start + (id.1 - ids.first);
                return Ok(Some((section, offset, batch.record.published_at_ms)));
            }
            rest.start = run.end;
        }
    }
    Ok(None)
}

/// Moves a position up to a time, and says whether anything since then has been let go. A value
/// that was replaced is no loss to one who starts at a time, but an ID may have been its own.
fn seek(
    cx: &Context,
    section: &Section,
    position: &mut Position,
    since_ms: u64,
    is_id: bool,
) -> bool {
    let mut is_partial = false;
    (position.next_offset, position.since_ms) = (position.live_from, since_ms);
    for &(id, has_history) in &section.stores {
        let retention = cx.state.retention(id);
        let is_passed = retention.trimmed.floor > 0 && retention.trimmed.passed_ms >= since_ms;
        let first = if is_passed { Some(0) } else { retention.blocks.first_since(since_ms) };
        position.next_offset = position.next_offset.min(first.unwrap_or(u64::MAX));
        is_partial |= is_passed && (has_history || is_id);
    }
    is_partial
}

fn check_not_ahead(cx: &Context, start_ms: u64) -> Result<u64, Error> {
    let minutes = start_ms.saturating_sub(cx.wall_ms()) / 60_000;
    if minutes < MAX_AHEAD_MINUTES {
        return Ok(start_ms);
    }
    Err(invalid(format!(
        "the start is in the future, {minutes} minutes ahead of the clock of broker {}: check its date and its time zone",
        cx.name()
    )))
}

pub fn locate(cx: &mut Context, pattern: &Pattern, start: &Start) -> RequestResult<Located> {
    let point = start.check()?;
    let shown = match point {
        Point::Last(_) => Shown::Last,
        Point::Snapshot(_) => Shown::Snapshot,
        _ => Shown::Kept,
    };
    let (sections, mut found) = (sections(cx, pattern, shown), None);
    let since_ms = match point {
        Point::Beginning(_) | Point::Last(_) | Point::Snapshot(_) => None,
        Point::Time(time) => Some(check_not_ahead(cx, unix_ms(*time).max(0) as u64)?),
        Point::AfterId(id) => {
            found = find(cx, (pattern, &sections), parse_message_id(id)?)?;
            Some(found.map_or(0, |(.., published_at_ms)| published_at_ms))
        }
    };
    let is_id = matches!(point, Point::AfterId(_));
    let (mut cursor, mut is_partial) = (Cursor { shown: shown.into(), ..Cursor::default() }, false);
    // The patterns of the stores in which the reader will have found messages by then.
    let mut begun = Vec::new();
    for (place, section) in sections.iter().enumerate() {
        let (live_from, stamp) = (cx.state.streams.end(section.stream), section.stamp(cx));
        let mut at = Position { live_from, stamp, ..section.position(cx, &Cursor::default()) };
        match found {
            // The sections of one topic are in its order. Those of several have only their times.
            Some((own, offset, _)) if own == place || pattern.literal().is_some() => {
                at.next_offset = match place.cmp(&own) {
                    std::cmp::Ordering::Less => live_from,
                    std::cmp::Ordering::Equal => offset + 1,
                    std::cmp::Ordering::Greater => 0,
                };
                let mut floors =
                    section.stores.iter().map(|it| cx.state.retention(it.0).trimmed.floor);
                is_partial |= floors.any(|floor| floor > at.next_offset);
            }
            _ => is_partial |= since_ms.is_some_and(|ms| seek(cx, section, &mut at, ms, is_id)),
        }
        // A later section may have let go of messages before an earlier one has. That is a hole.
        let histories = section.stores.iter().filter(|it| it.1).map(|it| &cx.state.queues[&it.0]);
        let floor = |store: &Queue| cx.state.retention(store.id()).trimmed.floor;
        let follows = |store: &Queue| begun.iter().any(|it| store.pattern.overlaps(it));
        if at.next_offset == 0 && histories.clone().any(|it| floor(it) > 0 && follows(it)) {
            at.stamp = 0;
        }
        let to_read = histories.filter(|it| it.backlog.live.end() > floor(it).max(at.next_offset));
        begun.extend(to_read.map(|it| it.pattern.clone()));
        cursor.positions.push(at);
    }
    Ok(Located {
        cursor: Some(cursor),
        is_partial,
        is_id_unknown: is_id && found.is_none(),
        published_at_ms: found.map(|(.., published_at_ms)| published_at_ms),
    })
}

/// For a start after an ID that no retained message has.
pub fn unknown_id(pattern: &Pattern, start: &Start) -> Error {
    let id = if let Some(Point::AfterId(id)) = &start.point { id } else { "" };
    Error::new(Reason::NotFound, format!("{pattern} retains no message with the ID {id}"))
}

/// Checks that this home serves a reader's pattern, and goes by the rules that its broker does.
pub fn check_reads(cx: &Context, destination: &str, rules: u64) -> RequestResult<Pattern> {
    let pattern = destination.parse()?;
    check_serves(cx, &pattern)?;
    (cx.policy.retention.digest(&pattern) == rules).then_some(pattern).ok_or(RequestError::Moving)
}

pub fn answer(cx: &mut Context, request: &Locate) -> RequestResult {
    let pattern = check_reads(cx, &request.destination, request.rules)?;
    locate(cx, &pattern, &request.start.clone().unwrap_or_default()).map(Answer::Located)
}
