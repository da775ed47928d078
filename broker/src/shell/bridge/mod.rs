//! The bridges that are up, and the diallers that keep the planned ones so.

mod connect;
mod stream;

use std::{collections::BTreeMap, sync::Arc};

use spanmq_api::internal::v1::{Greeting, Packet};
use spanmq_engine::{BridgeQueue, BrokerId, Input, Wiring, greeting};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

pub use self::connect::Acceptor;
use self::{connect::Target, stream::Pipe};
use super::handle::Handle;

pub enum BridgeCommand {
    /// Greetings have been exchanged, and the bridge asks to stand.
    Greeted {
        bridge: Bridge,
        verdict: oneshot::Sender<Result<(), String>>,
    },
    Ended {
        peer: BrokerId,
        pipe: Arc<Pipe>,
    },
}

pub struct Bridge {
    theirs: Greeting,
    dialled_here: bool,
    pipe: Arc<Pipe>,
}

impl Drop for Bridge {
    fn drop(&mut self) {
        self.pipe.close();
    }
}

pub struct Bridges {
    handle: Handle,
    wiring: Option<Arc<Wiring>>,
    up: BTreeMap<BrokerId, Bridge>,
    diallers: BTreeMap<Target, AbortOnDropHandle<()>>,
}

impl Bridges {
    pub fn new(handle: Handle) -> Self {
        Self { handle, wiring: None, up: BTreeMap::new(), diallers: BTreeMap::new() }
    }

    /// Dials the bridges that a plan adds, and closes and returns those that it drops.
    pub fn follow(&mut self, wiring: Arc<Wiring>) -> Vec<BrokerId> {
        let plan = wiring.plan();
        let is_dialled = |id| wiring.dials(wiring.me(), id);
        let mut running = std::mem::take(&mut self.diallers);
        let dialled = plan.brokers.iter().filter(|it| is_dialled(it.id));
        for target in dialled.flat_map(|broker| Target::each_of(&plan.network, broker)) {
            let dial = || tokio::spawn(connect::dial_for_ever(self.handle.clone(), target.clone()));
            let dialler = running.remove(&target).unwrap_or_else(|| AbortOnDropHandle::new(dial()));
            self.diallers.insert(target, dialler);
        }
        let is_dropped = |_: &_, bridge: &mut Bridge| {
            greeting::check(&wiring, &bridge.theirs, bridge.dialled_here).is_err()
        };
        let dropped = self.up.extract_if(.., is_dropped).map(|(peer, _)| peer).collect();
        self.wiring = Some(wiring);
        dropped
    }

    /// Returns what the core must be told.
    pub fn obey(&mut self, command: BridgeCommand) -> Option<Input> {
        let wiring = self.wiring.as_ref()?;
        match command {
            BridgeCommand::Greeted { bridge, verdict } => {
                let peer = bridge.theirs.broker;
                let standing = self.up.get(&peer).map(|standing| &standing.theirs);
                let checked = greeting::check(wiring, &bridge.theirs, bridge.dialled_here)
                    .and_then(|()| greeting::check_replacement(standing, &bridge.theirs));
                let is_accepted = checked.is_ok();
                if verdict.send(checked).is_err() || !is_accepted {
                    return None;
                }
                tracing::info!(peer = wiring.name(peer), "bridge up");
                self.up.insert(peer, bridge);
                Some(Input::Bridge { peer, up: true })
            }
            BridgeCommand::Ended { peer, pipe } => {
                self.up.get(&peer).filter(|standing| Arc::ptr_eq(&standing.pipe, &pipe))?;
                tracing::warn!(peer = wiring.name(peer), "bridge down");
                self.up.remove(&peer);
                Some(Input::Bridge { peer, up: false })
            }
        }
    }

    pub fn push(&self, peer: BrokerId, packet: Packet) {
        if let (Some(bridge), Some(wiring)) = (self.up.get(&peer), &self.wiring) {
            bridge.pipe.push(packet, BridgeQueue::cap_bytes(wiring));
        }
    }
}
