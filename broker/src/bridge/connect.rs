//! Opens a bridge, from the side that dials and from the side that answers.

use std::{
    convert::{Infallible, identity},
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use spanmq_api::{
    budget::Budget,
    framing::Framed,
    internal::v1::{
        AwaitLeadRequest, AwaitLeadResponse, Frame, Greeting, PlannedBroker, peer_server,
    },
};
use spanmq_engine::{BrokerId, Wiring, greeting};
use spanmq_tls::{Dialler, Identity, Keyring};
use tokio::time::timeout;
use tonic::{
    Status,
    body::Body,
    codegen::http::{Request, Response},
    server::NamedService,
};
use tower::Service;

use super::{
    codec::{self, AWAIT_LEAD, BRIDGE, Inbound},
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

async fn hear_greeting(inbound: &mut Inbound, within: Duration) -> Result<Greeting, String> {
    let first =
        timeout(within, inbound.message::<Frame>()).await.map_err(|_| "no greeting came")?;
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
    // A call waits at every replica, so a new leader has its bridges at once, and need not wait
    // for those of a silent one to time out. An exposed port finds the leader by itself.
    if !target.is_remote {
        let call =
            codec::call(channel.clone(), AWAIT_LEAD, codec::one(AwaitLeadRequest {}), identity);
        let answer = async { call.await?.message::<AwaitLeadResponse>().await };
        answer.await.map_err(|status| status.message().to_owned())?;
    }
    let writer = BridgeWriter::new(target.is_remote);
    let frames = writer.clone().frames(greet(&connector.status, target.broker)?);
    let adapt = if target.is_remote { sparingly } else { identity };
    let open = codec::call(channel, BRIDGE, frames.map(Framed::of_packets), adapt);
    // Ends the frames of a dial that fails or is cancelled, which frees its connection.
    let _close = writer.closed.drop_guard_ref();
    let opened = timeout(within, open).await.map_err(|_| "it did not answer")?;
    let mut inbound = opened.map_err(|status| status.message().to_owned())?;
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

    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Status> {
        match request.uri().path() {
            AWAIT_LEAD => {
                let _ = self.status.subscribe().wait_for(|it| it.serving_plan.is_some()).await;
                Ok(codec::response(codec::one(AwaitLeadResponse {})))
            }
            BRIDGE => self.bridge(tonic::Request::from_http(request)).await,
            _ => Err(Status::unimplemented("")),
        }
    }

    async fn bridge(&self, request: tonic::Request<Body>) -> Result<Response<Body>, Status> {
        let sender = spanmq_tls::Peer::of(&request);
        let mut inbound = Inbound::new(request.into_inner());
        let theirs = hear_greeting(&mut inbound, FAR_ANSWER_WITHIN).await;
        let theirs = theirs.map_err(Status::invalid_argument)?;
        let writer =
            BridgeWriter::new(self.status.plan().is_some_and(|it| it.is_far(theirs.broker)));
        let certified = self.check_sender(&sender, &theirs)?;
        let ours = greet(&self.status, theirs.broker).map_err(Status::unavailable)?;
        let reader = BridgeReader::register(&self.engine, &writer, theirs, certified, false).await;
        tokio::spawn(reader.map_err(Status::failed_precondition)?.read(inbound));
        Ok(codec::response(writer.frames(ours).map(Framed::of_packets)))
    }
}

impl NamedService for Connector {
    const NAME: &'static str = peer_server::SERVICE_NAME;
}

impl Service<Request<Body>> for Connector {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.clone().answer(request).map(|it| Ok(it.unwrap_or_else(Status::into_http))).boxed()
    }
}
