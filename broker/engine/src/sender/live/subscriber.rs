//! One live stream: its buffer, its credit, and what its connection has yet to write.

use prost::Message;
use spanmq_api::{
    Error, Reason,
    live::{BATCH_OVERHEAD_BYTES, Credit, LiveBuffer},
    v1::{Client, ConsumeResponse, Settle},
};

use super::tally::Witness;
use crate::{ClientId, Effect, context::Context};

/// Responses that the connection may hold unwritten.
pub const UNDRAINED_BYTES: u64 = 256 << 10;
/// What is already on its way cannot be paused, so there is room for many windows of it.
const SHED_ABOVE_BYTES: usize = 128 << 20;

pub struct Subscriber {
    client: ClientId,
    pub info: Client,
    /// Unset for a merged stream, whose members have the interests.
    pub interest: Option<u64>,
    pub version: u64,
    /// Its subscribe has returned.
    pub is_live: bool,
    pub is_pausing: bool,
    /// When it last settled or pulled.
    pub asked_at_ms: u64,
    pub credit: Credit,
    pub buffer: LiveBuffer,
    undrained_bytes: u64,
}

impl Subscriber {
    pub fn new(
        client: ClientId,
        info: Client,
        credit: Credit,
        (interest, version): (Option<u64>, u64),
    ) -> Self {
        Self {
            client,
            info,
            interest,
            version,
            is_live: false,
            is_pausing: false,
            asked_at_ms: 0,
            credit,
            buffer: LiveBuffer::new(SHED_ABOVE_BYTES),
            undrained_bytes: 0,
        }
    }

    pub fn drained(&mut self, bytes: u64) {
        self.undrained_bytes = self.undrained_bytes.saturating_sub(bytes);
    }

    fn witness<'a>(&self, cx: &'a mut Context) -> Witness<'a> {
        Witness {
            network: &mut cx.network,
            client: self.client,
            is_sidecar: self.interest.is_none(),
        }
    }

    /// Hands the connection as much as it has room for.
    pub fn flush(&mut self, cx: &mut Context) {
        while self.is_live
            && self.undrained_bytes < UNDRAINED_BYTES
            && let witness = &mut self.witness(cx)
            && let Some(response) = self.buffer.respond(&mut self.credit, witness)
        {
            cx.network.stats_mut().gaps += u64::from(response.gap.is_some());
            self.respond(cx, response);
        }
        self.info.messages = self.buffer.delivered;
    }

    pub fn respond(&mut self, cx: &mut Context, response: ConsumeResponse) {
        let cost = (response.encoded_len() + BATCH_OVERHEAD_BYTES) as u64;
        self.undrained_bytes += cost;
        cx.effects.push(Effect::Consumed { client: self.client, response: response.into(), cost });
    }

    pub fn settle(&mut self, cx: &mut Context, settle: Settle) -> Result<(), Error> {
        let witness = &mut self.witness(cx);
        let Some(settled) = self.credit.settle(witness, settle)? else { return Ok(()) };
        self.check_reads()?;
        self.respond(cx, ConsumeResponse { settled: Some(settled), ..ConsumeResponse::default() });
        Ok(())
    }

    pub fn abandon(self, cx: &mut Context) {
        let witness = &mut self.witness(cx);
        self.credit.abandon(witness);
    }

    /// Deliveries stop long before this. Only answers to its own requests can pile up so far.
    pub fn check_reads(&self) -> Result<(), Error> {
        if self.undrained_bytes > SHED_ABOVE_BYTES as u64 {
            let message = "this consumer sends requests and does not read the responses";
            return Err(Error::new(Reason::LimitReached, message));
        }
        Ok(())
    }
}
