//! Retained topics and last values.

use futures::stream;
use serde_json::{Value, json};
use spanmq_api::{
    Reason,
    v1::{ConsumeRequest, Subscribe, broker_client::BrokerClient},
};
use spanmq_client::{Consumer, Message, Start, Subscription};
use tempfile::TempDir;

use crate::harness::{
    Network, Shape, Sidecar, eventually, in_time, message, numbers, text,
    tokens::{Guarded, assert_denied, assert_refused},
};

fn rules() -> Value {
    json!([
        {"match": "topic:events.>", "retain": {"maxAge": "7d", "maxBytes": "10Gi"}},
        {"match": "topic:small", "retain": {"maxBytes": 20}},
        {"match": "topic:prices.>", "keepLast": true},
    ])
}

async fn run(network: &Network, arguments: &str) -> String {
    network.spanmq("a", arguments).exit().await.text()
}

/// The next bodies. A gap fails the test.
async fn read(reader: &mut Consumer, count: usize) -> Vec<String> {
    let mut bodies = Vec::new();
    while bodies.len() < count {
        bodies.push(text(message(reader).await));
    }
    bodies
}

#[tokio::test]
async fn the_commands_start_anywhere_wind_back_and_show_what_is_retained() {
    let network = Shape::single().rules(rules()).start().await;
    for arguments in ["events.x 0 -H n=a", "events.y 1 -H n=b", "events.x 2 -H n=a --transient"] {
        run(&network, &format!("pub topic:{arguments}")).await;
    }
    let all = "sub topic:events.* --from beginning --count 3 -o json";
    let all = network.spanmq("a", all).exit().await.json_lines();
    let id = all[0]["id"].as_str().unwrap();
    for (flags, bodies) in [
        (&*format!("{id} --count 2"), "1\n2\n"),
        ("last --count 2", "1\n2\n"),
        ("1h --selector n='a' --count 2", "0\n2\n"),
        ("2001-01-01T02:00:00+02:00 --count 1", "0\n"),
        (&format!("{id} --durable d --count 2"), "1\n2\n"),
    ] {
        assert_eq!(run(&network, &format!("sub topic:events.* --from {flags}")).await, bodies);
    }
    let rewind = "queue rewind topic:events.* --durable d --to";
    for rewound in [3, 0] {
        let done = network.json(&format!("{rewind} beginning")).await;
        assert_eq!(done, json!({"rewound": rewound, "partial": false}));
    }
    assert_eq!(
        run(&network, "sub topic:events.* --durable d --from last --count 3").await,
        "0\n1\n2\n"
    );

    for (arguments, code, saying) in [
        ("sub topic:plain --from beginning", 1, "set `retain` or `keepLast`"),
        ("sub topic:plain --from beginning --durable d", 1, "set `retain` or `keepLast`"),
        ("sub topic:events.x --from 000000000000000a-1", 1, "no message with the ID"),
        ("sub topic:events.x --from 000000000000000a-1 --durable e", 1, "no message with the ID"),
        (&format!("{rewind} 000000000000000a-1"), 1, "no message with the ID"),
        (
            "queue rewind topic:events.x --durable e --to last",
            1,
            "there is no durable subscription",
        ),
        ("sub topic:events.x --from yesterday", 2, "an age such as 10m"),
        ("sub queue:q --from last", 2, "--from is for topics"),
    ] {
        network.spanmq("a", arguments).exit().await.assert_failed(code, saying);
    }
    network.fill("a", "topic:small", 10..30).await;
    let early = network.spanmq("a", "sub topic:small --from 1h --count 5").exit().await;
    assert!(early.stderr.contains("gap (RETENTION)"), "{early:?}");
    assert_eq!(early.text(), "25\n26\n27\n28\n29\n");

    let listed = network.json("queue ls topic:events.x").await;
    let row = ["name", "messages", "lastValues", "maxAge"].map(|key| &listed["retained"][0][key]);
    assert_eq!(json!(row), json!(["topic:events.>", 3, 2, "7days"]));
    assert_eq!(listed["queues"].as_array().unwrap().len(), 1);
    assert_eq!(network.counter("retained").await, [8]);
}

#[tokio::test]
async fn readers_see_no_gap_when_the_leader_dies_with_a_sidecar_or_without() {
    let network = Shape::single().replicas("a", 3).rules(rules()).start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let (direct, local) = (network.client("a").await, sidecar.client().await);
    let mut live = local.subscribe("topic:events.x").await.unwrap();
    network.fill("a", "topic:events.x", 0..300).await;
    let from_beginning = || Subscription::new("topic:events.>").start(Start::Beginning);
    let mut readers = Vec::new();
    for (client, prefetch) in [(&direct, 32), (&local, 32), (&local, 0)] {
        readers.push(client.subscribe(from_beginning().prefetch(prefetch)).await.unwrap());
    }
    for reader in &mut readers {
        assert_eq!(read(reader, 100).await, numbers(0..100));
    }
    assert_eq!(read(&mut live, 300).await, numbers(0..300));
    network.crash("a").await;
    network.fill("a", "topic:events.x", 300..400).await;
    for reader in &mut readers {
        assert_eq!(read(reader, 300).await, numbers(100..400));
    }
    eventually(3, async || direct.queues("").await.unwrap().retained[0].readers).await;
    readers.clear();
    eventually(0, async || direct.queues("").await.unwrap().retained[0].readers).await;
}

