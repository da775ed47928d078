//! Moving destinations between homes. The log, not the plan, says which a home may serve.
//!
//! While a move is being prepared, each source copies to its targets and serves on. Once it can no
//! longer be called off, the source logs that, stops, and sends the rest and then its release. The
//! target serves when it has logged the release, and the source then drops its copy.
//!
//! A durable subscription whose topics part or come together is divided: the source sends each
//! target its share, which the target merges into its own part, and then sweeps that out.

mod aliases;
mod arrival;
mod closing;
mod copy;
mod dedup_records;
mod departure;
mod merge;
mod ownership;
mod sweep;

use std::collections::VecDeque;

use spanmq_api::{
    Destination,
    internal::v1::{
        Handover, Holdings, Ownership, QueueCreated, QueueRole, Stranded, envelope::Body,
    },
};
use spanmq_store::StoreResult;

use self::{
    arrival::Arrivals, closing::Closing, copy::bound_for, departure::Departures,
    ownership::OwnershipLog, sweep::Sweeps,
};
pub use self::{copy::scan_pause_ms, merge::merge_displaced};
use crate::{
    context::Context,
    delivery::{Delivery, TRACED_BYTES},
    effects::{Effect, Output},
    outbox,
    placement::{check_serves, is_pending, note_bound_for},
    policy::Policy,
    prefetch::Prefetch,
    queues, recount,
    state::Queue,
    surveys,
    trace_step::TraceStep,
};

/// How many stranded queues the operator is given by name.
const MAX_EXAMPLES: usize = 3;

/// This home's part in moves, as a source and as a target.
#[derive(Default)]
pub struct Moves {
    /// Whether the log has been brought in line with the policy.
    pub follows_plan: bool,
    pub closing: Closing,
    ownership: OwnershipLog,
    departures: Departures,
    arrivals: Arrivals,
    sweeps: Sweeps,
    /// What other homes have sent, while the first of it waits for the log to read what it needs.
    waiting: VecDeque<(u32, Body)>,
    has_fetched: bool,
}

impl Moves {
    pub fn opened(&mut self, peer: u32) {
        self.ownership.untold.insert(peer);
    }

    pub fn closed(&mut self, peer: u32) {
        self.ownership.untold.remove(&peer);
        self.arrivals.sessions.remove(&peer);
        self.departures.closed(peer);
        self.waiting.retain(|(from, _)| *from != peer);
        self.has_fetched = false;
    }

    /// Brings the log and the queues in line with a new policy.
    pub fn follow_plan(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
        if std::mem::replace(&mut self.follows_plan, true) {
            return Ok(());
        }
        self.ownership.follow_plan(cx);
        if cx.policy.has_sites() {
            delivery.revoke_at_leaves(cx)?;
            surveys::revoke_at_leaves(cx);
        }
        self.closing.follow_plan(cx);
        arrival::discard_unwanted(cx);
        outbox::wake_all(cx);
        self.reassign(cx, delivery)
    }

    /// Stops the queues that this home may not serve, and starts those that it may.
    fn reassign(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
        // A relay is to know the new home before it hears that its consumer must go there.
        self.ownership.tell_news(cx);
        cx.divisions.clear();
        for id in cx.state.ids_where(|_| true) {
            note_bound_for(cx, id);
            let queue = &cx.state.queues[&id];
            let may_serve = match queue.role() {
                _ if queue.created.displaced => {
                    cx.merging.extend((queue.role() == QueueRole::Durable).then_some(id));
                    cx.dirty.insert(id);
                    continue;
                }
                _ if queue.is_arriving() => continue,
                QueueRole::Outbox => continue,
                QueueRole::Queue | QueueRole::Durable | QueueRole::Retained => {
                    check_serves(cx, &queue.pattern).is_ok()
                }
                // Delayed messages can go out from anywhere, until they are handed over.
                QueueRole::Schedule => {
                    let home = cx.policy.only_home_of(&queue.pattern);
                    !home.is_some_and(|home| is_pending(cx, cx.policy.me, home))
                }
            };
            match (may_serve, queue.is_served()) {
                (false, true) => delivery.queue(cx, id).stop_serving()?,
                (true, false) => {
                    delivery.queue(cx, id).start_serving()?;
                    surveys::announce(cx, id);
                }
                _ => {}
            }
            cx.dirty.extend(recount::is_obsolete(cx, &cx.state.queues[&id]).then_some(id));
        }
        queues::open_surveyed(cx);
        self.departures.plan(cx, &self.closing);
        Ok(())
    }

    pub fn advance(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        out: &mut dyn Output,
    ) -> StoreResult {
        self.finish_swept(cx, delivery)?;
        self.ownership.drop_passed_marks(cx);
        if self.closing.advance(cx) {
            self.departures.plan(cx, &self.closing);
        }
        self.ownership.tell_news(cx);
        self.departures.advance(cx, out)
    }

    /// Takes what another home sends of a move, and ignores the rest.
    pub fn handle(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        from: u32,
        body: Body,
    ) -> StoreResult {
        self.waiting.push_back((from, body));
        self.take_waiting(cx, delivery)
    }

    /// Takes what other homes have sent, in order, as far as that needs no wait for the disk.
    pub fn take_waiting(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
        while let Some((from, body)) = self.waiting.pop_front() {
            let (recall, reads) = match &body {
                Body::Transfer(it) => (
                    it.records.as_ref().map(|records| dedup_records::recall(cx, records)),
                    arrival::read_to_take_over(cx, from, it),
                ),
                Body::Transferred(it) if it.taken => {
                    (None, Prefetch::newest(&cx.state, &bound_for(cx, from)))
                }
                _ => Default::default(),
            };
            if !recall.unwrap_or_default().try_now(cx, reads, &mut self.has_fetched)? {
                self.waiting.push_front((from, body));
                break;
            }
            self.take(cx, delivery, from, body)?;
        }
        Ok(())
    }

