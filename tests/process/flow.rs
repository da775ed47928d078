//! Back-pressure, slow subscribers and large messages.

use std::cell::Cell;

use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde_json::json;
use spanmq_api::limits::MAX_STREAMS;
use spanmq_client::{Event, GapReason, HeaderValue, Message, Reason};

use crate::harness::{PATIENCE, Shape, event, in_time, message};

fn slow_after(duration: &str) -> Shape {
    let rule = json!([{"match": "topic:>", "slowAfter": duration}]);
    Shape::linked("a-b b-c").with("destinations", rule)
}

fn numbered(number: u32) -> Vec<u8> {
    let mut body = vec![0; 32 << 10];
    body[..4].copy_from_slice(&number.to_le_bytes());
    body
}

fn number(body: &[u8]) -> u32 {
    u32::from_le_bytes(*body.first_chunk().unwrap())
}

#[tokio::test]
async fn a_subscriber_that_stops_reading_is_shed_with_a_gap_and_slows_nobody() {
    // 64 MiB: more than all the buffers on the way hold.
    const COUNT: u32 = 2048;
    let network = slow_after("1s").start().await;
    let client = network.client("c").await;
    let mut stalled = client.subscribe("topic:flood").await.unwrap();
    let mut steady = client.subscribe("topic:other").await.unwrap();
    let producer = network.producer("a").await;

    for n in 0..COUNT {
        producer.send(Message::new("topic:flood", &numbered(n)).transient(true)).await.unwrap();
        if n % 128 == 0 {
            let id = producer.publish(Message::new("topic:other", "x")).await.unwrap();
            assert_eq!(message(&mut steady).await.id(), id);
        }
    }
    producer.flush().await.unwrap();

    let mut read = 0;
    let gap = loop {
        match event(&mut stalled).await {
            Event::Message(delivery) => assert_eq!(number(delivery.body()), read, "a silent hole"),
            Event::Gap(gap) => break gap,
            other => panic!("{other:?}"),
        }
        read += 1;
    };
    assert_eq!(gap.reason, GapReason::Slow);
    assert!(read < COUNT);

    // Once it has caught up it gets messages again.
    in_time("the subscriber to catch up", async {
        loop {
            let id = producer.publish(Message::new("topic:flood", "after")).await.unwrap();
            while let Some(event) = stalled.buffered() {
                if matches!(event, Event::Message(delivery) if delivery.body() == b"after") {
                    return id;
                }
            }
        }
    })
    .await;
}

#[tokio::test]
async fn until_it_is_shed_a_slow_subscriber_holds_back_its_own_topic_only() {
    const COUNT: u32 = 2048;
    for transient in [true, false] {
        let network = slow_after("10m").start().await;
        let client = network.client("c").await;
        let mut slow = client.subscribe("topic:flood").await.unwrap();
        let mut steady = client.subscribe("topic:other").await.unwrap();
        let producer = network.producer("a").await;

        let sent = Cell::new(0);
        let flood = async {
            for n in 0..COUNT {
                let body = numbered(n);
                producer.send(Message::new("topic:flood", &body).transient(transient)).await?;
                sent.set(n + 1);
            }
            producer.flush().await
        };
        let others = async {
            // The same producer, connections and bridges carry another topic, many times over,
            // while the flood does not move.
            let mut rounds_held = 0;
            while rounds_held < 100 {
                let before = sent.get();
                let other = Message::new("topic:other", "x").transient(transient);
                let id = producer.publish(other).await.unwrap();
                assert_eq!(message(&mut steady).await.id(), id);
                rounds_held = if sent.get() == before { rounds_held + 1 } else { 0 };
            }
            assert!(sent.get() < COUNT, "the flood was never held back");
            for n in 0..COUNT {
                assert_eq!(number(message(&mut slow).await.body()), n);
            }
        };
        tokio::join!(flood, others).0.unwrap();
    }
}

#[tokio::test]
async fn bodies_up_to_the_limit_cross_the_network_whole_and_in_order() {
    const LIMIT: usize = 20 << 20;
    let shape = slow_after("10m").with("limits", json!({"maxBodyBytes": "20Mi"}));
    let network = shape.start().await;
    let mut consumer = network.subscribe("c", "topic:t").await;
    let producer = network.producer("a").await;
    let mut noise = vec![0; LIMIT + 1];
    fastrand::Rng::with_seed(1).fill(&mut noise);

    for transient in [false, true] {
        let sizes = [0, 1, LIMIT, 5, 64 << 10, (3 << 20) + 1, 0];
        let send = async {
            for size in sizes {
                let message = Message::new("topic:t", &noise[..size]).transient(transient);
                producer.send(message).await.unwrap();
                let refused = producer.send(Message::new("topic:t", &noise)).await.unwrap_err();
                assert_eq!(refused.reason(), Reason::BodyTooLarge);
            }
            producer.flush().await.unwrap();
        };
        let receive = async {
            for size in sizes {
                assert!(message(&mut consumer).await.body() == &noise[..size], "{size} bytes");
            }
        };
        tokio::join!(send, receive);
    }
}

