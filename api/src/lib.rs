//! What every part of spanmq shares: the gRPC API, names and patterns, limits, error reasons,
//! the packed form of a batch, and what a broker, a sidecar and a client each keep for a consumer.
//!
//! The wire API in `proto/spanmq/v1` is stable, and so are [`Error`] and [`Reason`] as
//! `spanmq-client` exports them. Any release may change the rest.

mod account;
pub mod budget;
pub mod checks;
mod consumer_state;
mod cursor;
mod error;
pub mod framing;
mod held;
mod homes;
mod lease;
pub mod limits;
pub mod live;
mod message_id;
mod name;
mod origin;
pub mod packed;
pub mod pages;
pub mod partitions;
mod pattern_index;
pub mod publication;
mod rule_table;
mod selector;
mod sites;
mod time;
mod token;
mod tree;

pub use account::{
    EVERY_LOCAL_ACCOUNT, LOCAL_ACCOUNT, MAX_USER_NAME_BYTES, PASSWORD_ITERATIONS, as_owner,
    bare_password, is_account, is_service_account, is_site_name, is_user_name, looks_like_token,
    split_owner, split_site, token_audience, user_account, without_owner,
};
pub use consumer_state::ConsumerState;
pub use error::{CUT_OFF, Error, Reason, cut_off, displaced, is_displaced, unavailable};
pub use held::HeldTokens;
pub use lease::{Lease, span_of};
pub use message_id::{message_id, parse_message_id};
pub use name::{
    CLAIM, Destination, Kind, Partition, Pattern, ReplyAddress, TEMPORARY, check_label,
    check_length,
};
pub use origin::{MAX_ORIGIN_BYTES, MAX_ORIGINS, parse_origin};
pub use selector::{Candidate, Selector};
pub use time::{timestamp, unix_ms};
pub use token::{Token, check_tokens, parse_tokens};

/// The API that applications use, generated from `proto/spanmq/v1`.
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/spanmq.v1.rs"));

    /// The encoded descriptors of this package, for server reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/spanmq.v1.bin"));
}

/// What brokers and the operator say to each other. Not for applications.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        homes::{Counts, Homes, NO_HOME, Spread},
        pattern_index::PatternIndex,
        tree::LinkHealth,
    };

    /// The newest plan format that this build reads.
    pub const PLAN_FORMAT: u32 = 3;
    /// Written for a plan that has an access part, and nothing newer.
    pub const ACCESS_PLAN_FORMAT: u32 = 2;
    /// Written for a plan with no access part, which no earlier build would leave unenforced.
    pub const OPEN_PLAN_FORMAT: u32 = 1;
    /// The protocol of the control stream.
    pub const CONTROL_PROTOCOL: u32 = 1;
    /// The oldest that an operator takes from a broker. A release keeps the last one's.
    pub const OLDEST_CONTROL_PROTOCOL: u32 = 1;

    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/spanmq.internal.v1.rs"));
    }
}

/// The Kubernetes Service that leads to any broker of a network that does not store and forward.
pub fn network_service(network: &str) -> String {
    format!("{network}-spanmq")
}

/// As in "1 message" and "2 messages".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As in "256 MiB" and "1.5 GiB".
pub fn byte_size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let Some((shift, unit)) = units.into_iter().find(|(shift, _)| bytes >> shift > 0) else {
        return counted(bytes, "byte");
    };
    format!("{} {unit}", (bytes as f64 / (1_u64 << shift) as f64 * 10.0).round() / 10.0)
}

impl From<v1::header_value::Value> for v1::HeaderValue {
    fn from(value: v1::header_value::Value) -> Self {
        Self { value: Some(value), ..Self::default() }
    }
}

/// HOST:PORT, with an IPv6 address in brackets.
pub fn join_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// The reverse of [`join_address`].
pub fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((
        host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host),
        port.parse().ok()?,
    ))
}
