//! A sidecar with nothing failing: one copy comes down, and the whole API works through it.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};
use spanmq_api::{
    Error,
    v1::{self, ProduceRequest, PublishRequest, Subscribe},
};
use spanmq_client::{Message, Reason, Subscription};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::harness::{
    Network, Shape, Sidecar, closed_port, eventually, in_time, message, numbers, raw, spanmq, take,
    text,
};

fn publication(destination: &str, body: &str) -> PublishRequest {
    PublishRequest { message: Some(raw::message(destination, body)) }
}

#[tokio::test]
async fn a_hub_sends_one_copy_to_each_sidecar() {
    for transient in [false, true] {
        let network = Shape::single().start().await;
        let [a, c, d] =
            join_all([(); 3].map(|()| Sidecar::of(&network, "a"))).await.try_into().ok().unwrap();
        let mut subscribers = Vec::new();
        for sidecar in [&c, &c, &d, &d] {
            subscribers.push(raw::consume(&sidecar.channel().await, "topic:t").await.unwrap());
        }
        for round in 1..=2 {
            let message = Some(v1::Message { transient, ..raw::message("topic:t", "once") });
            let id =
                a.stub().await.publish(PublishRequest { message }).await.unwrap().into_inner().id;
            for subscriber in &mut subscribers {
                let ids: Vec<_> =
                    subscriber.next().await.deliveries.into_iter().map(|it| it.id).collect();
                assert_eq!(ids, std::slice::from_ref(&id));
            }
            assert_eq!(network.counter("enqueue").await, [round]);
            assert_eq!(network.counter("dispatch").await, [2 * round]);
        }
        assert_eq!(network.counter("duplicates").await, [0]);
    }
}

#[tokio::test]
async fn overlapping_patterns_and_selectors_share_one_copy_and_take_nothing_else() {
    let network = Shape::linked("a-b").with("defaultHome", "a".into()).start().await;
    let sidecar = Sidecar::of(&network, "b").await;
    let client = sidecar.client().await;
    let mut subscribers = Vec::new();
    for (pattern, selector, expected) in [
        ("topic:a.*", "", "a.b0 a.b1 a.b2 a.c0 a.c1 a.c2"),
        ("topic:*.b", "", "a.b0 a.b1 a.b2 c.b0 c.b1 c.b2"),
        ("topic:a.b", "", "a.b0 a.b1 a.b2"),
        ("topic:>", "n = 1", "a.b1 a.c1 c.b1 c.c1"),
        ("topic:c.>", "n >= 1", "c.b1 c.b2 c.c1 c.c2"),
    ] {
        let consumer = client.subscribe(Subscription::new(pattern).selector(selector)).await;
        subscribers.push((consumer.unwrap(), expected));
    }
    let producer = network.producer("a").await;
    for round in 1..=2 {
        for name in ["a.b", "a.c", "c.b", "c.c"] {
            for n in 0..3 {
                let (topic, body) = (format!("topic:{name}"), format!("{name}{n}"));
                producer.send(Message::new(&topic, &body).header("n", n)).await.unwrap();
            }
            producer.flush().await.unwrap();
        }
        for (consumer, expected) in &mut subscribers {
            assert_eq!(take(consumer, expected.split(' ').count()).await.join(" "), *expected);
        }
        // Nobody wants c.c0.
        assert_eq!(network.counter("dispatch").await, [11 * round, 11 * round]);
    }
}

#[tokio::test]
async fn p5_holds_for_each_subscriber_while_others_come_and_go() {
    let network = Shape::linked("a-b").start().await;
    let sidecar = Sidecar::of(&network, "b").await;
    let (client, producer) = (sidecar.client().await, network.producer("a").await);
    let mut steady = client.subscribe("topic:t.x").await.unwrap();
    let (sent, is_done) = (Cell::new(0), Cell::new(false));
    let publish = async {
        while !is_done.get() {
            let number = sent.replace(sent.get() + 1);
            let body = number.to_string();
            producer
                .publish(Message::new("topic:t.x", &body).header("n", number).transient(true))
                .await
                .unwrap();
        }
    };
    let visit = async |round: usize| {
        let pattern = ["topic:t.*", "topic:*.x", "topic:>", "topic:t.x"][round % 4];
        let (selector, step) = [("", 1), ("n - n / 2 * 2 = 0", 2), ("n >= 0", 1)][round % 3];
        let mut consumer =
            client.subscribe(Subscription::new(pattern).selector(selector)).await.unwrap();
        let next: i64 = sent.get();
        let got: Vec<i64> =
            take(&mut consumer, 5).await.iter().map(|it| it.parse().unwrap()).collect();
        assert!(got[0] < next + step, "{got:?} began after {next}");
        assert!(got.windows(2).all(|pair| pair[1] == pair[0] + step), "{got:?}");
    };
    let come_and_go = async {
        stream::iter(0..300).for_each_concurrent(4, visit).await;
        is_done.set(true);
    };
    tokio::join!(publish, come_and_go);
    assert_eq!(take(&mut steady, sent.get() as usize).await, numbers(0..sent.get() as u32));
    assert_eq!(network.counter("dispatch").await[1], sent.get() as u64);
    eventually(1, async || network.counter("consumers").await[1]).await;
}

