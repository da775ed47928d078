//! The CA and the admin token of a network, fetched with the kubeconfig and kept fresh.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{ConfigMap, ServiceAccount},
};
use kube::{Api, api::PostParams};
use spanmq_api::token_audience;
use spanmq_client::internal::{Credentials, Source};
use spanmq_operator::{kubernetes::names, manifest::administrator};
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{Target, cause, in_time};

/// The shortest that Kubernetes gives.
const TOKEN_SECONDS: i64 = 600;
const RENEW_EVERY: Duration = Duration::from_secs(60);

/// Credentials, and the future that renews them. Neither is ever written to a file.
pub async fn admit(target: Target) -> Result<(Credentials, impl Future<Output = ()>)> {
    let (ca, token) = fetch(&target).await?;
    let (ca, token) = (watch::Sender::new(ca), watch::Sender::new(token));
    let credentials = Credentials {
        ca: Some(Source::Watched(ca.subscribe())),
        server_name: Some(format!("{}.{}.svc", names::of_network(&target.name), target.namespace)),
        token: Some(Source::Watched(token.subscribe())),
    };
    let renew = async move {
        loop {
            sleep(RENEW_EVERY).await;
            match fetch(&target).await {
                Ok(new) => drop((ca.send_replace(new.0), token.send_replace(new.1))),
                Err(error) => warn!("{error:#}"),
            }
        }
    };
    Ok((credentials, renew))
}

async fn fetch(target: &Target) -> Result<(String, String)> {
    in_time(async { tokio::try_join!(ca(target), token(target)) }).await
}

async fn ca(Target { client, namespace, name }: &Target) -> Result<String> {
    let name = names::of_ca_bundle(name);
    let found = Api::<ConfigMap>::namespaced(client.clone(), namespace).get(&name).await;
    let found =
        found.map_err(|it| anyhow!("cannot get ConfigMap {namespace}/{name}: {}", cause(&it)))?;
    let ca = found.data.and_then(|mut data| data.remove(spanmq_tls::CA_FILE));
    ca.with_context(|| format!("ConfigMap {namespace}/{name} has no ca.crt"))
}

async fn token(Target { client, namespace, name }: &Target) -> Result<String> {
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
