//! Reads a home's queues out in parts while it serves, and adds such parts to them.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use spanmq_api::{
    Destination, Error, Kind, Lease, Pattern, Reason,
    checks::{check_label, invalid, stored_name, stored_selector},
    internal::v1::{
        BackupCursor, BackupPart, Messages, QueueCreated, QueueRole, Restore, SeriesTaken,
        to_relay::Answer,
    },
    limits::{MAX_BODY_BYTES, MAX_HEADER_BYTES},
    packed,
    v1::{BackUpRequest, BackUpResponse, BackUpStep},
    without_owner,
};
use spanmq_store::{FileLog, Room};

use super::commands::MAX_ANSWER_BYTES;
use crate::{
    access::{Account, digest},
    batch::IndexedBatch,
    context::{Context, Timer},
    messages,
    offsets::length,
    placement::{check_serves, is_sealed},
    prefetch::Prefetch,
    publishing::resends,
    queues,
    request::{RequestError, RequestResult},
    retained, sessions,
    state::{MAX_RUN, Queue, State},
    upkeep::UPKEEP_MS,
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
        QueueRole::Retained => pattern.kind() == Kind::Topic && created.selector.is_empty(),
    };
    for messages in &part.messages {
        check_label("durable name", without_owner(&messages.only_for))?;
        let batch = IndexedBatch::new(messages.clone(), None).ok_or_else(damaged)?;
        // A dead letter's headers are a little over what a producer may send.
        let fits = packed::items(&messages.packed).all(|item| {
            item.body.len() <= MAX_BODY_BYTES
                && item.properties.len() <= 2 * MAX_HEADER_BYTES
                && item.decode_properties().is_ok()
        });
        let has_owner = messages.account.is_empty() || Account::new(&messages.account).is_some();
        let is_private = created.role() == QueueRole::Durable && batch.destination.is_private();
        let is_astray = batch.destination.partition() != pattern.partition();
        if !fits || !has_owner || is_private || is_astray || !pattern.matches(&batch.destination) {
            return Err(damaged());
        }
    }
    let is_sound = is_sound && part.messages_before < 1 << 62;
    is_sound.then_some(part).ok_or_else(damaged)
}

fn is_wanted(queue: &Queue, request: &BackUpRequest) -> bool {
    let is_kind = (queue.role() == QueueRole::Outbox) == request.outboxes;
    is_kind && queue.has_content() && !queue.is_arriving()
}

/// The queues that a request is for, from a cursor's `queue` on, each after its own. Stores come
/// last and oldest first, so that a restore leaves each topic with the right last value.
fn wanted_from(
    state: &State,
    from: u32,
    request: &BackUpRequest,
) -> impl Iterator<Item = (u32, u32)> {
    let mut stores = Vec::from_iter(state.stores());
    stores.sort_by_key(|store| retained::age_rank(store));
    let others = state.queues.range(from..).map(|(id, queue)| (*id, &**queue));
    let stores = (Lease::MAX_QUEUE + 1..).zip(stores).filter(move |(place, _)| *place >= from);
    let all = others.filter(|(_, queue)| queue.retention.is_none()).chain(stores);
    all.filter(|(_, queue)| is_wanted(queue, request)).map(|(place, queue)| (place, queue.id()))
}

/// The messages of the next answer.
pub fn read_to_back_up(cx: &Context, request: &BackUpRequest) -> Prefetch {
    let mut reads = Prefetch::default();
    if request.step() == BackUpStep::Read
        && let Ok(at) = BackupCursor::decode(request.cursor.clone())
    {
        let state = cx.snapshots.state_of(&request.snapshot).unwrap_or(&cx.state);
        for (place, id) in wanted_from(state, at.queue, request) {
            let Some(left @ 1..) = MAX_ANSWER_BYTES.checked_sub(reads.bytes) else { break };
            let first = if place == at.queue { at.next_offset } else { 0 };
            reads.add(state, id, first..u64::MAX, left);
            if reads.is_full() {
                break;
            }
        }
    }
    reads
}

