//! The built-in producer that takes logged messages to their homes.

use std::collections::VecDeque;

use spanmq_api::{
    Destination,
    internal::v1::{Forward, Forwarded, QueueRole, ToHome, envelope::Body, to_home::Request},
};
use spanmq_store::StoreError;

use crate::{
    Home, Output, RECHECK_MS, Route, Timer,
    access::series_of,
    effects::Effect,
    offsets::{EVERYTHING, Span},
    parcel::Parcel,
    state::{MAX_RUN, Queue},
};

/// Unconfirmed, for one destination.
const WINDOW_BYTES: u64 = 1 << 20;
const MAX_UNCONFIRMED_BATCHES: usize = 1024;
const RETRY_MS: u64 = 200;

/// How far an outbox has got on the present life of a channel.
#[derive(Default)]
pub struct Sending {
    peer: u32,
    unconfirmed: VecDeque<(Span, u64)>,
    bytes: u64,
    resume_ms: u64,
}

impl Sending {
    /// Where the messages that are on their way end.
    pub fn sent_below(&self) -> u64 {
        self.unconfirmed.back().map_or(0, |(span, _)| span.end)
    }

    pub fn closed(&mut self, peer: u32) {
        if self.peer == peer {
            *self = Self::default();
        }
    }
}

impl Home {
    /// Logs messages for their home, which may be this broker. There they wait for room, and one
    /// that can never have a place becomes a dead letter.
    pub(crate) fn post(&mut self, parcel: &Parcel) {
        let name = parcel.destination.clone().into();
        let outbox = self.state.find(QueueRole::Outbox, &name, "");
        let outbox = outbox.unwrap_or_else(|| self.create(QueueRole::Outbox, &name, "", ("", 0)));
        self.log_messages(&[outbox], parcel.part(&parcel.span()));
    }

    pub(crate) fn outbox_for(&self, destination: &Destination) -> Option<&Queue> {
        let id = self.state.find(QueueRole::Outbox, &destination.clone().into(), "")?;
        self.state.queues.get(&id)
    }

    /// Whether messages for this destination wait in the outbox.
    pub(crate) fn has_posted(&self, destination: &Destination) -> bool {
        self.outbox_for(destination).is_some_and(|outbox| !outbox.backlog.live.is_empty())
    }

    pub(crate) fn stir_outboxes(&mut self) {
        self.stirred.extend(self.state.with_role(QueueRole::Outbox).map(|(id, _)| id));
    }

    /// An emptied store has another ID, so its messages are not taken for old ones.
    fn outbox_series(&self, destination: &Destination) -> u64 {
        series_of(destination, "outbox", &self.log.identity().store_id.to_string())
    }

    /// Tells the home of an empty outbox that its resend record may expire. False if that home is
    /// out of reach.
    pub(crate) fn sign_off(&mut self, id: u32) -> bool {
        let Some(destination) = self.queue(id).pattern.literal().cloned() else { return true };
        let peer = self.policy.home_of(&destination);
        let is_open = self.open_peers.contains(&peer);
        if is_open {
            let forward = Forward { floor: self.state.streams.end(id), ..Forward::default() };
            let (handle, request) =
                (self.outbox_series(&destination), Some(Request::Forward(forward.into())));
            let body = Body::ToHome(ToHome { handle, request, ..ToHome::default() });
            self.after_commit(Effect::Send(peer, body));
        }
        is_open
    }

    pub(crate) fn drain_outbox(&mut self, id: u32, out: &mut dyn Output) -> Result<(), StoreError> {
        let Some(destination) = self.queue(id).pattern.literal().cloned() else { return Ok(()) };
        let Some(floor) = self.queue(id).backlog.live.first(EVERYTHING) else { return Ok(()) };
        self.mark(id, self.state.streams.end(id), 0);
        let series = self.outbox_series(&destination);
        self.outboxes.insert(series, id);
        let peer = self.policy.home_of(&destination);
        let fence = self.fence(&destination).unwrap_or(u64::MAX);
        let sending = &mut self.queue(id).desk.sending;
        if sending.peer != peer {
            *sending = Sending { peer, ..Sending::default() };
        }
        while self.open_peers.contains(&peer) {
            let (now_ms, queue) = (self.now_ms, self.queue(id));
            let sending = &queue.desk.sending;
            let next = sending.sent_below();
            let run = queue.backlog.live.first_run(next..queue.desk.safe_below.min(fence), MAX_RUN);
            let open =
                sending.bytes < WINDOW_BYTES && sending.unconfirmed.len() < MAX_UNCONFIRMED_BATCHES;
            // The other home takes what follows a skip only once it is the floor.
            let follows = |run: &Span| run.start == next || sending.unconfirmed.is_empty();
            let Some(run) = run.filter(|run| open && follows(run)) else { break };
            if now_ms < sending.resume_ms || !out.has_room(peer) {
                let due_ms = sending.resume_ms.max(now_ms + RECHECK_MS);
                self.timers.advance(Timer::Queue(id), due_ms);
                break;
            }
            let (parcel, run) = self.read(id, run)?;
            let forward = Forward {
                batch: Some(parcel.batch(&run)),
                first_sequence: run.start,
                floor,
                only_for: parcel.record.only_for.clone(),
                only_pattern: parcel.record.only_pattern.clone(),
                account: parcel.record.account.clone(),
            };
            out.send(
                peer,
                Body::ToHome(ToHome {
                    handle: series,
                    request: Some(Request::Forward(forward.into())),
                    ..ToHome::default()
                }),
            );
            let (sending, bytes) = (&mut self.queue(id).desk.sending, parcel.bytes(&run));
            sending.bytes += bytes;
            sending.unconfirmed.push_back((run, bytes));
        }
        Ok(())
    }

    pub(crate) fn forwarded(&mut self, route: Route, forwarded: Forwarded) {
        let Some(&id) = self.outboxes.get(&route.handle) else { return };
        if self.queue(id).desk.sending.peer != route.peer {
            return;
        }
        let taken = |(span, _): &mut (Span, u64)| span.end <= forwarded.next_sequence;
        while let Some((span, bytes)) = self.queue(id).desk.sending.unconfirmed.pop_front_if(taken)
        {
            self.queue(id).desk.sending.bytes -= bytes;
            self.remove(id, &span, bytes);
        }
        if forwarded.retry {
            let resume_ms = self.now_ms + RETRY_MS;
            self.queue(id).desk.sending =
                Sending { peer: route.peer, resume_ms, ..Sending::default() };
        }
        if self.queue(id).backlog.live.is_empty() {
            self.outboxes.remove(&route.handle);
        }
        self.stirred.insert(id);
    }
}