#[tokio::test]
async fn last_values_and_history_are_the_same_after_a_move_and_a_restore() {
    let shape = |home: &str| Shape::linked("a-b").with("defaultHome", home.into()).rules(rules());
    let old = shape("a").start().await;
    let producer = old.producer("a").await;
    let publish = async |topic: &str, body: &str| {
        producer.send(Message::new(&format!("topic:{topic}"), body)).await.unwrap().await.unwrap();
    };
    for (topic, body) in
        [("events.x", "0"), ("prices.gold", "1"), ("prices.tin", "2"), ("prices.zinc", "3")]
    {
        publish(topic, body).await;
    }
    old.reshape(shape("b")).await;
    for (topic, body) in [("events.x", "1"), ("prices.gold", "4"), ("prices.tin", "")] {
        publish(topic, body).await;
    }
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("backup").display().to_string();
    run(&old, &format!("backup {file}")).await;
    let new = Shape::single().start().await;
    new.spanmq("a", &format!("restore {file}")).exit().await.assert_failed(1, "`keepLast`");
    new.reshape(Shape::single().rules(rules())).await;
    run(&new, &format!("restore {file}")).await;
    for network in [&old, &new] {
        assert_eq!(run(network, "sub topic:events.x --from beginning --count 2").await, "0\n1\n");
        let mut reader =
            network.subscribe("a", Subscription::new("topic:prices.*").start(Start::Last)).await;
        network.fill("a", "topic:prices.gold", 5..8).await;
        assert_eq!(read(&mut reader, 5).await, numbers(3..8));
    }
}

#[tokio::test]
async fn access_rules_and_quotas_apply_to_what_is_retained() {
    let access = json!({"rules": [
        {"serviceAccount": "shop/app", "publish": ["topic:>"], "consume": ["topic:events.shop"],
         "limits": {"storedBytes": "1Ki"}},
        {"serviceAccount": "bank/app", "consume": ["topic:events.>"]},
    ]});
    let network = Guarded::start(Shape::single().rules(rules()).with("access", access)).await;
    let (shop, bank) =
        (network.client("a", "shop/app").await, network.client("a", "bank/app").await);
    let producer = shop.producer().await.unwrap();
    let publish = async || producer.send(Message::new("topic:events.shop", &[0; 600])).await?.await;
    publish().await.unwrap();
    assert_refused(publish().await, Reason::LimitReached, "limits.storedBytes");

    let from_beginning = |pattern| Subscription::new(pattern).start(Start::Beginning);
    assert_denied(shop.subscribe(from_beginning("topic:events.>")).await, "consume all of");
    let mut own = shop.subscribe(from_beginning("topic:events.shop").durable("d")).await.unwrap();
    message(&mut own).await.ack().await.unwrap();
    let [owners, others] =
        [&shop, &bank].map(|it| it.queue("topic:events.shop").durable("shop/app/d"));
    assert_denied(others.rewind(Start::Beginning).await, "");
    assert_eq!(owners.rewind(Start::Beginning).await.unwrap().rewound, 1);
    assert_eq!(message(&mut own).await.body().len(), 600);
}

#[tokio::test]
async fn a_plain_stub_goes_on_from_the_cursor_of_any_response() {
    let network = Shape::single().rules(rules()).start().await;
    network.fill("a", "topic:events.x", 0..5_000).await;
    let mut stub = BrokerClient::connect(format!("http://{}", network.address("a"))).await.unwrap();
    let (destination, start) = ("topic:events.x".into(), Some(Start::Beginning.into()));
    let (mut subscribe, mut bodies) =
        (Subscribe { destination, start, ..Default::default() }, Vec::new());
    let mut open = async |subscribe| {
        let request = ConsumeRequest { subscribe: Some(subscribe), ..Default::default() };
        stub.consume(stream::iter([request])).await.unwrap().into_inner()
    };
    // It takes one response with messages on each connection.
    while bodies.len() < 5_000 {
        let (mut responses, before) = (open(subscribe.clone()).await, bodies.len());
        while bodies.len() == before {
            let response = in_time("a response", responses.message()).await.unwrap().unwrap();
            bodies.extend(
                response
                    .deliveries
                    .into_iter()
                    .map(|it| String::from_utf8(it.body.into()).unwrap()),
            );
            assert!(!response.cursor.is_empty() && response.gap.is_none());
            subscribe.cursor = response.cursor;
        }
    }
    assert_eq!(bodies, numbers(0..5_000));
    let garbled = open(Subscribe { cursor: "7".into(), ..subscribe }).await.message().await;
    assert_refused(garbled, Reason::InvalidRequest, "cursor");
}
