//! A network's children of one kind: reads them, applies what has changed, and prunes the rest.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Debug,
};

use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions},
};
use serde::{Serialize, de::DeserializeOwned};
use tracing::info;

use super::{children::hash, names};
use crate::manifest::Network;

/// For each child's UID, a hash of what was last applied and of the version that came of it.
pub type Applied = HashMap<String, u64>;

pub struct Owned<K> {
    api: Api<K>,
    owner_uid: String,
    live: BTreeMap<String, K>,
}

impl<K> Owned<K>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    K: Clone + Debug + Serialize + DeserializeOwned,
{
    pub async fn list(client: &Client, network: &Network, owner_uid: &str) -> kube::Result<Self> {
        let api: Api<K> = Api::namespaced(client.clone(), network.namespace());
        let labelled = ListParams::default().labels(&names::network_selector(network.name()));
        let found = api.list(&labelled).await?.into_iter();
        let live = found.filter(|object| is_owned_by(object, owner_uid));
        let live = live.map(|object| (object.name_any(), object)).collect();
        Ok(Self { api, owner_uid: owner_uid.into(), live })
    }

    pub fn get(&self, name: &str) -> Option<&K> {
        self.live.get(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &K> {
        self.live.values()
    }

    /// Describes the first of `wanted` whose name something else has taken.
    pub async fn find_foreign(&mut self, wanted: &[K]) -> kube::Result<Option<String>> {
        for name in wanted.iter().map(K::name_any) {
            if !self.live.contains_key(&name)
                && let Some(object) = self.api.get_opt(&name).await?
            {
                if !is_owned_by(&object, &self.owner_uid) {
                    return Ok(Some(format!("{} {name}", K::kind(&()))));
                }
                // Somebody took its labels off.
                self.live.insert(name, object);
            }
        }
        Ok(None)
    }

    /// Applies `wanted`, unless neither it nor the live object has changed since the last time.
    pub async fn apply(&mut self, wanted: &K, applied: &mut Applied) -> kube::Result<()> {
        let name = wanted.name_any();
        let uid = |object: &K| object.uid().unwrap_or_default();
        let live = self.live.get(&name);
        if live.is_some_and(|live| applied.get(&uid(live)) == Some(&fingerprint(wanted, live))) {
            return Ok(());
        }
        // Fields are taken back from other writers only on an object known to be ours.
        let params = PatchParams { force: live.is_some(), ..PatchParams::apply(names::MANAGER) };
        let object = self.api.patch(&name, &params, &Patch::Apply(wanted)).await?;
        applied.insert(uid(&object), fingerprint(wanted, &object));
        self.live.insert(name, object);
        Ok(())
    }

    pub async fn prune(&self, wanted: &[K]) -> kube::Result<()> {
        for (name, object) in &self.live {
            let is_going = object.meta().deletion_timestamp.is_some();
            if is_going || wanted.iter().any(|kept| kept.meta().name.as_ref() == Some(name)) {
                continue;
            }
            self.delete(name).await?;
        }
        Ok(())
    }

    pub async fn delete(&self, name: &str) -> kube::Result<()> {
        match self.get(name) {
            Some(object) => delete(&self.api, name, object.uid()).await,
            None => Ok(()),
        }
    }
}

/// Deletes the object of this name, if there is one and it has `uid`.
pub async fn delete<K>(api: &Api<K>, name: &str, uid: Option<String>) -> kube::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    info!("deleting {} {}/{name}", K::kind(&()), api.namespace().unwrap_or_default());
    let this_one = Preconditions { uid, resource_version: None };
    match api.delete(name, &DeleteParams::background().preconditions(this_one)).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => result.map(drop),
    }
}

pub fn is_owned_by(object: &impl ResourceExt, uid: &str) -> bool {
    object.owner_references().iter().any(|owner| owner.uid == uid)
}

fn fingerprint<K: ResourceExt + Serialize>(wanted: &K, live: &K) -> u64 {
    // Where there is a generation, it spares a write for each change of status.
    let generation = live.meta().generation;
    let version = generation.is_none().then(|| live.resource_version());
    hash(&(wanted, generation, version, live.labels(), live.annotations()))
}
