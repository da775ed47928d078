//! Reads and writes a network's Secrets and its CA's ConfigMap.
//!
//! Each is asked for by name, so the operator needs no right to list or watch Secrets.

use std::{collections::BTreeMap, fmt::Display, time::SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Resource, ResourceExt, api::DynamicObject};
use serde_json::Value;
use spanmq_control::pki::{self, Ca, Files, Inventory, Location, PemPair};
use spanmq_tls::{CERTIFICATE_FILE, KEY_FILE};
use tracing::info;

use crate::{
    api::{Kind, post_params},
    names,
    owner::{Failure, Owner, is_owned_by},
    status::Cause,
};

const READS_AT_ONCE: usize = 8;
/// An object's list of owners should be short.
const MAX_KEEPERS: usize = 16;
/// What outlives a network for as long as its volumes do, since it cannot be made again.
const KEPT: [Location; 3] = [Location::Authority, Location::Sites, Location::Agent];

pub struct SecretStore<'a> {
    owner: &'a Owner,
    /// The objects as they were read, whoever made them.
    found: BTreeMap<Location, DynamicObject>,
}

impl<'a> SecretStore<'a> {
    pub async fn read(owner: &'a Owner, locations: Vec<Location>) -> kube::Result<Self> {
        let mut store = Self { owner, found: BTreeMap::new() };
        store.read_more(locations).await.map(|()| store)
    }

    /// Reads those that it has not found before.
    pub async fn read_more(&mut self, mut locations: Vec<Location>) -> kube::Result<()> {
        locations.retain(|location| !self.found.contains_key(location));
        let owner = self.owner;
        let read = |location: Location| {
            let (kind, name) = object_at(&location, &owner.name);
            let api = owner.api(kind);
            async move { api.get_opt(&name).await.map(|found| found.map(|it| (location, it))) }
        };
        let reads: Vec<_> = locations.into_iter().map(read).collect();
        let found: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        self.found.extend(found.into_iter().flatten());
        Ok(())
    }

    /// Keys that have outlived an earlier network of this name are this one's, as its volumes are.
    fn is_ours(&self, location: &Location, object: &DynamicObject) -> bool {
        let mut labels = names::selector(&self.owner.name, None).into_iter();
        is_owned_by(object, &self.owner.uid)
            || KEPT.contains(location)
                && object
                    .owner_references()
                    .iter()
                    .any(|owner| owner.kind == "PersistentVolumeClaim")
                && labels.all(|(key, value)| object.labels().get(&key) == Some(&value))
    }

    /// Has some claims own the CA's and the sites' keys beside the network, so that they last as long
    /// as any of those.
    pub async fn keep_keys_with(&self, claims: &[DynamicObject]) -> kube::Result<()> {
        let mut owners = self.owner.child(Kind::Secret, "", None).owner_references().to_vec();
        let kind = Kind::PersistentVolumeClaim.resource();
        owners.extend(keepers(claims).filter_map(|claim| claim.owner_ref(&kind)));
        for (location, secret) in KEPT.iter().filter_map(|it| self.found.get_key_value(it)) {
            if self.is_ours(location, secret) && secret.owner_references() != owners {
                let mut secret = secret.clone();
                secret.metadata.owner_references = Some(owners.clone());
                let api = self.owner.api(Kind::Secret);
                api.replace(&secret.name_any(), &post_params(), &secret).await?;
            }
        }
        Ok(())
    }

    pub fn inventory(&self) -> Inventory {
        let ours = self.found.iter().filter(|(location, it)| self.is_ours(location, it));
        Inventory(ours.map(|(location, it)| (location.clone(), decode(location, it))).collect())
    }

    /// Fails with a conflict unless the object is still as it was read.
    pub async fn write(&mut self, location: &Location, files: &Files) -> Result<(), Failure> {
        let (kind, name) = object_at(location, &self.owner.name);
        let mut object = match (self.found.get(location), location) {
            (Some(object), _) if self.is_ours(location, object) => object.clone(),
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

    pub async fn write_all(&mut self, writes: Vec<(Location, Files)>) -> Result<(), Failure> {
        for (location, files) in writes {
            self.write(&location, &files).await?;
        }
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

pub fn keepers(claims: &[DynamicObject]) -> impl Iterator<Item = &DynamicObject> {
    claims.iter().filter(|claim| claim.metadata.deletion_timestamp.is_none()).take(MAX_KEEPERS)
}

/// The CA in a Secret of the user's, or why it will not do.
pub async fn given_ca(owner: &Owner, name: &str) -> kube::Result<Result<Ca, Cause>> {
    let refuse = |why: &dyn Display| {
        Cause("BadCa", format!("spec.certificates.caSecretName: Secret {name}: {why}"))
    };
    let Some(secret) = owner.api(Kind::Secret).get_opt(name).await? else {
        return Ok(Err(refuse(&"it does not exist")));
    };
    let mut files = decode(&Location::Authority, &secret);
    let Some((certificate, key)) = files.remove(CERTIFICATE_FILE).zip(files.remove(KEY_FILE))
    else {
        return Ok(Err(refuse(&format!("it needs {CERTIFICATE_FILE} and {KEY_FILE}, in PEM"))));
    };
    let unexpired =
        |ca: Ca| if ca.expiry() > SystemTime::now() { Ok(ca) } else { Err(pki::Error::Expired) };
    Ok(Ca::from_pair(PemPair { certificate, key })
        .and_then(unexpired)
        .map_err(|error| refuse(&error)))
}

fn object_at(location: &Location, network: &str) -> (Kind, String) {
    match location {
        Location::Authority => (Kind::Secret, names::of_ca_secret(network)),
        Location::Sites => (Kind::Secret, names::of_sites_secret(network)),
        Location::Agent => (Kind::Secret, names::of_agent_secret(network)),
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
