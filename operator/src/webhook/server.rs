//! HTTPS for the webhook.

use std::{convert::Infallible, io, sync::Arc};

use axum::Router;
use rustls::ServerConfig;
use tokio::{net::TcpListener, sync::watch};
use tokio_rustls::TlsAcceptor;

use crate::http;

/// Each connection takes the certificate that `tls` has then. While it has none, they are closed.
pub async fn serve(
    listener: TcpListener,
    tls: watch::Receiver<Option<Arc<ServerConfig>>>,
    router: Router,
) -> Infallible {
    let handshake = |stream| {
        let tls = tls.borrow().clone().ok_or_else(|| io::Error::other("there is no certificate"));
        async move { TlsAcceptor::from(tls?).accept(stream).await }
    };
    http::serve_after(listener, router, handshake).await
}
