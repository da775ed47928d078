//! A reply waits for a requester that is reconnecting, and comes once.

use spanmq_api::v1::{ConsumeRequest, ConsumeResponse};
use spanmq_client::{Client, Consumer, Delivery, Message, Producer};

use crate::harness::{Frozen, Network, Proxy, Shape, Sidecar, message, raw, spanmq, text};

const ADDRESS: &str = "topic:reply.0123456789abcdef0123456789abcdef";

struct Replier {
    requests: Consumer,
    producer: Producer,
}

impl Replier {
    async fn at(network: &Network, broker: &str) -> Self {
        let requests = network.subscribe(broker, "queue:q").await;
        Self { requests, producer: network.producer(broker).await }
    }

    async fn take(&mut self) -> Delivery {
        let request = message(&mut self.requests).await;
        request.ack().await.unwrap();
        request
    }

    async fn answer(&self, request: &Delivery, transient: bool) {
        self.producer.publish(request.reply("pong").unwrap().transient(transient)).await.unwrap();
    }

    async fn send(&self, body: &str) {
        self.producer.publish(Message::new(ADDRESS, body)).await.unwrap();
    }
}

async fn ask(client: &Client) -> String {
    text(client.request(Message::new("queue:q", "ping")).await.unwrap())
}

/// The bodies up to and with `last`.
async fn bodies(call: &mut raw::Call<ConsumeRequest, ConsumeResponse>, last: &str) -> Vec<String> {
    let mut bodies: Vec<String> = Vec::new();
    while bodies.last().is_none_or(|body| body != last) {
        let deliveries = call.next().await.deliveries;
        bodies.extend(deliveries.iter().map(|it| String::from_utf8_lossy(&it.body).into_owned()));
    }
    bodies
}

/// Kills the requesters' broker `b`, and replies while they cannot be back yet.
async fn replies_outlast_a_kill(network: Network) {
    let mut replier = Replier::at(&network, "a").await;
    let (client, sidecar) = (network.client("b").await, Sidecar::of(&network, "b").await);
    let (command, through_sidecar) =
        (network.spanmq("b", "request queue:q ping"), sidecar.client().await);
    let mut stub = raw::consume(&sidecar.channel().await, ADDRESS).await.unwrap();
    replier.send("before").await;
    assert_eq!(bodies(&mut stub, "before").await, ["before"]);

    let reply = async {
        let requests = [replier.take().await, replier.take().await, replier.take().await];
        let asleep = [command.pid(), sidecar.process.pid()].map(Frozen::new);
        network.kill("b");
        for (request, transient) in requests.iter().zip([false, true, false]) {
            replier.answer(request, transient).await;
        }
        replier.send("meanwhile").await;
        network.ready().await;
        drop(asleep);
    };
    let (direct, indirect, ()) = tokio::join!(ask(&client), ask(&through_sidecar), reply);
    assert_eq!([direct, indirect, command.exit().await.text()], ["pong", "pong", "pong\n"]);
    replier.send("after").await;
    assert_eq!(bodies(&mut stub, "after").await, ["meanwhile", "after"]);
}

#[tokio::test]
async fn a_reply_waits_while_the_requesters_broker_restarts() {
    replies_outlast_a_kill(Shape::linked("a-b").with("defaultHome", "a".into()).start().await)
        .await;
}

#[tokio::test]
async fn a_reply_waits_while_the_requesters_broker_fails_over() {
    let shape = Shape::linked("a-b").with("defaultHome", "b".into()).replicas("b", 3);
    replies_outlast_a_kill(shape.start().await).await;
}

#[tokio::test]
async fn a_stub_that_subscribes_again_elsewhere_gets_what_it_missed_and_nothing_twice() {
    let network = Shape::chain().start().await;
    let replier = Replier::at(&network, "a").await;
    let mut first = raw::consume(&raw::channel(&network, "c").await, ADDRESS).await.unwrap();
    replier.send("before").await;
    assert_eq!(bodies(&mut first, "before").await, ["before"]);
    // The answer to this passes behind the report of that delivery.
    network.spanmq("b", "stats").exit().await.text();

    network.kill("c");
    replier.send("meanwhile").await;
    let mut second = raw::consume(&raw::channel(&network, "a").await, ADDRESS).await.unwrap();
    replier.send("after").await;
    assert_eq!(bodies(&mut second, "after").await, ["meanwhile", "after"]);
}

#[tokio::test]
async fn a_reply_that_a_dead_connection_swallowed_comes_through_another_broker() {
    let network = Shape::chain().start().await;
    let mut replier = Replier::at(&network, "b").await;
    let proxy = Proxy::to(network.address("c")).await;
    let servers = format!("{},{}", proxy.address, network.address("a"));
    let command = spanmq(&servers, "request queue:q ping");
    let request = replier.take().await;

    proxy.mute();
    let mut watcher = network.subscribe("c", "topic:reply.*").await;
    replier.answer(&request, false).await;
    message(&mut watcher).await;
    drop(proxy);
    assert_eq!(command.exit().await.text(), "pong\n");
}
