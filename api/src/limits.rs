//! Sizes past which a request is refused.

/// The largest body, unless the manifest says otherwise.
pub const DEFAULT_MAX_BODY_BYTES: usize = 3 << 20;
/// The most that a manifest may raise the body limit to.
pub const MAX_BODY_BYTES: usize = 64 << 20;
/// One message's encoded headers and options.
pub const MAX_HEADER_BYTES: usize = 64 << 10;
/// A destination, pattern, label or client ID.
pub const MAX_NAME_BYTES: usize = 255;
/// The largest gRPC message that anything reads: the largest body with room for the rest.
pub const MAX_FRAME_BYTES: usize = MAX_BODY_BYTES + (2 << 20);
/// What generated stubs read unless told otherwise.
pub const DEFAULT_RESPONSE_BYTES: usize = 4 << 20;
/// Streams on one connection.
pub const MAX_STREAMS: u32 = 10_000;
/// Brokers in one network.
pub const MAX_BROKERS: usize = 256;
/// Unsettled deliveries of a consumer that does not set its prefetch.
pub const DEFAULT_PREFETCH: u32 = 32;
/// The highest priority.
pub const MAX_PRIORITY: u32 = 9;
/// Headers with this prefix are the broker's own.
pub const RESERVED_PREFIX: &str = "spanmq-";
/// The priority of a message that sets none.
pub const DEFAULT_PRIORITY: u32 = 4;
/// The text of a selector.
pub(crate) const MAX_SELECTOR_BYTES: usize = 4 << 10;
/// How deep a selector may nest.
pub(crate) const MAX_SELECTOR_DEPTH: usize = 32;
/// Acknowledgements and messages in one commit.
pub const MAX_TRANSACTION_OPERATIONS: usize = 10_000;
/// The messages of one commit, packed.
pub const MAX_TRANSACTION_BYTES: usize = 64 << 20;
/// Unsettled deliveries of one consumer. A higher prefetch counts as this.
pub const MAX_PREFETCH: u32 = 65_536;
/// Queues that one consumer reads by a wildcard.
pub const MAX_WILDCARD_QUEUES: usize = 1_024;
/// Partitions of one queue. A browse's cursor has room for no more.
pub const MAX_PARTITIONS: u32 = 64;
/// Tokens in one settle. It bounds the work of a request, whose ranges may overlap.
pub const MAX_SETTLED_TOKENS: u64 = 16 * MAX_PREFETCH as u64;
/// A session's entries, each counted with 64 bytes more.
pub const MAX_SESSION_BYTES: usize = 16 << 20;
/// Keepers of one durable subscription.
pub const MAX_KEEPERS: usize = 10_000;
/// A ServiceAccount token.
pub const MAX_TOKEN_BYTES: usize = 8 << 10;
/// For how long anything is sent again. Homes remember what they have taken for longer.
pub const MAX_RESEND_MS: u64 = 3_600_000;
/// After its token has expired, for how long a stream or call may finish what it had begun.
pub const EXPIRY_GRACE_MS: u64 = 10_000;
/// How long a reply waits for its requester.
pub const REPLY_KEEP_MS: u64 = 60_000;
/// The most delivered replies that a broker keeps to send again.
pub const MAX_DELIVERED_REPLIES: usize = 16_384;

/// The header with which a client says that it knows another address to try.
pub const ALTERNATIVES_HEADER: &str = "spanmq-alternatives";
