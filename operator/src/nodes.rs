//! What the operator needs to know of the cluster's nodes, kept current by a watch.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use futures::StreamExt;
use kube::{
    Client, ResourceExt,
    api::DynamicObject,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use tokio::sync::watch;
use tracing::warn;

use crate::api::{Kind, condition, items};

pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// With this taint an administrator says that a node is off, and will stay so.
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// By name. `None` until they have been listed, and always for a namespaced operator.
pub type Nodes = Option<Arc<BTreeMap<String, Node>>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// Empty if it has none.
    pub zone: String,
    pub is_ready: bool,
    pub is_out_of_service: bool,
}

impl Node {
    pub fn of(node: &DynamicObject) -> Self {
        Self {
            zone: node.labels().get(ZONE_LABEL).cloned().unwrap_or_default(),
            is_ready: condition(node, "Ready")["status"] == "True",
            is_out_of_service: items(&node.data["spec"]["taints"])
                .any(|it| it["key"] == OUT_OF_SERVICE),
        }
    }
}

pub async fn watch(client: &Client, shared: &watch::Sender<Nodes>) {
    let events = watcher(Kind::Node.cluster_api(client), watcher::Config::default());
    let (mut events, mut nodes) = (pin!(events.default_backoff()), BTreeMap::new());
    while let Some(event) = events.next().await {
        let has_changed = match event {
            Ok(Event::Init) => {
                nodes.clear();
                false
            }
            Ok(Event::InitApply(node)) => {
                nodes.insert(node.name_any(), Node::of(&node));
                false
            }
            Ok(Event::InitDone) => true,
            Ok(Event::Apply(node)) => {
                nodes.insert(node.name_any(), Node::of(&node)) != Some(Node::of(&node))
            }
            Ok(Event::Delete(node)) => nodes.remove(&node.name_any()).is_some(),
            Err(error) => {
                warn!("a watch failed: {error}");
                false
            }
        };
        if has_changed {
            shared.send_replace(Some(Arc::new(nodes.clone())));
        }
    }
}
