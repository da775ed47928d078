//! Clients' sessions. Each lives with the queue that stands for its client's ID, and belongs to one
//! stream. When its connection has ended, the home publishes its will and lets it expire.

use bytes::BytesMut;
use spanmq_api::{
    CLAIM, Destination, Error, Kind, Reason,
    checks::invalid,
    internal::v1::{
        Declare, Done, Leave, Parting, QueueCreated, SavedSession, SessionChanged, SessionHead,
        record::Change, to_relay::Answer,
    },
    limits::MAX_SESSION_BYTES,
    packed,
    v1::{DeliveryBatch, OpenSession, Properties, Session, SessionChange, Settle, Settled},
};
use spanmq_store::StoreResult;

use crate::{
    access::series_of,
    batch::IndexedBatch,
    context::{Context, Timer},
    delivery::{Delivery, TRACED_BYTES},
    outbox,
    placement::serves,
    publishing::storing::Target,
    queues,
    request::{RequestResult, Route, superseded},
    state::entry_bytes,
};

/// A connection lasts this long after its stream has vanished, since a sidecar may be finding
/// another broker.
const GRACE_MS: u64 = 5_000;
/// And this long after the home has started, since the bridges may be slow to come up.
const START_GRACE_MS: u64 = 15_000;
/// A vanished stream can have its session back for this long, whatever its expiry. Its durable
/// subscriptions last for longer, so it has then missed nothing.
const RETURN_MS: u64 = 55_000;
/// While memory is short, a session of this size grows no further.
const LARGE_BYTES: usize = 64 << 10;

fn log(cx: &mut Context, queue: u32, change: SavedSession) {
    cx.record(Change::Session(SessionChanged { queue, session: Some(change) }.into()));
}

fn log_head(cx: &mut Context, queue: u32, head: SessionHead) {
    log(cx, queue, SavedSession { head: Some(head), ..SavedSession::default() });
}

/// When a session ends and when its will is due, if its connection ended at this time.
fn deadlines_ms(head: &SessionHead, left_at_ms: u64) -> (u64, Option<u64>) {
    let Some(terms) = &head.terms else { return (left_at_ms, None) };
    let after = |ms: u64| left_at_ms.saturating_add(ms.min(terms.expiry_ms));
    (after(u64::MAX), terms.will.as_ref().map(|_| after(terms.will_delay_ms)))
}

/// Takes the declaration of a stream that asks for a session.
pub fn open(
    cx: &mut Context,
    delivery: &mut Delivery,
    route: Route,
    mut declare: Declare,
) -> RequestResult<()> {
    let to = declare.subscribe.get_or_insert_default();
    let mut asked = *to.session.take().unwrap_or_default();
    let is_claim = to.destination.strip_prefix("queue:").is_some_and(|it| it.starts_with(CLAIM));
    if !is_claim || asked.connection == 0 {
        return Err(invalid("a session needs a connection, and the queue of a client's ID").into());
    }
    let (id, _) = queues::subscribed(cx, to)?;
    let (old, owner) = (cx.queue(id).session().cloned(), delivery.owners().of(id));
    let (resumed, terms) = (asked.resumed, asked.terms.get_or_insert_default());
    let mut head = match old {
        Some(mut old) if old.connection == asked.connection => {
            if owner.is_some_and(|(_, generation)| to.generation < generation) {
                return Err(superseded().into());
            }
            // If it was away for longer than the grace, the will may have gone out.
            let kept = old.terms.get_or_insert_default();
            kept.will = kept.will.take().or(terms.will.take().filter(|_| old.left_at_ms > 0));
            old
        }
        Some(_) if resumed => return Err(superseded().into()),
        None if resumed => {
            return Err(Error::new(Reason::NotFound, "the session has ended at its home").into());
        }
        old => take_over(cx, delivery, old, asked)?,
    };
    head.left_at_ms = 0;
    let answer = Session { id: head.id, generation: head.generation, ..Session::default() };
    if cx.queue(id).session() != Some(&head) {
        log_head(cx, id, head);
    }
    delivery.detach(cx, route..=route);
    delivery.owners().remove(id).into_iter().for_each(|earlier| cx.refuse(earlier, superseded()));
    delivery.owners().insert(id, route, to.generation);
    cx.timers.remove(Timer::Session(id));
    cx.queue(id).unused_since_ms = None;
    if let Some(saved) = cx.queue(id).created.session.as_ref().filter(|_| !resumed) {
        let entries = saved.entries.clone();
        cx.answer(route, Answer::Session(Session { entries, ..answer }));
    }
    cx.answer(route, Answer::Done(Done {}));
    Ok(())
}

