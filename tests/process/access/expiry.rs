//! What a token's expiry does to open streams and calls, and how a client renews in time.

use std::{fmt::Debug, fs};

use serde_json::json;
use spanmq_api::{
    Reason,
    v1::{
        ConsumeRequest, ConsumeResponse, ProduceRequest, PublishRequest, ReceiveRequest, Settle,
        Subscribe, broker_client::BrokerClient,
    },
};
use spanmq_client::{Client, Message};
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::harness::{
    PATIENCE, Shape, Sidecar, in_time, message, numbers, raw, take, text,
    tokens::{ADMIN, Guarded, Signed, assert_refused, now, signed},
};

const APP: &str = "default/app";
const EXPIRED: &str = "the token has expired";

/// A token that lasts for about as long as a test takes to set itself up on a busy machine.
fn brief(network: &Guarded) -> String {
    network.issuer.token_with(APP, json!({"exp": now() + 7}))
}

fn stub(network: &Guarded, token: &str) -> BrokerClient<Signed> {
    BrokerClient::new(signed(&network.address("a"), token))
}

/// Returns when the token expires, since that ends a waiting receive.
async fn expiry_of(network: &Guarded, token: &str) {
    let receive = ReceiveRequest { destination: "queue:empty".into(), ..Default::default() };
    let ended = in_time("the expiry", stub(network, token).receive(receive)).await;
    assert_refused(ended, Reason::Unavailable, EXPIRED);
}

fn requests<Q>(first: Q) -> (UnboundedSender<Q>, UnboundedReceiverStream<Q>) {
    let (sender, receiver) = unbounded_channel();
    assert!(sender.send(first).is_ok());
    (sender, receiver.into())
}

async fn consume(
    network: &Guarded,
    token: &str,
    destination: &str,
) -> (UnboundedSender<ConsumeRequest>, Streaming<ConsumeResponse>) {
    let subscribe = Some(Subscribe { destination: destination.into(), ..Default::default() });
    let (sender, stream) = requests(ConsumeRequest { subscribe, ..Default::default() });
    let mut responses = stub(network, token).consume(stream).await.unwrap().into_inner();
    assert!(next(&mut responses).await.unwrap().subscribed.is_some());
    (sender, responses)
}

async fn next<R: Debug>(responses: &mut Streaming<R>) -> Result<R, Status> {
    in_time("a response", responses.message()).await.map(|it| it.expect("it ended cleanly"))
}

async fn publish(client: &Client, destination: &str, bodies: Vec<String>) {
    let producer = client.producer().await.unwrap();
    for body in bodies {
        producer.send(Message::new(destination, &body)).await.unwrap();
    }
    producer.close().await.unwrap();
}

#[tokio::test]
async fn an_expired_consumer_gets_nothing_more_may_settle_and_is_charged_nothing() {
    let rules = json!([{"match": "queue:>", "maxDeliveries": 1}]);
    let shape = Shape::linked("a-b").with("defaultHome", "b".into()).rules(rules);
    let network = Guarded::start(shape).await;
    let admin = network.client("b", ADMIN).await;
    publish(&admin, "queue:q", numbers(0..3)).await;
    let token = brief(&network);
    let (sender, mut holder) = consume(&network, &token, "queue:q").await;
    let (_idle_sender, mut idle) = consume(&network, &token, "queue:idle").await;
    let (_live_sender, mut live) = consume(&network, &token, "topic:t").await;
    let mut held = Vec::new();
    while held.len() < 3 {
        held.extend(next(&mut holder).await.unwrap().deliveries);
    }
    expiry_of(&network, &token).await;
    assert_refused(next(&mut live).await, Reason::Unavailable, EXPIRED);
    assert_refused(next(&mut idle).await, Reason::Unavailable, EXPIRED);

    publish(&admin, "queue:q", numbers(3..4)).await;
    let settle = Some(Settle { id: 1, tokens: vec![held[0].token.clone()], ..Default::default() });
    sender.send(ConsumeRequest { settle, ..Default::default() }).unwrap();
    assert_eq!(next(&mut holder).await.unwrap().settled.unwrap().stale, 0);
    assert_refused(next(&mut holder).await, Reason::Unavailable, EXPIRED);

    // All are held at once, which suspects would not be.
    let (mut worker, mut again) = (admin.subscribe("queue:q").await.unwrap(), Vec::new());
    for _ in 0..3 {
        again.push(message(&mut worker).await);
    }
    assert!(again.iter().all(|it| it.delivery_count() == 1));
    assert_eq!(again.into_iter().map(text).collect::<Vec<_>>(), numbers(1..4));
}

