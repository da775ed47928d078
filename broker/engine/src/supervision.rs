//! How a parent catches a child's failure, and when it gives up on restarting it.

use std::{
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
};

use crate::{
    context::Context,
    fan_out::FanOut,
    io::{Actor, Effect, Failure},
    network::Network,
};

const MAX_RESTARTS: usize = 3;
const RESTART_WINDOW_MS: u64 = 60_000;

pub trait Restart {
    /// Drops all that a failure may have left half done.
    fn restart(&mut self, cx: &mut Context, fan_out: &mut FanOut);
}

/// Starts a new incarnation of the broker, so that all that ran over a channel is declared again.
pub fn reincarnate(network: &mut Network, fan_out: &mut FanOut) {
    network.reincarnate();
    fan_out.forget_interest();
}

/// An actor, as its parent holds it. It can be read freely, and does its work in [`Self::run`].
pub struct Child<A> {
    actor: Actor,
    pub state: A,
    pub restarted_at: Vec<u64>,
    /// How many of its next runs will panic. Only tests raise it.
    pub planted_faults: usize,
}

impl<A> Deref for Child<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.state
    }
}

impl<A: Restart> Child<A> {
    pub fn new(actor: Actor, state: A) -> Self {
        Self { actor, state, restarted_at: Vec::new(), planted_faults: 0 }
    }

    /// Runs the child. If it panics or passes a failure up, it starts again as a new
    /// incarnation; if it has done that too often, the failure goes to the caller.
    pub fn run(
        &mut self,
        cx: &mut Context,
        fan_out: &mut FanOut,
        work: impl FnOnce(&mut A, &mut Context, &mut FanOut) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if cfg!(feature = "testing") && self.planted_faults > 0 {
                self.planted_faults -= 1;
                std::panic::resume_unwind(Box::new("a planted fault"));
            }
            work(&mut self.state, cx, fan_out)
        }));
        let cause = match outcome {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(below)) => below.to_string(),
            Err(panic) => match panic.downcast::<String>() {
                Ok(text) => *text,
                Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
            },
        };
        let (failure, now) = (Failure { actor: self.actor, cause }, cx.now());
        self.restarted_at.retain(|at| now < at + RESTART_WINDOW_MS);
        if self.restarted_at.len() == MAX_RESTARTS {
            return Err(failure);
        }
        self.restarted_at.push(now);
        reincarnate(&mut cx.network, fan_out);
        self.state.restart(cx, fan_out);
        cx.effects.push(Effect::Restarted(failure));
        Ok(())
    }

    /// As [`Self::run`], for work that runs no child of its own.
    pub fn serve(
        &mut self,
        cx: &mut Context,
        fan_out: &mut FanOut,
        work: impl FnOnce(&mut A, &mut Context, &mut FanOut),
    ) -> Result<(), Failure> {
        self.run(cx, fan_out, |state, cx, fan_out| {
            work(state, cx, fan_out);
            Ok(())
        })
    }
}
