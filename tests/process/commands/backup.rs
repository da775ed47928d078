//! `spanmq backup` and `spanmq restore`.

use std::{cell::Cell, collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::Path};

use rustix::process::Signal;
use serde_json::{Value, json};
use spanmq_api::v1::{CommitRequest, ReceiveRequest, broker_client::BrokerClient};
use spanmq_client::{Message, Subscription};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, copy, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use crate::harness::{Network, Shape, eventually, message, numbers, raw, signal, spanmq, take};

async fn run(network: &Network, arguments: &str) -> String {
    network.spanmq("a", arguments).exit().await.text()
}

async fn browsed(network: &Network, name: &str) -> Vec<Value> {
    let lines =
        network.spanmq("a", &format!("queue browse {name} -o json")).exit().await.json_lines();
    lines.iter().map(|it| json!([it["id"], it["body"], it["headers"]])).collect()
}

/// Every later release must restore the sample. Never change it; add one for a new format.
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/backup-1");

#[tokio::test]
async fn a_backup_is_restored_to_a_network_of_another_shape() {
    let rules = json!([{"match": "queue:orders", "home": "c", "maxDeliveries": 1}]);
    let old = Shape::chain().rules(rules).start().await;
    run(&old, "sub topic:t.> --durable audit --selector n='1' --timeout 100ms").await;
    run(&old, "sub topic:idle --durable empty --timeout 100ms").await;
    for arguments in [
        "pub topic:t.x unwanted -H n=0",
        "pub topic:t.x wanted -H n=1",
        "pub queue:orders dead",
        "sub queue:orders --count 1 --nack",
        "pub queue:orders later --delay 8000h",
    ] {
        run(&old, arguments).await;
    }
    old.fill("a", "queue:orders", 0..100).await;
    eventually((1, 0), async || old.size("queue:dlq.orders").await).await;
    let mut consumer = old.subscribe("a", Subscription::new("queue:orders").prefetch(1)).await;
    let _held = message(&mut consumer).await;

    let folder = TempDir::new().unwrap();
    let file = folder.path().join("backup").display().to_string();
    assert_eq!(old.json(&format!("backup {file}")).await, json!({"queues": 4, "messages": 103}));
    if std::env::var_os("SPANMQ_WRITE_SAMPLE").is_some() && !Path::new(SAMPLE).exists() {
        fs::copy(&file, SAMPLE).unwrap();
    }
    let new = Shape::single().start().await;
    assert_eq!(run(&new, &format!("restore {file}")).await, "restored 103 messages to 4 queues\n");
    for name in ["queue:orders", "queue:dlq.orders", "topic:t.> --durable audit"] {
        assert_eq!(browsed(&new, name).await, browsed(&old, name).await, "{name}");
    }
    let repeated = new.json(&format!("restore {file}")).await;
    assert_eq!(repeated, json!({"queues": 4, "messages": 0, "skipped": 103}));
    assert_eq!(new.json(&format!("restore {file} --again")).await["messages"], 103);
}

#[tokio::test]
async fn a_backup_of_format_1_is_restored() {
    let network = Shape::single().start().await;
    run(&network, &format!("restore {SAMPLE}")).await;
    assert_eq!(take(&mut network.subscribe("a", "queue:orders").await, 100).await, numbers(0..100));
    assert_eq!(
        run(&network, "sub topic:t.> --durable audit --selector n='1' --count 1").await,
        "wanted\n"
    );
    assert_eq!(network.json("queue ls topic:idle").await["queues"][0]["durable"], "empty");
    assert_eq!(network.json("queue redrive queue:dlq.orders").await["redriven"], 1);
}

#[tokio::test]
async fn a_backup_has_each_job_that_workers_are_passing_from_queue_to_queue() {
    const RING: [&str; 4] = ["queue:a1", "queue:c", "queue:b", "queue:a2"];
    let homes = RING.map(|queue| json!({"match": queue, "home": queue[6..7]}));
    let (old, new) =
        tokio::join!(Shape::chain().rules(json!(homes)).start(), Shape::single().start());
    old.fill("a", RING[0], 0..20).await;
    let (stub, commits) = (BrokerClient::new(raw::channel(&old, "b").await), Cell::new(0));
    let work = async |from: usize| {
        let mut stub = stub.clone();
        loop {
            let destination = RING[from].into();
            let request = ReceiveRequest { destination, max_messages: 5, ..Default::default() };
            let jobs = stub.receive(request).await.unwrap().into_inner().deliveries;
            let next = RING[(from + 1) % RING.len()];
            let (tokens, messages) =
                jobs.into_iter().map(|it| (it.token, raw::message(next, it.body))).unzip();
            stub.commit(CommitRequest {
                id: String::new(),
                tokens,
                messages,
                ..Default::default()
            })
            .await
            .unwrap();
            commits.set(commits.get() + 1);
        }
    };
    let files: Vec<_> =
        (0..6).map(|n| old.data().join(format!("backup-{n}")).display().to_string()).collect();
    let back_up = async {
        for file in &files {
            let before = commits.get();
            eventually(true, async || commits.get() > before + RING.len()).await;
            run(&old, &format!("backup {file}")).await;
        }
    };
    tokio::select! {
        () = back_up => {}
        _ = futures::future::join_all([0, 1, 2, 3].map(&work)) => {}
    }

    let client = new.client("a").await;
    let mut stub = BrokerClient::new(raw::channel(&new, "a").await);
    for file in &files {
        run(&new, &format!("restore {file}")).await;
        eventually(0, async || client.queues("").await.unwrap().outboxes.len()).await;
        let mut jobs = BTreeSet::new();
        for queue in RING {
            let (destination, wait) = (queue.into(), Some(Default::default()));
            let request =
                ReceiveRequest { destination, wait, max_messages: 100, ..Default::default() };
            while let found @ [_, ..] =
                &stub.receive(request.clone()).await.unwrap().into_inner().deliveries[..]
            {
                jobs.extend(found.iter().map(|it| String::from_utf8_lossy(&it.body).into_owned()));
            }
        }
        assert_eq!(jobs, numbers(0..20).into_iter().collect(), "{file}");
    }
}

