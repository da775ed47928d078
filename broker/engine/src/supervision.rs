//! How a parent catches a child's failure, and when it gives up on restarting it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Actor, Effect, Failure, context::Context};

const MAX_RESTARTS: usize = 3;
const RESTART_WINDOW_MS: u64 = 60_000;

/// Actors that will panic the next time they run. Only tests fill it.
pub type Failpoints = Vec<Actor>;

pub trait Start {
    fn start(cx: &mut Context) -> Self;
}

/// An actor, as its parent holds it.
pub struct Child<A> {
    actor: Actor,
    state: A,
    restarted_at: Vec<u64>,
}

impl<A: Start> Child<A> {
    pub fn new(actor: Actor, cx: &mut Context) -> Self {
        Self { actor, state: A::start(cx), restarted_at: Vec::new() }
    }

    pub fn get(&self) -> &A {
        &self.state
    }

    /// Runs the child. If it panics or passes a failure up, it starts again as a new
    /// incarnation; if it has done that too often, the failure goes to the caller.
    pub fn run(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut A, &mut Context) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let actor = self.actor;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if cfg!(test)
                && let Some(at) = cx.failpoints.iter().position(|a| *a == actor)
            {
                cx.failpoints.remove(at);
                std::panic::resume_unwind(Box::new("a planted fault"));
            }
            work(&mut self.state, cx)
        }));
        let cause = match outcome {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(below)) => below.to_string(),
            Err(panic) => match panic.downcast::<String>() {
                Ok(text) => *text,
                Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
            },
        };
        let (failure, now) = (Failure { actor, cause }, cx.now());
        self.restarted_at.retain(|at| now < at + RESTART_WINDOW_MS);
        if self.restarted_at.len() == MAX_RESTARTS {
            return Err(failure);
        }
        self.restarted_at.push(now);
        cx.reincarnate();
        self.state = A::start(cx);
        cx.effects.push(Effect::Restarted(failure));
        Ok(())
    }

    /// As [`Self::run`], for a child with no children of its own.
    pub fn run_leaf(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut A, &mut Context),
    ) -> Result<(), Failure> {
        self.run(cx, |state, cx| {
            work(state, cx);
            Ok(())
        })
    }
}
