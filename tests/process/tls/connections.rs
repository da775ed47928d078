//! A network with TLS: its traffic, and whom its ports refuse.

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{StreamExt, stream};
use spanmq_api::internal::v1::{
    Frame, Greeting, Hello, ProbeRequest, Report, TokenQuery, control_client::ControlClient,
    peer_client::PeerClient, replicas_client::ReplicasClient,
};
use spanmq_api::v1::PublishRequest;
use spanmq_client::{Client, Message, Reason};
use spanmq_control::pki::{Ca, Files, PemPair};
use spanmq_tls::{Credentials, Dialler, Identity};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::watch,
};
use tonic::{
    Code, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::harness::{
    Network, Shape, Sidecar, copy_folder, in_time, message, numbers, raw, spanmq, take,
};

const NETWORK: &str = "default/test";
const DAY: Duration = Duration::from_hours(24);

/// A port for brokers, and who is behind it.
struct Port(String, Identity);

impl Port {
    fn of_broker(network: &Network, name: &str) -> Self {
        Self(network.argument(name, "--peer-listen"), Identity::broker(NETWORK, name))
    }

    fn of_operator(network: &Network) -> Self {
        Self(network.argument("a", "--control"), Identity::operator(NETWORK))
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::from_shared(format!("http://{}", self.0)).unwrap()
    }

    fn dial(&self, network: &Network, PemPair { certificate, key }: &PemPair) -> Channel {
        let credentials = Credentials::new(certificate, key, ca_of(network).certificate());
        let (_, keyring) = watch::channel(Arc::new(credentials.unwrap()));
        Dialler::new(self.endpoint(), Some(keyring), self.1.clone()).connect_lazy()
    }

    /// As any gRPC client would.
    fn dial_as_stranger(&self, network: &Network, pair: Option<&PemPair>) -> Channel {
        let ca = Certificate::from_pem(ca_of(network).certificate());
        let mut tls = ClientTlsConfig::new().ca_certificate(ca).domain_name(self.1.dns_name());
        if let Some(PemPair { certificate, key }) = pair {
            tls = tls.identity(tonic::transport::Identity::from_pem(certificate, key));
        }
        let endpoint = Endpoint::from_shared(format!("https://{}", self.0)).unwrap();
        endpoint.tls_config(tls).unwrap().connect_lazy()
    }
}

fn ca_of(network: &Network) -> Ca {
    let file = fs::read(network.data().join("tls/authority.json")).unwrap();
    let files: Files = serde_json::from_slice(&file).unwrap();
    Ca::from_pair(PemPair { certificate: files["ca.crt"].clone(), key: files["ca.key"].clone() })
        .unwrap()
}

fn issue(ca: &Ca, to: &Identity) -> PemPair {
    ca.issue(&[to.dns_name()], SystemTime::now(), DAY).unwrap()
}

/// Opens a bridge to broker 2, as the broker with this ID.
async fn bridge(channel: Channel, broker: u32) -> Result<(), Status> {
    let greeting = Greeting {
        oldest_protocol: 1,
        newest_protocol: 1,
        network: NETWORK.into(),
        broker,
        peer: 2,
        incarnation: u64::MAX,
        epoch: u64::MAX,
    };
    let first = Frame { greeting: Some(greeting), ..Frame::default() };
    PeerClient::new(channel).bridge(stream::iter([first]).chain(stream::pending())).await.map(drop)
}

async fn probe(channel: Channel, broker: &str) -> Result<(), Status> {
    let (network, broker) = (NETWORK.into(), broker.into());
    let request = ProbeRequest { protocol: 1, network, broker, ..Default::default() };
    ReplicasClient::new(channel).probe(request).await.map(drop)
}

async fn attach(channel: Channel, network: &str, broker: &str) -> Result<(), Status> {
    let (network, broker) = (network.into(), broker.into());
    let hello = Some(Hello { protocol: 1, network, broker, ..Default::default() });
    let reports = stream::iter([Report { hello, ..Default::default() }]).chain(stream::pending());
    ControlClient::new(channel).attach(reports).await.map(drop)
}

#[track_caller]
fn assert_refused(result: Result<(), Status>, code: Code, saying: &str) {
    let status = result.expect_err(saying);
    assert!(status.code() == code && status.message().contains(saying), "{status:?}");
}

#[tokio::test]
async fn traffic_goes_through_a_follower_and_outlasts_a_failover() {
    let network = Shape::chain().replicas("b", 3).start_with_tls().await;
    let client = network.client_at("b", network.followers("b").await[0]).await;
    let mut consumer = client.subscribe("queue:q").await.unwrap();
    network.fill("a", "queue:q", 0..200).await;
    assert_eq!(take(&mut consumer, 200).await, numbers(0..200));

    network.crash("b").await;
    network.fill("c", "queue:q", 200..400).await;
    assert_eq!(take(&mut consumer, 200).await, numbers(200..400));
    let large: Vec<u8> = (0..3_000_000u32).map(|n| (n % 251) as u8).collect();
    network.producer("a").await.publish(Message::new("queue:q", &large)).await.unwrap();
    assert!(message(&mut consumer).await.body()[..] == large[..]);
}

#[tokio::test]
async fn a_client_with_no_tls_or_the_wrong_ca_is_told_so() {
    let network = Shape::single().replicas("a", 3).start_with_tls().await;
    for address in network.addresses("a") {
        let exit = spanmq(&address, "pub queue:q x").exit().await;
        exit.assert_failed(1, "this port needs TLS");
        exit.assert_failed(1, "ConfigMap test-spanmq-ca of namespace default");
    }
    let plain = Client::connect(network.address("a")).await.unwrap();
    assert_eq!(plain.queues("queue:q").await.unwrap_err().reason(), Reason::Unauthenticated);

    let other = Ca::new(SystemTime::now(), DAY).unwrap();
    let refused = Client::builder(network.address("a")).ca_pem(other.certificate()).connect().await;
    assert_eq!(refused.unwrap_err().reason(), Reason::Untrusted);
    assert_eq!(network.size("queue:q").await, (0, 0));

    let named =
        async |name| network.builder(&network.address("a")).server_name(name).connect().await;
    for name in
        ["test-spanmq", "test-spanmq.default.svc", "test-spanmq-a.default.svc.cluster.local"]
    {
        named(name).await.unwrap();
    }
    assert_eq!(named("test-spanmq-b").await.unwrap_err().reason(), Reason::Untrusted);
}

#[tokio::test]
async fn a_plaintext_call_is_counted_as_refused() {
    let network = Shape::single().start_with_tls().await;
    let address = network.address("a");
    spanmq(&address, "pub queue:q x").exit().await.assert_failed(1, "needs TLS");
    let stats = format!("stats -o json --ca {}", network.data().join("tls/ca.crt").display());
    assert_eq!(spanmq(&address, &stats).exit().await.json()["brokers"]["a"]["refused"], 1);
}

#[tokio::test]
async fn a_sidecar_with_the_wrong_ca_says_so_in_its_log_and_to_its_clients() {
    let network = Shape::single().start_with_tls().await;
    let other = network.data().join("other.crt");
    fs::write(&other, Ca::new(SystemTime::now(), DAY).unwrap().certificate()).unwrap();
    let flags = format!("-s {} --ca {}", network.address("a"), other.display());
    let mut sidecar = Sidecar::start(&flags).await;

    let cause = "not from the CA given";
    let message = Some(raw::message("queue:q", "x"));
    let mut request = tonic::Request::new(PublishRequest { message });
    request.set_timeout(Duration::from_secs(5));
    let refused = sidecar.stub().await.publish(request).await.map(drop);
    assert_refused(refused, Code::DeadlineExceeded, cause);
    sidecar.process.logs(cause).await;
}

#[tokio::test]
async fn the_ports_for_brokers_give_a_stranger_only_health_and_a_reason() {
    let network = Shape::linked("a-b").start_with_tls().await;
    let (b, operator) = (Port::of_broker(&network, "b"), Port::of_operator(&network));
    let all_refuse = async |dial: &dyn Fn(&Port) -> Channel, saying| {
        assert_refused(bridge(dial(&b), 1).await, Code::Unauthenticated, saying);
        assert_refused(probe(dial(&b), "b").await, Code::Unauthenticated, saying);
        assert_refused(attach(dial(&operator), NETWORK, "a").await, Code::Unauthenticated, saying);
    };
    all_refuse(&|port| port.endpoint().connect_lazy(), "the connection is plaintext").await;
    all_refuse(&|port| port.dial_as_stranger(&network, None), "none was shown").await;

    let (a, now) = (Identity::broker(NETWORK, "a"), SystemTime::now());
    let other_ca = Ca::new(now, DAY).unwrap();
    let foreign = issue(&other_ca, &Identity::broker("shop/other", "a"));
    let expired = ca_of(&network).issue(&[a.dns_name()], now - DAY * 2, DAY).unwrap();
    for (pair, saying) in [
        (foreign, "broker a of shop/other is from another network than default/test"),
        (issue(&other_ca, &a), "is from the CA of another network"),
        (expired, "has expired"),
    ] {
        all_refuse(&|port| port.dial_as_stranger(&network, Some(&pair)), saying).await;
    }

    for port in [b, operator] {
        let mut health = HealthClient::new(port.endpoint().connect_lazy());
        let answer = health.check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(answer.get_ref().status(), ServingStatus::Serving);
    }
}

#[tokio::test]
async fn a_broker_passes_only_for_itself() {
    let network = Shape::linked("a-b c-b").start_with_tls().await;
    let (b, operator) = (Port::of_broker(&network, "b"), Port::of_operator(&network));
    let of_c = issue(&ca_of(&network), &Identity::broker(NETWORK, "c"));
    let as_c = |port: &Port| port.dial(&network, &of_c);
    let denied = |result, wanted| {
        let saying = format!("that of broker c of default/test, not of {wanted}");
        assert_refused(result, Code::PermissionDenied, &saying);
    };
    denied(bridge(as_c(&b), 1).await, "broker a");
    assert_refused(bridge(as_c(&b), 9).await, Code::Unavailable, "has no broker 9");
    denied(probe(as_c(&b), "b").await, "broker b");
    denied(attach(as_c(&operator), NETWORK, "a").await, "broker a");
    denied(attach(as_c(&operator), "shop/other", "c").await, "broker c of shop/other");
    let query = TokenQuery { network: "shop/other".into(), token: String::new() };
    let review = ControlClient::new(as_c(&operator)).review_token(query).await;
    denied(review.map(drop), "a broker of shop/other");

    // Those who dial check too.
    for wanted in [Identity::operator(NETWORK), Identity::broker(NETWORK, "a")] {
        let saying = format!("that of broker b of default/test, not of {wanted}");
        let channel = as_c(&Port(b.0.clone(), wanted));
        assert_refused(bridge(channel, 3).await, Code::Unavailable, &saying);
    }
    let unknown = as_c(&Port(operator.0.clone(), Identity::operator("shop/other")));
    assert_refused(attach(unknown, NETWORK, "c").await, Code::Unavailable, "has no such network");

    bridge(as_c(&b), 3).await.unwrap();
    attach(as_c(&operator), NETWORK, "c").await.unwrap();
}

#[tokio::test]
async fn a_broker_refuses_wrong_files_and_another_networks_operator() {
    let start = || Shape::single().start_with_tls();
    let (ours, theirs) = tokio::join!(start(), start());
    let (data, control) = (ours.data(), theirs.argument("a", "--control"));
    let broker = |name, folder| {
        let (data, anywhere) = (data.display(), "127.0.0.1:0");
        let arguments = format!(
            "broker --name {name} --network {NETWORK} --control {control} --data {data}/spare \
             --listen {anywhere} --peer-listen {anywhere} --tls {data}/{folder}"
        );
        spanmq("", &arguments)
    };
    broker("a", "none").exit().await.assert_failed(1, "cannot read tls.crt");
    let exit = broker("b", "tls/brokers/a").exit().await;
    exit.assert_failed(1, "tls.crt is that of broker a of default/test, not of broker b");
    let saying =
        "the certificate of the operator of default/test is from the CA of another network";
    copy_folder(&data.join("tls/brokers/a"), &data.join("copy"));
    let mut running = broker("a", "copy");
    running.logs(saying).await;
    fs::write(data.join("copy/tls.key"), &ca_of(&ours).pair().key).unwrap();
    running.logs("tls.key is not the key of tls.crt; keeping the last certificates").await;
}

#[tokio::test]
async fn handshakes_that_stall_keep_nobody_out_and_are_dropped() {
    let network = Shape::linked("a-b").start_with_tls().await;
    let mut stalled = Vec::new();
    // More than the port for brokers has room for.
    for (address, count) in [(network.address("b"), 20), (Port::of_broker(&network, "b").0, 600)] {
        for _ in 0..count {
            let mut socket = TcpStream::connect(&address).await.unwrap();
            socket.write_all(b"\x16\x03\x01").await.unwrap();
            stalled.push(socket);
        }
    }
    network.crash("a").await;
    network.fill("b", "queue:q", 0..10).await;
    assert_eq!(network.size("queue:q").await, (10, 0));
    for mut socket in stalled {
        let _ = in_time("the broker to hang up", socket.read_to_end(&mut Vec::new())).await;
    }
}
