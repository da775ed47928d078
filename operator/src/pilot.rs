//! The planning loop of one network, for a program that runs its brokers itself.
//!
//! Call [`Pilot::decide`], save the plan, publish it on the hub, wait for [`Pilot::changed`], and
//! begin again.

use std::time::Instant;

use prost::bytes::Bytes;
use spanmq_api::internal::v1::{Plan, TokenKey};
use tokio::time::timeout_at;

use crate::{
    control::Hub,
    manifest::Network,
    planner::{self, Addresses, History, health::Health, hold::Hold},
};

pub struct Pilot {
    hub: Hub,
    health: Health,
    /// With none, the brokers ask for no tokens and `spec.access` has no effect.
    pub token_keys: Option<Vec<TokenKey>>,
    /// Of the token that shows queues in metrics, if there is one.
    pub metrics_token_sha256: Bytes,
}

impl Pilot {
    pub fn new(hub: Hub) -> Self {
        Self {
            hub,
            health: Health::default(),
            token_keys: None,
            metrics_token_sha256: Bytes::new(),
        }
    }

    /// The plan that follows `saved`, given what the brokers have reported.
    pub fn decide(
        &mut self,
        network: &Network,
        saved: Option<&Plan>,
        addresses: impl Fn(&str, u32) -> Addresses,
    ) -> (Plan, Option<Hold>) {
        let observed = self.hub.observe(&network.id());
        let planned = |keys| network.admission().planned(keys, self.metrics_token_sha256.clone());
        let access = self.token_keys.clone().map(planned);
        let history = History { access, ..self.health.history(&observed, saved, Instant::now()) };
        let (plan, hold) = planner::decide(network, &history, addresses);
        self.hub.note_hold(&network.id(), hold.clone());
        (plan, hold)
    }

    /// Waits until another plan may be due. It is safe to cancel.
    pub async fn changed(&self) {
        match self.health.next_look() {
            Some(moment) => _ = timeout_at(moment.into(), self.hub.changed()).await,
            None => _ = self.hub.changed().await,
        }
    }
}
