//! What a relay is asked, and where its answers go.

use spanmq_api::{
    Error, Pattern,
    internal::v1::envelope::Body,
    v1::{
        AckRequest, BackUpRequest, BackUpResponse, BrowseQueueRequest, CommitRequest,
        CommitResponse, ConsumeResponse, DeleteQueueRequest, DeliveryBatch, ExtendRequest,
        ListQueuesRequest, ListQueuesResponse, NackRequest, PurgeQueueRequest, ReceiveRequest,
        RedriveQueueRequest, RedriveQueueResponse, RestoreRequest,
    },
};

/// Where a relay's effects go.
pub trait Output {
    /// Sends to a broker, on the homes lane.
    fn send(&mut self, peer: u32, body: Body);
    /// Sends a response. Give `cost` back to `Relay::drained` once it has been written out.
    fn respond(&mut self, client: u64, response: ConsumeResponse, cost: u64);
    /// Ends a stream, after its responses.
    fn end(&mut self, client: u64, result: Result<(), Error>);
    /// Answers a unary call.
    fn finish(&mut self, call: u64, result: Result<Reply, Error>);
    /// Why a consumer must end, if the plan has taken its grant away.
    fn revocation(&self, _client: u64, _: &Pattern) -> Option<Error> {
        None
    }
    /// The wall clock's reading at a monotonic time.
    fn wall_ms(&self, now_ms: u64) -> u64 {
        now_ms
    }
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
    DeleteQueue(DeleteQueueRequest),
    BackUp(BackUpRequest),
    Restore(RestoreRequest),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Received(Vec<DeliveryBatch>),
    /// For `Ack`, `Nack` and `Extend`.
    Settled,
    Committed(CommitResponse),
    Redriven(RedriveQueueResponse),
    Listed(ListQueuesResponse),
    Browsed {
        batches: Vec<DeliveryBatch>,
        cursor: u64,
    },
    /// How many messages were purged, redriven, deleted or restored.
    Affected(u64),
    BackedUp(BackUpResponse),
}
