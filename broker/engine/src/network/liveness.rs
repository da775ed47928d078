//! Keepalives, and which brokers are within reach.
//!
//! A broker exchanges keepalives with those of its own site, and with its neighbours in the tree.
//! The rest are *vouched for*: once heard, they count as heard for as long as the next hop is, and
//! no broker on the way says that it has lost the one after it. So two idle sites cost their hub
//! nothing.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{Lane, PacketKind};

use super::{
    Network,
    channel::{Channel, LANES, Watch},
    keepalives::{Keepalives, UNREACHABLE_AFTER_KEEPALIVES},
    path::{MOST_SLACK_MS, slack_ms},
    signal,
};
use crate::plan::BrokerId;

/// How long a new incarnation waits for brokers that it has not heard from yet.
const STARTING_MS: u64 = 3_000;
/// Limits how far one site can slow the timers that concern all.
const MOST_FARTHEST_MS: u64 = 1_000;
const RESET_AFTER_KEEPALIVES: u64 = 15;

impl Network {
    /// Whether this incarnation is so new that it may still wait for brokers that it has not heard.
    pub fn is_starting(&self) -> bool {
        let slack_ms = if self.has_sites { MOST_SLACK_MS / 2 } else { 0 };
        self.now < self.started_at + STARTING_MS + slack_ms
    }

    /// Whether it waits for this one. It waits longer beyond a long bridge that is up.
    pub fn is_awaited_at_start(&self, broker: BrokerId) -> bool {
        let is_coming = |it: &&Channel| it.is_far && it.watch != Watch::Parted;
        let way = self.channels.get(&broker).filter(is_coming).and(self.router.way_to(broker));
        let round_trip_us = way.map_or(0, |hop| self.router.bridges[&hop].round_trip_us);
        self.now < self.started_at + STARTING_MS + slack_ms(u64::from(round_trip_us) / 1_000) / 2
    }

    /// The longest round trip to another site that has a channel or a bridge, or zero.
    pub fn farthest_ms(&self) -> u64 {
        self.farthest_ms
    }

    fn is_heard(&self, channel: &Channel) -> bool {
        channel.is_open() && self.now < self.keepalives.lost_at(channel)
    }

    pub fn is_reachable(&self, broker: BrokerId) -> bool {
        let Some(channel) = self.channels.get(&broker) else { return broker == self.me() };
        let Some(hop) = self.router.way_to(broker) else { return false };
        let hears_hop = || self.channels.get(&hop).is_some_and(|hop| self.is_heard(hop));
        self.is_heard(channel) || channel.watch == Watch::Vouched && hears_hop()
    }

    /// False once a channel has been reset from this side, as after a long silence, until the
    /// broker is heard again.
    pub fn hears(&self, broker: BrokerId) -> bool {
        self.channels.get(&broker).is_some_and(Channel::knows_peer)
    }

    /// Whether a lane has had no acknowledgement for as long as makes a broker unreachable.
    pub fn is_stuck(&self, broker: BrokerId, lane: Lane) -> bool {
        self.stalled_ms(broker, lane) >= UNREACHABLE_AFTER_KEEPALIVES * self.keepalives.period_ms
    }

    /// Works out how each channel is watched, from the tree and the link states.
    fn choose_watches(&mut self) {
        let wiring = &self.router.wiring;
        let parted = self.links.parted(wiring.tree());
        for (peer, channel) in &mut self.channels {
            channel.watch = match (channel.watch, parted.get(peer)) {
                _ if !channel.is_far || wiring.next_hop(*peer) == Some(*peer) => Watch::Direct,
                (Watch::Vouched, Some(was_silent)) => {
                    // The broker that says so has itself waited this long.
                    let waited_ms = UNREACHABLE_AFTER_KEEPALIVES * self.keepalives.period_ms;
                    channel.vouched_at = self.now - u64::from(*was_silent) * waited_ms;
                    Watch::Parted
                }
                (_, Some(_)) => Watch::Parted,
                (Watch::Direct | Watch::Parted, None) => Watch::Unasked,
                (watch, None) => watch,
            };
        }
    }