/// Reads the next parts out of a home's own state, or out of a snapshot's. The answer ends early
/// where the next message is not at hand.
fn read(
    state: &mut State,
    (log, broker): (&mut FileLog, u32),
    request: &BackUpRequest,
    response: &mut BackUpResponse,
) -> RequestResult<()> {
    let cursor = BackupCursor::decode(request.cursor.clone());
    let mut at = cursor.map_err(|_| invalid("the cursor is not from a backup"))?;
    let mut room = MAX_ANSWER_BYTES;
    loop {
        let Some((place, id)) = wanted_from(state, at.queue, request).next() else { break };
        let queue = &state.queues[&id];
        if place != at.queue || at.end_offset == 0 {
            // What comes later is left out, or a busy queue would never be finished.
            let end_offset = queue.backlog.live.end().max(1);
            at = BackupCursor { queue: place, end_offset, ..BackupCursor::default() };
            match queue.pattern.partition() {
                Some(_) => response.partitioned.push(queue.pattern.whole().to_string()),
                None => response.queues += 1,
            }
        }
        let created = QueueCreated { stream: 0, displaced: false, ..queue.created.clone() };
        room = room.saturating_sub(created.encoded_len() as u64);
        let (messages_before, mut messages) = (at.messages_before, Vec::new());
        loop {
            let Some(run) = queue.backlog.live.first_run(at.next_offset..at.end_offset, MAX_RUN)
            else {
                at = BackupCursor { queue: place + 1, ..BackupCursor::default() };
                break;
            };
            if room == 0
                || response.messages > 0 && !state.streams.fetch(log, queue.stream(), run.start)
            {
                room = 0;
                break;
            }
            let (batch, run) = state.streams.read(log, queue.stream(), run)?;
            let part = Messages { stream: 0, first_offset: 0, ..batch.part(&run) };
            room = room.saturating_sub(part.encoded_len() as u64);
            messages.push(part);
            at.next_offset = run.end;
            at.messages_before = at.messages_before.saturating_add(length(&run));
            response.messages += length(&run);
            response.bytes += batch.bytes(&run);
        }
        let part = BackupPart { created: Some(created), broker, messages_before, messages };
        response.parts.push(part.encode_to_vec().into());
        if room == 0 {
            response.cursor = at.encode_to_vec().into();
            break;
        }
    }
    Ok(())
}

pub fn begin(cx: &mut Context, snapshot: &str) -> Result<(), Error> {
    let begun = cx.snapshots.begin(snapshot, &cx.state, cx.now_ms);
    begun.map_err(|why| cx.unavailable(&format!("cannot take a snapshot: {why}")))
}

pub fn back_up(cx: &mut Context, request: &BackUpRequest) -> RequestResult {
    let (name, broker) = (request.snapshot.as_str(), cx.policy.me);
    let step = BackUpStep::try_from(request.step).map_err(|_| invalid("the step is unknown"))?;
    let mut response = BackUpResponse {
        generation: cx.policy.generation(),
        from_snapshot: !name.is_empty(),
        ..Default::default()
    };
    let needs_rest = step == BackUpStep::Begin || name.is_empty();
    match step {
        BackUpStep::Begin | BackUpStep::Seal | BackUpStep::Release if name.is_empty() => {
            return Err(invalid("this step needs a snapshot's name").into());
        }
        _ if needs_rest && !cx.state.ownership.pending.is_empty() => {
            return Err(cx.unavailable("is handing destinations over").into());
        }
        BackUpStep::Read if name.is_empty() => {
            read(&mut cx.state, (&mut cx.log, broker), request, &mut response)?
        }
        BackUpStep::Begin => begin(cx, name)?,
        BackUpStep::Seal => {
            let snapshot = cx.snapshots.get(name, cx.policy.name(broker), cx.now_ms)?;
            // A move before the seal shows in the generation. One after it does no harm.
            response.generation = *snapshot.sealed_in.get_or_insert(response.generation);
        }
        BackUpStep::Read => {
            let snapshot = cx.snapshots.get(name, cx.policy.name(broker), cx.now_ms)?;
            let unsealed = || invalid("a snapshot must be sealed before it is read");
            response.generation = snapshot.sealed_in.ok_or_else(unsealed)?;
            read(&mut snapshot.state, (&mut cx.log, broker), request, &mut response)?;
        }
        BackUpStep::Release => {
            cx.snapshots.release(name);
            cx.wake_in(Timer::Upkeep, UPKEEP_MS);
        }
    }
    Ok(Answer::BackedUp(response))
}

