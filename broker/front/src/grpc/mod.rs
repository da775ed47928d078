//! The gRPC protocol: the `Broker` and `Admin` services, health and reflection.

mod deadline;
mod guard;
mod services;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use spanmq_api::{
    limits::{MAX_FRAME_BYTES, MAX_STREAMS},
    v1::{
        self,
        admin_server::{self, AdminServer},
        broker_server::{self, BrokerServer},
    },
};
use spanmq_tls::Keyring;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::sync::CancellationToken;
use tonic::{
    codegen::StdError,
    service::Routes,
    transport::{Server, server::Connected},
};
use tonic_health::{ServingStatus, server::HealthReporter};

pub use self::guard::bearer_token;
use self::{guard::Guard, services::Services};
use crate::{
    backend::Backend,
    port::{self, Connection, ConnectionInfo, Route},
};

/// Fewer and larger frames than HTTP/2's 16 KiB take less CPU.
pub const FRAME_BYTES: u32 = 1 << 20;
/// HTTP/2 lets in a few more than the limit, so that they get a refusal and do not queue.
const HTTP2_STREAMS: u32 = MAX_STREAMS + 100;
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// Every stream can be held back at once without using up its connection's window.
const STREAM_WINDOW_BYTES: u32 = CONNECTION_WINDOW_BYTES / HTTP2_STREAMS;
const PING_AFTER: Duration = Duration::from_secs(10);
/// Whose health the client port reports.
const SERVICES: [&str; 3] = ["", broker_server::SERVICE_NAME, admin_server::SERVICE_NAME];

impl Connected for Connection {
    type ConnectInfo = Arc<ConnectionInfo>;

    fn connect_info(&self) -> Arc<ConnectionInfo> {
        self.info.clone()
    }
}

/// Serves a client port, with TLS if there is a keyring. It is healthy while its route is
/// [`Route::Local`]. After `stop` it sends `GOAWAY`, and ends when the open calls have.
pub fn serve(
    listener: TcpListener,
    backend: Arc<dyn Backend>,
    route: watch::Receiver<Route>,
    keyring: Option<Keyring>,
    stop: CancellationToken,
) -> BoxFuture<'static, Result<(), StdError>> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            // With it a tool such as grpcurl can print an error's reason.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Box::pin(async move {
        let (reporter, health) = tonic_health::server::health_reporter();
        let services = Services(backend.clone());
        let routes = Routes::new(health)
            .add_service(
                BrokerServer::new(services.clone()).max_decoding_message_size(MAX_FRAME_BYTES),
            )
            .add_service(AdminServer::new(services).max_decoding_message_size(MAX_FRAME_BYTES))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        let guard = Guard::new(backend, routes.prepare());
        let guarded = tower::service_fn(move |request| Box::pin(guard.clone().answer(request)));
        let incoming = port::accept(listener, route.clone(), keyring, stop.clone());
        let serving = server()
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .max_concurrent_streams(HTTP2_STREAMS)
            // Opening and cancelling many short streams is ordinary use.
            .http2_max_pending_accept_reset_streams(Some(HTTP2_STREAMS as usize))
            .serve_with_incoming_shutdown(guarded, incoming, stop.cancelled());
        tokio::select! {
            biased;
            never = report_health(reporter, &SERVICES, route, |it| *it == Route::Local) => match never {},
            served = serving => Ok(served?),
        }
    })
}

/// The HTTP/2 settings that the client port shares with a broker's other port.
pub fn server() -> Server {
    Server::builder()
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keepalive_interval(Some(PING_AFTER))
        .http2_keepalive_timeout(Some(PING_AFTER))
}

/// Keeps gRPC health in line with something that is watched.
pub async fn report_health<T>(
    reporter: HealthReporter,
    services: &[&str],
    mut watched: watch::Receiver<T>,
    is_healthy: fn(&T) -> bool,
) -> Infallible {
    loop {
        let healthy = is_healthy(&watched.borrow());
        let status = if healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in services {
            reporter.set_service_status(service, status).await;
        }
        if watched.wait_for(|now| is_healthy(now) != healthy).await.is_err() {
            return std::future::pending().await;
        }
    }
}
