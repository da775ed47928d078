//! Who may read the metrics that name queues.

use ring::digest::{SHA256, digest};
use serde_json::json;
use spanmq_client::{Client, Message};
use spanmq_control::{
    manifest::Network, server::ControlServer, testing::InMemory, tokens::read_keys,
};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{
    closed_port, eventually, http, spanmq,
    tokens::{ADMIN, Issuer, now},
};

const METRICS_TOKEN: &str = "what-the-secret-holds";

/// The operator runs in the test, since `spanmq dev` has no token for metrics.
#[tokio::test]
async fn only_the_metrics_token_or_an_admins_shows_the_names_of_queues() {
    let (issuer, server, data) =
        (Issuer::new("cluster"), ControlServer::default(), TempDir::new().unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let control = listener.local_addr().unwrap();
    let _server = AbortOnDropHandle::new(tokio::spawn(server.serve(listener)));
    let keys = read_keys(json!({"keys": [issuer.jwk()]}).to_string().as_bytes()).unwrap();
    let sha256 = digest(&SHA256, METRICS_TOKEN.as_bytes()).as_ref().to_vec();
    let network = Network::check("default", "test", &json!({"brokers": [{"name": "a"}]})).unwrap();
    let access = Some(network.access().planned(keys, sha256.into()));
    let planning =
        InMemory { access, ..InMemory::default() }.run(&server, watch::channel(network).1);
    let _planning = AbortOnDropHandle::new(tokio::spawn(planning));
    let address = closed_port().1;
    let mut broker = spanmq(
        "",
        &format!(
            "broker --name a --network default/test --control {control} --listen {address} \
             --peer-listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 --data {}",
            data.path().display()
        ),
    );
    let log = broker.logs("serving metrics").await;
    let metrics = log.rsplit_once("listen=").unwrap().1.trim();
    let publish = async || {
        let client = Client::builder(&address).token(issuer.token(ADMIN)).connect().await?;
        client.producer().await?.publish(Message::new("queue:payroll", "x")).await
    };
    eventually(true, async || publish().await.is_ok()).await;

    for (token, is_authorized) in [
        (Some(METRICS_TOKEN.into()), true),
        (None, false),
        (Some(issuer.token(ADMIN)), true),
        (Some(String::new()), false),
        (Some("a-guess".into()), false),
        (Some(issuer.token("default/app")), false),
        (Some(issuer.token_with(ADMIN, json!({"exp": now() - 5}))), false),
    ] {
        let header = token.as_ref().map(|token| format!("authorization: Bearer {token}"));
        let head: Vec<_> =
            ["GET /metrics", "host: a"].into_iter().chain(header.as_deref()).collect();
        let (status, text) = http(metrics, &head, "").await;
        assert!(status == 200 && text.contains("spanmq_home_depth{"), "{text}");
        let says = text.lines().find(|it| it.starts_with("spanmq_scrape_authorized{")).unwrap();
        let seen = [text.contains("payroll"), says.ends_with(" 1.0")];
        assert_eq!(seen, [is_authorized; 2], "{token:?}");
    }
    broker.logs("a scrape's token is not the metrics token").await;
}
