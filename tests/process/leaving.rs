//! Clients leave a broker that is cut off, away or stopping, if they have another to go to.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
};

use serde_json::json;
use spanmq_api::v1::{self, broker_client::BrokerClient};
use spanmq_client::{Client, Message};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};
use tonic::{Code, transport::Endpoint};

use crate::harness::{
    Cabled, PATIENCE, Shape, Sidecar, eventually, in_time, message_after_restart, raw, spanmq,
    take, text,
};

/// `a` is the home, of all but `queue:own`. Only `b` dials `c`.
fn chain() -> Shape {
    let own = json!([{"match": "queue:own", "home": "c"}, {"match": "queue:b", "home": "b"}]);
    Shape::linked("a-b b-c").with("defaultHome", "a".into()).rules(own)
}

async fn connect(servers: &str) -> Client {
    Client::builder(servers).timeout(PATIENCE).connect().await.unwrap()
}

/// The brokers of the consumers that `server` knows of.
async fn consumers_at(server: &str) -> String {
    let listed = spanmq(server, "clients -o json").exit().await.stdout;
    let listed: serde_json::Value = serde_json::from_str(&listed).unwrap_or_default();
    listed["consumers"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| it["broker"].as_str().unwrap())
        .collect()
}

/// Makes a closed port lead to a server.
fn lead(port: TcpSocket, server: String) {
    let listener = port.listen(16).unwrap();
    tokio::spawn(async move {
        while let Ok((mut from, _)) = listener.accept().await {
            let mut to = TcpStream::connect(&server).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut from, &mut to).await });
        }
    });
}

async fn cut_off_c(network: Cabled) {
    let movable = connect(&[network.servers("c"), network.servers("a")].join(",")).await;
    let (producer, mut worker) =
        (movable.producer().await.unwrap(), movable.subscribe("queue:q").await.unwrap());
    let mut local_worker = movable.subscribe("queue:own").await.unwrap();
    let pinned = network.client("c").await;
    let mut subscriber = pinned.subscribe("topic:t").await.unwrap();

    network.silence_links_to("c");
    producer.publish(Message::new("queue:q", "through a")).await.unwrap();
    assert_eq!(take(&mut worker, 1).await, ["through a"]);
    assert_eq!(consumers_at(&network.servers("c")).await, "cc");

    let staying = pinned.producer().await.unwrap();
    staying.publish(Message::new("queue:own", "at its home")).await.unwrap();
    staying.publish(Message::new("topic:t", "live").transient(true)).await.unwrap();
    assert_eq!(take(&mut local_worker, 1).await, ["at its home"]);
    assert_eq!(text(message_after_restart(&mut subscriber).await), "live");

    // With nowhere better to go, it is let in after all.
    let (_closed, nowhere) = crate::harness::closed_port();
    let stuck = connect(&[network.servers("c"), nowhere].join(",")).await;
    stuck.producer().await.unwrap().publish(Message::new("queue:own", "")).await.unwrap();
}

#[tokio::test]
async fn a_broker_that_is_cut_off_sends_away_the_clients_that_another_could_serve() {
    cut_off_c(Cabled::start(chain()).await).await;
}

#[tokio::test]
async fn it_does_so_with_no_operator_too() {
    let network = Cabled::start(chain()).await;
    network.lose_operator();
    cut_off_c(network).await;
}

/// As when the network's Service has yet to lead to another broker.
#[tokio::test]
async fn a_client_that_had_to_settle_for_it_leaves_once_another_serves() {
    let network = Cabled::start(chain()).await;
    let (own, (socket, late)) = (network.servers("c"), crate::harness::closed_port());
    let sidecar = Sidecar::start(&format!("-s {own} --fallback {late}")).await;
    let clients = [sidecar.client().await, connect(&format!("{own},{late}")).await];
    let watcher = connect(&format!("{own},{}", network.servers("a"))).await;
    let _sent_away = watcher.subscribe("queue:watched").await.unwrap();
    network.silence_links_to("c");
    eventually("a".to_owned(), async || consumers_at(&network.servers("a")).await).await;

    let mut producers = Vec::new();
    for client in &clients {
        let producer = client.producer().await.unwrap();
        producer.publish(Message::new("queue:own", "")).await.unwrap();
        producers.push(producer);
    }
    lead(socket, network.servers("a"));
    let mut worker = network.client("a").await.subscribe("queue:q").await.unwrap();
    for producer in &producers {
        in_time("a confirm", producer.publish(Message::new("queue:q", "out"))).await.unwrap();
    }
    assert_eq!(take(&mut worker, 2).await, ["out", "out"]);
}

