//! Messages that travel together, and the receipts that tell how each of them fared.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, channel::oneshot, future::Shared};
use parking_lot::Mutex;
use spanmq_api::{packed, v1::Properties};
use tokio::time::Instant;

use crate::{Error, Message, MessageId, Reason};

/// A batch takes no message that would carry it past this, unless that is its first. With its
/// envelope, a full one is still one fragment on a bridge.
pub(super) const BATCH_BYTES: usize = 248 << 10;

/// A message that has been confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Published {
    /// The ID that it was given.
    pub id: MessageId,
    /// Its idempotency key was taken already, so it was not stored, and nobody gets its ID.
    pub is_duplicate: bool,
}

/// What became of a batch's messages up to `end`, from where the span before it ends.
#[derive(Debug)]
struct Span {
    end: u32,
    /// When confirmed, with the ID of the batch's message 0.
    result: Result<Published, Error>,
}

/// Ends when its sender is dropped.
type Signal = Shared<oneshot::Receiver<()>>;

/// What a batch's receipts read. A home with little room confirms a batch a part at a time.
struct Outcomes {
    spans: Vec<Span>,
    /// Ends at the next span. Unset once there will be none.
    next: Option<Signal>,
}

/// The outcome of one message, to await or to drop. The message is on its way either way.
pub struct Receipt {
    outcomes: Arc<Mutex<Outcomes>>,
    index: u32,
    awaited: Option<Signal>,
}

impl Receipt {
    /// As awaiting the receipt, and also says whether the message was a duplicate.
    pub async fn outcome(mut self) -> Result<Published, Error> {
        poll_fn(|cx| self.poll_outcome(cx)).await
    }

    /// As [`outcome`](Self::outcome), for a caller that polls.
    pub fn poll_outcome(&mut self, cx: &mut Context<'_>) -> Poll<Result<Published, Error>> {
        loop {
            let outcomes = self.outcomes.lock();
            let at = outcomes.spans.partition_point(|span| span.end <= self.index);
            if let Some(Span { result, .. }) = outcomes.spans.get(at) {
                let mut published = result.clone()?;
                published.id.sequence += u64::from(self.index);
                return Poll::Ready(Ok(published));
            }
            let stopped = || unknown("the producer's runtime has stopped");
            let next = outcomes.next.as_ref().ok_or_else(stopped)?;
            let awaited = self.awaited.get_or_insert_with(|| next.clone());
            drop(outcomes);
            _ = ready!(awaited.poll_unpin(cx));
            self.awaited = None;
        }
    }
}

impl Future for Receipt {
    type Output = Result<MessageId, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_outcome(cx).map_ok(|published| published.id)
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").finish_non_exhaustive()
    }
}

pub(super) fn unknown(cause: impl fmt::Display) -> Error {
    let message = format!("the message may or may not have been published: {cause}");
    Error::new(Reason::OutcomeUnknown, message)
}

/// A batch from its first message until the broker has answered all of them.
pub(super) struct PendingBatch {
    /// Takes messages until the batch is sealed; then they move to `sealed`.
    open: Option<BytesMut>,
    sealed: Bytes,
    /// The number of message 0, given when the batch is first written.
    pub base: Option<u64>,
    /// Where it stands among all that the producer has written.
    pub order: u64,
    pub count: u32,
    pub largest_body: usize,
    pub deadline: Instant,
    /// Whether it was written on an earlier connection, and so may have been taken already.
    pub resent: bool,
    /// How many of its messages, from the first, the broker has answered.
    pub answered: u32,
    /// Wakes the receipts when it is dropped. `None` once all of them have their outcomes.
    wake: Option<oneshot::Sender<()>>,
    outcomes: Arc<Mutex<Outcomes>>,
}

impl PendingBatch {
    pub fn new(capacity: usize, deadline: Instant) -> Self {
        let (wake, next) = oneshot::channel();
        Self {
            open: Some(BytesMut::with_capacity(capacity)),
            sealed: Bytes::new(),
            base: None,
            order: 0,
            count: 0,
            largest_body: 0,
            deadline,
            resent: false,
            answered: 0,
            wake: Some(wake),
            outcomes: Arc::new(Outcomes { spans: Vec::new(), next: Some(next.shared()) }.into()),
        }
    }

    pub fn len(&self) -> usize {
        self.open.as_ref().map_or(self.sealed.len(), BytesMut::len)
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.open.as_ref().is_some_and(|open| open.len() + bytes <= BATCH_BYTES)
    }

    /// Only for a batch that is not sealed.
    pub fn push(&mut self, message: &Message) -> Receipt {
        let open = self.open.get_or_insert_default();
        match &message.properties {
            Some(properties) => packed::push(open, properties, message.body),
            None => packed::push(open, &Properties::default(), message.body),
        }
        self.largest_body = self.largest_body.max(message.body.len());
        self.count += 1;
        self.last_receipt()
    }

    pub fn last_receipt(&self) -> Receipt {
        Receipt { outcomes: self.outcomes.clone(), index: self.count - 1, awaited: None }
    }

    pub fn seal(&mut self) {
        if let Some(open) = self.open.take() {
            self.sealed = open.freeze();
        }
    }

    /// The messages of a sealed batch that have no answer yet.
    pub fn unanswered(&self) -> Bytes {
        let mut rest = self.sealed.clone();
        packed::split_to(&mut rest, self.answered as usize);
        rest
    }

    /// The number of the first message without an answer.
    pub fn next_unanswered(&self) -> Option<u64> {
        Some(self.base? + u64::from(self.answered))
    }

    /// The number after that of the last message.
    pub fn end(&self) -> Option<u64> {
        Some(self.base? + u64::from(self.count))
    }

    pub fn is_decided(&self) -> bool {
        self.wake.is_none()
    }

    /// Records the broker's answer for the messages up to `end`.
    pub fn answer(&mut self, end: u32, result: Result<Published, Error>) {
        self.answered = end;
        self.record(end, result);
    }

    /// Fails every message that has no answer yet.
    pub fn give_up(&mut self, error: Error) {
        self.record(self.count, Err(error));
    }

    fn record(&mut self, end: u32, result: Result<Published, Error>) {
        if self.is_decided() {
            return;
        }
        let (wake, next) = (end < self.count).then(oneshot::channel).unzip();
        let mut outcomes = self.outcomes.lock();
        outcomes.spans.push(Span { end, result });
        outcomes.next = next.map(FutureExt::shared);
        drop(outcomes);
        self.wake = wake;
    }
}

impl Drop for PendingBatch {
    fn drop(&mut self) {
        if !self.is_decided() {
            self.outcomes.lock().next = None;
        }
    }
}
