//! A generated stub is told which of its messages were duplicates, and when it reuses a commit ID.

use bytes::BytesMut;
use serde_json::json;
use spanmq_api::{
    Error, Reason, packed,
    v1::{
        Batch, CommitRequest, CommitResponse, Message, OpenProducer, Options, ProduceRequest,
        Properties, PublishRequest, ReceiveRequest, broker_client::BrokerClient,
    },
};

use crate::harness::{Network, Shape, eventually, raw, take};

/// Its idempotency key is the first letter of its body.
fn keyed(destination: &str, body: &str) -> Message {
    let options = Some(Options { idempotency_key: body[..1].into(), ..Default::default() });
    Message { options, ..raw::message(destination, body) }
}

async fn is_duplicate(network: &Network, broker: &str, message: Message) -> bool {
    let mut stub = BrokerClient::new(raw::channel(network, broker).await);
    stub.publish(PublishRequest { message: Some(message) }).await.unwrap().into_inner().duplicate
}

async fn commit(
    network: &Network,
    broker: &str,
    request: &CommitRequest,
) -> Result<CommitResponse, Reason> {
    let answer =
        BrokerClient::new(raw::channel(network, broker).await).commit(request.clone()).await;
    answer.map(|it| it.into_inner()).map_err(|status| Error::from(status).reason())
}

#[tokio::test]
async fn publish_and_produce_say_which_messages_were_duplicates() {
    let network = Shape::chain().start().await;
    let channel = raw::channel(&network, "a").await;
    let mut live = network.subscribe("c", "topic:t").await;
    let durable = spanmq_client::Subscription::new("topic:t").durable("d");
    let (durable, queue) =
        (network.subscribe("c", durable).await, network.subscribe("c", "queue:q").await);
    for (destination, mut stored) in [("queue:q", queue), ("topic:t", durable)] {
        assert!(!is_duplicate(&network, "a", keyed(destination, "a1")).await);
        assert!(is_duplicate(&network, "c", keyed(destination, "a2")).await);

        let messages = ["b1", "a3", "b2", "c1"].map(|body| keyed(destination, body)).into();
        let request =
            ProduceRequest { messages, quit: Some(Default::default()), ..Default::default() };
        let (responses, _) = raw::produce(&channel, request).await.unwrap().rest().await;
        let outcomes = responses.iter().flat_map(|it| &it.outcomes);
        let told: Vec<_> = outcomes.map(|it| (it.refusal.is_some(), it.duplicate)).collect();
        assert_eq!(told, [false, true, true, false].map(|duplicate| (false, duplicate)));
        assert_eq!(take(&mut stored, 3).await, ["a1", "b1", "c1"]);
    }
    assert_eq!(take(&mut live, 3).await, ["a1", "b1", "c1"]);
}

#[tokio::test]
async fn a_resent_batch_gets_the_same_outcomes_through_another_broker_and_after_a_crash() {
    let network = Shape::chain().start().await;
    let send = async |broker| {
        let batches =
            [(1, ["a1", "a2", "b1"]), (4, ["b2", "a3", "c1"])].map(|(first_sequence, bodies)| {
                let mut packed = BytesMut::new();
                for Message { options, body, .. } in bodies.map(|body| keyed("", body)) {
                    packed::push(&mut packed, &Properties { options, ..Default::default() }, &body);
                }
                let (destination, packed) = ("queue:q".into(), packed.freeze());
                Batch { destination, transient: false, first_sequence, floor: 1, packed }
            });
        let request = ProduceRequest {
            open: Some(OpenProducer { producer_id: "p".into(), ..Default::default() }),
            batches: batches.into(),
            quit: Some(Default::default()),
            ..Default::default()
        };
        let call = raw::produce(&raw::channel(&network, broker).await, request).await;
        let (responses, _) = call.unwrap().rest().await;
        let outcomes = responses.iter().flat_map(|it| &it.batch_outcomes);
        outcomes.flat_map(|it| vec![it.duplicate; it.count as usize]).collect::<Vec<_>>()
    };
    let expected = [false, true, false, true, true, false];
    assert_eq!(send("a").await, expected);
    assert_eq!(send("c").await, expected);
    network.crash("b").await;
    assert_eq!(send("a").await, expected);
    assert_eq!(network.size("queue:q").await, (3, 0));
}

