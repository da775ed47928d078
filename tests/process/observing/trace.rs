//! `spanmq trace`.

use futures::future::join_all;
use serde_json::{Value, json};
use spanmq_client::{Message, Subscription};

use crate::harness::{Network, Shape, Sidecar, eventually, message, take};

async fn publish(network: &Network, arguments: &str) -> String {
    network.json(&format!("pub {arguments}")).await["id"].as_str().unwrap().into()
}

/// Each as "BROKER EVENT" or "BROKER EVENT PEER", without the arrivals.
fn steps(path: &Value) -> Vec<String> {
    let hops = path["hops"].as_array().unwrap().iter().filter(|hop| hop["event"] != "received");
    let words = |hop: &Value| {
        let words = ["broker", "event", "peer"].map(|key| hop[key].as_str());
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    hops.map(words).collect()
}

async fn traced(network: &Network, id: &str) -> String {
    steps(&network.json(&format!("trace {id}")).await).join(", ")
}

#[tokio::test]
async fn any_broker_shows_one_copy_on_each_bridge_and_two_deliveries() {
    let network = Shape::hub_and_spoke().start().await;
    let mut subscribers =
        [network.subscribe("c", "topic:t").await, network.subscribe("d", "topic:t").await];
    for (flag, stored) in [("", Some("b stored")), (" --transient", None)] {
        let id = publish(&network, &format!("topic:t gold{flag}")).await;
        for subscriber in &mut subscribers {
            message(subscriber).await;
        }
        let all = ["a forwarded b", "a published", "b forwarded c", "b forwarded d"];
        let all: Vec<_> =
            all.into_iter().chain(stored).chain(["c delivered", "d delivered"]).collect();
        for broker in ["a", "b", "c", "d"] {
            let path = network.spanmq(broker, &format!("trace {id} -o json")).exit().await.json();
            let mut steps = steps(&path);
            steps.sort();
            assert_eq!(steps, all);
            assert_eq!((path.get("incomplete"), path.get("unreachable")), (None, None));
        }
    }

    let id = publish(&network, "topic:t gold --transient").await;
    for subscriber in &mut subscribers {
        message(subscriber).await;
    }
    let drawn = network.spanmq("d", &format!("trace {id}")).exit().await.text();
    let (heading, tree) = drawn.split_once('\n').unwrap();
    assert!(heading.starts_with(&format!("{id} to topic:t, from 20")), "{heading}");
    let consumers = network.json("clients").await["consumers"].take();
    let [on_c, on_d] = [0, 1].map(|n| consumers[n]["id"].as_str().unwrap());
    let tree: Vec<_> = tree.lines().map(|line| line.split_once(" ms  ").unwrap().1).collect();
    let expected = [
        "a",
        "├─ published",
        "└─ a → b",
        "   ├─ b → c",
        &format!("   │  └─ delivered to {on_c}"),
        "   └─ b → d",
        &format!("      └─ delivered to {on_d}"),
    ];
    assert_eq!(tree, expected);
}

#[tokio::test]
async fn one_message_of_a_batch_is_followed_through_failure_and_a_redrive() {
    let rules = json!([{"match": "queue:q", "maxDeliveries": 1}]);
    let network = Shape::chain().rules(rules).start().await;
    let ids = network.spanmq("a", "pub queue:q").given("0\n1\n2\n").await.text();
    let ids: Vec<_> = ids.lines().collect();
    let mut worker = network.subscribe("c", "queue:q").await;
    for number in 0..3 {
        let delivery = message(&mut worker).await;
        if number == 1 {
            delivery.nack()
        } else {
            delivery.ack()
        };
    }
    worker.flush().await.unwrap();
    let start = "a published, a forwarded b, b stored, b forwarded c, c delivered";
    assert_eq!(traced(&network, ids[2]).await, format!("{start}, b acknowledged"));

    eventually((1, 0), async || network.size("queue:dlq.q").await).await;
    network.json("queue redrive queue:dlq.q").await;
    assert_eq!(take(&mut worker, 1).await, ["1"]);
    let rest = "b returned, b dead-lettered, b stored, b redriven, b stored, b forwarded c, \
                c delivered, b acknowledged";
    assert_eq!(traced(&network, ids[1]).await, format!("{start}, {rest}"));
    let drawn = network.spanmq("a", &format!("trace {}", ids[1])).exit().await.text();
    assert!(
        drawn.contains("returned: nacked") && drawn.contains("stored in queue:dlq.q"),
        "{drawn}"
    );
}

#[tokio::test]
async fn a_senders_own_id_finds_each_message_that_has_it_after_they_are_consumed() {
    let network = Shape::chain().start().await;
    let (producer, client) = (network.producer("a").await, network.client("c").await);
    let named = |id| Message::new("queue:q", "x").sender_id(id);
    let mut receipts = Vec::new();
    for message in [Message::new("queue:q", "x"), named("order-1"), named("ID:order-2")] {
        receipts.push(producer.send(message).await.unwrap());
    }
    let ids =
        Vec::from_iter(join_all(receipts).await.into_iter().map(|it| it.unwrap().to_string()));
    take(&mut network.subscribe("c", "queue:q").await, 3).await;
    for (asked, id) in
        [("ID:order-1", &ids[1]), ("order-2", &ids[2]), (&format!("ID:{}", ids[0]), &ids[0])]
    {
        let path = network.json(&format!("trace {asked}")).await;
        assert_eq!(
            (&path["id"], &path["senderId"], path.get("others")),
            (&json!(id), &json!(asked), None)
        );
        assert_eq!(
            steps(&path).join(", "),
            "a published, a forwarded b, b stored, b forwarded c, c delivered, b acknowledged"
        );
    }

    let mut transaction = client.transaction();
    transaction.publish(named("order-1")).unwrap();
    transaction.commit().await.unwrap();
    let path = network.json("trace order-1").await;
    assert_eq!(
        (&path["id"], &steps(&path["others"][0])[0]),
        (&json!(ids[1]), &"b published".into())
    );
    let drawn = network.spanmq("c", "trace order-1").exit().await.text();
    assert_eq!(drawn.matches(" to queue:q, from ").count(), 2, "{drawn}");
}

#[tokio::test]
async fn a_message_that_is_kept_for_somebody_is_not_unwanted() {
    let rules = json!([{"match": "topic:retained", "keepLast": true}]);
    let network = Shape::single().rules(rules).start().await;
    let away = Subscription::new("topic:t").durable("d").selector("n = 1");
    network.subscribe("a", away).await.close().await.unwrap();
    let mut ids = Vec::new();
    for flags in [
        "t x -H n:=1",
        "retained x",
        "t x -H n:=1 --delay 1ms",
        "t x -H n:=2 --delay 20ms",
        "t x -H n:=2",
    ] {
        ids.push(publish(&network, &format!("topic:{flags}")).await);
    }
    for id in &ids[3..] {
        eventually("a published, a stored, a unwanted".into(), async || traced(&network, id).await)
            .await;
    }
    for id in &ids[..3] {
        assert_eq!(traced(&network, id).await, "a published, a stored");
    }
}

#[tokio::test]
async fn a_message_that_reaches_nobody_shows_why() {
    let rules = json!([{"match": "queue:small", "maxBytes": "10", "whenFull": "DropOldest"}]);
    let network = Shape::single().rules(rules).start().await;
    let unheard = publish(&network, "topic:t x --transient").await;
    let brief = publish(&network, "queue:q x --ttl 1ms").await;
    let oldest = publish(&network, "queue:small 123456").await;
    publish(&network, "queue:small 123456").await;
    publish(&network, "queue:r x --idempotency-key k").await;
    let repeat = publish(&network, "queue:r x --idempotency-key k").await;
    assert_eq!(traced(&network, &unheard).await, "a published, a unwanted");
    assert_eq!(traced(&network, &oldest).await, "a published, a stored, a dropped");
    assert_eq!(traced(&network, &repeat).await, "a published, a duplicate");
    eventually(true, async || traced(&network, &brief).await.contains("a expired")).await;
}

#[tokio::test]
async fn it_says_when_a_message_is_too_old_or_a_broker_does_not_answer() {
    let network = Shape::chain().start_as(|dev| _ = dev.env("SPANMQ_TRACE_STEPS", "8")).await;
    let trace = async |id: &str| network.spanmq("a", &format!("trace {id}")).exit().await;
    let old = publish(&network, "queue:q x").await;
    for _ in 0..4 {
        publish(&network, "queue:q x").await;
    }
    trace(&old).await.assert_failed(1, "it is too old");
    trace("5f0c-1").await.assert_failed(1, "no broker remembers message 5f0c-1");

    let id = publish(&network, "queue:q x").await;
    network.crash("c").await;
    assert!(!trace(&id).await.stderr.contains("too old"), "it never went to c");
    network.crash("b").await;
    let partial = trace(&id).await;
    assert!(partial.stderr.contains("too old for a whole trace: broker b"), "{partial:?}");
    assert!(partial.text().contains("a → b: not seen to arrive"));

    let _frozen = network.freeze("c");
    assert!(trace(&id).await.stderr.contains("no answer from these brokers: c"));
    assert_eq!(network.json(&format!("trace {id}")).await["unreachable"], json!(["c"]));
}

#[tokio::test]
async fn a_traceparent_passes_through_and_a_sidecar_can_be_asked() {
    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let network = Shape::chain().start().await;
    let (near, far) = (Sidecar::of(&network, "a").await, Sidecar::of(&network, "c").await);
    let mut live = far.client().await.subscribe("topic:t").await.unwrap();
    let mut durable = network.subscribe("c", Subscription::new("topic:t").durable("d")).await;
    let producer = near.client().await.producer().await.unwrap();
    let sent = Message::new("topic:t", "x").header("traceparent", PARENT);
    let id = producer.publish(sent).await.unwrap();
    for consumer in [&mut live, &mut durable] {
        assert_eq!(message(consumer).await.headers()["traceparent"], PARENT.into());
    }
    let steps = steps(&far.spanmq(&format!("trace {id} -o json")).exit().await.json());
    assert_eq!(steps.iter().filter(|step| *step == "c delivered").count(), 2, "{steps:?}");
}
