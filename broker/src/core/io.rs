//! All that enters and leaves the core.

use spanmq_api::{
    Error, Pattern,
    internal::v1::Packet,
    v1::{
        ConsumeRequest, ConsumeResponse, ListClientsResponse, ProduceRequest, ProduceResponse,
        StatsResponse, Subscribe, TopologyResponse,
    },
};

use super::{BrokerId, Wiring};

/// Names one stream or call. The shell never uses a number twice.
pub type ClientId = u64;

#[derive(Debug)]
pub enum Input {
    Plan(Box<Wiring>),
    Bridge {
        peer: BrokerId,
        up: bool,
    },
    Packets {
        bridge: BrokerId,
        packets: Vec<Packet>,
    },
    ProducerConnected {
        client: ClientId,
        address: String,
    },
    Produce {
        client: ClientId,
        request: Box<ProduceRequest>,
    },
    /// No more requests will come. The stream ends, with the error if there is one, after the
    /// outcomes that it is owed.
    ProducerFinished {
        client: ClientId,
        error: Option<Error>,
    },
    ConsumerConnected {
        client: ClientId,
        address: String,
        subscribe: Box<Subscribe>,
    },
    Consume {
        client: ClientId,
        request: Box<ConsumeRequest>,
    },
    /// A consumer's connection has taken this many encoded bytes of its responses.
    Drained {
        client: ClientId,
        bytes: usize,
    },
    Ask {
        client: ClientId,
        question: Question,
    },
    Disconnected {
        client: ClientId,
    },
}

#[derive(Debug)]
pub enum Effect {
    Produced {
        client: ClientId,
        response: ProduceResponse,
    },
    Consumed {
        client: ClientId,
        response: Box<ConsumeResponse>,
    },
    Answered {
        client: ClientId,
        reply: Reply,
    },
    /// Ends a stream, after the responses before this.
    Close {
        client: ClientId,
        error: Option<Error>,
    },
    /// An actor was restarted and has forgotten its clients. The broker has a new incarnation.
    Restarted(Failure),
}

#[derive(Clone, Debug)]
pub enum Question {
    Stats(Option<Pattern>),
    Topology,
    Clients,
    Quit(String),
}

#[derive(Debug)]
pub enum Reply {
    Stats(StatsResponse),
    Topology(TopologyResponse),
    Clients(ListClientsResponse),
    Quit(Result<(), Error>),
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
