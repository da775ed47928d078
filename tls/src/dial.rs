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
    Asked, Chain, Credentials, Digest, Distrust, Identity,
    credentials::{HTTP2, PROVIDER},
    registrar::check_registrar,
    short_digest,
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
        Self::with(
            endpoint,
            keyring.map(|it| move || Call::Party(it.borrow().clone(), peer.clone())),
        )
    }

    /// The same for a `peer` at this broker's own site, whichever its certificate names then.
    pub fn nearby(endpoint: Endpoint, keyring: Option<Keyring>, peer: Identity) -> Self {
        let call = move |own: Arc<Credentials>| {
            let peer = peer.clone().at(own.identity().site.clone());
            Call::Party(own, peer)
        };
        Self::with(endpoint, keyring.map(|it| move || call(it.borrow().clone())))
    }

    /// For a site with this `key`, to the operator that the CA with this digest has vouched for.
    pub fn to_registrar(endpoint: Endpoint, network: String, ca: Digest, key: Chain) -> Self {
        let call = move || Call::Registrar { network: network.clone(), ca, key: key.clone() };
        Self::with(endpoint, Some(call))
    }

    fn with(endpoint: Endpoint, call: Option<impl Fn() -> Call + Send + Sync + 'static>) -> Self {
        Self { endpoint, connector: call.map(|it| -> Connector { Arc::new(it) }) }
    }

    pub async fn connect(&self) -> Result<Channel, tonic::transport::Error> {
        let Some(tls) = self.connector.clone() else { return self.endpoint.connect().await };
        self.endpoint.connect_with_connector(service_fn(move |uri| tls().connect(uri))).await
    }

    pub fn connect_lazy(&self) -> Channel {
        let Some(tls) = self.connector.clone() else { return self.endpoint.connect_lazy() };
        self.endpoint.connect_with_connector_lazy(service_fn(move |uri| tls().connect(uri)))
    }
}

type Connector = Arc<dyn Fn() -> Call + Send + Sync>;

/// What one connection shows, and the only server that it accepts.
#[derive(Debug)]
enum Call {
    Party(Arc<Credentials>, Identity),
    Registrar { network: String, ca: Digest, key: Chain },
}

impl Call {
    async fn connect(self, uri: Uri) -> Result<TokioIo<TlsStream<TcpStream>>, StdError> {
        let (asked, key) = match &self {
            Self::Party(own, peer) => (Asked::Party(peer.clone()), own.key.clone()),
            Self::Registrar { network, ca, key } => {
                (Asked::Registrar { network: network.clone(), ca: short_digest(ca) }, key.0.clone())
            }
        };
        let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        config.alpn_protocols = vec![HTTP2.into()];
        config.resumption = Resumption::disabled();
        let name = ServerName::try_from(asked.dns_name())?;
        let socket = TcpStream::connect(uri.authority().map_or("", |it| it.as_str())).await?;
        socket.set_nodelay(true)?;
        match TlsConnector::from(Arc::new(config)).connect(name, socket).await {
            Ok(stream) => Ok(TokioIo::new(stream)),
            Err(error) => Err(explain(&error, &asked).unwrap_or(error.into())),
        }
    }
}

/// `None` where it is the connection that failed. It is a [`Distrust`] if the server is the wrong one.
fn explain(error: &io::Error, asked: &Asked) -> Option<StdError> {
    let is_broker = matches!(asked, Asked::Party(Identity { broker: Some(_), .. }));
    Some(match error.get_ref()?.downcast_ref::<Error>()? {
        Error::Other(OtherError(distrust)) => Distrust(distrust.to_string()).into(),
        Error::AlertReceived(AlertDescription::AccessDenied) if !is_broker => {
            "this operator stands by, or has no such network".into()
        }
        Error::InvalidMessage(_) => Distrust("it does not speak TLS".into()).into(),
        other => format!("the TLS handshake failed: {other}").into(),
    })
}

impl ServerCertVerifier for Call {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        others: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let checked = match self {
            Self::Party(own, peer) => match own.recognise(certificate, KeyUsage::server_auth()) {
                Ok(found) if found != *peer => {
                    Err(Distrust(format!("the certificate is that of {found}, not of {peer}")))
                }
                recognised => recognised.map(drop),
            },
            Self::Registrar { network, ca, .. } => {
                check_registrar(network, ca, certificate, others)
            }
        };
        checked.map_err(|distrust| Error::Other(OtherError(Arc::new(distrust))))?;
        Ok(ServerCertVerified::assertion())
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