/// The series whose resend record says how much of a part's queue has been restored. A subscription
/// that has several homes has one for each topic, which moves with the topic, and one for none.
fn series_of(Restore { id, part }: &Restore, topic: Option<&str>) -> u64 {
    let (broker, created) = part.as_ref().map_or((0, None), |it| (it.broker, it.created.as_ref()));
    let queue = format!("{broker} {}", created.map_or(0, |it| it.queue));
    digest(&Vec::from_iter(["restore", id, &queue].into_iter().chain(topic))) as u64
}

/// Gives a part's messages the partitions that they have now. If its queue had another count,
/// those with no key go on together, to keep their order.
fn repartition(cx: &Context, request: &mut Restore) {
    let Some(BackupPart { created: Some(created), messages, .. }) = &mut request.part else {
        return;
    };
    let Ok(old) = created.pattern.parse::<Destination>() else { return };
    created.pattern = old.as_whole().into();
    if !cx.policy.is_current(&old) {
        let spread = old.partition().map_or(0, |it| it.index.into());
        let batches =
            std::mem::take(messages).into_iter().filter_map(|it| IndexedBatch::new(it, None));
        let parts = batches.flat_map(|batch| batch.partitioned(cx.policy.partitions(&old), spread));
        messages.extend(parts.map(|part| part.record));
    }
}

/// Whether a subscription has several homes, or a queue has partitions.
fn has_parts(cx: &Context, pattern: &Pattern) -> bool {
    cx.policy.only_home_of(pattern).is_none() || cx.policy.is_partitioned(pattern)
}

/// Those of a part's topics or partitions that are this home's, if they may have series of their
/// own. A subscription to a wildcard may have had several homes earlier in this restore.
fn own_topics(cx: &Context, request: &Restore) -> Option<BTreeSet<Destination>> {
    let part = request.part.as_ref()?;
    let pattern: Pattern = part.created.as_ref()?.pattern.parse().ok()?;
    let topics = part.messages.iter().flat_map(|it| Destination::from_bytes(&it.destination));
    let own = topics.filter(|topic| cx.policy.home_of(topic) == cx.policy.me);
    (pattern.literal().is_none() || has_parts(cx, &pattern)).then(|| own.collect())
}

/// Those that [`restore`] looks at.
pub fn all_series(cx: &Context, request: &Restore) -> Vec<u64> {
    let mut readdressed = request.clone();
    repartition(cx, &mut readdressed);
    let own = own_topics(cx, &readdressed);
    let topics = own.iter().flat_map(|own| own.iter().map(Destination::as_str).chain([""]));
    topics.map(Some).chain([None]).map(|topic| series_of(request, topic)).collect()
}

