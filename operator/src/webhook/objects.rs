//! Labels and watches for the objects that the webhook keeps, which no network owns.

use std::collections::BTreeMap;

use futures::{Stream, StreamExt};
use kube::{ResourceExt, runtime::watcher};
use tokio::sync::Notify;
use tracing::warn;

use crate::names::MANAGER;

pub fn labels(component: &str) -> BTreeMap<String, String> {
    let labels = [("name", "spanmq"), ("managed-by", MANAGER), ("component", component)];
    labels.map(|(key, value)| (format!("app.kubernetes.io/{key}"), value.into())).into()
}

pub fn is_ours(object: &impl ResourceExt, component: &str) -> bool {
    labels(component).iter().all(|(key, value)| object.labels().get(key) == Some(value))
}

/// Notifies `changed` of each event of a watch.
pub async fn follow<T>(events: impl Stream<Item = watcher::Result<T>>, changed: &Notify) {
    let on_event = async |event| match event {
        Ok(_) => changed.notify_one(),
        Err(error) => warn!("a watch failed: {error}"),
    };
    events.for_each(on_event).await;
}
