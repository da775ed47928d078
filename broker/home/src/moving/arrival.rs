//! A target's side of a handover. What it is sent has no name, and is not served, until the
//! source's release has come.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{
    Arrived, Handover, Messages, OutboxMark, Provenance, QueueCreated, QueueRole, QueueState,
    Release, Transfer, Transferred, envelope::Body, record::Change,
};
use spanmq_store::{Room, StoreError};

use crate::{
    Home, RECHECK_MS, Timer, WORK_PER_FLUSH,
    effects::Effect,
    offsets::{EVERYTHING, length, possible},
    parcel::Parcel,
    state::{MAX_RUN, Queue},
};

/// Why a session ends.
enum Hitch {
    /// The source may try again. The text is for a person, if one is needed.
    Later(String),
    /// What has been copied does not fit what the source now sends, as after it lost its store.
    Mismatch,
}

impl Home {
    pub(crate) fn take_transfer(
        &mut self,
        source: u32,
        transfer: Transfer,
    ) -> Result<(), StoreError> {
        let mut answer = Transferred { session: transfer.session, ..Transferred::default() };
        let (generation, release) = (transfer.generation, transfer.release.clone());
        let is_over = generation > 0
            && generation <= self.policy.generation()
            && !self.is_pending(source, self.policy.me);
        if is_over {
            answer.taken = generation == self.policy.generation();
            answer.obstacle = (!answer.taken).then(String::new);
        } else if let Err(hitch) = self.stage(source, transfer, &mut answer) {
            self.moves.sessions.remove(&source);
            answer.obstacle = Some(match hitch {
                Hitch::Later(why) => why,
                Hitch::Mismatch => {
                    self.discard_arrivals(|from| from.broker == source);
                    String::new()
                }
            });
        } else if let Some(release) = release {
            if generation > 0 {
                self.take_over_from(source, &release)?;
            }
            answer.taken = true;
        }
        let is_refusal = answer.obstacle.is_some();
        match Body::Transferred(answer) {
            // It must get through when the log does not move.
            body if is_refusal => self.effects.send(source, body),
            body => self.after_commit(Effect::Send(source, body)),
        }
        Ok(())
    }

    fn arrivals_from(&self, source: u32) -> Vec<u32> {
        self.state.arriving.range((source, 0)..=(source, u32::MAX)).map(|(_, id)| *id).collect()
    }

    fn stage(
        &mut self,
        source: u32,
        transfer: Transfer,
        answer: &mut Transferred,
    ) -> Result<(), Hitch> {
        let (generation, me) = (transfer.generation, self.policy.me);
        let is_switching = generation == self.policy.generation();
        let is_next = self.policy.next.as_ref().is_some_and(|next| {
            next.said.generation == generation
                && next.said.handovers.contains(&Handover { source, target: me })
                && transfer.release.is_none()
        });
        if transfer.begins {
            self.moves.sessions.insert(source, transfer.session);
        }
        let is_expected = generation == 0 || is_switching || is_next;
        if !is_expected || self.moves.sessions.get(&source) != Some(&transfer.session) {
            return Err(Hitch::Later(String::new()));
        }
        if transfer.begins && generation > 0 {
            self.discard_arrivals(|from| from.broker == source && from.generation != generation);
            for id in self.arrivals_from(source) {
                let queue = self.queue(id);
                queue.desk.custody = None;
                let (stream, from) = (queue.stream(), queue.created.provenance.unwrap_or_default());
                answer.copied.insert(from.stream, self.state.streams.end(stream));
            }
        }
        // Once the source has stopped, the destinations are served nowhere until the rest is here.
        if !is_switching && self.log.room(transfer.bytes_left) == Room::Full {
            return Err(Hitch::Later(format!(
                "broker {} has too little room on its disk",
                self.name()
            )));
        }
        self.stage_queues((generation, source), transfer.created, is_switching)?;
        transfer.messages.into_iter().try_for_each(|it| self.stage_messages(source, it))?;
        transfer.states.into_iter().try_for_each(|it| self.stage_state(source, it))?;
        self.take_records(transfer.records.unwrap_or_default());
        Ok(())
    }

    fn stage_queues(
        &mut self,
        (generation, broker): (u64, u32),
        all: Vec<QueueCreated>,
        is_switching: bool,
    ) -> Result<(), Hitch> {
        let mut streams = BTreeMap::new();
        if all.iter().any(|created| created.role() != QueueRole::Queue) {
            for queue in self.arrivals_from(broker).iter().map(|id| &self.state.queues[id]) {
                streams.insert(queue.created.provenance.unwrap_or_default().stream, queue.stream());
            }
        }
        for theirs in all {
            let from =
                Provenance { generation, broker, queue: theirs.queue, stream: theirs.stream };
            let mut created = QueueCreated { provenance: Some(from), displaced: false, ..theirs };
            if let Some(id) = self.state.arriving.get(&(broker, from.queue)) {
                let known = &self.state.queues[id].created;
                (created.queue, created.stream) = (known.queue, known.stream);
                if created != *known {
                    return Err(Hitch::Mismatch);
                }
                continue;
            }
            if !is_switching {
                self.check_queue_limit().map_err(|error| Hitch::Later(error.message().into()))?;
            }
            created.queue = self.state.unused_queue_number();
            created.stream = match created.role() {
                QueueRole::Queue => 0,
                QueueRole::Outbox => return Err(Hitch::Mismatch),
                QueueRole::Durable | QueueRole::Schedule => {
                    *streams.entry(from.stream).or_insert(created.queue)
                }
            };
            Queue::new(created.clone()).map_err(|_| Hitch::Mismatch)?;
            self.record(Change::Created(created));
        }
        Ok(())
    }

