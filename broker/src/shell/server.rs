//! The two listeners: one for clients, and one for bridges and the other replicas.

use std::{sync::Arc, time::Duration};

use spanmq_api::{
    internal::v1::{Role, peer_server::PeerServer},
    limits::{DEFAULT_MAX_BODY_BYTES, MAX_FRAME_BYTES, MAX_STREAMS},
    v1::{
        self,
        admin_server::{self, Admin, AdminServer},
        broker_server::{self, Broker, BrokerServer},
    },
};
use spanmq_tls::{Directory, Peer};
use tokio::{net::TcpListener, sync::watch};
use tonic::{
    service::interceptor::InterceptedService,
    transport::{Server, server::Router},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower_layer::{Identity, Stack};

use super::{
    bridge::Acceptor,
    dial::{self, cause_of},
    handle::{Handle, Status},
    port::{
        door::{self, Door},
        guard::Guard,
    },
    process::Process,
    replica,
    services::{admin::AdminFront, broker::Front},
};

/// HTTP/2 lets in a few more than the limit, so that they get a refusal and do not queue.
const HTTP2_STREAMS: u32 = MAX_STREAMS + 100;
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// Every stream can be held back at once without using up its connection's window.
const STREAM_WINDOW_BYTES: u32 = CONNECTION_WINDOW_BYTES / HTTP2_STREAMS;
const PING_AFTER: Duration = Duration::from_secs(10);
/// Whose health the client port reports.
pub const CLIENT_SERVICES: [&str; 3] =
    ["", broker_server::SERVICE_NAME, admin_server::SERVICE_NAME];

fn builder() -> Server {
    Server::builder()
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(dial::FRAME_BYTES)
        .http2_keepalive_interval(Some(PING_AFTER))
        .http2_keepalive_timeout(Some(PING_AFTER))
}

/// Keeps gRPC health in line with something that is watched.
async fn report_health<T>(
    reporter: HealthReporter,
    services: &[&str],
    mut watched: watch::Receiver<T>,
    is_healthy: fn(&T) -> bool,
) -> Result<(), tonic::transport::Error> {
    loop {
        let healthy = is_healthy(&watched.borrow());
        let status = if healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in services {
            reporter.set_service_status(service, status).await;
        }
        if watched.wait_for(|now| is_healthy(now) != healthy).await.is_err() {
            return Ok(());
        }
    }
}

/// Returns why it stopped.
pub async fn serve_peers(listener: TcpListener, process: Arc<Process>) -> String {
    let (reporter, health) = tonic_health::server::health_reporter();
    let is_ready = |status: &Status| {
        matches!(status.replica.role(), Role::Leading | Role::Following)
            && !status.offered.as_ref().is_some_and(|wiring| wiring.is_closed())
    };
    let reports = report_health(reporter, &[""], process.handle.status.subscribe(), is_ready);
    let (handle, me) = (process.handle.clone(), process.config.identity());
    let directory = (handle.keyring.clone())
        .map(|keyring| -> Directory { Arc::new(move |_| Some(keyring.borrow().clone())) });
    let admit_replicas = move |request| Peer::of(&request).must_be(&me).map(|()| request);
    let router = builder()
        .initial_stream_window_size(dial::WINDOW_BYTES)
        .add_service(PeerServer::with_interceptor(Acceptor(handle), Peer::admit_brokers))
        .add_service(InterceptedService::new(replica::service(process), admit_replicas))
        // Open to all, for the kubelet.
        .add_service(health);
    let incoming = spanmq_tls::accept(listener, directory);
    let cause = tokio::try_join!(biased; reports, router.serve_with_incoming(incoming)).err();
    format!("the bridge port closed: {}", cause.map(|error| cause_of(&error)).unwrap_or_default())
}

/// Returns why it stopped.
pub async fn serve_clients(listener: TcpListener, handle: Handle) -> String {
    let cause = try_serve_clients(listener, handle).await.err();
    format!("the client port closed: {}", cause.map(|error| cause_of(&*error)).unwrap_or_default())
}

async fn try_serve_clients(
    listener: TcpListener,
    handle: Handle,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let status = handle.status.subscribe();
    let guard = Guard::new(move || {
        status.borrow().offered.as_ref().map_or(DEFAULT_MAX_BODY_BYTES, |it| it.max_body_bytes())
    });
    let guard = guard.of_broker(handle.clone());
    let (router, reporter) = client_port(guard, Front(handle.clone()), AdminFront(handle.clone()))?;
    let is_open = |door: &Door| *door == Door::Open;
    let reports = report_health(reporter, &CLIENT_SERVICES, handle.door.subscribe(), is_open);
    let incoming = door::admit(listener, handle.door.subscribe(), handle.keyring.clone());
    tokio::try_join!(biased; reports, router.serve_with_incoming(incoming))?;
    Ok(())
}

/// What clients talk to, on a broker or a sidecar: the two services, with health and reflection.
pub fn client_port(
    guard: Guard,
    broker: impl Broker,
    admin: impl Admin,
) -> Result<(Router<Stack<Guard, Identity>>, HealthReporter), tonic_reflection::server::Error> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            // With it a tool such as grpcurl can print an error's reason.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let router = builder()
        .layer(guard)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .max_concurrent_streams(HTTP2_STREAMS)
        // Opening and cancelling many short streams is ordinary use.
        .http2_max_pending_accept_reset_streams(Some(HTTP2_STREAMS as usize))
        .add_service(BrokerServer::new(broker).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(AdminServer::new(admin).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok((router, reporter))
}
