//! One Produce stream: who it is, what it is owed, and how it ends.

use std::collections::BTreeMap;

use spanmq_api::{
    Destination, Error, Reason, message_id, publication,
    v1::{BatchOutcome, Client, Outcome, ProduceResponse},
};
use spanmq_home::trace_step::TraceStep;

use super::flow::Settled;
use crate::{ClientId, Effect, context::Context};

/// Keeps a response under what generated stubs read, even when each outcome is a refusal.
const OUTCOMES_PER_RESPONSE: usize = 4_096;

pub struct Producer {
    client: ClientId,
    pub info: Client,
    /// Set by `open`, for a producer that numbers its own messages.
    pub identity: Option<String>,
    pub has_spoken: bool,
    /// It began on this broker, which stores and forwards for it.
    pub is_pinned: bool,
    /// Its series, by destination, whether transient, and whether it numbers them itself.
    pub series: BTreeMap<(Destination, bool, bool), u64>,
    /// Idle series are dropped when there are this many.
    pub sweep_at: usize,
    pub next_index: u64,
    pub held_bytes: usize,
    /// Once set, no request is read, and the stream ends when nothing is held.
    pub ending: Option<Option<Error>>,
    pub response: ProduceResponse,
}

impl Producer {
    pub fn new(client: ClientId, info: Client, is_pinned: bool) -> Self {
        Self {
            client,
            info,
            identity: None,
            has_spoken: false,
            is_pinned,
            series: BTreeMap::new(),
            sweep_at: 0,
            next_index: 0,
            held_bytes: 0,
            ending: None,
            response: ProduceResponse::default(),
        }
    }

    pub fn report(&mut self, cx: &mut Context, destination: &Destination, settled: Settled) {
        let Settled { chunk, refusal, is_duplicate: duplicate } = settled;
        self.held_bytes -= chunk.cost();
        if refusal.as_ref().is_some_and(|it| it.reason != Reason::OutcomeUnknown.as_str()) {
            let ids = publication::ids(&chunk.publication);
            cx.network.trail_mut().note(TraceStep::Refused, ids, destination);
        }
        let (series, count) = (chunk.publication.series, chunk.publication.count);
        let first_sequence = chunk.publication.first_sequence;
        if let Some(first_index) = chunk.first_index {
            for n in 0..u64::from(count) {
                let id = refusal.is_none().then(|| message_id(series, first_sequence + n));
                let (index, id) = (first_index + n, id.unwrap_or_default());
                self.response.outcomes.push(Outcome {
                    index,
                    id,
                    refusal: refusal.clone(),
                    duplicate,
                });
                self.flush_if_large(cx);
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
                transient: chunk.publication.transient,
                first_sequence,
                count,
                series,
                refusal,
                duplicate,
            }),
        }
        self.flush_if_large(cx);
    }

    fn flush_if_large(&mut self, cx: &mut Context) {
        let ProduceResponse { outcomes, batch_outcomes, .. } = &self.response;
        if outcomes.len() + batch_outcomes.len() >= OUTCOMES_PER_RESPONSE {
            self.flush(cx);
        }
    }

    pub fn flush(&mut self, cx: &mut Context) {
        if self.response != ProduceResponse::default() {
            let response = std::mem::take(&mut self.response);
            cx.effects.push(Effect::Produced { client: self.client, response });
        }
    }
}
