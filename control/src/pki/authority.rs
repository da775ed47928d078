//! A network's CA, and the steps by which another replaces it. All of its state is in its files,
//! so whoever reads them can go on from any point.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use rcgen::SubjectPublicKeyInfo;
use serde::{Deserialize, Serialize};
use serde_json::json;
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, fingerprint};
use xxhash_rust::xxh3::xxh3_64;

use super::{Ca, Error, PemPair, expiry};

const DAY: Duration = Duration::from_hours(24);
const CA_LIFETIME: Duration = DAY.saturating_mul(5 * 365);
const CA_MARGIN: Duration = DAY.saturating_mul(2 * 365);
const LIFETIME: Duration = DAY.saturating_mul(365);
/// A certificate is renewed with this much left, and so a network runs this long on its own.
const MARGIN: Duration = DAY.saturating_mul(270);

/// Format 2 has a CA that a user gave. The operator's own is still written as format 1.
const FORMAT: u64 = 2;
const STATE_FILE: &str = "state.json";

/// Texts by their names: the data of a Secret or a ConfigMap.
pub type Files = BTreeMap<String, String>;

/// A rotation has everybody trust both CAs, then issues from the new one, then drops the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RotationStep {
    Trusting,
    Issuing,
    Dropping,
}

/// Which CA a network is to have.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// One that the operator makes, and replaces in time.
    Own,
    Given(&'a Ca),
    /// The user's, which cannot be read just now. The network keeps the one that it has.
    Unusable,
}

impl<'a> Source<'a> {
    pub(super) fn given(self) -> Option<&'a Ca> {
        if let Self::Given(ca) = self { Some(ca) } else { None }
    }
}

#[derive(Clone, Debug)]
pub struct Authority {
    /// The newest CA.
    ca: Ca,
    /// The certificates of the CAs that are trusted beside `ca`, until `Dropping`.
    old_cas: String,
    /// The previous CA, which still signs while `Trusting`. `None` if its key was lost.
    old: Option<Ca>,
    state: State,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct State {
    format: u64,
    step: Option<RotationStep>,
    /// When everybody's files were first seen to be those of this step, in Unix seconds.
    handed_out: Option<u32>,
    /// A hash of the last request for a rotation that was taken up.
    request: u64,
}

impl State {
    fn is_given(&self) -> bool {
        self.format == FORMAT
    }
}

impl Authority {
    /// Takes the `given` CA, or makes one. If the brokers still trust `old_cas`, a rotation away
    /// from those begins.
    pub fn create(
        given: Option<&Ca>,
        old_cas: Option<&str>,
        request: &str,
        now: SystemTime,
    ) -> Result<Self, Error> {
        let (step, request) =
            (old_cas.map(|_| RotationStep::Trusting), xxh3_64(request.as_bytes()));
        Ok(Self {
            ca: given.cloned().map_or_else(|| Ca::new(now, CA_LIFETIME), Ok)?,
            old_cas: old_cas.unwrap_or_default().into(),
            old: None,
            state: State {
                format: if given.is_some() { FORMAT } else { 1 },
                step,
                handed_out: None,
                request,
            },
        })
    }

    /// `None` if the files are damaged.
    pub fn read(files: &Files) -> Result<Option<Self>, Error> {
        let text = |name| files.get(name).cloned().unwrap_or_default();
        let ca = |certificate, key| {
            Ca::from_pair(PemPair { certificate: text(certificate), key: text(key) }).ok()
        };
        let state: serde_json::Value = serde_json::from_str(&text(STATE_FILE)).unwrap_or_default();
        if state["format"].as_u64() > Some(FORMAT) {
            return Err(Error::Newer);
        }
        let (old_cas, old) =
            (text("old.crt"), ca("old-chain.crt", "old.key").or_else(|| ca("old.crt", "old.key")));
        let found = ca("ca.crt", "ca.key").zip(State::deserialize(state).ok());
        Ok(found.map(|(ca, state)| Self { ca, old_cas, old, state }))
    }

    pub fn files(&self) -> Files {
        let old_key = self.old.as_ref().map_or("", |old| &old.pair().key);
        let old_chain = self.old.as_ref().map(|old| &*old.pair().certificate);
        let files = [
            ("ca.crt", &*self.ca.pair().certificate),
            ("ca.key", &self.ca.pair().key),
            ("old.crt", &self.old_cas),
            ("old.key", old_key),
            ("old-chain.crt", old_chain.filter(|chain| *chain != self.old_cas).unwrap_or_default()),
            (STATE_FILE, &json!(self.state).to_string()),
        ];
        let files = files.into_iter().filter(|(_, text)| !text.is_empty());
        files.map(|(name, text)| (name.into(), text.into())).collect()
    }

