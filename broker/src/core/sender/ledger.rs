//! The Ledger: a topic's home. It takes each persistent message once and in order, holds it
//! until it has been fanned out, and then confirms it. It keeps nothing on disk.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination,
    internal::v1::{Append, Appended, Lane, Publication, envelope::Body},
};

use crate::core::{BrokerId, context::Context, publication, recent::Recent, stats::Count};

const REMEMBERED_SERIES: usize = 262_144;
/// Past this, a destination that is already waiting takes no more.
const SOFT_HELD_BYTES: usize = 128 << 20;
const MAX_HELD_BYTES: usize = 256 << 20;
const RECORD_OVERHEAD_BYTES: usize = 256;

/// A range of message IDs, and the broker that waits to confirm them.
struct Record {
    from: BrokerId,
    /// Empty for a resend, which only waits its turn to be confirmed.
    publication: Publication,
}

impl Record {
    fn cost(&self) -> usize {
        self.publication.packed.len() + RECORD_OVERHEAD_BYTES
    }
}

pub struct Ledger {
    /// The next number of each series.
    expected: Recent<u64, u64>,
    held: BTreeMap<Destination, VecDeque<Record>>,
    held_bytes: usize,
    has_news: bool,
}

impl Default for Ledger {
    fn default() -> Self {
        let expected = Recent::new(REMEMBERED_SERIES);
        Self { expected, held: BTreeMap::new(), held_bytes: 0, has_news: false }
    }
}

impl Ledger {
    pub fn append(&mut self, cx: &mut Context, from: BrokerId, append: Append) {
        let Some(mut publication) = append.publication else { return };
        let Some(destination) = publication::destination(&publication) else { return };
        let is_waiting = self.held.contains_key(&destination);
        let is_full = self.held_bytes > if is_waiting { SOFT_HELD_BYTES } else { MAX_HELD_BYTES };
        let expected = self.expected.touch(&publication.series);
        if is_full || publication.first_sequence > append.floor.max(*expected).max(1) {
            let retry = Appended { series: publication.series, retry: true, ..Default::default() };
            return cx.network.send(from, Lane::Homes, Body::Appended(retry));
        }
        let resent = publication::skip_seen(&mut publication, expected);
        cx.network.stats().add(&destination, Count::Duplicate, resent);
        let record = Record { from, publication };
        self.held_bytes += record.cost();
        self.held.entry(destination).or_default().push_back(record);
        self.has_news = true;
    }

    pub fn pump(&mut self, cx: &mut Context, retry_blocked: bool) {
        let mut may_move = std::mem::take(&mut self.has_news) || retry_blocked;
        while std::mem::take(&mut may_move) {
            self.held.retain(|destination, records| {
                let has_gone = |record: &mut Record| {
                    record.publication.count == 0
                        || cx.try_fan_out(destination, &record.publication)
                };
                if let Some(record) = records.pop_front_if(has_gone) {
                    may_move = true;
                    self.held_bytes -= record.cost();
                    let next_sequence = publication::end(&record.publication);
                    let series = record.publication.series;
                    let appended = Appended { series, next_sequence, ..Default::default() };
                    cx.network.send(record.from, Lane::Homes, Body::Appended(appended));
                }
                !records.is_empty()
            });
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.held.is_empty()
    }
}
