//! `queue remove`, `move`, `release`, `pause` and `resume`, and a redrive of several queues.

use serde_json::{Value, json};
use spanmq_client::{Reason, Subscription};

use crate::harness::{Exit, Network, Shape, Sidecar, eventually, message, spanmq, take};

async fn exit(network: &Network, arguments: &str) -> Exit {
    network.spanmq("c", arguments).exit().await
}

async fn run(network: &Network, arguments: &str) -> String {
    exit(network, arguments).await.text()
}

async fn browsed(network: &Network, name: &str) -> Vec<Value> {
    exit(network, &format!("queue browse {name} -o json")).await.json_lines()
}

async fn events(network: &Network, id: &str) -> Vec<Value> {
    let trace = network.json(&format!("trace {id}")).await;
    trace["hops"].as_array().unwrap().iter().map(|hop| hop["event"].clone()).collect()
}

#[tokio::test]
async fn messages_are_removed_and_moved_to_another_home_as_they_were() {
    let network = Shape::chain().rules(json!([{"match": "queue:far", "home": "a"}])).start().await;
    for flags in ["a -H n:=1", "b -H n:=2 --key k --priority 9 --ttl 2h --delay 1h", "c -H n:=3"] {
        run(&network, &format!("pub queue:q {flags}")).await;
    }
    let mut before = browsed(&network, "queue:q").await;
    let [first, second] = [0, 1].map(|at| before[at]["id"].as_str().unwrap().to_owned());
    let times = ["publishedAt", "dueAt", "expiresAt"].map(|it| before[1][it].as_str().unwrap());
    assert!(times[0] < times[1] && times[1] < times[2], "{times:?}");
    let table = run(&network, "queue browse queue:q --long").await;
    assert!(table.contains(&format!("{second}  {}", times.join("  "))), "{table}");

    let remove = format!("queue remove queue:q --id {first}");
    assert_eq!(network.json(&remove).await, json!({"removed": 1}));
    exit(&network, &remove).await.assert_failed(1, "has no message with the ID");
    assert_eq!(events(&network, &first).await.last().unwrap(), "removed");

    let moving = "queue move queue:q --selector n=2 --to queue:far";
    assert_eq!(run(&network, moving).await, "moved 1 message from queue:q to queue:far\n");
    assert_eq!(network.json(moving).await, json!({"moved": 0}));
    eventually((1, 0), async || network.size("queue:far").await).await;
    before[1]["destination"] = "queue:far".into();
    assert_eq!(browsed(&network, "queue:far").await, before[1..2]);
    assert_eq!(browsed(&network, "queue:q").await, before[2..]);
    assert!(events(&network, &second).await.contains(&"moved".into()));

    let listed = network.json("queue ls queue:q").await;
    let bound = listed["queues"][0]["purgeBound"].as_str().unwrap();
    network.fill("a", "queue:q", 0..500).await;
    let purged = network.json(&format!("queue purge queue:q --bound {bound}")).await;
    assert_eq!((purged, network.size("queue:q").await), (json!({"purged": 1}), (500, 0)));
    exit(&network, "queue purge queue:q --bound 2").await.assert_failed(1, "not from a listing");
}

