//! Serves HTTP/1, with a bound on what its callers can hold. The webhook, the metrics and the
//! console use it.

use std::{collections::VecDeque, convert::Infallible, io, sync::Arc, time::Duration};

use axum::Router;
use futures::future::BoxFuture;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::ServerConfig;
use tokio::{
    net::TcpListener,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, task::AbortOnDropHandle};
use tracing::{debug, warn};

/// Past this many, the oldest connection is closed, so that silent callers cannot keep the others
/// out.
pub const MAX_CONNECTIONS: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection, or a request could cross the close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_HEAD_BYTES: usize = 64 << 10;

/// The certificate for new connections. While there is none, they are closed.
pub(crate) type Tls = watch::Receiver<Option<Arc<ServerConfig>>>;

pub fn serve(listener: TcpListener, router: Router) -> BoxFuture<'static, Infallible> {
    Box::pin(serve_with(listener, router, None))
}

pub(crate) async fn serve_with(
    listener: TcpListener,
    router: Router,
    tls: Option<Tls>,
) -> Infallible {
    let mut connections = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                warn!("cannot accept an HTTP connection: {error}");
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        let _ = stream.set_nodelay(true);
        let tls = tls.as_ref().map(|tls| tls.borrow().clone().map(TlsAcceptor::from));
        let service = TowerToHyperService::new(router.clone());
        let converse = async move {
            let stream = match tls {
                None => Either::Left(stream),
                Some(None) => return Err(io::Error::other("there is no certificate")),
                Some(Some(tls)) => {
                    Either::Right(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??)
                }
            };
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .max_buf_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(stream), service)
                .await
                .map_err(io::Error::other)
        };
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Err(error) = converse.await {
                debug!("the HTTP connection from {peer} ended: {error}");
            }
        })));
    }
}
