//! The outbox: a built-in producer that takes logged messages to their homes. It is one queue for
//! each destination.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination,
    internal::v1::{Forward, Forwarded, QueueRole, to_home::Request},
    v1::DeliveryBatch,
};
use spanmq_store::StoreResult;

use crate::{
    access::{series_made_by, series_of},
    batch::IndexedBatch,
    context::{Context, RECHECK_MS, Timer},
    effects::{Effect, Output},
    messages,
    offsets::{EVERYTHING, Offsets, Span, length},
    placement::is_sealed,
    queues,
    request::{Route, to_home},
    state::{MAX_RUN, Queue},
    work::CLOSE_LOOK,
};

/// What one destination may have unconfirmed, unless its home is far.
const WINDOW_BYTES: u64 = 1 << 20;
/// As many more are allowed for each 8 ms of round trip, or small batches could not fill a path.
const MAX_UNCONFIRMED_BATCHES: usize = 1024;
const RETRY_MS: u64 = 200;

/// Logs messages for their home, which may be this broker. There they wait for room, and one that
/// can never have a place becomes a dead letter.
pub fn enqueue(cx: &mut Context, batch: &IndexedBatch) {
    if !cx.policy.is_current(&batch.destination) {
        let parts =
            batch.partitioned(cx.policy.partitions(&batch.destination), batch.record.series);
        return parts.iter().for_each(|part| enqueue(cx, part));
    }
    let name = batch.destination.clone().into();
    let id = cx.state.find(QueueRole::Outbox, &name, "");
    let id = id.unwrap_or_else(|| queues::create(cx, queues::plain(QueueRole::Outbox, &name)));
    messages::append(cx, &[id], batch.part(&batch.span()));
}

/// The offsets that wait in the outbox for a destination, unless there are none.
pub fn waiting<'a>(cx: &'a Context, destination: &Destination) -> Option<&'a Offsets> {
    let id = cx.state.find(QueueRole::Outbox, &destination.clone().into(), "")?;
    Some(&cx.state.queues[&id].backlog.live).filter(|live| !live.is_empty())
}

pub fn bytes_for(cx: &Context, destination: &Destination) -> u64 {
    let parts = cx.policy.parts_of(destination).into_iter();
    let ids = parts.filter_map(|(name, _)| cx.state.find(QueueRole::Outbox, &name.into(), ""));
    ids.map(|id| cx.state.queues[&id].backlog.bytes).sum()
}

pub fn total_bytes(cx: &Context) -> u64 {
    cx.state.with_role(QueueRole::Outbox).map(|outbox| outbox.backlog.bytes).sum()
}

pub fn wake_all(cx: &mut Context) {
    cx.dirty.extend(cx.state.with_role(QueueRole::Outbox).map(Queue::id));
}

/// The offset at which the outbox for a destination must stop, until a move's source has caught up.
pub fn fence(cx: &Context, destination: &Destination) -> Option<u64> {
    let fences = &cx.state.ownership.fences;
    let first = fences.partition_point(|it| it.destination.as_str() < destination.as_str());
    let own = fences[first..].iter().take_while(|it| it.destination == destination.as_str());
    own.map(|fence| fence.offset).min()
}

/// The series that an outbox sends in. An emptied store has another ID and so other series, and its
/// messages are not taken for old ones. At a site it comes with its seed.
fn series(cx: &Context, destination: &Destination) -> (u64, u64) {
    let own = series_of(destination, "outbox", &cx.log.identity().store_id.to_string());
    if cx.policy.site().is_empty() { (own, 0) } else { (series_made_by(cx.policy.me, own), own) }
}

/// What the outboxes have sent and not had confirmed.
#[derive(Default)]
pub struct Outboxes {
    /// By the outboxes' queue numbers.
    windows: BTreeMap<u32, SendWindow>,
    /// The queue numbers of the outboxes that hold messages.
    by_series: BTreeMap<u64, u32>,
}

/// How far one outbox has got on the present life of a channel.
#[derive(Default)]
struct SendWindow {
    peer: u32,
    /// Each batch with its bytes.
    unconfirmed: VecDeque<(Span, u64)>,
    bytes: u64,
    resume_ms: u64,
}

impl SendWindow {
    fn sent_below(&self) -> u64 {
        self.unconfirmed.back().map_or(0, |(span, _)| span.end)
    }
}

impl Outboxes {
    /// Where the messages that are on their way end. Zero for a queue that is no outbox.
    pub fn sent_below(&self, id: u32) -> u64 {
        self.windows.get(&id).map_or(0, SendWindow::sent_below)
    }

