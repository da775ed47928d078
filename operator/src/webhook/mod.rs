//! The admission webhook that adds the sidecar to pods with the label `spanmq.io/inject`.

pub mod ca_copies;
mod certificate;
mod keyring;
mod objects;
mod patch;
mod review;
#[cfg(test)]
mod server_tests;
mod target;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use futures::future::BoxFuture;
use kube::Client;
use tokio::{net::TcpListener, sync::watch};

use self::certificate::CertificateRenewer;
use crate::{Config, http};

/// Runs in every replica of the operator, leading or not. The webhook's configuration is named
/// SERVICE.NAMESPACE, and its Secret SERVICE.webhook.
pub fn run(
    client: &Client,
    config: &Config,
    service: &str,
    listener: TcpListener,
) -> BoxFuture<'static, Infallible> {
    let (certificate, tls) = watch::channel(None);
    let renewer = CertificateRenewer::new(client, service, certificate);
    let router = review::router(client.clone(), config.clone());
    let server = http::serve_with(listener, router, Some(tls));
    Box::pin(async { tokio::join!(renewer.run(), server).0 })
}