/// Ends the old connection, if that still lasts, and gives the session as the new one has it.
fn take_over(
    cx: &mut Context,
    delivery: &mut Delivery,
    old: Option<SessionHead>,
    OpenSession { connection, starts_anew, terms, account, .. }: OpenSession,
) -> StoreResult<SessionHead> {
    let (old, wall_ms) = (old.unwrap_or_default(), cx.wall_ms());
    let left_at_ms = if old.left_at_ms == 0 { wall_ms } else { old.left_at_ms.min(wall_ms) };
    let (ends_ms, will_ms) = deadlines_ms(&old, left_at_ms);
    let has_ended = starts_anew || ends_ms <= wall_ms;
    if will_ms.is_some_and(|ms| has_ended || ms <= wall_ms) {
        publish_will(cx, delivery, &old)?;
    }
    let (id, generation) =
        (if has_ended { connection } else { old.id }, old.generation.saturating_add(1));
    Ok(SessionHead { id, generation, connection, terms, account, left_at_ms: 0 })
}

/// Takes a settle of the stream that has a queue's session.
pub fn settle(
    cx: &mut Context,
    delivery: &mut Delivery,
    (route, queue): (Route, u32),
    settle: Settle,
) -> RequestResult {
    // The relay forgets a stream that is refused, and sends no leave.
    let changed = settle.session.map_or(Ok(()), |it| change(cx, queue, *it));
    changed.inspect_err(|_| delivery.detach(cx, route..=route))?;
    Ok(Answer::Settled(Settled { id: settle.id, stale: 0 }))
}

fn change(
    cx: &mut Context,
    id: u32,
    SessionChange { entries, terms }: SessionChange,
) -> Result<(), Error> {
    let queue = &cx.state.queues[&id];
    let Some(saved) = &queue.created.session else { return Ok(()) };
    let replaced = entries.keys().filter_map(|key| saved.entries.get(key)).map(entry_bytes);
    let added = entries.values().map(entry_bytes).sum::<usize>().saturating_sub(replaced.sum());
    let bytes = if added == 0 { 0 } else { queue.session_bytes + added };
    if bytes > MAX_SESSION_BYTES {
        return Err(
            cx.limit_reached(&format!("keeps at most {MAX_SESSION_BYTES} bytes of a session"))
        );
    } else if bytes > LARGE_BYTES && !cx.memory.has_room_for_queues {
        return Err(cx.out_of_memory("a larger session"));
    }
    let head = terms
        .zip(saved.head.clone())
        .map(|(terms, head)| SessionHead { terms: Some(terms), ..head });
    log(cx, id, SavedSession { head, entries });
    Ok(())
}

/// A quit ends a session's connection at once.
pub fn leave(cx: &mut Context, delivery: &mut Delivery, route: Route, leave: &Leave) {
    let queue = delivery.owners().queue_at(route);
    delivery.owners().detach(cx, route..=route);
    if let Some(id) = queue.filter(|_| leave.parting() == Parting::Quit)
        && let Some(head) = cx.queue(id).session().cloned()
    {
        log_head(cx, id, SessionHead { left_at_ms: cx.wall_ms().max(1), ..head });
    }
}

