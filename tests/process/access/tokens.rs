//! Who gets in: tokens, their review, and what is logged and counted.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use futures::future::join_all;
use serde_json::{Value, json};
use spanmq_api::{
    Reason,
    internal::v1::TokenVerdict,
    v1::{PublishRequest, broker_client::BrokerClient},
};
use spanmq_control::{
    manifest::Network,
    server::ControlServer,
    testing::InMemory,
    tokens::{TokenReviewer, read_keys},
};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::harness::{
    PATIENCE, Shape, closed_port, eventually, message, raw, spanmq, text,
    tokens::{AUDIENCE, Guarded, Issuer, assert_denied, assert_refused, encoded, now, signed},
};

const APP: &str = "default/app";

async fn publish(address: &str, token: &str) -> Result<(), Status> {
    let request = PublishRequest { message: Some(raw::message("queue:q", "x")) };
    BrokerClient::new(signed(address, token)).publish(request).await.map(drop)
}

#[tokio::test]
async fn a_bad_token_is_refused_with_its_cause_and_none_is_logged() {
    let rs256: Value = serde_json::from_str(include_str!("rs256.json")).unwrap();
    let network = Guarded::start_with(Shape::single(), "trace", rs256["key"].clone()).await;
    let (address, issuer) = (network.address("a"), &network.issuer);
    let [signed_part, signature] = ["signed", "signature"].map(|key| rs256[key].as_str().unwrap());
    let good = [issuer.token(APP), format!("{signed_part}.{signature}")];
    for token in &good {
        publish(&address, token).await.unwrap();
    }

    let claims = good[0].split('.').nth(1).unwrap();
    let headed = |header: Value| format!("{}.{claims}.{signature}", encoded(header.to_string()));
    let bad = [
        (String::new(), "no token"),
        ("not-a-token-at-all".into(), "malformed"),
        ("x".repeat(9_000), "the limit is 8192"),
        (issuer.token_with(APP, json!({"exp": now() - 5})), "expired"),
        (issuer.token_with(APP, json!({"exp": null})), "no expiry"),
        (issuer.token_with(APP, json!({"nbf": now() + 600})), "not valid yet"),
        (
            issuer.token_with(APP, json!({"aud": "spanmq.io/default/x"})),
            "audience \"spanmq.io/default/x",
        ),
        (issuer.token_with(APP, json!({"sub": "alice\n"})), "its subject is \"alice\\n\""),
        (Issuer::new("cluster").token(APP), "bad signature"),
        (headed(json!({"alg": "RS256", "kid": "rsa"})), "bad signature"),
        (headed(json!({"alg": "none"})), "no public-key signature"),
        (headed(json!({"alg": "HS256", "kid": "rsa"})), "no public-key signature"),
        (Issuer::new("other").token(APP), "unknown key"),
    ];
    for (token, cause) in &bad {
        assert_refused(publish(&address, token).await, Reason::Unauthenticated, cause);
    }
    assert_denied(publish(&address, &issuer.token("shop/web")).await, "shop/web use this network");
    HealthClient::new(signed(&address, "")).check(HealthCheckRequest::default()).await.unwrap();

    assert_eq!(network.json("stats").await["brokers"]["a"]["refused"], bad.len() + 1);
    assert_eq!(network.queues().await, ["queue:q 2"]);
    let log = network.log();
    assert!(log.contains("TRACE") && log.contains("refused: the token expired"));
    let tokens = good.iter().chain(bad.iter().map(|(token, _)| token));
    for part in tokens.flat_map(|token| token.split('.').skip(1)).chain(["not-a-token-at-all"]) {
        assert!(!log.contains(&part[..part.len().min(40)]), "{part} is in the log");
    }
}

#[tokio::test]
async fn a_flood_of_refusals_is_counted_whole_and_logged_in_part() {
    let network = Guarded::start(Shape::single()).await;
    let stub = BrokerClient::new(signed(&network.address("a"), ""));
    let calls = (0..500).map(async |_| stub.clone().publish(PublishRequest::default()).await);
    assert!(join_all(calls).await.iter().all(Result::is_err));
    assert_eq!(network.json("stats").await["brokers"]["a"]["refused"], 500);
    let lines = network.log().matches("refused: the call has no token").count();
    assert!((20..=140).contains(&lines), "{lines}");
}

