//! How the tasks of the shell reach the one task that owns the core.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use spanmq_api::{
    Error, Reason,
    internal::v1::{ReplicaState, Report},
};
use spanmq_engine::{ClientId, Gauges, Input, Wiring};
use spanmq_tls::Keyring;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::{
    Clock,
    bridge::BridgeCommand,
    control::OperatorLine,
    outlets::Outlet,
    port::{door::Door, refusals::Refusals, tokens::Tokens},
};

/// Requests and frames that may wait for the core. All else in its inbox is a few notices for
/// each open stream.
const WAITING_REQUESTS: usize = 256;
pub const NO_PLAN: &str = "the broker has no plan from the operator yet";

pub enum Command {
    Input(Input),
    /// The first input of a client, and where its responses go. `once` marks a call that is not
    /// safe to repeat.
    Open {
        client: ClientId,
        outlet: Outlet,
        once: bool,
        input: Input,
    },
    /// A request of this size has passed its stream's gate.
    Produce {
        client: ClientId,
        bytes: usize,
        input: Input,
    },
    /// Ends a stream or call now, if it is still open.
    Dismiss {
        client: ClientId,
        why: &'static str,
    },
    Plan(Box<Wiring>),
    Bridge(BridgeCommand),
    /// For the core's gauges, and how many commits its log has made in what time.
    Measure(oneshot::Sender<(Gauges, (u64, Duration))>),
}

pub type Inbox = mpsc::UnboundedReceiver<(Command, Option<OwnedSemaphorePermit>)>;

pub struct Status {
    /// The broker's highest that this replica knows of.
    pub incarnation: u64,
    /// The core's plan, while this replica runs the core.
    pub wiring: Option<Arc<Wiring>>,
    /// The latest plan, which may not have reached the core yet.
    pub offered: Option<Arc<Wiring>>,
    /// What the core last said of itself.
    pub report: Report,
    pub replica: ReplicaState,
    /// The fingerprint of what the keyring holds.
    pub credentials: u64,
    pub volume_nearly_full: bool,
}

#[derive(Clone)]
pub struct Handle {
    commands: mpsc::UnboundedSender<(Command, Option<OwnedSemaphorePermit>)>,
    permits: Arc<Semaphore>,
    next_id: Arc<AtomicU64>,
    pub clock: Clock,
    pub status: watch::Sender<Status>,
    pub door: watch::Sender<Door>,
    pub operator: Arc<OperatorLine>,
    pub tokens: Arc<Tokens>,
    pub refusals: Arc<Refusals>,
    /// `None` for a broker without TLS.
    pub keyring: Option<Keyring>,
}

impl Handle {
    pub fn new(
        clock: Clock,
        incarnation: u64,
        stored: Option<Wiring>,
        keyring: Option<Keyring>,
    ) -> (Self, Inbox) {
        let (commands, inbox) = mpsc::unbounded_channel();
        let door = watch::Sender::new(match stored {
            Some(_) => Door::Waiting,
            None => Door::Closed(NO_PLAN.into()),
        });
        let epoch = stored.as_ref().map_or(0, |wiring| wiring.plan().epoch);
        let status = watch::Sender::new(Status {
            incarnation,
            wiring: None,
            offered: stored.map(Arc::new),
            report: Report { epoch, ..Report::default() },
            replica: ReplicaState::default(),
            credentials: keyring.as_ref().map_or(0, |it| it.borrow().fingerprint()),
            volume_nearly_full: false,
        });
        let permits = Arc::new(Semaphore::new(WAITING_REQUESTS));
        let (next_id, operator, tokens, refusals) = Default::default();
        (
            Self {
                commands,
                permits,
                next_id,
                clock,
                status,
                door,
                operator,
                tokens,
                refusals,
                keyring,
            },
            inbox,
        )
    }

    pub fn set_door(&self, door: Door) {
        self.door.send_if_modified(|old| std::mem::replace(old, door.clone()) != door);
    }

    pub fn set_replica(&self, state: ReplicaState) {
        self.status
            .send_if_modified(|it| std::mem::replace(&mut it.replica, state.clone()) != state);
    }

    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// For what came from a socket. It waits only while the core is short of CPU.
    pub async fn send(&self, command: Command) {
        let permit = self.permits.clone().acquire_owned().await.ok();
        let _ = self.commands.send((command, permit));
    }

    /// For notices, of which a stream has only a few waiting.
    pub fn notify(&self, command: Command) {
        let _ = self.commands.send((command, None));
    }
}

pub fn unavailable(why: &str) -> Error {
    Error::new(Reason::Unavailable, why)
}
