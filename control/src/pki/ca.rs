//! A certificate authority and what it issues, as PEM. The keys that it makes are ECDSA P-256.

use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, date_time_ymd,
};
use rustls::{
    RootCertStore,
    client::{verify_server_cert_signed_by_trust_anchor, verify_server_name},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};
use serde::{Deserialize, Serialize};
use x509_parser::parse_x509_certificate;
use xxhash_rust::xxh3::xxh3_64;

use super::ca_key::CaKey;

/// Certificates are dated back by this much, for machines whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_hours(1);
const PEM_END: &str = "-----END CERTIFICATE-----";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a certificate: {0}")]
    Make(#[from] rcgen::Error),
    #[error("it is not a certificate in PEM")]
    Unreadable,
    #[error("the certificate is not a CA's")]
    NoCa,
    #[error("the key is not an unencrypted RSA, P-256, P-384 or Ed25519 key in PEM")]
    UnreadableKey,
    #[error("the key is not the certificate's, or the CA may not sign for a broker")]
    Foreign,
    #[error("the CA has run out")]
    Expired,
    #[error(
        "a later release of the operator wrote the network's CA or its record of sites: upgrade this one"
    )]
    Newer,
}

/// A certificate and its private key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PemPair {
    pub certificate: String,
    pub key: String,
}

impl fmt::Debug for PemPair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("PemPair").field("certificate", &self.certificate).finish_non_exhaustive()
    }
}

impl PemPair {
    /// Whether the key is the certificate's, and one who trusts the bundle `cas` would take it
    /// for each of `names` at the time `at`.
    pub fn is_valid(&self, cas: &str, names: &[String], at: SystemTime) -> bool {
        self.verify(cas, names, at).is_some()
    }

    fn verify(&self, cas: &str, names: &[String], at: SystemTime) -> Option<()> {
        #[expect(deprecated, reason = "ring is chosen although it is not post-quantum")]
        let provider = rustls::crypto::ring::default_provider();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(cas.as_bytes()).flatten());
        let der = CertificateDer::from_pem_slice(self.certificate.as_bytes()).ok()?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok()?;
        CertifiedKey::from_der(vec![der.clone()], key, &provider).ok()?;

