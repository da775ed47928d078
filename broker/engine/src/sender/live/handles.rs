//! The handles that homes know this broker's readers by. Each request has a new one, so answers to
//! an earlier one fall away.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{Lane, Leave, to_home::Request};
use spanmq_home::to_home;

use crate::{io::ClientId, network::Network, plan::BrokerId};

/// The relay's handles count from zero, and these from here.
pub const FIRST_HANDLE: u64 = 1 << 63;

#[derive(Default)]
pub struct Handles {
    pub owners: BTreeMap<u64, ClientId>,
    /// The other brokers whose channels are open.
    pub open_peers: BTreeSet<BrokerId>,
    made: u64,
    /// Those whose homes have yet to hear that they have left.
    released: Vec<(BrokerId, u64)>,
}

impl Handles {
    pub fn is_open(&self, network: &Network, broker: BrokerId) -> bool {
        broker == network.me() || self.open_peers.contains(&broker)
    }

    pub fn take(&mut self, client: ClientId) -> u64 {
        self.made += 1;
        self.owners.insert(FIRST_HANDLE + self.made, client);
        FIRST_HANDLE + self.made
    }

    /// For one that its home keeps nothing of.
    pub fn forget(&mut self, handle: u64) {
        self.owners.remove(&handle);
    }

    pub fn release(&mut self, home: BrokerId, handle: u64) {
        self.forget(handle);
        self.released.push((home, handle));
    }

    pub fn send_leaves(&mut self, network: &mut Network) {
        for (home, handle) in std::mem::take(&mut self.released) {
            if self.is_open(network, home) {
                network.send(home, Lane::Homes, to_home(handle, Request::Leave(Leave::default())));
            }
        }
    }
}
