//! Takes the pods of dead and cut-off brokers out of their Services, sooner than Kubernetes would.

use serde_json::json;
use spanmq_control::{plan::all_replicas, plan_loop::Proposal};
use tracing::info;

use crate::{
    api::{self, Kind},
    names::{CUT_OFF_LABEL, OUTBOX_LABEL},
    owner::Owner,
    pods::{Pods, mark_silent},
};

/// A dead replica leaves every Service. A broker that is cut off leaves only the network's, since
/// the clients that name it may want it all the same.
pub async fn drop_bad_pods(owner: &Owner, pods: &Pods, proposal: &Proposal) -> kube::Result<()> {
    let api = owner.api(Kind::Pod);
    for (broker, number) in proposal.plan.iter().flat_map(all_replicas) {
        let Some(pod) = pods.get(&broker.name, number) else { continue };
        if pod.is_ready && proposal.is_silent(broker, number) {
            mark_silent(&api, &pod.name, pod.uid.clone()).await?;
        }
        // A kubelet that is alive undoes that mark, even if its pod reaches nobody.
        let is_lost = broker.cut_off || proposal.absent.contains(&broker.name) && pod.is_ready;
        let is_back = !broker.cut_off && proposal.observed.leader(&broker.name).is_some();
        let labels = match pod.is_selected {
            Some(true) if is_lost => json!({CUT_OFF_LABEL: "true", OUTBOX_LABEL: null}),
            Some(false) if is_back => json!({CUT_OFF_LABEL: null, OUTBOX_LABEL: "false"}),
            _ => continue,
        };
        info!(
            "pod {}/{} {} the network's Service",
            owner.namespace,
            pod.name,
            if is_back { "rejoins" } else { "leaves" }
        );
        api::if_found(
            api::merge(&api, &pod.name, json!({"metadata": {"uid": pod.uid, "labels": labels}}))
                .await,
        )?;
    }
    Ok(())
}