#[tokio::test]
async fn a_message_keeps_its_headers_and_options() {
    let network = Shape::linked("a-b").start().await;
    let mut consumer = network.subscribe("b", "topic://prices.>").await;
    let headers: [(&str, HeaderValue); 4] =
        [("flag", true.into()), ("int", (-7).into()), ("num", 0.5.into()), ("text", "é".into())];
    let plain =
        Message::new("topic://prices.gold", b"\xff").reply_to("topic:r").correlation_id("7");
    let sent = headers.iter().fold(plain, |m, (name, value)| m.header(*name, value.clone()));
    network.producer("a").await.publish(sent).await.unwrap();

    let got = message(&mut consumer).await;
    assert_eq!((got.destination(), &got.body_bytes()[..]), ("topic:prices.gold", &b"\xff"[..]));
    assert_eq!(got.headers(), headers.map(|(name, value)| (name.to_owned(), value)).into());
    assert_eq!((got.reply_to(), got.correlation_id()), (Some("topic:r".into()), Some("7".into())));
    assert_eq!((got.is_transient(), got.is_redelivered(), got.delivery_count()), (false, false, 1));
    assert!(got.published_at().elapsed().unwrap_or_default() < PATIENCE);
}

#[tokio::test]
async fn one_producer_can_use_any_number_of_destinations() {
    let network = Shape::linked("a-b").start().await;
    let mut consumer = network.subscribe("b", "topic:>").await;
    let producer = network.producer("a").await;
    // More than the client remembers, and twice over, so that it comes back to forgotten ones.
    for chunk in (0..2).flat_map(|_| (0..3000).step_by(100)) {
        for n in chunk..chunk + 100 {
            let topic = format!("topic:n.{n}");
            producer.send(Message::new(&topic, "x").transient(n % 2 == 0)).await.unwrap();
        }
        producer.flush().await.unwrap();
        let mut numbers = Vec::new();
        for _ in 0..100 {
            let delivery = message(&mut consumer).await;
            numbers.push(delivery.destination()["topic:n.".len()..].parse::<i32>().unwrap());
        }
        numbers.sort();
        assert!(numbers.into_iter().eq(chunk..chunk + 100));
    }
}

#[tokio::test]
async fn stalled_subscribers_leave_their_connection_working() {
    let rule = json!([{"match": "topic:>", "slowAfter": "100ms"}]);
    let network = Shape::single().with("destinations", rule).start().await;
    let client = network.client("a").await;
    let _stalled = try_join_all((0..50).map(|_| client.subscribe("topic:flood"))).await.unwrap();
    let mut steady = client.subscribe("topic:other").await.unwrap();
    let producer = client.producer().await.unwrap();

    // HTTP/2 limits both the number of tiny frames that lie unread, and the bytes.
    for (count, size) in [(200, 1), (100, 64 << 10)] {
        for _ in 0..count {
            producer.publish(Message::new("topic:flood", &vec![0; size])).await.unwrap();
        }
        let id = producer.publish(Message::new("topic:other", "x")).await.unwrap();
        assert_eq!(message(&mut steady).await.id(), id);
    }
}

#[tokio::test]
async fn a_stream_past_the_connections_limit_is_refused_by_name() {
    let network = Shape::single().start().await;
    let client = network.client("a").await;
    let subscribing = stream::iter(0..MAX_STREAMS).map(|_| client.subscribe("topic:t"));
    let mut open: Vec<_> = subscribing.buffer_unordered(100).try_collect().await.unwrap();

    let refused = client.subscribe("topic:t").await.unwrap_err();
    assert!(refused.reason() == Reason::LimitReached && refused.message().contains("10000"));
    open.pop().unwrap().close().await.unwrap();
    client.subscribe("topic:t").await.unwrap();
}

#[tokio::test]
async fn a_limit_that_is_lowered_fails_one_message_and_not_its_producer() {
    let network = Shape::single().start().await;
    let mut consumer = network.subscribe("a", "topic:>").await;
    let producer = network.producer("a").await;
    network.reshape(Shape::single().with("limits", json!({"maxBodyBytes": "64Ki"}))).await;

    let large = producer.send(Message::new("topic:t", &vec![0; 1 << 20])).await.unwrap();
    let small = producer.send(Message::new("topic:t", "small")).await.unwrap();
    assert_eq!(large.await.unwrap_err().reason(), Reason::BodyTooLarge);
    assert_eq!(message(&mut consumer).await.id(), small.await.unwrap());
}
