//! Greedy producers, and consumers that never read: plain stubs, each with its own connection.
//! Nothing is asked of what they send. The other clients must get on, and the brokers' memory hold.

use std::time::Duration;

use bytes::Bytes;
use spanmq_api::v1::{
    ConsumeRequest, Message, PublishRequest, PurgeQueueRequest, Subscribe,
    admin_client::AdminClient, broker_client::BrokerClient,
};
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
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
            // The connection would outlive this task with a request stream that never ends.
            let (_open, rest) = mpsc::channel(1);
            let _unread = consumer.consume(first.chain(ReceiverStream::new(rest))).await;
            let _ = producer.publish(PublishRequest { message }).await;
            std::future::pending().await
        });
    }
    Ok(())
}

/// Sends them away, and keeps their queue empty. Otherwise what an outbox has taken for it would
/// wait for room for ever, and so would a move that waits for that outbox.
pub async fn disperse(clients: &mut JoinSet<()>) -> anyhow::Result<()> {
    let had_gathered = !clients.is_empty();
    clients.shutdown().await;
    let Some(node) = Node::all_of('a').next().filter(|_| had_gathered) else { return Ok(()) };
    let endpoint = Endpoint::from_shared(format!("http://{}", node.client_address()))?;
    let mut admin = AdminClient::new(endpoint.timeout(Duration::from_secs(5)).connect_lazy());
    clients.spawn(async move {
        loop {
            let request = PurgeQueueRequest { destination: QUEUE.into(), ..Default::default() };
            let _ = admin.purge_queue(request).await;
            sleep(Duration::from_millis(100)).await;
        }
    });
    Ok(())
}
