//! The first cluster's record of its sites: who is invited, who has joined, and who is shut out.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use serde_json::json;
use spanmq_tls::{Chain, Digest, certificate_digest, registrar_name, sha256, short_digest};

use crate::pki::{Authority, Error, Files, PemPair, StoredDigest};

const FORMAT: u64 = 1;
const FILE: &str = "sites.json";
/// These two keep the record of 256 sites within a Secret. The oldest are forgotten.
const MAX_INVITATIONS: usize = 8;
const MAX_DISMISSED: usize = 1_024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Registry {
    sites: BTreeMap<String, Site>,
    dismissed: Vec<Dismissed>,
    /// What the operator shows to sites, oldest first. Each CA signs one, which outlives that CA's
    /// place in the network for as long as a site knows no later one.
    certificates: Vec<Certificate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Site {
    member: Option<Member>,
    invitations: Vec<Invited>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Member {
    key: StoredDigest,
    /// The latest that it is known to have stored.
    ca: StoredDigest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Invited {
    /// The secret itself is never kept.
    secret: StoredDigest,
    ca: StoredDigest,
    /// In Unix seconds.
    expires: u32,
    used_by: Option<StoredDigest>,
    is_withdrawn: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Dismissed {
    key: StoredDigest,
    site: String,
    was_replaced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Certificate {
    ca: StoredDigest,
    /// The certificate is followed by the CA's.
    pair: PemPair,
}

/// What a key is to the network.
#[derive(Debug, PartialEq)]
pub enum Standing<'a> {
    Member(&'a str),
    /// With what to tell it.
    Dismissed(String),
    Unknown,
}

impl Invited {
    fn expiry(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.expires.into())
    }

    fn is_unused(&self) -> bool {
        self.used_by.is_none() && !self.is_withdrawn
    }
}

impl Registry {
    /// A damaged record counts as a lost one: the sites go on alone until they are invited again.
    pub fn read(files: Option<&Files>) -> Result<Self, Error> {
        let text = files.and_then(|files| files.get(FILE)).map_or("", String::as_str);
        let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        if json["format"].as_u64() > Some(FORMAT) {
            return Err(Error::Newer);
        }
        Ok(Self::deserialize(json).unwrap_or_default())
    }

    pub fn files(&self) -> Files {
        let mut json = json!(self);
        json["format"] = FORMAT.into();
        [(FILE.into(), json.to_string())].into()
    }

    /// Shuts out the sites that are not among `planned`.
    pub fn keep_only(&mut self, planned: &BTreeSet<&str>) {
        let gone = Vec::from_iter(self.sites.extract_if(.., |name, _| !planned.contains(&**name)));
        for (name, site) in gone {
            self.dismiss(site.member, &name, false);
        }
    }

    /// Has a certificate from the CA that signs now, and from each that a site may still go by.
    pub fn certify(&mut self, network: &str, ca: &Authority, now: SystemTime) -> Result<(), Error> {
        if self.sites.is_empty() && self.dismissed.is_empty() {
            self.certificates.clear();
            return Ok(());
        }
        let (signer, digest) = (ca.signer(), StoredDigest(signer_digest(ca)));
        if !self.knows(&digest.0) {
            let lifetime = signer.expiry().duration_since(now).unwrap_or_default();
            let mut pair = signer.issue(&[registrar_name(network)], now, lifetime)?;
            pair.certificate += signer.certificate();
            self.certificates.push(Certificate { ca: digest, pair });
        }
        let is_in_use = |ca: StoredDigest| {
            let goes_by = |site: &Site| {
                let mut open =
                    site.invitations.iter().filter(|it| it.is_unused() && it.expiry() > now);
                site.member.as_ref().is_some_and(|it| it.ca == ca) || open.any(|it| it.ca == ca)
            };
            ca == digest || self.sites.values().any(goes_by)
        };
        // The later ones stay, since a site may have stored one and not said so yet.
        let oldest = self.certificates.iter().position(|it| is_in_use(it.ca));
        self.certificates.drain(..oldest.unwrap_or(0));
        Ok(())
    }

    /// Whether there is a certificate from this CA.
    pub fn knows(&self, ca: &Digest) -> bool {
        self.certificates.iter().any(|it| it.ca.0 == *ca)
    }

    /// Each certificate, oldest first, by the short digest of its CA.
    pub fn chains(&self) -> Vec<(u64, Chain)> {
        let chain = |it: &Certificate| Chain::new(&it.pair.certificate, &it.pair.key);
        self.certificates
            .iter()
            .filter_map(|it| Some((short_digest(&it.ca.0), chain(it)?)))
            .collect()
    }

    pub fn invite(&mut self, site: &str, secret: &[u8], ca: Digest, expires: SystemTime) {
        let seconds = expires.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64().ceil();
        let invitations = &mut self.sites.entry(site.into()).or_default().invitations;
        invitations.push(Invited {
            secret: StoredDigest(sha256(secret)),
            ca: StoredDigest(ca),
            expires: seconds as u32,
            used_by: None,
            is_withdrawn: false,
        });
        invitations.drain(..invitations.len().saturating_sub(MAX_INVITATIONS));
    }

    /// Shuts out whoever is this site, and withdraws the invitations that could make another so.
    pub fn vacate(&mut self, name: &str) {
        let Some(site) = self.sites.get_mut(name) else { return };
        site.invitations.iter_mut().for_each(|it| it.is_withdrawn = true);
        let member = site.member.take();
        self.dismiss(member, name, true);
    }

    fn dismiss(&mut self, member: Option<Member>, site: &str, was_replaced: bool) {
        let dismissed = member.map(|it| Dismissed { key: it.key, site: site.into(), was_replaced });
        self.dismissed.extend(dismissed);
        self.dismissed.drain(..self.dismissed.len().saturating_sub(MAX_DISMISSED));
    }

    pub fn has_invited(&self, site: &str, secret: &[u8]) -> bool {
        let mut invitations = self.sites.get(site).into_iter().flat_map(|it| &it.invitations);
        invitations.any(|it| it.secret.0 == sha256(secret))
    }

    /// Makes `key` the site's, or says why not. One who has no good secret learns nothing.
    pub fn join(
        &mut self,
        name: &str,
        secret: &[u8],
        key: Digest,
        now: SystemTime,
    ) -> Result<(), String> {
        let unknown = || {
            "the network does not know this invitation: it has been altered, or its site has been \
             removed, or it is very old"
                .to_owned()
        };
        let (is_new_key, key) = (self.standing(&key) == Standing::Unknown, StoredDigest(key));
        let site = self.sites.get_mut(name).ok_or_else(unknown)?;
        let invited = site.invitations.iter_mut().find(|it| it.secret.0 == sha256(secret));
        let invited = invited.ok_or_else(unknown)?;
        let again = format!("get another with `spanmq invite {name}`");
        match (invited.used_by, &site.member) {
            (Some(user), Some(member)) if user == key && member.key == key => return Ok(()),
            (Some(_), _) => return Err(format!("the invitation has been used already: {again}")),
            _ if invited.is_withdrawn => {
                return Err(format!("the invitation was withdrawn by a later --replace: {again}"));
            }
            _ if invited.expiry() <= now => {
                let time = humantime::format_rfc3339_seconds(invited.expiry());
                return Err(format!("the invitation expired at {time}: {again}"));
            }
            (_, Some(_)) => {
                return Err(format!(
                    "site {name} has already joined, from another machine or cluster: to shut that \
                     one out and take its place, use `spanmq invite {name} --replace`"
                ));
            }
            _ if !is_new_key => return Err("this key has been a site's before".into()),
            (None, None) => {}
        }
        (invited.used_by, site.member) = (Some(key), Some(Member { key, ca: invited.ca }));
        Ok(())
    }

    pub fn standing(&self, key: &Digest) -> Standing<'_> {
        if let Some((name, _)) = self.members().find(|(_, its)| its == key) {
            return Standing::Member(name);
        }
        match self.dismissed.iter().find(|it| it.key.0 == *key) {
            Some(Dismissed { site, was_replaced: true, .. }) => Standing::Dismissed(format!(
                "site {site} has been given to another machine or cluster"
            )),
            Some(Dismissed { site, .. }) => {
                Standing::Dismissed(format!("site {site} has been removed from the network"))
            }
            None => Standing::Unknown,
        }
    }

    /// Each site that has joined, with its key.
    pub fn members(&self) -> impl Iterator<Item = (&str, Digest)> {
        self.sites.keys().filter_map(|name| Some((name.as_str(), self.key_of(name)?)))
    }

    pub fn key_of(&self, site: &str) -> Option<Digest> {
        Some(self.sites.get(site)?.member.as_ref()?.key.0)
    }

    /// As in a plan and in certificates: zero if nobody has joined as this site.
    pub fn member_of(&self, site: &str) -> u64 {
        self.key_of(site).map_or(0, |key| short_digest(&key).max(1))
    }

    /// Each site, with the latest time until which an unused invitation for it holds.
    pub fn invited(&self) -> impl Iterator<Item = (&str, Option<SystemTime>)> {
        let until = |site: &Site| {
            site.invitations.iter().filter(|it| it.is_unused()).map(Invited::expiry).max()
        };
        self.sites.iter().map(move |(name, site)| (name.as_str(), until(site)))
    }

    /// Notes that a site has stored this CA. Says whether that is news.
    pub fn note_ca(&mut self, site: &str, ca: &[u8]) -> bool {
        let place = |ca: &[u8]| self.certificates.iter().position(|it| it.ca.0 == ca);
        let member = self.sites.get_mut(site).and_then(|site| site.member.as_mut());
        let Some((member, later)) = member.zip(place(ca)) else { return false };
        let is_news = place(&member.ca.0) < Some(later);
        if is_news {
            member.ca = self.certificates[later].ca;
        }
        is_news
    }
}

/// Of the CA that signs now.
pub fn signer_digest(authority: &Authority) -> Digest {
    certificate_digest(authority.signer().certificate()).unwrap_or_default()
}
