//! The operator proper: leader election, and the controller for `BrokerNetwork`s.

mod access;
mod certificates;
mod children;
pub mod crd;
mod meter;
mod metrics_token;
pub mod names;
pub(crate) mod owned;
mod reconcile;
mod rollout;
mod status;
mod token_issuer;
mod volumes;
mod workload;

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::StatefulSet,
        core::v1::{Service, ServiceAccount},
        networking::v1::NetworkPolicy,
        policy::v1::PodDisruptionBudget,
    },
};
use kube::{
    Api, Client, Resource,
    api::DynamicObject,
    runtime::{Controller, controller, reflector::ObjectRef, watcher},
};
use kube_lease_manager::{LeaseManagerBuilder, LeaseManagerError};
use tokio::{net::TcpListener, time::timeout};
use tracing::{debug, info, warn};

pub use self::{
    meter::{Meter, NetworkReadings, Readings},
    rollout::is_ready,
};
use self::{reconcile::Reconciler, token_issuer::Issuer};
use crate::control::Hub;

const LEASE_SECONDS: u64 = 15;
/// The lease is renewed when this much of it is left.
const LEASE_GRACE_SECONDS: u64 = 10;
/// Gathers the burst of reports that one change brings, and so bounds the rate of status writes.
const DEBOUNCE: Duration = Duration::from_millis(250);
const CONCURRENT_RECONCILES: u16 = 8;

pub struct Config {
    /// For networks that name no image.
    pub broker_image: String,
    /// The HOST:PORT at which brokers reach the control server.
    pub control_address: String,
    /// The one namespace to serve. `None` serves all.
    pub watch_namespace: Option<String>,
    /// The Lease, in the client's default namespace, that elects the leader. The metrics token's
    /// Secret is named after it.
    pub lease: String,
    pub meter: Meter,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("leader election failed")]
    Election(#[from] LeaseManagerError),
    #[error("another operator has taken the lease")]
    Deposed,
    #[error("the control server failed")]
    Control(#[from] tonic::transport::Error),
}

/// Stands by until it is elected, and then runs the networks until `stop`.
pub async fn run(
    client: Client,
    config: Config,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let election = LeaseManagerBuilder::new(client.clone(), &config.lease)
        .with_namespace(client.default_namespace())
        .with_duration(LEASE_SECONDS)
        .with_grace(LEASE_GRACE_SECONDS);
    let (mut is_leader, election) = election.build().await?.watch().await;

    let issuer = Issuer::new(client.clone());
    let hub = Hub::with_tls().with_reviewer(issuer.reviewer());
    let (secret_client, lease) = (client.clone(), config.lease.clone());
    let lead = async {
        info!("waiting for the lease {}", config.lease);
        if is_leader.wait_for(|is_leader| *is_leader).await.is_ok() {
            info!("leading");
            config.meter.lead();
            let serves_all = config.watch_namespace.is_none();
            tokio::select! {
                () = crate::webhook::copies::keep(client.clone()), if serves_all => {}
                () = control_networks(client, config, hub.clone(), issuer.clone()) => {}
                _ = is_leader.wait_for(|is_leader| !is_leader) => {}
            }
        }
    };
    let result = tokio::select! {
        () = lead => Err(Error::Deposed),
        result = hub.clone().serve(listener) => result.map_err(Error::from),
        never = issuer.keep_keys_current() => match never {},
        never = issuer.metrics_token.keep_current(&secret_client, &lease) => match never {},
        () = stop => Ok(()),
    };
    // This releases the lease, so that a successor need not wait for it to expire.
    drop(is_leader);
    let _ = timeout(Duration::from_secs(5), election).await;
    result
}

async fn control_networks(client: Client, config: Config, hub: Hub, issuer: Issuer) {
    // Untyped, so that one network that does not parse cannot stop the watch on all the others.
    let (resource, namespace) = (crd::resource(), config.watch_namespace.as_deref());
    let networks = match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::<DynamicObject>::all_with(client.clone(), &resource),
    };
    let reports = stream::unfold(hub.clone(), |hub| async { Some((hub.changed().await, hub)) });
    let reports = reports.filter_map(async |id: String| {
        let (namespace, name) = id.split_once('/')?;
        Some(ObjectRef::new_with(name, crd::resource()).within(namespace))
    });
    let ours = watcher::Config::default().labels(names::MANAGED_SELECTOR);
    let pace = controller::Config::default().debounce(DEBOUNCE).concurrency(CONCURRENT_RECONCILES);
    let controller = Controller::new_with(networks, watcher::Config::default(), resource)
        .owns(scoped::<StatefulSet>(&client, namespace), ours.clone())
        .owns(scoped::<PodDisruptionBudget>(&client, namespace), ours.clone())
        .owns(scoped::<ServiceAccount>(&client, namespace), ours.clone())
        .owns(scoped::<NetworkPolicy>(&client, namespace), ours.clone())
        .owns(scoped::<Service>(&client, namespace), ours)
        .reconcile_on(reports)
        .with_config(pace);

    let reconciler = Arc::new(Reconciler::new(client, config, hub, issuer));
    let mut results = pin!(controller.run(
        async |network, reconciler| reconciler.reconcile(&network).await,
        |network, error, reconciler| reconciler.retry(&network, error),
        reconciler.clone(),
    ));
    while let Some(result) = results.next().await {
        match result {
            Ok((network, _)) => debug!("reconciled {network}"),
            // Every reconcile schedules another, so this follows each deletion with no finalizer.
            Err(controller::Error::ObjectNotFound(network)) => {
                reconciler.forget(&reconcile::id(network.namespace.as_deref(), &network.name));
            }
            Err(controller::Error::ReconcilerFailed(..)) => {}
            Err(controller::Error::QueueError(error)) => warn!("a watch failed: {error}"),
            Err(error) => warn!("{error}"),
        }
    }
}

fn scoped<K>(client: &Client, namespace: Option<&str>) -> Api<K>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
{
    match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}
