//! A network that asks for tokens, and the issuer that mints them.

use std::{
    fs,
    ops::Deref,
    time::{SystemTime, UNIX_EPOCH},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair},
};
use serde_json::{Value, json};
use spanmq_api::v1::broker_client::BrokerClient;
use spanmq_client::Client;
use tempfile::TempDir;
use tonic::{
    Request, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

use super::{Network, PATIENCE, Shape};

pub const ADMIN: &str = "default/test-spanmq-admin";
pub const AUDIENCE: &str = "spanmq.io/default/test";

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

pub fn encoded(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub struct Issuer {
    id: &'static str,
    key: EcdsaKeyPair,
}

impl Issuer {
    pub fn new(id: &'static str) -> Self {
        let random = SystemRandom::new();
        let document = EcdsaKeyPair::generate_pkcs8(&ES256, &random).unwrap();
        Self { id, key: EcdsaKeyPair::from_pkcs8(&ES256, document.as_ref(), &random).unwrap() }
    }

    pub fn jwk(&self) -> Value {
        let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.id, "x": encoded(x), "y": encoded(y)})
    }

    pub fn token(&self, account: &str) -> String {
        self.token_with(account, json!({}))
    }

    /// With `changes` over the usual claims.
    pub fn token_with(&self, account: &str, changes: Value) -> String {
        let subject = format!("system:serviceaccount:{}", account.replace('/', ":"));
        let mut claims = json!({"aud": [AUDIENCE], "exp": now() + 3_600, "sub": subject});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let header = json!({"alg": "ES256", "kid": self.id});
        let signed = [header, claims].map(|part| encoded(part.to_string())).join(".");
        let signature = self.key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", encoded(signature))
    }
}

/// Sends a token with each call, unless it is empty.
#[derive(Clone)]
pub struct Bearer(pub String);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if !self.0.is_empty() {
            let value = format!("Bearer {}", self.0).parse().unwrap();
            request.metadata_mut().insert("authorization", value);
        }
        Ok(request)
    }
}

pub type Signed = InterceptedService<Channel, Bearer>;

pub fn signed(address: &str, token: &str) -> Signed {
    let channel = Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    InterceptedService::new(channel, Bearer(token.into()))
}

pub struct Guarded {
    network: Network,
    pub issuer: Issuer,
    files: TempDir,
}

impl Deref for Guarded {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl Guarded {
    pub async fn start(shape: Shape) -> Self {
        Self::start_with(shape, "info", Value::Null).await
    }

    /// `log` is the filter of the log, and `other_key` one more that is trusted.
    pub async fn start_with(shape: Shape, log: &str, other_key: Value) -> Self {
        let (issuer, files) = (Issuer::new("cluster"), TempDir::new().unwrap());
        let keys = files.path().join("keys.json");
        fs::write(&keys, json!({"keys": [issuer.jwk(), other_key]}).to_string()).unwrap();
        let network = shape
            .start_as(|dev| _ = dev.env("SPANMQ_LOG", log).arg("--token-keys").arg(keys))
            .await;
        Self { network, issuer, files }
    }

    pub async fn client(&self, broker: &str, account: &str) -> Client {
        let builder = Client::builder(self.addresses(broker).join(",")).timeout(PATIENCE);
        builder.token(self.issuer.token(account)).connect().await.unwrap()
    }

    pub fn channel(&self, broker: &str, account: &str) -> Signed {
        signed(&self.address(broker), &self.issuer.token(account))
    }

    pub fn stub(&self, broker: &str, account: &str) -> BrokerClient<Signed> {
        BrokerClient::new(self.channel(broker, account))
    }

    /// For a command.
    pub fn flag(&self, account: &str) -> String {
        let file = self.files.path().join(account.replace('/', "_"));
        fs::write(&file, self.issuer.token(account)).unwrap();
        format!("--token-file {}", file.display())
    }

    /// What a command prints for the administrator.
    pub async fn json(&self, arguments: &str) -> Value {
        self.network.json(&format!("{arguments} {}", self.flag(ADMIN))).await
    }

    /// Each queue's name, with its durable name and its depth, as in `topic:t audit 2`.
    pub async fn queues(&self) -> Vec<String> {
        let listed = self.client("a", ADMIN).await.queues("").await.unwrap().queues;
        let words = |it: &spanmq_client::QueueInfo| {
            let size = (it.depth + it.inflight).to_string();
            [Some(it.name.clone()), it.durable.clone(), Some(size)].into_iter().flatten()
        };
        listed.iter().map(|it| words(it).collect::<Vec<_>>().join(" ")).collect()
    }
}

/// Fails unless this is a refusal for `reason` that says `words`.
#[track_caller]
pub fn assert_refused<T, E: Into<spanmq_api::Error>>(
    result: Result<T, E>,
    reason: spanmq_api::Reason,
    words: &str,
) {
    let Err(error) = result.map_err(Into::into) else { panic!("not refused for {words:?}") };
    assert!(error.reason() == reason && error.message().contains(words), "{words:?}: {error:?}");
}

#[track_caller]
pub fn assert_denied<T, E: Into<spanmq_api::Error>>(result: Result<T, E>, words: &str) {
    assert_refused(result, spanmq_api::Reason::PermissionDenied, words);
}
