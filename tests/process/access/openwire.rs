//! As much of an OpenWire client as it takes to log in, send and subscribe, over TLS.

use std::{path::Path, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::harness::{Network, Shape, in_time};

const GREETING: &[u8] = b"\x01ActiveMQ\0\0\0\x0c\0";
const CONNECTION_INFO: u8 = 3;
const CONSUMER_INFO: u8 = 5;
const CONNECTION_ERROR: u8 = 16;
const MESSAGE_DISPATCH: u8 = 21;
const TEXT_MESSAGE: u8 = 28;
const RESPONSE: u8 = 30;
const EXCEPTION_RESPONSE: u8 = 31;
const QUEUE: u8 = 100;
const TOPIC: u8 = 101;

trait Socket: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

pub struct OpenWire {
    socket: Box<dyn Socket>,
    connection: String,
    /// Numbers its consumers and messages.
    count: u64,
}

fn string(text: &str) -> Vec<u8> {
    [&[1][..], &(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

/// An object of this type, whose first field is a string.
fn object(kind: u8, text: &str) -> Vec<u8> {
    [vec![1, kind], string(text)].concat()
}

fn destination(name: &str) -> Vec<u8> {
    let (kind, name) = name.split_once(':').unwrap();
    object(if kind == "queue" { QUEUE } else { TOPIC }, name)
}

impl OpenWire {
    /// With TLS if the network has it. An error is the exception's class and message.
    pub async fn log_in(network: &Network, user: &str, password: &str) -> Result<Self, String> {
        let ca = network.data().join("tls/ca.crt");
        let tls = ca.exists().then_some((&*ca, "localhost"));
        Self::log_in_at(&network.address("a"), tls, user, password).await
    }

    /// `tls` is the CA's file and the server's name.
    pub async fn log_in_at(
        address: &str,
        tls: Option<(&Path, &'static str)>,
        user: &str,
        password: &str,
    ) -> Result<Self, String> {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let socket: Box<dyn Socket> = match tls {
            None => Box::new(socket),
            Some((ca, name)) => {
                let mut roots = RootCertStore::empty();
                roots.add(CertificateDer::from_pem_file(ca).unwrap()).unwrap();
                #[expect(deprecated, reason = "ring is the project's provider")]
                let provider = rustls::crypto::ring::default_provider();
                let config = ClientConfig::builder_with_provider(provider.into())
                    .with_safe_default_protocol_versions()
                    .unwrap()
                    .with_root_certificates(roots);
                let tls = TlsConnector::from(Arc::new(config.with_no_client_auth()));
                Box::new(tls.connect(name.try_into().unwrap(), socket).await.unwrap())
            }
        };
        let connection = format!("ID:test-{}", fastrand::u64(..));
        let (id, client_id) = (object(120, &connection), string("ID:till"));
        let mut client = Self { socket, connection, count: 0 };
        client.write(GREETING).await;
        let fields = [id, client_id, string(password), string(user), vec![0; 6]];
        client.request(CONNECTION_INFO, &fields).await.map(|()| client)
    }

    /// A persistent message with no body.
    pub async fn send(&mut self, to: &str) -> Result<(), String> {
        self.count += 1;
        let producer = [object(123, &self.connection), vec![0; 16]].concat();
        let id = [&[1, 110, 0][..], &producer, &self.count.to_be_bytes(), &[0; 8]].concat();
        let persistent = [&[0; 7][..], &[1], &[0; 8], &[4], &[0; 29]].concat();
        self.request(TEXT_MESSAGE, &[producer, destination(to), vec![0; 2], id, persistent]).await
    }

    /// With a prefetch of 1.
    pub async fn subscribe(&mut self, to: &str, durable: &str) -> Result<(), String> {
        self.count += 1;
        let id = [&object(122, &self.connection)[..], &[0; 8], &self.count.to_be_bytes()].concat();
        let prefetch = [&1_u32.to_be_bytes()[..], &[0; 7]].concat();
        let fields = [id, vec![0], destination(to), prefetch, string(durable), vec![0; 4]];
        self.request(CONSUMER_INFO, &fields).await
    }

    pub async fn await_message(&mut self) {
        self.next(&[MESSAGE_DISPATCH]).await.unwrap();
    }

    /// Waits until the broker has closed the connection, and gives the last error that it sent.
    pub async fn ended(mut self) -> String {
        let mut last = String::new();
        while let Some(frame) = self.next(&[CONNECTION_ERROR]).await {
            last = String::from_utf8_lossy(&frame).into();
        }
        last
    }

    async fn request(&mut self, kind: u8, fields: &[Vec<u8>]) -> Result<(), String> {
        self.write(&[&[kind, 0, 0, 0, 1, 1][..], &fields.concat()].concat()).await;
        match self.next(&[RESPONSE, EXCEPTION_RESPONSE]).await.expect("a response") {
            frame if frame[0] == RESPONSE => Ok(()),
            frame => Err(String::from_utf8_lossy(&frame[10..]).into()),
        }
    }

    async fn write(&mut self, frame: &[u8]) {
        let framed = [&(frame.len() as u32).to_be_bytes(), frame].concat();
        self.socket.write_all(&framed).await.unwrap();
        self.socket.flush().await.unwrap();
    }

    /// The next frame of one of these kinds, or `None` at the end.
    async fn next(&mut self, kinds: &[u8]) -> Option<Vec<u8>> {
        let read = async {
            loop {
                let mut frame = vec![0; self.socket.read_u32().await.ok()? as usize];
                self.socket.read_exact(&mut frame).await.ok()?;
                if kinds.contains(&frame[0]) {
                    return Some(frame);
                }
            }
        };
        in_time("a frame", read).await
    }
}

/// An error would reach the exception listener of a program that is in the midst of a failover.
#[tokio::test]
async fn a_client_that_has_only_greeted_is_sent_away_with_no_error() {
    let mut network = Shape::single().start().await;
    let socket = Box::new(TcpStream::connect(network.address("a")).await.unwrap());
    let mut client = OpenWire { socket, connection: String::new(), count: 0 };
    client.write(GREETING).await;
    client.next(&GREETING[..1]).await.expect("the broker's greeting");
    assert_eq!(tokio::join!(client.ended(), network.stop()).0, "");
}
