//! Gives a durable subscription retained messages: when it is made with a start, and when it is
//! wound back. It delivers nothing meanwhile, and a restart begins the work again.
//!
//! Messages in the subscription's own stream are only counted once more. After a move some are in
//! another. All are then copied to the end of its own, in order. Either way it gives up the
//! copies that it had elsewhere, as after a redrive or a restore, which it knows by their IDs.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Kind, Pattern,
    checks::{invalid, stored_name},
    internal::v1::{
        Cursor, Declare, Located, QueueRole, Regained, Rewinding, record::Change, to_relay::Answer,
    },
    v1::{RewindSubscriptionRequest, RewindSubscriptionResponse, Start, start::Point},
};
use spanmq_store::{Room, StoreResult};

use super::{
    by_id::ById,
    locate::{locate, unknown_id},
    scan::{Scan, Step},
};
use crate::{
    batch::IndexedBatch,
    context::{Context, RECHECK_MS, Timer},
    delivery::Delivery,
    disk_share, messages,
    offsets::{EVERYTHING, Offsets, Span, length, runs_by, saved_span},
    placement::{check_serves, is_changing_hands},
    queues,
    request::{RequestError, RequestResult, Route},
    state::MAX_RUN,
    work::{CLOSE_LOOK, STEP},
};

struct Job {
    scan: Scan,
    copies: bool,
    /// The offsets of what the subscription held, and those that have yet to be looked at.
    held: ById,
    unread: Span,
    /// The dead letters among them that have come back, and so may differ in size from the original.
    redriven: Offsets,
    /// What the scan has come past. After a restore, a store may have a message twice.
    met: ById,
    response: RewindSubscriptionResponse,
    caller: Option<Route>,
}

#[derive(Default)]
pub struct Rewinds(BTreeMap<u32, Job>);

/// Where a subscription starts at this home.
fn find_start(cx: &mut Context, pattern: &Pattern, start: &Start) -> RequestResult<Located> {
    check_serves(cx, pattern)?;
    // The caller's broker has checked this, by a newer plan.
    if !cx.policy.retention.retains_any(pattern) {
        return Err(RequestError::Moving);
    }
    if matches!(start.point, Some(Point::Snapshot(_))) {
        return Err(invalid("a durable subscription cannot start at a snapshot").into());
    }
    if matches!(start.point, Some(Point::AfterId(_))) && cx.policy.only_home_of(pattern).is_none() {
        let why =
            "has several homes, so a durable subscription to it starts at a time, not at an ID";
        return Err(invalid(format!("{pattern} {why}")).into());
    }
    locate(cx, pattern, start)
}

impl Rewinds {
    /// Goes on with those that a restart has cut short.
    pub fn start(&mut self, cx: &Context) {
        for queue in cx.state.all_queues() {
            self.0.extend(
                queue.rewinding.as_ref().map(|from| (queue.id(), Job::new(cx, queue.id(), from))),
            );
        }
    }

    /// Declares a consumer. A durable subscription that this makes begins at its start.
    pub fn declare(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        route: Route,
        it: Declare,
    ) -> RequestResult<()> {
        let with_start = it.subscribe.as_ref().and_then(|to| Some((to, to.start.as_ref()?)));
        let Some((to, start)) = with_start else { return delivery.declare(cx, route, it) };
        let (pattern, durable) = (stored_name(&to.destination, &to.durable)?, to.durable.clone());
        let mut located = Located::default();
        if pattern.kind() == Kind::Topic
            && cx.state.find(QueueRole::Durable, &pattern, &durable).is_none()
        {
            located = find_start(cx, &pattern, start)?;
            if located.is_id_unknown && !located.is_partial {
                return Err(unknown_id(&pattern, start).into());
            }
        }
        cx.answer(route, Answer::IsPartial(located.is_partial));
        let declared = delivery.declare(cx, route, it);
        if let Some((id, from)) =
            cx.state.find(QueueRole::Durable, &pattern, &durable).zip(located.cursor)
        {
            self.begin(cx, id, from);
        }
        declared
    }

