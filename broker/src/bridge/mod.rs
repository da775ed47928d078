//! The bridges that are up, and the diallers that keep the planned ones so.

mod codec;
mod connect;
mod reader;
mod sparing;

use std::{collections::BTreeMap, sync::Arc};

use spanmq_api::internal::v1::Packet;
use spanmq_engine::{BrokerId, Input, QueueCaps, Wiring, greeting};
use tokio_util::task::AbortOnDropHandle;

use self::connect::Target;
pub use self::{connect::Connector, sparing::sparingly};
use crate::{
    inbox::{Bridge, BridgeCommand},
    sites::identity_of,
};

pub struct Bridges {
    connector: Connector,
    wiring: Option<Arc<Wiring>>,
    up: BTreeMap<BrokerId, Bridge>,
    diallers: BTreeMap<Target, AbortOnDropHandle<()>>,
}

impl Bridges {
    pub fn new(connector: Connector) -> Self {
        Self { connector, wiring: None, up: BTreeMap::new(), diallers: BTreeMap::new() }
    }

    /// Dials the bridges that a plan adds, and closes and returns those that it drops.
    pub fn follow(&mut self, wiring: Arc<Wiring>) -> Vec<BrokerId> {
        let plan = wiring.plan();
        let is_dialled = |id| wiring.dials(wiring.me(), id);
        let mut running = std::mem::take(&mut self.diallers);
        let dialled = plan.brokers.iter().filter(|it| is_dialled(it.id));
        for target in dialled.flat_map(|broker| Target::each_of(&wiring, broker)) {
            let dial =
                || tokio::spawn(connect::dial_for_ever(self.connector.clone(), target.clone()));
            let dialler = running.remove(&target).unwrap_or_else(|| AbortOnDropHandle::new(dial()));
            self.diallers.insert(target, dialler);
        }
        let is_dropped = |_: &_, bridge: &mut Bridge| check(&wiring, bridge).is_err();
        let dropped = self.up.extract_if(.., is_dropped).map(|(peer, _)| peer).collect();
        self.wiring = Some(wiring);
        dropped
    }

    /// Returns what the engine must be told.
    pub fn apply(&mut self, command: BridgeCommand) -> Option<Input> {
        let wiring = self.wiring.as_ref()?;
        match command {
            BridgeCommand::Greeted { bridge, verdict } => {
                let peer = bridge.theirs.broker;
                let open = self.up.get(&peer).map(|open| &open.theirs);
                let checked = check(wiring, &bridge)
                    .and_then(|()| greeting::check_replacement(open, &bridge.theirs));
                let is_accepted = checked.is_ok();
                if verdict.send(checked).is_err() || !is_accepted {
                    return None;
                }
                tracing::info!(peer = wiring.name(peer), "bridge up");
                self.up.insert(peer, bridge);
                Some(Input::Bridge { peer, up: true })
            }
            BridgeCommand::Ended { peer, writer } => {
                self.up.get(&peer).filter(|open| Arc::ptr_eq(&open.writer, &writer))?;
                tracing::warn!(peer = wiring.name(peer), "bridge down");
                self.up.remove(&peer);
                Some(Input::Bridge { peer, up: false })
            }
        }
    }

    pub fn push(&self, peer: BrokerId, packet: Packet, caps: QueueCaps) {
        if let Some(bridge) = self.up.get(&peer) {
            bridge.writer.push(packet, caps);
        }
    }
}

/// Whether a bridge may stand under this plan. Its site may have been replaced since it was dialled.
fn check(wiring: &Wiring, bridge: &Bridge) -> Result<(), String> {
    let planned = wiring.plan().brokers.iter().find(|it| it.id == bridge.theirs.broker);
    match (&bridge.certified, planned.map(|it| identity_of(wiring.plan(), it))) {
        (Some(shown), Some(wanted)) if *shown != wanted => {
            Err(format!("the certificate is that of {shown}, not of {wanted}"))
        }
        _ => greeting::check(wiring, &bridge.theirs, bridge.dialled_here),
    }
}
