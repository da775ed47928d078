//! The two listeners: one for clients and one for bridges.

use std::time::Duration;

use spanmq_api::{
    internal::v1::peer_server::PeerServer,
    limits::{MAX_FRAME_BYTES, MAX_STREAMS},
    v1::{self, admin_server::AdminServer, broker_server::BrokerServer},
};
use tokio::net::TcpListener;
use tonic::{
    server::NamedService,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::ServingStatus;

use super::{
    admin::AdminFront,
    bridge::{self, Acceptor, cause_of},
    front::Front,
    handle::Handle,
};

/// HTTP/2 lets in a few more than the limit, so that they get a refusal and do not queue.
const HTTP2_STREAMS: u32 = MAX_STREAMS + 100;
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// Every stream can be held back at once without using up its connection's window.
const STREAM_WINDOW_BYTES: u32 = CONNECTION_WINDOW_BYTES / HTTP2_STREAMS;
const PING_AFTER: Duration = Duration::from_secs(10);

fn builder() -> Server {
    Server::builder()
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(bridge::FRAME_BYTES)
        .http2_keepalive_interval(Some(PING_AFTER))
        .http2_keepalive_timeout(Some(PING_AFTER))
}

fn incoming(listener: TcpListener) -> TcpIncoming {
    TcpIncoming::from(listener).with_nodelay(Some(true))
}

/// Returns why it stopped.
pub async fn serve_peers(listener: TcpListener, handle: Handle) -> String {
    let router = builder()
        .initial_stream_window_size(bridge::WINDOW_BYTES)
        .add_service(PeerServer::new(Acceptor(handle)));
    let cause = router.serve_with_incoming(incoming(listener)).await.err();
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
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let set_health = async move |status| {
        for service in ["", BrokerServer::<Front>::NAME, AdminServer::<AdminFront>::NAME] {
            reporter.set_service_status(service, status).await;
        }
    };
    set_health(ServingStatus::NotServing).await;
    let mut status = handle.status.subscribe();
    let become_healthy = async {
        let _ = status.wait_for(|status| status.report.epoch > 0).await.map(drop);
        set_health(ServingStatus::Serving).await;
        Ok(())
    };
    let router = builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .max_concurrent_streams(HTTP2_STREAMS)
        // Opening and cancelling many short streams is ordinary use.
        .http2_max_pending_accept_reset_streams(Some(HTTP2_STREAMS as usize))
        .add_service(
            BrokerServer::new(Front::new(handle.clone()))
                .max_decoding_message_size(MAX_FRAME_BYTES),
        )
        .add_service(AdminServer::new(AdminFront(handle)))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    tokio::try_join!(router.serve_with_incoming(incoming(listener)), become_healthy)?;
    Ok(())
}
