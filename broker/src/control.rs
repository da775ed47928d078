//! The control stream: reports go up to the operator and plans come down.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, Stream, StreamExt, stream};
use parking_lot::Mutex;
use spanmq_api::internal::{
    CONTROL_PROTOCOL,
    v1::{Hello, Holdings, OpenStore, Report, control_client::ControlClient},
};
use spanmq_tls::{Dialler, Identity, Keyring};
use tokio::{sync::watch, time::timeout};
use tonic::transport::{Channel, Endpoint};

use crate::{
    dial::{cause_of, redial_for_ever},
    process::Process,
    status::Status,
};

/// An older copy of a store is noticed only if it lacks something that has been reported.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

/// The connection to the operator, for unary calls, while the control stream is open.
#[derive(Clone, Default)]
pub struct OperatorClient(Arc<Mutex<Option<ControlClient<Channel>>>>);

impl OperatorClient {
    pub fn get(&self) -> Option<ControlClient<Channel>> {
        self.0.lock().clone()
    }

    pub fn is_attached(&self) -> bool {
        self.0.lock().is_some()
    }
}

/// The broker runs on its last plan while the operator is away, however long that is.
pub async fn attach_for_ever(
    endpoint: Endpoint,
    keyring: Option<Keyring>,
    process: Arc<Process>,
    operator: OperatorClient,
) -> String {
    let what = format!("the operator at {}", process.config.control);
    let dialler = Dialler::nearby(endpoint, keyring, Identity::operator(&process.config.network));
    let attempt = || attach(&dialler, &process, &operator).inspect(|_| *operator.0.lock() = None);
    redial_for_ever(&what, false, attempt).await
}

/// Returns `Ok` when a stream that brought a plan has ended.
async fn attach(
    dialler: &Dialler,
    process: &Arc<Process>,
    operator: &OperatorClient,
) -> Result<(), String> {
    let channel = dialler.connect().await.map_err(|error| cause_of(&error))?;
    let (first, status) = (first_report(process), process.status.subscribe());
    let reports = stream::iter([first.clone()]).chain(changes(status, first));
    let mut client = ControlClient::new(channel);
    let mut plans = client.attach(reports).await.map_err(|s| s.message().to_owned())?.into_inner();
    *operator.0.lock() = Some(client);
    let mut has_planned = false;
    loop {
        match plans.message().await {
            Ok(Some(plan)) => process.take_plan(plan).await,
            _ if has_planned => return Ok(()),
            Ok(None) => return Err("it sent no plan".into()),
            Err(status) => return Err(status.message().to_owned()),
        }
        has_planned = true;
    }
}

fn first_report(Process { config, status, .. }: &Process) -> Report {
    let status = status.borrow();
    let hello = Hello {
        protocol: CONTROL_PROTOCOL,
        network: config.network.clone(),
        broker: config.name.clone(),
        replica: config.replica,
        version: env!("CARGO_PKG_VERSION").into(),
        incarnation: status.incarnation,
        plan: status.latest_plan.as_ref().map(|wiring| wiring.plan().clone()),
    };
    Report { hello: Some(hello), ..report_of(&status) }
}

fn report_of(status: &Status) -> Report {
    let Status { credentials, volume_nearly_full, .. } = *status;
    Report {
        replica: Some(status.replica.clone()),
        credentials,
        volume_nearly_full,
        ..status.report.clone()
    }
}

fn without_progress(report: &Report) -> Report {
    let store = report.store.map(|store| OpenStore { committed: 0, ..store });
    let holdings = report.holdings.clone().map(Holdings::without_progress);
    let round_trips_us = Default::default();
    Report { hello: None, counters: None, round_trips_us, store, holdings, ..report.clone() }
}

/// A report at once when there is news, and at a slow pace while only counters and the log move.
fn changes(status: watch::Receiver<Status>, first: Report) -> impl Stream<Item = Report> + Send {
    stream::unfold((status, first), move |(mut status, last)| async move {
        loop {
            let is_new =
                |now: &Status| without_progress(&report_of(now)) != without_progress(&last);
            let has_changed =
                timeout(PROGRESS_EVERY, status.wait_for(is_new)).await.map(|r| r.is_ok());
            let report = report_of(&status.borrow());
            match has_changed {
                Ok(false) => return None,
                Err(_) if report == (Report { hello: None, ..last.clone() }) => {}
                _ => return Some((report.clone(), (status, report))),
            }
        }
    })
}
