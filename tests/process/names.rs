//! Names in another broker's syntax get a refusal that explains, and make nothing.

use spanmq_api::{
    Error, Reason,
    v1::{CommitRequest, PublishRequest, ReceiveRequest, Subscribe, broker_client::BrokerClient},
};

use crate::harness::{Shape, Sidecar, raw};

#[tokio::test]
async fn composite_names_and_options_in_a_name_are_refused_everywhere() {
    let network = Shape::linked("a-b").start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let mistakes = [("a,queue:b", "composite"), ("a?consumer.prefetchSize=1", "options")];
    for channel in [raw::channel(&network, "b").await, sidecar.channel().await] {
        let mut stub = BrokerClient::new(channel.clone());
        for (name, cause) in mistakes {
            let (queue, topic) = (format!("queue:{name}"), format!("topic:{name}"));
            let message = raw::message(&queue, "x");
            let commit = CommitRequest { messages: vec![message.clone()], ..Default::default() };
            let receive = ReceiveRequest { destination: queue.clone(), ..Default::default() };
            let durable =
                Subscribe { destination: topic.clone(), durable: "d".into(), ..Default::default() };
            for status in [
                stub.publish(PublishRequest { message: Some(message) }).await.err(),
                stub.commit(commit).await.err(),
                stub.receive(receive).await.err(),
                raw::consume(&channel, &queue).await.err(),
                raw::consume(&channel, &topic).await.err(),
                raw::subscribe(&channel, durable).await.err(),
            ] {
                let error = Error::from(status.unwrap());
                assert_eq!(error.reason(), Reason::InvalidName, "{error}");
                assert!(error.message().contains(cause), "{error}");
            }
        }
    }
    for (name, cause) in mistakes {
        for command in [format!("pub queue:{name} x"), format!("sub queue:{name}")] {
            network.spanmq("a", &command).exit().await.assert_failed(2, cause);
        }
    }
    assert_eq!(network.json("queue ls").await["queues"], serde_json::json!([]));
}
