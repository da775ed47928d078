//! A batch that has come from a producer's broker or an outbox, and is not yet taken whole.
//!
//! Its messages are found by offset, and answered for by number. The two are the same, except in a
//! partition's share of a producer's batch, whose numbers have holes.

use std::collections::BTreeSet;

use spanmq_api::{
    Destination, Error, Partition,
    internal::v1::{Append, Appended, Forward, Forwarded, envelope::Body, to_home::Request},
    partitions::{assign, resend_key},
};

use crate::{
    batch::IndexedBatch,
    context::Context,
    offsets::{Span, length, runs_by},
    request::{Route, to_home},
    state::State,
};

pub struct IncomingBatch {
    pub from: u32,
    /// What its resend record is kept under.
    pub series: u64,
    pub floor: u64,
    /// It is in order once its series has been taken up to this number.
    pub follows: u64,
    pub known_below: u64,
    attempt: u64,
    pub from_outbox: bool,
    pub is_pinned: bool,
    /// Set if it is from a leaf that may not publish it: why, or for an outbox's, the leaf's name.
    pub denial: Option<Box<str>>,
    pub batch: IndexedBatch,
    /// The first offset that has not been dealt with.
    pub next: u64,
    /// When it came, or its sender was last told that it waits.
    pub told_at_ms: u64,
    /// The log has been asked for what the archive may know of it, and for what it may drop.
    pub has_fetched: bool,
    /// The other counts of partitions that its queue may have had, each with the index that each
    /// message had then.
    former: Vec<(u32, Vec<u32>)>,
}

fn unless_empty(text: &str) -> Option<Box<str>> {
    (!text.is_empty()).then(|| text.into())
}

fn partition_of(destination: &Destination) -> Partition {
    destination.partition().unwrap_or(Partition { index: 0, count: 0 })
}

/// The answer that refuses all of an append.
pub fn refuse_whole(append: &Append, error: Error) -> Option<Body> {
    let publication = append.publication.as_ref()?;
    let reach = append.positions.last().map_or(publication.count.into(), |it| u64::from(*it) + 1);
    let to = Destination::from_bytes(&publication.destination).ok();
    let (partition, partitions) =
        to.and_then(|it| it.partition()).map_or((0, 0), |it| (it.index, it.count));
    Some(Body::Appended(Appended {
        series: publication.series,
        next_sequence: publication.first_sequence.saturating_add(reach),
        refusal: Some(error.into()),
        attempt: append.attempt,
        partition,
        partitions,
        ..Appended::default()
    }))
}

impl IncomingBatch {
    /// `None` if it is malformed.
    pub fn appended(cx: &Context, from: u32, append: &Append) -> Option<Self> {
        let Append { floor, known_below, attempt, pinned, follows, spread, .. } = *append;
        let publication = append.publication.as_ref()?;
        let batch = IndexedBatch::from_publication(publication.clone(), append.positions.clone());
        let batch = batch.filter(|it| length(&it.span()) == u64::from(publication.count))?;
        let (to, Partition { index, count }) =
            (&batch.destination, partition_of(&batch.destination));
        let indexes = |count| match count {
            1 => Vec::new(),
            _ => assign(&publication.packed, to, count, spread).collect(),
        };
        let former = cx.policy.homes.to.former_counts(to).into_iter();
        Some(Self {
            from,
            series: resend_key(publication.series, index, count),
            floor,
            follows: if count > 0 { follows } else { publication.first_sequence },
            known_below,
            attempt,
            from_outbox: false,
            is_pinned: pinned && from == cx.policy.me,
            denial: unless_empty(&append.denial),
            former: former.map(|count| (count, indexes(count))).collect(),
            batch: batch.sent_by(&append.account),
            next: publication.first_sequence,
            told_at_ms: cx.now_ms,
            has_fetched: false,
        })
    }

    /// `None` if it has no messages, or is malformed.
    pub fn forwarded(cx: &Context, route: Route, it: Forward) -> Option<Self> {
        let Forward { batch, first_sequence: next, floor, only_for, only_pattern, account, .. } =
            it;
        let mut batch = IndexedBatch::from_delivery(batch?, next)?;
        (batch.record.only_for, batch.record.only_pattern) = (only_for, only_pattern);
        Some(Self {
            from: route.peer,
            series: route.handle,
            floor,
            follows: next,
            known_below: 0,
            attempt: 0,
            from_outbox: true,
            is_pinned: false,
            denial: unless_empty(&it.barred_site),
            batch: batch.sent_by(&account),
            next,
            told_at_ms: cx.now_ms,
            has_fetched: false,
            former: Vec::new(),
        })
    }

    /// A message's number for its sender. An outbox has numbers of its own.
    pub fn number(&self, offset: u64) -> u64 {
        if self.from_outbox { offset } else { self.batch.sequence(offset) }
    }

    /// From the first of some messages' numbers to past the last.
    pub fn numbers(&self, offsets: &Span) -> Span {
        self.number(offsets.start)..self.number(offsets.end - 1) + 1
    }

    /// The first offset with this number or a higher one, or else the end.
    pub fn offset_of(&self, number: u64) -> u64 {
        let (span, positions) = (self.batch.span(), &self.batch.record.positions);
        match positions.is_empty() {
            true => number.clamp(span.start, span.end),
            false => {
                span.start
                    + positions.partition_point(|it| span.start + u64::from(*it) < number) as u64
            }
        }
    }

    /// The resend records that its messages had under earlier counts.
    pub fn former_keys(&self) -> impl Iterator<Item = u64> {
        let series = self.batch.record.series;
        self.former.iter().flat_map(move |(count, indexes)| {
            let indexes =
                BTreeSet::from_iter(indexes.iter().copied().chain((*count == 1).then_some(0)));
            indexes.into_iter().map(move |index| resend_key(series, index, *count))
        })
    }

    /// The next messages, as far as all or none of them were taken under an earlier count, and
    /// which it is. `None` if no such record reaches them.
    pub fn next_by_former_records(&self, state: &State) -> Option<(Span, bool)> {
        let mut records = self.former_keys().filter_map(|key| state.series.get(key));
        records.find(|record| record.next_sequence > self.number(self.next))?;
        runs_by(self.next..self.batch.span().end, |offset| self.was_taken(state, offset)).next()
    }

    fn was_taken(&self, state: &State, offset: u64) -> bool {
        let place = (offset - self.batch.span().start) as usize;
        self.former.iter().any(|(count, indexes)| {
            let index = indexes.get(place).copied().unwrap_or(0);
            let record = state.series.get(resend_key(self.batch.record.series, index, *count));
            record.is_some_and(|record| record.next_sequence > self.number(offset))
        })
    }

    pub fn answer(&self, appended: Appended) -> Body {
        let Appended { next_sequence, retry, .. } = appended;
        if self.from_outbox {
            return to_home(self.series, Request::Forwarded(Forwarded { next_sequence, retry }));
        }
        let Partition { index: partition, count: partitions } =
            partition_of(&self.batch.destination);
        let (series, attempt) = (self.batch.record.series, self.attempt);
        Body::Appended(Appended { series, attempt, partition, partitions, ..appended })
    }
}
