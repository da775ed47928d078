//! Sends each reader the retained messages from its cursor on, as far as its window goes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeInclusive,
};

use spanmq_api::{
    Pattern,
    checks::parse_selector,
    internal::v1::{Cursor, Done, Located, Position, Read, ReadItem, ReadItems, to_relay::Answer},
};
use spanmq_store::StoreResult;

use super::{
    locate::check_reads,
    scan::{Scan, Step},
};
use crate::{
    context::{Context, RECHECK_MS, Timer},
    effects::Output,
    leaf::Leaf,
    offsets::length,
    request::{RequestResult, Route},
    work::{SLICE, TURN, VISIT},
};

const MAX_READERS: usize = 100_000;
/// What a reader takes in memory.
const READER_BYTES: usize = 1 << 10;
/// An answer ends with the first item that takes it past this.
const ANSWER_BYTES: u64 = 256 << 10;
/// What all readers together may have waiting for the log.
const MAX_HELD_BYTES: u64 = 4 << 20;
/// How often a reader is told how far it has got, while nothing that it passes is for it.
const PROGRESS_MS: u64 = 250;

struct Reader {
    scan: Scan,
    /// As in `Read`.
    rules: u64,
    byte_limit: u64,
    sent_bytes: u64,
    /// How far it has got beyond what it has been told, and when it was last told.
    untold: Option<Position>,
    told_at_ms: u64,
    /// As it was last told.
    is_at_end: bool,
}

#[derive(Default)]
pub struct Readers {
    by_route: BTreeMap<Route, Reader>,
    /// Those that may have something to be sent. They take turns, from `next` on.
    ready: BTreeSet<Route>,
    next: Option<Route>,
    /// Those that wait for the disk, the log, a channel or a time.
    waiting: BTreeSet<Route>,
    /// Of the stores and of the homes, at the last look.
    changes: u64,
    generation: u64,
    pub has_new_policy: bool,
    /// The size of each answer that waits for the log, after the records that must commit first.
    held: VecDeque<(u64, u64)>,
    held_bytes: u64,
}

impl Readers {
    pub fn attach(&mut self, cx: &mut Context, route: Route, read: Read) -> RequestResult<()> {
        self.follow_policy(cx);
        let pattern = check_reads(cx, &read.destination, read.rules)?;
        if self.by_route.len() >= MAX_READERS {
            return Err(cx
                .limit_reached(&format!("has its limit of {MAX_READERS} readers"))
                .into());
        }
        let cursor = read.cursor.unwrap_or_default();
        let scan = Scan::new(cx, pattern, parse_selector(&read.selector)?, &cursor);
        let positions = Vec::from_iter(scan.sections.iter().map(|(_, at)| *at));
        // It has been here under these homes, and this is another log, as after a lost disk.
        let is_partial = positions.last().is_some_and(|own| {
            let was_here = |it: &Position| (it.home, it.generation) == (own.home, own.generation);
            cursor.positions.iter().any(was_here)
                && cursor.positions.iter().all(|it| it.section != own.section)
        });
        let cursor = Some(Cursor { positions, ..Cursor::default() });
        cx.answer(route, Answer::Located(Located { cursor, is_partial, ..Located::default() }));
        let (rules, byte_limit, untold, told_at_ms) = (read.rules, read.byte_limit, None, 0);
        let reader =
            Reader { scan, rules, byte_limit, sent_bytes: 0, untold, told_at_ms, is_at_end: false };
        self.by_route.insert(route, reader);
        self.ready.insert(route);
        Ok(())
    }

    pub fn demand(&mut self, route: Route, byte_limit: u64) {
        if let Some(reader) = self.by_route.get_mut(&route) {
            reader.byte_limit = byte_limit;
            self.ready.insert(route);
        }
    }

    pub fn detach(&mut self, routes: RangeInclusive<Route>) {
        self.by_route.extract_if(routes, |_, _| true).for_each(drop);
    }

    /// How many may read something that a pattern matches.
    pub fn count(&self, pattern: &Pattern) -> u64 {
        self.by_route.values().filter(|it| it.scan.pattern.overlaps(pattern)).count() as u64
    }

