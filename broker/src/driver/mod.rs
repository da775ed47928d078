//! The task that owns the inbox. It runs an engine while this process is the broker, and in between
//! refuses what is meant for one.

mod cut_off;
mod engine_loop;

use std::sync::Arc;

use spanmq_api::{internal::v1::Report, unavailable};
use spanmq_engine::Fatal;
use spanmq_front::Route;
use tokio::sync::{mpsc, oneshot};

use self::engine_loop::Driver;
pub use self::engine_loop::{EngineRun, LogWriter};
use crate::{
    auth::Refusals,
    bridge::{Bridges, Connector},
    control::OperatorClient,
    inbox::{Command, Inbox},
    process::Process,
    status::Status,
};

const CHANGING_LEADER: &str = "the broker is changing its leader";

/// Asks the task for a run, and hears how it ended.
pub struct EngineRunner(mpsc::Sender<(EngineRun, oneshot::Sender<Result<(), Fatal>>)>);

impl EngineRunner {
    /// Also gives the task, which returns why it has stopped.
    pub fn new(
        process: Arc<Process>,
        bridges: Connector,
        refusals: Arc<Refusals>,
        operator: OperatorClient,
        mut inbox: Inbox,
    ) -> (Self, impl Future<Output = String>) {
        let (sender, mut runs) = mpsc::channel(1);
        let runner = Self(sender);
        let task = async move {
            loop {
                tokio::select! {
                    biased;
                    Some((run, mut ended)) = runs.recv() => {
                        let bridges = Bridges::new(bridges.clone());
                        let mut driver =
                            Driver::new(process.clone(), bridges, refusals.clone(), operator.clone(), run);
                        let outcome = tokio::select! {
                            biased;
                            () = ended.closed() => Ok(()),
                            outcome = driver.run(&mut inbox) => outcome,
                        };
                        driver.dismiss(CHANGING_LEADER);
                        process.status.send_modify(show_no_engine);
                        let _ = ended.send(outcome);
                    }
                    Some((command, _held)) = inbox.recv() => match command {
                        Command::Open { responder, .. } => match &*process.status.route.borrow() {
                            Route::Refuse(why) => responder.fail(unavailable(why)),
                            _ => responder.fail(unavailable(CHANGING_LEADER)),
                        },
                        Command::Plan(_) => process.status.send_modify(show_no_engine),
                        _ => {}
                    },
                    else => return "the broker's inbox has closed".into(),
                }
            }
        };
        (runner, task)
    }

    /// Ends when the engine has stopped or failed. If this is dropped, the engine ends at once.
    pub async fn run(&self, run: EngineRun) -> Result<(), Fatal> {
        let (ended, outcome) = oneshot::channel();
        let _ = self.0.send((run, ended)).await;
        // If the task has panicked, that ends the process.
        outcome.await.unwrap_or(Ok(()))
    }
}

fn show_no_engine(status: &mut Status) {
    // A lone broker reports its store before it serves.
    let store = status.report.store.filter(|_| status.serving_plan.is_none());
    let report = Report { epoch: status.epoch(), store, ..Report::default() };
    (status.serving_plan, status.report) = (None, report);
}
