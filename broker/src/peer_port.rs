//! The port for bridges and for the other replicas.

use std::{sync::Arc, time::Duration};

use futures::stream;
use spanmq_api::internal::v1::{Role, replicas_server::ReplicasServer};
use spanmq_front::grpc;
use spanmq_tls::{Answer, Directory, Identity, Peer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tonic::{
    body::Body, codegen::http, service::interceptor::InterceptedService, transport::Server,
};
use tower::util::MapResponseLayer;

use crate::{
    bridge::{Connector, sparingly},
    dial::{self, cause_of},
    replica::ReplicaService,
    status::Status,
};

const PING_AFTER: Duration = Duration::from_secs(10);
/// On a slow bridge, a ping waits behind much else.
const FAR_PONG_WITHIN: Duration = Duration::from_secs(20);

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
    let server = |window_bytes, pong_within| {
        Server::builder()
            .initial_connection_window_size(i32::MAX as u32)
            .max_frame_size(dial::FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_AFTER))
            .http2_keepalive_timeout(Some(pong_within))
            .initial_stream_window_size(window_bytes)
    };
    let service = InterceptedService::new(bridges.clone(), Peer::admit_brokers);
    // Apart from the rest, so that strangers from outside displace no replica.
    let passed =
        spanmq_tls::accept(stream::poll_fn(move |cx| passed.poll_recv(cx)), directory.clone());
    let far = server(dial::far_window_bytes(&bridges.budget), FAR_PONG_WITHIN)
        .layer(MapResponseLayer::new(|it: http::Response<Body>| it.map(sparingly)))
        .add_service(service.clone());
    let near = server(dial::WINDOW_BYTES, PING_AFTER)
        .add_service(service)
        .add_service(InterceptedService::new(replicas, admit_replicas))
        // Open to all, for the kubelet.
        .add_service(health);
    let local = spanmq_tls::accept(spanmq_tls::sockets(listener), directory);
    let cause = tokio::select! {
        biased;
        never = reports => match never {},
        served = near.serve_with_incoming(local) => served.err(),
        // It ends with the client port, which says why.
        Err(error) = far.serve_with_incoming(passed) => Some(error),
    };
    format!("the bridge port closed: {}", cause.map(|error| cause_of(&error)).unwrap_or_default())
}
