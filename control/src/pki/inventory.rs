//! Everything that holds a network's keys and certificates, and what to write there next.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, Credentials, Identity, KEY_FILE, fingerprint};

use super::{
    Error, Files, RotationStep,
    authority::{Authority, Source},
    expiry,
    names::{Holders, names_of},
};
use crate::{observed::Observed, plan::all_replicas};

/// How much longer a step waits for a replica that does not report it. One that comes back later
/// gets the newest files from its Secret, not through the network, so it is not locked out.
const REPLICA_GRACE: Duration = Duration::from_hours(24);

/// Where a set of files is kept, in the order in which they must be written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Location {
    /// The CA's key, and the state of its rotation. Only the operator reads it.
    Authority,
    /// Who is invited, and who has joined. Only the operator reads it.
    Sites,
    /// At a site, in place of those two: its own key, and what it was last told.
    Agent,
    /// What clients trust.
    Bundle,
    Broker(String),
}

/// What a network needs of its CA.
#[derive(Clone, Copy)]
pub struct DesiredCertificates<'a> {
    /// `NAMESPACE/NAME`.
    pub network: &'a str,
    pub brokers: &'a Holders,
    /// Host names for the brokers, beside those of their Services.
    pub extra_names: &'a [&'a str],
    pub source: Source<'a>,
    /// A new text asks for a rotation.
    pub request: &'a str,
    /// The least that a step lasts. Clients report nothing, so they are given this time.
    pub step_time: Duration,
}

impl DesiredCertificates<'_> {
    pub fn locations(&self) -> Vec<Location> {
        let brokers = self.brokers.keys().cloned().map(Location::Broker);
        [Location::Authority, Location::Sites, Location::Bundle]
            .into_iter()
            .chain(brokers)
            .collect()
    }
}

/// What keeps a rotation at its step.
#[derive(Clone, Debug, PartialEq)]
pub enum RotationWait {
    /// Replicas that have not loaded their files, each by its broker's name and its number.
    Replicas(Vec<(String, u32)>),
    Clients {
        until: SystemTime,
    },
}

/// What to write next, and how a rotation stands.
pub struct Update {
    /// Make these in order, and then ask for another update. It is safe to stop after any.
    pub writes: Vec<(Location, Files)>,
    pub step: Option<RotationStep>,
    pub wait: Option<RotationWait>,
    pub ca_expiry: SystemTime,
}

/// The files that each location was last seen to hold.
#[derive(Clone, Default)]
pub struct Inventory(pub BTreeMap<Location, Files>);

impl Inventory {
    /// Compares the files with `desired`. The replicas of `running` must load each step of a
    /// rotation before the next begins.
    pub fn update(
        &self,
        desired: DesiredCertificates,
        running: Option<&Plan>,
        observed: &Observed,
        now: SystemTime,
    ) -> Result<Update, Error> {
        let mut authority = match self.authority()? {
            Some(authority) => authority,
            None => Authority::create(
                desired.source.given(),
                self.trusted_by_brokers(),
                desired.request,
                now,
            )?,
        };
        authority.rotate_if_due(desired.source, desired.request, now)?;
        let (mut writes, mut wait) = (self.differences(&authority, desired, now)?, None);
        if writes.is_empty() && authority.step().is_some() {
            match authority.handed_out() {
                None => authority.note_handed_out(now),
                Some(since) => {
                    wait = self.wait(&authority, since + desired.step_time, running, observed, now);
                    if wait.is_none() {
                        authority.advance();
                    }
                }
            }
            writes = self.differences(&authority, desired, now)?;
        }
        Ok(Update { writes, step: authority.step(), wait, ca_expiry: authority.expiry() })
    }

    /// The control server's certificate and key, which are made anew each time and never stored.
    pub(crate) fn operator_credentials(
        &self,
        network: &str,
        now: SystemTime,
    ) -> Option<Credentials> {
        let authority = self.authority().ok()??;
        let pair = authority.issue(&[Identity::operator(network).dns_name()], now).ok()?;
        Credentials::new(&pair.certificate, &pair.key, &authority.bundle()).ok()
    }

    /// What a broker reports once it has loaded its files.
    pub fn fingerprint(&self, broker: &str) -> Option<u64> {
        let files = self.0.get(&Location::Broker(broker.into()))?;
        Some(fingerprint(files.get(CERTIFICATE_FILE)?, files.get(CA_FILE)?))
    }

    /// When the first of the brokers' certificates runs out.
    pub fn first_expiry(&self) -> Option<SystemTime> {
        self.of_brokers().filter_map(|files| expiry(files.get(CERTIFICATE_FILE)?).ok()).min()
    }

    pub fn has_authority(&self) -> bool {
        matches!(self.authority(), Ok(Some(_)))
    }

    pub(crate) fn authority(&self) -> Result<Option<Authority>, Error> {
        self.0.get(&Location::Authority).map_or(Ok(None), Authority::read)
    }

    fn of_brokers(&self) -> impl Iterator<Item = &Files> {
        self.0.iter().filter(|(location, _)| matches!(location, Location::Broker(_))).map(|it| it.1)
    }

    /// Any one broker's CAs cover all the others' certificates, even halfway through a step. The
    /// bundle is not asked: who may write a ConfigMap must not choose whom brokers trust.
    fn trusted_by_brokers(&self) -> Option<&str> {
        self.of_brokers().find_map(|files| {
            let cas = files.get(CA_FILE)?;
            Credentials::new(files.get(CERTIFICATE_FILE)?, files.get(KEY_FILE)?, cas).ok()?;
            Some(cas.as_str())
        })
    }

    fn differences(
        &self,
        authority: &Authority,
        desired: DesiredCertificates,
        now: SystemTime,
    ) -> Result<Vec<(Location, Files)>, Error> {
        let bundle = Files::from([(CA_FILE.into(), authority.bundle())]);
        let mut wanted = vec![(Location::Authority, authority.files()), (Location::Bundle, bundle)];
        for (broker, host) in desired.brokers {
            let (location, none) = (Location::Broker(broker.clone()), Files::new());
            let held = self.0.get(&location).unwrap_or(&none);
            let hosts = host.as_deref().into_iter().chain(desired.extra_names.iter().copied());
            let names = names_of(&Identity::broker(desired.network, broker), hosts);
            wanted.push((location, authority.broker_files(held, &names, now)?));
        }
        wanted.retain(|(location, files)| self.0.get(location) != Some(files));
        Ok(wanted)
    }

    fn wait(
        &self,
        authority: &Authority,
        until: SystemTime,
        running: Option<&Plan>,
        observed: &Observed,
        now: SystemTime,
    ) -> Option<RotationWait> {
        let issuer = authority.fingerprint();
        let is_behind = |(broker, number): &(&PlannedBroker, u32)| match &*broker.site {
            "" => {
                let loaded = observed.replica(&broker.name, *number).map(|it| it.credentials);
                loaded != self.fingerprint(&broker.name)
            }
            // One that is away catches up when it is back, however much it has missed.
            site => {
                observed.sites.get(site).is_some_and(|it| it.is_attached && it.loaded != issuer)
            }
        };
        let replicas = running.into_iter().flat_map(all_replicas).filter(is_behind);
        let behind: Vec<_> = replicas.map(|(it, n)| (it.name.clone(), n)).collect();
        if !behind.is_empty() && now < until + REPLICA_GRACE {
            return Some(RotationWait::Replicas(behind));
        }
        (now < until).then_some(RotationWait::Clients { until })
    }
}
