//! Lets a metrics server read a running operator.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::status::Status;

/// Give a clone to [`Config`](super::Config).
#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<Readings>>);

#[derive(Clone, Debug, Default)]
pub struct Readings {
    pub is_leading: bool,
    pub reconciles: u64,
    pub failures: u64,
    /// By `NAMESPACE/NAME`.
    pub networks: BTreeMap<String, NetworkReadings>,
}

#[derive(Clone, Debug)]
pub struct NetworkReadings {
    pub epoch: u64,
    pub brokers: usize,
    pub ready_brokers: usize,
    /// Each condition's type, and whether it holds.
    pub conditions: Vec<(String, bool)>,
    /// In seconds since the Unix epoch.
    pub certificates_expire: Option<i64>,
}

impl Meter {
    fn lock(&self) -> MutexGuard<'_, Readings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read(&self) -> Readings {
        self.lock().clone()
    }

    pub(super) fn lead(&self) {
        self.lock().is_leading = true;
    }

    pub(super) fn count(&self, has_failed: bool) {
        let mut readings = self.lock();
        readings.reconciles += 1;
        readings.failures += u64::from(has_failed);
    }

    pub(super) fn show(&self, network: String, status: &Status) {
        let conditions = status.conditions.iter();
        let readings = NetworkReadings {
            epoch: status.epoch,
            brokers: status.brokers.len(),
            ready_brokers: status.brokers.values().filter(|broker| broker.ready).count(),
            conditions: conditions.map(|it| (it.type_.clone(), it.status == "True")).collect(),
            certificates_expire: status.certificates.expires.as_ref().map(|it| it.0.as_second()),
        };
        self.lock().networks.insert(network, readings);
    }

    pub(super) fn forget(&self, network: &str) {
        self.lock().networks.remove(network);
    }
}
