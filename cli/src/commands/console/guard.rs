//! The console acts as the network's administrator, so only its own page may drive it.

use std::sync::Arc;

use anyhow::anyhow;
use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{AUTHORIZATION, HOST, ORIGIN},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use ring::{
    digest::{SHA256, digest},
    rand::{SystemRandom, generate},
};

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-store"),
];

/// The key is in the printed link, after the `#`. It keeps out the machine's other users too.
pub struct Guard {
    key: String,
}

impl Guard {
    pub fn new() -> anyhow::Result<Self> {
        let random = generate::<[u8; 24]>(&SystemRandom::new());
        let random = random.map_err(|_| anyhow!("the system gives no random numbers"))?;
        Ok(Self { key: BASE64_URL_SAFE_NO_PAD.encode(random.expose()) })
    }

    pub fn key(&self) -> &str {
        &self.key
    }
}

pub async fn ask_for_key(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Response {
    let shown = request.headers().get(AUTHORIZATION);
    let shown = shown.and_then(|it| it.as_bytes().strip_prefix(b"Bearer ")).unwrap_or_default();
    // Digests, so that the time this takes says nothing of the key.
    if digest(&SHA256, shown).as_ref() != digest(&SHA256, guard.key.as_bytes()).as_ref() {
        let why = "open the whole link that `spanmq console` printed; it changes with each start";
        return (StatusCode::UNAUTHORIZED, why).into_response();
    }
    next.run(request).await
}

/// Whether a request comes from the console's own page. Another site can point its name at
/// loopback, but that name then shows in the Host header.
fn is_own(headers: &HeaderMap) -> bool {
    let header = |name| headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let host = header(HOST).unwrap_or_default();
    // Any port, for a tunnel.
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
    ["127.0.0.1", "localhost"].contains(&name)
        && header(ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host))
}

pub async fn keep_other_sites_out(request: Request, next: Next) -> Response {
    let mut response = match is_own(request.headers()) {
        true => next.run(request).await,
        false => (StatusCode::FORBIDDEN, "the console serves only its own page").into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