    pub fn step(&self) -> Option<RotationStep> {
        self.state.step
    }

    pub fn expiry(&self) -> SystemTime {
        self.signer().expiry()
    }

    pub fn handed_out(&self) -> Option<SystemTime> {
        self.state.handed_out.map(|it| SystemTime::UNIX_EPOCH + Duration::from_secs(it.into()))
    }

    /// Every CA to trust now.
    pub fn bundle(&self) -> String {
        [self.ca.certificate(), &self.old_cas].concat()
    }

    /// Changes with each step of a rotation.
    pub fn fingerprint(&self) -> u64 {
        fingerprint(self.signer().certificate(), &self.bundle())
    }

    pub fn signer(&self) -> &Ca {
        self.old.as_ref().unwrap_or(&self.ca)
    }

    /// Begins a rotation if one is due or asked for. A request waits for the one under way.
    pub fn rotate_if_due(
        &mut self,
        source: Source,
        request: &str,
        now: SystemTime,
    ) -> Result<(), Error> {
        let is_asked = !request.is_empty() && xxh3_64(request.as_bytes()) != self.state.request;
        let is_due = match source {
            Source::Own => is_asked || self.state.is_given() || self.ca.expiry() < now + CA_MARGIN,
            Source::Given(ca) => *ca != self.ca,
            Source::Unusable => false,
        };
        if self.step().is_none() && is_due {
            let next = Self::create(source.given(), Some(self.ca.certificate()), request, now)?;
            *self = Self { old: Some(self.ca.clone()), ..next };
        }
        // Waiting for the new CA to be trusted protects nobody once the old one runs out.
        if self.old.as_ref().is_some_and(|old| old.expiry() < now + DAY) {
            self.advance();
        }
        Ok(())
    }

    pub fn note_handed_out(&mut self, now: SystemTime) {
        let seconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        self.state.handed_out = Some(u32::try_from(seconds).unwrap_or(u32::MAX));
    }

    pub fn advance(&mut self) {
        self.state.step = match self.state.step {
            Some(RotationStep::Trusting) => Some(RotationStep::Issuing),
            Some(RotationStep::Issuing) => Some(RotationStep::Dropping),
            Some(RotationStep::Dropping) | None => None,
        };
        (self.old, self.state.handed_out) = (None, None);
        if self.state.step != Some(RotationStep::Issuing) {
            self.old_cas.clear();
        }
    }

    pub fn issue(&self, names: &[String], now: SystemTime) -> Result<PemPair, Error> {
        self.signer().issue(names, now, LIFETIME)
    }

    /// A certificate for a site's public key, in DER.
    pub fn sign(&self, names: &[String], key: &[u8], now: SystemTime) -> Result<String, Error> {
        self.signer().sign(names, &SubjectPublicKeyInfo::from_der(key)?, now, LIFETIME)
    }

    /// The files for a broker, with the certificate that it has if that will still do.
    pub fn broker_files(
        &self,
        held: &Files,
        names: &[String],
        now: SystemTime,
    ) -> Result<Files, Error> {
        let text = |name| held.get(name).cloned().unwrap_or_default();
        let held = PemPair { certificate: text(CERTIFICATE_FILE), key: text(KEY_FILE) };
        let PemPair { certificate, key } =
            if self.may_keep(&held, names, now) { held } else { self.issue(names, now)? };
        let files = [(CERTIFICATE_FILE, certificate), (KEY_FILE, key), (CA_FILE, self.bundle())];
        Ok(files.map(|(name, text)| (name.into(), text)).into())
    }

    fn may_keep(&self, held: &PemPair, names: &[String], now: SystemTime) -> bool {
        if self.step() == Some(RotationStep::Trusting) && self.old.is_none() {
            // A renewal would have to come from the new CA, which not everybody trusts yet.
            return held.is_valid(&self.bundle(), names, now);
        }
        will_do(held, self.signer().certificate(), names, now)
    }
}

/// Whether a certificate is from this CA and for these names, and is not yet due for renewal.
pub fn will_do(held: &PemPair, signer: &str, names: &[String], now: SystemTime) -> bool {
    let enough = expiry(signer).map_or(now + MARGIN, |end| end.min(now + MARGIN));
    held.is_valid(signer, names, now) && expiry(&held.certificate).is_ok_and(|end| end >= enough)
}
