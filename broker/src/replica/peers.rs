//! The connections to the other replicas of this broker, and what those answer to a probe.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use spanmq_api::internal::v1::{ProbeResponse, replicas_client::ReplicasClient};
use spanmq_tls::{Dialler, Identity, Keyring};
use tokio::time::Instant;
use tonic::transport::Channel;

use crate::{dial, status::SharedStatus};

const PING_AFTER: Duration = Duration::from_secs(1);
/// A silent connection is dropped soon, or a healed link would wait for TCP's backoff.
const PONG_WITHIN: Duration = Duration::from_secs(2);

pub type Client = ReplicasClient<Channel>;

/// What the other replicas answered in one round, by their numbers.
#[derive(Clone, Default)]
pub struct ProbeResults {
    pub asked_at: Option<Instant>,
    pub answers: BTreeMap<u32, ProbeResponse>,
    /// How much less room than this replica's disk a majority has.
    pub shortfall_bytes: u64,
}

impl ProbeResults {
    pub fn leader(&self) -> Option<u32> {
        self.answers.iter().find(|(_, answer)| answer.leading).map(|(replica, _)| *replica)
    }
}

/// Dials the other replicas, and keeps the connections that work. Clones share those.
#[derive(Clone)]
pub struct Peers {
    identity: Identity,
    keyring: Option<Keyring>,
    pub status: SharedStatus,
    /// The connections on which they last answered a probe, by their addresses.
    pub answering: Arc<Mutex<BTreeMap<String, Client>>>,
}

impl Peers {
    pub fn new(identity: Identity, keyring: Option<Keyring>, status: SharedStatus) -> Self {
        Self { identity, keyring, status, answering: Arc::default() }
    }

    /// The client dials when it is used, and again after a failure.
    pub fn connect(&self, address: &str) -> Result<Client, tonic::transport::Error> {
        let endpoint = dial::endpoint(address)?.connect_timeout(PING_AFTER);
        let endpoint =
            endpoint.http2_keep_alive_interval(PING_AFTER).keep_alive_timeout(PONG_WITHIN);
        let dialler = Dialler::nearby(endpoint, self.keyring.clone(), self.identity.clone());
        Ok(ReplicasClient::new(dialler.connect_lazy()))
    }

    /// A connection to this replica that is open already.
    pub fn open_to(&self, replica: u32) -> Option<Client> {
        let address = self.status.replica(replica)?.peer_address;
        self.answering.lock().get(&address).cloned()
    }
}
