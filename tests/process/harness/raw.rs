//! Generated stubs with their default settings, as any language has them.

use spanmq_api::v1::{
    ConsumeRequest, ConsumeResponse, Message, ProduceRequest, ProduceResponse, Subscribe,
    broker_client::BrokerClient,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Status, Streaming,
    transport::{Channel, Endpoint},
};

use super::{Network, in_time};

pub async fn channel(network: &Network, broker: &str) -> Channel {
    let endpoint = Endpoint::from_shared(format!("http://{}", network.address(broker)));
    endpoint.unwrap().connect().await.unwrap()
}

pub fn message(destination: &str, body: impl Into<Vec<u8>>) -> Message {
    Message { destination: destination.into(), body: body.into().into(), ..Default::default() }
}

/// A bidirectional call.
pub struct Call<Request, Response> {
    requests: mpsc::UnboundedSender<Request>,
    responses: Streaming<Response>,
}

impl<Request, Response: std::fmt::Debug> Call<Request, Response> {
    pub fn send(&self, request: Request) {
        assert!(self.requests.send(request).is_ok(), "the call has ended");
    }

    /// For a call that may have ended.
    pub fn offer(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    pub async fn read(&mut self) -> Result<Option<Response>, Status> {
        in_time("a response", self.responses.message()).await
    }

    pub async fn next(&mut self) -> Response {
        self.read().await.unwrap().expect("the stream ended")
    }

    /// The responses up to the end of the stream, and how it ended.
    pub async fn rest(mut self) -> (Vec<Response>, Result<(), Status>) {
        let mut responses = Vec::new();
        loop {
            match self.read().await {
                Ok(Some(response)) => responses.push(response),
                end => return (responses, end.map(drop)),
            }
        }
    }
}

pub async fn produce(
    channel: &Channel,
    first: ProduceRequest,
) -> Result<Call<ProduceRequest, ProduceResponse>, Status> {
    let (requests, stream) = starting_with(first);
    let responses = BrokerClient::new(channel.clone()).produce(stream).await?.into_inner();
    Ok(Call { requests, responses })
}

/// Returns once the broker has said `subscribed`.
pub async fn consume(
    channel: &Channel,
    destination: &str,
) -> Result<Call<ConsumeRequest, ConsumeResponse>, Status> {
    subscribe(channel, Subscribe { destination: destination.into(), ..Default::default() }).await
}

pub async fn subscribe(
    channel: &Channel,
    subscribe: Subscribe,
) -> Result<Call<ConsumeRequest, ConsumeResponse>, Status> {
    let subscribe = Some(subscribe);
    let (requests, stream) = starting_with(ConsumeRequest { subscribe, ..Default::default() });
    let responses = BrokerClient::new(channel.clone()).consume(stream).await?.into_inner();
    let mut call = Call { requests, responses };
    assert!(call.read().await?.unwrap().subscribed.is_some());
    Ok(call)
}

fn starting_with<T>(first: T) -> (mpsc::UnboundedSender<T>, UnboundedReceiverStream<T>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    assert!(sender.send(first).is_ok());
    (sender, receiver.into())
}
