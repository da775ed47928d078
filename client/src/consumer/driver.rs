//! The task behind a consumer: it keeps a `Consume` call open, and closes it cleanly.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use futures::{StreamExt, stream};
use spanmq_api::v1::{ConsumeRequest, ConsumeResponse};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{settles::stopped, shared::Shared, state::State};
use crate::{
    Error, Reason,
    connection::{Connection, ConnectionId},
    credentials::Channel,
    grpc::{consume, is_retryable, response, told_to_quit},
};

/// How long, and for how many round trips, a close waits for deliveries that are on their way.
const COLLECT_TIME: Duration = Duration::from_secs(3);
const COLLECT_ROUNDS: usize = 8;

type Responses = crate::call::Responses<ConsumeResponse>;

pub(super) struct Driver {
    connection: Arc<Connection>,
    shared: Arc<Shared>,
    /// Unset between calls.
    responses: Option<Responses>,
    connection_id: ConnectionId,
}

fn open_call(
    channel: Channel,
    shared: &Arc<Shared>,
) -> impl Future<Output = Result<Responses, Error>> + use<> {
    let shared = shared.clone();
    let subscribe = shared.change(State::declare);
    let mut generation = Some(subscribe.generation);
    let first = ConsumeRequest { subscribe: Some(subscribe), ..Default::default() };
    let writer = shared.clone();
    let later = stream::poll_fn(move |cx| next_request(&writer, &mut generation, cx));
    let opening = consume(channel, stream::iter([first]).chain(later).boxed());
    async move {
        let mut responses = opening.await?;
        while !read(&mut responses, &shared).await? {}
        Ok(responses)
    }
}

/// Polled by HTTP/2 whenever it can take more.
fn next_request(
    shared: &Shared,
    generation: &mut Option<u64>,
    cx: &mut Context,
) -> Poll<Option<ConsumeRequest>> {
    let mut state = shared.state.lock();
    if *generation != Some(state.requests.wants.subscribe.generation) || state.ended.is_some() {
        return Poll::Ready(None);
    }
    let Some(request) = state.write() else {
        state.writer = Some(cx.waker().clone());
        return Poll::Pending;
    };
    generation.take_if(|_| request.quit.is_some());
    if state.requests.wants.has_written_settles() {
        shared.written.notify_waiters();
    }
    Poll::Ready(Some(request))
}

/// Takes in one response, and says whether that was `subscribed`.
async fn read(responses: &mut Responses, shared: &Shared) -> Result<bool, Error> {
    let answer = response(responses.message().await)?;
    if let Some(quit) = answer.quit {
        return Err(told_to_quit(&quit.reason));
    }
    let (is_subscribed, is_for_receive) = (answer.subscribed.is_some(), answer.settled.is_none());
    if is_subscribed
        && !answer.knows_start
        && shared.state.lock().requests.wants.subscribe.start.is_some()
    {
        let message =
            "a broker or sidecar on the way is of a release that cannot start at retained messages";
        return Err(Error::new(Reason::Unsupported, message));
    }
    shared.change(|state| state.read(answer));
    if is_for_receive {
        shared.arrived.notify_one();
    }
    Ok(is_subscribed)
}

impl Driver {
    pub async fn open(connection: Arc<Connection>, shared: Arc<Shared>) -> Result<Self, Error> {
        // Made first: only its drop ends the request side of a call that is given up.
        let mut driver =
            Self { connection, shared, responses: None, connection_id: ConnectionId::default() };
        let open = |channel| open_call(channel, &driver.shared);
        let (responses, connection_id) = driver.connection.attempt_in_time(open).await?;
        (driver.responses, driver.connection_id) = (Some(responses), connection_id);
        Ok(driver)
    }

    pub async fn run(mut self, closing: CancellationToken) -> Result<(), Error> {
        let shared = self.shared.clone();
        let closed = async {
            closing.cancelled().await;
            let deadline = Instant::now() + shared.timeout;
            let flushed = shared.flush().await;
            let _ = timeout_at(deadline.min(Instant::now() + COLLECT_TIME), collect(&shared)).await;
            (flushed, deadline)
        };
        tokio::select! {
            error = self.keep_open() => {
                self.end(error);
                shared.flush().await
            }
            (flushed, deadline) = closed => flushed.and(self.quit(deadline).await),
        }
    }

    /// Returns the error that ends the subscription for good.
    async fn keep_open(&mut self) -> Error {
        loop {
            let Err(cause) = self.read_all().await;
            self.responses = None;
            self.shared.is_in_doubt.store(self.shared.is_stored, Relaxed);
            if !is_retryable(&cause) {
                return cause;
            }
            let open = |channel| open_call(channel, &self.shared);
            match self.connection.reopen(self.connection_id, &cause, open).await {
                Ok((responses, connection_id)) => {
                    (self.responses, self.connection_id) = (Some(responses), connection_id)
                }
                Err(error) => return error,
            }
            self.shared.change(|state| state.reconnected(&cause));
            self.shared.is_in_doubt.store(false, Relaxed);
            self.shared.arrived.notify_one();
        }
    }

    async fn read_all(&mut self) -> Result<Infallible, Error> {
        let responses = self.responses.as_mut().ok_or_else(stopped)?;
        loop {
            let is_paused = {
                let mut state = self.shared.state.lock();
                state.is_paused = !state.should_read();
                state.is_paused
            };
            if is_paused {
                self.shared.room.notified().await;
            } else {
                read(responses, &self.shared).await?;
            }
        }
    }

    /// A call that has broken ends at once, and its subscription went with it.
    async fn quit(&mut self, deadline: Instant) -> Result<(), Error> {
        let has_crashed = self.shared.state.lock().has_crashed;
        let Some(responses) = self.responses.as_mut().filter(|_| !has_crashed) else {
            return Ok(());
        };
        self.shared.change(State::quit);
        let ended = async { while let Ok(Some(_)) = responses.message().await {} };
        timeout_at(deadline, ended).await.map_err(|_| {
            let message = format!("no answer to the unsubscribe in {:?}", self.shared.timeout);
            Error::new(Reason::TimedOut, message)
        })
    }

    fn end(&self, error: Error) {
        self.shared.is_in_doubt.store(self.shared.is_stored, Relaxed);
        self.shared.change(|state| state.end(error));
        self.shared.arrived.notify_one();
    }
}

/// Deliveries that a quit overtakes come back marked as redelivered, and those that are released
/// do not. So this waits for what is on its way, until a round trip brings no more.
async fn collect(shared: &Shared) {
    if !shared.is_stored || shared.state.lock().has_crashed {
        return;
    }
    for _ in 0..COLLECT_ROUNDS {
        let (before, barrier) = shared.change(|state| (state.arrivals, state.barrier()));
        let _ = barrier.await;
        if shared.state.lock().arrivals == before {
            return;
        }
    }
}

/// However the task ends, no caller is left waiting for it.
impl Drop for Driver {
    fn drop(&mut self) {
        self.end(Error::new(Reason::Quit, "the consumer is closed, or its runtime has stopped"));
    }
}
