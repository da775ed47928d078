//! A bad request gets a status that names its fault, and other streams go on.

use spanmq_api::{
    Error, Reason,
    v1::{
        Batch, HeaderValue, Message, OpenProducer, ProduceRequest, PublishRequest, Subscribe,
        broker_client::BrokerClient,
    },
};
use tonic::{Code, Status, transport::Channel};

use crate::harness::{Shape, raw};

#[track_caller]
fn assert_refused(status: Status, reason: Reason, naming: &str) {
    assert_eq!(status.code(), Code::InvalidArgument, "{status}");
    let error = Error::from(status);
    assert!(error.reason() == reason && error.message().contains(naming), "{error:?}");
}

fn producing(messages: Vec<Message>) -> ProduceRequest {
    ProduceRequest { messages, ..Default::default() }
}

/// Runs `misbehave` on a connection that a producer and a consumer share, and checks after it
/// that they still work and that nothing of the bad requests was delivered.
async fn beside_good_streams(misbehave: impl AsyncFnOnce(&Channel)) {
    let network = Shape::linked("a-b").start().await;
    let channel = raw::channel(&network, "a").await;
    let mut consumer = raw::consume(&channel, "topic:t").await.unwrap();
    let good = |body| producing(vec![raw::message("topic:t", body)]);
    let mut producer = raw::produce(&channel, good("before")).await.unwrap();
    assert_eq!(consumer.next().await.deliveries[0].body, "before");
    producer.next().await;

    misbehave(&channel).await;

    producer.send(good("after"));
    assert_eq!(producer.next().await.outcomes[0].refusal, None);
    assert_eq!(consumer.next().await.deliveries[0].body, "after");
}

fn bad_messages() -> Vec<(Message, Reason, &'static str)> {
    let with_header = |name: String| Message {
        headers: [(name, HeaderValue::default())].into(),
        ..raw::message("topic:t", "")
    };
    vec![
        (raw::message("", "x"), Reason::InvalidName, "must start with"),
        (raw::message("prices", "x"), Reason::InvalidName, "\"prices\""),
        (raw::message("topic:a..b", "x"), Reason::InvalidName, "topic:a..b"),
        (raw::message("topic:a.*", "x"), Reason::InvalidName, "topic:a.*"),
        (raw::message(&format!("topic:{}", "n".repeat(256)), "x"), Reason::InvalidName, "255"),
        (raw::message("topic:t", vec![0; (3 << 20) + 1]), Reason::BodyTooLarge, "maxBodyBytes"),
        (raw::message("topic:t", vec![0; 5 << 20]), Reason::BodyTooLarge, "maxBodyBytes"),
        (with_header("spanmq-id".into()), Reason::ReservedHeader, "spanmq-id"),
        (with_header("h".repeat(1 << 16)), Reason::HeadersTooLarge, "65536"),
    ]
}

#[tokio::test]
async fn publish_refuses_a_bad_message() {
    beside_good_streams(async |channel| {
        let mut stub = BrokerClient::new(channel.clone());
        for (message, reason, naming) in bad_messages() {
            let status = stub.publish(PublishRequest { message: Some(message) }).await.unwrap_err();
            assert_refused(status, reason, naming);
        }
        let status = stub.publish(PublishRequest::default()).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
    })
    .await;
}

#[tokio::test]
async fn a_bad_message_ends_its_stream_after_the_outcomes_before_it() {
    beside_good_streams(async |channel| {
        for (message, reason, naming) in bad_messages() {
            let first = producing(vec![raw::message("topic:elsewhere", "good")]);
            let call = raw::produce(channel, first).await.unwrap();
            call.send(producing(vec![message]));
            let (responses, end) = call.rest().await;
            let outcomes: Vec<_> = responses.into_iter().flat_map(|r| r.outcomes).collect();
            assert!(matches!(&outcomes[..], [good] if !good.id.is_empty()), "{outcomes:?}");
            assert_refused(end.unwrap_err(), reason, naming);
        }
    })
    .await;
}

#[tokio::test]
async fn a_malformed_batch_ends_its_stream() {
    let batch = |first_sequence, floor, packed: &'static [u8]| Batch {
        destination: "topic:t".into(),
        transient: false,
        first_sequence,
        floor,
        packed: packed.into(),
    };
    beside_good_streams(async |channel| {
        for (producer_id, batch) in [
            (Some("empty"), batch(1, 1, b"")),
            (Some("cut short"), batch(1, 1, b"\x00\x05ab")),
            (Some("bad properties"), batch(1, 1, b"\x01\xff\x00")),
            (Some("number zero"), batch(0, 0, b"\x00\x01a")),
            (Some("floor above"), batch(1, 2, b"\x00\x01a")),
            (Some("overflow"), batch(u64::MAX, u64::MAX, b"\x00\x01a\x00\x01b")),
            (None, batch(1, 1, b"\x00\x01a")),
        ] {
            let open =
                producer_id.map(|id| OpenProducer { producer_id: id.into(), ..Default::default() });
            let request = ProduceRequest { open, batches: vec![batch], ..Default::default() };
            let end = async { raw::produce(channel, request).await?.rest().await.1 }.await;
            assert_eq!(end.map_err(|s| s.code()), Err(Code::InvalidArgument), "{producer_id:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn consume_refuses_a_bad_pattern() {
    beside_good_streams(async |channel| {
        for pattern in ["", "prices.*", "topic:>.a", "topic:a*", "topic:a b"] {
            let status = raw::consume(channel, pattern).await.err().expect(pattern);
            assert_refused(status, Reason::InvalidPattern, &format!("{pattern:?}"));
        }
    })
    .await;
}

#[tokio::test]
async fn a_bad_selector_is_refused_with_its_position() {
    beside_good_streams(async |channel| {
        for destination in ["queue:q", "topic:t"] {
            let (destination, selector) = (destination.into(), "n > 1 AND ) = 2".into());
            let subscribe = Subscribe { destination, selector, ..Default::default() };
            let status = raw::subscribe(channel, subscribe).await.err().unwrap();
            assert_refused(status, Reason::InvalidSelector, "position 11");
        }
    })
    .await;
}

#[tokio::test]
async fn bytes_that_are_no_request_end_a_stream_after_the_outcomes_before_them() {
    /// A request of `Produce`, whose messages can be any bytes.
    #[derive(prost::Message)]
    struct Unchecked {
        #[prost(bytes = "vec", repeated, tag = "2")]
        messages: Vec<Vec<u8>>,
    }
    let network = Shape::single().start().await;
    let good = prost::Message::encode_to_vec(&raw::message("queue:q", "m"));
    let not_text = vec![0x0a, 1, 0xff];
    let requests =
        [&good, &good, &not_text, &good].map(|it| Unchecked { messages: vec![it.clone()] });
    let mut stub = tonic::client::Grpc::new(raw::channel(&network, "a").await);
    stub.ready().await.unwrap();
    let (path, codec) =
        ("/spanmq.v1.Broker/Produce".parse().unwrap(), tonic_prost::ProstCodec::default());
    let call =
        stub.streaming(tonic::Request::new(futures::stream::iter(requests)), path, codec).await;
    let (mut responses, mut outcomes) = (call.unwrap().into_inner(), 0);
    let status = loop {
        match responses.message().await {
            Ok(response) => {
                outcomes +=
                    Option::<spanmq_api::v1::ProduceResponse>::unwrap(response).outcomes.len()
            }
            Err(status) => break status,
        }
    };
    assert_refused(status, Reason::InvalidRequest, "malformed");
    assert_eq!((outcomes, network.size("queue:q").await), (2, (2, 0)));
}
