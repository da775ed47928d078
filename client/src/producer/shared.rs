//! What a producer's callers share with its task: the pending batches, and who waits for what.

use std::{panic::RefUnwindSafe, task::Waker, time::Duration};

use parking_lot::Mutex;
use spanmq_api::v1::Quit;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{batch::Receipt, pending::Pending};
use crate::{Error, Message, Reason, grpc::told_to_quit};

pub(crate) struct Shared {
    pub state: Mutex<State>,
    pub timeout: Duration,
    /// Wakes callers that wait for room.
    pub room: Notify,
    /// Wakes the task that watches deadlines, when it had none to watch.
    pub deadline_set: Notify,
}

#[derive(Default)]
pub(crate) struct State {
    pub(super) pending: Pending,
    /// Counts calls, so that one that was given up takes no more batches.
    pub call: u64,
    /// The request side of the call, while it has nothing to write.
    pub writer: Option<Waker>,
    pub watching_deadlines: bool,
    pub ended: Option<Error>,
    /// Set if a broker has told the producer to quit.
    pub quit: Option<Quit>,
}

impl State {
    fn wake_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
    }
}

/// No code of the application runs under the lock.
impl RefUnwindSafe for Shared {}

impl Shared {
    /// Records a broker's quit, and gives the error that the producer ends with.
    pub fn told_to_quit(&self, quit: Quit) -> Error {
        told_to_quit(&self.state.lock().quit.insert(quit).reason)
    }

    /// Makes a change after which there may be more to write, or room for more.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.wake_writer();
        drop(state);
        self.room.notify_waiters();
        result
    }

    /// `None` means that there is no room for the message now.
    pub fn try_send(&self, message: &Message) -> Result<Option<Receipt>, Error> {
        let mut state = self.state.lock();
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

    pub async fn send_by(
        &self,
        message: &Message<'_>,
        deadline: Instant,
    ) -> Result<Receipt, Error> {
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
    pub async fn all_decided(&self) {
        let receipts: Vec<_> = self.state.lock().pending.undecided().collect();
        for receipt in receipts {
            let _ = receipt.await;
        }
    }

    pub fn take_failure(&self) -> Result<(), Error> {
        self.state.lock().pending.take_failure().map_or(Ok(()), Err)
    }
}