    fn take(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        from: u32,
        body: Body,
    ) -> StoreResult {
        match body {
            Body::Transfer(transfer) => {
                let (answer, release) = self.arrivals.receive(cx, from, *transfer);
                if let Some(release) = release {
                    arrival::take_over(cx, &mut self.ownership, from, &release);
                    self.reassign(cx, delivery)?;
                }
                match answer.obstacle {
                    // A refusal must get through when the log does not move.
                    Some(_) => cx.effects.send(from, Body::Transferred(answer)),
                    None => cx.after_commit(Effect::Send(from, Body::Transferred(answer))),
                }
            }
            Body::Transferred(answer) if self.departures.take_answer(cx, from, &answer) => {
                self.sweeps.begin(cx, from);
                self.finish_swept(cx, delivery)?;
            }
            Body::HomeNews(news) if self.ownership.take_news(cx, from, &news) => {
                self.reassign(cx, delivery)?
            }
            _ => {}
        }
        Ok(())
    }

    /// Ends each handover whose target has taken over, once its shares have been swept out.
    fn finish_swept(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
        for target in self.sweeps.advance(cx, delivery)? {
            self.finish_handover(cx, delivery, target);
            sweep::delete_emptied(cx, delivery, target);
            self.reassign(cx, delivery)?;
        }
        Ok(())
    }

    /// Drops this home's copies of the queues that a target now serves.
    fn finish_handover(&mut self, cx: &mut Context, delivery: &mut Delivery, target: u32) {
        let mut budget = TRACED_BYTES;
        for (id, origins) in aliases::origins(cx, &bound_for(cx, target)) {
            delivery.queue(cx, id).trace_unheld(TraceStep::Moved, &mut budget);
            aliases::log(cx, &origins, 0);
            delivery.delete(cx, id);
        }
        let handover = Handover { source: cx.policy.me, target };
        self.ownership.change(cx, |it| it.pending.retain(|it| *it != handover));
    }

    /// Whether producers must wait, since a copy would otherwise never catch up with them.
    pub fn outruns_copy(&self, cx: &Context, destination: &Destination) -> bool {
        let target = cx.policy.next.as_ref().map(|next| next.to.home_of(destination));
        let session = target.and_then(|it| self.departures.by_target.get(&it)?.session.as_ref());
        session.is_some_and(|session| session.is_outrun(cx))
    }

    pub fn forget_old_aliases(&mut self, cx: &mut Context, delivery: &Delivery) {
        if aliases::forget_old(cx, delivery) {
            self.ownership.untold.extend(&cx.open_peers);
        }
    }

    /// What the operator is told of this home's part in a move.
    pub fn holdings(&self, cx: &Context) -> Option<Holdings> {
        let (policy, Ownership { pending, behind, .. }) = (&cx.policy, &cx.state.ownership);
        let is_over = pending.is_empty() && behind.is_empty() && self.is_logged(cx);
        let has_home = |queue: &Queue| {
            let mut homes = policy.homes_of(&queue.pattern).into_iter();
            homes.any(|home| home == policy.me || is_pending(cx, policy.me, home))
        };
        let is_stranded = |it: &Queue| policy.is_shut_out || it.is_stopped() && !has_home(it);
        let waits_for_outbox = policy.is_closing || !behind.is_empty();
        self.follows_plan.then(|| Holdings {
            finished: if is_over { policy.generation() } else { 0 },
            departing: self.departures.describe(cx),
            stranded: some_queues(cx, |it| it.has_content() && is_stranded(it)),
            spanning: None,
            drained: self.is_drained(cx),
            outbox_bytes: if waits_for_outbox { outbox::total_bytes(cx) } else { 0 },
            recount: Some(recount::report(cx, self.ownership.is_committed(cx))),
        })
    }

    pub fn is_at_rest(&self, cx: &Context) -> bool {
        let Policy { next, is_closing, homes, .. } = &cx.policy;
        let is_moving = next.is_some() || *is_closing || !homes.said.handovers.is_empty();
        let is_recounting = cx.policy.wanted_counts().is_some() || cx.seal.is_some();
        !is_moving && !is_recounting && self.follows_plan && self.is_logged(cx)
    }

    /// Whether all that this home has got or given is in its place in the log.
    fn is_logged(&self, cx: &Context) -> bool {
        self.ownership.is_committed(cx)
            && cx.merging.is_empty()
            && cx.log.committed() >= cx.merged_at
    }

    /// Whether a broker that is closing has passed on all that it must.
    fn is_drained(&self, cx: &Context) -> bool {
        let has_records = |home| self.departures.by_target.get(&home).is_some_and(|it| it.is_done);
        let has_any =
            || !cx.state.in_doubt.is_empty() || cx.state.all_queues().any(Queue::has_content);
        self.closing.successors(cx).is_some_and(|homes| homes.into_iter().all(has_records))
            && !(cx.policy.is_leaving && has_any())
    }
}

/// Counts the chosen queues, and gives a few of them.
fn some_queues(cx: &Context, chosen: impl Fn(&Queue) -> bool) -> Option<Stranded> {
    let mut all = cx.state.all_queues().filter(|queue| queue.is_named() && chosen(queue));
    let example = |it: &Queue| QueueCreated { selector: String::new(), ..it.created.clone() };
    let examples: Vec<_> = all.by_ref().take(MAX_EXAMPLES).map(example).collect();
    let count = (examples.len() + all.count()) as u64;
    (count > 0).then_some(Stranded { count, examples })
}
