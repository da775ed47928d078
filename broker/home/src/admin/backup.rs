//! Reads a home's queues out in parts while it serves, and adds such parts to them.

use prost::Message;
use spanmq_api::{
    Error, Kind, Pattern, Reason,
    checks::{check_label, invalid, stored_name, stored_selector},
    internal::v1::{
        BackupCursor, BackupPart, Messages, QueueCreated, QueueRole, Restore, SeriesTaken,
        record::Change, to_relay::Answer,
    },
    limits::{MAX_BODY_BYTES, MAX_HEADER_BYTES},
    packed,
    v1::{BackUpRequest, BackUpResponse, BackUpStep},
    without_owner,
};
use spanmq_store::{Room, StoreError};

use super::queues::MAX_ANSWER_BYTES;
use crate::{
    Fault, Home, Timer,
    access::{Account, digest},
    offsets::length,
    parcel::Parcel,
    state::{MAX_RUN, Queue, State},
    upkeep::TIDY_MS,
};

/// Checks a part that came from outside.
pub fn read_part(encoded: bytes::Bytes) -> Result<BackupPart, Error> {
    let damaged = || invalid("this is not a part of a backup");
    let part = BackupPart::decode(encoded).map_err(|_| damaged())?;
    let created = part.created.as_ref().ok_or_else(damaged)?;
    let pattern: Pattern = created.pattern.parse()?;
    stored_selector(created)?;
    let is_plain =
        pattern.literal().is_some() && created.durable.is_empty() && created.selector.is_empty();
    let is_sound = match QueueRole::try_from(created.role).map_err(|_| damaged())? {
        QueueRole::Durable => {
            stored_name(&created.pattern, &created.durable)?.kind() == Kind::Topic
        }
        QueueRole::Queue => is_plain && pattern.kind() == Kind::Queue,
        QueueRole::Schedule => is_plain && pattern.kind() == Kind::Topic,
        QueueRole::Outbox => is_plain,
    };
    for messages in &part.messages {
        check_label("durable name", without_owner(&messages.only_for))?;
        let parcel = Parcel::new(messages.clone(), None).ok_or_else(damaged)?;
        // A dead letter's headers are a little over what a producer may send.
        let fits = packed::items(&messages.packed).all(|item| {
            item.body.len() <= MAX_BODY_BYTES
                && item.properties.len() <= 2 * MAX_HEADER_BYTES
                && item.decode_properties().is_ok()
        });
        let has_owner = messages.account.is_empty() || Account::new(&messages.account).is_some();
        let is_private = created.role() == QueueRole::Durable && parcel.destination.is_private();
        if !fits || !has_owner || is_private || !pattern.matches(&parcel.destination) {
            return Err(damaged());
        }
    }
    let is_sound = is_sound && part.messages_before < 1 << 62;
    is_sound.then_some(part).ok_or_else(damaged)
}

/// Reads queues out of a home's own state, or out of a snapshot's.
struct Reader<'a> {
    state: &'a mut State,
    log: &'a spanmq_store::FileLog,
    broker: u32,
}

impl Reader<'_> {
    fn read(
        &mut self,
        request: &BackUpRequest,
        response: &mut BackUpResponse,
    ) -> Result<(), Fault> {
        let cursor = BackupCursor::decode(request.cursor.clone());
        let mut cursor = cursor.map_err(|_| invalid("the cursor is not from a backup"))?;
        let mut room = MAX_ANSWER_BYTES;
        let is_wanted = |queue: &Queue| {
            let is_kept = queue.role() == QueueRole::Durable || !queue.backlog.live.is_empty();
            is_kept
                && !queue.is_arriving()
                && (queue.role() == QueueRole::Outbox) == request.outboxes
        };
        while let Some((&id, queue)) =
            self.state.queues.range(cursor.queue..).find(|it| is_wanted(it.1))
        {
            if id != cursor.queue || cursor.end_offset == 0 {
                // What comes later is left out, or a busy queue would never be finished.
                let end_offset = queue.backlog.live.end().max(1);
                cursor = BackupCursor { queue: id, end_offset, ..BackupCursor::default() };
                response.queues += 1;
            }
            let before = cursor.messages_before;
            let (part, is_whole) = self.next_part(&mut cursor, &mut room)?;
            response.messages += cursor.messages_before - before;
            response.bytes += part.messages.iter().map(|it| it.packed.len() as u64).sum::<u64>();
            response.parts.push(part.encode_to_vec().into());
            if is_whole {
                cursor = BackupCursor { queue: id + 1, ..BackupCursor::default() };
            }
            if room == 0 {
                response.cursor = cursor.encode_to_vec().into();
                break;
            }
        }
        Ok(())
    }

    /// Says too whether it is the queue's last.
    fn next_part(
        &mut self,
        cursor: &mut BackupCursor,
        room: &mut u64,
    ) -> Result<(BackupPart, bool), StoreError> {
        let queue = &self.state.queues[&cursor.queue];
        let created = QueueCreated { stream: 0, displaced: false, ..queue.created.clone() };
        *room = room.saturating_sub(created.encoded_len() as u64);
        let mut part = BackupPart {
            created: Some(created),
            broker: self.broker,
            messages_before: cursor.messages_before,
            messages: Vec::new(),
        };
        while let Some(run) =
            queue.backlog.live.first_run(cursor.next_offset..cursor.end_offset, MAX_RUN)
        {
            if *room == 0 {
                return Ok((part, false));
            }
            let parcel = self.state.streams.parcel(self.log, queue.stream(), run.start)?;
            let run = run.start..run.end.min(parcel.span().end);
            let messages = Messages { stream: 0, first_offset: 0, ..parcel.part(&run) };
            *room = room.saturating_sub(messages.encoded_len() as u64);
            part.messages.push(messages);
            cursor.next_offset = run.end;
            cursor.messages_before = cursor.messages_before.saturating_add(length(&run));
        }
        Ok((part, true))
    }
}