    /// Winds a subscription back, and answers once that is done.
    pub fn rewind(
        &mut self,
        cx: &mut Context,
        route: Route,
        it: RewindSubscriptionRequest,
    ) -> RequestResult<()> {
        let id = queues::existing(cx, &it.destination, &it.durable)?;
        let (pattern, start) = (cx.queue(id).pattern.clone(), it.start.unwrap_or_default());
        if self.0.contains_key(&id) {
            // It is asked again, and so waits its turn.
            return Err(RequestError::Moving);
        }
        let located = find_start(cx, &pattern, &start)?;
        if located.is_id_unknown {
            return Err(unknown_id(&pattern, &start).into());
        }
        let job = self.begin(cx, id, located.cursor.unwrap_or_default());
        (job.caller, job.response.is_partial) = (Some(route), located.is_partial);
        Ok(())
    }

    fn begin(&mut self, cx: &mut Context, queue: u32, from: Cursor) -> &mut Job {
        let job = Job::new(cx, queue, &from);
        cx.record(Change::Rewinding(Rewinding { queue, from: Some(from) }));
        self.0.entry(queue).insert_entry(job).into_mut()
    }

    pub fn closed(&mut self, peer: u32) {
        self.0.values_mut().for_each(|job| _ = job.caller.take_if(|it| it.peer == peer));
    }

    /// Does a slice of each, while the turn lasts.
    pub fn advance(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
        for (id, mut job) in std::mem::take(&mut self.0) {
            let outcome = match cx.state.queues.get(&id) {
                None => Some(Err(invalid("the subscription was deleted meanwhile"))),
                Some(_) if cx.work.is_turn_over() => pause(cx, 0),
                Some(_) => job.advance(cx, delivery, id)?,
            };
            let Some(outcome) = outcome else {
                self.0.insert(id, job);
                continue;
            };
            if cx.state.queues.contains_key(&id) {
                cx.record(Change::Rewinding(Rewinding { queue: id, from: None }));
                delivery.queue(cx, id).order_afresh();
            }
            match (job.caller, outcome) {
                (Some(route), Ok(())) => cx.answer(route, Answer::Rewound(job.response)),
                (Some(route), Err(error)) => cx.refuse(route, error),
                (None, _) => {}
            }
        }
        Ok(())
    }
}

/// How a job has ended, unless it goes on later.
type Outcome = Option<Result<(), Error>>;

fn pause(cx: &mut Context, ms: u64) -> Outcome {
    cx.wake_in(Timer::Retention, ms);
    None
}

impl Job {
    fn new(cx: &Context, id: u32, from: &Cursor) -> Self {
        let queue = &cx.state.queues[&id];
        let mut scan = Scan::new(cx, queue.pattern.clone(), queue.selector.clone(), from);
        let is_apart = scan.sections.iter().any(|(section, at)| {
            let mut stores = section.stores.iter().map(|(id, _)| &cx.state.queues[id]);
            section.stream != queue.stream()
                && stores.any(|it| it.backlog.live.end() > at.next_offset)
        });
        // A handover that is under way would miss what is added behind it.
        let mut next = cx.policy.next.iter().map(|it| it.spread(&queue.pattern));
        let copies = is_apart
            || is_changing_hands(cx, &queue.pattern)
            || next.any(|it| !it.handovers.is_empty());
        scan.is_bounded = !copies;
        Self {
            scan,
            copies,
            held: ById::default(),
            // One that copies goes on to what is published meanwhile, which it then holds too.
            unread: 0..if copies { u64::MAX } else { queue.backlog.live.end() },
            redriven: Offsets::default(),
            met: ById::default(),
            response: Default::default(),
            caller: None,
        }
    }

