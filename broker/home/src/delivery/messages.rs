//! Reading a queue's messages, and removing them.

use std::sync::Arc;

use spanmq_api::internal::v1::{Ids, Removed, record::Change};
use spanmq_store::StoreError;

use crate::{
    Home,
    effects::Effect,
    offsets::{EVERYTHING, Span, length},
    parcel::Parcel,
    state::{MAX_RUN, saved_span},
    trace_step::TraceStep,
};

/// How much is read to name in the trace the messages that leave all at once.
pub const TRACED_BYTES: usize = 64 << 20;

impl Home {
    /// The record that `span` starts in, and as much of the span as lies in it.
    pub(crate) fn read(
        &mut self,
        queue: u32,
        span: Span,
    ) -> Result<(Arc<Parcel>, Span), StoreError> {
        let stream = self.queue(queue).stream();
        let parcel = self.state.streams.parcel(&self.log, stream, span.start)?;
        let end = span.end.min(parcel.span().end);
        Ok((parcel, span.start..end))
    }

    /// The first messages within a span that no consumer holds.
    pub(crate) fn read_unheld(
        &mut self,
        id: u32,
        mut within: Span,
    ) -> Result<Option<(Arc<Parcel>, Span)>, StoreError> {
        let queue = self.queue(id);
        while let Some(run) = queue.backlog.live.first_run(within.clone(), MAX_RUN) {
            match queue.desk.holds.offsets().first_run(run.clone(), MAX_RUN) {
                Some(held) if held.start == run.start => within.start = held.end,
                held => {
                    return self.read(id, run.start..held.map_or(run.end, |it| it.start)).map(Some);
                }
            }
        }
        Ok(None)
    }

    pub(crate) fn remove(&mut self, queue: u32, span: &Span, bytes: u64) {
        self.record(Change::Removed(Removed { queue, span: saved_span(span), bytes }));
        self.queue(queue).desk.unclaimed.remove(span.clone());
    }

    /// Removes messages that no consumer holds, and traces them if this ends their way here.
    pub(crate) fn discard(&mut self, id: u32, parcel: &Parcel, span: Span, why: Option<TraceStep>) {
        if let Some(step) = why {
            self.trace_in_turn(parcel, &span, step);
        }
        self.remove(id, &span, parcel.bytes(&span));
        let queue = self.queue(id);
        for offset in span.filter(|offset| parcel.facts(*offset).key != 0) {
            queue.desk.keys.forget(parcel.facts(offset).key, offset, &mut queue.backlog);
        }
        self.stirred.insert(id);
    }

    /// Behind the step of their storing, which waits for the log.
    pub(super) fn trace_in_turn(&mut self, parcel: &Parcel, span: &Span, step: TraceStep) {
        self.after_commit(Effect::Traced(parcel.destination.clone(), step, parcel.ids(span)));
    }

    /// Counts a step for every message that no consumer holds. The trace names the newest, as far
    /// as `budget` bytes of reading go, or until the disk fails: a purge must work on any backlog.
    pub(crate) fn trace_unheld(&mut self, id: u32, step: TraceStep, budget: &mut usize) {
        let queue = self.queue(id);
        let (mut left, mut end) = (queue.depth(), EVERYTHING.end);
        let (mut destination, mut named) = (queue.pattern.literal().cloned(), Vec::new());
        while let Some(last) = self.queue(id).backlog.live.last_below(end)
            && (*budget > 0 || destination.is_none())
            && let Ok((parcel, _)) = self.read(id, last..last + 1)
        {
            (end, *budget) = (parcel.span().start, budget.saturating_sub(parcel.weight()));
            let mut rest = parcel.span();
            while let Ok(Some((_, run))) = self.read_unheld(id, rest.clone()) {
                (rest.start, left) = (run.end, left.saturating_sub(length(&run)));
                named.push((parcel.destination.clone(), parcel.ids(&run)));
            }
            destination = Some(parcel.destination.clone());
        }
        while let Some(destination) = destination.as_ref().filter(|_| left > 0) {
            let count = left.try_into().unwrap_or(u32::MAX);
            self.effects.trace(destination, step, Ids { series: 0, first: 0, count });
            left -= u64::from(count);
        }
        named.into_iter().rev().for_each(|(to, ids)| self.effects.trace(&to, step, ids));
    }
}
