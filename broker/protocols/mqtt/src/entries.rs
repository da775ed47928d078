//! What a session's home keeps for it. This is stored, so fields may only be added.
//!
//! Each entry names its session, since the home leaves those of an earlier one for the next to clear up.

#[derive(Clone, PartialEq, prost::Message)]
pub struct Entry {
    /// Zero for a subscription that has ended, until its durable ones have been released.
    #[prost(fixed64, tag = "1")]
    pub session: u64,
    #[prost(oneof = "Kept", tags = "2, 3, 4")]
    pub kept: Option<Kept>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Kept {
    /// Its key is random, with the highest bit set.
    #[prost(message, tag = "2")]
    Subscription(SubscriptionEntry),
    /// Its key is its packet ID.
    #[prost(message, tag = "3")]
    Arrival(Arrival),
    /// Their keys count up from [`FIRST_FLIGHT`].
    #[prost(message, tag = "4")]
    Flight(FlightEntry),
}

pub const FIRST_FLIGHT: u64 = 1 << 16;

pub fn new_subscription_key() -> u64 {
    fastrand::u64(1 << 63..)
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SubscriptionEntry {
    #[prost(string, tag = "1")]
    pub filter: String,
    #[prost(uint32, tag = "2")]
    pub qos: u32,
    #[prost(bool, tag = "3")]
    pub no_local: bool,
    #[prost(bool, tag = "4")]
    pub retain_as_published: bool,
    #[prost(uint32, tag = "5")]
    pub subscription_id: u32,
    /// Durable subscriptions keep its persistent messages. That stays so if its QoS is lowered.
    #[prost(bool, tag = "6")]
    pub is_durable: bool,
    /// The client has yet to acknowledge all the retained messages.
    #[prost(bool, tag = "7")]
    pub is_owed_retained: bool,
}

/// A client's message at QoS 2, until the client releases its packet ID.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Arrival {
    /// Its idempotency key.
    #[prost(fixed64, tag = "1")]
    pub nonce: u64,
    /// Of its topic and payload.
    #[prost(fixed64, tag = "2")]
    pub digest: u64,
    #[prost(bool, tag = "3")]
    pub is_confirmed: bool,
}

/// A message as one subscription gets it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct MessageKey {
    #[prost(fixed64, tag = "1")]
    pub subscription: u64,
    /// A hash of its ID.
    #[prost(fixed64, tag = "2")]
    pub id: u64,
    #[prost(bool, tag = "3")]
    pub is_retained: bool,
}

/// A message on its way to the client, until the client and the message's home are both done with it.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct FlightEntry {
    /// Zero once the client is done.
    #[prost(uint32, tag = "1")]
    pub packet_id: u32,
    /// Unset once the home is.
    #[prost(message, optional, tag = "2")]
    pub message: Option<MessageKey>,
    #[prost(uint32, tag = "3")]
    pub qos: u32,
    /// Its PUBREC has come, so it must never be sent again.
    #[prost(bool, tag = "4")]
    pub is_received: bool,
}
