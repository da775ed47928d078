//! A response that is due once several things are done, such as a send to each of two destinations.

use std::sync::{Arc, OnceLock};

use futures::channel::mpsc;
use spanmq_api::unavailable;

use super::protocol::{Due, Protocol};

/// What was due, and the first failure.
pub type Outcome<P> = (<P as Protocol>::Due, Option<<P as Protocol>::Failure>);

/// One of the things to be done. Dropping it without [`Self::end`] counts as a failure.
pub struct Promise<P: Protocol> {
    shared: Arc<Shared<P>>,
    has_ended: bool,
}

struct Shared<P: Protocol> {
    due: P::Due,
    failure: OnceLock<P::Failure>,
    outcomes: mpsc::UnboundedSender<Outcome<P>>,
}

impl<P: Protocol> Promise<P> {
    pub(super) fn new(due: P::Due, outcomes: &mpsc::UnboundedSender<Outcome<P>>) -> Self {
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
        self.shared.due.is_awaited()
    }

    /// The first failure of any part is the outcome.
    pub fn end(mut self, result: Result<(), P::Failure>) {
        self.has_ended = true;
        let _ = result.map_err(|failure| self.shared.failure.set(failure));
    }
}

impl<P: Protocol> Drop for Promise<P> {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.shared.failure.set(unavailable("it was cut short").into());
        }
    }
}

impl<P: Protocol> Drop for Shared<P> {
    fn drop(&mut self) {
        let (due, failure) = (std::mem::take(&mut self.due), self.failure.take());
        if due.is_answered() || failure.is_some() {
            let _ = self.outcomes.unbounded_send((due, failure));
        }
    }
}
