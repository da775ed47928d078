//! The API server as the issuer of ServiceAccount tokens: its keys, and its reviews.

use std::{convert::Infallible, time::Duration};

use k8s_openapi::api::authentication::v1::TokenReview;
use kube::Client;
use serde_json::json;
use spanmq_api::internal::v1::{TokenKey, TokenVerdict};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tonic::codegen::http::{Request, header::CONTENT_TYPE};
use tracing::{info, warn};

use super::metrics_token::MetricsToken;
use crate::{
    manifest::printable,
    tokens::{Reviewer, read_keys},
};

const READ_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Clones share the keys.
#[derive(Clone)]
pub struct Issuer {
    client: Client,
    keys: watch::Sender<Option<Vec<TokenKey>>>,
    pub metrics_token: MetricsToken,
}

impl Issuer {
    pub fn new(client: Client) -> Self {
        Self { client, keys: watch::Sender::new(None), metrics_token: MetricsToken::default() }
    }

    /// `None` until they have been read.
    pub fn keys(&self) -> Option<Vec<TokenKey>> {
        self.keys.borrow().clone()
    }

    /// Each network takes them up at its next pass.
    pub async fn keep_keys_current(&self) -> Infallible {
        loop {
            let read = timeout(ANSWER_WITHIN, self.read_keys()).await;
            match read.unwrap_or_else(|_| Err("the API server did not answer".into())) {
                Ok(keys) => {
                    if self.keys.send_replace(Some(keys.clone())).as_ref() != Some(&keys) {
                        info!("the cluster shows {} keys for tokens", keys.len());
                    }
                    sleep(READ_EVERY).await;
                }
                Err(why) => {
                    warn!("cannot read the cluster's keys for tokens: {}", printable(&why));
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    async fn read_keys(&self) -> Result<Vec<TokenKey>, String> {
        let request = Request::get("/openid/v1/jwks").body(Vec::new());
        match self.client.request_text(request.map_err(|error| error.to_string())?).await {
            Ok(jwks) => read_keys(jwks.as_bytes()).map_err(|error| error.to_string()),
            // They are hidden, so an old one must not be trusted for ever. Every token is reviewed.
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(Vec::new()),
            Err(error) => Err(error.to_string()),
        }
    }

    pub fn reviewer(&self) -> Reviewer {
        let client = self.client.clone();
        Reviewer::new(move |token, audience| review(client.clone(), token, audience))
    }
}

/// The answer is parsed here, since it repeats the token and `kube` logs one that it cannot parse.
async fn review(client: Client, token: String, audience: String) -> Result<TokenVerdict, String> {
    let review = json!({
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenReview",
        "spec": {"token": token, "audiences": [audience]},
    });
    let request = Request::post("/apis/authentication.k8s.io/v1/tokenreviews")
        .header(CONTENT_TYPE, "application/json")
        .body(review.to_string().into_bytes())
        .map_err(|error| error.to_string())?;
    let shown = |text: &str| printable(&text.replace(&token, "TOKEN"));
    let answer = client.request_text(request).await.map_err(|error| shown(&error.to_string()))?;
    let status = serde_json::from_str::<TokenReview>(&answer).ok().and_then(|it| it.status);
    let status = status.ok_or("the API server's answer is malformed")?;
    // An authenticator that ignores audiences names none.
    let is_good = status.authenticated == Some(true)
        && status.audiences.is_some_and(|audiences| audiences.contains(&audience));
    Ok(match status.user.and_then(|user| user.username).filter(|_| is_good) {
        Some(user) => TokenVerdict { user, problem: String::new() },
        None => {
            let problem = shown(status.error.as_deref().unwrap_or("it gives no reason"));
            TokenVerdict { user: String::new(), problem }
        }
    })
}