    /// Tells the others which neighbours are silent. Gives the rest, each with when it was heard.
    fn review_neighbours(&mut self) -> BTreeMap<BrokerId, u64> {
        let (mut heard, mut silent, mut neighbours) = (BTreeMap::new(), Vec::new(), 0);
        let (mut review_at, mut farthest_ms) = (u64::MAX, 0);
        for (peer, bridge) in &self.router.bridges {
            let is_neighbour = |_: &_| self.wiring().next_hop(*peer) == Some(*peer);
            let Some(channel) = self.channels.get(peer).filter(is_neighbour) else { continue };
            neighbours += 1;
            if bridge.up && self.is_heard(channel) {
                heard.insert(*peer, channel.heard_at);
                review_at = review_at.min(self.keepalives.lost_at(channel));
            } else if bridge.up {
                silent.push(*peer);
            }
            if bridge.up && channel.is_far && !channel.is_open() {
                farthest_ms = farthest_ms.max(u64::from(bridge.round_trip_us) / 1_000);
            }
        }
        // Nobody reaches anything through a broker with one neighbour.
        self.links.set_silent(if neighbours > 1 { silent } else { Vec::new() });
        self.follow_links();
        let open = self.channels.values().filter(|channel| channel.is_open());
        self.farthest_ms =
            open.map(Channel::round_trip_ms).fold(farthest_ms, u64::max).min(MOST_FARTHEST_MS);
        self.keepalives.review_at = review_at;
        heard
    }

    /// Runs the timers. Only this walks all the channels, so a turn's work does not grow with them.
    pub fn tick(&mut self) {
        self.keep_alive();
        self.review_windows();
    }

    /// Sends keepalives and probes that are due, and resets channels that have gone silent.
    fn keep_alive(&mut self) {
        self.keepalives.review_at = u64::MAX;
        let heard = if self.has_sites { self.review_neighbours() } else { BTreeMap::new() };
        if std::mem::take(&mut self.are_watches_stale) {
            self.choose_watches();
        }
        let (now, Keepalives { period_ms, due_at, retry_at, retry_ms, .. }) =
            (self.now, &mut self.keepalives);
        let (ping_all, ping_closed) = (now >= *due_at, now >= *retry_at);
        if ping_all {
            *due_at = now + *period_ms;
        }
        if ping_closed {
            *retry_at = if *retry_ms < *period_ms { now + *retry_ms } else { u64::MAX };
            *retry_ms *= 2;
        }
        let mut silent = Vec::new();
        for (peer, channel) in &mut self.channels {
            let hop_heard_at = || heard.get(&self.router.wiring.next_hop(*peer)?).copied();
            let is_due = match channel.watch {
                Watch::Direct => ping_all || ping_closed && !channel.is_open(),
                Watch::Parted => false,
                _ => channel.follow_hop(hop_heard_at(), ping_all),
            };
            if is_due {
                channel.owes_keepalive = true;
                // The peer may have another tree, in which it is vouched for.
                channel.wants_answer |= channel.is_far
                    && channel.watch == Watch::Direct
                    && now > channel.heard_at + 2 * *period_ms;
                self.dirty.insert(*peer);
            }
            let reset_after_ms = RESET_AFTER_KEEPALIVES * *period_ms + channel.slack_ms();
            if channel.knows_peer()
                && now > channel.heard_at.max(channel.vouched_at) + reset_after_ms
            {
                silent.push(*peer);
            }
            let round_trip_ms = channel.round_trip_ms();
            for lane in LANES {
                if let Some(below) = channel.outgoing[lane as usize].take_probe(round_trip_ms, now)
                {
                    let targets = vec![channel.target_on(lane, below)];
                    self.router.originate(signal(PacketKind::Probe, lane, targets));
                }
            }
        }
        silent.into_iter().for_each(|peer| self.reset(peer));
    }
}
