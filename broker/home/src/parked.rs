//! Calls that wait at their home: for the log to read what they need, for memory, or for a commit
//! across homes.

use std::collections::BTreeSet;

use spanmq_api::{
    internal::v1::to_home::Request,
    v1::{Action, BackUpStep, DeleteQueueRequest, PurgeQueueRequest},
};
use spanmq_store::StoreResult;

use crate::{
    admin::{backup, browse},
    archiving::recall::Recall,
    context::{Context, RECHECK_MS},
    delivery::Delivery,
    doubt::in_doubt_error,
    prefetch::Prefetch,
    publishing::commit,
    queues,
    request::Route,
    retention::locate::read_to_find,
    two_phase::{
        coordinator::Coordinator,
        participant::{has_prepared, names_prepared},
    },
};

const MAX_PARKED: usize = 16_384;
/// After this a call is told to come again, since its caller may have given up.
const PATIENCE_MS: u64 = 10_000;
/// How long a nack or a release waits for an abort that may be on its way. It can do without.
const ABORT_MS: u64 = 1_000;

pub struct Call {
    pub route: Route,
    pub request: Request,
    pub account: String,
    /// As in `ToHome`.
    pub for_part: Option<u64>,
    /// The log has been asked for what it needs.
    pub has_fetched: bool,
    pub since_ms: u64,
}

impl Call {
    /// Whether what it does depends on the outcome of a commit across homes.
    fn waits_for_commit(&self, cx: &mut Context, coordinator: &Coordinator) -> bool {
        match &self.request {
            Request::Transaction(it) => {
                coordinator.holds_up(self.route, it) || names_prepared(cx, &it.acknowledged)
            }
            Request::Prepare(it) => {
                names_prepared(cx, &it.acknowledged) && !has_prepared(cx, self.route)
            }
            Request::Settle(it) => {
                names_prepared(cx, &it.ranges)
                    && (it.action() == Action::Ack || cx.now_ms < self.since_ms + ABORT_MS)
            }
            Request::BackUp(it) if it.step() == BackUpStep::Begin => {
                let is_busy = !coordinator.is_idle() || !cx.state.in_doubt.prepared.is_empty();
                // The snapshot keeps new ones from starting.
                is_busy && backup::begin(cx, &it.snapshot).is_ok()
            }
            _ => false,
        }
    }

    /// Whether it can run with no wait. If not, the log has been asked for what it needs.
    fn is_ready(&mut self, cx: &mut Context, delivery: &Delivery) -> StoreResult<bool> {
        let (mut recall, mut reads) = (Recall::default(), Prefetch::default());
        match &self.request {
            Request::Transaction(it) => {
                return commit::is_ready((cx, delivery), it, &self.account, &mut self.has_fetched);
            }
            Request::Browse(it) => return Ok(browse::can_browse(cx, it, self.since_ms)),
            Request::Settle(it) => delivery.read_to_settle(cx, it, &mut reads),
            Request::Prepare(it) => delivery.read_to_claim(cx, &it.acknowledged, &mut reads),
            Request::Declare(it) => delivery.read_to_declare(cx, it, &mut reads),
            Request::Locate(_) | Request::Rewind(_) => {}
            Request::Purge(PurgeQueueRequest { destination, durable, .. })
            | Request::Delete(DeleteQueueRequest { destination, durable, .. }) => {
                let queue = queues::existing(cx, destination, durable).ok();
                reads = Prefetch::newest(&cx.state, queue.as_slice());
            }
            Request::BackUp(it) => reads = backup::read_to_back_up(cx, it),
            Request::Restore(it) => {
                for series in backup::all_series(cx, it) {
                    recall = recall.series(&cx.state, series);
                }
            }
            _ => return Ok(true),
        }
        read_to_find(cx, &self.request, &mut reads);
        recall.try_now(cx, reads, &mut self.has_fetched)
    }
}

#[derive(Default)]
pub struct Parked {
    calls: Vec<Call>,
    /// Theirs. What comes later on one of these waits too, so that a consumer's requests stay in order.
    routes: BTreeSet<Route>,
    /// When they were last tried, unless something that they may wait for has come since.
    tried_at_ms: Option<u64>,
}

impl Parked {
    /// Gives a call back if it can run now. Otherwise it is kept, or refused.
    pub fn pass(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        coordinator: &mut Coordinator,
        mut call: Call,
    ) -> StoreResult<Option<Call>> {
        let (route, waits_for_commit) = (call.route, call.waits_for_commit(cx, coordinator));
        if !waits_for_commit && !self.routes.contains(&route) && call.is_ready(cx, delivery)? {
            match &call.request {
                Request::Transaction(it) if coordinator.begin(cx, route, it, &call.account) => {
                    call.has_fetched = false
                }
                _ => return Ok(Some(call)),
            }
        }
        if self.calls.len() < MAX_PARKED && cx.now_ms < call.since_ms + PATIENCE_MS {
            self.routes.insert(route);
            self.calls.push(call);
        } else if matches!(call.request, Request::Transaction(_)) && !cx.memory.has_room_for_repeats
        {
            cx.refuse(route, cx.memory.budget.refusal("the outcome of another commit"));
        } else {
            if self.routes.remove(&route) {
                self.calls.retain(|earlier| earlier.route != route);
            }
            delivery.detach(cx, route..=route);
            let disk = || cx.unavailable("is waiting for its disk");
            cx.refuse(route, if waits_for_commit { in_doubt_error(cx) } else { disk() });
        }
        Ok(None)
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn closed(&mut self, peer: u32) {
        self.calls.retain(|call| call.route.peer != peer);
        self.routes.retain(|route| route.peer != peer);
    }

    /// Has the next flush try them again.
    pub fn wake(&mut self) {
        self.tried_at_ms = None;
    }

    /// The calls to try again now.
    pub fn take_due(&mut self, now_ms: u64) -> Vec<Call> {
        if self.tried_at_ms.is_some_and(|at| now_ms < at + RECHECK_MS) {
            return Vec::new();
        }
        self.tried_at_ms = Some(now_ms);
        self.routes.clear();
        std::mem::take(&mut self.calls)
    }
}