/// Does what is due for a queue's session, if it has one. False if that has ended, with the queue.
pub fn advance(cx: &mut Context, delivery: &mut Delivery, id: u32) -> StoreResult<bool> {
    let queue = &cx.state.queues[&id];
    let Some(mut head) = queue.session().filter(|_| delivery.attached(queue) == 0).cloned() else {
        return Ok(true);
    };
    let wall_ms = cx.wall_ms().max(1);
    if head.left_at_ms == 0 {
        let gone_ms = (queue.used_at_ms + GRACE_MS).max(cx.started_at_ms + START_GRACE_MS);
        if cx.now_ms < gone_ms {
            cx.timers.set(Timer::Session(id), gone_ms);
            return Ok(true);
        }
        head.left_at_ms = wall_ms;
        let queue = cx.queue(id);
        queue.unused_since_ms = Some(queue.used_at_ms);
    }
    let (ends_ms, mut will_ms) = deadlines_ms(&head, head.left_at_ms);
    if will_ms.take_if(|ms| *ms <= wall_ms).is_some() {
        publish_will(cx, delivery, &head)?;
        head.terms.iter_mut().for_each(|terms| terms.will = None);
    }
    let return_ms = cx.queue(id).unused_since_ms.map_or(0, |ms| ms + RETURN_MS);
    let ends_ms = ends_ms.max(wall_ms + return_ms.saturating_sub(cx.now_ms));
    if ends_ms <= wall_ms {
        delivery.delete_with_messages(cx, id, &mut { TRACED_BYTES })?;
        return Ok(false);
    }
    if cx.queue(id).session() != Some(&head) {
        log_head(cx, id, head);
    }
    let wait_ms = (will_ms.unwrap_or(ends_ms) - wall_ms).min(u32::MAX.into());
    cx.timers.set(Timer::Session(id), cx.now_ms + wait_ms);
    Ok(true)
}

/// Stores a will at once where it can, so that it comes before what the client's next connection
/// publishes. Otherwise the outbox takes it to its home.
fn publish_will(cx: &mut Context, delivery: &mut Delivery, head: &SessionHead) -> StoreResult {
    let Some(batch) = will_of(cx, head) else { return Ok(()) };
    let (to, span) = (&batch.destination, batch.span());
    if to.kind() == Kind::Topic
        && serves(cx, to)
        && outbox::waiting(cx, to).is_none()
        && let Ok(target) = Target::new(cx, &batch, false)
        && target.first_too_large(cx, span.clone()).is_none()
        && target.first_without_room(cx, span.clone()).is_none()
    {
        return target.store(cx, delivery, span).map(drop);
    }
    outbox::enqueue(cx, &batch);
    Ok(())
}

/// `None` if there is none, or its account may no longer publish it.
fn will_of(cx: &Context, head: &SessionHead) -> Option<IndexedBatch> {
    let will = head.terms.as_ref()?.will.as_deref()?.clone();
    let (to, published_at_ms): (Destination, _) = (will.destination.parse().ok()?, cx.wall_ms());
    cx.grants_of(&head.account).ok()?.map_or(Ok(()), |grants| grants.check_publish(&to)).ok()?;
    let mut packed = BytesMut::new();
    packed::push(
        &mut packed,
        &Properties { headers: will.headers, options: will.options },
        &will.body,
    );
    let batch = DeliveryBatch {
        destination: to.to_string(),
        series: series_of(&to, "will", &format!("{:x}/{published_at_ms}", head.connection)),
        first_sequence: 1,
        packed: packed.freeze(),
        published_at_ms,
        ..DeliveryBatch::default()
    };
    Some(IndexedBatch::from_delivery(batch, 0)?.sent_by(&head.account))
}

/// Gives a queue the session and the keepers that a backup has for it, unless it has its own. The
/// session's connection counts as having ended, and leaves no will.
pub fn restore(cx: &mut Context, queue: u32, saved: &QueueCreated) {
    for keeper in saved.keepers.values() {
        if !cx.queue(queue).created.keepers.contains_key(&keeper.id) {
            queues::log_keeper(cx, queue, *keeper, false);
        }
    }
    if let Some(mut session) = saved.session.clone().filter(|_| cx.queue(queue).session().is_none())
    {
        let head = session.head.get_or_insert_default();
        head.left_at_ms = cx.wall_ms().max(1);
        head.terms.iter_mut().for_each(|terms| terms.will = None);
        log(cx, queue, *session);
        cx.dirty.insert(queue);
    }
}
