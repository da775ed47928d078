//! What the core has to say in metrics.

use std::collections::BTreeMap;

use spanmq_api::{internal::v1::BridgeTraffic, v1::Counters};
use spanmq_home::QueueGauges;

/// What a leading replica knows. Counts start with its lead.
#[derive(Debug, Default)]
pub struct Gauges {
    pub counters: Counters,
    /// Messages, by the events of a trace.
    pub events: BTreeMap<&'static str, u64>,
    pub gaps: u64,
    pub producers: u64,
    /// Its edges of the tree, by the peer's name.
    pub bridges: Vec<(String, BridgeTraffic)>,
    /// Other brokers that it has no working channel with.
    pub unreachable: u64,
    pub is_store_lost: bool,
    pub home: QueueGauges,
}