#[tokio::test]
async fn a_commit_names_its_duplicates_and_its_id_is_good_for_one_request() {
    let network = Shape::chain().rules(json!([{"match": "queue:far", "home": "c"}])).start().await;
    network.fill("a", "queue:in", 0..2).await;
    assert!(!is_duplicate(&network, "a", keyed("queue:out", "a1")).await);
    let mut stub = BrokerClient::new(raw::channel(&network, "a").await);
    let mut receive = async || {
        let request = ReceiveRequest { destination: "queue:in".into(), ..Default::default() };
        vec![stub.receive(request).await.unwrap().into_inner().deliveries.remove(0).token]
    };
    let outputs =
        [("queue:out", "a2"), ("queue:far", "f1"), ("queue:out", "b1"), ("queue:far", "f2")];
    let messages = outputs.map(|(destination, body)| keyed(destination, body)).into();
    let first =
        CommitRequest { id: "job".into(), tokens: receive().await, messages, ..Default::default() };
    let response = commit(&network, "a", &first).await.unwrap();
    assert_eq!(response.duplicates, [true, false, false, true]);

    let other_tokens = CommitRequest { tokens: receive().await, ..first.clone() };
    let other_body = CommitRequest { messages: vec![keyed("queue:out", "z1")], ..first.clone() };
    for _ in 0..2 {
        for other in [&other_tokens, &other_body] {
            assert_eq!(commit(&network, "c", other).await, Err(Reason::CommitConflict));
        }
        assert_eq!(commit(&network, "c", &first).await.as_ref(), Ok(&response));
        network.crash("b").await;
    }
    eventually((1, 0), async || network.size("queue:far").await).await;
    assert_eq!([network.size("queue:in").await, network.size("queue:out").await], [(1, 0), (2, 0)]);
}

#[tokio::test]
async fn a_commit_id_that_comes_again_for_another_home_is_refused_or_gives_other_ids() {
    let network = Shape::chain().rules(json!([{"match": "queue:far", "home": "c"}])).start().await;
    let request = |destinations: &[&str]| CommitRequest {
        id: "job".into(),
        messages: destinations.iter().map(|to| raw::message(to, "x")).collect(),
        ..Default::default()
    };
    // A commit with no tokens is done at the home of its first destination by name.
    let (near, far) = (request(&["queue:near"]), request(&["queue:near", "queue:far"]));
    let first = commit(&network, "a", &near).await.unwrap();
    assert_eq!(commit(&network, "a", &far).await, Err(Reason::CommitConflict));
    assert_eq!(commit(&network, "a", &near).await.as_ref(), Ok(&first));
    assert_eq!(network.size("queue:near").await, (1, 0));

    // Neither this broker nor this home has seen the ID.
    let second = commit(&network, "c", &far).await.unwrap();
    assert_ne!(second.ids[0], first.ids[0]);
    eventually((2, 0), async || network.size("queue:near").await).await;
    // Each has been done, so a broker that knows only the other must not say that it has not.
    assert_eq!(commit(&network, "c", &near).await, Ok(first));
    assert_eq!(commit(&network, "a", &far).await, Ok(second));
}

#[tokio::test]
async fn the_id_of_a_commit_that_failed_is_taken_for_other_homes_too() {
    let rules =
        json!([{"match": "queue:far", "home": "c"}, {"match": "queue:tiny", "maxBytes": "1"}]);
    let network = Shape::chain().rules(rules).start().await;
    let [tiny, far] = ["queue:tiny", "queue:far"].map(|to| CommitRequest {
        id: "job".into(),
        messages: vec![raw::message(to, "too large")],
        ..Default::default()
    });
    for _ in 0..2 {
        assert_eq!(commit(&network, "a", &tiny).await, Err(Reason::DestinationFull));
        assert_eq!(commit(&network, "a", &far).await, Err(Reason::CommitConflict));
    }
}

#[tokio::test]
async fn an_outbox_knows_the_keys_that_it_has_taken() {
    let brokers = json!([{"name": "a", "storeAndForward": {"enabled": true}}, {"name": "b"}]);
    let shape = Shape::linked("a-b").with("brokers", brokers).with("defaultHome", "b".into());
    let network = shape.start().await;
    assert!(!is_duplicate(&network, "b", keyed("queue:q", "h1")).await);
    let frozen = network.freeze("b");
    // Only the home knows of the first key, and drops the second message with it later.
    for (body, expected) in [("h2", false), ("a1", false), ("a2", true), ("z1", false)] {
        assert_eq!(is_duplicate(&network, "a", keyed("queue:q", body)).await, expected, "{body}");
    }
    drop(frozen);
    assert_eq!(take(&mut network.subscribe("b", "queue:q").await, 3).await, ["h1", "a1", "z1"]);
}
