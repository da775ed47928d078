//! Commits whose tokens have several homes: two-phase commit, with presumed abort.
//!
//! The home of the first token is the coordinator. Each other home checks its tokens, logs that it
//! has prepared them, and votes. The coordinator then carries out its own part, which has all the
//! commit's messages, and logs the decision with it. It keeps that until the others have learnt it.
//! An abort is not logged: a home that asks about an unknown attempt is told to abort.

pub mod coordinator;
pub mod participant;

use spanmq_api::internal::v1::to_home::Request;

use crate::{context::Context, effects::Effect, request::to_home};

/// How often a home asks for an outcome, or tells one again.
const REMIND_MS: u64 = 1_000;

/// Sends once all that is logged so far has committed, unless the home is out of reach.
fn tell(cx: &mut Context, home: u32, attempt: u64, request: Request) {
    if cx.open_peers.contains(&home) {
        cx.after_commit(Effect::Send(home, to_home(attempt, request)));
    }
}

/// Whether a broker has been removed or forgotten. One that is removed has no decision left to tell.
fn is_gone(cx: &Context, broker: u32) -> bool {
    let policy = &cx.policy;
    policy.forgotten.contains(&broker) || !policy.contains(broker) && policy.has_ever_had(broker)
}
