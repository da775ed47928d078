//! Dials a broker or the operator, and checks that it is the one who was meant.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use hyper_util::rt::TokioIo;
use rustls::{
    AlertDescription, ClientConfig, DigitallySignedStruct, Error, OtherError, PeerIncompatible,
    SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::verify_tls13_signature,
    pki_types::{CertificateDer, ServerName, UnixTime},
    sign::SingleCertAndKey,
    version::TLS13,
};
use tokio::{net::TcpStream, sync::watch};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{
    codegen::{Service, http::Uri},
    transport::{Channel, Endpoint},
};
use webpki::KeyUsage;

use crate::{
    Credentials, Distrust, Identity,
    credentials::{HTTP2, PROVIDER},
};

/// A broker's credentials as they are now.
pub type Keyring = watch::Receiver<Arc<Credentials>>;

/// Opens channels to one party. Each connection uses the credentials of its moment, so a channel
/// outlives a rotation.
pub struct Dialler {
    endpoint: Endpoint,
    connector: Option<Connector>,
}

impl Dialler {
    /// With no `keyring` it dials in plaintext, and checks nobody.
    pub fn new(endpoint: Endpoint, keyring: Option<Keyring>, peer: Identity) -> Self {
        Self { endpoint, connector: keyring.map(|keyring| Connector { keyring, peer }) }
    }

    pub async fn connect(&self) -> Result<Channel, tonic::transport::Error> {
        match self.connector.clone() {
            Some(connector) => self.endpoint.connect_with_connector(connector).await,
            None => self.endpoint.connect().await,
        }
    }

    pub fn connect_lazy(&self) -> Channel {
        match self.connector.clone() {
            Some(connector) => self.endpoint.connect_with_connector_lazy(connector),
            None => self.endpoint.connect_lazy(),
        }
    }
}

#[derive(Clone)]
struct Connector {
    keyring: Keyring,
    peer: Identity,
}

impl Service<Uri> for Connector {
    type Response = TokioIo<TlsStream<TcpStream>>;
    type Error = Box<dyn std::error::Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (credentials, peer) = (self.keyring.borrow().clone(), self.peer.clone());
        let connect = async move {
            let name = ServerName::try_from(peer.dns_name())?;
            let config = Expected { credentials, peer: peer.clone() }.config()?;
            let socket = TcpStream::connect(uri.authority().map_or("", |it| it.as_str())).await?;
            socket.set_nodelay(true)?;
            match TlsConnector::from(Arc::new(config)).connect(name, socket).await {
                Ok(stream) => Ok(TokioIo::new(stream)),
                Err(error) => Err(explain(&error, &peer).map_or(error.into(), Self::Error::from)),
            }
        };
        connect.boxed()
    }
}

/// `None` where it is the connection that failed.
fn explain(error: &io::Error, peer: &Identity) -> Option<Distrust> {
    Some(Distrust(match error.get_ref()?.downcast_ref::<Error>()? {
        Error::Other(OtherError(distrust)) => distrust.to_string(),
        Error::AlertReceived(AlertDescription::AccessDenied) if peer.broker.is_none() => {
            "this operator stands by, or has no such network".into()
        }
        Error::InvalidMessage(_) => "it does not speak TLS".into(),
        other => format!("the TLS handshake failed: {other}"),
    }))
}

#[derive(Debug)]
struct Expected {
    credentials: Arc<Credentials>,
    peer: Identity,
}

impl Expected {
    fn config(self) -> Result<ClientConfig, Error> {
        let key = SingleCertAndKey::from(self.credentials.key.clone());
        let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_client_cert_resolver(Arc::new(key));
        config.alpn_protocols = vec![HTTP2.into()];
        config.resumption = Resumption::disabled();
        Ok(config)
    }
}

impl ServerCertVerifier for Expected {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let distrust = match self.credentials.recognise(certificate, KeyUsage::server_auth()) {
            Ok(found) if found == self.peer => return Ok(ServerCertVerified::assertion()),
            Ok(found) => {
                Distrust(format!("the certificate is that of {found}, not of {}", self.peer))
            }
            Err(distrust) => distrust,
        };
        Err(Error::Other(OtherError(Arc::new(distrust))))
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
