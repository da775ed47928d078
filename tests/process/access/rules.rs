//! What the rules allow at each door, and how a change of them reaches open streams.

use futures::{FutureExt, stream};
use serde_json::{Value, json};
use spanmq_api::{
    Reason,
    v1::{self, admin_client::AdminClient, broker_client::BrokerClient},
};
use spanmq_client::{Message, Subscription};
use tokio::sync::oneshot;
use tonic::{Request, client::Grpc};
use tonic_prost::ProstCodec;

use crate::harness::{
    Shape, Sidecar, eventually, in_time, message, raw, take, text,
    tokens::{ADMIN, Guarded, assert_denied, assert_refused, signed},
};

const APP: &str = "default/app";
const SHOP: &str = "shop/checkout";

fn ruled(shape: Shape, rules: Value) -> Shape {
    shape.with("access", json!({"rules": rules}))
}

fn shop(publish: &[&str], consume: &[&str]) -> Shape {
    ruled(Shape::chain(), json!([{"serviceAccount": SHOP, "publish": publish, "consume": consume}]))
}

fn receive(destination: &str) -> v1::ReceiveRequest {
    v1::ReceiveRequest { destination: destination.into(), ..Default::default() }
}

#[tokio::test]
async fn an_account_is_refused_until_a_rule_admits_it_and_then_only_for_its_patterns() {
    let network = Guarded::start(Shape::chain()).await;
    let (app, client) = (network.client("c", APP).await, network.client("a", SHOP).await);
    let mut orders = app.subscribe("queue:orders.eu").await.unwrap();
    assert_denied(client.producer().await, "shop/checkout use this network");

    network.reshape(shop(&["queue:orders.>"], &["topic:prices.*"])).await;
    let producer = client.producer().await.unwrap();
    for (to, transient) in
        [("queue:pay", false), ("topic:orders.eu", true), ("queue:orders", false)]
    {
        let refused = producer.publish(Message::new(to, "no").transient(transient)).await;
        assert_denied(refused, &format!("publish to {to}"));
    }
    producer.publish(Message::new("queue:orders.eu", "yes")).await.unwrap();
    assert_eq!(take(&mut orders, 1).await, ["yes"]);

    client.subscribe("topic:prices.*").await.unwrap();
    for wider in ["topic:prices.>", "topic:*.gold", "topic:>", "queue:orders.eu"] {
        assert_denied(client.subscribe(wider).await, wider);
    }
    assert_denied(client.subscribe(Subscription::new("topic:>").durable("d")).await, "all of");
    let mut stub = network.stub("a", SHOP);
    assert_denied(stub.receive(receive("queue:orders.eu")).await, "consume queue:orders.eu");
    let request = v1::PublishRequest { message: Some(raw::message("queue:pay", "no")) };
    assert_denied(stub.publish(request).await, "publish to queue:pay");
    assert_eq!(network.queues().await, ["queue:orders.eu 0"]);
    assert_eq!(network.json("stats").await["brokers"]["a"]["refused"], 11);

    let rules = json!([{"serviceAccount": "shop/*", "consume": ["queue:pay"]}]);
    let closed = Shape::chain().with("access", json!({"allowOwnNamespace": false, "rules": rules}));
    network.reshape(closed).await;
    network.client("a", "shop/other").await.subscribe("queue:pay").await.unwrap();
    assert_denied(network.client("a", "shops/other").await.producer().await, "use this network");
    assert_denied(in_time("the end", orders.receive()).await, "default/app consume");
    network.client("a", ADMIN).await.subscribe("topic:>").await.unwrap();
}

#[tokio::test]
async fn a_plain_stub_has_only_its_forbidden_messages_refused() {
    let network = Guarded::start(shop(&["queue:orders.>"], &[])).await;
    let options = Some(v1::Options { reply_to: "queue:pay".into(), ..Default::default() });
    let order = |body: &str| raw::message("queue:orders.eu", body);
    let steering = v1::Message { options, ..order("2") };
    let messages =
        vec![order("0"), raw::message("queue:pay", "1"), order("x"), steering, order("4")];
    let requests = stream::iter([v1::ProduceRequest { messages, ..Default::default() }]);
    let mut responses = network.stub("a", SHOP).produce(requests).await.unwrap().into_inner();
    let mut reasons = vec![None; 5];
    while let Some(response) = in_time("outcomes", responses.message()).await.unwrap() {
        for outcome in response.outcomes {
            reasons[outcome.index as usize] = Some(outcome.refusal.unwrap_or_default().reason);
        }
    }
    let denied = "PERMISSION_DENIED";
    assert_eq!(reasons, ["", denied, "", denied, ""].map(|it| Some(it.to_owned())));
    let mut orders = network.client("c", APP).await.subscribe("queue:orders.eu").await.unwrap();
    assert_eq!(take(&mut orders, 3).await, ["0", "x", "4"]);
    assert_eq!(network.queues().await, ["queue:orders.eu 0"]);
}

