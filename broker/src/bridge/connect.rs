//! Opens a bridge, from the side that dials and from the side that answers.

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use spanmq_api::{
    budget::Budget,
    internal::v1::{
        AwaitLeadRequest, AwaitLeadResponse, Frame, Greeting, PlannedBroker,
        peer_client::PeerClient, peer_server::Peer,
    },
};
use spanmq_engine::{BrokerId, Wiring, greeting};
use spanmq_tls::{Dialler, Identity, Keyring};
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming, body::Body, codegen::http};
use tower::ServiceExt;

use super::{
    reader::{BridgeReader, NOT_SERVING},
    sparingly,
};
use crate::{
    dial::{FAR_ANSWER_WITHIN, cause_of, endpoint, far_endpoint, redial_for_ever},
    inbox::{BridgeWriter, EngineHandle},
    sites::identity_of,
    status::SharedStatus,
};

const GREET_WITHIN: Duration = Duration::from_secs(3);

/// Dials bridges, and is the gRPC service that answers those which others dial.
#[derive(Clone)]
pub struct Connector {
    pub engine: EngineHandle,
    pub status: SharedStatus,
    /// `None` for a broker without TLS.
    pub keyring: Option<Keyring>,
    pub budget: Budget,
}

fn greet(status: &SharedStatus, peer: BrokerId) -> Result<Greeting, String> {
    let status = status.borrow();
    let wiring = status.serving_plan.as_ref().ok_or(NOT_SERVING)?;
    Ok(greeting::greet(wiring, status.incarnation, peer))
}

async fn hear_greeting(
    inbound: &mut Streaming<Frame>,
    within: Duration,
) -> Result<Greeting, String> {
    let first = timeout(within, inbound.message()).await.map_err(|_| "no greeting came")?;
    let first = first.map_err(|status| status.message().to_owned())?;
    first.and_then(|frame| frame.greeting).ok_or_else(|| "the first frame is no greeting".into())
}

/// One replica of a broker, or from another site, the one address that leads to its leader.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    broker: BrokerId,
    identity: Identity,
    address: String,
    is_remote: bool,
}

impl Target {
    pub fn each_of(wiring: &Wiring, broker: &PlannedBroker) -> Vec<Self> {
        let is_remote = wiring.named(wiring.my_name()).is_some_and(|me| me.site != broker.site);
        let first = if is_remote { &broker.exposed_address } else { &broker.peer_address };
        let others = broker.replicas.iter().skip(1).filter(|_| !is_remote);
        let addresses = [first].into_iter().chain(others.map(|replica| &replica.peer_address));
        let target = |address: &String| Self {
            broker: broker.id,
            identity: identity_of(wiring.plan(), broker),
            address: address.clone(),
            is_remote,
        };
        addresses.filter(|address| !address.is_empty()).map(target).collect()
    }
}

pub async fn dial_for_ever(connector: Connector, target: Target) {
    let name = target.identity.broker.as_deref().unwrap_or_default();
    let what = format!("broker {name} at {}", target.address);
    redial_for_ever(&what, target.is_remote, || dial(&connector, &target)).await
}

/// Returns `Ok` when a bridge that was up has ended.
async fn dial(connector: &Connector, target: &Target) -> Result<(), String> {
    let (endpoint, within) = match target.is_remote {
        true => (far_endpoint(&target.address, &connector.budget), FAR_ANSWER_WITHIN),
        false => (endpoint(&target.address), GREET_WITHIN),
    };
    let endpoint = endpoint.map_err(|error| cause_of(&error))?;
    let dialler = Dialler::new(endpoint, connector.keyring.clone(), target.identity.clone());
    let channel = dialler.connect().await.map_err(|error| cause_of(&error))?;
    let adapt = if target.is_remote { sparingly } else { std::convert::identity };
    let mut client =
        PeerClient::new(channel.map_request(move |it: http::Request<Body>| it.map(adapt)));
    // A call waits at every replica, so a new leader has its bridges at once, and need not wait
    // for those of a silent one to time out. An exposed port finds the leader by itself.
    if !target.is_remote {
        client
            .await_lead(AwaitLeadRequest {})
            .await
            .map_err(|status| status.message().to_owned())?;
    }
    let writer = BridgeWriter::new(target.is_remote);
    let frames = writer.clone().frames(greet(&connector.status, target.broker)?);
    let open = async { client.bridge(frames).await.map_err(|status| status.message().to_owned()) };
    // Ends the frames of a dial that fails or is cancelled, which frees its connection.
    let _close = writer.closed.drop_guard_ref();
    let mut inbound = timeout(within, open).await.map_err(|_| "it did not answer")??.into_inner();
    let theirs = hear_greeting(&mut inbound, within).await?;
    if theirs.broker != target.broker {
        return Err("it greeted as another broker".into());
    }
    let certified = connector.keyring.as_ref().map(|_| target.identity.clone());
    let reader = BridgeReader::register(&connector.engine, &writer, theirs, certified, true);
    reader.await?.read(inbound).await;
    Ok(())
}

impl Connector {
    /// A greeting has a broker's ID and a certificate its name. Only the plan joins the two.
    fn check_sender(
        &self,
        sender: &spanmq_tls::Peer,
        theirs: &Greeting,
    ) -> Result<Option<Identity>, Status> {
        if matches!(sender, spanmq_tls::Peer::Unchecked) {
            return Ok(None);
        }
        let wiring = self.status.borrow().serving_plan.clone();
        let wiring = wiring.ok_or_else(|| Status::unavailable(NOT_SERVING))?;
        let (plan, id) = (wiring.plan(), theirs.broker);
        let Some(broker) = plan.brokers.iter().find(|it| it.id == id) else {
            return Err(Status::unavailable(format!("epoch {} has no broker {id}", plan.epoch)));
        };
        let identity = identity_of(plan, broker);
        sender.must_be(&identity).map(|()| Some(identity))
    }
}

#[tonic::async_trait]
impl Peer for Connector {
    type BridgeStream = BoxStream<'static, Result<Frame, Status>>;

    async fn await_lead(
        &self,
        _: Request<AwaitLeadRequest>,
    ) -> Result<Response<AwaitLeadResponse>, Status> {
        let _ = self.status.subscribe().wait_for(|status| status.serving_plan.is_some()).await;
        Ok(Response::new(AwaitLeadResponse {}))
    }

    async fn bridge(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::BridgeStream>, Status> {
        let sender = spanmq_tls::Peer::of(&request);
        let mut inbound = request.into_inner();
        let theirs = hear_greeting(&mut inbound, FAR_ANSWER_WITHIN).await;
        let theirs = theirs.map_err(Status::invalid_argument)?;
        let writer =
            BridgeWriter::new(self.status.plan().is_some_and(|it| it.is_far(theirs.broker)));
        let certified = self.check_sender(&sender, &theirs)?;
        let ours = greet(&self.status, theirs.broker).map_err(Status::unavailable)?;
        let reader = BridgeReader::register(&self.engine, &writer, theirs, certified, false).await;
        tokio::spawn(reader.map_err(Status::failed_precondition)?.read(inbound));
        Ok(Response::new(writer.frames(ours).map(Ok).boxed()))
    }
}
