//! What a site keeps of its membership. It is one file, so that it changes at one moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};

use crate::{
    pki::{Files, Location, PemPair, StoredDigest},
    sites::Invitation,
};

const FORMAT: u64 = 1;
const FILE: &str = "site.json";
/// The holder of the agent's own certificate. Any other is a broker.
pub const AGENT: &str = "";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// `NAMESPACE/NAME`.
    pub network: String,
    pub site: String,
    pub member: Option<Contact>,
    /// A key is stored before it is offered, so that a crash never wastes an invitation.
    pub applicant: Option<Contact>,
    /// Why the first cluster has shut this site out.
    pub dismissal: Option<String>,
    /// The site's part of the manifest.
    pub spec: Option<Value>,
    /// Every CA to trust, in PEM.
    pub cas: String,
    pub certificates: BTreeMap<String, PemPair>,
}

/// How a site and the operator know each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    /// The one that `key` was made for.
    pub invitation: StoredDigest,
    /// With a certificate that it has signed itself.
    pub key: PemPair,
    pub ca: StoredDigest,
    pub gateways: Vec<String>,
}

impl Contact {
    pub fn is_for(&self, invitation: &Invitation) -> bool {
        self.invitation.0 == invitation.digest()
    }
}

impl State {
    pub fn read(files: Option<&Files>) -> Result<Option<Self>, String> {
        let Some(files) = files.filter(|files| !files.is_empty()) else { return Ok(None) };
        let text = files.get(FILE).map_or("", String::as_str);
        let json: Value = serde_json::from_str(text).unwrap_or_default();
        if json["format"].as_u64() > Some(FORMAT) {
            return Err("a later release of spanmq wrote the site's keys: upgrade this one".into());
        }
        let damaged = "the site's keys are damaged: delete them, and join again with an \
                       invitation from `spanmq invite --replace`";
        Self::deserialize(json).map(Some).map_err(|_| damaged.into())
    }

    /// What each location is to hold, with this state's own first.
    pub fn files(&self) -> Vec<(Location, Files)> {
        let mut json = json!(self);
        json["format"] = FORMAT.into();
        let mut all = vec![(Location::Agent, Files::from([(FILE.into(), json.to_string())]))];
        if !self.cas.is_empty() {
            all.push((Location::Bundle, [(CA_FILE.into(), self.cas.clone())].into()));
        }
        for (broker, PemPair { certificate, key }) in self.brokers() {
            let files = [(CERTIFICATE_FILE, certificate), (KEY_FILE, key), (CA_FILE, &self.cas)];
            let files = files.map(|(name, text)| (name.into(), text.clone()));
            all.push((Location::Broker(broker.clone()), files.into()));
        }
        all
    }

    pub fn brokers(&self) -> impl Iterator<Item = (&String, &PemPair)> {
        self.certificates.iter().filter(|(holder, _)| *holder != AGENT)
    }
}
