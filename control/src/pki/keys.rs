//! The keys that a site makes. They never leave it.

use rcgen::{CertificateParams, KeyPair, PublicKeyData};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::parse_x509_certificate;

use super::{Error, PemPair};

/// A key that waits for its certificate.
pub struct NewKey(KeyPair);

impl NewKey {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(KeyPair::generate()?))
    }

    /// In DER.
    pub fn public(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }

    /// `None` unless the certificate is for this key.
    pub fn pair_with(&self, certificate: &str) -> Option<PemPair> {
        let der = CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?;
        let is_ours = parse_x509_certificate(&der).ok()?.1.public_key().raw == self.public();
        is_ours.then(|| PemPair { certificate: certificate.into(), key: self.0.serialize_pem() })
    }
}

/// A new key, in a certificate that only carries it through a TLS handshake.
pub fn self_signed() -> Result<PemPair, Error> {
    let key = KeyPair::generate()?;
    let certificate = CertificateParams::default().self_signed(&key)?.pem();
    Ok(PemPair { certificate, key: key.serialize_pem() })
}
