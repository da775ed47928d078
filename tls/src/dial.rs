//! Dials a broker or the operator, and checks that it is the one who was meant.

use std::{io, sync::Arc};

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
    codegen::{StdError, http::Uri},
    transport::{Channel, Endpoint},
};
use tower::service_fn;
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
        let Some(tls) = self.connector.clone() else { return self.endpoint.connect().await };
        self.endpoint.connect_with_connector(service_fn(move |uri| tls.clone().connect(uri))).await
    }

    pub fn connect_lazy(&self) -> Channel {
        let Some(tls) = self.connector.clone() else { return self.endpoint.connect_lazy() };
        self.endpoint.connect_with_connector_lazy(service_fn(move |uri| tls.clone().connect(uri)))
    }
}

#[derive(Clone)]
struct Connector {
    keyring: Keyring,
    peer: Identity,
}

impl Connector {
    async fn connect(self, uri: Uri) -> Result<TokioIo<TlsStream<TcpStream>>, StdError> {
        let (credentials, peer) = (self.keyring.borrow().clone(), self.peer);
        let name = ServerName::try_from(peer.dns_name())?;
        let config = PeerVerifier { credentials, peer: peer.clone() }.config()?;
        let socket = TcpStream::connect(uri.authority().map_or("", |it| it.as_str())).await?;
        socket.set_nodelay(true)?;
        match TlsConnector::from(Arc::new(config)).connect(name, socket).await {
            Ok(stream) => Ok(TokioIo::new(stream)),
            Err(error) => Err(explain(&error, &peer).map_or(error.into(), StdError::from)),
        }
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

/// Accepts a server only if it has the certificate of `peer`.
#[derive(Debug)]
struct PeerVerifier {
    credentials: Arc<Credentials>,
    peer: Identity,
}

impl PeerVerifier {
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

impl ServerCertVerifier for PeerVerifier {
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
