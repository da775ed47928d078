//! A client that owes the broker something is dropped in the end, and one that is idle is not.
//! Each case takes 20 s, so they run side by side.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::{future::join_all, stream};
use http_body::{Body, Frame};
use prost::Message as _;
use spanmq_api::{
    Error, Reason,
    v1::{ConsumeRequest, ProduceRequest, Subscribe, broker_client::BrokerClient},
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Status,
    codegen::{Service, http::Request},
    transport::Channel,
};

use crate::harness::{Network, Shape, closed_port, eventually, in_time, raw, spanmq};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
/// A type that HTTP/2 does not have, and so ignores.
const IGNORED: u8 = 0xee;

fn frame(kind: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let end_of_headers = if kind == HEADERS { 4 } else { 0 };
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, end_of_headers], &stream.to_be_bytes(), payload].concat()
}

/// Opens a call that may be sent a gigabyte, and sends these bytes on it.
async fn call(address: &str, method: &str, bytes: &[u8]) -> TcpStream {
    let (path, window) = (format!("/spanmq.v1.Broker/{method}"), (1_u32 << 30).to_be_bytes());
    // In HPACK: POST, http, and the path.
    let headers = [&[0x83, 0x86, 0x04, path.len() as u8], path.as_bytes()].concat();
    let frames = [
        frame(SETTINGS, 0, &[&[0, 4], &window[..]].concat()),
        frame(WINDOW_UPDATE, 0, &window),
        frame(HEADERS, 1, &headers),
        frame(DATA, 1, bytes),
    ];
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(&[PREFACE, &frames.concat()].concat()).await.unwrap();
    socket
}

/// Its own end stays open, so only a write can tell that the other end has been let go.
async fn dropped(socket: &mut TcpStream) {
    eventually(true, async || socket.write_all(&frame(IGNORED, 0, &[])).await.is_err()).await;
}

async fn never_greets(address: &str) {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(&PREFACE[..10]).await.unwrap();
    _ = in_time("the end of a silent connection", socket.read_to_end(&mut Vec::new())).await;
    dropped(&mut socket).await;
}

async fn never_reads(network: &Network, address: &str, topic: &str) {
    let subscribe = Some(Subscribe { destination: topic.into(), ..Default::default() });
    let request = ConsumeRequest { subscribe, ..Default::default() }.encode_to_vec();
    let prefixed = [&[0][..], &(request.len() as u32).to_be_bytes(), &request].concat();
    let mut socket = call(address, "Consume", &prefixed).await;
    let is_listed = async || network.json("clients").await["consumers"].to_string().contains(topic);
    eventually(true, is_listed).await;
    // It goes on to the end, since the subscriber may be shed before the sockets on the way are full.
    let (producer, body) = (network.producer("a").await, Bytes::from(vec![0; 1 << 20]));
    let publishing = async {
        let mut pace = tokio::time::interval(std::time::Duration::from_millis(200));
        loop {
            pace.tick().await;
            let message = spanmq_client::Message::new(topic, &body).transient(true);
            producer.publish(message).await.unwrap();
        }
    };
    tokio::select! {
        () = dropped(&mut socket) => {}
        () = publishing => {}
    }
    eventually(false, is_listed).await;
}

/// The connection answers pings, so only its call can be at fault.
async fn never_subscribes(channel: Channel) {
    let call = async {
        let mut stub = BrokerClient::new(channel);
        stub.consume(stream::pending::<ConsumeRequest>()).await?.into_inner().message().await
    };
    let status: Status = in_time("the end of a silent call", call).await.unwrap_err();
    assert_eq!(Error::from(status).reason(), Reason::TimedOut);
}

/// A body of which only the start ever comes.
struct Unfinished(Option<Bytes>);

impl Body for Unfinished {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = |sent| Poll::Ready(Some(Ok(Frame::data(sent))));
        self.0.take().map_or(Poll::Pending, frame)
    }
}

async fn never_finishes(channel: Channel, method: &str, sent: &'static [u8]) {
    assert_eq!(
        end_of_unfinished(channel, method, sent).await.reason(),
        Reason::TimedOut,
        "{method}"
    );
}

async fn end_of_unfinished(mut channel: Channel, method: &str, sent: &'static [u8]) -> Error {
    let body = tonic::body::Body::new(Unfinished(Some(sent.into())));
    let request = Request::post(format!("/spanmq.v1.{method}")).body(body).unwrap();
    poll_fn(|cx| channel.poll_ready(cx)).await.unwrap();
    let (head, body) = in_time(method, channel.call(request)).await.unwrap().into_parts();
    let mut body = pin!(body);
    let last = in_time(method, poll_fn(|cx| body.as_mut().poll_frame(cx))).await;
    let trailers = last.and_then(|frame| frame.unwrap().into_trailers().ok());
    Status::from_header_map(&trailers.unwrap_or(head.headers)).unwrap().into()
}

/// The plan may come to ask for a token, which such a call would never have shown.
#[tokio::test]
async fn a_call_cannot_wait_inside_a_broker_for_its_first_plan() {
    let ((_held, control), address) = (closed_port(), closed_port().1);
    let data = TempDir::new().unwrap();
    let flags = format!("--control {control} --listen {address} --data {}", data.path().display());
    let _broker =
        spanmq("", &format!("broker --name a --network n/n --peer-listen 127.0.0.1:0 {flags}"));
    eventually(true, async || TcpStream::connect(&address).await.is_ok()).await;
    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    let error = end_of_unfinished(channel, "Admin/Stats", b"").await;
    assert!(
        error.reason() == Reason::Unavailable && error.message().contains("no plan"),
        "{error}"
    );
}

#[tokio::test]
async fn clients_that_stall_are_dropped_and_idle_ones_are_kept() {
    let network = Shape::single().replicas("a", 3).start().await;
    let addresses = network.addresses("a");
    let leader = &addresses[network.leader("a").await];
    let follower = &addresses[network.followers("a").await[0]];
    let channel = raw::channel(&network, "a").await;
    let mut consumer = raw::consume(&channel, "topic:idle").await.unwrap();
    let (producer, requests) = mpsc::channel(1);
    let mut stub = BrokerClient::new(channel.clone());
    let _outcomes = stub.produce(ReceiverStream::new(requests)).await.unwrap();

    let unfinished = [
        ("Broker/Produce", &b"\0\0\0\0\x09\x12"[..]),
        ("Broker/Publish", b"\0\0"),
        ("Broker/Ack", b"\0\0\0\0\0"),
        ("Admin/Stats", b""),
    ];
    tokio::join!(
        never_greets(leader),
        never_greets(follower),
        never_reads(&network, leader, "topic:direct"),
        never_reads(&network, follower, "topic:relayed"),
        never_subscribes(channel.clone()),
        join_all(unfinished.map(|(method, sent)| never_finishes(channel.clone(), method, sent))),
    );

    let messages = vec![raw::message("topic:idle", "at last")];
    producer.send(ProduceRequest { messages, ..Default::default() }).await.unwrap();
    assert_eq!(consumer.next().await.deliveries[0].body, "at last");
}
