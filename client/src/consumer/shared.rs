//! What a consumer, its deliveries and its task share: the state, and who waits for what.

use std::{panic::RefUnwindSafe, sync::atomic::AtomicBool, time::Duration};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{settles::Settlement, state::State};
use crate::Error;

pub(super) struct Shared {
    pub state: Mutex<State>,
    pub timeout: Duration,
    pub is_stored: bool,
    /// Whether the home may send a key's next message before the last is settled.
    pub has_wide_window: bool,
    /// Set while a stored consumer has no call. What it has read ahead may be another's by now.
    pub is_in_doubt: AtomicBool,
    /// Wakes a receive that waits for the settles to be written.
    pub written: Notify,
    /// Wakes the application's receive.
    pub arrived: Notify,
    /// Wakes the task, when it had stopped reading.
    pub room: Notify,
}

/// No code of the application runs under the lock.
impl RefUnwindSafe for Shared {}

impl Shared {
    /// Makes a change after which there may be more to write, or a reason to read.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if let Some(writer) = state.writer.take() {
            writer.wake();
        }
        if state.is_paused && state.should_read() {
            state.is_paused = false;
            self.room.notify_one();
        }
        result
    }

    pub async fn flush(&self) -> Result<(), Error> {
        let last = self.state.lock().requests.last_outcome();
        // Settles are answered in order, and a failure among them is kept.
        let answered = Settlement::new(last, self.timeout).answered().await;
        let failure = self.state.lock().requests.failure.take();
        answered.and(failure.map_or(Ok(()), Err))
    }
}
