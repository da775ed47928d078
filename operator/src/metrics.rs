//! What a metrics server may read of a running operator.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

pub use crate::status::Problem;
use crate::status::Status;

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
    /// In seconds since the Unix epoch.
    pub certificates_expire: Option<i64>,
}

impl NetworkMetrics {
    pub(crate) fn of(status: &Status) -> Self {
        let conditions = status.conditions.iter();
        Self {
            epoch: status.epoch,
            brokers: status.brokers.len(),
            ready_brokers: status.brokers.values().filter(|broker| broker.ready).count(),
            conditions: conditions.map(|it| (it.type_.clone(), it.status == "True")).collect(),
            problems: status.problems.clone(),
            certificates_expire: status.certificates.expires.as_ref().map(|it| it.0.as_second()),
        }
    }
}