#[tokio::test]
async fn a_consumer_whose_token_file_is_renewed_late_outlives_a_restart() {
    let network = Guarded::start(Shape::single()).await;
    let (folder, issuer) = (TempDir::new().unwrap(), &network.issuer);
    let file = folder.path().join("token");
    fs::write(&file, issuer.token(APP)).unwrap();
    let builder = spanmq_client::Client::builder(network.address("a")).timeout(PATIENCE);
    let client = builder.token_file(&file).connect().await.unwrap();
    let mut consumer = client.subscribe("queue:q").await.unwrap();

    fs::write(&file, issuer.token_with(APP, json!({"exp": now() - 5}))).unwrap();
    let is_expired = async || {
        client.subscribe("topic:t").await.is_err_and(|it| it.reason() == Reason::Unauthenticated)
    };
    eventually(true, is_expired).await;
    network.crash("a").await;
    let refused = async || network.json("stats").await["brokers"]["a"]["refused"].as_u64();
    eventually(true, async || refused().await > Some(1)).await;

    fs::write(&file, issuer.token(APP)).unwrap();
    publish(&network.address("a"), &issuer.token(APP)).await.unwrap();
    assert_eq!(text(message(&mut consumer).await), "x");
}

#[tokio::test]
async fn a_broker_that_restarts_without_its_operator_still_asks_for_tokens() {
    let network = Guarded::start(Shape::single()).await;
    network.crash("a").await;
    let (address, _frozen) = (network.address("a"), network.freeze_operator());
    publish(&address, &network.issuer.token(APP)).await.unwrap();
    assert_refused(publish(&address, "").await, Reason::Unauthenticated, "no token");
    let unknown = Issuer::new("other").token(APP);
    assert_refused(publish(&address, &unknown).await, Reason::Unavailable, "could not be reviewed");
}

/// The operator runs in the test, with a cluster that knows one token.
#[tokio::test]
async fn an_unknown_key_is_reviewed_once_and_a_withdrawn_key_is_no_longer_trusted() {
    let (known, hidden) = (Issuer::new("known"), Issuer::new("hidden"));
    let (good, forged) = (hidden.token(APP), Issuer::new("hidden").token(APP));
    let (reviews, accepted) = (Arc::new(AtomicU32::new(0)), good.clone());
    let count = reviews.clone();
    let server =
        ControlServer::default().with_reviewer(TokenReviewer::new(move |token, audience| {
            count.fetch_add(1, Relaxed);
            let verdict = match token == accepted && audience == AUDIENCE {
                true => ("system:serviceaccount:default:app", ""),
                false => ("", "no such key"),
            };
            async move { Ok(TokenVerdict { user: verdict.0.into(), problem: verdict.1.into() }) }
        }));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (control, data) = (listener.local_addr().unwrap(), TempDir::new().unwrap());
    let _server = AbortOnDropHandle::new(tokio::spawn(server.serve(listener)));
    let plan_with = |keys: Value| {
        let keys = read_keys(json!({"keys": keys}).to_string().as_bytes()).unwrap();
        let spec = json!({"brokers": [{"name": "a"}]});
        let network = Network::check("default", "test", &spec).unwrap();
        let access = Some(network.access().planned(keys, Default::default()));
        let platform = InMemory { access, ..InMemory::default() };
        AbortOnDropHandle::new(tokio::spawn(platform.run(&server, watch::channel(network).1)))
    };
    let planning = plan_with(json!([known.jwk()]));
    let address = closed_port().1;
    let _broker = spanmq(
        "",
        &format!(
            "broker --name a --network default/test --control {control} --listen {address} \
         --peer-listen 127.0.0.1:0 --data {}",
            data.path().display()
        ),
    );
    let local = known.token(APP);
    eventually(true, async || publish(&address, &local).await.is_ok()).await;
    assert_eq!(reviews.load(Relaxed), 0);

    for result in join_all((0..20).map(|_| publish(&address, &good))).await {
        result.unwrap();
    }
    for result in join_all((0..20).map(|_| publish(&address, &forged))).await {
        assert_refused(result, Reason::Unauthenticated, "no such key");
    }
    assert_eq!(reviews.load(Relaxed), 2);

    drop(planning);
    let _planning = plan_with(json!([]));
    let is_refused = async || {
        publish(&address, &local).await.is_err_and(|it| it.message().contains("no such key"))
    };
    eventually(true, is_refused).await;
}
