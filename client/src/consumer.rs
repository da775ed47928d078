//! Receiving. A task for each consumer owns what it wants, and declares that whole on each
//! connection: there are no commands to replay.

use std::{sync::Arc, time::Duration, vec};

use futures::{StreamExt, stream};
use spanmq_api::{
    Pattern,
    limits::MAX_FRAME_BYTES,
    v1::{ConsumeRequest, ConsumeResponse, DeliveryBatch, Quit, Subscribe},
};
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Streaming, transport::Channel};

use crate::{
    Error, Event, Gap, GapReason, Reason,
    connection::{Connection, Turn, broker, from_status, response, told_to_quit, unique_id},
    delivery::Deliveries,
};

/// Responses read ahead of the application. Past this the stream is not read, so the broker
/// sees that the subscriber is slow.
const READ_AHEAD: usize = 4;

/// What to receive. A string converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Subscription {
    destination: String,
}

impl Subscription {
    /// A topic, or a pattern in which `*` stands for one word and a final `>` for one or more.
    pub fn new(destination: impl Into<String>) -> Self {
        Self { destination: destination.into() }
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Subscription {
    fn from(destination: &T) -> Self {
        Self::new(destination.as_ref())
    }
}

impl From<String> for Subscription {
    fn from(destination: String) -> Self {
        Self::new(destination)
    }
}

/// An open subscription. Dropping it unsubscribes in the background.
#[derive(Debug)]
pub struct Consumer {
    current: Deliveries,
    batches: vec::IntoIter<DeliveryBatch>,
    arrivals: mpsc::Receiver<Arrival>,
    ended: Option<Error>,
    closing: DropGuard,
    task: JoinHandle<Result<(), Error>>,
}

#[derive(Debug)]
enum Arrival {
    Batches(Vec<DeliveryBatch>),
    Gap(Gap),
    Ended(Error),
}

impl Consumer {
    pub(crate) async fn open(
        connection: Arc<Connection>,
        subscription: Subscription,
    ) -> Result<Self, Error> {
        let mut declaration = Declaration(Subscribe {
            destination: subscription.destination.parse::<Pattern>()?.to_string(),
            name: connection.name.clone(),
            consumer_id: unique_id(),
            packed: true,
            max_response_bytes: MAX_FRAME_BYTES as u64,
            ..Subscribe::default()
        });
        let (call, turn) = connection.attempt_in_time(|to| declaration.declare(to)).await?;

        let (sender, arrivals) = mpsc::channel(READ_AHEAD);
        let closing = CancellationToken::new();
        let reader = Reader { connection, declaration, call, turn, arrivals: sender };
        Ok(Self {
            current: Deliveries::default(),
            batches: Vec::new().into_iter(),
            arrivals,
            ended: None,
            task: tokio::spawn(reader.run(closing.clone())),
            closing: closing.drop_guard(),
        })
    }

    /// Waits for the next event, through any number of reconnects. An error is final, such as
    /// [`Reason::Quit`]. Cancelling this call loses nothing.
    pub async fn receive(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.buffered() {
                return Ok(event);
            }
            if let Some(error) = &self.ended {
                return Err(error.clone());
            }
            let arrival = self.arrivals.recv().await.unwrap_or_else(|| Arrival::Ended(stopped()));
            if let Some(gap) = self.take(arrival) {
                return Ok(gap);
            }
        }
    }

    /// As [`receive`](Self::receive), but gives `None` once `wait` has passed, connected or not.
    pub async fn receive_within(&mut self, wait: Duration) -> Result<Option<Event>, Error> {
        timeout(wait, self.receive()).await.ok().transpose()
    }

    /// The next event, if it has already arrived in this process.
    #[inline]
    pub fn buffered(&mut self) -> Option<Event> {
        loop {
            if let Some(delivery) = self.current.next() {
                return Some(Event::Message(delivery));
            }
            if let Some(batch) = self.batches.next() {
                self.current = Deliveries::new(batch);
                continue;
            }
            let arrival = self.arrivals.try_recv().ok()?;
            if let Some(gap) = self.take(arrival) {
                return Some(gap);
            }
        }
    }

    /// Unsubscribes, and waits until the broker has let go of this consumer.
    pub async fn close(self) -> Result<(), Error> {
        drop(self.closing);
        self.task.await.unwrap_or_else(|_| Err(stopped()))
    }

    fn take(&mut self, arrival: Arrival) -> Option<Event> {
        match arrival {
            Arrival::Batches(batches) => self.batches = batches.into_iter(),
            Arrival::Gap(gap) => return Some(Event::Gap(gap)),
            Arrival::Ended(error) => self.ended = Some(error),
        }
        None
    }
}

fn stopped() -> Error {
    Error::new(Reason::Quit, "the runtime that this consumer was made on has stopped")
}

/// All that a consumer wants.
struct Declaration(Subscribe);

/// One `Consume` call.
struct Call {
    requests: mpsc::Sender<ConsumeRequest>,
    responses: Streaming<ConsumeResponse>,
}

impl Declaration {
    fn declare(&mut self, channel: Channel) -> impl Future<Output = Result<Call, Error>> + use<> {
        self.0.generation += 1;
        let first = ConsumeRequest { subscribe: Some(self.0.clone()), ..Default::default() };
        async {
            let (requests, later) = mpsc::channel(1);
            let all = stream::iter([first]).chain(ReceiverStream::new(later));
            let responses = broker(channel).consume(all).await.map_err(from_status)?.into_inner();
            let mut call = Call { requests, responses };
            while call.read().await?.subscribed.is_none() {}
            Ok(call)
        }
    }
}

impl Call {
    async fn read(&mut self) -> Result<ConsumeResponse, Error> {
        match response(self.responses.message().await)? {
            ConsumeResponse { quit: Some(quit), .. } => Err(told_to_quit(&quit.reason)),
            response => Ok(response),
        }
    }

