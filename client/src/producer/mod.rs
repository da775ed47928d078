//! Publishing. Callers pack messages into [`Pending`]; the connection takes whatever is there
//! each time it can write, so batches grow with the load and no timer delays a message.

mod batch;
mod driver;
mod pending;
mod series;

use std::{
    fmt,
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use spanmq_api::v1::{OpenProducer, ProducerOpened};
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::batch::{Published, Receipt};
use self::{batch::unknown, driver::Driver, pending::Pending};
use crate::{Error, Message, MessageId, Reason, connection::Connection, lock::lock};

/// Publishes to any destinations. Its messages to one destination, in one delivery mode, arrive
/// in the order sent. Tasks can share one in an `Arc`.
///
/// After a reconnect, persistent messages are resent until their deadline and published once.
/// Transient ones are never resent. Where the producer cannot know whether a message was
/// published, it says [`Reason::OutcomeUnknown`]; any other error means that it was not.
///
/// Dropping a producer closes it in the background.
pub struct Producer {
    shared: Arc<Shared>,
    closing: DropGuard,
    task: JoinHandle<()>,
}

struct Shared {
    state: Mutex<State>,
    timeout: Duration,
    /// Wakes callers that wait for room.
    room: Notify,
    /// Wakes the task that watches deadlines, when it had none to watch.
    deadline_set: Notify,
}

#[derive(Default)]
struct State {
    pending: Pending,
    /// Counts calls, so that one that was given up takes no more batches.
    call: u64,
    /// The request side of the call, while it has nothing to write.
    writer: Option<Waker>,
    watching_deadlines: bool,
    ended: Option<Error>,
}

impl State {
    fn wake_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
    }
}

impl Shared {
    /// Makes a change after which there may be more to write, or room for more.
    fn release<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        state.wake_writer();
        drop(state);
        self.room.notify_waiters();
        result
    }

    fn try_send(&self, message: &Message) -> Result<Option<Receipt>, Error> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.ended {
            return Err(error.clone());
        }
        let receipt = state.pending.push(message, || Instant::now() + self.timeout)?;
        state.wake_writer();
        if !state.watching_deadlines {
            state.watching_deadlines = true;
            self.deadline_set.notify_one();
        }
        Ok(receipt)
    }

    async fn send_by(&self, message: &Message<'_>, deadline: Instant) -> Result<Receipt, Error> {
        loop {
            let room = self.room.notified();
            if let Some(receipt) = self.try_send(message)? {
                return Ok(receipt);
            }
            if timeout_at(deadline, room).await.is_err() {
                let (name, limit) = (&message.destination, self.timeout);
                let message = format!("no room for a message to {name} in {limit:?}");
                return Err(Error::new(Reason::TimedOut, message));
            }
        }
    }

    /// Waits until every message sent so far has an outcome.
    async fn settle(&self) {
        let receipts: Vec<_> = lock(&self.state).pending.undecided().collect();
        for receipt in receipts {
            let _ = receipt.await;
        }
    }

    fn take_failure(&self) -> Result<(), Error> {
        lock(&self.state).pending.take_failure().map_or(Ok(()), Err)
    }
}

impl Producer {
    pub(crate) async fn open(connection: Arc<Connection>) -> Result<Self, Error> {
        let labels = OpenProducer { name: connection.name.clone(), ..Default::default() };
        Ok(Self::open_as(connection, labels, false).await?.0)
    }

    pub(crate) async fn open_as(
        connection: Arc<Connection>,
        labels: OpenProducer,
        waits_while_connected: bool,
    ) -> Result<(Self, ProducerOpened), Error> {
        let pending = Pending::new(waits_while_connected);
        let shared = Arc::new(Shared {
            state: Mutex::new(State { pending, ..State::default() }),
            timeout: connection.timeout,
            room: Notify::new(),
            deadline_set: Notify::new(),
        });
        let driver = Driver::open(connection, shared.clone(), labels).await?;
        let (opened, closing) = (driver.opened(), CancellationToken::new());
        let task = tokio::spawn(driver.run(closing.clone()));
        Ok((Self { shared, closing: closing.drop_guard(), task }, opened))
    }

    /// `None` means that there is no room for the message now.
    pub(crate) fn try_send(&self, message: &Message) -> Result<Option<Receipt>, Error> {
        self.shared.try_send(message)
    }

    /// Ends at the first change after this call that may have made room.
    pub(crate) fn room(&self) -> impl Future<Output = ()> {
        self.shared.room.notified()
    }

    /// Cancels the stream, and resends nothing.
    pub(crate) fn abort(&self) {
        self.task.abort();
    }

    /// Publishes a message and waits until it is confirmed, for the client's timeout at most.
    /// To learn whether it was a duplicate, use [`send`](Self::send) and [`Receipt::outcome`].
    pub async fn publish(&self, message: Message<'_>) -> Result<MessageId, Error> {
        let deadline = Instant::now() + self.shared.timeout;
        let (receipt, waited) = match self.shared.try_send(&message)? {
            Some(receipt) => (receipt, false),
            None => (self.shared.send_by(&message, deadline).await?, true),
        };
        if !waited {
            return receipt.await;
        }
        let late = |_| Err(unknown("no broker confirmed the message in time"));
        timeout_at(deadline, receipt).await.unwrap_or_else(late)
    }

    /// Starts a message on its way, without waiting for its outcome. This is the fast way to
    /// publish many.
    ///
    /// It waits only while this destination is held back, and for the client's timeout at most.
    /// The receipt then has that timeout again. If this call fails or is cancelled, the message
    /// is not sent and the producer goes on working.
    pub async fn send(&self, message: Message<'_>) -> Result<Receipt, Error> {
        match self.shared.try_send(&message)? {
            Some(receipt) => Ok(receipt),
            None => self.shared.send_by(&message, Instant::now() + self.shared.timeout).await,
        }
    }

    /// Waits until every message sent so far has an outcome. Fails if any message has failed
    /// since the last flush, so that a caller who drops its receipts still learns of it.
    pub async fn flush(&self) -> Result<(), Error> {
        self.shared.settle().await;
        self.shared.take_failure()
    }

    /// Flushes, then tells the broker that this producer has gone.
    pub async fn close(self) -> Result<(), Error> {
        drop(self.closing);
        self.task.await.map_err(|_| unknown("the producer's runtime has stopped"))?;
        self.shared.take_failure()
    }

    /// Waits until the producer has ended for good, as when a broker tells it to quit.
    pub async fn ended(&self) -> Error {
        loop {
            let changed = self.shared.room.notified();
            if let Some(error) = &lock(&self.shared.state).ended {
                return error.clone();
            }
            changed.await;
        }
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").finish_non_exhaustive()
    }
}
