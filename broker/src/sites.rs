//! What sites mean for a broker's connections: whose certificate to expect, and where to dial.

use std::sync::Arc;

use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_front::Gateway;
use spanmq_tls::{Identity, Membership};
use tokio::{net::TcpStream, sync::mpsc};

use crate::process::Process;

/// Whose certificate a broker of `plan` must show.
pub fn identity_of(plan: &Plan, broker: &PlannedBroker) -> Identity {
    let member = plan.site(&broker.site).map_or(0, |site| site.member);
    let site = (!broker.site.is_empty()).then(|| Membership { site: broker.site.clone(), member });
    Identity::broker(&plan.network, &broker.name).at(site)
}

/// A broker of the first cluster passes sites on to its operator. Another passes them on toward it.
pub fn gateway(process: Arc<Process>, bridges: mpsc::Sender<TcpStream>) -> Gateway {
    let network = process.config.network.clone();
    let to_operator = move || {
        let wiring = process.status.plan()?;
        let me = wiring.named(wiring.my_name()).filter(|it| !it.exposed_address.is_empty())?;
        let site = wiring.plan().site(&me.site);
        Some(site.map_or_else(|| vec![process.config.control.clone()], |it| it.gateways.clone()))
    };
    Gateway { network, to_operator: Arc::new(to_operator), bridges }
}