#[tokio::test]
async fn a_revocation_reaches_open_streams_and_a_grant_brings_a_producer_back() {
    let all = || shop(&["queue:q", "topic:kept"], &["queue:>", "topic:>"]);
    let network = Guarded::start(all()).await;
    let client = network.client("a", SHOP).await;
    let producer = client.producer().await.unwrap();
    let mut kept = client.subscribe("topic:kept").await.unwrap();
    let mut lost = Vec::new();
    for to in ["queue:q".into(), "topic:t".into(), Subscription::new("topic:t").durable("d")] {
        lost.push(client.subscribe(to).await.unwrap());
    }
    producer.publish(Message::new("queue:q", "held")).await.unwrap();
    let _held = message(&mut lost[0]).await;
    let mut stub = network.stub("a", SHOP);
    let waiting = tokio::spawn(async move { stub.receive(receive("queue:waits")).await });
    eventually(true, async || network.queues().await.contains(&"queue:waits 0".into())).await;

    network.reshape(shop(&["topic:kept"], &["topic:kept"])).await;
    for consumer in &mut lost {
        assert_denied(in_time("the end", consumer.receive()).await, "consume");
    }
    assert_denied(in_time("the end", waiting).await.unwrap(), "consume queue:waits");
    assert_denied(producer.publish(Message::new("queue:q", "refused")).await, "publish to queue:q");
    producer.publish(Message::new("topic:kept", "still")).await.unwrap();
    assert_eq!(text(message(&mut kept).await), "still");

    network.reshape(all()).await;
    producer.publish(Message::new("queue:q", "again")).await.unwrap();
    let mut queue = network.client("c", APP).await.subscribe("queue:q").await.unwrap();
    assert_eq!(take(&mut queue, 2).await, ["held", "again"]);
}

#[tokio::test]
async fn a_revocation_does_not_wait_for_an_edit_that_is_held() {
    let network = Guarded::start(shop(&[], &["topic:>"])).await;
    let client = network.client("a", SHOP).await;
    let mut consumer = client.subscribe("topic:t").await.unwrap();
    let _frozen = network.freeze("c");
    network.edit(Shape::chain().rules(json!([{"match": "topic:p.gold", "home": "c"}])));
    assert_denied(in_time("the end", consumer.receive()).await, "consume topic:t");
    eventually(true, async || network.log().contains("the edit waits for broker c")).await;
    assert_denied(client.producer().await, "use this network");
}

#[tokio::test]
async fn a_sidecar_passes_refusals_on_and_a_revoked_member_ends_alone() {
    let network = Guarded::start(shop(&["queue:q"], &["topic:p.>", "queue:q"])).await;
    let sidecar =
        Sidecar::start(&format!("-s {} {}", network.address("a"), network.flag(SHOP))).await;
    let (client, mut stub) = (sidecar.client().await, sidecar.stub().await);
    let publish = |to| v1::PublishRequest { message: Some(raw::message(to, "x")) };
    assert_denied(stub.publish(publish("queue:pay")).await, "publish to queue:pay");
    assert_denied(stub.receive(receive("queue:pay")).await, "consume queue:pay");
    assert_denied(client.subscribe("topic:>").await, "all of topic:>");
    assert_denied(client.subscribe("queue:pay").await, "consume queue:pay");
    assert_denied(client.queues("").await, "Admin calls");
    let producer = client.producer().await.unwrap();
    assert_denied(producer.publish(Message::new("queue:pay", "x")).await, "publish to queue:pay");
    stub.publish(publish("queue:q")).await.unwrap();
    let mut queue = client.subscribe("queue:q").await.unwrap();
    assert_eq!(take(&mut queue, 1).await, ["x"]);
    let mut kept = client.subscribe("topic:p.gold").await.unwrap();
    let mut lost = client.subscribe("topic:p.*").await.unwrap();

    network.reshape(shop(&[], &["topic:p.gold"])).await;
    assert_denied(in_time("the end", lost.receive()).await, "all of topic:p.*");
    assert_denied(in_time("the end", queue.receive()).await, "consume queue:q");
    assert_denied(stub.publish(publish("queue:q")).await, "publish to queue:q");
    let app = network.client("c", APP).await.producer().await.unwrap();
    app.publish(Message::new("topic:p.gold", "still")).await.unwrap();
    assert_eq!(text(message(&mut kept).await), "still");

    let tokenless = Sidecar::of(&network, "a").await;
    let refused = tokenless.stub().await.publish(publish("queue:q")).await;
    assert_refused(refused, Reason::Unauthenticated, "no token");
}