#[tokio::test]
async fn two_hundred_sidecars_on_one_broker_each_get_one_copy() {
    const SIDECARS: usize = 200;
    let network = Shape::single().start().await;
    let start = async |_| {
        let sidecar = Sidecar::of(&network, "a").await;
        let client = sidecar.client().await;
        let both = [
            client.subscribe("topic:t.*").await.unwrap(),
            client.subscribe("topic:*.x").await.unwrap(),
        ];
        (sidecar, both)
    };
    let mut pods: Vec<_> = stream::iter(0..SIDECARS).map(start).buffered(4).collect().await;
    for range in [0..50, 50..51] {
        network.fill("a", "topic:t.x", range.clone()).await;
        for consumer in pods.iter_mut().flat_map(|(_, both)| both) {
            assert_eq!(take(consumer, range.len()).await, numbers(range.clone()));
        }
    }
    assert_eq!(network.counter("dispatch").await, [51 * SIDECARS as u64]);
}

#[tokio::test]
async fn the_rust_client_has_every_feature_through_a_sidecar() {
    let network = Shape::chain()
        .rules(json!([{"match": "queue:>", "redelivery": {"delay": "10ms"}}]))
        .start()
        .await;
    let sidecar = Sidecar::of(&network, "a").await;
    let client = sidecar.client().await;
    let producer = client.producer().await.unwrap();

    let mut durable = client.subscribe(Subscription::new("topic:t").durable("d")).await.unwrap();
    let mut pulling =
        client.subscribe(Subscription::new("topic:t").prefetch(0).confirm(true)).await.unwrap();
    assert!(pulling.try_receive().await.unwrap().is_none());
    let large = vec![7; 3 << 20];
    let id = producer.publish(Message::new("topic:t", &large).header("k", "v")).await.unwrap();
    for consumer in [&mut durable, &mut pulling] {
        let delivery = message(consumer).await;
        assert_eq!(
            (delivery.id(), delivery.body() == large, delivery.headers().len()),
            (id, true, 1)
        );
        delivery.ack().await.unwrap();
    }

    producer.publish(Message::new("queue:q", "job")).await.unwrap();
    let mut worker = client.transacted("queue:q").await.unwrap();
    worker.receive().await.unwrap();
    worker.rollback();
    assert_eq!(worker.receive().await.unwrap().delivery_count(), 2);
    worker.publish(Message::new("queue:done", "result")).unwrap();
    let ids = worker.commit().await.unwrap();
    assert!(worker.try_receive().await.unwrap().is_none());
    assert_eq!(
        [client.queue("queue:done").browse("").next().await.unwrap().unwrap().id()],
        ids[..]
    );
    assert_eq!(client.queue("queue:done").purge().await, Ok(1));

    let mut server = client.subscribe("queue:asks").await.unwrap();
    let serve = async {
        let request = message(&mut server).await;
        producer.publish(request.reply("pong").unwrap()).await.unwrap();
        request.ack().await.unwrap();
    };
    let (reply, ()) = tokio::join!(client.request(Message::new("queue:asks", "ping")), serve);
    assert_eq!(text(reply.unwrap()), "pong");

    // What the application never saw goes back unmarked.
    network.fill("c", "queue:many", 0..100).await;
    for number in 0..10 {
        let mut consumer =
            client.subscribe(Subscription::new("queue:many").prefetch(100)).await.unwrap();
        let first = message(&mut consumer).await;
        first.extend().await.unwrap();
        assert_eq!((first.is_redelivered(), text(first.clone())), (false, number.to_string()));
        first.ack();
        consumer.close().await.unwrap();
    }
    assert_eq!(network.size("queue:>").await, (90, 0));
    assert_eq!(sidecar.spanmq("stats -o json").exit().await.json(), network.json("stats").await);
}

async fn listed(network: &Network) -> Vec<Value> {
    let clients = network.json("clients").await;
    ["producers", "consumers"]
        .iter()
        .flat_map(|role| clients[role].as_array().unwrap().clone())
        .collect()
}

