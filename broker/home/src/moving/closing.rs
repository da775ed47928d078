//! A broker that is leaving, or is to store and forward no more, passes on what it has.
//!
//! It seals its outbox and lets that drain. Then it gives its resend records to every home, since
//! the producers that were pinned to it will resend there what it may have taken already.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::QueueRole;

use crate::Home;

/// Producers wait from the seal until the broker has closed, so a long outbox drains first.
const SEAL_BELOW_BYTES: u64 = 1 << 20;

impl Home {
    /// A leaving broker seals its outbox only once its producers have their outcomes.
    pub fn set_has_producers(&mut self, has_producers: bool) {
        self.moves.has_no_producers = !has_producers;
    }

    pub(crate) fn outbox_bytes(&self) -> u64 {
        self.state.with_role(QueueRole::Outbox).map(|(_, outbox)| outbox.backlog.bytes).sum()
    }

    /// It holds again after a restart, before anything is taken: what made it hold has not changed.
    pub(crate) fn is_sealed(&self) -> bool {
        let may_seal = || self.moves.has_no_producers || !self.policy.is_leaving;
        self.moves.seal.is_some()
            || self.policy.is_closing && may_seal() && self.outbox_bytes() <= SEAL_BELOW_BYTES
    }

    pub(super) fn go_on_closing(&mut self) {
        if !self.is_sealed() {
            return;
        }
        let mut marks = self.moves.seal.take().unwrap_or_else(|| self.outbox_ends());
        marks.retain(|mark| self.is_behind(mark));
        self.moves.seal = Some(marks);
        self.plan_departures();
    }

    /// The homes that are to have this broker's records, once it is time for that.
    pub(super) fn heirs(&self) -> Option<BTreeSet<u32>> {
        self.moves.seal.as_ref().filter(|marks| marks.is_empty())?;
        let mut homes = self.policy.all_homes();
        homes.retain(|home| *home != self.policy.me && self.policy.outbox_bytes.is_some());
        Some(homes)
    }

    pub(super) fn is_drained(&self) -> bool {
        let holds_nothing = || {
            let mut queues = self.state.queues.values();
            queues.all(|it| it.backlog.live.is_empty() && it.role() != QueueRole::Durable)
        };
        let has_records = |heir| self.moves.departures.get(&heir).is_some_and(|it| it.is_done);
        self.heirs().is_some_and(|heirs| heirs.into_iter().all(has_records))
            && (!self.policy.is_leaving || holds_nothing())
    }
}