    /// A call that has already broken ends at once, and its subscription went with it.
    async fn quit(mut self) {
        let quit = ConsumeRequest { quit: Some(Quit::default()), ..Default::default() };
        let _ = self.requests.send(quit).await;
        drop(self.requests);
        while let Ok(Some(_)) = self.responses.message().await {}
    }
}

/// The task behind a [`Consumer`].
struct Reader {
    connection: Arc<Connection>,
    declaration: Declaration,
    call: Call,
    turn: Turn,
    arrivals: mpsc::Sender<Arrival>,
}

impl Reader {
    async fn run(mut self, closing: CancellationToken) -> Result<(), Error> {
        let relay = async {
            let error = self.relay().await;
            self.hand_over(Arrival::Ended(error)).await;
        };
        closing.run_until_cancelled(relay).await;
        let limit = self.connection.timeout;
        timeout(limit, self.call.quit()).await.map_err(|_| {
            Error::new(Reason::TimedOut, format!("no answer to the unsubscribe in {limit:?}"))
        })
    }

    /// Returns the error that ends the subscription for good.
    async fn relay(&mut self) -> Error {
        loop {
            match self.call.read().await {
                Ok(ConsumeResponse { batches, gap, .. }) => {
                    if !batches.is_empty() {
                        self.hand_over(Arrival::Batches(batches)).await;
                    }
                    if let Some(gap) = gap {
                        self.hand_over(Arrival::Gap(Gap::from_wire(gap))).await;
                    }
                }
                Err(cause) if cause.reason() == Reason::Unavailable => {
                    let declare = |channel| self.declaration.declare(channel);
                    match self.connection.reopen(self.turn, &cause, declare).await {
                        Ok(reopened) => (self.call, self.turn) = reopened,
                        Err(error) => return error,
                    }
                    let detail = format!("subscribed again after losing the connection: {cause}");
                    let gap = Gap { reason: GapReason::Reconnected, detail };
                    self.hand_over(Arrival::Gap(gap)).await;
                }
                Err(error) => return error,
            }
        }
    }

    async fn hand_over(&mut self, arrival: Arrival) {
        // If the consumer is gone, `closing` has been cancelled too.
        let _ = self.arrivals.send(arrival).await;
    }
}
