//! A session, in which a source copies its queues to one target.
//!
//! It copies in passes over the streams, each from where the last one ended, and keeps nothing of
//! its own on disk: a new session asks the target how far it has got.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use prost::Message;
use spanmq_api::{
    Kind,
    internal::v1::{
        Alias, Custody, Messages, QueueCreated, QueueRole, QueueState, Release, Transfer,
        envelope::Body,
    },
};
use spanmq_store::StoreResult;

use super::{aliases, dedup_records::Unsent, merge, ownership::destinations_behind};
use crate::{
    batch::IndexedBatch,
    context::{Context, Timer},
    effects::{Effect, Output},
    offsets::{Offsets, Span},
    placement::{is_pending, serves, target_of},
    retained,
    state::Queue,
};

/// How often a move looks at what it waits for, where nothing would wake it.
pub const LOOK_MS: u64 = 50;
/// Half of a lane's credit, so that deliveries pass the copy.
const WINDOW_BYTES: usize = 1 << 20;
const TRANSFER_BYTES: usize = 256 << 10;
/// The most that is read for one transfer, of a stream that also has what stays.
const SCAN_BYTES: usize = 4 << 20;
/// A pass that copies no more than this leaves little for the pause.
const CAUGHT_UP_BYTES: usize = 16 << 20;
/// A queue's state travels in one piece. This is half of what a channel takes, so that it may grow.
pub const MAX_STATE_BYTES: usize = 32 << 20;
/// A target that is silent for this long holds back no producer.
const STALLED_MS: u64 = 1_000;
/// How often the target is told what it can drop, while the move waits for other handovers.
const RESTATE_MS: u64 = 5_000;

#[derive(Default)]
pub struct Session {
    pub id: u64,
    target: u32,
    generation: u64,
    /// The size of each transfer that has no answer yet.
    unanswered: VecDeque<usize>,
    answered_ms: u64,
    /// Where each stream goes on. Unknown until the first answer.
    pub copied: Option<BTreeMap<u32, u64>>,
    /// The queues that the target has been told of.
    introduced: BTreeSet<u32>,
    /// Queues that have been sent messages since their state was.
    changed: BTreeSet<u32>,
    pub records: Unsent,
    pass: Option<Pass>,
    next_pass_ms: u64,
    next_restate_ms: u64,
    /// Whether the last pass copied little.
    was_short: bool,
    /// Producers wait for the copy while the bytes ever stored for the target are above this.
    stored_limit: u64,
    has_released: bool,
}

/// One round over the streams that go to the target.
struct Pass {
    streams: Vec<u32>,
    /// The source had stopped serving when it began.
    is_last: bool,
    /// Whether it sends the queues' states too.
    restates: bool,
    /// Queues whose stream has been copied to its end in this pass.
    to_restate: Vec<u32>,
    origins: BTreeMap<u32, Vec<Alias>>,
    bytes: usize,
    bytes_left: u64,
}

/// How long to wait between looks at every queue, so that they take a small share of the time.
pub fn scan_pause_ms(cx: &Context) -> u64 {
    LOOK_MS + cx.state.queues.len() as u64 / 100
}

fn stored_for(cx: &Context, target: u32) -> u64 {
    cx.stored_for.get(&target).copied().unwrap_or(0)
}

/// The queues that go to a target whole.
pub fn bound_for(cx: &Context, target: u32) -> Vec<u32> {
    cx.state.ids_where(|queue| queue.bound_for == Some(target))
}

pub fn is_copied_to(cx: &Context, queue: &Queue, target: u32) -> bool {
    queue.bound_for == Some(target)
        || cx.divisions.get(&queue.id()).is_some_and(|it| it.targets.contains(&target))
}

/// Those, and the durable subscriptions of which it gets a share.
pub fn copied_to(cx: &Context, target: u32) -> Vec<u32> {
    cx.state.ids_where(|queue| is_copied_to(cx, queue, target))
}

/// Whether a queue that goes to a target has messages in a commit across homes.
pub fn has_in_doubt(cx: &Context, target: u32) -> bool {
    let mut queues = cx.state.in_doubt.queues().filter_map(|id| cx.state.queues.get(&id));
    queues.any(|queue| is_copied_to(cx, queue, target))
}

fn streams_of(cx: &Context, queues: &[u32]) -> BTreeSet<u32> {
    queues.iter().map(|id| cx.state.queues[id].stream()).collect()
}

/// What the queues hold, and about how much of that has not been sent.
pub fn bytes_left(cx: &Context, queues: &[u32], session: Option<&Session>) -> (u64, u64) {
    let bytes = queues.iter().map(|id| cx.state.queues[id].backlog.bytes).sum();
    let left = |stream| {
        cx.state.streams.bytes_from(stream, session.map_or(0, |it| it.next_offset(stream)))
    };
    (bytes, streams_of(cx, queues).into_iter().map(left).sum::<u64>().min(bytes))
}

