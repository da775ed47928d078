//! Publishing. Callers pack messages into [`Pending`]; the connection takes whatever is there
//! each time it can write, so batches grow with the load and no timer delays a message.

mod batch;
mod driver;
mod pending;
mod series;
mod shared;

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use spanmq_api::v1::{OpenProducer, ProducerOpened};
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::batch::{Published, Receipt};
use self::{
    batch::unknown,
    driver::Driver,
    pending::Pending,
    shared::{Shared, State},
};
use crate::{Error, Message, MessageId, connection::Connection};

/// Publishes to any destinations. Its messages to one destination, in one delivery mode, arrive
/// in the order sent. Tasks can share one in an `Arc`.
///
/// After a reconnect, persistent messages are resent until their deadline and published once.
/// Transient ones are never resent. Where the producer cannot know whether a message was
/// published, it says [`Reason::OutcomeUnknown`]; any other error means that it was not.
///
/// Dropping a producer closes it in the background.
pub struct Producer {
    pub(crate) shared: Arc<Shared>,
    closing: DropGuard,
    pub(crate) task: JoinHandle<()>,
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

    /// Publishes a message and waits until it is confirmed, for the client's timeout at most.
    /// To learn whether it was a duplicate, use [`send`](Self::send) and [`Receipt::outcome`].
    pub async fn publish(&self, message: Message<'_>) -> Result<MessageId, Error> {
        let deadline = Instant::now() + self.shared.timeout;
        if let Some(receipt) = self.shared.try_send(&message)? {
            return receipt.await;
        }
        let receipt = self.shared.send_by(&message, deadline).await?;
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
        self.shared.all_decided().await;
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
            if let Some(error) = &self.shared.state.lock().ended {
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
