//! Everything that holds a network's keys and certificates, and what to write there next.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use rustls::pki_types::ServerName;
use spanmq_api::internal::v1::Plan;
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, Credentials, Identity, KEY_FILE, fingerprint};

use super::{Error, Step, authority::Authority, expiry};
use crate::{kubernetes::names, observed::Observed, planner::replicas};

/// How much longer a step waits for a replica that does not report it. One that comes back later
/// gets the newest files from its Secret, not through the network, so it is not locked out.
const PATIENCE: Duration = Duration::from_hours(24);

/// Texts by their names: the data of a Secret or a ConfigMap.
pub type Files = BTreeMap<String, String>;

/// In the order in which they must be written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// The CA's key, and the state of its rotation. Only the operator reads it.
    Authority,
    /// What clients trust.
    Bundle,
    Broker(String),
}

#[derive(Clone, Copy)]
pub struct Wish<'a> {
    /// `NAMESPACE/NAME`.
    pub network: &'a str,
    pub brokers: &'a BTreeSet<String>,
    /// Beside those of the Services.
    pub more_names: &'a [&'a str],
    /// A new text asks for a rotation.
    pub request: &'a str,
    /// The least that a step lasts. Clients report nothing, so they are given this time.
    pub step_time: Duration,
}

/// What keeps a rotation at its step.
#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    /// By their brokers' names and their numbers.
    Replicas(Vec<(String, u32)>),
    Clients {
        until: SystemTime,
    },
}

pub struct Review {
    /// To be made in order, and then reviewed again. It is safe to stop after any.
    pub writes: Vec<(Place, Files)>,
    pub step: Option<Step>,
    pub wait: Option<Wait>,
    pub ca_expiry: SystemTime,
}

/// What each place was last seen to hold.
#[derive(Clone, Default)]
pub struct Stock(pub BTreeMap<Place, Files>);

impl Stock {
    /// `running` is the plan whose replicas must load each step before the next.
    pub fn review(
        &self,
        wish: Wish,
        running: Option<&Plan>,
        observed: &Observed,
        now: SystemTime,
    ) -> Result<Review, Error> {
        let mut authority = match self.authority()? {
            Some(authority) => authority,
            None => Authority::found(self.trusted_by_brokers(), wish.request, now)?,
        };
        authority.rotate_if_due(wish.request, now)?;
        let (mut writes, mut wait) = (self.differences(&authority, wish, now)?, None);
        if writes.is_empty() && authority.step().is_some() {
            match authority.handed_out() {
                None => authority.note_handed_out(now),
                Some(since) => {
                    wait = self.wait(since + wish.step_time, running, observed, now);
                    if wait.is_none() {
                        authority.advance();
                    }
                }
            }
            writes = self.differences(&authority, wish, now)?;
        }
        Ok(Review { writes, step: authority.step(), wait, ca_expiry: authority.expiry() })
    }

    /// For the control server. They are made anew each time, and kept nowhere.
    pub fn operator_credentials(&self, network: &str, now: SystemTime) -> Option<Credentials> {
        let authority = self.authority().ok()??;
        let pair = authority.issue(&[Identity::operator(network).dns_name()], now).ok()?;
        Credentials::new(&pair.certificate, &pair.key, &authority.bundle()).ok()
    }

    /// What a broker reports once it has loaded its files.
    pub fn fingerprint(&self, broker: &str) -> Option<u64> {
        let files = self.0.get(&Place::Broker(broker.into()))?;
        Some(fingerprint(files.get(CERTIFICATE_FILE)?, files.get(CA_FILE)?))
    }

    /// When the first of the brokers' certificates runs out.
    pub fn first_expiry(&self) -> Option<SystemTime> {
        self.of_brokers().filter_map(|files| expiry(files.get(CERTIFICATE_FILE)?).ok()).min()
    }

    fn authority(&self) -> Result<Option<Authority>, Error> {
        self.0.get(&Place::Authority).map_or(Ok(None), Authority::read)
    }

    fn of_brokers(&self) -> impl Iterator<Item = &Files> {
        self.0.iter().filter(|(place, _)| matches!(place, Place::Broker(_))).map(|it| it.1)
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
        wish: Wish,
        now: SystemTime,
    ) -> Result<Vec<(Place, Files)>, Error> {
        let bundle = Files::from([(CA_FILE.into(), authority.bundle())]);
        let mut wanted = vec![(Place::Authority, authority.files()), (Place::Bundle, bundle)];
        for broker in wish.brokers {
            let (place, none) = (Place::Broker(broker.clone()), Files::new());
            let held = self.0.get(&place).unwrap_or(&none);
            wanted.push((place, authority.equip(held, &names_of(broker, wish), now)?));
        }
        wanted.retain(|(place, files)| self.0.get(place) != Some(files));
        Ok(wanted)
    }

    fn wait(
        &self,
        until: SystemTime,
        running: Option<&Plan>,
        observed: &Observed,
        now: SystemTime,
    ) -> Option<Wait> {
        let mut behind = Vec::new();
        for broker in running.iter().flat_map(|plan| &plan.brokers) {
            let (name, wanted) = (&broker.name, self.fingerprint(&broker.name));
            let loaded = |number| observed.replica(name, number).map(|it| it.credentials);
            let numbers = (0..replicas::count(broker)).filter(|number| loaded(*number) != wanted);
            behind.extend(numbers.map(|number| (name.clone(), number)));
        }
        if !behind.is_empty() && now < until + PATIENCE {
            return Some(Wait::Replicas(behind));
        }
        (now < until).then_some(Wait::Clients { until })
    }
}

fn names_of(broker: &str, wish: Wish) -> Vec<String> {
    let (namespace, network) = wish.network.split_once('/').unwrap_or_default();
    let mut all = vec![Identity::broker(wish.network, broker).dns_name()];
    for service in [names::of_network(network), names::of_broker(network, broker)] {
        all.extend(
            ["", ".svc", ".svc.cluster.local"].map(|end| format!("{service}.{namespace}{end}")),
        );
        all.push(service);
    }
    all.extend(wish.more_names.iter().map(ToString::to_string));
    // A namespace may be all digits, and the last label of a host's name may not.
    all.retain(|name| ServerName::try_from(name.as_str()).is_ok());
    all
}
