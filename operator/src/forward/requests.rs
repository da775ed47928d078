//! What the command line asks of a cluster in order to reach one network.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use futures::future::select_ok;
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{Pod, ServiceAccount},
};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Portforwarder, PostParams},
};
use spanmq_api::token_audience;
use spanmq_control::manifest::administrator;
use tokio::time::{sleep, timeout};

use crate::{
    api::{Kind, is_pod_ready},
    names::{self, CLIENT_PORT},
    owner::Owner,
};

const API_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a tunnel to one pod has, before the next pod is tried beside it.
const HEAD_START: Duration = Duration::from_millis(700);
const MAX_PODS_TRIED: u32 = 4;
/// The shortest lifetime that Kubernetes gives a token.
const TOKEN_SECONDS: i64 = 600;

/// The network's CA, and a token for its administrator.
pub async fn credentials(network: &Owner) -> Result<[String; 2]> {
    in_time(async { tokio::try_join!(ca(network), token(network)) }).await.map(Into::into)
}

/// Opens a tunnel to the client port of one of the network's pods.
pub async fn open_tunnel(network: &Owner) -> Result<Portforwarder> {
    in_time(open_to_pod(network)).await
}

async fn open_to_pod(network: &Owner) -> Result<Portforwarder> {
    let Owner { client, namespace, name, .. } = network;
    let found = network.list(Kind::Pod).await.map_err(|error| {
        let cause = cause(&error);
        anyhow!("cannot list pods, so check `kubectl get pods -n {namespace}`: {cause}")
    })?;
    // With none ready, one that runs can still tell `spanmq doctor` why.
    let mut running: Vec<_> =
        found.iter().filter(|pod| pod.data["status"]["phase"] == "Running").collect();
    running
        .sort_by_key(|pod| (!is_pod_ready(pod), pod.labels().contains_key(names::CUT_OFF_LABEL)));
    // A node that has just died still has ready pods, and a tunnel to one only hangs.
    let mut nodes = BTreeSet::new();
    running.sort_by_cached_key(|pod| !nodes.insert(pod.data["spec"]["nodeName"].as_str()));
    let pods = &Api::<Pod>::namespaced(client.clone(), namespace);
    let open = |(turn, pod): (u32, &DynamicObject)| {
        let pod = pod.name_any();
        Box::pin(async move {
            sleep(HEAD_START * turn).await;
            let opened = pods.portforward(&pod, &[CLIENT_PORT]).await;
            opened.map_err(|error| {
                anyhow!("cannot use pods/portforward on {namespace}/{pod}: {}", cause(&error))
            })
        })
    };
    if !running.is_empty() {
        return Ok(select_ok((0..MAX_PODS_TRIED).zip(running).map(open)).await?.0);
    }
    if let Ok(None) = Kind::BrokerNetwork.api(client, namespace).get_opt(name).await {
        bail!("namespace {namespace} has no network {name}: see `kubectl get bn -A`");
    }
    bail!("network {name} has no running broker: see `kubectl describe bn {name} -n {namespace}`")
}

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let done = timeout(API_TIMEOUT, work).await;
    done.context("the cluster does not answer, so check `kubectl cluster-info`")?
}

pub fn cause(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}

async fn ca(Owner { client, namespace, name, .. }: &Owner) -> Result<String> {
    let name = names::of_ca_bundle(name);
    let found = Kind::ConfigMap.api(client, namespace).get(&name).await;
    let found =
        found.map_err(|it| anyhow!("cannot get ConfigMap {namespace}/{name}: {}", cause(&it)))?;
    let ca = found.data["data"][spanmq_tls::CA_FILE].as_str().map(String::from);
    ca.with_context(|| format!("ConfigMap {namespace}/{name} has no ca.crt"))
}

async fn token(Owner { client, namespace, name, .. }: &Owner) -> Result<String> {
    let account = administrator(name);
    let spec = TokenRequestSpec {
        audiences: vec![token_audience(&format!("{namespace}/{name}"))],
        expiration_seconds: Some(TOKEN_SECONDS),
        ..TokenRequestSpec::default()
    };
    let request = TokenRequest { spec, ..TokenRequest::default() };
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
    let answer = accounts.create_token_request(&account, &PostParams::default(), &request).await;
    let answer = answer.map_err(|error| {
        anyhow!("cannot create a token for ServiceAccount {namespace}/{account}: {}", cause(&error))
    })?;
    answer.status.map(|status| status.token).context("the cluster gave no token")
}
