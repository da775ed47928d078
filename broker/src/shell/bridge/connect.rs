//! Opens a bridge, from the side that dials and from the side that answers.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use spanmq_api::internal::v1::{
    AwaitLeadRequest, AwaitLeadResponse, Frame, Greeting, PlannedBroker, peer_client::PeerClient,
    peer_server::Peer,
};
use spanmq_engine::{BrokerId, greeting};
use spanmq_tls::{Dialler, Identity};
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming};

use super::stream::{Pipe, Standing};
use crate::shell::{
    dial::{Backoff, cause_of, endpoint},
    handle::Handle,
};

pub const NOT_SERVING: &str = "it is starting, or is a replica that does not lead";

const GREET_WITHIN: Duration = Duration::from_secs(3);

fn greet(handle: &Handle, peer: BrokerId) -> Result<Greeting, String> {
    let status = handle.status.borrow();
    let wiring = status.wiring.as_ref().ok_or(NOT_SERVING)?;
    Ok(greeting::greet(wiring, status.incarnation, peer))
}

async fn hear_greeting(inbound: &mut Streaming<Frame>) -> Result<Greeting, String> {
    let first = timeout(GREET_WITHIN, inbound.message()).await.map_err(|_| "no greeting came")?;
    let first = first.map_err(|status| status.message().to_owned())?;
    first.and_then(|frame| frame.greeting).ok_or_else(|| "the first frame is no greeting".into())
}

/// One replica of a broker.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    broker: BrokerId,
    network: String,
    name: String,
    address: String,
}

impl Target {
    pub fn each_of(network: &str, broker: &PlannedBroker) -> impl Iterator<Item = Self> {
        let others = broker.replicas.iter().skip(1).map(|replica| &replica.peer_address);
        [&broker.peer_address].into_iter().chain(others).map(|address| Self {
            broker: broker.id,
            network: network.into(),
            name: broker.name.clone(),
            address: address.clone(),
        })
    }
}

pub async fn dial_for_ever(handle: Handle, target: Target) {
    let what = format!("broker {} at {}", target.name, target.address);
    let mut backoff = Backoff::default();
    loop {
        backoff.after(&what, dial(&handle, &target).await).await;
    }
}

/// Returns `Ok` when a bridge that was up has ended.
async fn dial(handle: &Handle, target: &Target) -> Result<(), String> {
    let endpoint = endpoint(&target.address).map_err(|error| cause_of(&error))?;
    let identity = Identity::broker(&target.network, &target.name);
    let dialler = Dialler::new(endpoint, handle.keyring.clone(), identity);
    let mut client = PeerClient::new(dialler.connect().await.map_err(|error| cause_of(&error))?);
    // A call waits at every replica, so a new leader has its bridges at once, and need not wait
    // for those of a silent one to time out.
    client.await_lead(AwaitLeadRequest {}).await.map_err(|status| status.message().to_owned())?;
    let pipe = Arc::new(Pipe::default());
    let frames = pipe.clone().frames(greet(handle, target.broker)?);
    let open = async { client.bridge(frames).await.map_err(|status| status.message().to_owned()) };
    let _closer = Closer(&pipe);
    let mut inbound =
        timeout(GREET_WITHIN, open).await.map_err(|_| "it did not answer")??.into_inner();
    let theirs = hear_greeting(&mut inbound).await?;
    if theirs.broker != target.broker {
        return Err("it greeted as another broker".into());
    }
    Standing::ask(handle, &pipe, theirs, true).await?.read(inbound).await;
    Ok(())
}

/// Ends the frames of a dial that failed or was cancelled, which frees its connection.
struct Closer<'a>(&'a Pipe);

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub struct Acceptor(pub Handle);

impl Acceptor {
    /// A greeting has a broker's ID and a certificate its name. Only the plan joins the two.
    fn check_sender(&self, sender: &spanmq_tls::Peer, theirs: &Greeting) -> Result<(), Status> {
        if matches!(sender, spanmq_tls::Peer::Unchecked) {
            return Ok(());
        }
        let wiring = self.0.status.borrow().wiring.clone();
        let wiring = wiring.ok_or_else(|| Status::unavailable(NOT_SERVING))?;
        let (plan, id) = (wiring.plan(), theirs.broker);
        if !wiring.contains(id) {
            return Err(Status::unavailable(format!("epoch {} has no broker {id}", plan.epoch)));
        }
        sender.must_be(&Identity::broker(&plan.network, wiring.name(id)))
    }
}

#[tonic::async_trait]
impl Peer for Acceptor {
    type BridgeStream = BoxStream<'static, Result<Frame, Status>>;

    async fn await_lead(
        &self,
        _: Request<AwaitLeadRequest>,
    ) -> Result<Response<AwaitLeadResponse>, Status> {
        let _ = self.0.status.subscribe().wait_for(|status| status.wiring.is_some()).await;
        Ok(Response::new(AwaitLeadResponse {}))
    }

    async fn bridge(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::BridgeStream>, Status> {
        let sender = spanmq_tls::Peer::of(&request);
        let (mut inbound, pipe) = (request.into_inner(), Arc::new(Pipe::default()));
        let theirs = hear_greeting(&mut inbound).await.map_err(Status::invalid_argument)?;
        self.check_sender(&sender, &theirs)?;
        let ours = greet(&self.0, theirs.broker).map_err(Status::unavailable)?;
        let standing = Standing::ask(&self.0, &pipe, theirs, false).await;
        tokio::spawn(standing.map_err(Status::failed_precondition)?.read(inbound));
        Ok(Response::new(pipe.frames(ours).map(Ok).boxed()))
    }
}
