//! Acknowledgements and their like, from the application's call to the broker's answer.

use std::{fmt, time::Duration};

use futures::{
    FutureExt,
    channel::oneshot,
    future::{BoxFuture, Shared},
};
use spanmq_api::{
    ConsumerState, Token,
    limits::MAX_PREFETCH,
    v1::{Action, Settle, Settled, Subscribe, TokenRange},
};
use tokio::time::timeout;

use crate::{Error, Reason};

type Outcome = Result<(), Error>;
pub(super) type SharedOutcome = Shared<oneshot::Receiver<Outcome>>;

/// The broker's confirmation of an ack or its like, to await or to drop. The
/// request is on its way either way, and is repeated after a reconnect.
///
/// Awaiting it takes the client's timeout at most, and then gives [`Reason::OutcomeUnknown`].
/// [`Reason::StaleToken`] means that the message may be delivered again: this delivery, or one
/// whose settlement travelled with it, was no longer held.
pub struct Settlement(Result<(SharedOutcome, Duration), Outcome>);

impl Settlement {
    pub(super) fn new(outcome: Option<SharedOutcome>, limit: Duration) -> Self {
        Self(outcome.map(|outcome| (outcome, limit)).ok_or(Ok(())))
    }

    pub(super) fn done(outcome: Outcome) -> Self {
        Self(Err(outcome))
    }

    /// Fails only if no outcome came.
    pub(super) async fn answered(self) -> Result<Outcome, Error> {
        let (outcome, limit) = match self.0 {
            Ok(waiting) => waiting,
            Err(outcome) => return Ok(outcome),
        };
        let late = |_| unknown(format_args!("no answer in {limit:?}"));
        timeout(limit, outcome).await.map_err(late)?.map_err(|_| unknown(stopped()))
    }
}

impl IntoFuture for Settlement {
    type Output = Result<(), Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async { self.answered().await? }.boxed()
    }
}

impl fmt::Debug for Settlement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settlement").finish_non_exhaustive()
    }
}

fn unknown(cause: impl fmt::Display) -> Error {
    Error::new(Reason::OutcomeUnknown, format!("deliveries may or may not be settled: {cause}"))
}

pub(super) fn stopped() -> Error {
    Error::new(Reason::Quit, "the runtime that this consumer was made on has stopped")
}

/// Both ends of the channel on which a settle's outcome is given.
pub(super) struct Waiter(oneshot::Sender<Outcome>, SharedOutcome);

/// What a consumer asks of the broker. It numbers the settles, and gives each its outcome.
pub(super) struct Requests {
    pub wants: ConsumerState<Waiter>,
    pub last_id: u64,
    /// The last acknowledgement that failed since the application last asked.
    pub failure: Option<Error>,
}

impl Default for Requests {
    fn default() -> Self {
        Self { wants: ConsumerState::new(Subscribe::default()), last_id: 0, failure: None }
    }
}

impl Requests {
    /// Joins the last settle if that has never been written, so no timer makes the batches.
    pub fn settle(&mut self, action: Action, token: Token) -> SharedOutcome {
        if let Some(Waiter(_, outcome)) = self.wants.join_last_settle(action, token) {
            return outcome.clone();
        }
        let range = TokenRange { lease: token.lease, first_offset: token.offset, count: 1 };
        self.settle_ranges(action, vec![range])
    }

    pub fn release(&mut self, ranges: Vec<TokenRange>) {
        drop(self.settle_ranges(Action::Release, ranges));
    }

    pub fn settle_ranges(&mut self, action: Action, ranges: Vec<TokenRange>) -> SharedOutcome {
        self.last_id += 1;
        let settle =
            Settle { id: self.last_id, action: action.into(), ranges, ..Settle::default() };
        let (decide, outcome) = oneshot::channel();
        let outcome = outcome.shared();
        self.wants.push_settle(settle, Waiter(decide, outcome.clone()));
        outcome
    }

    /// The ID up to which all settles have been answered.
    pub fn answered_id(&self) -> u64 {
        self.wants.settles().front().map_or(self.last_id, |(first, _)| first.id - 1)
    }

    pub fn answer(&mut self, Settled { id, stale }: Settled) {
        let Some(answered) = self.wants.answer_settle(id) else { return };
        let message =
            || format!("{stale} deliveries were no longer held, and may be delivered again");
        let outcome =
            if stale == 0 { Ok(()) } else { Err(Error::new(Reason::StaleToken, message())) };
        self.decide(answered, outcome);
    }

    /// Fails every settle, since no answer will come.
    pub fn abandon(&mut self, cause: &Error) {
        while let Some(unanswered) = self.wants.pop_settle() {
            self.decide(unanswered, Err(unknown(cause)));
        }
    }

    fn decide(&mut self, (settle, Waiter(decide, _)): (Settle, Waiter), outcome: Outcome) {
        if let (Err(error), Action::Ack) = (&outcome, settle.action()) {
            self.failure = Some(error.clone());
        }
        let _ = decide.send(outcome);
    }

    pub fn last_outcome(&self) -> Option<SharedOutcome> {
        self.wants.settles().back().map(|(_, Waiter(_, outcome))| outcome.clone())
    }

    pub fn is_releasing(&self) -> bool {
        self.wants.settles().iter().any(|(settle, _)| settle.action() == Action::Release)
    }

    /// The prefetch bounds all but extensions, which can be asked for again and again.
    pub fn has_too_many_settles(&self) -> bool {
        self.wants.settle_ranges() >= MAX_PREFETCH as usize
    }
}
