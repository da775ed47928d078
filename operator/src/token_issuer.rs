//! The API server as the issuer of ServiceAccount tokens: its keys, and its reviews.

use std::{convert::Infallible, time::Duration};

use axum::http::{Request, header::CONTENT_TYPE};
use k8s_openapi::api::authentication::v1::TokenReview;
use kube::Client;
use serde_json::json;
use spanmq_api::internal::v1::{TokenKey, TokenVerdict};
use spanmq_control::{
    manifest::printable,
    tokens::{TokenReviewer, read_keys},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

const READ_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Keeps the cluster's keys in `current`. Each network takes them up at its next pass.
pub async fn keep_keys_current(
    client: &Client,
    current: &watch::Sender<Option<Vec<TokenKey>>>,
) -> Infallible {
    loop {
        let read = timeout(ANSWER_WITHIN, fetch_keys(client)).await;
        match read.unwrap_or_else(|_| anyhow::bail!("the API server did not answer")) {
            Ok(keys) => {
                if current.send_replace(Some(keys.clone())).as_ref() != Some(&keys) {
                    info!("the cluster shows {} keys for tokens", keys.len());
                }
                sleep(READ_EVERY).await;
            }
            Err(why) => {
                warn!("cannot read the cluster's keys for tokens: {}", printable(&why.to_string()));
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

async fn fetch_keys(client: &Client) -> anyhow::Result<Vec<TokenKey>> {
    match client.request_text(Request::get("/openid/v1/jwks").body(Vec::new())?).await {
        // The cluster hides its keys. No old key may stay trusted, so every token is reviewed.
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(Vec::new()),
        jwks => Ok(read_keys(jwks?.as_bytes())?),
    }
}

pub fn reviewer(client: Client) -> TokenReviewer {
    TokenReviewer::new(move |token, audience| review(client.clone(), token, audience))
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
