//! Serves HTTP/1, with a bound on what its callers can hold. The webhook, the metrics and the
//! console use it.

use std::{collections::VecDeque, convert::Infallible, io, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, warn};

/// Past it the oldest goes, so that silent callers cannot keep the others out.
pub const MAX_CONNECTIONS: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection, or a request could cross the close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_HEAD_BYTES: usize = 64 << 10;

pub async fn serve(listener: TcpListener, router: Router) -> Infallible {
    serve_after(listener, router, |stream| std::future::ready(Ok(stream))).await
}

/// Each connection goes through `handshake` first.
pub async fn serve_after<S, F>(
    listener: TcpListener,
    router: Router,
    handshake: impl Fn(TcpStream) -> F,
) -> Infallible
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = io::Result<S>> + Send + 'static,
{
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
        let (ready, service) = (handshake(stream), TowerToHyperService::new(router.clone()));
        let converse = async move {
            let stream = timeout(HANDSHAKE_TIMEOUT, ready).await??;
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