#[tokio::test]
async fn every_admin_call_needs_the_grant_and_reading_messages_needs_more() {
    let network = Guarded::start(ruled(
        Shape::single(),
        json!([{"serviceAccount": "ops/watch", "admin": true}]),
    ))
    .await;
    let mut admin = AdminClient::new(network.channel("a", APP));
    macro_rules! each {
        ($($call:ident)*) => {$(
            assert_denied(admin.$call(Request::new(Default::default())).await, "Admin calls");
        )*};
    }
    each!(stats topology list_clients quit_client list_queues);
    each!(purge_queue redrive_queue forget_broker);

    let app = network.client("a", APP).await.producer().await.unwrap();
    app.publish(Message::new("queue:q", "secret")).await.unwrap();
    let watch = network.client("a", "ops/watch").await;
    assert_eq!(watch.queues("").await.unwrap().queues.len(), 1);
    assert_denied(watch.queue("queue:q").browse("").next().await, "consume queue:q");
    assert_denied(watch.subscribe("queue:q").await, "consume queue:q");
    assert_eq!(network.json("queue browse queue:q").await["body"], "secret");
    assert_eq!(watch.queue("queue:q").purge().await, Ok(1));
}

#[tokio::test]
async fn a_consumer_browses_and_deletes_only_what_is_its_own() {
    let rules = json!([{"serviceAccount": "shop/*", "consume": ["queue:q", "topic:t"]}]);
    let network = Guarded::start(ruled(Shape::single(), rules)).await;
    let (one, two) = (network.client("a", "shop/one").await, network.client("a", "shop/two").await);
    for client in [&one, &two] {
        let durable = client.subscribe(Subscription::new("topic:t").durable("d")).await;
        durable.unwrap().close().await.unwrap();
    }
    let producer = network.client("a", APP).await.producer().await.unwrap();
    producer.publish(Message::new("queue:q", "seen")).await.unwrap();
    assert_eq!(one.queue("queue:q").browse("").next().await.unwrap().unwrap().body(), b"seen");
    assert_denied(one.queue("queue:other").browse("").next().await, "manage queue:other");
    assert_denied(one.queue("queue:q").delete().await, "Admin calls");

    let mut admin = AdminClient::new(network.channel("a", "shop/one"));
    let own = spanmq_api::v1::ListQueuesRequest { own_durable: "d".into(), ..Default::default() };
    let listed = admin.list_queues(own).await.unwrap().into_inner().queues;
    assert_eq!(Vec::from_iter(listed.iter().map(|it| &*it.durable)), ["shop/one/d"]);
    let named = |durable: &str| spanmq_api::v1::DeleteQueueRequest {
        destination: "topic:t".into(),
        durable: durable.into(),
    };
    assert_denied(admin.delete_queue(named("shop/two/d")).await, "Admin calls");
    admin.delete_queue(named("shop/one/d")).await.unwrap();
}

#[tokio::test]
async fn an_admin_call_that_began_before_a_revocation_is_refused_after_it() {
    let rules = json!([{"serviceAccount": APP, "admin": true}]);
    let network = Guarded::start(ruled(Shape::single(), rules)).await;
    let channel = network.channel("a", APP);
    let mut grpc = Grpc::new(channel.clone());
    grpc.ready().await.unwrap();
    let (send, request) = oneshot::channel::<v1::StatsRequest>();
    let request = Request::new(request.map(Result::unwrap).into_stream());
    let codec = ProstCodec::<_, v1::StatsResponse>::default();
    let call = grpc.client_streaming(request, "/spanmq.v1.Admin/Stats".parse().unwrap(), codec);
    let revoke = async {
        // It follows the other's headers on their connection.
        AdminClient::new(channel).stats(v1::StatsRequest::default()).await.unwrap();
        network.reshape(Shape::single()).await;
        send.send(v1::StatsRequest::default()).unwrap();
    };
    assert_denied(tokio::join!(biased; call, revoke).0, "Admin calls");
}

#[tokio::test]
async fn rules_hold_through_a_follower_and_across_a_failover() {
    let group = |publish: &[&str]| shop(publish, &["topic:t"]).replicas("b", 3);
    let network = Guarded::start(group(&["topic:t", "queue:q"])).await;
    let client = network.client("b", SHOP).await;
    let producer = client.producer().await.unwrap();
    let mut durable = client.subscribe(Subscription::new("topic:t").durable("d")).await.unwrap();
    let keyed = |body| Message::new("topic:t", body).idempotency_key("k");
    producer.publish(keyed("first")).await.unwrap();
    assert_eq!(take(&mut durable, 1).await, ["first"]);

    network.reshape(group(&["topic:t"])).await;
    network.crash("b").await;
    producer.publish(keyed("repeat")).await.unwrap();
    producer.publish(Message::new("topic:t", "second")).await.unwrap();
    assert_eq!(take(&mut durable, 1).await, ["second"]);
    for address in network.addresses("b") {
        let request = v1::PublishRequest { message: Some(raw::message("queue:q", "x")) };
        let mut stub = BrokerClient::new(signed(&address, &network.issuer.token(SHOP)));
        assert_denied(stub.publish(request).await, "publish to queue:q");
    }
}
