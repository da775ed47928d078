//! For tests that start their brokers themselves: the planning loop, with its plan kept in memory.

use std::convert::Infallible;

use futures::future::BoxFuture;
use spanmq_api::internal::v1::{Access, Plan};
use tokio::sync::watch;

use crate::{
    manifest::Network,
    plan_loop::{Desired, PlanLoop, Platform, Proposal, Provision},
    planner::Addresses,
    server::ControlServer,
};

type AddressBook = dyn Fn(&str, u32) -> Addresses + Send + Sync;

/// A platform that provisions nothing.
pub struct InMemory {
    /// The saved plan. Share it with a later platform to stand for an operator's restart.
    pub saved: watch::Sender<Option<Plan>>,
    pub access: Option<Access>,
    pub addresses: Box<AddressBook>,
}

impl Default for InMemory {
    fn default() -> Self {
        let addresses = Box::new(|_: &str, _| Addresses::default());
        Self { saved: watch::Sender::new(None), access: None, addresses }
    }
}

impl InMemory {
    /// Runs one pass, and gives the plan that it published.
    pub async fn pass(&mut self, plan_loop: &mut PlanLoop, network: &Network) -> Option<Plan> {
        let (saved, access) = (self.saved.borrow().clone(), self.access.clone());
        let origins = &network.access().origins;
        let desired = Desired { network: Some(network), saved: saved.as_ref(), access, origins };
        let Ok(proposal) = plan_loop.pass(desired, self).await;
        proposal.plan
    }

    /// Plans after each report and each edit of `manifest`, until the future is dropped.
    pub fn run(
        mut self,
        server: &ControlServer,
        mut manifest: watch::Receiver<Network>,
    ) -> BoxFuture<'static, ()> {
        let mut plan_loop = PlanLoop::new(server, manifest.borrow().id());
        Box::pin(async move {
            loop {
                let network = manifest.borrow_and_update().clone();
                self.pass(&mut plan_loop, &network).await;
                tokio::select! {
                    () = plan_loop.changed() => {}
                    Ok(()) = manifest.changed() => {}
                }
            }
        })
    }
}

impl Platform for InMemory {
    type Error = Infallible;

    fn addresses(&self, broker: &str, replica: u32) -> Addresses {
        (self.addresses)(broker, replica)
    }

    async fn provision(&mut self, _: &Proposal) -> Result<Provision, Infallible> {
        Ok(Provision::Done)
    }

    async fn save(&mut self, proposal: &Proposal) -> Result<bool, Infallible> {
        self.saved.send_replace(proposal.plan.clone());
        Ok(true)
    }
}
