//! What passes between the engine and its driver, the `broker` crate: inputs, effects and failures.

use spanmq_api::{
    Error, Pattern, Reason,
    budget::Reservation,
    internal::v1::{Overview, Packet},
    v1::{
        ConsumeRequest, ConsumeResponse, DiagnoseResponse, ListClientsResponse, ProduceRequest,
        ProduceResponse, StatsResponse, Subscribe, TopologyResponse, TraceRequest, TraceResponse,
    },
};
use spanmq_home::access::Account;
use spanmq_store::{Fetched, Finished, StoreError};

use crate::{
    doctor::Case,
    plan::{BrokerId, Wiring},
    relay::{self, Call},
};

/// Names one stream or call. The driver never uses a number twice.
pub type ClientId = u64;

/// Something that has happened, for `Supervisor::handle`.
pub enum Input {
    /// A new plan has come.
    Plan(Box<Wiring>),
    /// The bridge to a neighbour has opened or closed.
    Bridge { peer: BrokerId, up: bool },
    /// The bridge to a neighbour has been measured.
    RoundTrip { peer: BrokerId, us: u32 },
    /// A frame has come over the bridge from this neighbour.
    Packets { bridge: BrokerId, packets: Vec<Packet> },
    /// Comes before anything else of a client that has shown a token.
    Identified { client: ClientId, account: Account },
    /// A Produce stream has opened from this remote address.
    ProducerConnected { client: ClientId, address: String },
    /// A producer's next request.
    Produce { client: ClientId, request: Box<ProduceRequest> },
    /// No more requests will come. The stream ends, with the error if there is one, after the
    /// outcomes that it is owed.
    ProducerFinished { client: ClientId, error: Option<Error> },
    /// A Consume stream has opened, and this is what its first request subscribes to.
    ConsumerConnected { client: ClientId, address: String, subscribe: Box<Subscribe> },
    /// A consumer's next request.
    Consume { client: ClientId, request: Box<ConsumeRequest> },
    /// A consumer has no good token any more. Its deliveries stop, and its stream ends with the
    /// error once it has settled what it holds, or has had the time to.
    TokenEnded { client: ClientId, error: Error },
    /// A consumer's connection has taken responses of this cost.
    Drained { client: ClientId, cost: u64 },
    /// An admin call for all brokers. It ends with an [`Effect::Answered`], or a close.
    Ask { client: ClientId, question: Question },
    /// A unary call for a home, to be answered by `deadline`.
    Call { client: ClientId, call: Box<Call>, deadline: u64 },
    /// A job of the store has been run.
    Written(Finished),
    /// A job of reading has been run.
    Fetched(Fetched),
    /// A stream or a call has ended, on whichever side.
    Disconnected { client: ClientId },
}

/// Something for the driver to do, mostly to a client.
#[derive(Debug)]
pub enum Effect {
    /// Sends a producer a response.
    Produced { client: ClientId, response: ProduceResponse },
    /// Sends a consumer a response. Once it is written, `cost` comes back in [`Input::Drained`].
    Consumed { client: ClientId, response: Box<ConsumeResponse>, cost: u64, memory: Reservation },
    /// Answers a unary call.
    Answered { client: ClientId, reply: Reply },
    /// Ends a stream or fails a call, after the responses before this.
    Close { client: ClientId, error: Option<Error> },
    /// To be logged and counted. The client is told by another effect.
    Denied(Error),
    /// An actor was restarted and has forgotten its clients. The broker has a new incarnation.
    Restarted(Failure),
}

/// The effects that the driver has yet to take, in order.
#[derive(Default)]
pub struct Effects(pub Vec<Effect>);

impl Effects {
    pub fn push(&mut self, effect: Effect) {
        self.0.push(effect);
    }

    /// Ends a stream, or fails a call.
    pub fn close(&mut self, client: ClientId, error: Option<Error>) {
        error.iter().for_each(|error| self.audit(error));
        self.push(Effect::Close { client, error });
    }

    /// Has an error logged and counted, if it is a denial of access.
    pub fn audit(&mut self, error: &Error) {
        if error.reason() == Reason::PermissionDenied {
            self.push(Effect::Denied(error.clone()));
        }
    }
}

/// An admin call that every broker has a part in answering.
#[derive(Clone, Debug)]
pub enum Question {
    Stats(Option<Pattern>),
    /// With what the operator sees, if it has answered.
    Topology(Option<Overview>),
    Trace(TraceRequest),
    Diagnose(Case),
    /// With the token of a page.
    Clients(String),
    Quit(String),
    /// Accepts the loss of this broker's store, or of the broker if it is leaving and silent.
    Forget(String),
}

/// The answer to a [`Question`], or to a call for a home.
#[derive(Debug)]
pub enum Reply {
    Stats(StatsResponse),
    Topology(TopologyResponse),
    Trace(TraceResponse),
    Diagnosis(DiagnoseResponse),
    Clients(ListClientsResponse),
    Quit(Result<(), Error>),
    /// Whether a loss is still to be recorded.
    Forget(Result<bool, Error>),
    Home(relay::Reply),
}

/// The children in the supervision tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Actor {
    Receiver,
    Sender,
    Ledger,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {actor:?} failed: {cause}")]
pub struct Failure {
    pub actor: Actor,
    pub cause: String,
}

/// Why a broker must stop.
#[derive(Debug, thiserror::Error)]
pub enum Fatal {
    #[error("the broker gave up: {0}")]
    GaveUp(#[from] Failure),
    #[error(transparent)]
    Store(#[from] StoreError),
    /// It was removed from the manifest and added again. Its next start uses the new number.
    #[error("the plan gives this broker a new number, so it must start again")]
    NewIdentity,
    #[error("the Ledger failed, so another replica must lead")]
    LedgerOfReplica,
    #[error("the log did not finish its last write in time")]
    Unwritten,
}