impl Home {
    pub(crate) fn back_up(&mut self, request: &BackUpRequest) -> Result<Answer, Fault> {
        let (name, broker) = (request.snapshot.as_str(), self.policy.me);
        let step =
            BackUpStep::try_from(request.step).map_err(|_| invalid("the step is unknown"))?;
        let mut response = BackUpResponse {
            generation: self.policy.generation(),
            from_snapshot: !name.is_empty(),
            ..Default::default()
        };
        let at_rest = match self.state.ownership.pending.is_empty() {
            true => Ok(()),
            false => Err(self.unavailable("is handing destinations over")),
        };
        match step {
            BackUpStep::Read if name.is_empty() => {
                at_rest?;
                Reader { state: &mut self.state, log: &self.log, broker }
                    .read(request, &mut response)?;
            }
            _ if name.is_empty() => return Err(invalid("this step needs a snapshot's name").into()),
            BackUpStep::Begin => at_rest.and_then(|()| self.begin_snapshot(name))?,
            BackUpStep::Seal => {
                let snapshot = self.snapshots.get(name, self.policy.name(broker), self.now_ms)?;
                // A move before the seal shows in the generation. One after it does no harm.
                response.generation = *snapshot.sealed_in.get_or_insert(response.generation);
            }
            BackUpStep::Read => {
                let snapshot = self.snapshots.get(name, self.policy.name(broker), self.now_ms)?;
                let unsealed = || invalid("a snapshot must be sealed before it is read");
                response.generation = snapshot.sealed_in.ok_or_else(unsealed)?;
                Reader { state: &mut snapshot.state, log: &self.log, broker }
                    .read(request, &mut response)?;
            }
            BackUpStep::Release => {
                self.snapshots.release(name);
                self.timers.advance(Timer::Upkeep, self.now_ms + TIDY_MS);
            }
        }
        Ok(Answer::BackedUp(response))
    }

    /// For a part that [`read_part`] has checked.
    pub(crate) fn restore(&mut self, Restore { id, part }: Restore) -> Result<Answer, Fault> {
        let BackupPart { created, broker, messages_before, messages } = part.unwrap_or_default();
        let created = created.unwrap_or_default();
        let pattern: Pattern = created.pattern.parse()?;
        self.check_serves(&pattern)?;
        match self.log.room(messages.iter().map(|it| it.packed.len() as u64).sum()) {
            Room::Full => return Err(self.disk_full().into()),
            Room::Busy => return Err(self.unavailable("is busy").into()),
            Room::Enough => {}
        }
        let queue = match created.role() {
            QueueRole::Queue | QueueRole::Durable => {
                let selector = (created.selector.as_str(), created.selector_version);
                self.open_stored(&pattern, &created.durable, selector)?
            }
            role => self.find_or_create(role, &pattern)?,
        };
        let series = digest(&["restore", &id, &format!("{broker} {}", created.queue)]) as u64;
        let taken = self.state.series.get(series).map_or(0, |taken| taken.next_sequence);
        if taken > messages_before {
            return Ok(Answer::Affected(0));
        }
        if taken < messages_before {
            let message = format!("the parts of {pattern} must be restored in order");
            return Err(Error::new(Reason::OutOfSequence, message).into());
        }
        let count = messages.iter().map(|it| packed::items(&it.packed).count() as u64).sum::<u64>();
        messages.into_iter().for_each(|messages| self.log_again(queue, messages));
        let (next_sequence, uptime_ms) = (taken + count, self.state.uptime_ms);
        self.record(Change::Series(SeriesTaken {
            series,
            next_sequence,
            uptime_ms,
            ..SeriesTaken::default()
        }));
        Ok(Answer::Affected(count))
    }

    /// Adds messages to one queue. They may have been delivered before, and are marked so.
    pub(crate) fn log_again(&mut self, id: u32, messages: Messages) {
        let stream = self.queue(id).stream();
        let start = self.state.streams.end(stream);
        self.log_messages(&[id], messages);
        let (end, backlog) = (self.state.streams.end(stream), &mut self.queue(id).backlog);
        backlog.live_runs(start..end).into_iter().for_each(|run| backlog.seen.insert(run));
        self.mark(id, end, 0);
    }
}
