//! A `BrokerNetwork` as the owner of other objects, and why keeping those can fail.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
};
use spanmq_control::manifest::{API_VERSION, KIND};

use crate::{
    api::{self, Kind},
    names,
    status::Cause,
};

/// One network, and the API for the objects in its namespace.
#[derive(Clone)]
pub struct Owner {
    pub client: Client,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Owner {
    pub fn of(client: &Client, network: &DynamicObject) -> Self {
        let [namespace, uid] = [network.namespace(), network.uid()].map(Option::unwrap_or_default);
        Self { client: client.clone(), namespace, name: network.name_any(), uid }
    }

    /// `NAMESPACE/NAME`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn api(&self, kind: Kind) -> Api<DynamicObject> {
        kind.api(&self.client, &self.namespace)
    }

    /// The objects that have the network's labels, whoever owns them.
    pub async fn list(&self, kind: Kind) -> kube::Result<Vec<DynamicObject>> {
        let labelled = ListParams::default().labels(&names::network_selector(&self.name));
        Ok(self.api(kind).list(&labelled).await?.items)
    }

    pub async fn delete(&self, kind: Kind, object: &DynamicObject) -> kube::Result<()> {
        api::delete(&self.api(kind), kind, &object.name_any(), object.uid()).await
    }

    /// An empty child of the network, or of one broker in it.
    pub fn child(&self, kind: Kind, name: &str, broker: Option<&str>) -> DynamicObject {
        let mut child = DynamicObject::new(name, &kind.resource()).within(&self.namespace);
        child.labels_mut().extend(names::labels(&self.name, broker));
        child.owner_references_mut().push(OwnerReference {
            api_version: API_VERSION.into(),
            kind: KIND.into(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        });
        child
    }
}

pub fn is_owned_by(object: &DynamicObject, uid: &str) -> bool {
    object.owner_references().iter().any(|owner| owner.uid == uid)
}

/// Why a network's objects are not as they should be.
pub enum Failure {
    /// A person must put it right, so it goes into the status.
    Refused(Cause),
    /// A retry may succeed.
    Api(kube::Error),
}

impl Failure {
    pub fn name_taken(kind: Kind, name: &str) -> Self {
        let message = format!("{kind:?} {name} exists and does not belong to this network");
        Self::Refused(Cause("NameTaken", message))
    }

    pub fn of_write(error: kube::Error) -> Self {
        match api::rejection(&error) {
            Some(message) => Self::Refused(Cause("Rejected", message.into())),
            None => Self::Api(error),
        }
    }

    pub fn into_cause(self) -> Cause {
        match self {
            Self::Refused(cause) => cause,
            Self::Api(error) => Cause("Rejected", error.to_string()),
        }
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        Self::Api(error)
    }
}
