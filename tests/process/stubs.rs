//! A generated stub is enough.

use std::time::Duration;

use futures::stream;
use serde_json::json;
use spanmq_api::{
    Error, Reason,
    v1::{
        AckRequest, CommitRequest, ConsumeRequest, NackRequest, ProduceRequest, PublishRequest,
        ReceiveRequest, Settle, Subscribe, broker_client::BrokerClient,
    },
};
use tonic::transport::Endpoint;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::harness::{Proxy, Shape, Sidecar, eventually, in_time, numbers, raw};

#[tokio::test]
async fn destination_and_body_are_all_that_a_stub_has_to_set() {
    let network = Shape::linked("a-b b-c").start().await;
    let mut near = BrokerClient::new(raw::channel(&network, "a").await);
    let mut far = BrokerClient::new(raw::channel(&network, "c").await);

    // Both close their request side at once, as the simplest code in any language does.
    let subscribe = Some(Subscribe { destination: "topic:t".into(), ..Default::default() });
    let only = stream::iter([ConsumeRequest { subscribe, ..Default::default() }]);
    let mut consumer = far.consume(only).await.unwrap().into_inner();
    assert_eq!(consumer.message().await.unwrap().unwrap().subscribed.unwrap().broker, "c");

    let message = Some(raw::message("topic:t", "0"));
    let mut ids = vec![near.publish(PublishRequest { message }).await.unwrap().into_inner().id];
    // More than the default prefetch: a live subscriber owes no acknowledgements.
    let requests = (1..100).map(|n| ProduceRequest {
        messages: vec![raw::message("topic:t", n.to_string())],
        ..Default::default()
    });
    let mut outcomes = near.produce(stream::iter(requests)).await.unwrap().into_inner();
    while let Some(response) = in_time("outcomes", outcomes.message()).await.unwrap() {
        for outcome in response.outcomes {
            assert_eq!((outcome.index + 1, outcome.refusal), (ids.len() as u64, None));
            ids.push(outcome.id);
        }
    }
    assert_eq!(ids.len(), 100);

    let mut deliveries = Vec::new();
    while deliveries.len() < ids.len() {
        let response = in_time("deliveries", consumer.message()).await.unwrap().unwrap();
        deliveries.extend(response.deliveries.into_iter().map(|d| (d.id, d.body)));
    }
    let bodies = (0..).map(|n: u32| n.to_string().into());
    assert_eq!(deliveries, ids.into_iter().zip(bodies).collect::<Vec<_>>());
}

#[tokio::test]
async fn responses_stay_within_what_a_stub_reads_by_default() {
    let rule = serde_json::json!([{"match": "topic:>", "slowAfter": "10m"}]);
    let network = Shape::single().with("destinations", rule).start().await;
    let channel = raw::channel(&network, "a").await;
    let mut consumer = raw::consume(&channel, "topic:t").await.unwrap();
    let messages = vec![raw::message("topic:t", vec![7; 3 << 20]); 2];
    let request = ProduceRequest { messages, ..Default::default() };
    let producer = raw::produce(&channel, request.clone()).await.unwrap();
    producer.send(request);
    for _ in 0..4 {
        let sizes: Vec<_> = consumer.next().await.deliveries.iter().map(|d| d.body.len()).collect();
        assert_eq!(sizes, [3 << 20]);
    }
}

#[tokio::test]
async fn health_and_reflection_are_on() {
    let network = Shape::single().start().await;
    let channel = raw::channel(&network, "a").await;
    let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await;
    assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);

    let questions = [
        MessageRequest::ListServices(String::new()),
        MessageRequest::FileContainingSymbol("spanmq.v1.Broker".into()),
        MessageRequest::FileContainingSymbol("google.rpc.ErrorInfo".into()),
    ]
    .map(|question| ServerReflectionRequest {
        host: String::new(),
        message_request: Some(question),
    });
    let mut reflection = ServerReflectionClient::new(channel);
    let call = reflection.server_reflection_info(stream::iter(questions)).await;
    let mut answers = call.unwrap().into_inner();
    let mut answer = async || answers.message().await.unwrap().unwrap().message_response.unwrap();

    let MessageResponse::ListServicesResponse(list) = answer().await else { panic!("no list") };
    let names = list.service.into_iter().map(|service| service.name);
    let mut ours: Vec<_> = names.filter(|name| name.starts_with("spanmq")).collect();
    ours.sort();
    assert_eq!(ours, ["spanmq.v1.Admin", "spanmq.v1.Broker"]);
    for _symbol in 0..2 {
        assert!(matches!(answer().await, MessageResponse::FileDescriptorResponse(_)));
    }
}