/// Adds a part that [`read_part`] has checked to its queue, once. Its series have been recalled.
pub fn restore(cx: &mut Context, mut request: Restore) -> RequestResult {
    repartition(cx, &mut request);
    let (series, progress) = (series_of(&request, None), series_of(&request, Some("")));
    let with_series = |topic: Destination| (series_of(&request, Some(topic.as_str())), topic);
    let own = own_topics(cx, &request).map(|own| Vec::from_iter(own.into_iter().map(with_series)));
    let BackupPart { created, messages_before, mut messages, .. } =
        request.part.unwrap_or_default();
    let created = created.unwrap_or_default();
    let pattern: Pattern = created.pattern.parse()?;
    let is_partitioned = cx.policy.is_partitioned(&pattern);
    match pattern.literal() {
        Some(queue) if is_sealed(cx, queue) => return Err(RequestError::Moving),
        Some(queue) if is_partitioned => {
            let own = cx.policy.parts_of(queue).into_iter().filter(|it| it.1 == cx.policy.me);
            let own = Vec::from_iter(own.map(|(name, _)| Pattern::from(name)));
            own.first().ok_or(RequestError::Moving)?;
            own.iter().try_for_each(|name| check_serves(cx, name))?;
        }
        _ => check_serves(cx, &pattern)?,
    }
    match cx.log.room(messages.iter().map(|it| it.packed.len() as u64).sum()) {
        Room::Full => return Err(cx.disk_full().into()),
        Room::Busy => return Err(cx.unavailable("is busy").into()),
        Room::Enough => {}
    }
    let open = |cx: &mut Context, name: &Pattern| match created.role() {
        QueueRole::Queue | QueueRole::Durable => {
            let selector = (created.selector.as_str(), created.selector_version);
            queues::open(cx, name, &created.durable, selector)
        }
        role => queues::find_or_create(cx, role, name),
    };
    // Each retained message goes to the store that its topic has now.
    let is_retained = created.role() == QueueRole::Retained;
    if is_retained && !created.is_on_request {
        cx.policy.retention.check(&pattern)?;
    }
    let whole = if is_partitioned || is_retained { None } else { Some(open(cx, &pattern)?) };
    let mut partitions = BTreeMap::new();
    for (_, name) in own.iter().flatten().filter(|_| is_partitioned) {
        partitions.insert(name.as_bytes().clone(), open(cx, &name.clone().into())?);
    }
    let taken = |cx: &Context, series| cx.state.series.get(series).map_or(0, |it| it.next_sequence);
    if taken(cx, series) > messages_before {
        return Ok(Answer::Affected(0));
    }
    let reached = taken(cx, series).max(own.as_ref().map_or(0, |_| taken(cx, progress)));
    if reached < messages_before {
        let message = format!("the parts of {pattern} must be restored in order");
        return Err(Error::new(Reason::OutOfSequence, message).into());
    }
    whole.into_iter().for_each(|queue| sessions::restore(cx, queue, &created));
    if created.is_paused && reached == 0 {
        let mut all = Vec::from_iter(whole);
        let parts = pattern.literal().filter(|_| is_partitioned).map(|it| cx.policy.parts_of(it));
        for (name, home) in parts.into_iter().flatten() {
            if home == cx.policy.me {
                all.push(open(cx, &name.into())?);
            }
        }
        all.into_iter().for_each(|queue| queues::set_paused(cx, queue, true));
    }
    let count = |all: &[Messages]| -> u64 {
        all.iter().map(|it| packed::items(&it.packed).count() as u64).sum()
    };
    let (end, mut advanced) = (messages_before + count(&messages), vec![series]);
    if let Some(mut own) = own {
        own.retain(|(series, _)| taken(cx, *series) <= messages_before);
        let topics = BTreeSet::from_iter(own.iter().map(|(_, topic)| topic.as_bytes()));
        messages.retain(|it| topics.contains(&it.destination));
        if has_parts(cx, &pattern) {
            advanced = own.iter().map(|(series, _)| *series).collect();
            advanced.extend((reached < end).then_some(progress));
        }
    }
    let mut restored = 0;
    for messages in messages {
        let added = count(std::slice::from_ref(&messages));
        if let Some(queue) = whole.or_else(|| partitions.get(&messages.destination).copied()) {
            messages::append_as_seen(cx, queue, messages);
        } else if is_retained
            && let topic = Destination::from_bytes(&messages.destination)?
            && let Some(store) = retained::store_for(cx, &topic).or_else(|| {
                created.is_on_request.then(|| retained::store_on_request(cx, &topic))?
            })
        {
            retained::append(cx, store, &[], messages);
        } else {
            continue;
        }
        restored += added;
    }
    advanced.into_iter().for_each(|series| resends::log(cx, series, end, SeriesTaken::default()));
    Ok(Answer::Affected(restored))
}
