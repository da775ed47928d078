//! One party's certificate and key, and the CAs that it trusts.

use std::sync::{Arc, LazyLock};

use rustls::{
    CipherSuite, ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, TrustAnchor, UnixTime, pem::PemObject},
    server::NoServerSessionStorage,
    sign::{CertifiedKey, SingleCertAndKey},
};
use webpki::{EndEntityCert, KeyUsage};
use xxhash_rust::xxh3::xxh3_64;

use crate::Identity;

/// The files of a broker's folder of credentials, and the keys of its Secret.
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const KEY_FILE: &str = "tls.key";
pub const CA_FILE: &str = "ca.crt";

pub(crate) const HTTP2: &[u8] = b"h2";
/// A client that names protocols, and none of these, is refused. A browser's WebSocket names only
/// the second.
const CLIENT_PROTOCOLS: [&[u8]; 5] = [HTTP2, b"http/1.1", b"amqp", b"mqtt", b"stomp"];
#[expect(deprecated, reason = "ring has no post-quantum key exchange, and is chosen even so")]
pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = ring::default_provider();
    // It is as strong as the P-256 keys of the certificates, and quicker than AES-256.
    provider.cipher_suites.sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
});

/// Why the other side's certificate is refused.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Distrust(pub(crate) String);

/// Tells the operator which files a broker has loaded. It is no proof of anything.
pub fn fingerprint(certificate: &str, cas: &str) -> u64 {
    xxh3_64([certificate, cas].concat().as_bytes())
}

#[derive(Debug)]
pub struct Credentials {
    identity: Identity,
    fingerprint: u64,
    pub(crate) key: Arc<CertifiedKey>,
    cas: Vec<TrustAnchor<'static>>,
    for_clients: Arc<ServerConfig>,
}

impl Credentials {
    /// From PEM. An error names the file that is at fault.
    pub fn new(certificate: &str, key: &str, cas: &str) -> Result<Self, String> {
        let der = CertificateDer::from_pem_slice(certificate.as_bytes())
            .map_err(|_| format!("{CERTIFICATE_FILE} is not a certificate in PEM"))?;
        let identity = (EndEntityCert::try_from(&der).ok().and_then(|it| holder(&it)))
            .ok_or(format!("{CERTIFICATE_FILE} is not one that the operator issued"))?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
            .map_err(|_| format!("{KEY_FILE} is not a private key in PEM"))?;
        let key = (CertifiedKey::from_der(vec![der], key, &PROVIDER).map(Arc::new))
            .map_err(|_| format!("{KEY_FILE} is not the key of {CERTIFICATE_FILE}"))?;
        let anchors = CertificateDer::pem_slice_iter(cas.as_bytes())
            .map(|der| Some(webpki::anchor_from_trusted_cert(&der.ok()?).ok()?.to_owned()));
        let anchors = (anchors.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()))
            .ok_or(format!("{CA_FILE} is not a list of certificates in PEM"))?;

        let for_clients = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(key.clone())));
        Ok(Self {
            identity,
            fingerprint: fingerprint(certificate, cas),
            key,
            cas: anchors,
            for_clients: serving(&CLIENT_PROTOCOLS, for_clients),
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// For the client port, where no certificate is asked for.
    pub fn for_clients(&self) -> Arc<ServerConfig> {
        self.for_clients.clone()
    }

    /// Whose `certificate` is, if this network's CA signed it. The handshake must show that the
    /// other side has its key.
    pub(crate) fn recognise(
        &self,
        certificate: &CertificateDer,
        usage: KeyUsage,
    ) -> Result<Identity, Distrust> {
        let foreign = || Distrust("the certificate is not that of a broker or an operator".into());
        let certificate = EndEntityCert::try_from(certificate).map_err(|_| foreign())?;
        let (claimed, ours) = (holder(&certificate).ok_or_else(foreign)?, &self.identity.network);
        let (algorithms, now) = (PROVIDER.signature_verification_algorithms.all, UnixTime::now());
        let path = certificate.verify_for_usage(algorithms, &self.cas, &[], now, usage, None, None);
        let fault = match path {
            _ if claimed.network != *ours => format!("is from another network than {ours}"),
            Ok(_) => return Ok(claimed),
            Err(webpki::Error::UnknownIssuer) => {
                "is from the CA of another network, or one that is not trusted yet or any more"
                    .into()
            }
            Err(webpki::Error::CertExpired { .. }) => "has expired".into(),
            Err(webpki::Error::CertNotValidYet { .. }) => "is not valid yet: check clocks".into(),
            Err(error) => format!("is not valid: {error}"),
        };
        Err(Distrust(format!("the certificate of {claimed} {fault}")))
    }
}

pub(crate) fn holder(certificate: &EndEntityCert) -> Option<Identity> {
    certificate.valid_dns_names().find_map(Identity::from_dns_name)
}

/// No session is resumed, so each connection is checked against the CAs of its time.
pub(crate) fn serving(protocols: &[&[u8]], mut config: ServerConfig) -> Arc<ServerConfig> {
    config.ignore_client_order = true;
    config.alpn_protocols = protocols.iter().map(|it| it.to_vec()).collect();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}
