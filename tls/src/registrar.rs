//! TLS between a site and the operator. It must work after a site has missed any number of
//! rotations, so neither side goes by the CAs of the day. The operator knows a site by its key, and
//! the site knows the operator by the last CA that it has heard of.

use std::{collections::BTreeSet, sync::Arc};

use ring::digest::{SHA256, digest};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};
use webpki::{EndEntityCert, KeyUsage};

use crate::{
    Distrust,
    credentials::{PROVIDER, holder},
    registrar_name,
};

/// SHA-256, of a CA's certificate or of a site's public key.
pub type Digest = [u8; 32];

pub fn sha256(bytes: &[u8]) -> Digest {
    digest(&SHA256, bytes).as_ref().try_into().expect("it has 32 bytes")
}

/// The start of a digest, for where a name has no room for all of it.
pub fn short_digest(digest: &Digest) -> u64 {
    digest[..8].iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Of the first certificate in `pem`.
pub fn certificate_digest(pem: &str) -> Option<Digest> {
    Some(sha256(&CertificateDer::from_pem_slice(pem.as_bytes()).ok()?))
}

/// Certificates and the key of the first, ready to be shown.
#[derive(Clone, Debug)]
pub struct Chain(pub(crate) Arc<CertifiedKey>);

impl Chain {
    /// From PEM.
    pub fn new(certificates: &str, key: &str) -> Option<Self> {
        let chain = CertificateDer::pem_slice_iter(certificates.as_bytes());
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok()?;
        let chain = chain.collect::<Result<_, _>>().ok()?;
        Some(Self(CertifiedKey::from_der(chain, key, &PROVIDER).ok()?.into()))
    }
}

/// How the operator answers the sites of one network.
#[derive(Clone)]
pub struct Registrar {
    /// Its certificate, and then the CA's.
    pub chain: Chain,
    /// The keys of the sites that have joined. Any other caller gets a stranger's allowance.
    pub members: Arc<BTreeSet<Digest>>,
}

pub(crate) fn key_digest(certificate: &CertificateDer) -> Option<Digest> {
    Some(sha256(&EndEntityCert::try_from(certificate).ok()?.subject_public_key_info()))
}

/// Checks that a server is the operator of `network`, by the word of the CA with this digest.
pub(crate) fn check_registrar(
    network: &str,
    ca: &Digest,
    certificate: &CertificateDer,
    others: &[CertificateDer],
) -> Result<(), Distrust> {
    let mismatch =
        |why: &str| Distrust(format!("the server does not match the CA's fingerprint: {why}"));
    let shown = EndEntityCert::try_from(certificate)
        .map_err(|_| mismatch("its certificate is unreadable"))?;
    if let Some(other) = holder(&shown).filter(|it| it.network != network) {
        let other = other.network.escape_debug().to_string();
        return Err(Distrust(format!(
            "the server is of another network: {other}, and not {network}"
        )));
    }
    if holder(&shown).is_some() {
        return Err(Distrust("the server is a broker that is not exposed".into()));
    }
    let anchor = others.iter().find(|it| sha256(it) == *ca);
    let anchor = anchor.and_then(|it| webpki::anchor_from_trusted_cert(it).ok());
    let anchors = [anchor.ok_or_else(|| {
        mismatch("it has another CA, so it is of another network, or of one that was made anew")
    })?];
    let (algorithms, now) = (PROVIDER.signature_verification_algorithms.all, UnixTime::now());
    let usage = KeyUsage::server_auth();
    match shown.verify_for_usage(algorithms, &anchors, &[], now, usage, None, None) {
        Ok(_) if shown.valid_dns_names().any(|it| it == registrar_name(network)) => Ok(()),
        Ok(_) => Err(mismatch("its certificate is not the operator's")),
        Err(webpki::Error::CertExpired { .. } | webpki::Error::CertNotValidYet { .. }) => {
            Err(Distrust(
                "the server's certificate is not valid now: check this machine's clock".into(),
            ))
        }
        Err(_) => Err(mismatch("that CA has not signed its certificate")),
    }
}
