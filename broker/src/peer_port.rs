//! The port for bridges and for the other replicas.

use std::{sync::Arc, time::Duration};

use futures::stream;
use spanmq_api::internal::v1::{Role, peer_server::PeerServer, replicas_server::ReplicasServer};
use spanmq_front::grpc;
use spanmq_tls::{Answer, Directory, Identity, Peer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tonic::{service::interceptor::InterceptedService, transport::Server};

use crate::{
    bridge::Connector,
    dial::{self, cause_of},
    replica::ReplicaService,
    status::Status,
};

const PING_AFTER: Duration = Duration::from_secs(10);
/// On a slow bridge, a ping waits behind much else.
const PONG_WITHIN: Duration = Duration::from_secs(20);

/// `passed` are the bridges that have come to the client port. Returns why it stopped.
pub async fn serve(
    listener: TcpListener,
    mut passed: mpsc::Receiver<TcpStream>,
    me: Identity,
    bridges: Connector,
    replicas: ReplicasServer<ReplicaService>,
) -> String {
    let (reporter, health) = tonic_health::server::health_reporter();
    let is_ready = |status: &Status| {
        matches!(status.replica.role(), Role::Leading | Role::Following)
            && !status.latest_plan.as_ref().is_some_and(|wiring| wiring.is_closed())
    };
    let reports = grpc::report_health(reporter, &[""], bridges.status.subscribe(), is_ready);
    let directory = (bridges.keyring.clone()).map(|keyring| -> Directory {
        Arc::new(move |_| Some(Answer::Party(keyring.borrow().clone())))
    });
    let keyring = bridges.keyring.clone();
    let admit_replicas = move |request| {
        let site = keyring.as_ref().and_then(|it| it.borrow().identity().site.clone());
        Peer::of(&request).must_be(&me.clone().at(site)).map(|()| request)
    };
    let sockets = stream::select(
        spanmq_tls::sockets(listener),
        stream::poll_fn(move |cx| passed.poll_recv(cx)),
    );
    let router = Server::builder()
        .initial_connection_window_size(i32::MAX as u32)
        .max_frame_size(dial::FRAME_BYTES)
        .http2_keepalive_interval(Some(PING_AFTER))
        .http2_keepalive_timeout(Some(PONG_WITHIN))
        .initial_stream_window_size(dial::far_window_bytes(&bridges.budget))
        .add_service(PeerServer::with_interceptor(bridges, Peer::admit_brokers))
        .add_service(InterceptedService::new(replicas, admit_replicas))
        // Open to all, for the kubelet.
        .add_service(health);
    let cause = tokio::select! {
        biased;
        never = reports => match never {},
        served = router.serve_with_incoming(spanmq_tls::accept(sockets, directory)) => served.err(),
    };
    format!("the bridge port closed: {}", cause.map(|error| cause_of(&error)).unwrap_or_default())
}
