//! One Produce stream: who the producer is, and the outcomes that it has yet to be sent.

use std::collections::BTreeMap;

use spanmq_api::{
    Destination, Error, Reason, message_id, publication,
    v1::{BatchOutcome, Client, Outcome, ProduceResponse},
};
use spanmq_home::trace_step::TraceStep;

use super::flow::SettledBatch;
use crate::{
    context::Context,
    io::{ClientId, Effect, Effects},
};

/// Keeps a response under the size that a gRPC client accepts, even when each outcome is a refusal.
const OUTCOMES_PER_RESPONSE: usize = 4_096;

#[derive(Default)]
pub struct Producer {
    pub client: ClientId,
    pub info: Client,
    /// Set by `open`, for a producer that numbers its own messages.
    pub identity: Option<String>,
    /// At a site: its `producer_id` as it gave it.
    pub given_id: String,
    /// Stands for it when a partitioned queue spreads messages, unless its series are to.
    pub spread: Option<u64>,
    /// It has sent its first request.
    pub has_spoken: bool,
    /// It began on this broker, which stores and forwards for it.
    pub is_pinned: bool,
    /// Its series, by destination, whether transient, and whether it numbers them itself.
    pub series: BTreeMap<(Destination, bool, bool), u64>,
    /// Idle series are dropped when there are this many.
    pub sweep_at: usize,
    /// The place in the stream of the next message that the broker numbers.
    pub next_index: u64,
    /// The cost of its batches that have no outcome yet.
    pub held_bytes: usize,
    /// The most that its window has been widened by, for a home that is far.
    pub extra_bytes: usize,
    /// Once set, no request is read, and the stream ends when nothing is held.
    pub ending: Option<Option<Error>>,
    pub response: ProduceResponse,
}

impl Producer {
    /// Adds a batch's outcome to the next response.
    pub fn report(&mut self, cx: &mut Context, destination: &Destination, settled: SettledBatch) {
        let SettledBatch { batch, refusal, is_duplicate: duplicate } = settled;
        self.held_bytes -= batch.cost();
        if refusal.as_ref().is_some_and(|it| it.reason != Reason::OutcomeUnknown.as_str()) {
            let ids = publication::ids(&batch.publication);
            cx.telemetry.trace.record(TraceStep::Refused, ids, destination);
        }
        let (series, count) = (batch.publication.series, batch.publication.count);
        let first_sequence = batch.publication.first_sequence;
        if let Some(first_index) = batch.first_index {
            for n in 0..u64::from(count) {
                let id = refusal.is_none().then(|| message_id(series, first_sequence + n));
                let (index, id, refusal) =
                    (first_index + n, id.unwrap_or_default(), refusal.clone());
                self.response.outcomes.push(Outcome { index, id, refusal, duplicate });
                self.flush_if_large(&mut cx.effects);
            }
            return;
        }
        match self.response.batch_outcomes.last_mut() {
            Some(last)
                if (last.series, &last.refusal, last.duplicate)
                    == (series, &refusal, duplicate)
                    && last.first_sequence + u64::from(last.count) == first_sequence =>
            {
                last.count += count;
            }
            _ => self.response.batch_outcomes.push(BatchOutcome {
                destination: destination.to_string(),
                transient: batch.publication.transient,
                first_sequence,
                count,
                series,
                refusal,
                duplicate,
            }),
        }
        self.flush_if_large(&mut cx.effects);
    }

    fn flush_if_large(&mut self, effects: &mut Effects) {
        let ProduceResponse { outcomes, batch_outcomes, .. } = &self.response;
        if outcomes.len() + batch_outcomes.len() >= OUTCOMES_PER_RESPONSE {
            self.flush(effects);
        }
    }

    pub fn flush(&mut self, effects: &mut Effects) {
        if self.response != ProduceResponse::default() {
            let response = std::mem::take(&mut self.response);
            effects.push(Effect::Produced { client: self.client, response });
        }
    }
}