    fn arrival(&self, source: u32, theirs: u32) -> Result<u32, Hitch> {
        self.state.arriving.get(&(source, theirs)).copied().ok_or(Hitch::Mismatch)
    }

    fn stage_messages(&mut self, source: u32, mut messages: Messages) -> Result<(), Hitch> {
        for id in &mut messages.queues {
            *id = self.arrival(source, *id)?;
        }
        let mut streams = messages.queues.iter().map(|id| self.state.queues[id].stream());
        messages.stream = streams.next().ok_or(Hitch::Mismatch)?;
        let span = Parcel::new(messages.clone(), None).ok_or(Hitch::Mismatch)?.span();
        if span.start < self.state.streams.end(messages.stream)
            || possible(span.end).is_err()
            || streams.any(|stream| stream != messages.stream)
        {
            return Err(Hitch::Mismatch);
        }
        self.record(Change::Messages(messages));
        Ok(())
    }

    fn stage_state(&mut self, source: u32, state: QueueState) -> Result<(), Hitch> {
        let mut saved = state.saved.unwrap_or_default();
        let queue = self.arrival(source, saved.created.map_or(0, |created| created.queue))?;
        saved.created = Some(QueueCreated { queue, ..QueueCreated::default() });
        self.state.check_restated(&saved).map_err(|_| Hitch::Mismatch)?;
        possible(state.custody.as_ref().map_or(0, |it| it.next_offset))
            .map_err(|_| Hitch::Mismatch)?;
        self.record(Change::Restated(saved.into()));
        self.queue(queue).desk.custody = state.custody.map(Box::new);
        Ok(())
    }

    fn take_over_from(&mut self, source: u32, release: &Release) -> Result<(), StoreError> {
        for id in self.arrivals_from(source) {
            let Some(custody) = self.queue(id).desk.custody.as_mut() else {
                // It was deleted at the source after it was copied.
                self.record(Change::Deleted(id));
                continue;
            };
            let (aliases, next_offset) =
                (std::mem::take(&mut custody.aliases), custody.next_offset);
            let (role, pattern, durable) = self.queue(id).name();
            let displaced =
                self.state.find(role, &pattern, &durable).is_some_and(|it| self.is_served(it));
            self.record(Change::Arrived(Arrived { queue: id, next_offset, displaced }));
            if !displaced {
                self.log_aliases(&aliases, id);
            }
        }
        let fence = |destination: &String| {
            let outbox = destination.parse().ok().and_then(|to| self.outbox_for(&to));
            let offset = outbox.map_or(0, |outbox| outbox.backlog.live.end());
            OutboxMark { destination: destination.clone(), offset, broker: source }
        };
        let fences: Vec<_> = release.behind.iter().map(fence).collect();
        let handover = Handover { source, target: self.policy.me };
        self.own(|ownership| {
            ownership.pending.retain(|it| *it != handover);
            ownership.fences.extend(fences);
            ownership.fences.sort_by(|a, b| a.destination.cmp(&b.destination));
        });
        self.moves.sessions.remove(&source);
        self.reassign()
    }

    fn discard_arrivals(&mut self, chosen: impl Fn(&Provenance) -> bool) {
        for id in self.state.arriving.values().copied().collect::<Vec<_>>() {
            if self.queue(id).created.provenance.as_ref().is_some_and(&chosen) {
                self.record(Change::Deleted(id));
            }
        }
    }

    /// Drops the copies of a move that was called off, or that has gone on without their source.
    pub(super) fn discard_unwanted_arrivals(&mut self) {
        let (policy, pending) = (self.policy.clone(), self.state.ownership.pending.clone());
        self.discard_arrivals(|from| {
            let handover = Handover { source: from.broker, target: policy.me };
            match policy.next.as_ref().filter(|next| next.said.generation == from.generation) {
                Some(next) => !next.said.handovers.contains(&handover),
                None if from.generation == policy.generation() => !pending.contains(&handover),
                // A move's generation is the epoch of its first plan, so an older one knows nothing.
                None => from.generation <= policy.epoch.max(policy.generation()),
            }
        });
    }

    /// Passes the messages of a queue that was stranded to the one that has its name.
    pub(crate) fn merge_displaced(&mut self, id: u32) -> Result<(), StoreError> {
        let (role, pattern, durable) = self.queue(id).name();
        let created = self.queue(id).created.clone();
        let selector = (created.selector.as_str(), created.selector_version);
        let mut work = 0;
        while let Some(run) = self.queue(id).backlog.live.first_run(EVERYTHING, MAX_RUN) {
            if work >= WORK_PER_FLUSH || self.log.room(0) != Room::Enough {
                self.timers.advance(Timer::Queue(id), self.now_ms + RECHECK_MS);
                return Ok(());
            }
            let heir = self.state.find(role, &pattern, &durable);
            let heir = heir.unwrap_or_else(|| self.create(role, &pattern, &durable, selector));
            let (parcel, run) = self.read(id, run)?;
            self.log_again(heir, parcel.part(&run));
            self.remove(id, &run, parcel.bytes(&run));
            work += length(&run);
        }
        self.record(Change::Deleted(id));
        Ok(())
    }
}
