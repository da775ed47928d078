//! How long the port waits for a client that owes it something.

use std::{pin::Pin, task::Context, time::Duration};

use tokio::time::{Sleep, sleep};

/// As long as an idle connection has before and after its ping.
pub const STALL: Duration = Duration::from_secs(20);

/// A timer that runs only while something cannot go on, and so costs nothing while it can.
#[derive(Default)]
pub struct Stall(Option<Pin<Box<Sleep>>>);

impl Stall {
    /// Starts the timer if it is not running, and wakes the task when it runs out.
    pub fn is_over(&mut self, cx: &mut Context) -> bool {
        self.0.get_or_insert_with(|| Box::pin(sleep(STALL))).as_mut().poll(cx).is_ready()
    }

    pub fn end(&mut self) {
        self.0 = None;
    }
}