#[tokio::test]
async fn an_expired_producer_ends_after_its_outcomes_or_without_those_that_never_come() {
    let rules = json!([{"match": "queue:full", "maxBytes": "1Ki"}]);
    let network = Guarded::start(Shape::single().rules(rules)).await;
    let large = "x".repeat(900);
    publish(&network.client("a", APP).await, "queue:full", vec![large.clone()]).await;
    let token = brief(&network);
    let produce = async |destination| {
        let messages = vec![raw::message(destination, large.clone())];
        let (sender, stream) = requests(ProduceRequest { messages, ..Default::default() });
        (sender, stub(&network, &token).produce(stream).await.unwrap().into_inner())
    };
    let ((_sender, mut served), (_blocked_sender, mut blocked)) =
        tokio::join!(produce("queue:q"), produce("queue:full"));
    let request = PublishRequest { message: Some(raw::message("queue:full", large.clone())) };
    let unary = in_time("the call to end", stub(&network, &token).publish(request)).await;

    assert_refused(unary, Reason::OutcomeUnknown, EXPIRED);
    assert!(!next(&mut served).await.unwrap().outcomes[0].id.is_empty());
    assert_refused(next(&mut served).await, Reason::Unavailable, EXPIRED);
    assert_refused(next(&mut blocked).await, Reason::Unavailable, EXPIRED);
    assert_eq!(network.queues().await, ["queue:full 1", "queue:q 1"]);
}

#[tokio::test]
async fn a_renewal_must_be_valid_and_of_the_same_account() {
    let network = Guarded::start(Shape::single()).await;
    let issuer = &network.issuer;
    for (access_token, cause) in [
        (issuer.token("default/other"), "the token is of default/other"),
        (issuer.token_with(APP, json!({"exp": now() - 5})), "expired"),
        ("x".repeat(9_000), "the limit is 8192"),
        ("nonsense".into(), "malformed"),
    ] {
        let (sender, mut consumer) = consume(&network, &issuer.token(APP), "queue:q").await;
        let renewal = ConsumeRequest { access_token: access_token.clone(), ..Default::default() };
        sender.send(renewal).unwrap();
        assert_refused(next(&mut consumer).await, Reason::Unauthenticated, cause);

        let (_sender, stream) = requests(ProduceRequest { access_token, ..Default::default() });
        let mut producer = network.stub("a", APP).produce(stream).await.unwrap().into_inner();
        assert_refused(next(&mut producer).await, Reason::Unauthenticated, cause);
    }
}

#[tokio::test]
async fn the_rust_client_and_the_sidecar_renew_on_the_streams_that_they_have() {
    let network = Guarded::start(Shape::single()).await;
    let (folder, address) = (TempDir::new().unwrap(), network.address("a"));
    let (file, token) = (folder.path().join("token"), brief(&network));
    fs::write(&file, &token).unwrap();
    let sidecar = Sidecar::start(&format!("-s {address} --token-file {}", file.display())).await;
    let builder = Client::builder(&address).timeout(PATIENCE);
    let fixed = builder.clone().token(&token).connect().await.unwrap();
    let mut unrenewed = fixed.subscribe("queue:other").await.unwrap();
    let mut ends = Vec::new();
    for client in [builder.token_file(&file).connect().await.unwrap(), sidecar.client().await] {
        let (live, stored) = (client.subscribe("topic:t"), client.subscribe("queue:q"));
        ends.push(tokio::try_join!(client.producer(), live, stored).unwrap());
    }
    let renewed = folder.path().join("renewed");
    fs::write(&renewed, network.issuer.token(APP)).unwrap();
    fs::rename(renewed, &file).unwrap();
    let streams = async || {
        let listed = network.json("clients").await;
        let all = ["producers", "consumers"].map(|role| listed[role].as_array().unwrap().clone());
        let renewing = all.concat().into_iter().filter(|it| it["destination"] != "queue:other");
        renewing.map(|it| it["id"].to_string()).collect::<Vec<_>>()
    };
    let before = streams().await;
    assert_eq!(before.len(), 6);

    let ended = in_time("the expiry", unrenewed.receive()).await;
    assert_refused(ended, Reason::Unauthenticated, "expired");
    for (producer, ..) in &ends {
        producer.publish(Message::new("topic:t", "late")).await.unwrap();
    }
    for (_, live, _) in &mut ends {
        assert_eq!(take(live, 2).await, ["late", "late"]);
    }
    assert_eq!(streams().await, before);
}
