//! Past each limit comes a refusal that names it, and the broker goes on.

use bytes::{Buf, BufMut, Bytes};
use futures::{future::join_all, stream};
use prost::Message as _;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;
use spanmq_api::{
    Error, Reason,
    v1::{
        CommitRequest, Message, ProduceRequest, PublishRequest, StatsRequest, Subscribe,
        admin_client::AdminClient, broker_client::BrokerClient,
    },
};
use tokio::net::TcpStream;
use tonic::{
    Request, Status,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::{Channel, Endpoint},
};

use crate::harness::{Network, Shape, eventually, in_time, raw};

/// Sends bytes as they are, and ignores what comes back.
struct Verbatim;

impl Codec for Verbatim {
    type Encode = Bytes;
    type Decode = ();
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, request: Bytes, into: &mut EncodeBuf) -> Result<(), Status> {
        into.put_slice(&request);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = ();
    type Error = Status;

    fn decode(&mut self, response: &mut DecodeBuf) -> Result<Option<()>, Status> {
        response.advance(response.remaining());
        Ok(Some(()))
    }
}

/// How many responses a call had, and the error that ended it.
async fn refused(channel: &Channel, method: &str, requests: Vec<Vec<u8>>) -> (usize, Error) {
    let (mut grpc, mut count) = (Grpc::new(channel.clone()), 0);
    grpc.ready().await.unwrap();
    let requests = Request::new(stream::iter(requests.into_iter().map(Bytes::from)));
    let call = async {
        let path = format!("/spanmq.v1.{method}").parse().unwrap();
        let mut responses = grpc.streaming(requests, path, Verbatim).await?.into_inner();
        while responses.message().await?.is_some() {
            count += 1;
        }
        Ok::<_, Status>(())
    };
    let status = in_time(method, call).await.expect_err(method);
    (count, status.into())
}

#[track_caller]
fn assert_names(error: impl Into<Error>, reason: Reason, naming: &str) {
    let error = error.into();
    assert!(error.reason() == reason && error.message().contains(naming), "{naming}: {error:?}");
}

fn field(number: u32, contents: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &contents.to_vec(), &mut encoded);
    encoded
}

async fn publish(channel: &Channel, message: Message) -> Result<(), Error> {
    let request = PublishRequest { message: Some(message) };
    in_time("a publication", BrokerClient::new(channel.clone()).publish(request)).await?;
    Ok(())
}

fn transient() -> Message {
    Message { transient: true, ..raw::message("topic:t", "x") }
}

#[tokio::test]
async fn a_list_that_is_too_long_is_refused_before_it_is_decoded() {
    let network = Shape::single().start().await;
    let channel = raw::channel(&network, "a").await;
    // The first entry is no UTF-8, or holds a string that is none, so a decoder would say that.
    let list = |number, count| [field(number, b"\x0a\x01\xff"), field(number, b"").repeat(count)];
    let [limit, commit, headers] =
        [Reason::LimitReached, Reason::TransactionTooLarge, Reason::HeadersTooLarge];
    for (method, within, (number, count), reason, name) in [
        ("Produce", None, (2, 32_768), limit, "ProduceRequest.messages"),
        ("Produce", None, (3, 32_768), limit, "ProduceRequest.batches"),
        ("Produce", Some(2), (3, 1 << 20), headers, "Message.headers"),
        ("Publish", Some(1), (3, 1 << 20), headers, "Message.headers"),
        ("Consume", Some(1), (10, 131_072), limit, "Subscribe.held"),
        ("Consume", Some(2), (3, 131_072), limit, "Settle.tokens"),
        ("Consume", Some(2), (4, 131_072), limit, "Settle.ranges"),
        ("Ack", None, (1, 131_072), limit, "AckRequest.tokens"),
        ("Nack", None, (1, 131_072), limit, "NackRequest.tokens"),
        ("Commit", None, (2, 10_000), commit, "CommitRequest.tokens"),
        ("Commit", None, (3, 10_000), commit, "CommitRequest.messages"),
        ("Commit", Some(3), (3, 1 << 20), headers, "Message.headers"),
    ] {
        let list = list(number, count).concat();
        let request = within.map_or(list.clone(), |number| field(number, &list));
        let (_, error) = refused(&channel, &format!("Broker/{method}"), vec![request]).await;
        assert_names(error, reason, &format!("{count} entries in {name}"));
    }

    let good = ProduceRequest { messages: vec![transient()], ..Default::default() };
    let requests = vec![good.encode_to_vec(), list(2, 32_768).concat()];
    let (outcomes, error) = refused(&channel, "Broker/Produce", requests).await;
    assert_eq!((outcomes, error.reason()), (1, limit));

    let messages = vec![raw::message("queue:q", "x"); 10_000];
    let largest = CommitRequest { messages, ..Default::default() };
    let committed = BrokerClient::new(channel).commit(largest).await.unwrap();
    assert_eq!(committed.into_inner().ids.len(), 10_000);
}

