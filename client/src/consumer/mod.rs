//! Receiving. All that a consumer wants is one [`State`], which a task declares whole on each
//! connection: there are no commands to replay.

mod batch;
mod delivery;
mod driver;
mod returned;
mod settles;
mod shared;
mod state;
mod tokens;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::{JoinHandle, yield_now},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use self::{
    batch::ReceivedBatch,
    delivery::Deliveries,
    driver::Driver,
    settles::stopped,
    shared::Shared,
    state::{Arrival, State},
};
pub use self::{
    delivery::{Delivery, Event},
    settles::Settlement,
};
use crate::{Error, Reason, Subscription, connection::Connection};

/// How often a receive that has no need to wait lets the connection's tasks run.
const YIELD_EVERY: Duration = Duration::from_millis(1);
/// How long it then waits for a congested connection to take the settles.
const WRITE_PATIENCE: Duration = Duration::from_millis(20);

/// An open subscription. Dropping it closes it in the background.
///
/// Each message from a queue or a durable subscription must be settled, with
/// [`Delivery::ack`](crate::Delivery::ack) or its like.
pub struct Consumer {
    current: Deliveries,
    yielded_at: Instant,
    shared: Arc<Shared>,
    closing: CancellationToken,
    task: JoinHandle<Result<(), Error>>,
}

/// A receive in progress. However that ends, its pull ends with it.
struct Receiving(Arc<Shared>);

impl Drop for Receiving {
    fn drop(&mut self) {
        self.0.change(State::end_receive);
    }
}

impl Consumer {
    pub(crate) async fn open(
        connection: Arc<Connection>,
        subscription: Subscription,
    ) -> Result<Self, Error> {
        let (subscribe, is_stored) = subscription.into_wire(&connection.name)?;
        let shared = Arc::new(Shared {
            is_stored,
            has_wide_window: is_stored && (subscribe.key_window > 1 || subscribe.settles_together),
            is_in_doubt: AtomicBool::new(false),
            written: Notify::new(),
            state: Mutex::new(State::new(subscribe, is_stored)),
            timeout: connection.timeout,
            arrived: Notify::new(),
            room: Notify::new(),
        });
        let driver = Driver::open(connection, shared.clone()).await?;
        let closing = CancellationToken::new();
        let task = tokio::spawn(driver.run(closing.clone()));
        Ok(Self {
            current: Deliveries::default(),
            yielded_at: Instant::now(),
            shared,
            closing,
            task,
        })
    }

    /// Waits for the next event, through any number of reconnects. An error is final, such as
    /// [`Reason::Quit`]. Cancelling this call loses nothing.
    pub async fn receive(&mut self) -> Result<Event, Error> {
        self.catch_up().await;
        self.next_event().await
    }

