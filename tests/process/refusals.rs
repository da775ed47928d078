//! A message that could never be delivered, or never fit, is refused before it changes anything.

use std::time::Duration;

use bytes::BytesMut;
use serde_json::json;
use spanmq_api::{
    Error, Reason, packed,
    v1::{
        Batch, CommitRequest, Message, OpenProducer, Options, ProduceRequest, Properties,
        PublishRequest, ReceiveRequest, broker_client::BrokerClient,
    },
};
use tonic::transport::Channel;

use crate::harness::{Shape, Sidecar, in_time, raw};

/// The first refusal or status that a Produce stream of one request gets.
async fn produce(channel: &Channel, request: ProduceRequest) -> Error {
    let request = ProduceRequest { quit: Some(Default::default()), ..request };
    let (responses, end) = match raw::produce(channel, request).await {
        Ok(call) => call.rest().await,
        Err(status) => return status.into(),
    };
    let refusals = responses.into_iter().flat_map(|it| {
        let plain = it.outcomes.into_iter().map(|it| it.refusal);
        plain.chain(it.batch_outcomes.into_iter().map(|it| it.refusal)).flatten()
    });
    refusals.map(Error::from).chain(end.err().map(Error::from)).next().expect("it was confirmed")
}

/// Sends a message in each way that there is, and expects the same refusal.
async fn assert_refused(channel: &Channel, message: Message, reason: Reason, cause: &str) {
    let mut stub = BrokerClient::new(channel.clone());
    let mut packed = BytesMut::new();
    let properties = Properties { options: message.options.clone(), ..Default::default() };
    packed::push(&mut packed, &properties, &message.body);
    let (destination, packed) = (message.destination.clone(), packed.freeze());
    let numbered = ProduceRequest {
        open: Some(OpenProducer {
            producer_id: fastrand::u64(..).to_string(),
            ..Default::default()
        }),
        batches: vec![Batch { destination, transient: false, first_sequence: 1, floor: 1, packed }],
        ..Default::default()
    };
    let messages = vec![raw::message("queue:beside", "output"), message.clone()];
    let publish = PublishRequest { message: Some(message.clone()) };
    let errors = [
        in_time("a refusal", stub.publish(publish)).await.unwrap_err().into(),
        stub.commit(CommitRequest { messages, ..Default::default() }).await.unwrap_err().into(),
        produce(channel, ProduceRequest { messages: vec![message], ..Default::default() }).await,
        produce(channel, numbered).await,
    ];
    for error in errors {
        assert!(error.reason() == reason && error.message().contains(cause), "{error:?}");
    }
}

#[tokio::test]
async fn what_can_never_fit_is_refused_and_displaces_nothing() {
    let rules = json!([
        {"match": "queue:drops", "maxBytes": "1Ki", "whenFull": "DropOldest"},
        {"match": "topic:drops", "maxBytes": "1Ki", "whenFull": "DropOldest"},
        {"match": "queue:far", "maxBytes": "1Ki", "whenFull": "DropOldest", "home": "c"},
        {"match": "queue:blocks", "maxBytes": "1Ki"},
    ]);
    let brokers =
        json!([{"name": "a", "storeAndForward": {"enabled": true}}, {"name": "b"}, {"name": "c"}]);
    let network = Shape::chain().with("brokers", brokers).rules(rules).start().await;
    let (forwarding, direct) =
        (raw::channel(&network, "a").await, raw::channel(&network, "b").await);
    let _durable = network
        .subscribe("b", spanmq_client::Subscription::new("topic:drops").durable("d").prefetch(0))
        .await;
    let mut stub = BrokerClient::new(direct.clone());
    network.fill("b", "queue:in", 0..1).await;
    let request = ReceiveRequest { destination: "queue:in".into(), ..Default::default() };
    let tokens = vec![stub.receive(request).await.unwrap().into_inner().deliveries.remove(0).token];

    for destination in ["queue:drops", "topic:drops", "queue:far", "queue:blocks"] {
        network.fill("b", destination, 0..5).await;
        let large = raw::message(destination, vec![0; 2_000]);
        for channel in [&direct, &forwarding]
            .into_iter()
            .take(if destination.starts_with("queue") { 2 } else { 1 })
        {
            assert_refused(channel, large.clone(), Reason::DestinationFull, "can never fit").await;
        }
        // Each of these would fit, but a commit is stored whole.
        let messages = vec![raw::message(destination, vec![0; 600]); 2];
        let commit = CommitRequest { tokens: tokens.clone(), messages, ..Default::default() };
        let error = Error::from(stub.commit(commit).await.unwrap_err());
        assert!(error.message().contains("a commit of 1206 bytes can never fit"), "{error}");
        assert_eq!(network.size(destination).await, (5, 0), "{destination}");
    }
    assert_eq!(
        [network.size("queue:in").await, network.size("queue:beside").await],
        [(0, 1), (0, 0)]
    );
}

#[tokio::test]
async fn a_message_that_would_expire_before_it_is_due_is_refused() {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let timed = |ttl, delay| {
        let [ttl, delay] = [ttl, delay].map(|seconds| Duration::from_secs(seconds).try_into().ok());
        Message {
            options: Some(Options { ttl, delay, ..Default::default() }),
            ..raw::message("queue:q", "m")
        }
    };
    for channel in [raw::channel(&network, "a").await, sidecar.channel().await] {
        for message in [timed(500, 600), timed(600, 600)] {
            assert_refused(&channel, message, Reason::InvalidRequest, "expire before it is due")
                .await;
        }
        // A time to live of zero is none.
        for message in [timed(601, 600), timed(0, 600)].map(Some) {
            BrokerClient::new(channel.clone()).publish(PublishRequest { message }).await.unwrap();
        }
    }
    let exit = network.spanmq("a", "pub queue:q m --ttl 1s --delay 2s").exit().await;
    exit.assert_failed(1, "expire before it is due");
    assert_eq!(network.size("").await, (4, 0));
}
