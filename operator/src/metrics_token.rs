//! The token with which Prometheus reads the metrics that name queues.
//!
//! A PodMonitor can send only what is in a Secret, and the same to every network. So this is a
//! random token that is good for nothing else. Plans carry its digest.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, Result, bail};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Bytes;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, PostParams},
};
use ring::{
    digest::{SHA256, digest},
    rand::{SystemRandom, generate},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::api::Kind;

const KEY: &str = "token";
const READ_EVERY: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// Makes the Secret `OPERATOR.metrics` whenever it is missing, and keeps its token's digest in
/// `current`. The digest is empty if the Secret has no token.
pub async fn keep_current(
    client: &Client,
    operator: &str,
    current: &watch::Sender<Option<Bytes>>,
) -> Infallible {
    let name = format!("{operator}.metrics");
    loop {
        let read = timeout(ANSWER_WITHIN, read_or_make(client, &name, operator)).await;
        let pause = match read.unwrap_or_else(|_| bail!("the API server did not answer")) {
            Ok(secret) => {
                let digest = Some(digest_of(&secret));
                if current.send_replace(digest.clone()) != digest && digest == Some(Bytes::new()) {
                    warn!("the Secret {name} has no `{KEY}`, so metrics name no queues");
                }
                READ_EVERY
            }
            // Another replica was first.
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409) => {
                RETRY_AFTER / 10
            }
            Err(error) => {
                warn!("cannot keep the Secret {name}: {error}");
                RETRY_AFTER
            }
        };
        sleep(pause).await;
    }
}

async fn read_or_make(client: &Client, name: &str, operator: &str) -> Result<Secret> {
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    if let Some(secret) = secrets.get_opt(name).await? {
        return Ok(secret);
    }
    info!("making the token for metrics");
    // The chart's ServiceAccount takes the Secret with it when the chart is uninstalled.
    let owner =
        Kind::ServiceAccount.api(client, client.default_namespace()).get_opt(operator).await?;
    let owner = owner.and_then(|owner| owner.owner_ref(&Kind::ServiceAccount.resource()));
    let metadata = ObjectMeta {
        name: Some(name.into()),
        owner_references: owner.map(|it| vec![it]),
        ..ObjectMeta::default()
    };
    let random: [u8; 32] =
        generate(&SystemRandom::new()).ok().context("the system gave no random bytes")?.expose();
    let data = [(KEY.into(), ByteString(URL_SAFE_NO_PAD.encode(random).into()))].into();
    let secret = Secret { metadata, data: Some(data), ..Secret::default() };
    Ok(secrets.create(&PostParams::default(), &secret).await?)
}

/// The token is trimmed, as Prometheus trims it: one that a person has put there may end a line.
fn digest_of(secret: &Secret) -> Bytes {
    let token = secret.data.as_ref().and_then(|data| data.get(KEY)).map(|it| it.0.trim_ascii());
    let hashed = |token| Bytes::copy_from_slice(digest(&SHA256, token).as_ref());
    token.filter(|token| !token.is_empty()).map(hashed).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blank_token_lets_nobody_in_and_a_line_end_is_no_part_of_one() {
        let of = |token: &str| {
            let data = Some([(KEY.into(), ByteString(token.into()))].into());
            digest_of(&Secret { data, ..Secret::default() })
        };
        assert_eq!(of("abc\n"), digest(&SHA256, b"abc").as_ref());
        assert!(of(" \n").is_empty() && digest_of(&Secret::default()).is_empty());
    }
}
