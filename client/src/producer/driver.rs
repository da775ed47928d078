//! The task behind a producer: it keeps a `Produce` call open and watches the deadlines.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{StreamExt, stream};
use spanmq_api::v1::{OpenProducer, ProduceRequest, ProduceResponse, ProducerOpened, Quit};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::shared::Shared;
use crate::{
    Error, Reason,
    connection::{Connection, ConnectionId},
    credentials::Channel,
    grpc::{is_retryable, produce, response},
    unique_id::unique_id,
};

/// A batch that is kept waiting takes new messages for about this share of the timeout. They
/// all have the deadline of its first.
const OPEN_SHARE: u32 = 32;

pub(super) struct Driver {
    connection: Arc<Connection>,
    shared: Arc<Shared>,
    identity: OpenProducer,
    call: Call,
    connection_id: ConnectionId,
}

/// One `Produce` call.
struct Call {
    responses: crate::call::Responses<ProduceResponse>,
    opened: ProducerOpened,
    /// Lets the request side start on batches, as the call with this number.
    start: Option<oneshot::Sender<u64>>,
}

impl Call {
    fn open(
        channel: Channel,
        identity: &OpenProducer,
        shared: &Arc<Shared>,
    ) -> impl Future<Output = Result<Self, Error>> + use<> {
        let open = ProduceRequest { open: Some(identity.clone()), ..Default::default() };
        let (start, started) = oneshot::channel();
        let (shared, writer) = (shared.clone(), shared.clone());
        let batches = stream::once(started).flat_map(move |number| {
            let (shared, number) = (writer.clone(), number.ok());
            stream::poll_fn(move |cx| next_request(&shared, number, cx))
        });
        let quit = ProduceRequest { quit: Some(Quit::default()), ..Default::default() };
        let requests = stream::iter([open]).chain(batches).chain(stream::iter([quit]));
        let opening = produce(channel, requests.boxed());
        async move {
            let mut responses = opening.await?;
            loop {
                let answer = response(responses.message().await)?;
                if let Some(quit) = answer.quit {
                    return Err(shared.told_to_quit(quit));
                }
                if let Some(opened) = answer.opened {
                    return Ok(Self { responses, opened, start: Some(start) });
                }
            }
        }
    }
}

/// Polled by HTTP/2 whenever it can take more.
fn next_request(
    shared: &Shared,
    call: Option<u64>,
    cx: &mut Context,
) -> Poll<Option<ProduceRequest>> {
    let mut state = shared.state.lock();
    if call != Some(state.call) {
        return Poll::Ready(None);
    }
    let batches = state.pending.write();
    if batches.is_empty() {
        state.writer = Some(cx.waker().clone());
        return Poll::Pending;
    }
    drop(state);
    shared.room.notify_waiters();
    Poll::Ready(Some(ProduceRequest { batches, ..Default::default() }))
}

impl Driver {
    pub async fn open(
        connection: Arc<Connection>,
        shared: Arc<Shared>,
        labels: OpenProducer,
    ) -> Result<Self, Error> {
        let identity = OpenProducer { producer_id: unique_id(), ..labels };
        let open = |channel| Call::open(channel, &identity, &shared);
        let (call, connection_id) = connection.attempt_in_time(open).await?;
        let mut driver = Self { connection, shared, identity, call, connection_id };
        driver.start_call();
        Ok(driver)
    }

    pub fn opened(&self) -> ProducerOpened {
        self.call.opened.clone()
    }

    pub async fn run(mut self, closing: CancellationToken) {
        let shared = self.shared.clone();
        let closed = async {
            closing.cancelled().await;
            let deadline = Instant::now() + shared.timeout;
            shared.all_decided().await;
            deadline
        };
        tokio::select! {
            error = self.keep_open() => self.end(error),
            never = watch_deadlines(&shared) => match never {},
            deadline = closed => {
                self.end(Error::new(Reason::Quit, "the producer is closed"));
                // The broker keeps the stream open while it owes an outcome that was given up on.
                let deadline = deadline.min(Instant::now() + Duration::from_secs(1));
                let ended = async { while let Ok(Some(_)) = self.call.responses.message().await {} };
                let _ = timeout_at(deadline, ended).await;
            }
        }
    }

    /// Returns the error that ends the producer for good.
    async fn keep_open(&mut self) -> Error {
        loop {
            let Err(cause) = self.read_outcomes().await;
            let goes_on = self.shared.change(|state| {
                state.call += 1;
                match cause.reason() {
                    _ if is_retryable(&cause) => {
                        state.pending.disconnect(&cause);
                        true
                    }
                    // What could not be checked here, such as a limit that was just lowered, or an
                    // option that an older broker lacks.
                    Reason::BodyTooLarge | Reason::LimitReached | Reason::Unsupported => {
                        state.pending.reject_one(&cause)
                    }
                    _ => false,
                }
            });
            if !goes_on {
                return cause;
            }
            let open = |channel| Call::open(channel, &self.identity, &self.shared);
            match self.connection.reopen(self.connection_id, &cause, open).await {
                Ok(reopened) => (self.call, self.connection_id) = reopened,
                Err(error) => return error,
            }
            self.start_call();
        }
    }

    fn start_call(&mut self) {
        self.identity.resumed = true;
        self.identity.pinned_to.clone_from(&self.call.opened.pinned_to);
        let call = self.shared.change(|state| {
            state.pending.connect(&self.call.opened, Instant::now());
            state.call
        });
        if let Some(start) = self.call.start.take() {
            let _ = start.send(call);
        }
    }

    async fn read_outcomes(&mut self) -> Result<Infallible, Error> {
        loop {
            let answer = response(self.call.responses.message().await)?;
            self.shared.change(|state| {
                for outcome in &answer.batch_outcomes {
                    state.pending.widen(&outcome.destination, answer.extra_window_bytes);
                    state.pending.answer(outcome);
                }
            });
            if let Some(quit) = answer.quit {
                return Err(self.shared.told_to_quit(quit));
            }
        }
    }

    /// The request side then sends `Quit` and closes.
    fn end(&self, error: Error) {
        self.shared.change(|state| {
            state.call += 1;
            state.pending.abandon(&error);
            state.ended.get_or_insert(error);
        });
    }
}

/// If the runtime stops first, no caller is left waiting for a task that has gone.
impl Drop for Driver {
    fn drop(&mut self) {
        self.end(Error::new(Reason::Quit, "the producer's runtime has stopped"));
    }
}

async fn watch_deadlines(shared: &Shared) -> Infallible {
    let interval = shared.timeout / OPEN_SHARE;
    loop {
        shared.deadline_set.notified().await;
        let mut next = Some(Instant::now() + interval);
        while let Some(at) = next {
            sleep_until(at).await;
            let now = Instant::now();
            next = shared.change(|state| {
                let next = state.pending.expire(now);
                state.watching_deadlines = next.is_some();
                next.map(|deadline| deadline.min(now + interval))
            });
        }
    }
}
