//! Unary calls, made again across failovers until their deadline.

use std::{
    error::Error as _,
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use spanmq_api::{
    Error, Reason,
    v1::{
        AckRequest, AckResponse, CommitRequest, CommitResponse, ExtendRequest, ExtendResponse,
        NackRequest, NackResponse,
    },
};
use spanmq_client::internal::{Channel, RESEND_FOR, broker, from_status, unique_id};
use tokio::time::Instant;
use tonic::{ConnectError, Request, Status};

use super::{Seat, Shared, broker::Answer, sleep_until};
use crate::shell::time_to_answer;

/// One local call. Dropping it cancels the call upstream.
pub(super) struct Call {
    pub shared: Arc<Shared>,
    pub began: Instant,
    /// A little before the caller's.
    pub deadline: Option<Instant>,
    _seat: Seat,
}

/// Whether a call failed for want of a connection, and so reached no broker.
fn is_unsent(status: &Status) -> bool {
    iter::successors(status.source(), |cause| (*cause).source()).any(|it| it.is::<ConnectError>())
}

/// Whether a broker may have answered a call, and the answer has been lost.
pub fn is_cut_off(status: &Status) -> bool {
    status.source().is_some() && !is_unsent(status)
}

pub fn no_answer(last_failure: Option<String>) -> String {
    let cause = last_failure.map(|cause| format!("; the last failure was {cause}"));
    format!("the sidecar had no answer from upstream in time{}", cause.unwrap_or_default())
}

impl Call {
    pub fn begin<Q>(shared: &Arc<Shared>, request: Request<Q>) -> Result<(Self, Q), Error> {
        let (_seat, began) = (shared.seat(&shared.calls)?, Instant::now());
        let deadline = time_to_answer(&request).and_then(|time| began.checked_add(time));
        Ok((Self { shared: shared.clone(), began, deadline, _seat }, request.into_inner()))
    }

    /// Lets the broker give up first, and say why.
    pub fn timed<Q>(&self, request: Q) -> Request<Q> {
        let mut request = Request::new(request);
        if let Some(deadline) = self.deadline {
            request.set_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        request
    }

    /// `None` at the deadline, or when homes may have forgotten the first attempt.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let longest = self.began + RESEND_FOR;
        tokio::select! {
            biased;
            result = work => Some(result),
            () = sleep_until(Some(self.deadline.map_or(longest, |it| it.min(longest)))) => None,
            () = self.shared.abandoned.cancelled() => None,
        }
    }

    /// For a call whose repeat has no second effect. `send` is told if it may be a repeat.
    async fn settle<T, F>(
        &self,
        tokens: &[String],
        send: impl Fn(Channel, bool) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Answer<T>>,
    {
        let (is_resent, mut last_failure) = (AtomicBool::new(false), None);
        let attempt = |channel| async {
            send(channel, is_resent.load(Relaxed)).await.map_err(|status| {
                // A broker that stops says UNAVAILABLE of calls that it has passed on already.
                is_resent.fetch_or(!is_unsent(&status), Relaxed);
                from_status(status)
            })
        };
        let answer = self.in_time(self.shared.upstream.retry(attempt, &mut last_failure)).await;
        let (response, _) = answer.ok_or_else(|| {
            let message = format!("this may or may not be done: {}", no_answer(last_failure));
            Error::new(Reason::OutcomeUnknown, message)
        })??;
        self.shared.holdings.forget(tokens);
        Ok(response.into_inner())
    }

    pub async fn ack(&self, ack: AckRequest) -> Result<AckResponse, Error> {
        let send = |channel, is_resent| {
            let request = self.timed(AckRequest { resent: ack.resent || is_resent, ..ack.clone() });
            async { broker(channel).ack(request).await }
        };
        self.settle(&ack.tokens, send).await
    }

    pub async fn nack(&self, nack: NackRequest) -> Result<NackResponse, Error> {
        let send = |channel, is_resent| {
            let request =
                self.timed(NackRequest { resent: nack.resent || is_resent, ..nack.clone() });
            async { broker(channel).nack(request).await }
        };
        self.settle(&nack.tokens, send).await
    }

    pub async fn extend(&self, extend: ExtendRequest) -> Result<ExtendResponse, Error> {
        let send = |channel, _| {
            let request = self.timed(extend.clone());
            async { broker(channel).extend(request).await }
        };
        // Its tokens stay held.
        self.settle(&[], send).await
    }

    pub async fn commit(&self, mut commit: CommitRequest) -> Result<CommitResponse, Error> {
        if commit.id.is_empty() {
            commit.id = unique_id();
        }
        let send = |channel, _| {
            let request = self.timed(commit.clone());
            async { broker(channel).commit(request).await }
        };
        self.settle(&commit.tokens, send).await
    }
}
