//! Counts the open calls and streams, to limit them and to let a stop wait for them.

use std::{sync::Arc, time::Duration};

use spanmq_api::{Error, Reason, limits::MAX_STREAMS, unavailable};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

/// What is open, and how far a stop has got.
pub struct Shutdown {
    permits: Arc<Semaphore>,
    pub calls: TaskTracker,
    pub streams: TaskTracker,
    /// The stages of a stop. First nothing new is taken.
    pub stopping: CancellationToken,
    /// Then consumers hand back what they hold.
    pub releasing: CancellationToken,
    /// What still has no answer then is given up.
    pub abandoned: CancellationToken,
}

/// Counts a call or a stream against the limit. A stop waits until its `work` is dropped.
pub struct Permit {
    _counted: OwnedSemaphorePermit,
    pub work: Option<TaskTrackerToken>,
}

pub fn stopping() -> Error {
    unavailable("the sidecar is stopping")
}

impl Shutdown {
    pub fn new() -> Self {
        let (calls, streams, stopping, releasing, abandoned) = Default::default();
        let permits = Arc::new(Semaphore::new(MAX_STREAMS as usize));
        Self { permits, calls, streams, stopping, releasing, abandoned }
    }

    /// Adds one to `calls` or to `streams`.
    pub fn permit(&self, among: &TaskTracker) -> Result<Permit, Error> {
        if self.stopping.is_cancelled() {
            return Err(stopping());
        }
        let _counted = self.permits.clone().try_acquire_owned().map_err(|_| {
            let message = format!("this sidecar has its limit of {MAX_STREAMS} streams");
            Error::new(Reason::LimitReached, message)
        })?;
        Ok(Permit { _counted, work: Some(among.token()) })
    }

    /// Goes through the stages of a stop, within `limit`.
    pub async fn drain(&self, limit: Duration) {
        self.stopping.cancel();
        self.calls.close();
        self.streams.close();
        let all = async {
            // A commit or an acknowledgement would fail if its deliveries were handed back first.
            let _ = timeout(limit / 2, self.calls.wait()).await;
            self.releasing.cancel();
            tokio::join!(self.calls.wait(), self.streams.wait())
        };
        if timeout(limit, all).await.is_err() {
            let (calls, streams) = (self.calls.len(), self.streams.len());
            tracing::warn!(calls, streams, "stopping with no answer from upstream after {limit:?}");
        }
        self.abandoned.cancel();
    }
}
