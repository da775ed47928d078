//! A port for brokers: learns who is on each connection, for its services to check.
//!
//! An unidentified caller is let in too, briefly and for a few bytes. That way its calls are
//! refused with a reason, and the kubelet, which speaks no TLS, can ask for gRPC health.

use std::{
    convert::Infallible,
    io::{self, ErrorKind},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, ServerConfig,
    SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::verify_tls13_signature,
    pki_types::{CertificateDer, UnixTime},
    server::{
        ClientHello, ResolvesServerCert,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use tokio::{net::TcpStream, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use webpki::KeyUsage;

use crate::{
    Asked, Credentials, Peer, PeerConnection, PendingConnections, Registrar, Socket,
    begins_with_tls,
    credentials::{HTTP2, PROVIDER, serving},
    handshake,
    registrar::key_digest,
};

const MAX_UNIDENTIFIED: usize = 512;
const WARN_EVERY: Duration = Duration::from_secs(10);

/// Says how to answer a caller, by whom it asks for.
pub type Directory = Arc<dyn Fn(Option<&Asked>) -> Option<Answer> + Send + Sync>;

pub enum Answer {
    /// The caller is to have a certificate from one of these CAs.
    Party(Arc<Credentials>),
    Registrar(Registrar),
}

/// Gives the connections of a port, which has TLS if there is a `directory`.
pub fn accept(
    sockets: impl Stream<Item = TcpStream> + Send + 'static,
    directory: Option<Directory>,
) -> impl Stream<Item = Result<PeerConnection, Infallible>> {
    let (acceptor, pending) =
        (directory.map(PeerAcceptor::new).map(Arc::new), PendingConnections::new(MAX_UNIDENTIFIED));
    let (sender, connections) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut sockets = std::pin::pin!(sockets.take_until(sender.closed()));
        while let Some(socket) = sockets.next().await {
            let (acceptor, sender, mut evicted) =
                (acceptor.clone(), sender.clone(), pending.add().boxed());
            tokio::spawn(async move {
                let (socket, peer) = match acceptor {
                    None => (Socket::Left(socket), Peer::Unchecked),
                    Some(acceptor) => tokio::select! {
                        biased;
                        identified = acceptor.identify(socket) => identified.ok()?,
                        () = &mut evicted => return None,
                    },
                };
                sender.send(Ok(PeerConnection::new(socket, peer, evicted))).await.ok()
            });
        }
    });
    ReceiverStream::new(connections)
}

/// Makes the TLS handshake, and finds whose certificate the caller has shown.
struct PeerAcceptor {
    config: Arc<ServerConfig>,
    directory: Directory,
    warned_at: Mutex<Option<Instant>>,
}

impl PeerAcceptor {
    fn new(directory: Directory) -> Self {
        let config = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(Arc::new(KeyOnly))
            .with_cert_resolver(Arc::new(ByName(directory.clone())));
        Self { config: serving(&[HTTP2], config), directory, warned_at: Mutex::default() }
    }

    async fn identify(&self, socket: TcpStream) -> io::Result<(Socket, Peer)> {
        let refusal = |lack| {
            format!(
                "this port needs TLS with the certificate of a broker, and {lack}; it is not the \
                 port for clients"
            )
        };
        if !begins_with_tls(&socket).await? {
            let why = refusal("the connection is plaintext");
            return Ok((Socket::Left(socket), Peer::Unidentified(why)));
        }
        let stream = handshake(socket, self.config.clone()).await?;
        let (socket, session) = stream.get_ref();
        let asked = session.server_name().and_then(Asked::from_dns_name);
        let answer = (self.directory)(asked.as_ref()).ok_or(ErrorKind::NotFound)?;
        let peer = match (session.peer_certificates().and_then(<[_]>::first), answer) {
            (None, _) => Peer::Unidentified(refusal("none was shown")),
            (Some(shown), Answer::Registrar(Registrar { members, .. })) => {
                let (asked, key) = asked.zip(key_digest(shown)).ok_or(ErrorKind::InvalidData)?;
                Peer::Site {
                    network: asked.network().into(),
                    is_member: members.contains(&key),
                    key,
                }
            }
            (Some(shown), Answer::Party(credentials)) => {
                match credentials.recognise(shown, KeyUsage::client_auth()) {
                    Ok(identity) => Peer::Known(identity),
                    Err(why) => {
                        self.warn(&format!("refused {}: {why}", socket.peer_addr()?));
                        Peer::Unidentified(why.0)
                    }
                }
            }
        };
        Ok((Socket::Right(stream), peer))
    }

    fn warn(&self, message: &str) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_none_or(|it| it.elapsed() > WARN_EVERY) {
            *warned_at = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

/// Chooses this side's certificate by the name that the caller asks for.
struct ByName(Directory);

impl std::fmt::Debug for ByName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("ByName")
    }
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(match self.0(hello.server_name().and_then(Asked::from_dns_name).as_ref())? {
            Answer::Party(credentials) => credentials.key.clone(),
            Answer::Registrar(registrar) => registrar.chain.0,
        })
    }
}

/// Checks only that the caller has the key of the certificate that it shows. `PeerAcceptor`
/// checks the certificate, as a failed handshake could not say what is wrong with it.
#[derive(Debug)]
struct KeyOnly;

impl ClientCertVerifier for KeyOnly {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