#[tokio::test]
async fn each_client_is_listed_with_its_pod_and_can_be_told_to_quit() {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::start(&format!("-s {} --pod shop/till-0", network.address("a"))).await;
    let (channel, client) = (sidecar.channel().await, sidecar.client().await);
    let mut stays = client.subscribe("topic:*").await.unwrap();
    let numbering = client.producer().await.unwrap();
    let live = raw::consume(&channel, "topic:t").await.unwrap();
    let stored = raw::consume(&channel, "queue:q").await.unwrap();
    let messages = vec![raw::message("topic:p", "first")];
    let mut plain =
        raw::produce(&channel, ProduceRequest { messages, ..Default::default() }).await.unwrap();
    plain.next().await;

    let clients = listed(&network).await;
    assert_eq!(clients.iter().map(|it| &it["pod"]).collect::<Vec<_>>(), [&json!("shop/till-0"); 5]);
    let connections: BTreeSet<_> = clients.iter().map(|it| it["address"].as_str()).collect();
    assert_eq!(connections.len(), 1);
    assert!(sidecar.spanmq("clients").exit().await.text().contains("shop/till-0"));

    for client in clients.iter().filter(|it| it["destination"] != "topic:*") {
        let id = client["id"].as_str().unwrap();
        sidecar.spanmq(&format!("clients quit {id}")).exit().await.text();
    }
    assert_eq!(in_time("quit", numbering.ended()).await.reason(), Reason::Quit);
    let (responses, end) = plain.rest().await;
    let mut quits = vec![(responses[0].quit.clone(), end.is_ok())];
    for consumer in [live, stored] {
        let (responses, end) = consumer.rest().await;
        quits.push((responses[0].quit.clone(), end.is_ok()));
    }
    let quit = Some(v1::Quit { reason: "an administrator disconnected this client".into() });
    assert_eq!(quits, vec![(quit, true); 3]);

    network.fill("a", "topic:t", 0..1).await;
    assert_eq!(take(&mut stays, 2).await, ["first", "0"]);
    let left = listed(&network).await;
    assert_eq!((left.len(), &left[0]["messages"]), (1, &json!(2)));
}

#[tokio::test]
async fn a_bad_request_ends_its_own_stream_and_no_other() {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let channel = sidecar.channel().await;
    let mut bystander = sidecar.client().await.subscribe("topic:t").await.unwrap();
    let to =
        |destination: &str| Subscribe { destination: destination.into(), ..Default::default() };
    for (subscribe, reason) in [
        (to("topic:a..b"), Reason::InvalidPattern),
        (Subscribe { selector: "a =".into(), ..to("topic:t") }, Reason::InvalidSelector),
        (Subscribe { selector: "a =".into(), ..to("queue:q") }, Reason::InvalidSelector),
        (Subscribe { exclusive: true, ..to("topic:t") }, Reason::InvalidRequest),
        (Subscribe { name: "n".repeat(256), ..to("topic:t") }, Reason::InvalidName),
        (Subscribe { merged: true, ..to("") }, Reason::Unsupported),
    ] {
        let refusal = raw::subscribe(&channel, subscribe).await.err().unwrap();
        assert_eq!(Error::from(refusal).reason(), reason);
    }

    let delayed =
        Some(v1::Options { delay: Duration::from_secs(1).try_into().ok(), ..Default::default() });
    for (bad, reason) in [
        (raw::message("t", ""), Reason::InvalidName),
        (raw::message("topic:t", vec![0; (3 << 20) + 1]), Reason::BodyTooLarge),
        (
            v1::Message { transient: true, options: delayed, ..raw::message("topic:t", "") },
            Reason::InvalidRequest,
        ),
    ] {
        let unary =
            sidecar.stub().await.publish(PublishRequest { message: Some(bad.clone()) }).await;
        assert_eq!(Error::from(unary.unwrap_err()).reason(), reason);
        let messages =
            vec![raw::message("topic:t", "before"), bad, raw::message("topic:t", "after")];
        let producer = raw::produce(&channel, ProduceRequest { messages, ..Default::default() });
        let (responses, end) = producer.await.unwrap().rest().await;
        assert_eq!(responses.iter().map(|it| it.outcomes.len()).sum::<usize>(), 1);
        assert_eq!(Error::from(end.unwrap_err()).reason(), reason);
    }
    sidecar.stub().await.publish(publication("topic:t", "last")).await.unwrap();
    assert_eq!(take(&mut bystander, 4).await, ["before", "before", "before", "last"]);
}

fn join(member: u64, destination: &str) -> v1::ConsumeRequest {
    let join = Some(Subscribe { destination: destination.into(), ..Default::default() });
    let members = vec![v1::MemberChange { member, join, ..Default::default() }];
    v1::ConsumeRequest { members, ..Default::default() }
}

