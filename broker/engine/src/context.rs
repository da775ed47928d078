//! What the Supervisor lends to the parts that serve clients: the Receiver, and the Sender's live
//! and stored consumers. Each of them uses all of it.

use spanmq_api::{budget::Budget, v1::Client};
use spanmq_home::{access::Account, clock_step::ClockStep};

use crate::{
    grants::ClientGrants, io::Effects, network::Network, plan::Wiring, telemetry::Telemetry,
    throttle::Throttle,
};

/// What a client has published in a commit, to be counted for its producer.
pub struct Credit {
    /// Its protocol and client ID, the number of messages, and where the last went.
    pub client: Client,
    pub account: Option<Account>,
}

pub struct Context {
    /// The way to other brokers.
    pub network: Network,
    /// The way to clients.
    pub effects: Effects,
    /// From the Sender, which relays commits, for the Receiver, which lists producers.
    pub credits: Vec<Credit>,
    pub grants: ClientGrants,
    pub throttle: Throttle,
    pub telemetry: Telemetry,
    pub clock_step: ClockStep,
}

impl Context {
    /// The monotonic time, for timeouts.
    pub fn now(&self) -> u64 {
        self.network.now()
    }

    /// The wall clock's time, for timestamps and what is judged by them.
    pub fn wall_ms(&self) -> u64 {
        self.clock_step.wall_ms(self.now())
    }

    pub fn budget(&self) -> &Budget {
        self.network.budget()
    }

    pub fn wiring(&self) -> &Wiring {
        self.network.wiring()
    }
}
