//! How other tasks reach the one task that owns the engine, and how its output gets back to them.

mod bridge_writer;
mod responders;
mod stopwatch;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use spanmq_api::budget::Reservation;
use spanmq_engine::{ClientId, Gauges, Input, Wiring};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

pub use self::{
    bridge_writer::{Bridge, BridgeCommand, BridgeWriter, heartbeats},
    responders::{ReadWindow, Responder, Responders, Responses, cut_short},
};

/// Requests and frames that may wait for the engine. All else in its inbox is a few notices for
/// each open stream.
const WAITING_REQUESTS: usize = 256;

/// Whether a client could reach another broker, if this one sent it away.
#[derive(Clone)]
pub enum Mobility {
    Pinned,
    /// It says so, and stops saying so once it has tried them all.
    HasAlternatives,
    /// It dialled the network's Service. This closes its connection, so that it dials again.
    ViaService(Arc<Notify>),
}

/// What the engine's task is asked to do.
pub enum Command {
    Input(Input),
    /// The first input of a client, and where its responses go.
    Open {
        client: ClientId,
        responder: Responder,
        unsafe_to_repeat: bool,
        mobility: Mobility,
        input: Input,
    },
    /// A request of this size has passed its stream's window.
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
    /// For the engine's gauges and its timings.
    Measure(oneshot::Sender<(Gauges, crate::timings::Timings)>),
}

/// What a command holds until the engine has taken it in.
pub type Held = (Option<OwnedSemaphorePermit>, Option<Reservation>);

pub type Inbox = mpsc::UnboundedReceiver<(Command, Held)>;

/// The sending side of the [`Inbox`].
#[derive(Clone)]
pub struct EngineHandle {
    commands: mpsc::UnboundedSender<(Command, Held)>,
    permits: Arc<Semaphore>,
    next_id: Arc<AtomicU64>,
}

impl EngineHandle {
    pub fn new() -> (Self, Inbox) {
        let (commands, inbox) = mpsc::unbounded_channel();
        let permits = Arc::new(Semaphore::new(WAITING_REQUESTS));
        (Self { commands, permits, next_id: Arc::default() }, inbox)
    }

    pub fn new_client(&self) -> ClientId {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// For what came from a socket. It waits only while the engine is short of CPU.
    pub async fn send(&self, command: Command) {
        self.send_with(command, None).await;
    }

    /// The same, with the memory of a request.
    pub async fn send_with(&self, command: Command, memory: Option<Reservation>) {
        let permit = self.permits.clone().acquire_owned().await.ok();
        let _ = self.commands.send((command, (permit, memory)));
    }

    /// For notices, of which a stream has only a few waiting.
    pub fn notify(&self, command: Command) {
        let _ = self.commands.send((command, (None, None)));
    }
}