#[tokio::test]
async fn a_request_is_no_larger_than_its_method_needs() {
    let network = Shape::single().start().await;
    let channel = raw::channel(&network, "a").await;
    let padding = |mib: usize| vec![field(99, &vec![0; mib << 20])];
    for (method, mib, reason, naming) in [
        ("Broker/Produce", 8, Reason::BodyTooLarge, "limits.maxBodyBytes is 3145728"),
        ("Broker/Publish", 8, Reason::BodyTooLarge, "limits.maxBodyBytes is 3145728"),
        ("Broker/Commit", 66, Reason::TransactionTooLarge, "67108864"),
        ("Broker/Consume", 8, Reason::LimitReached, "8388608"),
        ("Broker/Receive", 8, Reason::LimitReached, "8388608"),
        ("Broker/Ack", 8, Reason::LimitReached, "8388608"),
        ("Broker/Nack", 8, Reason::LimitReached, "8388608"),
        ("Admin/Stats", 8, Reason::LimitReached, "8388608"),
    ] {
        assert_names(refused(&channel, method, padding(mib)).await.1, reason, naming);
    }
    network.reshape(Shape::single().with("limits", json!({"maxBodyBytes": "9Mi"}))).await;
    publish(&channel, raw::message("topic:t", vec![0; 9 << 20])).await.unwrap();
}

#[tokio::test]
async fn a_subscription_has_the_same_limits_whatever_it_is_to() {
    let network = Shape::single().start().await;
    let channel = raw::channel(&network, "a").await;
    for destination in ["queue:q", "topic:t"] {
        let to = Subscribe { destination: destination.into(), ..Default::default() };
        let blank = Subscribe { selector: " ".repeat(4097), ..to.clone() };
        let status = raw::subscribe(&channel, blank).await.err().expect(destination);
        assert_names(status, Reason::InvalidSelector, "4096");
        let named = Subscribe { consumer_id: "c".repeat(256), ..to };
        let status = raw::subscribe(&channel, named).await.err().expect(destination);
        assert_names(status, Reason::InvalidName, "255");
    }
}

#[tokio::test]
async fn the_streams_of_a_connection_share_its_limit_of_destinations() {
    let network = Shape::linked("a-b").with("defaultHome", "b".into()).start().await;
    let (greedy, other) = (raw::channel(&network, "a").await, raw::channel(&network, "a").await);
    publish(&other, transient()).await.unwrap();
    let _home = network.freeze("b");

    let mut streams = Vec::new();
    for stream in 0..3 {
        let messages = (0..30_000).map(|n| raw::message(&format!("queue:{stream}.{n}"), ""));
        let request = ProduceRequest { messages: messages.collect(), ..Default::default() };
        streams.push(raw::produce(&greedy, request).await.unwrap());
    }
    let probe = async || publish(&greedy, transient()).await.map_err(|error| error.reason());
    // A probe may have had the last place when a stream was refused, so each is sent one more.
    let crowded = async || {
        let messages = vec![raw::message(&format!("queue:more.{}", streams.len()), "")];
        let request = ProduceRequest { messages, ..Default::default() };
        streams.extend(raw::produce(&greedy, request).await.ok());
        probe().await
    };
    eventually(Err(Reason::LimitReached), crowded).await;
    assert_names(publish(&greedy, transient()).await.unwrap_err(), Reason::LimitReached, "65536");
    publish(&other, transient()).await.unwrap();

    drop(streams);
    eventually(Ok(()), probe).await;
}

#[tokio::test]
async fn a_connection_can_leave_only_so_many_admin_answers_unread() {
    let network = Shape::single().start().await;
    let endpoint = Endpoint::from_shared(format!("http://{}", network.address("a"))).unwrap();
    let channel = endpoint.initial_stream_window_size(1).connect().await.unwrap();
    let stats = async || {
        let mut grpc = Grpc::new(channel.clone());
        grpc.ready().await.unwrap();
        let path = "/spanmq.v1.Admin/Stats".parse().unwrap();
        grpc.server_streaming(Request::new(Bytes::new()), path, Verbatim).await
    };
    let mut unread: Vec<_> = join_all((0..100).map(|_| stats())).await;
    assert!(unread.iter().all(Result::is_ok));
    assert_names(stats().await.unwrap_err(), Reason::Unavailable, "100 Admin calls");

    let mut other = AdminClient::new(raw::channel(&network, "a").await);
    other.stats(StatsRequest::default()).await.unwrap();
    unread.pop();
    eventually(true, async || stats().await.is_ok()).await;
}

/// Fills a replica that may open 256 files, and so has room for 128 sockets.
async fn fill_with_connections(network: &Network, replica: usize, room: usize) {
    let pid = Pid::from_raw(network.pid_of("a", replica).try_into().unwrap());
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
    let address = &network.addresses("a")[replica];
    let served = async || {
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        let channel = endpoint.connect().await.unwrap();
        publish(&channel, transient()).await.map(|()| channel)
    };
    let mut open = Vec::new();
    for _ in 0..room {
        open.push(served().await.unwrap());
    }
    assert_names(served().await.unwrap_err(), Reason::Unavailable, "limit of 128 connections");

    // More than it has descriptors for, while its log goes on.
    let crowd = join_all((0..200).map(|_| TcpStream::connect(address))).await;
    publish(&open[0], raw::message("queue:q", "x")).await.unwrap();
    drop((crowd, open.pop()));
    eventually(true, async || served().await.is_ok()).await;
}

#[tokio::test]
async fn a_full_broker_refuses_a_connection_by_name() {
    fill_with_connections(&Shape::single().start().await, 0, 128).await;
}

#[tokio::test]
async fn a_full_follower_refuses_a_connection_by_name() {
    let network = Shape::single().replicas("a", 3).start().await;
    fill_with_connections(&network, network.followers("a").await[0], 64).await;
}
