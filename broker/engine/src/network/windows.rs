//! How much may be on its way: what a path carries, as far as the budgets at both ends allow.

use spanmq_api::{budget::Holder, internal::v1::Lane};

use super::{
    Network,
    bridge_queue::QueueCaps,
    lane::{ACK_EVERY_BYTES, WINDOW_BYTES},
    shares::Shares,
};
use crate::plan::BrokerId;

const MOST_WINDOW_BYTES: usize = 64 << 20;
/// A lane that holds this much has a share of the budget.
const BUSY_BYTES: usize = 32 << 10;
/// A bridge's queue fits this many local windows at most.
const QUEUED_WINDOWS: usize = 64;

impl Network {
    /// Counts what the lanes hold, and shares the budget out among those that are in use.
    pub(super) fn review_windows(&mut self) {
        let (mut held_bytes, mut busy, mut senders, mut live_bytes) = (0, 0, 0, 0);
        for channel in self.channels.values() {
            held_bytes += channel.outgoing.iter().map(|lane| lane.buffered_bytes).sum::<usize>();
            busy += channel.outgoing.iter().filter(|it| it.buffered_bytes >= BUSY_BYTES).count();
            if channel.is_far {
                let paces = [Lane::Homes, Lane::Live].map(|it| channel.pace_from(it, self.now));
                senders += paces.iter().filter(|pace| **pace >= WINDOW_BYTES / 4).count();
                live_bytes = live_bytes.max(paces[1]);
            }
        }
        self.has_unacknowledged = held_bytes > 0;
        self.memory.resize(held_bytes);
        let ([bridges, deliveries, publishing], _) =
            self.budget.allowances([Holder::Bridges, Holder::Deliveries, Holder::Publishing]);
        // Windows grow into half of the allowance. The rest is for what passes through.
        let each = bridges / busy.max(1);
        let window_bytes = (each / 2).max(each.min(WINDOW_BYTES));
        let credit_bytes = (deliveries / 2 / senders.max(1)).clamp(WINDOW_BYTES, MOST_WINDOW_BYTES);
        self.shares = Shares {
            window_bytes: window_bytes.clamp(ACK_EVERY_BYTES, MOST_WINDOW_BYTES),
            credit_bytes,
            flow_bytes: publishing / 5,
            live_bytes: live_bytes.min(credit_bytes / 2),
        };
        for (peer, channel) in &mut self.channels {
            if channel.fit_windows(self.shares.window_bytes, self.now) {
                self.room_returned = true;
                self.dirty.insert(*peer);
            }
        }
    }

    /// How much more than to a local home one flow may have on its way to this one. With that it
    /// has half of the lane, so that others pass it.
    pub fn extra_bytes_to(&self, home: BrokerId) -> usize {
        let lane = self.channels.get(&home).map(|it| &it.outgoing[Lane::Homes as usize]);
        let extra_bytes = lane.map_or(0, |it| it.window_bytes.saturating_sub(WINDOW_BYTES) / 2);
        extra_bytes.min(self.shares.flow_bytes)
    }

    /// The same for what one consumer asks of a home.
    pub fn extra_bytes_from(&self, home: BrokerId) -> usize {
        let pace = self.channels.get(&home).map_or(0, |it| it.pace_from(Lane::Homes, self.now));
        (2 * pace).min(self.shares.credit_bytes / 2).saturating_sub(WINDOW_BYTES / 2)
    }

    /// What a live subscriber needs in its buffer, to last until paused producers have resumed.
    pub fn live_slack_bytes(&self) -> usize {
        self.shares.live_bytes
    }

    /// Caps that fit every broker's window, so that load alone drops nothing. While too much is
    /// passing through, only the bridges that keep up take more of it.
    pub fn queue_caps(&self) -> QueueCaps {
        let (me, bodies_bytes) = (self.me(), 4 * self.wiring().max_body_bytes());
        let windows = (2 * self.wiring().brokers().len()).min(QUEUED_WINDOWS);
        let local_bytes = windows * WINDOW_BYTES + bodies_bytes;
        if !self.has_sites {
            return QueueCaps { me, own_bytes: local_bytes, transit_bytes: local_bytes };
        }
        let allowance = self.budget.allowance(Holder::Bridges);
        let passing_bytes = self.budget.held(Holder::Bridges).saturating_sub(self.memory.bytes());
        let (own_bytes, is_full) =
            (local_bytes + allowance, passing_bytes > allowance / 2 + bodies_bytes);
        QueueCaps {
            me,
            own_bytes,
            transit_bytes: if is_full { ACK_EVERY_BYTES } else { own_bytes },
        }
    }
}
