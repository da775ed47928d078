//! The lists of producers and consumers, and `quit` from either side.

use serde_json::{Value, json};
use spanmq_api::v1::{ConsumeRequest, ProduceRequest, Quit};
use spanmq_client::{Client, Message, Reason};

use crate::harness::{Network, Shape, eventually, in_time, message, raw};

/// How many producers and consumers are listed.
async fn listed(network: &Network) -> [usize; 2] {
    let clients = network.json("clients").await;
    ["producers", "consumers"].map(|role| clients[role].as_array().unwrap().len())
}

/// Disconnects the only client in this role, by way of broker `a`.
async fn quit(network: &Network, role: &str) {
    let clients = network.json("clients").await;
    let id = clients[role][0]["id"].as_str().unwrap();
    network.spanmq("a", &format!("clients quit {id}")).exit().await.text();
}

#[tokio::test]
async fn any_broker_lists_the_clients_of_all() {
    let network = Shape::hub_and_spoke().start().await;
    let named = async |broker, name| {
        Client::builder(network.address(broker)).name(name).connect().await.unwrap()
    };
    let mut consumer = named("c", "till\x1b[2J").await.subscribe("topic:prices.*").await.unwrap();
    let producer = named("d", "feed").await.producer().await.unwrap();
    for _ in 0..3 {
        producer.publish(Message::new("topic:prices.gold", "1")).await.unwrap();
        message(&mut consumer).await;
    }

    let clients = network.json("clients").await;
    let summary = |role: &str| -> Value {
        let [client] = &clients[role].as_array().unwrap()[..] else { panic!("{clients}") };
        assert!(client["address"].as_str().unwrap().starts_with("127.0.0.1:"));
        humantime::parse_rfc3339(client["connectedAt"].as_str().unwrap()).unwrap();
        ["broker", "name", "destination", "messages"].map(|key| client[key].clone()).into()
    };
    assert_eq!(summary("producers"), json!(["d", "feed", "topic:prices.gold", 3]));
    assert_eq!(summary("consumers"), json!(["c", "till\x1b[2J", "topic:prices.*", 3]));

    let table = network.spanmq("b", "clients").exit().await.text();
    assert_eq!(table.lines().count(), 3);
    assert!(table.contains("till\\u001b[2J") && !table.contains('\x1b'), "{table}");

    producer.close().await.unwrap();
    consumer.close().await.unwrap();
    assert_eq!(listed(&network).await, [0, 0]);
}

#[tokio::test]
async fn a_client_that_is_told_to_quit_stays_away() {
    let network = Shape::linked("a-b").start().await;
    let client = network.client("b").await;
    let mut consumer = client.subscribe("topic:t").await.unwrap();
    let producer = client.producer().await.unwrap();

    quit(&network, "consumers").await;
    for _ in 0..2 {
        assert_eq!(in_time("quit", consumer.receive()).await.unwrap_err().reason(), Reason::Quit);
    }
    producer.publish(Message::new("topic:t", "the connection goes on")).await.unwrap();
    assert_eq!(listed(&network).await, [1, 0]);

    quit(&network, "producers").await;
    assert_eq!(in_time("quit", producer.ended()).await.reason(), Reason::Quit);
    let refused = producer.publish(Message::new("topic:t", "x")).await.unwrap_err();
    assert_eq!(refused.reason(), Reason::Quit);
    assert_eq!(listed(&network).await, [0, 0]);
    eventually(vec![0, 0], async || network.counter("consumers").await).await;

    network.spanmq("a", "clients quit nobody").exit().await.assert_failed(1, "NOT_FOUND");
}

#[tokio::test]
async fn pub_and_sub_fail_when_told_to_quit() {
    let network = Shape::single().start().await;
    let subscriber = network.spanmq("a", "sub topic:t").ready().await;
    let mut publisher = network.spanmq("a", "pub topic:t");
    publisher.write("one\n").await;
    publisher.line().await;

    for (role, process) in [("consumers", subscriber), ("producers", publisher)] {
        quit(&network, role).await;
        process.exit().await.assert_failed(1, "QUIT");
    }
}

#[tokio::test]
async fn a_stub_can_quit_and_be_told_to() {
    let network = Shape::single().start().await;
    let channel = raw::channel(&network, "a").await;
    let one = ProduceRequest { messages: vec![raw::message("topic:t", "x")], ..Default::default() };

    let consumer = raw::consume(&channel, "topic:other").await.unwrap();
    let producer = raw::produce(&channel, one.clone()).await.unwrap();
    consumer.send(ConsumeRequest { quit: Some(Quit::default()), ..Default::default() });
    producer.send(ProduceRequest { quit: Some(Quit::default()), ..one.clone() });
    consumer.rest().await.1.unwrap();
    let (responses, end) = producer.rest().await;
    end.unwrap();
    assert_eq!(responses.iter().flat_map(|response| &response.outcomes).count(), 2);
    assert_eq!(listed(&network).await, [0, 0]);

    let mut consumer = raw::consume(&channel, "topic:other").await.unwrap();
    let mut producer = raw::produce(&channel, one).await.unwrap();
    producer.next().await;
    quit(&network, "consumers").await;
    quit(&network, "producers").await;
    assert!(consumer.next().await.quit.is_some());
    assert!(producer.next().await.quit.is_some());
    assert!(consumer.rest().await.0.is_empty() && producer.rest().await.0.is_empty());
}

#[tokio::test]
async fn a_client_that_vanishes_leaves_the_lists() {
    let network = Shape::linked("a-b").start().await;
    let killed = network.spanmq("b", "sub topic:t").ready().await;
    let dropped = (network.subscribe("b", "topic:t").await, network.producer("b").await);
    assert_eq!(listed(&network).await, [1, 2]);
    drop((killed, dropped));
    eventually([0, 0], async || listed(&network).await).await;
    eventually(vec![0, 0], async || network.counter("consumers").await).await;
}
