//! Passes a unary call upstream, and again for as long as that is safe.

use std::{
    error::Error as _,
    iter,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures::future::BoxFuture;
use spanmq_api::{
    Error, Reason, unavailable,
    v1::{AckRequest, CommitRequest, NackRequest},
};
use spanmq_client::internal::{self, Channel, RESEND_FOR, from_status, unique_id};
use spanmq_front::{Call, Reply, with_unary_calls};
use tokio::time::{Instant, sleep_until};
use tonic::{ConnectError, Request, Status};

use crate::{
    held::HeldByConsumers,
    shutdown::{Permit, Shutdown},
    upstream::Upstream,
};

/// Whoever looks into a network wants to hear of an outage, not to wait it out.
const ATTEMPT_ADMIN_CALL_FOR: Duration = Duration::from_secs(3);

/// One local call. Dropping it cancels the call upstream.
pub struct UnaryCall<'a> {
    pub upstream: &'a Upstream,
    pub shutdown: &'a Shutdown,
    pub began: Instant,
    /// A little before the caller's.
    pub deadline: Option<Instant>,
    pub permit: Permit,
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

fn unknown(cause: &str) -> Error {
    Error::new(Reason::OutcomeUnknown, format!("this may or may not be done: {cause}"))
}

macro_rules! define_send {
    ($($stub:ident { $($name:ident $method:ident($request:ident) -> $response:ident;)* })*) => {
        /// Makes one attempt at a call, with the stub's method of its name.
        fn send(&self, channel: Channel, call: Call) -> BoxFuture<'_, Result<Reply, Status>> {
            match call {
                $($(Call::$name(request) => Box::pin(async move {
                    let answer = internal::$stub(channel).$method(self.timed(request)).await;
                    Ok(Reply::$name(answer?.into_inner()))
                }),)*)*
            }
        }
    };
}

impl<'a> UnaryCall<'a> {
    with_unary_calls!(define_send);

    pub fn begin(
        upstream: &'a Upstream,
        shutdown: &'a Shutdown,
        deadline: Option<Instant>,
    ) -> Result<Self, Error> {
        let permit = shutdown.permit(&shutdown.calls)?;
        Ok(Self { upstream, shutdown, began: Instant::now(), deadline, permit })
    }

    /// Lets the broker give up first, and say why.
    fn timed<Q>(&self, request: Q) -> Request<Q> {
        let mut request = Request::new(request);
        self.time_left().into_iter().for_each(|left| request.set_timeout(left));
        request
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// `None` at the deadline, or when homes may have forgotten the first attempt.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let longest = self.began + RESEND_FOR;
        tokio::select! {
            biased;
            result = work => Some(result),
            () = sleep_until(self.deadline.map_or(longest, |it| it.min(longest))) => None,
            () = self.shutdown.abandoned.cancelled() => None,
        }
    }

    /// For an ack, a nack, an extension or a commit, whose repeat has no second effect.
    pub async fn settle(&self, held: &HeldByConsumers, mut call: Call) -> Result<Reply, Error> {
        if let Call::Commit(commit) = &mut call
            && commit.id.is_empty()
        {
            commit.id = unique_id();
        }
        let (is_resent, mut last_failure) = (AtomicBool::new(false), None);
        let attempt = |channel| async {
            let mut call = call.clone();
            if let Call::Ack(AckRequest { resent, .. }) | Call::Nack(NackRequest { resent, .. }) =
                &mut call
            {
                *resent |= is_resent.load(Relaxed);
            }
            self.send(channel, call).await.map_err(|status| {
                // A broker that stops says UNAVAILABLE of calls that it has passed on already.
                is_resent.fetch_or(!is_unsent(&status), Relaxed);
                from_status(status)
            })
        };
        let answer = self.in_time(self.upstream.connection.retry(attempt, &mut last_failure)).await;
        let (reply, _) = answer.ok_or_else(|| unknown(&no_answer(last_failure)))??;
        if let Call::Ack(AckRequest { tokens, .. })
        | Call::Nack(NackRequest { tokens, .. })
        | Call::Commit(CommitRequest { tokens, .. }) = &call
        {
            held.forget(tokens);
        }
        Ok(reply)
    }

    /// For a call of the `Admin` service.
    pub async fn administer(&self, call: Call) -> Result<Reply, Error> {
        // An inner error is final, although it is `UNAVAILABLE`.
        let attempt = |channel| async {
            let error = match self.send(channel, call.clone()).await {
                Ok(reply) => return Ok(Ok(reply)),
                Err(status) if call.is_unsafe_to_repeat() && is_cut_off(&status) => {
                    unknown(from_status(status).message())
                }
                Err(status) => from_status(status),
            };
            match error.reason() == Reason::Unavailable
                && self.began.elapsed() >= ATTEMPT_ADMIN_CALL_FOR
            {
                true => Ok(Err(unavailable(format!("the sidecar's upstream: {error}")))),
                false => Err(error),
            }
        };
        let connection = &self.upstream.connection;
        match self.in_time(connection.retry(attempt, &mut None)).await {
            Some(answer) => answer?.0,
            None if call.is_unsafe_to_repeat() => {
                Err(unknown(&no_answer(connection.last_failure())))
            }
            None => Err(Error::new(Reason::TimedOut, no_answer(connection.last_failure()))),
        }
    }
}