    fn advance(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        id: u32,
    ) -> StoreResult<Outcome> {
        if cx.state.in_doubt.offsets(id).is_some() || cx.log.room(0) == Room::Busy {
            return Ok(pause(cx, RECHECK_MS));
        }
        delivery.queue(cx, id).take_back(EVERYTHING)?;
        cx.work.begin_slice();
        while cx.work.left() > 0 {
            if let Some(run) = cx.queue(id).backlog.live.first_run(self.unread.clone(), MAX_RUN) {
                if !messages::fetch(cx, id, run.start) {
                    return Ok(pause(cx, RECHECK_MS));
                }
                let (batch, run) = messages::read(cx, id, run)?;
                cx.work.add(CLOSE_LOOK + length(&run));
                self.held.add(&batch, &run, run.start);
                self.unread.start = run.end;
                if !batch.record.only_for.is_empty() {
                    self.redriven.insert(run);
                }
                continue;
            }
            match self.scan.step(cx)? {
                Step::Messages((batch, _), _) if !batch.is_for_durables() => {}
                Step::Messages((batch, run), _) => {
                    if self.copies
                        && (cx.log.room(batch.bytes(&run)) == Room::Full
                            || disk_share::is_exceeded_by(cx, &cx.state.queues[&id]))
                    {
                        return Ok(Some(Err(disk_share::refusal(cx, "the subscription"))));
                    }
                    for run in self.met.add(&batch, &run, batch.sequence(run.start)) {
                        self.response.rewound += self.give(cx, id, &batch, run)?;
                    }
                }
                Step::Passed(_) => {}
                Step::Gap(_) => self.response.is_partial = true,
                Step::WaitsForDisk => return Ok(pause(cx, RECHECK_MS)),
                Step::End => return Ok(Some(Ok(()))),
            }
        }
        Ok(pause(cx, 0))
    }

    /// Gives the subscription messages in place of its copies, and counts those that it did not have.
    fn give(
        &mut self,
        cx: &mut Context,
        id: u32,
        batch: &IndexedBatch,
        run: Span,
    ) -> StoreResult<u64> {
        let mut replaced = 0;
        for (part, held) in self.held.find(batch, &run) {
            if !self.copies && part == held {
                continue;
            }
            for old in cx.queue(id).backlog.live_runs(held.clone()) {
                let start = part.start + (old.start - held.start);
                let bytes = match self.redriven.first(old.clone()) {
                    Some(_) => stored_bytes(cx, id, old.clone())?,
                    None => batch.bytes(&(start..start + length(&old))),
                };
                messages::remove(cx, id, &old, bytes);
                cx.work.add(STEP);
                replaced += length(&old);
            }
        }
        if !self.copies {
            return Ok(regain(cx, id, batch, run).saturating_sub(replaced));
        }
        messages::append(cx, &[id], batch.part(&run));
        self.unread.start = cx.queue(id).backlog.live.end();
        cx.work.add(CLOSE_LOOK + length(&run));
        Ok(length(&run).saturating_sub(replaced))
    }
}

fn stored_bytes(cx: &mut Context, id: u32, mut rest: Span) -> StoreResult<u64> {
    let mut bytes = 0;
    while !rest.is_empty() {
        let (batch, run) = messages::read(cx, id, rest.clone())?;
        cx.work.add(CLOSE_LOOK);
        (bytes, rest.start) = (bytes + batch.bytes(&run), run.end);
    }
    Ok(bytes)
}

/// Has a subscription take the messages of its own stream that it lacks, and counts them.
fn regain(cx: &mut Context, queue: u32, batch: &IndexedBatch, span: Span) -> u64 {
    let lacking = Vec::from_iter(cx.queue(queue).backlog.live.gaps(span));
    let runs = lacking.iter().flat_map(|gap| runs_by(gap.clone(), |at| batch.info(at).priority));
    for (run, priority) in runs {
        let expires_ms =
            run.clone().map(|at| batch.info(at).expires_ms).min().filter(|ms| *ms < u64::MAX);
        let (span, bytes, priority) = (saved_span(&run), batch.bytes(&run), priority.into());
        cx.record(Change::Regained(Regained { queue, span, bytes, priority, expires_ms }));
        cx.work.add(STEP);
    }
    lacking.iter().map(length).sum()
}