#[tokio::test]
async fn a_publish_that_reaches_its_deadline_says_that_its_outcome_is_unknown() {
    let network = Shape::linked("a-b").with("defaultHome", "b".into()).start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let request = || PublishRequest { message: Some(raw::message("queue:q", "x")) };
    let mut stubs = [BrokerClient::new(raw::channel(&network, "a").await), sidecar.stub().await];
    for stub in &mut stubs {
        stub.publish(request()).await.unwrap();
    }
    let _home = network.freeze("b");
    for stub in &mut stubs {
        // On a busy machine the stub's own timer may come first.
        eventually(Reason::OutcomeUnknown, async || {
            let mut request = tonic::Request::new(request());
            request.set_timeout(Duration::from_secs(1));
            Error::from(stub.publish(request).await.unwrap_err()).reason()
        })
        .await;
    }
}

#[tokio::test]
async fn a_stub_consumes_a_queue_with_only_a_destination_and_tokens() {
    let network = Shape::chain().start().await;
    network.fill("a", "queue:q", 0..40).await;
    let mut call = raw::consume(&raw::channel(&network, "c").await, "queue:q").await.unwrap();
    let mut deliveries = Vec::new();
    for total in [32, 40] {
        let settled = deliveries.len();
        while deliveries.len() < total {
            deliveries.extend(call.next().await.deliveries);
        }
        assert_eq!(network.size("queue:q").await, (40 - total as u64, (total - settled) as u64));
        let tokens = deliveries[settled..].iter().map(|it| it.token.clone()).collect();
        let settle = Some(Settle { tokens, ..Default::default() });
        call.send(ConsumeRequest { settle, ..Default::default() });
    }
    assert!(deliveries.iter().map(|it| &it.body).eq(&numbers(0..40)));
    eventually((0, 0), async || network.size("queue:q").await).await;
}

#[tokio::test]
async fn unary_calls_work_on_any_broker_and_across_a_crash_of_the_home() {
    let network = Shape::chain().start().await;
    let mut a = BrokerClient::new(raw::channel(&network, "a").await);
    let c = BrokerClient::new(raw::channel(&network, "c").await);
    let receive = async |wait: Option<Duration>| {
        let wait = wait.map(|wait| wait.try_into().unwrap());
        let request = ReceiveRequest { destination: "queue:q".into(), wait, ..Default::default() };
        in_time("a receive", c.clone().receive(request)).await.unwrap().into_inner().deliveries
    };
    for wait in [Duration::ZERO, Duration::from_millis(50)] {
        assert_eq!(receive(Some(wait)).await, []);
    }
    let (first, ()) = tokio::join!(receive(None), async {
        network.crash("b").await;
        network.fill("a", "queue:q", 0..1).await;
    });
    a.nack(NackRequest { tokens: vec![first[0].token.clone()], ..Default::default() })
        .await
        .unwrap();
    let second = receive(None).await.remove(0);
    assert_eq!((&second.id, second.redelivered, second.delivery_count), (&first[0].id, true, 2));

    let mut ack = async |token: &str| {
        let answer = a.ack(AckRequest { tokens: vec![token.into()], resent: false }).await;
        answer.map(drop).map_err(|status| Error::from(status).reason())
    };
    assert_eq!(ack("nonsense").await, Err(Reason::InvalidToken));
    assert_eq!(ack(&first[0].token).await, Err(Reason::StaleToken));

    let messages = vec![raw::message("queue:q", "next")];
    let commit = CommitRequest {
        id: "once".into(),
        tokens: vec![second.token],
        messages,
        ..Default::default()
    };
    let ids = c.clone().commit(commit.clone()).await.unwrap().into_inner().ids;
    network.crash("b").await;
    assert_eq!(c.clone().commit(commit).await.unwrap().into_inner().ids, ids);
    let next = receive(None).await.remove(0);
    assert_eq!(ids, [next.id]);
    assert_eq!(ack(&next.token).await, Ok(()));
    assert_eq!(network.size("queue:q").await, (0, 0));
}

/// h2 still counts such a stream when its connection ends, and a debug assertion of its own objects.
#[tokio::test]
async fn a_client_that_vanishes_before_it_has_read_a_finished_response_causes_no_panic() {
    let network = Shape::single().start().await;
    let proxy = Proxy::to(network.address("a")).await;
    let endpoint = Endpoint::from_shared(format!("http://{}", proxy.address)).unwrap();
    let channel = endpoint.initial_stream_window_size(8).connect().await.unwrap();
    let messages = vec![raw::message("queue:q", "stored"), raw::message("no name", "refused")];
    let _unread = raw::produce(&channel, ProduceRequest { messages, ..Default::default() }).await;
    eventually((1, 0), async || network.size("queue:q").await).await;
    eventually(json!([]), async || network.json("clients").await["producers"].take()).await;
    drop(proxy);
    network.restart("a").await;
    assert!(!network.log().contains("panicked"), "{}", network.log());
}
