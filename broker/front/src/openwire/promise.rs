//! A response that is due once several things are done, such as a send to each of two destinations.

use std::sync::{Arc, OnceLock};

use spanmq_api::unavailable;
use tokio::sync::mpsc;

use super::{codec::ProducerId, exception::Exception};

/// What a client waits for. If it waits for nothing, a failure goes to its exception listener.
#[derive(Default)]
pub struct Due {
    /// The ID of a command.
    pub response: Option<i32>,
    /// Room in a producer's window.
    pub window: Option<(ProducerId, usize)>,
    /// A client ignores the responses to what it replays after a failover.
    pub may_be_replayed: bool,
}

pub type Outcome = (Due, Option<Exception>);

/// One of the things to be done. Dropping it without [`Self::end`] counts as a failure.
pub struct Promise {
    shared: Arc<Shared>,
    has_ended: bool,
}

struct Shared {
    due: Due,
    failure: OnceLock<Exception>,
    outcomes: mpsc::UnboundedSender<Outcome>,
}

impl Promise {
    pub fn new(due: Due, outcomes: &mpsc::UnboundedSender<Outcome>) -> Self {
        let shared = Shared { due, failure: OnceLock::new(), outcomes: outcomes.clone() };
        Self { shared: shared.into(), has_ended: false }
    }

    /// One more thing that the response waits for.
    pub fn part(&self) -> Self {
        Self { shared: self.shared.clone(), has_ended: false }
    }

    /// The same, but dropping it is no failure.
    pub fn harmless_part(&self) -> Self {
        Self { shared: self.shared.clone(), has_ended: true }
    }

    pub fn is_awaited(&self) -> bool {
        self.shared.due.response.is_some()
    }

    /// The first failure of any part is the outcome.
    pub fn end(mut self, result: Result<(), Exception>) {
        self.has_ended = true;
        let _ = result.map_err(|failure| self.shared.failure.set(failure));
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.shared.failure.set(unavailable("it was cut short").into());
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let (due, failure) = (std::mem::take(&mut self.due), self.failure.take());
        if due.response.is_some() || due.window.is_some() || failure.is_some() {
            let _ = self.outcomes.send((due, failure));
        }
    }
}
