//! The webhook on a real socket, with a mock for the API server that it asks.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{Json, Router, http::StatusCode, routing::get};
use kube::Client;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::{Value, json};
use spanmq_control::pki::Ca;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{certificate::server_config, review::router};
use crate::{
    Config,
    http::{MAX_CONNECTIONS, serve_with},
    testing,
};

const HOST: &str = "operator.mq.svc";
const DAY: Duration = Duration::from_hours(24);

struct Webhook {
    address: SocketAddr,
    trust: TlsConnector,
}

/// It has the network `demo`, and fails when it is asked for `broken`.
async fn api_server() -> Client {
    let path = |name| format!("/apis/spanmq.io/v1alpha1/namespaces/mq/brokernetworks/{name}");
    let failure = |code: StatusCode, reason: &str| {
        (code, Json(json!({"status": "Failure", "code": code.as_u16(), "reason": reason})))
    };
    let mock = Router::new()
        .route(&path("demo"), get(Json(json!({"metadata": {"name": "demo"}}))))
        .route(&path("broken"), get(failure(StatusCode::FORBIDDEN, "Forbidden")))
        .fallback(get(failure(StatusCode::NOT_FOUND, "NotFound")));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, mock).into_future());
    kube::Config::new(url.parse().unwrap()).try_into().unwrap()
}

impl Webhook {
    async fn start() -> Self {
        let ca = Ca::new(SystemTime::now(), DAY).unwrap();
        let pair = ca.issue(&[HOST.into()], SystemTime::now(), DAY).unwrap();
        let (_, tls) = watch::channel(Some(server_config(&pair).unwrap()));
        let config = Config { watch_namespace: Some("mq".into()), ..testing::config() };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve_with(listener, router(api_server().await, config), Some(tls)));

        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(ca.certificate().as_bytes()).unwrap()).unwrap();
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, and is chosen even so"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let trust = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { address, trust: Arc::new(trust).into() }
    }

    async fn post(&self, body: &str) -> String {
        let stream = TcpStream::connect(self.address).await.unwrap();
        let mut stream = self.trust.connect(HOST.try_into().unwrap(), stream).await.unwrap();
        let request = format!(
            "POST /inject?timeout=5s HTTP/1.1\r\nhost: {HOST}\r\nconnection: close\r\n\
             content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response
    }

    async fn review(&self, labels: Value) -> Value {
        let request = json!({
            "uid": "7",
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "namespace": "mq",
            "operation": "CREATE",
            "userInfo": {},
            "object": {"metadata": {"generateName": "app-", "labels": labels}, "spec": {}},
        });
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        let response = self.post(&review.to_string()).await;
        let mut review: Value =
            serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
        assert_eq!(review["response"]["uid"], "7");
        review["response"].take()
    }
}

#[tokio::test]
async fn it_patches_passes_or_refuses() {
    let webhook = Webhook::start().await;
    let patched = webhook.review(json!({"spanmq.io/inject": "demo"})).await;
    assert_eq!((&patched["allowed"], &patched["patchType"]), (&json!(true), &json!("JSONPatch")));
    let passed = webhook.review(json!({})).await;
    assert_eq!((&passed["allowed"], &passed["patch"]), (&json!(true), &Value::Null));

    for (labels, wanted) in [
        (json!({"spanmq.io/inject": "dmeo"}), r#"names the network "dmeo""#),
        (json!({"spanmq.io/inject": "broken"}), "cannot look up the network mq/broken"),
        (json!({"spanmq.io/inject": "demo", "spanmq.io/namespace": "far"}), "serves only"),
    ] {
        let refused = webhook.review(labels).await;
        assert_eq!(refused["allowed"], false);
        assert!(refused["status"]["message"].as_str().unwrap().contains(wanted), "{refused}");
    }
    assert!(webhook.post("{").await.starts_with("HTTP/1.1 400"));
}

#[tokio::test]
async fn silent_callers_make_way() {
    let webhook = Webhook::start().await;
    let mut silent = Vec::new();
    for _ in 0..MAX_CONNECTIONS {
        silent.push(TcpStream::connect(webhook.address).await.unwrap());
    }
    assert_eq!(webhook.review(json!({})).await["allowed"], true);
    // Sooner than its handshake would time out.
    let closed = timeout(Duration::from_secs(5), silent[0].read(&mut [0])).await;
    assert_eq!(closed.unwrap().unwrap(), 0);
}
