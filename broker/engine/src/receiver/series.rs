//! Names for series: one producer's messages to one destination, in one mode.

use foldhash::HashMap;
use spanmq_api::Destination;
use spanmq_home::access::{series_made_by, series_of};
use xxhash_rust::xxh3::xxh3_64;

use super::{flow::Flow, intake::CheckedBatch};
use crate::network::Network;

const MAX_SPARE: usize = 16_384;

/// The series of a producer that numbers its messages. It is the same on every broker and in every
/// release, so that a home knows a resend.
pub fn of_producer(identity: &str, to: &Destination, is_transient: bool) -> u64 {
    series_of(to, if is_transient { "transient" } else { "persistent" }, identity)
}

/// A series, its next number, and at a site its seed.
type Lent = (u64, u64, u64);

/// Series for producers that send no numbers. An idle one is lent again, so that a million
/// single calls do not leave a million resend records.
#[derive(Default)]
pub struct SeriesPool {
    /// By destination, whether transient, and whether pinned.
    spare: HashMap<(Destination, bool, bool), Vec<Lent>>,
    spare_count: usize,
    made: u64,
}

impl SeriesPool {
    pub fn lend(&mut self, network: &Network, batch: &CheckedBatch, is_pinned: bool) -> Lent {
        let key = (batch.destination.clone(), batch.transient, is_pinned);
        if let Some(mut spare) = self.spare.remove(&key)
            && let Some(series) = spare.pop()
        {
            self.spare_count -= 1;
            self.spare.extend((!spare.is_empty()).then_some((key, spare)));
            return series;
        }
        self.made += 1;
        let parts = [network.me().into(), network.incarnation(), self.made];
        let made = xxh3_64(parts.map(u64::to_le_bytes).as_flattened());
        match network.wiring().my_site() {
            "" => (made, 1, 0),
            _ => (series_made_by(network.me(), made), 1, made),
        }
    }

    pub fn give_back(&mut self, flow: Flow) {
        if self.spare_count == MAX_SPARE {
            (self.spare, self.spare_count) = Default::default();
        }
        self.spare_count += 1;
        let spare =
            self.spare.entry((flow.destination, flow.transient, flow.is_pinned)).or_default();
        spare.push((flow.series, flow.next_sequence, flow.seed));
    }
}
