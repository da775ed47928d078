//! The client commands as scripts see them: output, JSON keys and exit codes.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{Shape, closed_port, eventually, spanmq};

const STATS_TABLE: &str = "            a  b  c  d  meaning
enqueue     1  1  1  1  taken in, from a producer or a bridge
dequeue     1  2  1  1  copies done with: confirmed by a consumer, or passed on where none is owed
dispatch    1  2  1  1  copies handed to a consumer or a bridge
forward     1  2  0  0  of those, to a bridge
inflight    0  0  0  0  dispatched and not yet confirmed
consumers   1  2  2  2  local consumers, plus bridges with a consumer beyond
duplicates  0  0  0  0  resent copies that were dropped
";

#[tokio::test]
async fn the_stats_table_after_one_publication() {
    for flags in ["", " --transient"] {
        let network = Shape::hub_and_spoke().start().await;
        let mut c = network.spanmq("c", "sub topic:prices.gold").ready().await;
        let mut d = network.spanmq("d", "sub topic:prices.gold").ready().await;
        network.spanmq("a", &format!("pub topic:prices.gold 42{flags}")).exit().await.text();
        assert_eq!([c.line().await, d.line().await], ["42", "42"]);

        for (broker, command) in [("a", "stats"), ("d", "stats"), ("b", "stats topic:prices.*")] {
            let table = async || network.spanmq(broker, command).exit().await.text();
            eventually(STATS_TABLE.to_owned(), table).await;
        }
        let hub = json!({
            "enqueue": 1, "dequeue": 2, "dispatch": 2, "forward": 2,
            "inflight": 0, "consumers": 2, "duplicates": 0, "refused": 0,
        });
        assert_eq!(network.json("stats").await["brokers"]["b"], hub);
        assert_eq!(network.json("stats topic:other").await["brokers"]["b"]["enqueue"], 0);
    }
}

#[tokio::test]
async fn topology_shows_each_link_and_its_state() {
    let network = Shape::linked("a-b b-c c-a").with("defaultHome", "a".into()).start().await;
    network.spanmq("b", "pub topic:t x").exit().await.text();
    let link = |from, to, state, received| json!({"from": from, "to": to, "state": state, "sent": 0, "received": received});
    let topology = network.json("topology").await;
    assert!(topology["epoch"].as_u64().unwrap() > 0);
    let mut bridges = topology["bridges"].as_array().unwrap().clone();
    bridges.sort_by_key(Value::to_string);
    let expected = [link("a", "b", "Up", 1), link("b", "c", "Standby", 0), link("c", "a", "Up", 0)];
    assert_eq!(bridges, expected);
    let table = network.spanmq("c", "topology").exit().await.text();
    assert!(table.contains("FROM  TO  STATE    SENT  RECEIVED\n"), "{table}");

    let _frozen = network.freeze("c");
    eventually(1, async || network.crossings().await.len()).await;
    let stats = network.spanmq("a", "stats -o json").exit().await;
    assert!(stats.stderr.contains("no answer from these brokers: c"), "{stats:?}");
    assert_eq!(stats.json()["unreachable"], json!(["c"]));
}

#[tokio::test]
async fn pub_sends_each_line_and_sub_prints_it_as_json() {
    let network = Shape::linked("a-b").start().await;
    let subscriber = network.spanmq("b", "sub topic:t.> --count 4 -o json").ready().await;
    let publisher = network.spanmq("a", "pub topic://t.x -H k=v=w -H empty= -o json");
    let mut ids = publisher.given("one\r\n\nno newline").await.json_lines();
    let publisher = network.spanmq("a", "pub topic://t.x - -H k=v=w -H empty= -o json");
    ids.push(publisher.given(b"\xff\x00").await.json());

    let bodies = [("body", "one"), ("body", ""), ("body", "no newline"), ("bodyBase64", "/wA=")];
    let expected = ids.iter().zip(bodies).map(|(confirmed, (key, body))| {
        json!({
            "id": confirmed["id"], "destination": "topic:t.x", key: body,
            "headers": {"empty": "", "k": "v=w"}, "redelivered": false, "deliveryCount": 1,
        })
    });
    assert_eq!(subscriber.exit().await.json_lines(), expected.collect::<Vec<_>>());
}

#[tokio::test]
async fn a_long_pipe_keeps_its_order() {
    let rule = json!([{"match": "topic:>", "slowAfter": "10m"}]);
    let network = Shape::linked("a-b b-c").with("destinations", rule).start().await;
    let input: String = (0..50_000).map(|n| format!("{n}\n")).collect();
    let subscriber = network.spanmq("c", "sub topic:t --count 50000").ready().await;
    let (published, received) =
        tokio::join!(network.spanmq("a", "pub topic:t").given(&input), subscriber.exit());
    assert!(received.text() == input);
    let ids = published.text();
    let numbers = ids.lines().map(|id| id.split_once('-').unwrap().1.parse::<u32>().unwrap());
    assert!(numbers.eq(1..=50_000));
}

#[tokio::test]
async fn output_is_flushed_whenever_a_command_would_wait() {
    let network = Shape::single().start().await;
    let mut subscriber = network.spanmq("a", "sub topic:t -o json").ready().await;
    let mut publisher = network.spanmq("a", "pub topic:t");
    let mut next = async || serde_json::from_str::<Value>(&subscriber.line().await).unwrap();
    for _ in 0..2 {
        publisher.write("x\n").await;
        assert_eq!(next().await["id"], publisher.line().await);
        network.crash("a").await;
        assert_eq!(next().await["gap"]["reason"], "RECONNECTED");
    }
    assert_eq!(publisher.given("").await.text(), "");
    subscriber.terminate();
    assert_eq!(subscriber.exit().await.text(), "");
}

