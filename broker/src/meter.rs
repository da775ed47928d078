//! Lets a metrics server read a running broker.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use spanmq_api::internal::v1::ReplicaState;
use spanmq_engine::Gauges;
use spanmq_front::grpc::bearer_token;
use tokio::{sync::oneshot, time::timeout};
use tonic::codegen::http::HeaderMap;

use crate::{
    backend::EngineBackend,
    inbox::Command,
    process::{Process, blocking},
    timings::Timings,
};

const ANSWER_WITHIN: Duration = Duration::from_secs(3);

/// Give a clone to [`run`](crate::run()).
#[derive(Clone, Default)]
pub struct Meter(Arc<OnceLock<(Arc<Process>, Arc<EngineBackend>)>>);

/// One replica, now.
#[derive(Debug, Default)]
pub struct Readings {
    pub replica: ReplicaState,
    /// How many replicas its broker should have.
    pub replicas: usize,
    pub epoch: u64,
    pub is_attached: bool,
    /// The free and the total bytes.
    pub volume: Option<(u64, u64)>,
    /// Only a leader has these.
    pub leading: Option<(Gauges, Timings)>,
}

impl Meter {
    pub(crate) fn connect(&self, process: Arc<Process>, backend: Arc<EngineBackend>) {
        self.0.get_or_init(|| (process, backend));
    }

    /// Whether a request with these headers may be told the names of queues.
    pub async fn may_see_queues(&self, headers: &HeaderMap) -> bool {
        let Some((_, backend)) = self.0.get() else { return false };
        backend.auth.may_see_queues(bearer_token(headers)).await
    }

    /// `None` until the broker has started.
    pub async fn read(&self) -> Option<Readings> {
        let (process, backend) = self.0.get()?;
        let disk = process.disk.clone();
        let (reply, gauges) = oneshot::channel();
        let ask = async {
            backend.engine.send(Command::Measure(reply)).await;
            gauges.await
        };
        let leading = timeout(ANSWER_WITHIN, ask).await.ok().and_then(Result::ok);
        let space = blocking(move || disk.space()).await.ok();
        let replica = process.status.borrow().replica.clone();
        Some(Readings {
            replica,
            replicas: process.status.replicas().len().max(1),
            epoch: process.status.borrow().epoch(),
            is_attached: backend.operator.get().is_some(),
            volume: space.map(|space| (space.free_bytes, space.total_bytes)),
            leading,
        })
    }
}
