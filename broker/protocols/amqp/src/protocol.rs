//! The types of an AMQP connection's session.

use spanmq_api::{Error, Token, v1::Queue};
use spanmq_front::session::{self, Protocol};

use crate::{
    codec::Outcome,
    failure::{Failure, ROLLBACK},
};

pub struct Amqp;

/// The connection's way to the backend. AMQP's own links have a [`LinkId`].
pub type Link = session::Link<Amqp>;
pub type Promise = session::Promise<Amqp>;

/// A client uses channels and handles again, so each has a serial number too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SessionId {
    pub channel: u16,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId {
    pub session: SessionId,
    pub handle: u32,
    pub serial: u64,
}

/// A delivery from the client.
#[derive(Clone, Copy)]
pub struct Sent {
    pub link: LinkId,
    pub delivery_id: u32,
    /// The client waits for no outcome.
    pub is_settled: bool,
}

/// The durable subscriptions that a link with no source has the name of.
pub struct Found {
    pub link: LinkId,
    pub queues: Result<Vec<Queue>, Error>,
    /// A part of the answer to its attach.
    pub promise: Promise,
}

impl Protocol for Amqp {
    const NAME: &'static str = "AMQP";
    type Due = Due;
    type Failure = Failure;
    type Event = Found;
    type Consumer = LinkId;
    type Delivery = Token;

    fn rolled_back(cause: Failure) -> Failure {
        cause.under(ROLLBACK)
    }
}

/// What is to be told to the client once it is done.
#[derive(Default)]
pub enum Due {
    #[default]
    Nothing,
    Open,
    Attach(LinkId),
    Detach(LinkId),
    Outcome(Sent),
    /// With the ID of the transaction that it commits.
    Commit(Sent, i64),
    /// These deliveries to the client, from the first to the last, are settled.
    Settlement(SessionId, (u32, u32), Outcome),
    /// All that the connection held has been let go.
    Leave,
}

impl session::Due for Due {
    fn is_awaited(&self) -> bool {
        !matches!(self, Self::Nothing | Self::Outcome(Sent { is_settled: true, .. }))
    }

    /// A message's outcome also frees its credit.
    fn is_answered(&self) -> bool {
        !matches!(self, Self::Nothing)
    }
}
