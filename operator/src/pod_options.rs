//! What the cluster's platform changes in the pods that the operator makes.

use kube::{Client, ResourceExt};

use crate::{
    Config,
    api::{Kind, if_found},
};

/// OpenShift puts this on each namespace, and refuses a pod whose IDs are outside the range.
const ID_RANGE_ANNOTATION: &str = "openshift.io/sa.scc.uid-range";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PodOptions {
    pub has_ipv6: bool,
    /// The platform gives pods their user and group.
    pub has_assigned_ids: bool,
}

impl PodOptions {
    pub async fn of(client: &Client, config: &Config, namespace: &str) -> kube::Result<Self> {
        let found = if_found(Kind::Namespace.cluster_api(client).get(namespace).await)?;
        let has_range = found.is_some_and(|it| it.annotations().contains_key(ID_RANGE_ANNOTATION));
        Ok(Self { has_ipv6: config.has_ipv6(), has_assigned_ids: config.assigned_ids || has_range })
    }

    /// This port on every address of the pod.
    pub fn listen(self, port: u16) -> String {
        format!("{}:{port}", if self.has_ipv6 { "[::]" } else { "0.0.0.0" })
    }
}
