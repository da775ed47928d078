//! Reads and writes a network's Secrets and its CA's ConfigMap.
//!
//! Each is asked for by name, so the operator needs no right to list or watch Secrets.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;
use spanmq_control::pki::{Files, Inventory, Location};
use tracing::info;

use crate::{
    api::{Kind, post_params},
    names,
    owner::{Failure, Owner, is_owned_by},
};

const READS_AT_ONCE: usize = 8;

pub struct SecretStore<'a> {
    owner: &'a Owner,
    /// The objects as they were read, whoever made them.
    found: BTreeMap<Location, DynamicObject>,
}

impl<'a> SecretStore<'a> {
    pub async fn read(owner: &'a Owner, locations: Vec<Location>) -> kube::Result<Self> {
        let read = |location: Location| {
            let (kind, name) = object_at(&location, &owner.name);
            let api = owner.api(kind);
            async move { api.get_opt(&name).await.map(|found| found.map(|it| (location, it))) }
        };
        let reads: Vec<_> = locations.into_iter().map(read).collect();
        let found: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(Self { owner, found: found.into_iter().flatten().collect() })
    }

    pub fn inventory(&self) -> Inventory {
        let ours = self.found.iter().filter(|(_, it)| is_owned_by(it, &self.owner.uid));
        Inventory(ours.map(|(location, it)| (location.clone(), decode(location, it))).collect())
    }

    /// Fails with a conflict unless the object is still as it was read.
    pub async fn write(&mut self, location: &Location, files: &Files) -> Result<(), Failure> {
        let (kind, name) = object_at(location, &self.owner.name);
        let mut object = match (self.found.get(location), location) {
            (Some(object), _) if is_owned_by(object, &self.owner.uid) => object.clone(),
            (Some(_), _) => return Err(Failure::name_taken(kind, &name)),
            (None, Location::Broker(broker)) => self.owner.child(kind, &name, Some(broker)),
            (None, _) => self.owner.child(kind, &name, None),
        };
        object.data["data"] = encode(location, files);
        info!("writing {kind:?} {}/{name}", self.owner.namespace);
        let api = self.owner.api(kind);
        let written = match object.resource_version() {
            Some(_) => api.replace(&name, &post_params(), &object).await,
            None => api.create(&post_params(), &object).await,
        };
        self.found.insert(location.clone(), written.map_err(Failure::of_write)?);
        Ok(())
    }

    /// Deletes what was read, if it is the network's own.
    pub async fn delete_all(&self) -> kube::Result<()> {
        for (location, object) in &self.found {
            if is_owned_by(object, &self.owner.uid) {
                self.owner.delete(object_at(location, &self.owner.name).0, object).await?;
            }
        }
        Ok(())
    }
}

fn object_at(location: &Location, network: &str) -> (Kind, String) {
    match location {
        Location::Authority => (Kind::Secret, names::of_ca_secret(network)),
        Location::Bundle => (Kind::ConfigMap, names::of_ca_bundle(network)),
        Location::Broker(broker) => (Kind::Secret, names::of_broker_secret(network, broker)),
    }
}

fn encode(location: &Location, files: &Files) -> Value {
    let encode = |text: &String| match location {
        Location::Bundle => text.clone(),
        _ => STANDARD.encode(text),
    };
    files.iter().map(|(name, text)| (name.clone(), encode(text))).collect()
}

fn decode(location: &Location, object: &DynamicObject) -> Files {
    let decode = |text: &str| match location {
        Location::Bundle => Some(text.to_owned()),
        _ => String::from_utf8(STANDARD.decode(text).ok()?).ok(),
    };
    let entries = object.data["data"].as_object().into_iter().flatten();
    entries.filter_map(|(name, text)| Some((name.clone(), decode(text.as_str()?)?))).collect()
}