    pub fn closed(&mut self, peer: u32) {
        self.windows.retain(|_, window| window.peer != peer);
    }

    /// Tells the home of an empty outbox that its resend record may expire, so that the outbox can
    /// be deleted. False if that home is out of reach.
    pub fn sign_off(&mut self, cx: &mut Context, id: u32) -> bool {
        let Some(destination) = cx.queue(id).pattern.literal().cloned() else { return true };
        let peer = cx.policy.home_of(&destination);
        let is_open = cx.open_peers.contains(&peer);
        if is_open {
            let (series, seed) = series(cx, &destination);
            let forward = Forward { floor: cx.state.streams.end(id), seed, ..Forward::default() };
            cx.after_commit(Effect::Send(peer, to_home(series, Request::Forward(forward.into()))));
            self.windows.remove(&id);
            self.by_series.remove(&series);
        }
        is_open
    }

    /// Forgets an outbox that is being deleted with no word to a home.
    pub fn forget(&mut self, id: u32) {
        self.windows.remove(&id);
        self.by_series.retain(|_, outbox| *outbox != id);
    }

    /// Sends as much of one outbox as its window and its channel take.
    pub fn send(&mut self, cx: &mut Context, id: u32, out: &mut dyn Output) -> StoreResult {
        let Some(destination) = cx.queue(id).pattern.literal().cloned() else { return Ok(()) };
        let Some(floor) = cx.queue(id).backlog.live.first(EVERYTHING) else { return Ok(()) };
        if is_sealed(cx, &destination) {
            return Ok(());
        }
        messages::mark(cx, id, cx.state.streams.end(id), 0);
        let ((series, seed), peer) = (series(cx, &destination), cx.policy.home_of(&destination));
        self.by_series.insert(series, id);
        let to = fence(cx, &destination).unwrap_or(u64::MAX).min(cx.queue(id).safe_below);
        let window = self.windows.entry(id).or_default();
        if window.peer != peer {
            *window = SendWindow { peer, ..SendWindow::default() };
        }
        let window_bytes = WINDOW_BYTES + out.extra_bytes(peer) as u64;
        let most_batches = MAX_UNCONFIRMED_BATCHES * (1 + cx.farthest_ms as usize / 8).min(32);
        while cx.open_peers.contains(&peer)
            && window.bytes < window_bytes
            && window.unconfirmed.len() < most_batches
            && let Some(run) = cx.queue(id).backlog.live.first_run(window.sent_below()..to, MAX_RUN)
            // The other home takes what follows a skip only once it is the floor.
            && (run.start == window.sent_below() || window.unconfirmed.is_empty())
        {
            if cx.now_ms < window.resume_ms || !out.has_room(peer) {
                cx.timers.advance(Timer::Queue(id), window.resume_ms.max(cx.now_ms + RECHECK_MS));
                break;
            }
            if cx.must_pause(id) || !messages::fetch(cx, id, run.start) {
                break;
            }
            let (batch, run) = messages::read(cx, id, run)?;
            // Its home may be this one, which takes it in the same turn.
            cx.work.add(length(&run) * CLOSE_LOOK / 2);
            let forward = Forward {
                batch: Some(DeliveryBatch {
                    destination: destination.to_string(),
                    ..batch.delivery(&run)
                }),
                first_sequence: run.start,
                floor,
                only_for: batch.record.only_for.clone(),
                only_pattern: batch.record.only_pattern.clone(),
                account: batch.record.account.clone(),
                seed,
                ..Forward::default()
            };
            out.send(peer, to_home(series, Request::Forward(forward.into())));
            window.bytes += batch.bytes(&run);
            window.unconfirmed.push_back((run.clone(), batch.bytes(&run)));
        }
        Ok(())
    }

    /// Takes the other home's answer, and removes what that home has stored.
    pub fn confirm(&mut self, cx: &mut Context, route: Route, forwarded: Forwarded) {
        let Some(&id) = self.by_series.get(&route.handle) else { return };
        let Some(window) = self.windows.get_mut(&id).filter(|it| it.peer == route.peer) else {
            return;
        };
        let taken = |(span, _): &mut (Span, u64)| span.end <= forwarded.next_sequence;
        while let Some((span, bytes)) = window.unconfirmed.pop_front_if(taken) {
            window.bytes -= bytes;
            messages::remove(cx, id, &span, bytes);
        }
        if forwarded.retry {
            let resume_ms = cx.now_ms + RETRY_MS;
            *window = SendWindow { peer: route.peer, resume_ms, ..SendWindow::default() };
        }
        if cx.queue(id).backlog.live.is_empty() {
            self.by_series.remove(&route.handle);
        }
        cx.dirty.insert(id);
    }
}
