//! The control stream: reports go up to the operator and plans come down.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use spanmq_api::internal::{
    CONTROL_PROTOCOL,
    v1::{Hello, OpenStore, Plan, Report, control_client::ControlClient},
};
use tokio::{sync::watch, time::timeout};
use tonic::transport::Endpoint;

use super::{
    Config,
    bridge::{Backoff, cause_of},
    data_dir::DataDir,
    handle::{Command, Handle, Status},
};
use crate::core::Wiring;

/// An older copy of a store is noticed only if it lacks something that has been reported.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

struct Control {
    config: Config,
    handle: Handle,
    data: Arc<DataDir>,
    /// Of the last plan passed to the driver.
    epoch: u64,
}

/// The broker runs on its last plan while the operator is away, however long that is.
pub async fn attach_for_ever(
    operator: Endpoint,
    config: Config,
    handle: Handle,
    data: Arc<DataDir>,
) -> String {
    let what = format!("the operator at {}", config.control);
    let mut control = Control { config, handle, data, epoch: 0 };
    let mut backoff = Backoff::default();
    loop {
        backoff.after(&what, control.attach(&operator).await).await;
    }
}

impl Control {
    /// Returns `Ok` when a stream that brought a plan has ended.
    async fn attach(&mut self, operator: &Endpoint) -> Result<(), String> {
        let channel = operator.connect().await.map_err(|error| cause_of(&error))?;
        let first = self.first_report();
        let reports =
            stream::iter([first.clone()]).chain(changes(self.handle.status.subscribe(), first));
        let mut client = ControlClient::new(channel);
        let mut plans =
            client.attach(reports).await.map_err(|s| s.message().to_owned())?.into_inner();
        let mut has_planned = false;
        loop {
            match plans.message().await {
                Ok(Some(plan)) => self.take(plan).await,
                _ if has_planned => return Ok(()),
                Ok(None) => return Err("it sent no plan".into()),
                Err(status) => return Err(status.message().to_owned()),
            }
            has_planned = true;
        }
    }

    fn first_report(&mut self) -> Report {
        let status = self.handle.status.borrow();
        let plan = status.wiring.as_ref().map(|wiring| wiring.plan().clone());
        let epoch = plan.as_ref().map_or(0, |plan| plan.epoch);
        self.epoch = self.epoch.max(epoch);
        let hello = Hello {
            protocol: CONTROL_PROTOCOL,
            network: self.config.network.clone(),
            broker: self.config.name.clone(),
            incarnation: status.incarnation,
            plan,
            replica: 0,
        };
        Report { hello: Some(hello), epoch, ..status.report.clone() }
    }

    async fn take(&mut self, plan: Plan) {
        if plan.epoch <= self.epoch || plan.network != self.config.network {
            return;
        }
        let epoch = plan.epoch;
        let wiring = match Wiring::new(plan.clone(), &self.config.name) {
            Ok(wiring) => wiring,
            Err(error) => return tracing::warn!(epoch, "a plan is not used: {error}"),
        };
        let data = self.data.clone();
        let _ = tokio::task::spawn_blocking(move || data.save_plan(&plan)).await;
        self.epoch = epoch;
        self.handle.status.send_modify(|status| status.offered = Some(Arc::new(wiring.clone())));
        self.handle.notify(Command::Plan(wiring.into()));
    }
}

fn without_progress(report: &Report) -> Report {
    let store = report.store.map(|store| OpenStore { committed: 0, ..store });
    Report { hello: None, counters: None, store, ..report.clone() }
}

/// A report at once when there is news, and at a slow pace while only the counters and the log move.
fn changes(status: watch::Receiver<Status>, first: Report) -> impl Stream<Item = Report> + Send {
    stream::unfold((status, first), move |(mut status, last)| async move {
        loop {
            // Until the driver has caught up with the stored plan, its report is older than `first`.
            let is_new = |now: &Status| {
                now.report.epoch >= last.epoch
                    && without_progress(&now.report) != without_progress(&last)
            };
            let has_changed =
                timeout(PROGRESS_EVERY, status.wait_for(is_new)).await.map(|r| r.is_ok());
            let report = status.borrow().report.clone();
            match has_changed {
                Ok(false) => return None,
                Err(_) if (report.counters, report.store) == (last.counters, last.store) => {}
                _ => return Some((report.clone(), (status, report))),
            }
        }
    })
}
