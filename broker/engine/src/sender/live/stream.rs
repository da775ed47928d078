//! One live stream: its buffer, its credit, and what its connection has yet to write.

use prost::Message;
use spanmq_api::{
    Destination, Error, Reason,
    budget::{Budget, Holder},
    internal::v1::Ids,
    limits::MAX_FRAME_BYTES,
    live::{BATCH_OVERHEAD_BYTES, Credit, DeliveryEvent, DeliveryStats, LiveBuffer},
    v1::{Client, ConsumeResponse, Settle, Subscribed},
};
use spanmq_home::{Counted, trace_step::TraceStep};

use super::reader::Reader;
use crate::{
    context::Context,
    io::{ClientId, Effect, Effects},
    telemetry::Telemetry,
};

/// Responses that the connection may hold unwritten.
pub const UNDRAINED_BYTES: u64 = 256 << 10;
/// The same with the answers to its own requests, which do not wait for room.
const MAX_UNDRAINED_BYTES: u64 = UNDRAINED_BYTES + MAX_FRAME_BYTES as u64;

pub struct LiveStream {
    pub client: ClientId,
    pub info: Client,
    /// Unset for a merged stream, whose members have the interests, and for a reader of topics
    /// that all retain their messages.
    pub interest: Option<u64>,
    pub reader: Option<Box<Reader>>,
    /// A reader's first response, which waits until its homes have said where it starts.
    pub unsent: Option<Subscribed>,
    /// Its subscribe has returned.
    pub is_subscribed: bool,
    /// Its buffer is so full that it holds producers back.
    pub is_pausing: bool,
    /// When it last settled or pulled.
    pub asked_at_ms: u64,
    pub credit: Credit,
    pub buffer: LiveBuffer,
    pub undrained_bytes: u64,
    budget: Budget,
}

impl LiveStream {
    pub fn new(
        client: ClientId,
        info: Client,
        credit: Credit,
        interest: Option<u64>,
        budget: &Budget,
    ) -> Self {
        Self {
            client,
            info,
            interest,
            reader: None,
            unsent: None,
            is_subscribed: false,
            is_pausing: false,
            asked_at_ms: 0,
            credit,
            buffer: LiveBuffer::new(budget),
            undrained_bytes: 0,
            budget: budget.clone(),
        }
    }

    pub fn is_merged(&self) -> bool {
        self.interest.is_none() && self.reader.is_none()
    }

    fn recorder<'a>(&self, telemetry: &'a mut Telemetry) -> DeliveryRecorder<'a> {
        DeliveryRecorder { telemetry, client: self.client, is_sidecar: self.is_merged() }
    }

    /// Hands the connection as much as it has room for.
    pub fn flush(&mut self, effects: &mut Effects, telemetry: &mut Telemetry) {
        if !self.buffer.is_empty() || self.reader.as_ref().is_some_and(|it| it.has_items()) {
            telemetry.trace.note_client((self.client, self.client), &self.info);
        }
        let mut recorder = self.recorder(telemetry);
        if self.unsent.is_some()
            && let Some(cursor) = self.reader.as_ref().and_then(|it| it.located())
        {
            let subscribed = self.unsent.take();
            self.respond(
                effects,
                ConsumeResponse { subscribed, cursor, knows_start: true, ..Default::default() },
            );
        }
        while self.is_subscribed
            && self.unsent.is_none()
            && self.undrained_bytes < UNDRAINED_BYTES
            && let Some(response) = self.next_response(&mut recorder)
        {
            recorder.telemetry.stats.gaps += u64::from(response.gap.is_some());
            self.respond(effects, response);
        }
        self.info.messages = self.buffer.delivered;
    }

    /// Live messages go before retained ones, which can wait.
    fn next_response(&mut self, stats: &mut DeliveryRecorder) -> Option<ConsumeResponse> {
        let Self { reader, buffer, credit, .. } = self;
        if let Some(reader) = reader.as_mut().filter(|_| buffer.is_empty()) {
            reader.is_resting &= credit.available() == 0;
            if let Some((response, messages)) = reader.respond(credit, stats) {
                buffer.delivered += messages;
                return Some(response);
            }
            // A pull that does not wait is to have all that is retained.
            if !reader.is_at_end() && credit.available() > 0 {
                return None;
            }
        }
        buffer.respond(credit, stats)
    }

    pub fn respond(&mut self, effects: &mut Effects, response: ConsumeResponse) {
        let cost = (response.encoded_len() + BATCH_OVERHEAD_BYTES) as u64;
        self.undrained_bytes += cost;
        // The messages are shared, and were counted as they came.
        let bytes = size_of::<ConsumeResponse>()
            + size_of_val(&response.batches[..])
            + size_of_val(&response.merged[..]);
        let (client, memory) = (self.client, self.budget.charge(Holder::Deliveries, None, bytes));
        effects.push(Effect::Consumed { client, response: response.into(), cost, memory });
    }

    pub fn settle(&mut self, cx: &mut Context, settle: Settle) -> Result<(), Error> {
        let settled = self.credit.settle(&mut self.recorder(&mut cx.telemetry), settle)?;
        if settled.is_some() {
            self.check_reads()?;
            self.respond(&mut cx.effects, ConsumeResponse { settled, ..Default::default() });
        }
        Ok(())
    }

    /// Counts the deliveries that it never confirmed as returned.
    pub fn abandon(self, telemetry: &mut Telemetry) {
        let mut recorder = self.recorder(telemetry);
        self.credit.abandon(&mut recorder);
    }

    /// Refuses a client that asks and never reads. Deliveries stop long before this bound.
    pub fn check_reads(&self) -> Result<(), Error> {
        if self.undrained_bytes > MAX_UNDRAINED_BYTES {
            let message = "this consumer sends requests and does not read the responses";
            return Err(Error::new(Reason::LimitReached, message));
        }
        Ok(())
    }
}

/// Counts and traces one stream's deliveries.
struct DeliveryRecorder<'a> {
    telemetry: &'a mut Telemetry,
    client: ClientId,
    is_sidecar: bool,
}

impl DeliveryStats for DeliveryRecorder<'_> {
    fn count(&mut self, destination: &Destination, event: DeliveryEvent, ids: Ids) {
        let handed =
            if self.is_sidecar { TraceStep::HandedToSidecar } else { TraceStep::Delivered };
        let (count, step) = match event {
            DeliveryEvent::Delivered => (Counted::Delivered, handed),
            DeliveryEvent::Dispatched => (Counted::Dispatched, handed),
            DeliveryEvent::Acknowledged => (Counted::Acknowledged, TraceStep::Acknowledged),
            DeliveryEvent::Returned => (Counted::Returned, TraceStep::Released),
        };
        self.telemetry.stats.add(destination, count, ids.count);
        match step == handed {
            true => self.telemetry.trace.push(step, ids, self.client),
            false => self.telemetry.trace.record(step, ids, destination),
        }
    }
}