#[tokio::test]
async fn pub_keeps_to_its_rate() {
    let network = Shape::single().start().await;
    let start = Instant::now();
    let ids = network.spanmq("a", "pub topic:t --rate 20").given("x\n".repeat(11)).await.text();
    assert_eq!(ids.lines().count(), 11);
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[tokio::test]
async fn pub_stops_at_a_line_that_is_refused_and_names_it() {
    let network = Shape::single().with("limits", json!({"maxBodyBytes": "1Ki"})).start().await;
    let mut subscriber = network.spanmq("a", "sub topic:t").ready().await;
    let input = format!("first\n{}\nthird\n", "x".repeat(1025));
    let exit = network.spanmq("a", "pub topic:t").given(input).await;
    exit.assert_failed(1, "line 2: the body has 1025 bytes and limits.maxBodyBytes is 1024");
    assert_eq!(exit.stdout.lines().count(), 1);
    let endless = network.spanmq("a", "pub topic:t").given(vec![b'x'; 65 << 20]).await;
    endless.assert_failed(1, "line 1: the body is over 67108864 bytes");

    network.spanmq("a", "pub topic:t -1").exit().await.text();
    assert_eq!([subscriber.line().await, subscriber.line().await], ["first", "-1"]);
}

#[tokio::test]
async fn a_reader_that_leaves_ends_sub_quietly_and_pub_loudly() {
    let network = Shape::single().start().await;
    let mut subscriber = network.spanmq("a", "sub topic:t").ready().await;
    let mut publisher = network.spanmq("a", "pub topic:t");
    subscriber.close_stdout();
    publisher.close_stdout();
    publisher.write("x\n").await;
    publisher.exit().await.assert_failed(1, "stdout was closed");
    let exit = subscriber.exit().await;
    assert_eq!((exit.code, exit.stderr.as_str()), (Some(0), ""));
}

#[tokio::test]
async fn running_out_of_time_is_exit_code_3() {
    let network = Shape::linked("a-b").with("defaultHome", "b".into()).start().await;
    assert_eq!(network.spanmq("a", "sub topic:t --timeout 100ms").exit().await.text(), "");
    let short = network.spanmq("a", "sub topic:t --timeout 100ms --count 1").exit().await;
    short.assert_failed(3, "after 0 of 1 messages");

    let _home = network.freeze("b");
    let homeless = network.spanmq("a", "pub topic:t x --timeout 2s").exit().await;
    homeless.assert_failed(3, "OUTCOME_UNKNOWN");
    network.spanmq("b", "pub topic:t x --timeout 500ms").exit().await.assert_failed(3, "no answer");
}

#[tokio::test]
async fn bad_usage_is_exit_code_2_before_any_connection() {
    let (_socket, nowhere) = closed_port();
    for (arguments, saying) in [
        ("pub prices x", "must start with"),
        ("pub topic:a.* x", "only for subscribing"),
        ("pub topic:a x -H novalue", "KEY=VALUE"),
        ("pub topic:a x -H spanmq-id=1", "reserved"),
        ("pub topic:a x --rate 0", "--rate"),
        ("pub topic:a x --timeout 5", "500ms"),
        ("pub topic:a x -s noport", "HOST:PORT"),
        ("sub topic:>.a", "last word"),
        ("stats topic:", "empty word"),
        ("topology -o yaml", "json"),
        ("bench topic:a --size 1", "--size"),
    ] {
        spanmq(&nowhere, arguments).exit().await.assert_failed(2, saying);
    }
}

#[tokio::test]
async fn an_unreachable_server_gets_one_line_that_says_what_to_do() {
    let (_socket, nowhere) = closed_port();
    for command in ["pub topic:a x", "sub topic:a", "stats", "topology", "clients", "bench topic:a"]
    {
        let exit = spanmq(&nowhere, command).exit().await;
        exit.assert_failed(1, &format!("cannot reach {nowhere}"));
        exit.assert_failed(1, "spanmq dev");
        assert_eq!((exit.stdout.as_str(), exit.stderr.lines().count()), ("", 1));
    }

    let network = Shape::single().start().await;
    let second_works = format!("pub topic:a x -s {nowhere},{}", network.address("a"));
    spanmq(&nowhere, &second_works).exit().await.text();
}

#[tokio::test]
async fn bench_counts_what_the_brokers_count() {
    let rule = json!([{"match": "topic:>", "slowAfter": "10m"}]);
    let network = Shape::hub_and_spoke().with("destinations", rule).start().await;
    let [a, c, d] = ["a", "c", "d"].map(|broker| network.address(broker));
    let mut total = 0;
    for flags in ["--transient", "--inflight 8", "--rate 100 --size 1000"] {
        let bench = format!("bench topic:b --pub {a} --sub {c} --sub {d} --duration 500ms {flags}");
        let report = network.json(&bench).await;
        let [rate, p50, p99, lost, duplicates, published] =
            ["rate", "p50Us", "p99Us", "lost", "duplicates", "published"]
                .map(|key| report[key].as_u64().unwrap());
        assert!(rate > 0 && 0 < p50 && p50 <= p99 && (lost, duplicates) == (0, 0), "{report}");
        total += published;
        assert_eq!(network.counter("enqueue").await, [total; 4]);
    }
}
