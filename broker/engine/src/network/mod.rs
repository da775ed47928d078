//! Channels to every other broker, over the tree: what is sent on a lane arrives once and in
//! order, or the channel closes at both ends.

mod bridge_queue;
mod channel;
mod congestion;
pub mod greeting;
mod keepalives;
mod lane;
mod link_states;
mod liveness;
mod path;
mod router;
mod sending;
mod shares;
mod windows;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use prost::Message;
use spanmq_api::{
    Destination,
    budget::{Budget, Holder, Reservation},
    framing::{OpenBundle, unpack_envelopes},
    internal::v1::{
        BridgeTraffic, Envelope, Lane, LinkNews, Packet, PacketKind, PlannedLinks, Target,
        envelope::Body,
    },
};
use spanmq_home::{Counted, trace_step::TraceStep};

pub use self::{
    bridge_queue::{BridgeQueue, QueueCaps},
    lane::BatchSummary,
    path::slack_ms,
};
use self::{
    channel::Channel,
    keepalives::{Keepalives, period_ms},
    lane::{Arrival, FRAGMENT_OVERHEAD_BYTES, Outgoing, WINDOW_BYTES},
    link_states::LinkStates,
    router::{Router, summaries},
    shares::Shares,
};
use crate::{
    plan::{BrokerId, Wiring},
    telemetry::Telemetry,
};

/// Something that has happened on the channel to a broker, which may be this one.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are received, and none is kept")]
pub enum Event {
    Opened(BrokerId),
    /// What was in flight, either way, may be lost.
    Closed(BrokerId),
    Received(BrokerId, Body),
}

pub struct Network {
    now: u64,
    incarnation: u64,
    started_at: u64,
    router: Router,
    links: LinkStates,
    channels: BTreeMap<BrokerId, Channel>,
    /// Some broker is of another site.
    has_sites: bool,
    /// Channels that may have something to send.
    dirty: BTreeSet<BrokerId>,
    events: VecDeque<Event>,
    /// What this broker has sent to itself and not yet taken.
    looped_bytes: usize,
    room_returned: bool,
    /// A lane may be waiting for an answer. The next tick finds out if none is.
    has_unacknowledged: bool,
    keepalives: Keepalives,
    /// The tree or the link states have changed since the last tick.
    are_watches_stale: bool,
    farthest_ms: u64,
    shares: Shares,
    budget: Budget,
    /// For what the lanes hold.
    memory: Reservation,
    pub has_told_congestion: bool,
}