#[tokio::test]
async fn the_merged_streams_of_a_connection_share_one_limit_of_members() {
    let network = Shape::single().start().await;
    let channel = raw::channel(&network, "a").await;
    let merged = || raw::subscribe(&channel, Subscribe { merged: true, ..Default::default() });
    let (mut full, mut other) = (merged().await.unwrap(), merged().await.unwrap());
    (0..10_000).for_each(|member| full.send(join(member, "topic:t")));
    for _ in 0..10_000 {
        assert!(full.next().await.notice.unwrap().subscribed.is_some());
    }
    other.send(join(1, "topic:t"));
    assert_eq!(other.next().await.notice.unwrap().refusal.unwrap().reason, "LIMIT_REACHED");

    drop(full);
    eventually(vec![0], async || network.counter("consumers").await).await;
    other.send(join(2, "topic:t"));
    assert!(other.next().await.notice.unwrap().subscribed.is_some());
}

#[tokio::test]
async fn a_producer_whose_id_a_newer_one_takes_is_told_so() {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let channel = sidecar.channel().await;
    let open = async || {
        let open = Some(v1::OpenProducer { producer_id: "same".into(), ..Default::default() });
        let first = ProduceRequest { open, ..Default::default() };
        let mut call = raw::produce(&channel, first).await.unwrap();
        assert!(call.next().await.opened.is_some());
        call
    };
    let (older, _newer) = (open().await, open().await);
    let error = Error::from(older.rest().await.1.unwrap_err());
    assert_eq!(error, Error::new(Reason::Unavailable, "a newer stream has this producer_id"));
}

#[tokio::test]
async fn a_broker_refuses_a_bad_member_alone_and_a_misused_stream_whole() {
    let network = Shape::single().start().await;
    let channel = raw::channel(&network, "a").await;
    let merged = Subscribe { merged: true, ..Default::default() };
    let mut merged = raw::subscribe(&channel, merged).await.unwrap();
    for (destination, reason) in [("queue:q", "INVALID_REQUEST"), ("t", "INVALID_PATTERN")] {
        merged.send(join(1, destination));
        assert_eq!(merged.next().await.notice.unwrap().refusal.unwrap().reason, reason);
    }
    merged.send(join(2, "topic:t"));
    assert!(merged.next().await.notice.unwrap().subscribed.is_some());

    for stream in [merged, raw::consume(&channel, "topic:t").await.unwrap()] {
        stream.send(join(2, "topic:t"));
        let end = stream.rest().await.1;
        assert_eq!(Error::from(end.unwrap_err()).reason(), Reason::InvalidRequest);
    }
    assert_eq!(network.counter("consumers").await, [0]);
}

#[tokio::test]
async fn it_listens_with_no_broker_and_confirms_nothing() {
    let (_socket, nobody) = closed_port();
    let sidecar = Sidecar::start(&format!("-s {nobody}")).await;
    let health =
        HealthClient::new(sidecar.channel().await).check(HealthCheckRequest::default()).await;
    assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);

    let mut request = tonic::Request::new(publication("queue:q", "x"));
    request.set_timeout(Duration::from_secs(2));
    let refusal = sidecar.stub().await.publish(request).await.unwrap_err();
    assert!(
        matches!(refusal.code(), tonic::Code::DeadlineExceeded | tonic::Code::Cancelled),
        "{refusal}"
    );

    let mut admin = v1::admin_client::AdminClient::new(sidecar.channel().await);
    let error = Error::from(admin.purge_queue(v1::PurgeQueueRequest::default()).await.unwrap_err());
    assert!(
        error.reason() == Reason::Unavailable && error.message().contains("refused"),
        "{error}"
    );
}

#[tokio::test]
async fn bad_flags_are_refused_with_their_cause() {
    let (_socket, nobody) = closed_port();
    let taken = Sidecar::start(&format!("-s {nobody}")).await;
    for (flags, code, saying) in [
        ("-s broker --listen 127.0.0.1:0".to_owned(), 2, "must be HOST:PORT"),
        (format!("-s {nobody} --listen 0.0.0.0:0"), 2, "loopback only"),
        (format!("-s {nobody} --listen 127.0.0.1"), 2, "cannot listen on"),
        (format!("-s {nobody} --listen {nobody}"), 2, "its upstream too"),
        (format!("-s {nobody} --listen {}", taken.address), 1, "choose another with --listen"),
    ] {
        spanmq("", &format!("sidecar {flags}")).exit().await.assert_failed(code, saying);
    }
}

#[tokio::test]
async fn its_startup_probe_needs_its_listener_and_no_broker() {
    let (_socket, nobody) = closed_port();
    let sidecar = Sidecar::start(&format!("-s {nobody}")).await;
    assert_eq!(spanmq("", &format!("probe {}", sidecar.address)).exit().await.text(), "");
    spanmq("", &format!("probe {nobody}")).exit().await.assert_failed(1, "nothing listens on");
}