/// A stream that has had to try every address for other reasons can still be sent away.
#[tokio::test]
async fn a_client_that_has_waited_for_its_brokers_is_not_pinned_by_that() {
    let mut network = Cabled::start(chain()).await;
    let (own, (socket, late)) = (network.servers("c"), crate::harness::closed_port());
    let client = connect(&format!("{own},{late}")).await;
    network.kill("c", 0).await;
    let (worker, ()) = tokio::join!(client.subscribe("queue:q"), async { network.revive("c", 0) });
    let _worker = worker.unwrap();
    network.settled().await;
    lead(socket, network.servers("a"));
    network.silence_links_to("c");
    eventually("a".to_owned(), async || consumers_at(&network.servers("a")).await).await;
}

#[tokio::test]
async fn a_plain_stub_that_came_through_the_networks_service_is_made_to_dial_again() {
    let network = Cabled::start(chain()).await;
    let (dialled, address) = (Arc::new(Mutex::new(0)), network.servers("c"));
    let (count, service) = (dialled.clone(), [network.servers("c"), network.servers("a")]);
    // As the Service would, this leads to another broker the second time.
    let connector = tower::service_fn(move |_| {
        let mut count = count.lock().unwrap();
        let to = service[usize::from(*count > 0)].clone();
        *count += 1;
        Box::pin(async { TcpStream::connect(to).await.map(hyper_util::rt::TokioIo::new) })
            as Pin<Box<dyn Future<Output = _> + Send>>
    });
    let endpoint = Endpoint::from_static("http://test-spanmq.default.svc:7400");
    let mut stub = BrokerClient::new(endpoint.connect_with_connector(connector).await.unwrap());
    let subscribe = v1::Subscribe { destination: "queue:q".into(), ..Default::default() };
    let first = v1::ConsumeRequest { subscribe: Some(subscribe), ..Default::default() };
    let requests =
        futures::StreamExt::chain(futures::stream::iter([first]), futures::stream::pending());
    let mut responses = stub.consume(requests).await.unwrap().into_inner();
    responses.message().await.unwrap();
    assert_eq!(consumers_at(&address).await, "c");

    network.silence_links_to("c");
    let ended = in_time("the end of the stream", responses.message()).await.unwrap_err();
    assert!(ended.code() == Code::Unavailable && ended.message().contains("cut off"), "{ended:?}");
    let request = v1::PublishRequest { message: Some(raw::message("queue:q", "")) };
    eventually(true, async || stub.publish(request.clone()).await.is_ok()).await;
    assert_eq!(*dialled.lock().unwrap(), 2);
}

#[tokio::test]
async fn a_sidecar_uses_its_fallback_only_while_its_own_broker_is_away() {
    let mut network = Cabled::start(chain()).await;
    let (own, other) = (network.servers("c"), network.servers("a"));
    let sidecar = Sidecar::start(&format!("-s {own} --fallback {other}")).await;
    let client = sidecar.client().await;
    let (producer, mut worker) =
        (client.producer().await.unwrap(), client.subscribe("queue:q").await.unwrap());
    assert_eq!(consumers_at(&other).await, "c");
    for expected in ["a", "c"] {
        if expected == "a" {
            network.kill("c", 0).await
        } else {
            network.revive("c", 0)
        }
        eventually(expected.to_owned(), async || consumers_at(&other).await).await;
        producer.publish(Message::new("queue:q", expected)).await.unwrap();
        assert_eq!(take(&mut worker, 1).await, [expected]);
    }
}

#[tokio::test]
async fn a_stopping_broker_sends_goaway() {
    const EMPTY_SETTINGS: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GOAWAY: u8 = 7;
    let network = Shape::single().start().await;
    let mut socket = TcpStream::connect(network.address("a")).await.unwrap();
    socket
        .write_all(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", EMPTY_SETTINGS].concat())
        .await
        .unwrap();
    let mut next_kind = async || {
        let head = in_time("a frame", socket.read_u32()).await.expect("it closed with no GOAWAY");
        socket.read_exact(&mut vec![0; 5 + (head >> 8) as usize]).await.unwrap();
        head as u8
    };
    next_kind().await;
    tokio::join!(network.restart("a"), async { while next_kind().await != GOAWAY {} });
}
