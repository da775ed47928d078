//! Acknowledgements and their like, from the application's call to the broker's answer.

use std::{collections::VecDeque, fmt, time::Duration};

use futures::{
    FutureExt,
    channel::oneshot,
    future::{BoxFuture, Shared},
};
use spanmq_api::{
    Token,
    limits::MAX_PREFETCH,
    v1::{Action, Settle, Settled, TokenRange},
};
use tokio::time::timeout;

use super::stopped;
use crate::{Error, Reason};

type Outcome = Result<(), Error>;
pub(super) type Verdict = Shared<oneshot::Receiver<Outcome>>;

/// The broker's confirmation of an ack or its like, to await or to drop. The
/// request is on its way either way, and is repeated after a reconnect.
///
/// Awaiting it takes the client's timeout at most, and then gives [`Reason::OutcomeUnknown`].
/// [`Reason::StaleToken`] means that the message may be delivered again: this delivery, or one
/// whose settlement travelled with it, was no longer held.
pub struct Settlement(Result<(Verdict, Duration), Outcome>);

impl Settlement {
    pub(super) fn new(verdict: Option<Verdict>, limit: Duration) -> Self {
        Self(verdict.map(|verdict| (verdict, limit)).ok_or(Ok(())))
    }

    pub(super) fn done(outcome: Outcome) -> Self {
        Self(Err(outcome))
    }

    /// Fails only if no outcome came.
    pub(super) async fn answered(self) -> Result<Outcome, Error> {
        let (verdict, limit) = match self.0 {
            Ok(waiting) => waiting,
            Err(outcome) => return Ok(outcome),
        };
        let late = |_| unknown(format_args!("no answer in {limit:?}"));
        timeout(limit, verdict).await.map_err(late)?.map_err(|_| unknown(stopped()))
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

struct Unanswered {
    settle: Settle,
    decide: oneshot::Sender<Outcome>,
    verdict: Verdict,
}

/// In the order asked for, which is the order of the answers.
#[derive(Default)]
pub(super) struct Settles {
    unanswered: VecDeque<Unanswered>,
    /// How many of them this connection has carried.
    written: usize,
    last_id: u64,
    ranges: usize,
    /// The last acknowledgement that failed since the application last asked.
    failure: Option<Error>,
}

impl Settles {
    /// Joins the last settle if that has never been written, so no timer makes the batches.
    pub fn push(&mut self, action: Action, token: Token) -> Verdict {
        let joins = |last: &Unanswered| last.settle.action() == action && !last.settle.resent;
        let Some(last) = self.unanswered.back_mut().filter(|last| joins(last)) else {
            let range = TokenRange { lease: token.lease, first_offset: token.offset, count: 1 };
            return self.push_ranges(action, vec![range]);
        };
        let before = last.settle.ranges.len();
        token.push_onto(&mut last.settle.ranges);
        self.ranges += last.settle.ranges.len() - before;
        last.verdict.clone()
    }

    pub fn release(&mut self, ranges: Vec<TokenRange>) {
        drop(self.push_ranges(Action::Release, ranges));
    }

    pub fn push_ranges(&mut self, action: Action, ranges: Vec<TokenRange>) -> Verdict {
        self.last_id += 1;
        self.ranges += ranges.len();
        let settle =
            Settle { id: self.last_id, action: action.into(), ranges, ..Settle::default() };
        let (decide, verdict) = oneshot::channel();
        let verdict = verdict.shared();
        self.unanswered.push_back(Unanswered { settle, decide, verdict: verdict.clone() });
        verdict
    }

    pub fn write(&mut self) -> Option<Settle> {
        let next = &mut self.unanswered.get_mut(self.written)?.settle;
        let settle = next.clone();
        next.resent = true;
        self.written += 1;
        Some(settle)
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// The ID up to which all have been answered.
    pub fn answered_id(&self) -> u64 {
        self.unanswered.front().map_or(self.last_id, |first| first.settle.id - 1)
    }

    pub fn is_all_written(&self) -> bool {
        self.written == self.unanswered.len()
    }

    /// A new connection has carried none of them.
    pub fn rewind(&mut self) {
        self.written = 0;
    }

    pub fn answer(&mut self, Settled { id, stale }: Settled) {
        if self.written > 0 && self.unanswered.front().is_some_and(|first| first.settle.id == id) {
            let message =
                || format!("{stale} deliveries were no longer held, and may be delivered again");
            self.written -= 1;
            self.decide_first(match stale {
                0 => Ok(()),
                _ => Err(Error::new(Reason::StaleToken, message())),
            });
        }
    }

    /// No answer will come.
    pub fn abandon(&mut self, cause: &Error) {
        self.written = 0;
        while !self.is_empty() {
            self.decide_first(Err(unknown(cause)));
        }
    }

    fn decide_first(&mut self, outcome: Outcome) {
        let Some(Unanswered { settle, decide, .. }) = self.unanswered.pop_front() else { return };
        self.ranges -= settle.ranges.len();
        if let (Err(error), Action::Ack) = (&outcome, settle.action()) {
            self.failure = Some(error.clone());
        }
        let _ = decide.send(outcome);
    }

    /// The tokens that stay held until their settle has been taken.
    pub fn held(&self) -> impl Iterator<Item = TokenRange> {
        let all = self.unanswered.iter().map(|it| &it.settle);
        all.filter(|it| it.action() != Action::Extend).flat_map(|it| &it.ranges).copied()
    }

    pub fn last(&self) -> Option<Verdict> {
        self.unanswered.back().map(|last| last.verdict.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub fn is_releasing(&self) -> bool {
        self.unanswered.iter().any(|it| it.settle.action() == Action::Release)
    }

    /// The prefetch bounds all but extensions, which can be asked for again and again.
    pub fn is_crowded(&self) -> bool {
        self.ranges >= MAX_PREFETCH as usize
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}
