//! Many plain stubs at once, each with a connection of its own.

use bytes::Bytes;
use futures::{StreamExt, future::join_all, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spanmq_api::v1::{
    ConsumeRequest, ConsumeResponse, Message, PublishRequest, Settle, Subscribe,
    broker_client::BrokerClient,
};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use super::{KIB, MIB};
use crate::harness::raw;

pub type Consumer = raw::Call<ConsumeRequest, ConsumeResponse>;

/// With HTTP/2's own window, which most gRPC libraries start with.
pub fn channel(address: &str) -> Channel {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    endpoint.initial_stream_window_size(65_535).connect_lazy()
}

/// `None` for a refusal that names the budget. No other failure is allowed.
pub fn unless_refused<T>(result: Result<T, Status>) -> Option<T> {
    let is_named =
        |it: &Status| it.code() == Code::Unavailable && it.message().contains("memory budget is");
    result.inspect_err(|status| assert!(is_named(status), "{status:?}")).ok()
}

/// A body in which any byte that is out of place shows.
pub fn body(bytes: usize) -> Bytes {
    (0..bytes).map(|at| (at % 251) as u8).collect()
}

pub async fn publish(channel: &Channel, destination: &str, body: Bytes) -> Result<(), Status> {
    let message = Some(Message { destination: destination.into(), body, ..Default::default() });
    BrokerClient::new(channel.clone()).publish(PublishRequest { message }).await.map(drop)
}

pub async fn fill(address: &str, destination: &str, count: usize, body: &Bytes) {
    let channel = channel(address);
    let one = async |_| publish(&channel, destination, body.clone()).await.unwrap();
    stream::iter(0..count).for_each_concurrent(4, one).await;
}

/// Each has one message of 1 to 3 MiB in flight. Gives how many were confirmed.
pub async fn publish_at_once(
    address: &str,
    producers: usize,
    destination: fn(usize) -> String,
) -> u64 {
    let (largest, channels) =
        (body(3 * MIB), Vec::from_iter((0..producers).map(|_| channel(address))));
    let one = async |(number, channel)| {
        let body = largest.slice(..MIB + number % 9 * 256 * KIB);
        unless_refused(publish(channel, &destination(number), body).await)
    };
    join_all(channels.iter().enumerate().map(one)).await.into_iter().flatten().count() as u64
}

/// Those that were let in. They read nothing until they are told to.
pub async fn consumers(address: &str, count: usize, to: impl Fn(usize) -> String) -> Vec<Consumer> {
    let one = async |number| {
        let to = Subscribe { destination: to(number), ..Default::default() };
        unless_refused(raw::subscribe(&channel(address), to).await)
    };
    let all: Vec<_> = stream::iter(0..count).map(one).buffered(64).collect().await;
    all.into_iter().flatten().collect()
}

/// Has them all read and acknowledge until `count` messages have come, and checks each.
pub async fn read(consumers: &mut [Consumer], count: usize, body: &Bytes) {
    let each = consumers.iter_mut().map(|consumer| {
        let next = async |consumer: &mut Consumer| {
            let ConsumeResponse { deliveries, gap, .. } = consumer.next().await;
            assert_eq!(gap, None);
            let tokens = deliveries.iter().map(|it| it.token.clone()).filter(|it| !it.is_empty());
            let settle = Some(Settle { tokens: tokens.collect(), ..Default::default() });
            consumer.send(ConsumeRequest { settle, ..Default::default() });
            deliveries
        };
        let responses =
            stream::unfold(consumer, move |it| async move { Some((next(it).await, it)) });
        Box::pin(responses.flat_map(stream::iter))
    });
    let check = async |it: spanmq_api::v1::Delivery| assert!(it.body == body && !it.redelivered);
    stream::select_all(each).take(count).for_each(check).await;
}

/// The same for ever, where some are sent away by name and their messages come again.
pub async fn read_unless_refused(consumers: &mut [Consumer], body: &Bytes) {
    let one = async |consumer: &mut Consumer| {
        while let Some(response) = unless_refused(consumer.read().await) {
            let deliveries = response.unwrap().deliveries;
            assert!(deliveries.iter().all(|it| it.body == body));
            let tokens = deliveries.into_iter().map(|it| it.token).collect();
            let settle = Some(Settle { tokens, ..Default::default() });
            consumer.offer(ConsumeRequest { settle, ..Default::default() });
        }
    };
    join_all(consumers.iter_mut().map(one)).await;
}
