//! A target's side of a handover. What it is sent has no name, and is not served, until the
//! source's release has come.

use std::collections::BTreeMap;

use spanmq_api::{
    internal::v1::{
        Arrived, Handover, Messages, OutboxMark, Provenance, QueueCreated, QueueRole, QueueState,
        Release, SavedQueue, Transfer, Transferred, record::Change,
    },
    span_of,
};
use spanmq_store::Room;

use self::TransferError::{Later, Mismatch};
use super::{aliases, dedup_records, ownership::OwnershipLog};
use crate::{
    batch::IndexedBatch,
    context::Context,
    offsets::{EVERYTHING, Offsets, check_number, length},
    outbox,
    placement::is_pending,
    prefetch::Prefetch,
    queues,
    state::{Backlog, Queue},
};

/// Why a session ends.
enum TransferError {
    /// The source may try again. The text is for a person, if one is needed.
    Later(String),
    /// What has been copied does not fit what the source now sends, as after it lost its store.
    Mismatch,
}

type Staged<T = ()> = Result<T, TransferError>;

#[derive(Default)]
pub struct Arrivals {
    /// The session of each source that is being listened to.
    pub sessions: BTreeMap<u32, u64>,
}

impl Arrivals {
    /// Logs a transfer. Returns its answer, and its release if this home is now to take over.
    pub fn receive(
        &mut self,
        cx: &mut Context,
        source: u32,
        mut transfer: Transfer,
    ) -> (Transferred, Option<Release>) {
        let mut answer =
            Transferred { session: transfer.session, keeps_pauses: true, ..Transferred::default() };
        let (generation, release) = (transfer.generation, transfer.release.clone());
        let is_known = (1..=cx.policy.generation()).contains(&generation);
        if is_known && !is_pending(cx, source, cx.policy.me) {
            answer.taken = generation == cx.policy.generation();
            answer.obstacle = (!answer.taken).then(String::new);
            return (answer, None);
        }
        let records = transfer.records.take().unwrap_or_default();
        match self.stage(cx, source, transfer, &mut answer) {
            Ok(()) => {
                dedup_records::log_new(cx, records);
                answer.taken = release.is_some();
            }
            Err(Later(why)) => answer.obstacle = Some(why),
            Err(Mismatch) => {
                discard_arrivals(cx, |from| from.broker == source);
                answer.obstacle = Some(String::new());
            }
        }
        let release = release.filter(|_| answer.taken && generation > 0);
        if release.is_some() || answer.obstacle.is_some() {
            self.sessions.remove(&source);
        }
        (answer, release)
    }

    /// Logs the queues and messages of a transfer, under no name yet.
    fn stage(
        &mut self,
        cx: &mut Context,
        source: u32,
        transfer: Transfer,
        answer: &mut Transferred,
    ) -> Staged {
        let (generation, me) = (transfer.generation, cx.policy.me);
        let is_switching = generation == cx.policy.generation();
        let is_next = cx.policy.next.as_ref().is_some_and(|next| {
            next.said.generation == generation
                && next.said.handovers.contains(&Handover { source, target: me })
                && transfer.release.is_none()
        });
        if transfer.begins {
            self.sessions.insert(source, transfer.session);
        }
        let is_expected = generation == 0 || is_switching || is_next;
        if !is_expected || self.sessions.get(&source) != Some(&transfer.session) {
            return Err(Later(String::new()));
        }
        if transfer.begins && generation > 0 {
            discard_arrivals(cx, |from| from.broker == source && from.generation != generation);
            for id in arrivals_from(cx, source) {
                let queue = cx.queue(id);
                queue.stopped = None;
                let (stream, from) = (queue.stream(), queue.created.provenance.unwrap_or_default());
                answer.copied.insert(from.stream, cx.state.streams.end(stream));
            }
        }
        // Once the source has stopped, the destinations are served nowhere until the rest is here.
        if !is_switching && cx.log.room(transfer.bytes_left) == Room::Full {
            return Err(Later(format!("broker {} has too little room on its disk", cx.name())));
        }
        stage_queues(cx, (generation, source), transfer.created, is_switching)?;
        transfer.messages.into_iter().try_for_each(|it| stage_messages(cx, source, it))?;
        transfer.states.into_iter().try_for_each(|it| stage_state(cx, source, it))
    }
}

