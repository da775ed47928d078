//! The control server: plans go down to brokers, and their reports come up.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{Stream, StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use prost::Message;
use spanmq_api::{
    internal::{
        CONTROL_PROTOCOL, OLDEST_CONTROL_PROTOCOL,
        v1::{
            Hello, Holdings, OpenStore, OverseeRequest, Overview, Plan, Report, TokenQuery,
            TokenVerdict,
            control_server::{self, Control},
        },
    },
    limits::MAX_BROKERS,
    v1::{BrokerInfo, Finding},
};
use spanmq_tls::{Credentials, Directory, Identity, Peer};
use tokio::{
    net::TcpListener,
    sync::{Notify, watch},
    time::timeout,
};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream, transport::Server};

use crate::{
    manifest::{MAX_REPLICAS, printable},
    observed::{Observed, ReplicaReport, unreplicated},
    plan::has_replica,
    saved_plan,
    tokens::TokenReviewer,
};

/// Room for a handover to every other broker, each with its obstacle.
const MAX_HOLDINGS_BYTES: usize = 128 << 10;
const MAX_DAMAGE_CHARS: usize = 500;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// A broker that vanishes without closing its connection is detached after these two.
const PING_AFTER: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(4);

/// Holds each network's latest plan and its brokers' reports. Clones share one state.
#[derive(Clone, Default)]
pub struct ControlServer {
    state: Arc<Mutex<State>>,
    changes: Arc<Notify>,
    reviewer: Option<Arc<TokenReviewer>>,
    has_tls: bool,
}

#[derive(Default)]
struct State {
    networks: HashMap<String, NetworkEntry>,
    /// Networks whose brokers have reported something new.
    changed: BTreeSet<String>,
    streams_opened: u64,
    /// The certificate that this server shows to each network.
    credentials: HashMap<String, Arc<Credentials>>,
}

struct NetworkEntry {
    observed: Observed,
    plans: watch::Sender<Arc<Plan>>,
    /// Why an edit of the manifest is stuck, for `spanmq doctor`.
    blocked: Option<String>,
    /// What the platform shows of the replicas, likewise.
    findings: Vec<Finding>,
    brokers: Vec<BrokerInfo>,
}

impl ControlServer {
    /// A server that requires brokers' certificates. It admits no broker of a network until it has
    /// [credentials](Self::set_credentials) for that network.
    pub fn with_tls() -> Self {
        Self { has_tls: true, ..Self::default() }
    }

    pub fn has_tls(&self) -> bool {
        self.has_tls
    }

    /// Sets the certificate for the network that it names. Open connections are not affected.
    pub fn set_credentials(&self, credentials: Credentials) {
        let network = credentials.identity().network.clone();
        self.state.lock().credentials.insert(network, credentials.into());
    }

    /// Without a reviewer, no token passes a review.
    pub fn with_reviewer(self, reviewer: TokenReviewer) -> Self {
        Self { reviewer: Some(reviewer.into()), ..self }
    }

    /// Sends a plan, which must have been saved, to its brokers. Until a network has a plan here
    /// they are refused with `UNAVAILABLE`, as they always are by an operator on standby.
    pub(crate) fn publish(&self, plan: Plan) {
        let plan = Arc::new(plan);
        let mut state = self.state.lock();
        let entry = state.networks.entry(plan.network.clone()).or_insert_with(|| NetworkEntry {
            observed: Observed::default(),
            plans: watch::Sender::new(plan.clone()),
            blocked: None,
            findings: Vec::new(),
            brokers: Vec::new(),
        });
        if entry.observed.sent.as_ref() != Some(&plan) {
            entry.observed.follow(plan.clone());
            entry.plans.send_replace(plan);
        }
    }

    pub(crate) fn set_blocked(&self, network: &str, why: Option<String>) {
        if let Some(entry) = self.state.lock().networks.get_mut(network) {
            entry.blocked = why;
        }
    }

    /// Sets what `spanmq doctor` and `spanmq topology` are told of where the replicas run.
    pub fn describe(&self, network: &str, brokers: Vec<BrokerInfo>, findings: Vec<Finding>) {
        if let Some(entry) = self.state.lock().networks.get_mut(network) {
            (entry.brokers, entry.findings) = (brokers, findings);
        }
    }

    /// Ends the streams of a network that is gone.
    pub fn forget(&self, network: &str) {
        let mut state = self.state.lock();
        state.networks.remove(network);
        state.credentials.remove(network);
    }

    pub fn observe(&self, network: &str) -> Observed {
        self.state
            .lock()
            .networks
            .get(network)
            .map(|entry| entry.observed.clone())
            .unwrap_or_default()
    }

