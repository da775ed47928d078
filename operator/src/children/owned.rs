//! A network's children of one kind: reads them, applies what has changed, and prunes the rest.

use std::collections::{BTreeMap, HashMap};

use kube::{
    ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    api::Kind,
    names,
    owner::{Failure, Owner, is_owned_by},
};

/// For each child's UID, a hash of what was last applied and of the version that came of it.
pub type ApplyCache = HashMap<(Kind, Option<String>), u64>;

pub struct Owned {
    owner: Owner,
    kind: Kind,
    live: BTreeMap<String, DynamicObject>,
    /// The children that should exist.
    pub wanted: Vec<DynamicObject>,
    /// The names of others, which stay as they are if they exist.
    pub kept: Vec<String>,
}

impl Owned {
    pub async fn list(owner: &Owner, kind: Kind) -> kube::Result<Self> {
        let ours = owner.list(kind).await?.into_iter().filter(|it| is_owned_by(it, &owner.uid));
        let live = ours.map(|it| (it.name_any(), it)).collect();
        Ok(Self { owner: owner.clone(), kind, live, wanted: Vec::new(), kept: Vec::new() })
    }

    pub fn get(&self, name: &str) -> Option<&DynamicObject> {
        self.live.get(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &DynamicObject> {
        self.live.values()
    }

    /// Fails if something else has taken the name of a wanted child.
    pub async fn check_names(&mut self) -> Result<(), Failure> {
        let api = self.owner.api(self.kind);
        for wanted in &self.wanted {
            let name = wanted.name_any();
            if !self.live.contains_key(&name)
                && let Some(object) = api.get_opt(&name).await?
            {
                if !is_owned_by(&object, &self.owner.uid) {
                    return Err(Failure::name_taken(self.kind, &name));
                }
                // Somebody took its labels off.
                self.live.insert(name, object);
            }
        }
        Ok(())
    }

    pub async fn apply_all(&mut self, cache: &mut ApplyCache) -> kube::Result<()> {
        self.apply_if(cache, |_, _| true).await
    }

    /// Applies in order each wanted child whose index `is_due`. One is skipped if neither it nor
    /// the live object has changed since the last time.
    pub async fn apply_if(
        &mut self,
        cache: &mut ApplyCache,
        is_due: impl Fn(&Self, usize) -> bool,
    ) -> kube::Result<()> {
        let (kind, api) = (self.kind, self.owner.api(self.kind));
        cache.retain(|(of, uid), _| *of != kind || self.all().any(|it| it.metadata.uid == *uid));
        for (index, wanted) in self.wanted.iter().enumerate() {
            let name = wanted.name_any();
            let live = self.live.get(&name);
            let is_current = |live: &DynamicObject| {
                cache.get(&(kind, live.uid())) == Some(&fingerprint(wanted, live))
            };
            if is_due(self, index) && !live.is_some_and(is_current) {
                // Fields are taken back from other writers only on an object known to be ours.
                let params =
                    PatchParams { force: live.is_some(), ..PatchParams::apply(names::MANAGER) };
                let object = api.patch(&name, &params, &Patch::Apply(json!(wanted))).await?;
                cache.insert((kind, object.uid()), fingerprint(wanted, &object));
                self.live.insert(name, object);
            }
        }
        Ok(())
    }

    /// Deletes the children that are not wanted.
    pub async fn prune(&self) -> kube::Result<()> {
        self.prune_if(|_| true).await
    }

    pub async fn prune_if(&self, is_due: impl Fn(&DynamicObject) -> bool) -> kube::Result<()> {
        for object in self.all().filter(|object| is_due(object)) {
            let is_wanted = self.wanted.iter().any(|it| it.metadata.name == object.metadata.name)
                || self.kept.contains(&object.name_any());
            if !is_wanted && object.metadata.deletion_timestamp.is_none() {
                self.owner.delete(self.kind, object).await?;
            }
        }
        Ok(())
    }
}

fn fingerprint(wanted: &DynamicObject, live: &DynamicObject) -> u64 {
    // Where there is a generation, it spares a write for each change of status.
    let generation = live.metadata.generation;
    let version = generation.is_none().then(|| live.resource_version());
    let all = json!([wanted, generation, version, live.labels(), live.annotations()]);
    xxh3_64(all.to_string().as_bytes())
}
