//! Reads and writes a network's Secrets and its CA's ConfigMap.
//!
//! Each is asked for by name, so the operator needs no right to list or watch Secrets.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, PostParams},
};
use serde_json::Value;
use tracing::info;

use crate::{
    kubernetes::{crd, names, owned, status::Cause},
    pki::{Files, Place, Stock},
};

const READS_AT_ONCE: usize = 8;

pub struct Vault<'a> {
    client: &'a Client,
    network: &'a DynamicObject,
    /// As they were read, whoever made them.
    found: BTreeMap<Place, DynamicObject>,
}

impl<'a> Vault<'a> {
    pub async fn read(
        client: &'a Client,
        network: &'a DynamicObject,
        places: Vec<Place>,
    ) -> kube::Result<Self> {
        let mut vault = Self { client, network, found: BTreeMap::new() };
        let read = |place: Place| {
            let (api, name) = (vault.api(&place), vault.name(&place));
            async move { api.get_opt(&name).await.map(|found| found.map(|it| (place, it))) }
        };
        let reads: Vec<_> = places.into_iter().map(read).collect();
        let found: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        vault.found.extend(found.into_iter().flatten());
        Ok(vault)
    }

    pub fn stock(&self) -> Stock {
        let ours = self.found.iter().filter(|(_, object)| self.owns(object));
        Stock(ours.map(|(place, object)| (place.clone(), decode(place, object))).collect())
    }

    /// Fails with a conflict unless the object is still as it was read. The inner error is for a
    /// person to put right.
    pub async fn write(&mut self, place: Place, files: &Files) -> kube::Result<Result<(), Cause>> {
        let (api, name, kind) = (self.api(&place), self.name(&place), resource(&place).kind);
        let mut object = match self.found.get(&place) {
            Some(object) if self.owns(object) => object.clone(),
            Some(_) => {
                let message = format!("{kind} {name} exists and does not belong to this network");
                return Ok(Err(Cause("NameTaken", message)));
            }
            None => self.blank(&place),
        };
        object.data["data"] = encode(&place, files);
        info!("writing {kind} {}/{name}", self.namespace());
        let params = PostParams { field_manager: Some(names::MANAGER.into()), dry_run: false };
        let written = match object.resource_version() {
            Some(_) => api.replace(&name, &params, &object).await,
            None => api.create(&params, &object).await,
        };
        match written {
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => {
                Ok(Err(Cause("Rejected", status.message)))
            }
            written => written.map(|object| Ok(_ = self.found.insert(place, object))),
        }
    }

    /// Deletes the Secrets among those that were read.
    pub async fn delete_secrets(&self) -> kube::Result<()> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), self.namespace());
        for object in self.found.values().filter(|object| self.owns(object)) {
            owned::delete(&secrets, &object.name_any(), object.uid()).await?;
        }
        Ok(())
    }

    fn blank(&self, place: &Place) -> DynamicObject {
        let broker = if let Place::Broker(name) = place { Some(name.as_str()) } else { None };
        let mut object = DynamicObject::new(&self.name(place), &resource(place));
        object.labels_mut().extend(names::labels(&self.network.name_any(), broker));
        object.owner_references_mut().extend(self.network.controller_owner_ref(&crd::resource()));
        object
    }

    fn owns(&self, object: &DynamicObject) -> bool {
        self.network.uid().is_some_and(|uid| owned::is_owned_by(object, &uid))
    }

    fn namespace(&self) -> &str {
        self.network.metadata.namespace.as_deref().unwrap_or_default()
    }

    fn api(&self, place: &Place) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), self.namespace(), &resource(place))
    }

    fn name(&self, place: &Place) -> String {
        let network = &self.network.name_any();
        match place {
            Place::Authority => names::of_ca_secret(network),
            Place::Bundle => names::of_ca_bundle(network),
            Place::Broker(broker) => names::of_broker_secret(network, broker),
        }
    }
}

fn resource(place: &Place) -> ApiResource {
    match place {
        Place::Bundle => ApiResource::erase::<ConfigMap>(&()),
        _ => ApiResource::erase::<Secret>(&()),
    }
}

fn encode(place: &Place, files: &Files) -> Value {
    let encode = |text: &String| match place {
        Place::Bundle => text.clone(),
        _ => STANDARD.encode(text),
    };
    files.iter().map(|(name, text)| (name.clone(), encode(text))).collect()
}

fn decode(place: &Place, object: &DynamicObject) -> Files {
    let decode = |text: &str| match place {
        Place::Bundle => Some(text.to_owned()),
        _ => String::from_utf8(STANDARD.decode(text).ok()?).ok(),
    };
    let entries = object.data["data"].as_object().into_iter().flatten();
    entries.filter_map(|(name, text)| Some((name.clone(), decode(text.as_str()?)?))).collect()
}
