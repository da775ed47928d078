//! Batches that their producer has numbered. They go upstream under its own ID and are never taken
//! apart, so a resend by the sidecar and one by the producer are known for the same messages.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination, Error, Reason, is_displaced, packed, unavailable,
    v1::{Batch, BatchOutcome, OpenProducer, ProduceRequest, ProduceResponse, Refusal},
};
use spanmq_client::internal::{RESEND_FOR, stream_ended};
use tokio::time::Instant;

use super::event::ProduceEvent;
use crate::upstream::{ProduceStream, StreamEvent, Upstream};

const BATCH_OVERHEAD_BYTES: usize = 512;

/// The numbered half of a stream.
pub struct Numbered {
    open: OpenProducer,
    stream: ProduceStream,
    has_opened: bool,
    /// In order for each destination and mode.
    unanswered: BTreeMap<(Destination, bool), VecDeque<Unanswered>>,
    bytes: usize,
}

struct Unanswered {
    /// What is left of it.
    batch: Batch,
    count: u32,
    cost: usize,
    taken_at: Instant,
    /// It went up on an earlier stream, and so may have been taken already.
    is_resent: bool,
}

fn unknown(cause: &str) -> Refusal {
    let message = format!("the message may or may not have been published: {cause}");
    Error::new(Reason::OutcomeUnknown, message).into()
}

impl Numbered {
    pub fn open(upstream: &Upstream, open: OpenProducer) -> Self {
        let stream = upstream.produce_stream();
        let mut this =
            Self { open, stream, has_opened: false, unanswered: BTreeMap::new(), bytes: 0 };
        this.connect(None);
        this
    }

    /// Zero when nothing is owed.
    pub fn bytes(&self) -> usize {
        self.bytes + usize::from(!self.has_opened)
    }

    fn connect(&mut self, cause: Option<Error>) {
        let first = ProduceRequest { open: Some(self.open.clone()), ..Default::default() };
        self.stream.open(cause, move || first.clone());
    }

    /// Up to the first with a bad name. The broker checks the rest.
    pub fn take(&mut self, batches: Vec<Batch>) -> Result<(), Error> {
        let (mut request, taken_at) = (ProduceRequest::default(), Instant::now());
        let taken = batches.into_iter().try_for_each(|batch| {
            let key = (batch.destination.parse()?, batch.transient);
            let count = packed::items(&batch.packed).count().try_into().unwrap_or(u32::MAX);
            let cost = batch.packed.len() + BATCH_OVERHEAD_BYTES;
            self.bytes += cost;
            request.batches.push(batch.clone());
            let line = self.unanswered.entry(key).or_default();
            line.push_back(Unanswered { batch, count, cost, taken_at, is_resent: false });
            Ok(())
        });
        self.stream.send(request);
        taken
    }

    /// An error ends the stream at once. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<ProduceEvent, Error> {
        let response = match self.stream.next(true).await {
            Ok(StreamEvent::Opened(response)) => self.opened(response)?,
            Ok(StreamEvent::Response(mut response)) => {
                let outcomes = std::mem::take(&mut response.batch_outcomes);
                outcomes.into_iter().for_each(|it| self.answer(it, &mut response.batch_outcomes));
                response
            }
            Ok(StreamEvent::Written) => ProduceResponse::default(),
            Ok(StreamEvent::Ended) => self.broken(stream_ended()),
            // To open it again would displace the newer one, whose sidecar would do the same.
            Ok(StreamEvent::Broken(cause)) if is_displaced(&cause) => return Err(cause),
            Ok(StreamEvent::Broken(cause) | StreamEvent::NoRoom(cause)) => self.broken(cause),
            Err(error) => return Ok(ProduceEvent::Refuse(self.refused(error))),
        };
        Ok(if response == ProduceResponse::default() {
            ProduceEvent::Progress
        } else {
            ProduceEvent::Respond(response)
        })
    }

    fn opened(&mut self, mut response: ProduceResponse) -> Result<ProduceResponse, Error> {
        for unanswered in self.unanswered.values_mut().flatten() {
            if unanswered.taken_at.elapsed() > RESEND_FOR {
                let message = "the sidecar had no broker for longer than it may resend";
                return Err(unavailable(message));
            }
            let batches = vec![unanswered.batch.clone()];
            self.stream.send(ProduceRequest { batches, ..Default::default() });
        }
        if let Some(opened) = &response.opened {
            (self.open.resumed, self.open.pinned_to) = (true, opened.pinned_to.clone());
        }
        if std::mem::replace(&mut self.has_opened, true) {
            response.opened = None;
        }
        Ok(response)
    }

    /// Transient batches are never resent, so those that went up get their outcomes here.
    fn broken(&mut self, cause: Error) -> ProduceResponse {
        let refusal = unknown(&format!("the sidecar lost its broker: {cause}"));
        let mut response = ProduceResponse::default();
        for ((destination, transient), line) in self.unanswered.extract_if(.., |key, _| key.1) {
            for Unanswered { batch, count, cost, .. } in line {
                self.bytes -= cost;
                response.batch_outcomes.push(BatchOutcome {
                    destination: destination.to_string(),
                    transient,
                    first_sequence: batch.first_sequence,
                    count,
                    series: 0,
                    refusal: Some(refusal.clone()),
                    duplicate: false,
                });
            }
        }
        self.unanswered.values_mut().flatten().for_each(|it| it.is_resent = true);
        self.connect(Some(cause));
        response
    }

    /// A status says that the batches without an outcome were not taken. Of a resent one that is
    /// not known, so the producer is told to come again, and learns the outcome by its own resend.
    fn refused(&mut self, error: Error) -> Error {
        let has_resent = self.unanswered.values().flatten().any(|it| it.is_resent);
        (self.unanswered, self.bytes, self.has_opened) = (BTreeMap::new(), 0, true);
        match has_resent {
            true => unavailable(format!("resent, then: {error}")),
            false => error,
        }
    }

    /// Passes an outcome on. It may cover several batches or a part of one.
    fn answer(&mut self, outcome: BatchOutcome, outcomes: &mut Vec<BatchOutcome>) {
        let Ok(key) = outcome.destination.parse().map(|it| (it, outcome.transient)) else { return };
        let Some(line) = self.unanswered.get_mut(&key) else { return };
        let end = outcome.first_sequence.saturating_add(outcome.count.into());
        while let Some(first) = line.front_mut().filter(|it| it.batch.first_sequence < end) {
            let first_sequence = first.batch.first_sequence;
            let count = (end - first_sequence).min(first.count.into()) as u32;
            if let Some(refusal) = &outcome.refusal {
                // The earlier copy may have been taken, whatever is said of this one.
                let refusal = Some(match first.is_resent {
                    false => refusal.clone(),
                    true => unknown(&format!("resent, then: {}", refusal.message)),
                });
                outcomes.push(BatchOutcome { first_sequence, count, refusal, ..outcome.clone() });
            }
            if count < first.count {
                packed::split_to(&mut first.batch.packed, count as usize);
                (first.batch.first_sequence, first.count) = (end, first.count - count);
            } else {
                self.bytes -= first.cost;
                line.pop_front();
            }
        }
        if line.is_empty() {
            self.unanswered.remove(&key);
        }
        outcomes.extend(outcome.refusal.is_none().then_some(outcome));
    }
}
