//! The service for the brokers that run where this server does.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use spanmq_api::{
    internal::{
        CONTROL_PROTOCOL, OLDEST_CONTROL_PROTOCOL,
        v1::{
            Hello, InviteRequest, OverseeRequest, Overview, Plan, Report, TokenQuery, TokenVerdict,
            control_server::Control,
        },
    },
    v1::InviteSiteResponse,
};
use spanmq_tls::{Identity, Peer};
use tokio::{sync::watch, time::timeout};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use super::{
    joining, reports,
    state::{State, no_such_network},
};
use crate::{
    manifest::printable,
    observed::{Observed, ReplicaReport},
    plan::replica_count,
    saved_plan,
    tokens::TokenReviewer,
};

pub const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

pub struct BrokerService {
    pub state: Arc<Mutex<State>>,
    pub reviewer: Option<Arc<TokenReviewer>>,
}

/// Whether `who`, which speaks this protocol, and the operator understand each other.
pub fn check_protocol(kind: &str, who: &str, protocol: u32) -> Result<(), Status> {
    if (OLDEST_CONTROL_PROTOCOL..=CONTROL_PROTOCOL).contains(&protocol) {
        return Ok(());
    }
    let older = if protocol > CONTROL_PROTOCOL { "operator" } else { kind };
    Err(Status::failed_precondition(format!(
        "{kind} {} speaks control protocol {protocol}, and the operator \
         {OLDEST_CONTROL_PROTOCOL} to {CONTROL_PROTOCOL}: upgrade the {older}",
        printable(who)
    )))
}

pub fn no_hello() -> Status {
    Status::invalid_argument("the first report must come at once, with hello")
}

impl BrokerService {
    fn admit(&self, peer: &Peer, mut hello: Hello) -> Result<Session, Status> {
        let (network, broker, replica) =
            (hello.network.clone(), hello.broker.clone(), hello.replica);
        let here = self.state.lock().identity(&network).site;
        peer.must_be(&Identity::broker(&network, &broker).at(here.clone()))?;
        check_protocol("broker", &broker, hello.protocol)?;
        let plan = hello.plan.take().filter(|plan| plan.epoch != 0);
        if let Some(plan) = &plan {
            saved_plan::check(plan)
                .map_err(|error| Status::failed_precondition(error.to_string()))?;
            if plan.network != network {
                return Err(Status::failed_precondition("its plan is for another network"));
            }
        }

        let mut state = self.state.lock();
        let stream = state.next_stream();
        let entry = state.networks.get_mut(&network).ok_or_else(no_such_network)?;
        let (planned, site) = (entry.plan(), here.map(|it| it.site).unwrap_or_default());
        if !planned.brokers_at(&site).any(|it| it.name == broker && replica < replica_count(it)) {
            return Err(Status::unavailable("the network's plan has no such broker or replica"));
        }
        let attached =
            ReplicaReport { brought: plan.map(Arc::new), ..reports::attached(stream, &hello) };
        entry.observed.record(&broker, attached);
        let mut plans = entry.plans.subscribe();
        plans.mark_changed();
        state.mark_changed(&network);
        Ok(Session { state: self.state.clone(), network, broker, replica, stream, plans })
    }

    /// Refuses all but this place's brokers of `network`.
    fn check_caller<T>(&self, request: &Request<T>, network: &str) -> Result<Identity, Status> {
        let me = self.state.lock().identity(network);
        Peer::of(request).must_be_beside(&me).map(|()| me)
    }
}

/// One replica's stream. Dropping it detaches the replica.
struct Session {
    state: Arc<Mutex<State>>,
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
        let mut state = self.state.lock();
        let observed = self.observed(&mut state).ok_or_else(superseded)?;
        let old = observed.replica(&self.broker, self.replica).cloned().unwrap_or_default();
        if reports::record(observed, &self.broker, old, report)? {
            state.mark_changed(&self.network);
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
                    self.observed(&mut self.state.lock()).ok_or_else(superseded)?;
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

fn superseded() -> Status {
    Status::unavailable("the broker was removed, or has attached again")
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        if let Some(observed) = self.observed(&mut state) {
            observed.detach(&self.broker, self.replica);
            state.mark_changed(&self.network);
        }
    }
}

#[tonic::async_trait]
impl Control for BrokerService {
    type AttachStream = BoxStream<Plan>;

    async fn attach(
        &self,
        request: Request<Streaming<Report>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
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
        if self.check_caller(&request, network)?.site.is_some() {
            let uplink = self.state.lock().uplinks.get(network).cloned();
            let away = || Status::unavailable("this site does not reach the first cluster");
            return uplink.ok_or_else(away)?.oversee(request.into_inner()).await;
        }
        let state = self.state.lock();
        Ok(Response::new(state.networks.get(network).ok_or_else(no_such_network)?.overview()))
    }

    async fn invite(
        &self,
        request: Request<InviteRequest>,
    ) -> Result<Response<InviteSiteResponse>, Status> {
        let me = self.check_caller(&request, &request.get_ref().network)?;
        let invited =
            joining::invite(&self.state, &me, request.into_inner().request.unwrap_or_default());
        Ok(Response::new(invited.await?))
    }

    async fn review_token(
        &self,
        request: Request<TokenQuery>,
    ) -> Result<Response<TokenVerdict>, Status> {
        self.check_caller(&request, &request.get_ref().network)?;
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