    pub fn memory_bytes(&self) -> usize {
        self.by_route.len() * READER_BYTES + self.held_bytes as usize
    }

    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Sends away the readers whose homes or rules have changed. Their brokers declare them again.
    fn follow_policy(&mut self, cx: &mut Context) {
        let generation = cx.policy.generation();
        let has_moved = std::mem::replace(&mut self.generation, generation) != generation;
        if std::mem::take(&mut self.has_new_policy) || has_moved {
            let rules = cx.policy.retention.clone();
            let is_stale = |route: &Route, it: &mut Reader| {
                let leaf = Leaf::other(&cx.policy, route.peer);
                has_moved
                    || rules.digest(&it.scan.pattern) != it.rules
                    || leaf.is_some_and(|leaf| !leaf.may_consume(&it.scan.pattern, ""))
            };
            for (route, _) in Vec::from_iter(self.by_route.extract_if(.., is_stale)) {
                cx.answer(route, Answer::Moving(Done {}));
            }
        }
    }

    /// Gives readers a slice each, for a part of the turn.
    pub fn advance(&mut self, cx: &mut Context, out: &dyn Output) -> StoreResult {
        self.follow_policy(cx);
        while let Some((_, bytes)) = self.held.pop_front_if(|it| it.0 <= cx.log.committed()) {
            self.held_bytes -= bytes;
        }
        self.ready.append(&mut self.waiting);
        if std::mem::replace(&mut self.changes, cx.state.stores.changes) != self.changes {
            let has_room = self.by_route.iter().filter(|(_, it)| it.sent_bytes < it.byte_limit);
            self.ready.extend(has_room.map(|(route, _)| *route));
        }
        let mut share = TURN / 4;
        while share > 0 && !cx.work.is_turn_over() {
            let later = self.next.and_then(|next| self.ready.range(next..).next());
            let Some(&route) = later.or(self.ready.first()) else { break };
            self.ready.remove(&route);
            self.next = Some(Route { handle: route.handle.wrapping_add(1), ..route });
            cx.work.begin_slice();
            cx.work.add(VISIT);
            if self.held_bytes >= MAX_HELD_BYTES || !out.may_deliver(route.peer) {
                self.waiting.insert(route);
            } else {
                self.serve(cx, route)?;
            }
            share = share.saturating_sub(SLICE - cx.work.left());
        }
        if !self.waiting.is_empty() {
            cx.wake_in(Timer::Retention, RECHECK_MS);
        }
        Ok(())
    }

    /// The answer waits for the log, so a reader never sees what a crash could undo.
    fn serve(&mut self, cx: &mut Context, route: Route) -> StoreResult {
        let Some(reader) = self.by_route.get_mut(&route) else { return Ok(()) };
        let (mut items, mut bytes, mut is_at_end) = (Vec::new(), 0, false);
        let item = |at| ReadItem { position: Some(at), ..ReadItem::default() };
        if reader.sent_bytes >= reader.byte_limit {
            return Ok(());
        }
        while reader.sent_bytes + bytes < reader.byte_limit {
            if bytes >= ANSWER_BYTES || cx.work.left() == 0 {
                self.ready.insert(route);
                break;
            }
            let next = match reader.scan.step(cx)? {
                Step::Messages((batch, run), at) => {
                    let delivery = Some(batch.delivery(&run));
                    ReadItem { batch: delivery, count: length(&run) as u32, ..item(at) }
                }
                Step::Gap(at) => ReadItem { is_gap: true, ..item(at) },
                Step::Passed(at) => {
                    reader.untold = Some(at);
                    continue;
                }
                Step::WaitsForDisk => {
                    self.waiting.insert(route);
                    break;
                }
                Step::End => {
                    is_at_end = true;
                    break;
                }
            };
            let other = reader
                .untold
                .take()
                .filter(|it| Some(it.section) != next.position.map(|it| it.section));
            for it in other.map(item).into_iter().chain([next]) {
                bytes += it.cost();
                items.push(it);
            }
        }
        let is_due = !items.is_empty() || cx.now_ms >= reader.told_at_ms + PROGRESS_MS;
        if let Some(at) = reader.untold.take_if(|_| is_due) {
            bytes += item(at).cost();
            items.push(item(at));
        } else if reader.untold.is_some() && is_at_end {
            self.waiting.insert(route);
        }
        if !items.is_empty() || is_at_end && !reader.is_at_end {
            (reader.is_at_end, reader.told_at_ms) = (is_at_end, cx.now_ms);
            reader.sent_bytes += bytes;
            self.held.push_back((cx.log.appended(), bytes));
            self.held_bytes += bytes;
            cx.answer(route, Answer::Read(ReadItems { items, is_at_end }));
        }
        Ok(())
    }
}
