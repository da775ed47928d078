//! Greedy producers, and consumers that never read: plain stubs, each with its own connection.
//! Nothing is asked of what they send. The other clients must get on, and the brokers' memory hold.

use bytes::Bytes;
use spanmq_api::v1::{
    ConsumeRequest, Message, PublishRequest, Subscribe, broker_client::BrokerClient,
};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tonic::transport::Endpoint;

use crate::network::Node;

/// It blocks its producers at a few of their messages.
pub const QUEUE: &str = "queue:crowd";
const TOPIC: &str = "topic:crowd";
pub const EACH: usize = 120;

/// They stay until the set is dropped. Together they offer more than a broker's budget.
pub fn gather(node: Node, clients: &mut JoinSet<()>) -> anyhow::Result<()> {
    let endpoint = Endpoint::from_shared(format!("http://{}", node.client_address()))?;
    let (endpoint, body) =
        (endpoint.initial_stream_window_size(65_535), Bytes::from(vec![7; 3 << 20]));
    for number in 0..EACH {
        let destination = if number % 10 == 0 { TOPIC } else { QUEUE }.to_owned();
        let subscribe = Some(Subscribe { destination: destination.clone(), ..Default::default() });
        let message = Some(Message { destination, body: body.clone(), ..Default::default() });
        let [mut consumer, mut producer] =
            [(); 2].map(|()| BrokerClient::new(endpoint.connect_lazy()));
        clients.spawn(async move {
            let first = tokio_stream::once(ConsumeRequest { subscribe, ..Default::default() });
            let _unread = consumer.consume(first.chain(tokio_stream::pending())).await;
            let _ = producer.publish(PublishRequest { message }).await;
            std::future::pending().await
        });
    }
    Ok(())
}