    /// Waits for a network in which more than counters and progress has changed. Each change goes
    /// to one caller only. Safe to cancel.
    pub async fn changed(&self) -> String {
        loop {
            if let Some(network) = self.state.lock().changed.pop_first() {
                return network;
            }
            self.changes.notified().await;
        }
    }

    /// Serves the control stream until the future is dropped, and gRPC health for the kubelet.
    pub fn serve(
        &self,
        listener: TcpListener,
    ) -> BoxFuture<'static, Result<(), tonic::transport::Error>> {
        let (_reporter, health) = tonic_health::server::health_reporter();
        let state = self.state.clone();
        let directory: Directory = Arc::new(move |asked| {
            state.lock().credentials.get(asked?.network()).cloned().map(spanmq_tls::Answer::Party)
        });
        let incoming =
            spanmq_tls::accept(spanmq_tls::sockets(listener), self.has_tls.then_some(directory));
        let control =
            control_server::ControlServer::with_interceptor(self.clone(), Peer::admit_brokers);
        let router = Server::builder()
            .http2_keepalive_interval(Some(PING_AFTER))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(health)
            .add_service(control);
        Box::pin(router.serve_with_incoming(incoming))
    }

    fn mark_changed(&self, state: &mut State, network: &str) {
        state.changed.insert(network.into());
        self.changes.notify_one();
    }

    fn admit(&self, peer: &Peer, hello: Hello) -> Result<Session, Status> {
        let Hello { protocol, network, broker, incarnation, plan, replica, version: _ } = hello;
        peer.must_be(&Identity::broker(&network, &broker))?;
        if !(OLDEST_CONTROL_PROTOCOL..=CONTROL_PROTOCOL).contains(&protocol) {
            let older = if protocol > CONTROL_PROTOCOL { "operator" } else { "broker" };
            return Err(Status::failed_precondition(format!(
                "broker {} speaks control protocol {protocol}, and the operator \
                 {OLDEST_CONTROL_PROTOCOL} to {CONTROL_PROTOCOL}: upgrade the {older}",
                printable(&broker)
            )));
        }
        let plan = plan.filter(|plan| plan.epoch != 0);
        if let Some(plan) = &plan {
            saved_plan::check(plan)
                .map_err(|error| Status::failed_precondition(error.to_string()))?;
            if plan.network != network {
                return Err(Status::failed_precondition("its plan is for another network"));
            }
        }

        let mut state = self.state.lock();
        state.streams_opened += 1;
        let stream = state.streams_opened;
        let Some(entry) = state.networks.get_mut(&network) else {
            return Err(no_such_network());
        };
        if !has_replica(&entry.plans.borrow(), &broker, replica) {
            return Err(Status::unavailable("the network's plan has no such broker or replica"));
        }
        let brought = plan.map(Arc::new);
        let attached =
            ReplicaReport { stream, replica, incarnation, brought, ..ReplicaReport::default() };
        entry.observed.record(&broker, attached);
        let mut plans = entry.plans.subscribe();
        plans.mark_changed();
        self.mark_changed(&mut state, &network);
        Ok(Session { server: self.clone(), network, broker, replica, stream, plans })
    }
}

/// One replica's stream. Dropping it detaches the replica.
struct Session {
    server: ControlServer,
    network: String,
    broker: String,
    replica: u32,
    stream: u64,
    plans: watch::Receiver<Arc<Plan>>,
}