impl Network {
    pub fn new(wiring: Wiring, incarnation: u64, now: u64) -> Self {
        let ((bridges, outbound), budget) = (Default::default(), Budget::default());
        let mut network = Self {
            now,
            incarnation,
            started_at: now,
            router: Router { wiring: wiring.clone(), bridges, outbound },
            links: LinkStates::new(wiring.me()),
            channels: BTreeMap::new(),
            dirty: BTreeSet::new(),
            events: [Event::Opened(wiring.me())].into(),
            has_sites: false,
            looped_bytes: 0,
            room_returned: false,
            has_unacknowledged: false,
            keepalives: Keepalives::default(),
            are_watches_stale: true,
            farthest_ms: 0,
            shares: Shares::default(),
            memory: budget.charge(Holder::Bridges, None, 0),
            budget,
            has_told_congestion: false,
        };
        network.set_wiring(wiring);
        network
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn set_time(&mut self, now: u64) {
        self.now = now;
    }

    pub fn wiring(&self) -> &Wiring {
        &self.router.wiring
    }

    pub fn me(&self) -> BrokerId {
        self.wiring().me()
    }

    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    pub fn bridges(&self) -> impl Iterator<Item = &BridgeTraffic> {
        self.router.bridges.values()
    }

    pub fn set_wiring(&mut self, wiring: Wiring) {
        for (peer, _) in self.channels.extract_if(.., |peer, _| !wiring.contains(*peer)) {
            self.events.push_back(Event::Closed(peer));
        }
        let site = wiring.my_site();
        for peer in wiring.plan().brokers.iter().filter(|peer| peer.id != wiring.me()) {
            let new = || Channel::new(peer.id, self.incarnation);
            self.channels.entry(peer.id).or_insert_with(new).is_far = peer.site != site;
        }
        self.has_sites = self.channels.values().any(|channel| channel.is_far);
        self.keepalives.follow(&wiring);
        self.router.bridges.retain(|peer, bridge| bridge.up || wiring.contains(*peer));
        self.links.follow(PlannedLinks::of(wiring.plan()));
        for peer in self.links.peers() {
            self.router.bridge(peer);
        }
        self.router.wiring = wiring;
        self.follow_links();
        self.are_watches_stale = true;
        self.paths_changed();
    }

    /// Routes by what is known of the links now.
    pub fn follow_links(&mut self) {
        let period_ms = period_ms(self.wiring().brokers().len());
        let Some(tree) = self.links.update(self.incarnation, self.now, period_ms) else { return };
        // Without sites, only keepalives show that a broker is back on the link that it had.
        if tree != self.wiring().tree() && (self.router.wiring.reroute(tree) || !self.has_sites) {
            self.paths_changed();
        }
        if self.has_sites {
            self.are_watches_stale = true;
            self.keepalives.review_soon();
        }
    }

    pub fn set_bridge(&mut self, peer: BrokerId, up: bool) {
        self.router.bridge(peer).up = up;
        self.links.set_bridge(peer, up, self.now);
        self.paths_changed();
    }

    pub fn set_round_trip(&mut self, peer: BrokerId, us: u32) {
        self.router.bridges.entry(peer).and_modify(|bridge| bridge.round_trip_us = us);
    }

    /// Finds out at once what was lost and who can be reached.
    fn paths_changed(&mut self) {
        self.keepalives.hurry(self.now);
        for channel in self.channels.values_mut() {
            channel.outgoing.iter_mut().for_each(|lane| lane.probe_soon());
        }
    }

    /// Starts a new incarnation. Every channel closes, the one to this broker too.
    pub fn reincarnate(&mut self) {
        self.incarnation = (self.incarnation + 1).max(self.now);
        self.started_at = self.now;
        self.events.retain(|event| matches!(event, Event::Closed(_)));
        self.looped_bytes = 0;
        self.events.extend([Event::Closed(self.me()), Event::Opened(self.me())]);
        for peer in self.channels.keys().copied().collect::<Vec<_>>() {
            self.reset(peer);
        }
        self.paths_changed();
    }

    pub fn reset(&mut self, peer: BrokerId) {
        if self.channels.get_mut(&peer).is_some_and(|channel| channel.reset(self.incarnation)) {
            self.events.push_back(Event::Closed(peer));
        }
        self.dirty.insert(peer);
    }

    /// What has been sent on a lane and not yet taken.
    pub fn backlog_bytes(&self, broker: BrokerId, lane: Lane) -> usize {
        let channel = self.channels.get(&broker);
        let bytes =
            |it: &Outgoing| it.buffered_bytes + it.bundle.as_ref().map_or(0, OpenBundle::bytes);
        channel.map_or(self.looped_bytes, |it| bytes(&it.outgoing[lane as usize]))
    }

    /// Whether bulk may be sent now. [`Self::take_room_returned`] says when to ask again.
    pub fn has_room(&self, broker: BrokerId, lane: Lane) -> bool {
        match self.channels.get(&broker) {
            Some(channel) => channel.is_open() && channel.outgoing[lane as usize].has_room(),
            None => broker == self.me() && self.looped_bytes < WINDOW_BYTES / 4,
        }
    }

    pub fn take_room_returned(&mut self) -> bool {
        std::mem::take(&mut self.room_returned)
    }

    /// How long a lane has had no acknowledgement, beyond what its path explains.
    pub fn stalled_ms(&self, broker: BrokerId, lane: Lane) -> u64 {
        let Some(channel) = self.channels.get(&broker) else { return 0 };
        channel.outgoing[lane as usize].stalled_ms(self.now).saturating_sub(channel.slack_ms())
    }

    /// Takes a packet from a bridge: accepts it if this broker is a target, and forwards it.
    pub fn receive(&mut self, telemetry: &mut Telemetry, bridge: BrokerId, mut packet: Packet) {
        if packet.kind() == PacketKind::LinkNews {
            if let Ok(news) = LinkNews::decode(packet.payload) {
                self.links.receive(bridge, news, self.now);
            }
            return;
        }
        self.router.count_arrival(telemetry, bridge, &packet);
        if let Some(mine) = packet.targets.iter().position(|target| target.broker == self.me()) {
            let target = packet.targets.swap_remove(mine);
            self.accept(&packet, &target, telemetry);
        }
        // What a far neighbour passes on shows it to be alive, and its keepalives wait behind that.
        if packet.source != bridge
            && let Some(neighbour) = self.channels.get_mut(&bridge).filter(|it| it.is_far)
        {
            neighbour.heard_at = self.now;
        }
        self.charge_transit(&mut packet);
        self.router.pass_on(telemetry, bridge, packet);
    }

    /// Has a packet that passes through count until its last copy has been written.
    fn charge_transit(&self, packet: &mut Packet) {
        if self.has_sites && packet.kind() == PacketKind::Data && !packet.targets.is_empty() {
            let bytes = packet.payload.len() + FRAGMENT_OVERHEAD_BYTES;
            let memory = self.budget.charge(Holder::Bridges, None, bytes);
            packet.payload = memory.attach(std::mem::take(&mut packet.payload));
        }
    }

    fn accept(&mut self, packet: &Packet, target: &Target, telemetry: &mut Telemetry) {
        let peer = packet.source;
        let Some(channel) = self.channels.get_mut(&peer) else { return };
        let was_lost = self.now >= self.keepalives.lost_at(channel);
        let heard = channel.hear(target, self.now);
        if self.has_sites && (heard.opened || heard.closed || was_lost) {
            self.keepalives.review_soon();
        }
        if channel.is_far && packet.kind == i32::from(PacketKind::Keepalive) {
            channel.path.hear(target, heard.current, self.now);
        }
        self.events.extend(heard.closed.then_some(Event::Closed(peer)));
        self.events.extend(heard.opened.then_some(Event::Opened(peer)));
        self.room_returned |= heard.opened;
        if channel.owes_keepalive {
            self.dirty.insert(peer);
        }
        // Kinds and lanes from a later release are left alone.
        let known = (PacketKind::try_from(packet.kind), Lane::try_from(packet.lane));
        let (true, (Ok(kind), Ok(lane))) = (heard.current, known) else { return };
        let mut arrival = None;
        match kind {
            PacketKind::Keepalive => {
                channel.takes_bundles = target.takes_bundles && !channel.is_far
            }
            PacketKind::LinkNews => {}
            PacketKind::Probe => {
                channel.incoming[lane as usize].probed(target.sequence, target.round);
            }
            PacketKind::Data => arrival = Some(channel.accept(lane, target, packet, self.now)),
            PacketKind::Ack | PacketKind::Hole => {
                self.room_returned |= !channel.outgoing[lane as usize].has_room();
                channel.acknowledge(lane, target.sequence, self.now);
                if kind == PacketKind::Hole {
                    channel.outgoing[lane as usize].rewind(target.round);
                }
                channel.fit_windows(self.shares.window_bytes, self.now);
                self.dirty.insert(peer);
            }
        }
        if channel.incoming[lane as usize].has_feedback() {
            self.dirty.insert(peer);
        }
        match arrival {
            Some(Arrival::Whole(payload)) => {
                let Some(envelopes) = unpack_envelopes(payload, !channel.is_far) else {
                    return self.reset(peer);
                };
                for Envelope { body, epoch } in envelopes {
                    channel.epoch = epoch;
                    self.events.extend(body.map(|body| Event::Received(peer, body)));
                }
            }
            Some(Arrival::Oversized) => self.reset(peer),
            Some(Arrival::Duplicate) => {
                for (name, all) in summaries(packet) {
                    let Ok(to) = Destination::from_bytes(name) else { continue };
                    for ids in all {
                        telemetry.record(Counted::Duplicate, TraceStep::Duplicate, *ids, &to);
                    }
                }
            }
            _ => {}
        }
    }

    /// Whether the last that a broker at a site has sent was under a later plan than this one's.
    pub fn is_ahead(&self, broker: BrokerId) -> bool {
        self.channels.get(&broker).is_some_and(|it| it.epoch > self.wiring().plan().epoch)
    }

    /// Makes the next event of something that was put aside.
    pub fn receive_again(&mut self, from: BrokerId, body: Body) {
        self.events.push_front(Event::Received(from, body));
    }

    pub fn next_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front()?;
        if let Event::Received(from, body) = &event
            && *from == self.me()
        {
            self.room_returned |= !self.has_room(*from, Lane::Live);
            self.looped_bytes -= body.encoded_len();
        }
        Some(event)
    }

    /// Whether there is an event to take, or a lane has room again.
    pub fn has_work(&self) -> bool {
        !self.events.is_empty() || self.room_returned
    }

    /// When [`Self::tick`] next has work, unless a lane is waiting for an answer.
    pub fn next_keepalive_at(&self) -> u64 {
        self.keepalives.next_at()
    }

    pub fn is_busy(&self) -> bool {
        self.has_told_congestion || self.has_unacknowledged
    }

    /// The packets to write, each with the peer of its bridge.
    pub fn drain_packets(&mut self) -> impl Iterator<Item = (BrokerId, Packet)> {
        self.router.outbound.drain(..)
    }
}

/// A packet with no payload.
fn signal(kind: PacketKind, lane: Lane, targets: Vec<Target>) -> Packet {
    Packet { kind: kind.into(), lane: lane.into(), targets, ..Packet::default() }
}
