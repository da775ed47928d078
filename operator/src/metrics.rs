//! What a metrics server may read of a running operator.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

pub use crate::status::Problem;
use crate::status::{SiteState, Status};

pub type SharedMetrics = Arc<Mutex<Metrics>>;

#[derive(Clone, Debug, Default)]
pub struct Metrics {
    pub is_leading: bool,
    pub reconciles: u64,
    pub failures: u64,
    /// By `NAMESPACE/NAME`.
    pub networks: BTreeMap<String, NetworkMetrics>,
}

#[derive(Clone, Debug)]
pub struct NetworkMetrics {
    pub epoch: u64,
    pub brokers: usize,
    pub ready_brokers: usize,
    /// Each condition's type, and whether it holds.
    pub conditions: Vec<(String, bool)>,
    pub problems: Vec<Problem>,
    pub sites: Vec<SiteMetrics>,
    /// Each broker of a site that is not attached, with that site.
    pub brokers_away: Vec<(String, String)>,
    /// In seconds since the Unix epoch.
    pub certificates_expire: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct SiteMetrics {
    pub name: String,
    pub state: String,
    pub version: String,
}

impl NetworkMetrics {
    pub(crate) fn of(status: &Status) -> Self {
        let conditions = status.conditions.iter();
        let sites = status.sites.iter().map(|(name, site)| SiteMetrics {
            name: name.clone(),
            state: format!("{:?}", site.state),
            version: site.version.clone(),
        });
        let is_away =
            |site| status.sites.get(site).is_some_and(|it| it.state != SiteState::Attached);
        let away = status.brokers.iter().filter(|(_, broker)| is_away(&broker.site));
        Self {
            epoch: status.epoch,
            brokers: status.brokers.len(),
            ready_brokers: status.brokers.values().filter(|broker| broker.ready).count(),
            conditions: conditions.map(|it| (it.type_.clone(), it.status == "True")).collect(),
            problems: status.problems.clone(),
            sites: sites.collect(),
            brokers_away: away.map(|(name, it)| (name.clone(), it.site.clone())).collect(),
            certificates_expire: status.certificates.expires.as_ref().map(|it| it.0.as_second()),
        }
    }
}