impl Session {
    /// `None` once the replica has been removed, or has opened a newer stream.
    fn observed<'a>(&self, state: &'a mut State) -> Option<&'a mut Observed> {
        let observed = &mut state.networks.get_mut(&self.network)?.observed;
        (observed.replica(&self.broker, self.replica)?.stream == self.stream).then_some(observed)
    }

    fn record(&self, report: Report) -> Result<(), Status> {
        let mut replica = report.replica.unwrap_or_else(unreplicated);
        replica.damage = replica.damage.chars().take(MAX_DAMAGE_CHARS).collect();
        let Report { epoch, bridges_up, store, holdings, forgotten, .. } = report;
        let Report { reachable, unreachable, credentials, volume_nearly_full, disk_full, .. } =
            report;
        let is_long = holdings.as_ref().is_some_and(|it| it.encoded_len() > MAX_HOLDINGS_BYTES)
            || bridges_up.len().max(forgotten.len()).max(unreachable.len()) > MAX_BROKERS
            || replica.members.len().max(replica.in_step.len()) > 2 * MAX_REPLICAS as usize;
        if epoch >= saved_plan::MAX_EPOCH || is_long {
            return Err(Status::invalid_argument("the report is out of range"));
        }
        let mut state = self.server.state.lock();
        let observed = self.observed(&mut state).ok_or_else(superseded)?;
        let old = observed.replica(&self.broker, self.replica).cloned().unwrap_or_default();
        let opening = |store: Option<OpenStore>| store.map(|it| (it.opening, it.loss_accepted));
        let standing = |it: &Option<Holdings>| it.clone().map(Holdings::without_progress);
        let has_changed = (old.epoch, &old.bridges_up, old.reachable, &old.state)
            != (epoch, &bridges_up, reachable, &replica)
            || (opening(old.store), &old.forgotten) != (opening(store), &forgotten)
            || standing(&old.holdings) != standing(&holdings)
            || (old.credentials, old.volume_nearly_full) != (credentials, volume_nearly_full)
            || (&old.unreachable, old.disk_full) != (&unreachable, disk_full);
        let new = ReplicaReport {
            state: replica,
            brought: old.brought.filter(|plan| plan.epoch >= epoch),
            epoch,
            bridges_up,
            reachable,
            unreachable,
            disk_full,
            round_trips_us: report.round_trips_us,
            counters: report.counters.unwrap_or_default(),
            store,
            holdings,
            forgotten,
            credentials,
            volume_nearly_full,
            ..old
        };
        observed.record(&self.broker, new);
        if has_changed {
            self.server.mark_changed(&mut state, &self.network);
        }
        Ok(())
    }

    /// Records reports until there is a plan to send. `None` when the broker has left.
    async fn next_plan(&mut self, reports: &mut Streaming<Report>) -> Result<Option<Plan>, Status> {
        loop {
            tokio::select! {
                report = reports.message() => match report? {
                    Some(report) => self.record(report)?,
                    None => return Ok(None),
                },
                changed = self.plans.changed() => {
                    changed.map_err(|_| superseded())?;
                    self.observed(&mut self.server.state.lock()).ok_or_else(superseded)?;
                    return Ok(Some(Plan::clone(&self.plans.borrow_and_update())));
                }
            }
        }
    }

    fn into_stream(self, reports: Streaming<Report>) -> impl Stream<Item = Result<Plan, Status>> {
        stream::try_unfold((self, reports), |(mut session, mut reports)| async move {
            let plan = session.next_plan(&mut reports).await?;
            Ok(plan.map(|plan| (plan, (session, reports))))
        })
    }
}

fn no_such_network() -> Status {
    Status::unavailable("this operator stands by, or has no such network")
}

fn superseded() -> Status {
    Status::unavailable("the broker was removed, or has attached again")
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut state = self.server.state.lock();
        if let Some(observed) = self.observed(&mut state) {
            observed.detach(&self.broker, self.replica);
            self.server.mark_changed(&mut state, &self.network);
        }
    }
}

#[tonic::async_trait]
impl Control for ControlServer {
    type AttachStream = BoxStream<Plan>;

    async fn attach(
        &self,
        request: Request<Streaming<Report>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let no_hello =
            || Status::invalid_argument("the first report must come at once, with hello");
        let (peer, mut reports) = (Peer::of(&request), request.into_inner());
        let first = timeout(HELLO_TIMEOUT, reports.message()).await.map_err(|_| no_hello())?;
        let mut first = first?.ok_or_else(no_hello)?;
        let session = self.admit(&peer, first.hello.take().ok_or_else(no_hello)?)?;
        session.record(first)?;
        Ok(Response::new(session.into_stream(reports).boxed()))
    }

    async fn oversee(
        &self,
        request: Request<OverseeRequest>,
    ) -> Result<Response<Overview>, Status> {
        let network = &request.get_ref().network;
        Peer::of(&request).must_be_beside(&Identity::operator(network))?;
        let state = self.state.lock();
        let entry = state.networks.get(network).ok_or_else(no_such_network)?;
        let plan = entry.plans.borrow().clone();
        let (findings, brokers) = (entry.findings.clone(), entry.brokers.clone());
        let overview = entry.observed.overview(&plan, entry.blocked.clone());
        Ok(Response::new(Overview { findings, brokers, ..overview }))
    }

    async fn invite(
        &self,
        _: Request<spanmq_api::internal::v1::InviteRequest>,
    ) -> Result<Response<spanmq_api::v1::InviteSiteResponse>, Status> {
        Err(Status::unimplemented("this operator makes no invitations"))
    }

    async fn review_token(
        &self,
        request: Request<TokenQuery>,
    ) -> Result<Response<TokenVerdict>, Status> {
        Peer::of(&request).must_be_beside(&Identity::operator(&request.get_ref().network))?;
        let query = request.into_inner();
        if !self.state.lock().networks.contains_key(&query.network) {
            return Err(no_such_network());
        }
        Ok(Response::new(match &self.reviewer {
            Some(reviewer) => reviewer.review(query).await?,
            None => TokenVerdict { user: String::new(), problem: "there is no cluster".into() },
        }))
    }
}
