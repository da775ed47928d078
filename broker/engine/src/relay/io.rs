//! What a relay is asked, and where its answers go.

use spanmq_api::{
    Error, Pattern,
    internal::v1::{Edit, SetPaused, envelope::Body},
    v1::{
        AckRequest, BackUpRequest, BackUpResponse, BrowseQueueRequest, CommitRequest,
        CommitResponse, ConsumeResponse, DeleteQueueRequest, DeliveryBatch, ExtendRequest, Kept,
        ListQueuesRequest, ListQueuesResponse, MessageState, NackRequest, PurgeQueueRequest,
        ReceiveRequest, RedriveQueueRequest, RedriveQueueResponse, RestoreRequest,
        RewindSubscriptionRequest, RewindSubscriptionResponse,
    },
};

/// An error ends a stream, or fails a call.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Where a relay's effects go, and what it asks of its broker.
pub trait Output {
    /// Sends to a broker, on the homes lane.
    fn send(&mut self, peer: u32, body: Body);
    /// Sends a response. Give `cost` back to `Relay::drained` once it has been written out.
    fn respond(&mut self, client: u64, response: ConsumeResponse, cost: u64);
    /// Ends a stream, after its responses.
    fn end(&mut self, client: u64, result: Result);
    /// Answers a unary call.
    fn finish(&mut self, call: u64, result: Result<Reply>);
    /// Why a consumer must end, if the plan has taken its grant away.
    fn revocation(&self, client: u64, pattern: &Pattern) -> Option<Error>;
    /// How much more than of a local home one consumer may ask of this one.
    fn extra_bytes(&self, _home: u32) -> u64 {
        0
    }
    /// The longest round trip to another site.
    fn farthest_ms(&self) -> u64 {
        0
    }
    /// Empty in a network that asks for no tokens.
    fn account_of(&self, _client: u64) -> String {
        String::new()
    }
    /// The monotonic time.
    fn now_ms(&self) -> u64;
    fn wall_ms(&self) -> u64;
}

/// A unary call.
#[derive(Clone, Debug)]
pub enum Call {
    Receive(ReceiveRequest),
    Ack(AckRequest),
    Nack(NackRequest),
    Extend(ExtendRequest),
    Commit(CommitRequest),
    ListQueues(ListQueuesRequest),
    BrowseQueue(BrowseQueueRequest),
    PurgeQueue(PurgeQueueRequest),
    RedriveQueue(RedriveQueueRequest),
    /// Removes, moves or releases messages.
    Edit(Edit),
    SetPaused(SetPaused),
    DeleteQueue(DeleteQueueRequest),
    BackUp(BackUpRequest),
    Restore(RestoreRequest),
    RewindSubscription(RewindSubscriptionRequest),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Received(Vec<DeliveryBatch>),
    /// For `Ack`, `Nack` and `Extend`.
    Settled,
    Committed(CommitResponse),
    Redriven(RedriveQueueResponse),
    Edited {
        count: u64,
        kept: Vec<Kept>,
    },
    Listed(ListQueuesResponse),
    Browsed {
        batches: Vec<DeliveryBatch>,
        states: Vec<MessageState>,
        cursor: u64,
    },
    /// How many messages were purged, deleted or restored. Zero for `SetPaused`.
    Affected(u64),
    BackedUp(BackUpResponse),
    Rewound(RewindSubscriptionResponse),
}
