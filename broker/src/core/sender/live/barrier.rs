//! Holds each subscribe until every reachable broker has taken its interest.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeFrom,
};

use spanmq_api::internal::v1::InterestTaken;

use crate::core::{BrokerId, ClientId, network::Network};

#[derive(Default)]
pub struct Barrier {
    taken: BTreeMap<BrokerId, u64>,
    /// By the version that each waits for.
    waiting: BTreeSet<(u64, ClientId)>,
    newest_released: u64,
}

impl Barrier {
    pub fn hold(&mut self, version: u64, client: ClientId) {
        self.waiting.insert((version, client));
    }

    pub fn cancel(&mut self, version: u64, client: ClientId) {
        self.waiting.remove(&(version, client));
    }

    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Returns the versions whose released subscribers may have missed this broker's fan-outs.
    /// They include versions that it has yet to take.
    pub fn take(&mut self, broker: BrokerId, taken: InterestTaken) -> Option<RangeFrom<u64>> {
        let before = self.taken.insert(broker, taken.version).unwrap_or(0);
        (taken.fanned_out && before < self.newest_released).then(|| before + 1..)
    }

    pub fn forget(&mut self, broker: BrokerId) {
        self.taken.remove(&broker);
    }

    /// The subscribers that need wait no longer.
    pub fn release(&mut self, network: &Network) -> Vec<ClientId> {
        if self.waiting.is_empty() {
            return Vec::new();
        }
        let is_awaited = |broker: &BrokerId| network.is_starting() || network.is_reachable(*broker);
        let taken = |broker| self.taken.get(&broker).copied().unwrap_or(0);
        let by_all = network.wiring().brokers().filter(is_awaited).map(taken).min().unwrap_or(0);
        let released = self.waiting.extract_if(..=(by_all, ClientId::MAX), |_| true);
        let clients = released.map(|(version, client)| {
            self.newest_released = self.newest_released.max(version);
            client
        });
        clients.collect()
    }
}