    async fn next_event(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.fetch(false).await? {
                return Ok(event);
            }
        }
    }

    /// As [`receive`](Self::receive), but gives `None` once `wait` has passed, connected or not.
    /// With prefetch 0, the wait must allow for the way to the queue's home and back.
    pub async fn receive_within(&mut self, wait: Duration) -> Result<Option<Event>, Error> {
        self.catch_up().await;
        timeout(wait, self.next_event()).await.ok().transpose()
    }

    /// Does not wait for a message to be published. With prefetch 0 it asks the broker for one
    /// that is waiting; otherwise it takes only what has arrived.
    pub async fn try_receive(&mut self) -> Result<Option<Event>, Error> {
        self.catch_up().await;
        let limit = self.shared.timeout;
        let late = |_| Err(Error::new(Reason::TimedOut, format!("no answer in {limit:?}")));
        timeout(limit, self.fetch(true)).await.unwrap_or_else(late)
    }

    /// The next event, if it has already arrived in this process.
    #[inline]
    pub fn buffered(&mut self) -> Option<Event> {
        loop {
            if self.shared.is_in_doubt.load(Relaxed) {
                return None;
            }
            if let Some(delivery) = self.current.next() {
                if delivery.is_revoked() || self.shared.has_wide_window && !self.admit(&delivery) {
                    continue;
                }
                return Some(Event::Message(delivery));
            }
            let gap = self.shared.change(|state| match state.take()? {
                Arrival::Gap(gap) => Some(Some(gap)),
                Arrival::Batch(batch) => {
                    let batch = Arc::new(ReceivedBatch::new(batch, &self.shared));
                    batch.tokens().inspect(|tokens| state.track(tokens));
                    self.current = Deliveries::new(batch);
                    Some(None)
                }
            })?;
            if let Some(gap) = gap {
                return Some(Event::Gap(gap));
            }
        }
    }

    /// Waits until all that has been settled so far is confirmed. Fails if an acknowledgement has
    /// failed since the last flush, so that a caller who drops its [`Settlement`]s learns of it.
    pub async fn flush(&self) -> Result<(), Error> {
        self.shared.flush().await
    }

    /// Flushes, hands back what is not settled at no cost to its delivery count, and waits until
    /// the broker has let go of this consumer. A durable subscription stays.
    pub async fn close(mut self) -> Result<(), Error> {
        self.begin_close();
        (&mut self.task).await.unwrap_or_else(|_| Err(stopped()))
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.shared.is_stored
    }

    /// Releases a delivery that would pass one of its key that has been given back.
    fn admit(&self, delivery: &Delivery) -> bool {
        if self.shared.state.lock().returned.is_empty() {
            return true;
        }
        let (Some(key), Some(token)) = (delivery.key(), delivery.stored_token()) else {
            return true;
        };
        let is_in_order = self.shared.state.lock().returned.admit(key, token.offset);
        if !is_in_order {
            delivery.release();
        }
        is_in_order
    }

    /// A worker that always finds a delivery buffered never waits, and so could keep its own
    /// settles from going out and revocations from coming in. Quick jobs still share a request.
    async fn catch_up(&mut self) {
        if !self.shared.is_stored || self.yielded_at.elapsed() < YIELD_EVERY {
            return;
        }
        self.yielded_at = Instant::now();
        let written = self.shared.written.notified();
        let (has_unseen, is_written) = {
            let state = self.shared.state.lock();
            (state.has_unseen(), state.requests.wants.has_written_settles())
        };
        if !has_unseen && self.current.is_empty() || self.shared.is_in_doubt.load(Relaxed) {
            return;
        }
        if !is_written {
            let _ = timeout(WRITE_PATIENCE, written).await;
        }
        // Once for the socket to be polled, and once for the tasks that this wakes.
        yield_now().await;
        yield_now().await;
        self.yielded_at = Instant::now();
    }

    async fn fetch(&mut self, no_wait: bool) -> Result<Option<Event>, Error> {
        if let Some(event) = self.buffered() {
            return Ok(Some(event));
        }
        let receiving = Receiving(self.shared.clone());
        receiving.0.change(|state| state.begin_receive(no_wait));
        loop {
            // Read first: whatever came before the end is then still handed out.
            let (ended, pulls, is_pulling) = {
                let state = self.shared.state.lock();
                (state.ended.clone(), state.requests.wants.pulls(), state.is_pulling())
            };
            match (self.buffered(), ended) {
                (Some(event), _) => return Ok(Some(event)),
                (None, Some(error)) => return Err(error),
                (None, None) if no_wait && !is_pulling => return Ok(None),
                (None, None) => {
                    // What served the pull was not to be handed out.
                    if pulls && !is_pulling {
                        self.shared.change(|state| state.begin_receive(no_wait));
                    }
                    self.shared.arrived.notified().await;
                }
            }
        }
    }

    fn begin_close(&mut self) {
        let current = std::mem::take(&mut self.current);
        // A clean close charges nothing, so a message that causes panics would come for ever.
        let has_crashed = thread::panicking() && current.has_unsettled();
        self.shared.change(|state| {
            state.has_crashed |= has_crashed;
            current.abandon().map(|unseen| state.put_back(unseen))
        });
        self.closing.cancel();
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.begin_close();
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").finish_non_exhaustive()
    }
}