#[tokio::test]
async fn a_consumer_behind_a_sidecar_is_named_and_goes_on_when_its_message_is_taken() {
    let network = Shape::chain().start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let json = async |arguments: String| {
        sidecar.spanmq(&format!("{arguments} -o json")).exit().await.json()
    };
    for prefetch in [0, 1] {
        let name = format!("queue:q{prefetch}");
        network.fill("c", &name, 0..3).await;
        let subscription = Subscription::new(&name).prefetch(prefetch);
        let mut consumer = sidecar.client().await.subscribe(subscription).await.unwrap();
        let held = message(&mut consumer).await;
        let shown = browsed(&network, &name).await;
        let clients = network.json("clients").await;
        let mut listed = clients["consumers"].as_array().unwrap().iter();
        let listed = listed.find(|it| it["destination"] == name.as_str()).unwrap();
        assert_eq!(shown[0]["heldBy"]["id"], listed["id"]);
        assert_eq!(
            (&shown[0]["heldBy"]["broker"], &shown[1]["heldBy"]),
            (&json!("a"), &Value::Null)
        );

        assert_eq!(
            json(format!("queue remove {name} --id {}", held.id())).await,
            json!({"removed": 1})
        );
        assert_eq!(held.ack().await.unwrap_err().reason(), Reason::StaleToken);
        let held = message(&mut consumer).await;
        assert_eq!(json(format!("queue release {name}")).await, json!({"released": 1}));
        assert_eq!(held.ack().await.unwrap_err().reason(), Reason::StaleToken);
        for body in ["1", "2"] {
            let again = message(&mut consumer).await;
            assert_eq!((again.body(), again.delivery_count()), (body.as_bytes(), 1));
            again.ack().await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_pause_shows_and_outlasts_a_failover() {
    let network = Shape::chain().replicas("b", 3).start().await;
    let mut consumer = network.subscribe("a", Subscription::new("topic:t").durable("d")).await;
    assert_eq!(network.json("queue pause topic:t --durable d").await, json!({"paused": true}));
    network.kill_replica("b", network.leader("b").await);
    network.fill("c", "topic:t", 0..2).await;
    eventually(json!([true, 1, 2, 0]), async || {
        let listed = network.json("queue ls").await["queues"][0].take();
        json!([listed["paused"], listed["consumers"], listed["depth"], listed["inflight"]])
    })
    .await;
    assert!(run(&network, "queue ls").await.contains("PAUSED"));
    let found = exit(&network, "doctor topic:t -o json").await.stdout;
    assert!(found.contains("PAUSED") && found.contains("spanmq queue resume"), "{found}");
    assert_eq!(network.json("queue resume topic:t --durable d").await, json!({"paused": false}));
    assert_eq!(take(&mut consumer, 2).await, ["0", "1"]);
    exit(&network, "queue pause queue:absent").await.assert_failed(1, "NOT_FOUND");
}

#[tokio::test]
async fn a_pattern_redrives_every_dead_letter_queue_and_no_other() {
    let rules =
        json!([{"match": "queue:dlq.two", "home": "a"}, {"match": "queue:>", "maxDeliveries": 1}]);
    let network = Shape::chain().rules(rules).start().await;
    for name in ["queue:one", "queue:two"] {
        network.fill("a", name, 0..2).await;
        run(&network, &format!("sub {name} --count 2 --nack")).await;
    }
    network.fill("a", "queue:plain", 0..1).await;
    eventually((4, 0), async || network.size("queue:dlq.>").await).await;
    let each =
        json!([{"name": "queue:dlq.one", "redriven": 2}, {"name": "queue:dlq.two", "redriven": 1}]);
    let done = network.json("queue redrive queue:> --count 3").await;
    assert_eq!(done, json!({"redriven": 3, "queues": each}));
    assert_eq!(
        run(&network, "queue redrive queue:dlq.*").await,
        "sent 1 message back from queue:dlq.two\n"
    );
    assert_eq!(run(&network, "queue redrive queue:>").await, "found no dead letters in queue:>\n");
    eventually((5, 0), async || network.size("queue:*").await).await;

    network.fill("a", "queue:dlq.one", 0..1).await;
    let kept = exit(&network, "queue redrive queue:>").await;
    assert!(kept.code == Some(1) && kept.stdout.contains("not dead letters"), "{kept:?}");
}

#[tokio::test]
async fn bad_usage_is_exit_code_2_with_its_cause() {
    for (arguments, cause) in [
        ("queue remove queue:q", "--id"),
        ("queue remove queue:q --id 1 --selector TRUE", "cannot be used with"),
        ("queue remove queue:q --selector=", "give TRUE"),
        ("queue release queue:q --id=", "--id"),
        ("queue move queue:q --id 1", "--to"),
        ("queue move queue:q --id 1 --to topic:t", "takes a queue"),
        ("queue move queue:q --id 1 --to queue:q", "already"),
        ("queue pause topic:t", "--durable"),
    ] {
        spanmq("unused", arguments).exit().await.assert_failed(2, cause);
    }
}
