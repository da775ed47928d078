//! One spell of being the broker. A lone broker has one; a replica has one each time it leads.

use std::sync::Arc;

use futures::future::BoxFuture;
use spanmq_api::internal::v1::Report;
use spanmq_engine::{Fatal, Store, Wiring};
use spanmq_store::{Finished, Job};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    driver::Driver,
    handle::{Command, Inbox, unavailable},
    port::door::Door,
    process::Process,
};

/// Carries out the jobs of the core's log.
pub trait Writer: Send + Sync {
    /// It may never end, if the tenure is about to.
    fn write(&self, job: Job) -> BoxFuture<'static, Finished>;

    /// False while another replica could be leading.
    fn may_serve(&self) -> bool;
}

pub struct Tenure {
    pub store: Store,
    /// The plan that the store was opened with.
    pub wiring: Arc<Wiring>,
    pub writer: Box<dyn Writer>,
    /// Asks it to finish what is under way and end.
    pub resign: CancellationToken,
    /// How long the other brokers then have to acknowledge what it has sent.
    pub drain_ms: u64,
}

pub struct Offer {
    tenure: Tenure,
    ended: oneshot::Sender<Result<(), Fatal>>,
}

impl Tenure {
    /// Ends when it has resigned or failed. If this is dropped, it ends at once.
    pub async fn serve(self, process: &Process) -> Result<(), Fatal> {
        let (ended, outcome) = oneshot::channel();
        let _ = process.tenures.send(Offer { tenure: self, ended }).await;
        // A host that has panicked ends the process by itself.
        outcome.await.unwrap_or(Ok(()))
    }
}

/// Runs each tenure, and between them turns away what is meant for the core.
pub async fn host(
    process: Arc<Process>,
    mut inbox: Inbox,
    mut offers: mpsc::Receiver<Offer>,
) -> String {
    let handle = &process.handle;
    let rest = || {
        handle.status.send_modify(|status| {
            let epoch = status.offered.as_ref().map_or(0, |wiring| wiring.plan().epoch);
            // A lone broker reports its store before it serves.
            let store = status.report.store.filter(|_| status.wiring.is_none());
            (status.wiring, status.report) = (None, Report { epoch, store, ..Report::default() });
        });
    };
    loop {
        tokio::select! {
            biased;
            Some(Offer { tenure, mut ended }) = offers.recv() => {
                let mut driver = Driver::new(process.clone(), tenure);
                let outcome = tokio::select! {
                    biased;
                    () = ended.closed() => Ok(()),
                    outcome = driver.run(&mut inbox) => outcome,
                };
                driver.dismiss("the broker is changing its leader");
                rest();
                let _ = ended.send(outcome);
            }
            Some((command, _permit)) = inbox.recv() => match command {
                Command::Open { outlet, .. } => outlet.fail(match &*handle.door.borrow() {
                    Door::Closed(why) => unavailable(why),
                    _ => unavailable("the broker is changing its leader"),
                }),
                Command::Plan(_) => rest(),
                Command::Input(_) | Command::Produce { .. } | Command::Dismiss { .. } | Command::Bridge(_) | Command::Measure(_) => {}
            },
            else => return "the broker's inbox has closed".into(),
        }
    }
}