        let (parsed, at) = (ParsedCertificate::try_from(&der).ok()?, since_epoch(at));
        let (at, algorithms) =
            (UnixTime::since_unix_epoch(at), provider.signature_verification_algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], at, algorithms).ok()?;
        names.iter().try_for_each(|name| {
            verify_server_name(&parsed, &ServerName::try_from(name.as_str()).ok()?).ok()
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ca {
    /// The certificate may be followed by those that lead to its root.
    pair: PemPair,
    /// The first of those.
    certificate: String,
    is_root: bool,
    expiry: SystemTime,
}

impl Ca {
    pub fn new(now: SystemTime, lifetime: Duration) -> Result<Self, Error> {
        let key = KeyPair::generate()?;
        let certificate = dated(ca_params(&key), now, now + lifetime).self_signed(&key)?.pem();
        Self::from_pair(PemPair { certificate, key: key.serialize_pem() })
    }

    /// Loads a CA from what [`Ca::pair`] gave, or from a user's files, and checks that it can sign.
    pub fn from_pair(pair: PemPair) -> Result<Self, Error> {
        let der = first_certificate(&pair.certificate)?;
        let (_, parsed) = parse_x509_certificate(&der).map_err(|_| Error::Unreadable)?;
        if !parsed.is_ca() {
            return Err(Error::NoCa);
        }
        let end = pair.certificate.find(PEM_END).ok_or(Error::Unreadable)?;
        let (certificate, is_root) = (
            format!("{}{PEM_END}\n", &pair.certificate[..end]),
            parsed.subject() == parsed.issuer(),
        );
        let ca = Self { expiry: expiry(&certificate)?, certificate, is_root, pair };
        let trial = ca.issue(&[], ca.expiry, Duration::ZERO)?;
        trial.is_valid(ca.certificate(), &[], ca.expiry).then_some(ca).ok_or(Error::Foreign)
    }

    pub fn pair(&self) -> &PemPair {
        &self.pair
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn expiry(&self) -> SystemTime {
        self.expiry
    }

    /// A certificate with a new key, for a server or a client with these DNS names or IP
    /// addresses. It does not outlast the CA.
    pub fn issue(
        &self,
        names: &[String],
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<PemPair, Error> {
        let key = KeyPair::generate()?;
        Ok(PemPair {
            certificate: self.sign(names, &key, now, lifetime)?,
            key: key.serialize_pem(),
        })
    }

    /// The same for a key that somebody else has made.
    pub(super) fn sign(
        &self,
        names: &[String],
        key: &impl PublicKeyData,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<String, Error> {
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name = common_name("spanmq".into());
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let params = dated(params, now, self.expiry.min(now + lifetime));

        let der = first_certificate(&self.certificate)?;
        let (_, parsed) = parse_x509_certificate(&der).map_err(|_| Error::Unreadable)?;
        let ca_key = CaKey::read(&self.pair.key, &parsed.public_key().subject_public_key.data);
        let issuer = Issuer::from_ca_cert_der(&der, ca_key.ok_or(Error::UnreadableKey)?)?;
        let mut certificate = params.signed_by(key, &issuer)?.pem();
        if !self.is_root {
            // For a client that trusts only the root.
            certificate += &self.pair.certificate;
        }
        Ok(certificate)
    }
}

fn first_certificate(pem: &str) -> Result<CertificateDer<'static>, Error> {
    CertificateDer::from_pem_slice(pem.as_bytes()).map_err(|_| Error::Unreadable)
}

fn ca_params(key: &KeyPair) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name =
        common_name(format!("spanmq CA {:016x}", xxh3_64(key.public_key_raw())));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn common_name(name: String) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

fn dated(mut params: CertificateParams, now: SystemTime, end: SystemTime) -> CertificateParams {
    let date = |seconds| date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
    params.not_before = date(since_epoch(now).saturating_sub(CLOCK_SKEW).as_secs());
    params.not_after = date(since_epoch(end).as_secs());
    params
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// When the first certificate in `pem` runs out.
pub fn expiry(pem: &str) -> Result<SystemTime, Error> {
    let der = first_certificate(pem)?;
    let (_, certificate) = parse_x509_certificate(&der).map_err(|_| Error::Unreadable)?;
    let seconds = u64::try_from(certificate.validity().not_after.timestamp());
    Ok(UNIX_EPOCH + Duration::from_secs(seconds.map_err(|_| Error::Unreadable)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn now() -> SystemTime {
        UNIX_EPOCH + DAY * 20_000
    }

    #[test]
    fn a_certificate_is_valid_for_its_names_its_time_and_its_ca() {
        let [ca, other] = [(); 2].map(|()| Ca::new(now(), DAY * 10).unwrap());
        let names = ["a.example".to_owned(), "127.0.0.1".to_owned()];
        let pair = Ca::from_pair(ca.pair().clone()).unwrap().issue(&names, now(), DAY).unwrap();
        let both = [other.certificate(), ca.certificate()].concat();
        assert!(pair.is_valid(&both, &names, now() - CLOCK_SKEW));
        assert!(!pair.is_valid(other.certificate(), &names, now()));
        assert!(!pair.is_valid(&both, &["b.example".into()], now()));
        assert!(!pair.is_valid(&both, &names, now() + DAY * 2));
        assert!(!PemPair { key: ca.pair().key.clone(), ..pair }.is_valid(&both, &names, now()));
    }

    #[test]
    fn expiry_is_read_in_both_of_its_forms_and_never_passes_that_of_the_ca() {
        let ca = Ca::new(now(), DAY * 20_000).unwrap();
        let end = |days| expiry(&ca.issue(&[], now(), DAY * days).unwrap().certificate).unwrap();
        assert_eq!([end(1), end(30_000)], [now() + DAY, now() + DAY * 20_000]);
    }

    #[test]
    fn a_ca_that_could_not_sign_is_refused() {
        let [ca, other] = [(); 2].map(|()| Ca::new(now(), DAY).unwrap().pair);
        let with = |certificate: &str, key: &str| {
            Ca::from_pair(PemPair { certificate: certificate.into(), key: key.into() })
        };
        assert!(matches!(with(&ca.certificate, &other.key), Err(Error::Foreign)));
        assert!(matches!(with(&ca.certificate, "x"), Err(Error::UnreadableKey)));
        assert!(matches!(with(&ca.key, &ca.key), Err(Error::Unreadable)));
    }
}
