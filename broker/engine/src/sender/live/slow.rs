//! Slow subscribers. One whose buffer fills pauses its producers; once its oldest message is
//! `slowAfter` old, the buffer is dropped and it gets a gap. `LiveBuffer` has the thresholds.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::budget::Holder;

use super::subscriptions::Subscriptions;
use crate::{io::ClientId, network::Network};

#[derive(Default)]
pub struct SlowSubscribers {
    /// Streams with messages in their buffers.
    behind: BTreeSet<ClientId>,
    /// Members that their sidecar says are behind, and until when each pauses its producers.
    paused_until: BTreeMap<ClientId, u64>,
}

impl SlowSubscribers {
    /// Notes whether a stream that has just been flushed still has messages waiting.
    pub fn set_behind(&mut self, stream: ClientId, is_behind: bool) {
        _ = if is_behind { self.behind.insert(stream) } else { self.behind.remove(&stream) };
    }

    /// Takes a sidecar's word that a member has fallen behind at a time, or has caught up.
    pub fn set_member_behind(&mut self, table: &mut Subscriptions, id: ClientId, at: Option<u64>) {
        // The sidecar sheds it after `slowAfter`, unless the sidecar itself has stalled.
        let slow_after_ms =
            table.members.by_id.get_mut(&id).map_or(0, |member| member.slow_after_ms);
        match at.map(|at| at.saturating_add(slow_after_ms.saturating_mul(2))) {
            Some(until) => self.paused_until.insert(id, until),
            None => self.paused_until.remove(&id),
        };
        self.update_pause(table, id);
    }

    /// Pauses or resumes the producers of a subscriber, or of all the members of a merged stream.
    pub fn update_pause(&self, table: &mut Subscriptions, id: ClientId) {
        let member = table.members.by_id.get_mut(&id).map(|it| (it.place.0, it.interest));
        let Some(stream) = table.streams.get(&member.map_or(id, |it| it.0)) else { return };
        let is_pausing = stream.is_pausing || self.is_member_behind(id);
        match member.map(|it| it.1).or(stream.interest) {
            Some(interest) => table.interests.set_pausing(interest, id, is_pausing),
            None => table.members.of(id).into_iter().for_each(|id| self.update_pause(table, id)),
        }
    }

    /// Drops the buffers that have gone stale, and ends the members' pauses that have run out.
    pub fn tick(&mut self, table: &mut Subscriptions, network: &Network) {
        let now = network.now();
        for client in &self.behind {
            if let Some(stream) = table.streams.get_mut(client) {
                stream.buffer.shed_if_stale(now);
                // One that has been shed before gives way first.
                let is_pressed = network.budget().is_pressed(Holder::Deliveries);
                if is_pressed && (network.has_told_congestion || stream.buffer.is_lagging(now)) {
                    stream.buffer.shed_for_memory(now);
                }
                table.dirty.insert(*client);
            }
        }
        let ended: Vec<_> = self.paused_until.extract_if(.., |_, until| *until <= now).collect();
        ended.into_iter().for_each(|(id, _)| self.update_pause(table, id));
    }

    pub fn is_member_behind(&self, id: ClientId) -> bool {
        self.paused_until.contains_key(&id)
    }

    pub fn remove(&mut self, id: ClientId) {
        self.behind.remove(&id);
        self.paused_until.remove(&id);
    }

    pub fn is_busy(&self) -> bool {
        !self.behind.is_empty() || !self.paused_until.is_empty()
    }
}