/// The messages that come with their consumers, and so must be read when this home takes over.
pub fn read_to_take_over(cx: &Context, source: u32, transfer: &Transfer) -> Prefetch {
    let mut reads = Prefetch::default();
    for QueueState { saved, custody, .. } in &transfer.states {
        let theirs = saved.as_ref().and_then(|it| it.created.as_ref()).map_or(0, |it| it.queue);
        let Ok(id) = arrival(cx, source, theirs) else { continue };
        let held = custody.iter().flat_map(|it| &it.holders).flat_map(|it| &it.held);
        for tokens in held.filter_map(|it| it.tokens) {
            reads.add(&cx.state, id, span_of(&tokens), u64::MAX);
        }
    }
    reads
}

fn arrivals_from(cx: &Context, source: u32) -> Vec<u32> {
    cx.state.arriving.range((source, 0)..=(source, u32::MAX)).map(|(_, id)| *id).collect()
}

fn stage_queues(
    cx: &mut Context,
    (generation, broker): (u64, u32),
    all: Vec<QueueCreated>,
    is_switching: bool,
) -> Staged {
    let mut streams = BTreeMap::new();
    if all.iter().any(|created| created.role() != QueueRole::Queue) {
        for queue in arrivals_from(cx, broker).iter().map(|id| &cx.state.queues[id]) {
            streams.insert(queue.created.provenance.unwrap_or_default().stream, queue.stream());
        }
    }
    for theirs in all {
        let from = Provenance { generation, broker, queue: theirs.queue, stream: theirs.stream };
        let mut created = QueueCreated { provenance: Some(from), displaced: false, ..theirs };
        if let Some(id) = cx.state.arriving.get(&(broker, from.queue)) {
            let known = &cx.state.queues[id].created;
            (created.queue, created.stream) = (known.queue, known.stream);
            // These may change meanwhile, and come with the queue's state.
            created.is_paused = known.is_paused;
            (created.keepers, created.session) = (known.keepers.clone(), known.session.clone());
            if created != *known {
                return Err(Mismatch);
            }
            continue;
        }
        if !is_switching {
            queues::check_limit(cx).map_err(|error| Later(error.message().into()))?;
        }
        created.queue = cx.state.unused_queue_number();
        created.stream = match created.role() {
            QueueRole::Queue => 0,
            QueueRole::Outbox => return Err(Mismatch),
            QueueRole::Durable | QueueRole::Schedule | QueueRole::Retained => {
                *streams.entry(from.stream).or_insert(created.queue)
            }
        };
        Queue::new(created.clone()).map_err(|_| Mismatch)?;
        cx.record(Change::Created(created));
    }
    Ok(())
}

/// The number here of a queue that is arriving, given its number at its source.
fn arrival(cx: &Context, source: u32, theirs: u32) -> Staged<u32> {
    cx.state.arriving.get(&(source, theirs)).copied().ok_or(Mismatch)
}

fn stage_messages(cx: &mut Context, source: u32, mut messages: Messages) -> Staged {
    for id in &mut messages.queues {
        *id = arrival(cx, source, *id)?;
    }
    let mut streams = messages.queues.iter().map(|id| cx.state.queues[id].stream());
    messages.stream = streams.next().ok_or(Mismatch)?;
    let span = IndexedBatch::new(messages.clone(), None).ok_or(Mismatch)?.span();
    if span.start < cx.state.streams.end(messages.stream)
        || check_number(span.end).is_err()
        || streams.any(|stream| stream != messages.stream)
    {
        return Err(Mismatch);
    }
    cx.record(Change::Messages(messages));
    Ok(())
}

