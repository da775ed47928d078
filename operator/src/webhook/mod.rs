//! The admission webhook that adds the sidecar to pods with the label `spanmq.io/inject`.

mod certificate;
pub(crate) mod copies;
mod keyring;
mod patch;
mod review;
mod server;
#[cfg(test)]
mod server_tests;
mod target;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, convert::Infallible};

use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::ResourceRequirements;
use kube::{Client, ResourceExt, runtime::watcher};
use tokio::{
    net::TcpListener,
    sync::{Notify, watch},
};
use tracing::warn;

use self::certificate::Keeper;
use crate::kubernetes::names::MANAGER;

pub struct Config {
    /// The Service that leads here, in the client's default namespace. The webhook's configuration
    /// is named SERVICE.NAMESPACE, and its Secret SERVICE.webhook.
    pub service: String,
    /// For networks that have no image yet.
    pub default_image: String,
    /// Of each sidecar.
    pub resources: ResourceRequirements,
    /// The one namespace whose networks are served. `None` serves all.
    pub watch_namespace: Option<String>,
}

/// Runs in every replica of the operator, leading or not.
pub async fn run(client: Client, config: Config, listener: TcpListener) -> Infallible {
    let (certificate, tls) = watch::channel(None);
    let keeper = Keeper::new(&client, &config.service, certificate);
    tokio::select! {
        never = keeper.run() => never,
        never = server::serve(listener, tls, review::router(client, config)) => never,
    }
}

/// Of what is made here, which no network owns.
fn labels(component: &str) -> BTreeMap<String, String> {
    let labels = [("name", "spanmq"), ("managed-by", MANAGER), ("component", component)];
    labels.map(|(key, value)| (format!("app.kubernetes.io/{key}"), value.into())).into()
}

fn is_ours(object: &impl ResourceExt, component: &str) -> bool {
    labels(component).iter().all(|(key, value)| object.labels().get(key) == Some(value))
}

async fn follow<T>(events: impl Stream<Item = watcher::Result<T>>, changed: &Notify) {
    let on_event = async |event| match event {
        Ok(_) => changed.notify_one(),
        Err(error) => warn!("a watch failed: {error}"),
    };
    events.for_each(on_event).await;
}
