//! Decides when a network is reconciled: on a change to it, a child, a Destination or a node, and
//! on a broker's report.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use kube::{
    ResourceExt,
    api::DynamicObject,
    runtime::{Controller, controller, reflector::ObjectRef, watcher},
};
use tokio_stream::wrappers::WatchStream;
use tracing::{debug, warn};

use crate::{
    api::Kind::{self, *},
    destinations, names,
    reconcile::Reconciler,
};

/// Gathers the burst of reports that one change brings, and so bounds the rate of status writes.
const DEBOUNCE: Duration = Duration::from_millis(250);
const CONCURRENT_RECONCILES: u16 = 8;

pub async fn run(reconciler: Arc<Reconciler>) {
    let (cluster, server) = (&reconciler.cluster, reconciler.cluster.server.clone());
    let api = |kind: Kind| cluster.config.watched(kind, &cluster.client);
    let reports = stream::unfold(server, |server| async { Some((server.changed().await, server)) });
    let reports = reports.filter_map(async |id: String| {
        let (namespace, name) = id.split_once('/')?;
        Some(ObjectRef::new_with(name, BrokerNetwork.resource()).within(namespace))
    });
    let (kind, all) = (BrokerNetwork, watcher::Config::default);
    let mut controller = Controller::new_with(api(kind), all(), kind.resource());
    let ours = all().labels(names::MANAGED_SELECTOR);
    for kind in [StatefulSet, PodDisruptionBudget, ServiceAccount, NetworkPolicy, Service] {
        controller = controller.owns_with(api(kind), kind.resource(), ours.clone());
    }
    let served = cluster.config.watch_namespace.clone();
    let network_of_destination = move |it| {
        destinations::network_of(&it)
            .filter(|network| served.is_none() || network.namespace == served)
    };
    let controller = controller
        .watches_with(api(Pod), Pod.resource(), ours, network_of_pod)
        .watches_with(api(Destination), Destination.resource(), all(), network_of_destination)
        .reconcile_all_on(WatchStream::from_changes(reconciler.nodes.subscribe()).map(drop));
    let pace = controller::Config::default().debounce(DEBOUNCE).concurrency(CONCURRENT_RECONCILES);
    let mut results = pin!(controller.reconcile_on(reports).with_config(pace).run(
        async |network, reconciler| reconciler.reconcile(&network).await,
        |network, error, reconciler| reconciler.retry(&network, error),
        reconciler.clone(),
    ));
    while let Some(result) = results.next().await {
        match result {
            Ok((network, _)) => debug!("reconciled {network}"),
            // Every reconcile schedules another, so this follows each deletion with no finalizer.
            Err(controller::Error::ObjectNotFound(network)) => {
                let ObjectRef { namespace, name, .. } = *network;
                let (namespace, reconciler) = (namespace.unwrap_or_default(), reconciler.clone());
                reconciler.forget(&format!("{namespace}/{name}"));
                tokio::spawn(async move { reconciler.report_missing(&namespace, &name).await });
            }
            Err(controller::Error::ReconcilerFailed(..)) => {}
            Err(controller::Error::QueueError(error)) => warn!("a watch failed: {error}"),
            Err(error) => warn!("{error}"),
        }
    }
}

fn network_of_pod(pod: DynamicObject) -> Option<ObjectRef<DynamicObject>> {
    let name = pod.labels().get(names::NETWORK_LABEL)?;
    Some(ObjectRef::new_with(name, BrokerNetwork.resource()).within(&pod.namespace()?))
}