fn stage_state(cx: &mut Context, source: u32, state: QueueState) -> Staged {
    let mut saved = state.saved.unwrap_or_default();
    let QueueCreated { queue: theirs, is_paused, keepers, session, .. } =
        saved.created.take().unwrap_or_default();
    let queue = arrival(cx, source, theirs)?;
    if state.is_share {
        let (marked_below, mut retention) = (saved.marked_below, saved.retention.take());
        let mut backlog = Backlog::restore(saved).map_err(|_| Mismatch)?;
        cx.queue(queue).backlog.live.gaps(EVERYTHING).for_each(|it| _ = backlog.remove(it, None));
        if let Some(trimmed) = retention.as_mut().and_then(|it| it.trimmed.as_mut()) {
            // The source's sums are of all its topics. These take the messages here to be alike.
            let own = &cx.queue(queue).backlog;
            let part = |count| {
                (u128::from(own.bytes) * u128::from(count) / u128::from(own.live.len().max(1)))
                    as u64
            };
            trimmed.kept_bytes =
                part(backlog.live.runs(0..trimmed.floor).map(|run| length(&run)).sum::<u64>());
            backlog.bytes = part(backlog.live.len());
        }
        saved = SavedQueue { marked_below, retention, ..backlog.save(Offsets::save) };
    }
    saved.created =
        Some(QueueCreated { queue, is_paused, keepers, session, ..QueueCreated::default() });
    cx.state.check_restated(&saved).map_err(|_| Mismatch)?;
    let next_offset = state.custody.as_ref().map_or(0, |it| it.next_offset);
    check_number(next_offset).map_err(|_| Mismatch)?;
    cx.record(Change::Restated(saved.into()));
    cx.queue(queue).stopped = state.custody.map(Box::new);
    Ok(())
}

/// Gives a source's queues their names here, and logs that its handover is over.
pub fn take_over(cx: &mut Context, ownership: &mut OwnershipLog, source: u32, release: &Release) {
    for id in arrivals_from(cx, source) {
        let Some(saved) = cx.queue(id).stopped.as_mut() else {
            // It was deleted at the source after it was copied.
            cx.record(Change::Deleted(id));
            continue;
        };
        let (aliases, next_offset) = (std::mem::take(&mut saved.aliases), saved.next_offset);
        let (role, pattern, durable) = cx.queue(id).name();
        let named = cx.state.find(role, &pattern, &durable);
        // Only a share comes with no aliases. It is always merged.
        let displaced = aliases.is_empty() || named.is_some_and(|it| cx.state.is_served(it));
        // A store has a name of its own for each move.
        let displaced = displaced && role != QueueRole::Retained;
        cx.record(Change::Arrived(Arrived { queue: id, next_offset, displaced }));
        if !displaced {
            aliases::adopt(cx, &aliases, id);
        } else if let Some(named) = named {
            if cx.queue(id).created.is_paused {
                queues::set_paused(cx, named, true);
            }
        } else {
            let model = cx.queue(id).created.clone();
            queues::create(cx, model);
        }
    }
    let fence = |destination: &String| {
        let waiting = destination.parse().ok().and_then(|to| outbox::waiting(cx, &to));
        let offset = waiting.map_or(0, Offsets::end);
        OutboxMark { destination: destination.clone(), offset, broker: source }
    };
    let fences: Vec<_> = release.behind.iter().map(fence).collect();
    let handover = Handover { source, target: cx.policy.me };
    ownership.change(cx, |ownership| {
        ownership.pending.retain(|it| *it != handover);
        ownership.fences.extend(fences);
        ownership.fences.sort_by(|a, b| a.destination.cmp(&b.destination));
    });
}

fn discard_arrivals(cx: &mut Context, chosen: impl Fn(&Provenance) -> bool) {
    for id in cx.state.arriving.values().copied().collect::<Vec<_>>() {
        if cx.queue(id).created.provenance.as_ref().is_some_and(&chosen) {
            cx.record(Change::Deleted(id));
        }
    }
}

/// Drops the copies of a move that was called off, or that has gone on without their source.
pub fn discard_unwanted(cx: &mut Context) {
    let (policy, pending) = (cx.policy.clone(), cx.state.ownership.pending.clone());
    discard_arrivals(cx, |from| {
        let handover = Handover { source: from.broker, target: policy.me };
        match policy.next.as_ref().filter(|next| next.said.generation == from.generation) {
            Some(next) => !next.said.handovers.contains(&handover),
            None if from.generation == policy.generation() => !pending.contains(&handover),
            // A move's generation is the epoch of its first plan, so an older one knows nothing.
            None => from.generation <= policy.epoch.max(policy.generation()),
        }
    });
}
