//! Holds each subscribe until every reachable broker has taken its interest.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::InterestTaken;

use crate::{io::ClientId, network::Network, plan::BrokerId};

#[derive(Default)]
pub struct Barrier {
    /// The version of this broker's interests that each broker has taken.
    taken: BTreeMap<BrokerId, u64>,
    /// Subscribers, by the version that each waits for.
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

    pub fn holds(&self, version: u64, client: ClientId) -> bool {
        self.waiting.contains(&(version, client))
    }

    /// The version that a broker has taken on this life of its channel, or zero.
    pub fn taken(&self, broker: BrokerId) -> u64 {
        self.taken.get(&broker).copied().unwrap_or(0)
    }

    /// The first version that a broker has yet to take, if a subscriber did not wait for it.
    pub fn untaken(&self, broker: BrokerId) -> Option<u64> {
        Some(self.taken(broker).saturating_add(1)).filter(|next| *next <= self.newest_released)
    }

    /// Returns the version from which on released subscribers may have missed this broker's
    /// fan-outs. That includes versions that it has yet to take.
    pub fn take(&mut self, broker: BrokerId, taken: InterestTaken) -> Option<u64> {
        let since = self.untaken(broker).filter(|_| taken.fanned_out);
        self.taken.insert(broker, taken.version);
        since
    }

    pub fn forget(&mut self, broker: BrokerId) {
        self.taken.remove(&broker);
    }

    /// The subscribers that need wait no longer.
    pub fn release(&mut self, network: &Network) -> Vec<ClientId> {
        if self.waiting.is_empty() {
            return Vec::new();
        }
        let is_awaited = |broker: &BrokerId| {
            network.is_reachable(*broker) || network.is_awaited_at_start(*broker)
        };
        let taken = |broker| self.taken(broker);
        let by_all = network.wiring().brokers().filter(is_awaited).map(taken).min().unwrap_or(0);
        let released = self.waiting.extract_if(..=(by_all, ClientId::MAX), |_| true);
        let (versions, clients): (Vec<_>, _) = released.unzip();
        self.newest_released = versions.into_iter().fold(self.newest_released, u64::max);
        clients
    }
}
