//! Calls that wait at their home: for the log to read what they need, or for memory.

use spanmq_api::internal::v1::to_home::Request;

use crate::{context::Context, request::Route};

const MAX_PARKED: usize = 4_096;
/// After this a call is told to come again, since its caller may have given up.
const PATIENCE_MS: u64 = 10_000;

pub struct Call {
    pub route: Route,
    pub request: Request,
    pub account: String,
    /// The log has been asked for what it needs.
    pub has_fetched: bool,
    pub since_ms: u64,
}

#[derive(Default)]
pub struct Parked {
    calls: Vec<Call>,
    /// When they were last tried, unless the log has read something since.
    tried_at_ms: Option<u64>,
}

impl Parked {
    pub fn park(&mut self, cx: &mut Context, call: Call) {
        if self.calls.len() < MAX_PARKED && cx.now_ms < call.since_ms + PATIENCE_MS {
            self.calls.push(call);
        } else if cx.memory.has_room_for_repeats {
            cx.refuse(call.route, cx.unavailable("is waiting for its disk"));
        } else {
            cx.refuse(call.route, cx.memory.budget.refusal("the outcome of another commit"));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn closed(&mut self, peer: u32) {
        self.calls.retain(|call| call.route.peer != peer);
    }

    pub fn fetched(&mut self) {
        self.tried_at_ms = None;
    }

    /// The calls to try again now.
    pub fn take_due(&mut self, now_ms: u64) -> Vec<Call> {
        if self.tried_at_ms.is_some_and(|at| now_ms < at + crate::context::RECHECK_MS) {
            return Vec::new();
        }
        self.tried_at_ms = Some(now_ms);
        std::mem::take(&mut self.calls)
    }
}
