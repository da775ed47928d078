//! A broker that is leaving, or is to store and forward no more, passes on what it has.
//!
//! It seals its outbox and lets that drain. Then it gives its resend records to every home, since
//! the producers that were pinned to it will resend there what it may have taken already.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::OutboxMark;

use super::ownership::{is_behind, outbox_ends};
use crate::{context::Context, outbox};

/// Producers wait from the seal until the broker has closed, so a long outbox drains first.
const SEAL_BELOW_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Closing {
    /// Set once the outbox takes no more from producers: how far it had got then.
    seal: Option<Vec<OutboxMark>>,
    /// As the broker last said. Until it has said, a leaving one may have producers.
    pub has_no_producers: bool,
}

impl Closing {
    pub fn follow_plan(&mut self, cx: &Context) {
        self.seal.take_if(|_| !cx.policy.is_closing);
    }

    /// Whether this broker stores and forwards its producers' messages.
    pub fn takes_outbox_messages(&self, cx: &Context) -> bool {
        cx.policy.outbox_bytes.is_some() && !self.is_sealed(cx)
    }

    /// The seal is not logged. It holds again after a restart, since its grounds have not changed.
    fn is_sealed(&self, cx: &Context) -> bool {
        let may_close = cx.policy.is_closing && (self.has_no_producers || !cx.policy.is_leaving);
        self.seal.is_some() || may_close && outbox::total_bytes(cx) <= SEAL_BELOW_BYTES
    }

    /// Seals the outbox if it is time, and notes how far it has drained. True if it is sealed.
    pub fn advance(&mut self, cx: &Context) -> bool {
        if self.is_sealed(cx) {
            self.seal.get_or_insert_with(|| outbox_ends(cx)).retain(|mark| is_behind(cx, mark));
        }
        self.seal.is_some()
    }

    /// The homes that are to have this broker's records, once its sealed outbox has drained.
    pub fn successors(&self, cx: &Context) -> Option<BTreeSet<u32>> {
        self.seal.as_ref().filter(|marks| marks.is_empty())?;
        let mut homes = cx.policy.all_homes();
        // The producers of a removed site can resend nowhere, and a site that has never run has
        // been sent nothing.
        let has_records = cx.policy.outbox_bytes.is_some() && !cx.policy.is_shut_out;
        homes.retain(|it| has_records && *it != cx.policy.me && !cx.policy.unstarted.contains(it));
        Some(homes)
    }
}
