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
        (&format!("{id} --durable d --count 1"), "1\n"),
    ] {
        assert_eq!(run(&network, &format!("sub topic:events.* --from {flags}")).await, bodies);
    }
    let rewind = "queue rewind topic:events.* --durable d --to";
    for rewound in [2, 0] {
        let done = network.json(&format!("{rewind} beginning")).await;
        assert_eq!(done, json!({"rewound": rewound, "partial": false}));
    }
    // It gets the transient message neither at its start nor by a rewind.
    assert_eq!(
        run(&network, "sub topic:events.* --durable d --from last --count 2").await,
        "0\n1\n"
    );
    assert_eq!(network.json("queue ls topic:events.x").await["queues"][0]["depth"], 0);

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
        ("sub topic:events.x --from 2999-01-01T00:00:00Z", 1, "in the future"),
        ("sub topic:events.x --from 2999-01-01T00:00:00Z --durable e", 1, "in the future"),
        (&format!("{rewind} 2999-01-01T00:00:00Z"), 1, "in the future"),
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

/// The depth and the bytes of the one subscription to `topic:events.x`.
async fn held(network: &Network) -> [Value; 2] {
    let listed = network.json("queue ls topic:events.x").await;
    ["depth", "bytes"].map(|key| listed["queues"][0][key].clone())
}

const REWIND: &str = "queue rewind topic:events.x --durable d --to beginning";

#[tokio::test]
async fn a_rewind_knows_redriven_messages_by_their_ids() {
    let network = Shape::single().rules(rules()).start().await;
    network.spanmq("a", "pub topic:events.x --ttl 1h").given("0\n1\n2\n3\n").await.text();
    run(&network, "sub topic:events.x --durable d --from beginning --reject --count 3").await;
    eventually((3, 0), async || network.size("queue:dlq.events.x").await).await;
    run(&network, "queue redrive queue:dlq.events.x").await;
    eventually(json!(4), async || held(&network).await[0].clone()).await;
    assert_eq!(network.json(REWIND).await["rewound"], 0);
    let retained = network.json("queue ls topic:events.x").await["retained"][0].take();
    assert_eq!(held(&network).await, [json!(4), retained["bytes"].clone()]);
    assert_eq!(run(&network, "sub topic:events.x --durable d --count 4").await, "0\n1\n2\n3\n");
}

#[tokio::test]
async fn a_rewind_after_a_restore_gives_only_what_is_missing_and_in_order() {
    let (old, new) = tokio::join!(
        Shape::single().rules(rules()).start(),
        Shape::single().rules(rules()).start()
    );
    old.fill("a", "topic:events.x", 0..1_211).await;
    run(&old, "sub topic:events.x --durable d --from beginning --count 1").await;
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("backup").display().to_string();
    run(&old, &format!("backup {file}")).await;
    // The network that it came from then retains each message twice.
    run(&old, "queue purge topic:events.x --durable d --yes").await;
    for network in [&new, &old] {
        run(network, &format!("restore {file}")).await;
        for rewound in [1, 0] {
            assert_eq!(network.json(REWIND).await["rewound"], rewound);
            assert_eq!(held(network).await[0], 1_211);
        }
        let all = run(network, "sub topic:events.x --durable d --count 1211").await;
        assert_eq!(Vec::from_iter(all.lines()), numbers(0..1_211));
    }
}

#[tokio::test]
async fn no_start_gives_a_value_that_was_replaced_or_cleared() {
    let network = Shape::single().rules(rules()).start().await;
    let (producer, mut ids) = (network.producer("a").await, Vec::new());
    for (topic, body) in [("gold", "0"), ("gold", "1"), ("tin", "2"), ("tin", ""), ("gold", "3")] {
        let topic = format!("topic:prices.{topic}");
        let message = Message::new(&topic, body);
        ids.push(producer.send(message).await.unwrap().await.unwrap().to_string());
    }
    for from in ["1h", &ids[0], "1h --durable d"] {
        assert_eq!(
            run(&network, &format!("sub topic:prices.* --count 1 --from {from}")).await,
            "3\n"
        );
    }
    let rewound = network.json("queue rewind topic:prices.* --durable d --to 1h").await;
    assert_eq!(rewound, json!({"rewound": 1, "partial": false}));
}

#[tokio::test]
async fn what_goes_with_its_rule_is_traced_as_dropped() {
    let shape = |pattern: &str| {
        Shape::single().rules(json!([{"match": pattern, "retain": {"maxAge": "1d"}}]))
    };
    let network = shape("topic:e.>").start().await;
    let ids = [run(&network, "pub topic:e.x 0").await, run(&network, "pub topic:e.y 1").await];
    for (pattern, id) in ["topic:e.y", "topic:typo.>"].into_iter().zip(ids) {
        let trace = async || run(&network, &format!("trace {}", id.trim())).await;
        assert!(!trace().await.contains("dropped"));
        network.reshape(shape(pattern)).await;
        eventually(true, async || trace().await.contains("dropped: the rule that retained it"))
            .await;
    }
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
    let refused = new.spanmq("a", &format!("restore {file}")).exit().await;
    refused.assert_failed(1, "`keepLast`");
    refused.assert_failed(1, "may be in already. Run the same command again within two hours");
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