#[tokio::test]
async fn a_backup_starts_again_when_a_home_restarts_under_it() {
    let network = Shape::linked("a-b").with("defaultHome", "b".into()).start().await;
    let (producer, body) = (network.producer("a").await, "x".repeat(256 << 10));
    for _ in 0..32 {
        producer.publish(Message::new("queue:q", &body)).await.unwrap();
    }
    // A relay that holds the backup up, an eighth of the way through, while the home restarts.
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let accept = async || {
        let client = listener.accept().await.unwrap().0;
        (client, TcpStream::connect(network.address("a")).await.unwrap())
    };
    let relay = async {
        let (mut client, mut broker) = accept().await;
        let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) =
            (client.split(), broker.split());
        let down = async {
            copy(&mut (&mut from_broker).take(1 << 20), &mut to_client).await?;
            network.crash("b").await;
            copy(&mut from_broker, &mut to_client).await
        };
        let later = async {
            loop {
                let (mut client, mut broker) = accept().await;
                tokio::spawn(async move { copy_bidirectional(&mut client, &mut broker).await });
            }
        };
        tokio::join!(copy(&mut from_client, &mut to_broker), down, later)
    };
    let (address, file) = (listener.local_addr().unwrap(), network.data().join("backup"));
    let mut backup = spanmq(&address.to_string(), &format!("backup {}", file.display()));
    let saved = async {
        backup.logs("starting again").await;
        backup.exit().await.text()
    };
    tokio::select! {
        said = saved => assert_eq!(said.trim(), "saved 32 messages of 1 queue"),
        _ = relay => unreachable!("it accepts for ever"),
    }
    run(&network, "queue purge queue:q").await;
    run(&network, &format!("restore {}", file.display())).await;
    assert_eq!(network.size("queue:q").await, (32, 0));
}

#[tokio::test]
async fn the_largest_message_survives_a_backup() {
    let network = Shape::single().with("limits", json!({"maxBodyBytes": "12Mi"})).start().await;
    let producer = network.producer("a").await;
    producer.publish(Message::new("queue:q", &"x".repeat(12 << 20))).await.unwrap();
    let file = network.data().join("backup").display().to_string();
    for arguments in
        [format!("backup {file}"), "queue purge queue:q".into(), format!("restore {file}")]
    {
        run(&network, &arguments).await;
    }
    assert_eq!(network.size("queue:q").await, (1, 0));
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_a_failed_backup_leaves_the_last_one() {
    let network = Shape::chain().start().await;
    let (good, path) = (fs::read(SAMPLE).unwrap(), network.data().join("backup"));
    let changed = |at: usize| [&good[..at], &[good[at] ^ 2], &good[at + 1..]].concat();
    for (bytes, cause) in [
        (b"hello".to_vec(), "it is not a spanmq backup"),
        (changed(8), "it has format 3, and this release reads up to 1"),
        (changed(good.len() - 9), "it is damaged at offset"),
        (good[..good.len() - 1].to_vec(), "it is cut short"),
    ] {
        fs::write(&path, bytes).unwrap();
        network
            .spanmq("a", &format!("restore {}", path.display()))
            .exit()
            .await
            .assert_failed(2, cause);
    }
    assert_eq!(network.size("").await, (0, 0));

    let (before, backup) = (fs::read(&path).unwrap(), format!("backup {}", path.display()));
    let _frozen = network.freeze("c");
    network.spanmq("a", &backup).exit().await.assert_failed(1, "--without c leaves it out");
    assert_eq!(fs::read(&path).unwrap(), before);
    run(&network, &format!("{backup} --without c")).await;
}

#[tokio::test]
async fn a_killed_backup_leaves_no_file_and_a_whole_one_is_private() {
    let (network, folder) = (Shape::single().start().await, tempfile::tempdir().unwrap());
    let path = folder.path().join("backup");
    let frozen = network.freeze("a");
    let backup = network.spanmq("a", &format!("backup {}", path.display()));
    let is_writing = async || {
        let open = fs::read_dir(format!("/proc/{}/fd", backup.pid())).unwrap().flatten();
        open.flat_map(|it| fs::read_link(it.path())).any(|it| it.starts_with(folder.path()))
    };
    eventually(true, is_writing).await;
    signal(backup.pid(), Signal::KILL);
    backup.exit().await;
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    drop(frozen);
    run(&network, &format!("backup {}", path.display())).await;
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn many_queues_are_restored_side_by_side_and_each_in_order() {
    let (old, new) = tokio::join!(Shape::single().start(), Shape::single().start());
    let (producer, path) = (old.producer("a").await, old.data().join("backup"));
    let padded = |number: &String| format!("{number:<65000}");
    for (queue, number) in numbers(0..300).iter().enumerate() {
        producer.send(Message::new(&format!("queue:q{queue}"), number)).await.unwrap();
        if queue < 60 {
            producer.send(Message::new("queue:long", &padded(number))).await.unwrap();
        }
    }
    producer.close().await.unwrap();
    run(&old, &format!("backup {}", path.display())).await;
    let said = run(&new, &format!("restore {}", path.display())).await;
    assert_eq!(
        (said.trim(), new.size("").await),
        ("restored 360 messages to 301 queues", (360, 0))
    );
    let long = take(&mut new.subscribe("a", "queue:long").await, 60).await;
    assert!(long.into_iter().eq(numbers(0..60).iter().map(padded)));
}
