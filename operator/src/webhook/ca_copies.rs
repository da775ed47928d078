//! Keeps a copy of a network's CA in each other namespace that has pods labelled for it, since a
//! pod can mount a ConfigMap only from its own.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PartialObjectMeta},
    runtime::{WatchStreamExt, reflector, watcher},
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    objects::{follow, is_ours, labels},
    patch::CA_KEY,
    target::{INJECT_LABEL, NAMESPACE_LABEL, Target},
};
use crate::{
    api::{Kind, delete, is_conflict, post_params},
    names,
};

const COMPONENT: &str = "ca-copy";
/// Gathers the burst of events that a rollout brings.
const PAUSE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub enum Change {
    Create(ConfigMap),
    Replace(ConfigMap),
    Delete(ConfigMap),
}

/// Runs in the leader, for ever.
pub async fn keep(client: Client) {
    let changed = Notify::new();
    let (pods, pod_writer) = reflector::store::<PartialObjectMeta<Pod>>();
    let (maps, map_writer) = reflector::store::<ConfigMap>();
    let labelled = |selector: &str| watcher::Config::default().labels(selector);
    let cross_namespace = labelled(&format!("{INJECT_LABEL},{NAMESPACE_LABEL}"));
    let pod_events = watcher(Api::<PartialObjectMeta<Pod>>::all(client.clone()), cross_namespace)
        .default_backoff()
        .modify(|pod| (pod.metadata.managed_fields, pod.metadata.annotations) = (None, None))
        .reflect(pod_writer);
    let map_events = watcher(Api::all(client.clone()), labelled(names::MANAGED_SELECTOR))
        .default_backoff()
        .reflect(map_writer);

    let converge = async {
        // Half a list of pods would prune what the other half needs.
        let _ = tokio::join!(pods.wait_until_ready(), maps.wait_until_ready());
        let mut told = HashSet::new();
        loop {
            let pods = pods.state();
            let mut failures = HashSet::new();
            for change in changes(pods.iter().map(|pod| &pod.metadata), &maps.state()) {
                failures.extend(make(&client, change).await.err());
            }
            failures.difference(&told).for_each(|failure| warn!("{failure}"));
            told = failures;
            sleep(PAUSE).await;
            let _ = timeout(RETRY, changed.notified()).await;
        }
    };
    tokio::join!(follow(pod_events, &changed), follow(map_events, &changed), converge);
}

/// What to do, given the labelled pods and every ConfigMap that has the operator's label.
pub fn changes<'a>(
    pods: impl Iterator<Item = &'a ObjectMeta>,
    maps: &[Arc<ConfigMap>],
) -> Vec<Change> {
    let place = |map: &ConfigMap| (map.namespace().unwrap_or_default(), map.name_any());
    let live: BTreeMap<_, _> = maps.iter().map(|map| (place(map), &**map)).collect();
    let mut wanted: BTreeMap<_, _> = pods
        .filter_map(|pod| {
            let namespace = pod.namespace.as_ref()?;
            let target = Target::of(pod.labels.as_ref()?, namespace).ok()??;
            let source = live.get(&(target.namespace.clone(), target.ca_source()))?;
            let bundle = source.data.as_ref()?.get(CA_KEY)?;
            target.is_cross_namespace.then(|| ((namespace.clone(), target.ca_config_map()), bundle))
        })
        .collect();

    let data = |bundle: &String| Some([(CA_KEY.to_owned(), bundle.clone())].into());
    let mut changes = Vec::new();
    for (place, &copy) in live.iter().filter(|(_, map)| is_ours(**map, COMPONENT)) {
        match wanted.remove(place).map(data) {
            Some(data) if data == copy.data => {}
            Some(data) => changes.push(Change::Replace(ConfigMap { data, ..copy.clone() })),
            None if copy.metadata.deletion_timestamp.is_some() => {}
            None => changes.push(Change::Delete(copy.clone())),
        }
    }
    changes.extend(wanted.into_iter().map(|((namespace, name), bundle)| {
        let metadata = ObjectMeta {
            name: Some(name),
            namespace: Some(namespace),
            labels: Some(labels(COMPONENT)),
            ..ObjectMeta::default()
        };
        Change::Create(ConfigMap { metadata, data: data(bundle), ..ConfigMap::default() })
    }));
    changes
}

async fn make(client: &Client, change: Change) -> Result<(), String> {
    let (Change::Create(map) | Change::Replace(map) | Change::Delete(map)) = &change;
    let (namespace, name) = (map.namespace().unwrap_or_default(), map.name_any());
    let failed = |cause: &dyn ToString| {
        format!("cannot keep the ConfigMap {namespace}/{name}: {}", cause.to_string())
    };
    let api: Api<ConfigMap> = Api::namespaced(client.clone(), &namespace);
    let params = post_params();
    let result = match change {
        Change::Create(ref map) => match api.get_opt(&name).await.map_err(|it| failed(&it))? {
            None => {
                info!("copying a CA to {namespace}/{name}");
                api.create(&params, map).await.map(drop)
            }
            // The watch has yet to show it.
            Some(found) if is_ours(&found, COMPONENT) => Ok(()),
            Some(_) => return Err(failed(&"one that the operator did not make has that name")),
        },
        Change::Replace(ref map) => api.replace(&name, &params, map).await.map(drop),
        Change::Delete(ref map) => {
            delete(&Kind::ConfigMap.api(client, &namespace), Kind::ConfigMap, &name, map.uid())
                .await
        }
    };
    match result {
        // The newer object brings another pass.
        Err(error) if is_conflict(&error) => Ok(()),
        result => result.map_err(|error| failed(&error)),
    }
}