impl Session {
    pub fn new(cx: &Context, id: u64, target: u32, generation: u64) -> Self {
        let (answered_ms, next_restate_ms) = (cx.now_ms, cx.now_ms + RESTATE_MS);
        let stored_limit = stored_for(cx, target) + CAUGHT_UP_BYTES as u64;
        let new = Self { id, target, generation, records: Unsent::all(), ..Self::default() };
        Self { answered_ms, next_restate_ms, stored_limit, ..new }
    }

    pub fn is_caught_up(&self) -> bool {
        self.was_short && self.pass.as_ref().is_none_or(|pass| pass.bytes <= CAUGHT_UP_BYTES)
    }

    fn next_offset(&self, stream: u32) -> u64 {
        self.copied.as_ref().and_then(|copied| copied.get(&stream)).copied().unwrap_or(0)
    }

    /// Whether producers store faster than the copy allows them to.
    pub fn is_outrun(&self, cx: &Context) -> bool {
        let stalled_at_ms = self.answered_ms + STALLED_MS + 2 * cx.farthest_ms;
        stored_for(cx, self.target) > self.stored_limit && cx.now_ms < stalled_at_ms
    }

    /// The target has answered a transfer. Its first answer says how far it has each stream.
    pub fn answered(&mut self, now_ms: u64, copied: &BTreeMap<u32, u64>) {
        // Producers get half of the copy's pace, so that it gains on them.
        self.stored_limit += self.unanswered.pop_front().unwrap_or(0) as u64 / 2;
        self.answered_ms = now_ms;
        self.copied.get_or_insert_with(|| copied.clone());
    }

    /// Sends as many transfers as are due, and as the window and the channel take.
    pub fn send(&mut self, cx: &mut Context, out: &mut dyn Output) -> StoreResult {
        let Self { id: session, target, generation, .. } = *self;
        let window_bytes = WINDOW_BYTES + out.extra_bytes(target);
        while out.has_room(target) && self.unanswered.iter().sum::<usize>() < window_bytes {
            let begins = self.copied.is_none();
            if self.has_released || begins && !self.unanswered.is_empty() {
                break;
            }
            let mut transfer = Transfer { generation, session, begins, ..Transfer::default() };
            let goes_on = !begins && self.fill(cx, &mut transfer)?;
            let is_empty = transfer.messages.is_empty() && transfer.states.is_empty();
            if !is_empty || begins || transfer.records.is_some() || self.has_released {
                self.unanswered.push_back(transfer.encoded_len());
                // So the target never has what a crash could still undo here.
                cx.after_commit(Effect::Send(target, Body::Transfer(transfer.into())));
            }
            if is_empty && goes_on {
                cx.wake_in(Timer::Moving, 0);
            }
            if is_empty || !goes_on {
                break;
            }
        }
        Ok(())
    }

    /// Puts what is next into a transfer. False if nothing more is due for now.
    fn fill(&mut self, cx: &mut Context, transfer: &mut Transfer) -> StoreResult<bool> {
        let target = self.target;
        let has_stopped = transfer.generation == 0 || is_pending(cx, cx.policy.me, target);
        let is_changing = |it: &Queue| {
            merge::is_due(cx, it) || it.rewinding.is_some() && is_copied_to(cx, it, target)
        };
        let is_merging = || cx.state.all_queues().any(is_changing);
        let is_due = match &self.pass {
            Some(pass) => has_stopped && !pass.is_last,
            None => has_stopped || cx.now_ms >= self.next_pass_ms,
        };
        // What is prepared does not move, so the last pass waits for its outcome.
        if is_due && !is_merging() && !(has_stopped && has_in_doubt(cx, target)) {
            let queues = if transfer.generation == 0 { Vec::new() } else { copied_to(cx, target) };
            self.begin_pass(cx, &queues, has_stopped);
        } else if is_due {
            return Ok(false);
        }
        let Some(mut pass) = self.pass.take() else { return Ok(false) };
        transfer.bytes_left = pass.bytes_left.saturating_sub(pass.bytes as u64);
        let Some(has_more) = self.copy(cx, &mut pass, transfer)? else {
            self.pass = Some(pass);
            return Ok(false);
        };
        // A last message that is still to fan out here must not be passed by the target's first.
        let is_leaving = |topic| !serves(cx, topic) && cx.policy.home_of(topic) == target;
        if has_more || pass.is_last && cx.effects.pending_topics().any(is_leaving) {
            self.pass = Some(pass);
            return Ok(has_more);
        }
        let Some(records) = self.records.take(cx)? else {
            self.pass = Some(pass);
            return Ok(false);
        };
        let count = records.series.len() + records.idempotency_keys.len() + records.commits.len();
        transfer.records = (count > 0).then_some(records);
        if !self.records.is_caught_up(&cx.state) {
            self.pass = Some(pass);
            return Ok(true);
        }
        self.was_short = pass.bytes <= CAUGHT_UP_BYTES;
        self.next_pass_ms = cx.now_ms + if self.was_short { scan_pause_ms(cx) } else { 0 };
        self.has_released = pass.is_last;
        transfer.release = pass.is_last.then(|| Release { behind: destinations_behind(cx) });
        Ok(false)
    }

    fn begin_pass(&mut self, cx: &Context, queues: &[u32], is_last: bool) {
        let restates = is_last || cx.now_ms >= self.next_restate_ms;
        if restates {
            self.next_restate_ms = cx.now_ms + RESTATE_MS;
        }
        if self.was_short {
            self.stored_limit = stored_for(cx, self.target) + CAUGHT_UP_BYTES as u64;
        }
        self.pass = Some(Pass {
            streams: streams_of(cx, queues).into_iter().collect(),
            is_last,
            restates,
            to_restate: Vec::new(),
            origins: if is_last { aliases::origins(cx, queues) } else { BTreeMap::new() },
            bytes: 0,
            bytes_left: bytes_left(cx, queues, Some(self)).1,
        });
    }

    /// Adds messages and states. False once the pass has none left, and `None` while it waits for
    /// the disk.
    fn copy(
        &mut self,
        cx: &mut Context,
        pass: &mut Pass,
        to: &mut Transfer,
    ) -> StoreResult<Option<bool>> {
        let (mut bytes, mut scanned) = (0, 0);
        while bytes < TRANSFER_BYTES && scanned < SCAN_BYTES {
            if let Some(id) = pass.to_restate.pop() {
                if let Some(state) = self.state_of(cx, id, pass) {
                    self.introduce(cx, id, to);
                    bytes += state.encoded_len();
                    to.states.push(state);
                }
                continue;
            }
            // A target takes a transfer's messages before its states.
            let Some(&stream) = pass.streams.last() else { return Ok(Some(false)) };
            if !cx.state.streams.fetch(&mut cx.log, stream, self.next_offset(stream)) {
                return Ok(None);
            }
            let next = cx.state.streams.scan(&cx.log, stream, self.next_offset(stream))?;
            let Some((batch, span)) = next else {
                pass.streams.pop();
                let is_bound = |id: &u32| is_copied_to(cx, &cx.state.queues[id], self.target);
                if pass.restates {
                    pass.to_restate.extend(cx.state.readers(stream).filter(is_bound));
                }
                continue;
            };
            scanned += batch.weight();
            self.copied.get_or_insert_default().insert(stream, batch.span().end);
            if let Some(messages) = self.part_for(cx, &batch, span) {
                for id in &messages.queues {
                    self.introduce(cx, *id, to);
                    self.changed.insert(*id);
                }
                bytes += messages.encoded_len();
                pass.bytes += messages.packed.len();
                to.messages.push(messages);
            }
        }
        Ok(Some(true))
    }

    /// As much of a span as the queues that go to the target still have.
    fn part_for(&self, cx: &mut Context, batch: &IndexedBatch, span: Span) -> Option<Messages> {
        let (to, stream) = (&batch.destination, batch.record.stream);
        let mut queues = match to.kind() {
            Kind::Queue => vec![stream],
            Kind::Topic => cx.state.subscriptions(to),
        };
        queues.extend(cx.state.find(QueueRole::Schedule, &to.clone().into(), ""));
        queues.extend(cx.state.stores().map(Queue::id));
        let mut start = u64::MAX;
        queues.retain(|id| {
            let goes =
                |it: &&Queue| it.stream() == stream && target_of(cx, *id, to) == Some(self.target);
            let queue = cx.state.queues.get(id).map(|it| &**it).filter(goes);
            let first = queue.and_then(|queue| queue.backlog.live.first(span.clone()));
            start = start.min(first.unwrap_or(u64::MAX));
            first.is_some()
        });
        (!queues.is_empty()).then(|| Messages { queues, ..batch.part(&(start..span.end)) })
    }

    fn introduce(&mut self, cx: &Context, id: u32, transfer: &mut Transfer) {
        if self.introduced.insert(id) {
            let queue = &cx.state.queues[&id];
            let mut created = QueueCreated { stream: queue.stream(), ..queue.created.clone() };
            if queue.retention.is_some() {
                retained::close(cx, &mut created, self.generation);
            }
            transfer.created.push(created);
        }
    }

    fn state_of(&mut self, cx: &Context, id: u32, pass: &mut Pass) -> Option<QueueState> {
        let queue = cx.state.queues.get(&id)?;
        // The queue may have been given more since its stream was copied, if it is still served.
        let is_copied = queue.backlog.live.end() <= self.next_offset(queue.stream());
        let fits = queue.backlog.state_bytes() <= MAX_STATE_BYTES;
        if !(pass.is_last || is_copied && fits && self.changed.remove(&id)) {
            return None;
        }
        let (is_share, next_offset) =
            (queue.bound_for.is_none(), cx.state.streams.end(queue.stream()));
        let custody = pass.is_last.then(|| match is_share {
            true => Custody { next_offset, ..Custody::default() },
            false => Custody {
                aliases: pass.origins.remove(&id).unwrap_or_default(),
                next_offset,
                ..queue.stopped.as_deref().cloned().unwrap_or_default()
            },
        });
        let mut saved = queue.save(Offsets::save);
        // The target makes its own index.
        saved.retention.iter_mut().for_each(|it| it.blocks.clear());
        Some(QueueState { saved: Some(saved), custody, is_share })
    }
}
