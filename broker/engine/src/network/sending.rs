//! Puts bodies on lanes, and their fragments and acknowledgements on the way.

use bytes::Buf;
use prost::Message;
use spanmq_api::{
    framing::{BUNDLED_BYTES, envelope_pieces},
    internal::v1::{Envelope, Lane, Packet, PacketKind, Summary, Target, envelope::Body},
};

use super::{
    Event, Network,
    channel::LANES,
    lane::{BatchSummary, FRAGMENT_BYTES, Feedback, Fragment},
    router::Router,
    signal,
};
use crate::{plan::BrokerId, telemetry::Telemetry};

/// A lane that is this far behind is reset.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

/// Which messages a body has, and where to record their leaving.
type Metered<'a> = Option<(BatchSummary, &'a mut Telemetry)>;

impl Network {
    pub fn send(&mut self, broker: BrokerId, lane: Lane, body: Body) {
        self.multicast(&[broker], lane, body, None);
    }

    /// Sends to every open channel among `brokers`. Those with room share their packets, however
    /// large the body; the others get their own copies as credit returns. A body with messages
    /// comes with their `summary`, and may overrun the window: its sender has asked for room.
    pub fn multicast(&mut self, brokers: &[BrokerId], lane: Lane, body: Body, summary: Metered) {
        let (me, bytes) = (self.me(), body.encoded_len());
        if brokers.contains(&me) {
            self.looped_bytes += bytes;
            if brokers.len() == 1 {
                return self.events.push_back(Event::Received(me, body));
            }
            self.events.push_back(Event::Received(me, body.clone()));
        }
        let epoch = if self.wiring().my_site().is_empty() { 0 } else { self.wiring().plan().epoch };
        let envelope = Envelope { body: Some(body), epoch };
        if let [peer] = *brokers
            && let Some(channel) = self.channels.get_mut(&peer)
            && channel.takes_bundles
            && let outgoing = &mut channel.outgoing[lane as usize]
            && bytes <= BUNDLED_BYTES
            && outgoing.has_room()
        {
            let summary = summary.map(|(summary, telemetry)| {
                let hop = self.router.way_to(peer);
                hop.into_iter().for_each(|hop| self.router.count_sent(telemetry, hop, &summary));
                summary
            });
            if outgoing.bundle.is_none() {
                self.dirty.insert(peer);
            }
            let bundle = outgoing.bundle.get_or_insert_default();
            bundle.add(&envelope, bytes, summary);
            if bundle.is_full() {
                self.seal(peer, lane);
            }
            return;
        }
        brokers.iter().for_each(|peer| self.seal(*peer, lane));
        self.send_fragments(brokers, lane, envelope, summary);
    }

    /// Sends a lane's bundle, if it has one. Its messages have been counted.
    fn seal(&mut self, peer: BrokerId, lane: Lane) {
        let Some(channel) = self.channels.get_mut(&peer) else { return };
        let outgoing = &mut channel.outgoing[lane as usize];
        let Some(bundle) = outgoing.bundle.take() else { return };
        let is_next = outgoing.has_sent_all();
        let (payload, summaries) = bundle.seal();
        outgoing.push(Fragment { payload, more: false, summaries }, self.now);
        self.has_unacknowledged = true;
        if is_next && let Some((sequence, fragment)) = outgoing.next() {
            let packet = data(lane, fragment, Vec::new());
            let targets = vec![channel.target_on(lane, sequence)];
            self.router.originate(Packet { targets, ..packet });
        }
    }

    fn send_fragments(
        &mut self,
        brokers: &[BrokerId],
        lane: Lane,
        envelope: Envelope,
        summary: Metered,
    ) {
        let (mut summary, mut telemetry) = summary.unzip();
        let mut fragment_bytes = FRAGMENT_BYTES;
        let peers = brokers.iter().filter_map(|peer| {
            let channel = self.channels.get(peer).filter(|c| c.is_open())?;
            fragment_bytes = fragment_bytes.min(channel.fragment_bytes(lane, self.now));
            let outgoing = &channel.outgoing[lane as usize];
            Some((*peer, outgoing.has_room() || summary.is_some() && outgoing.has_sent_all()))
        });
        let peers: Vec<_> = peers.collect();
        if peers.is_empty() {
            return;
        }
        self.has_unacknowledged = true;
        let mut rest = envelope_pieces(envelope);
        while let Some(payload) = rest.pop_up_to(fragment_bytes) {
            let more = rest.has_remaining();
            let summaries = Vec::from_iter(summary.take_if(|_| !more));
            let fragment = Fragment { payload, more, summaries };
            let mut targets = Vec::with_capacity(peers.len());
            for (peer, shares) in &peers {
                let Some(channel) = self.channels.get_mut(peer) else { continue };
                let outgoing = &mut channel.outgoing[lane as usize];
                outgoing.push(fragment.clone(), self.now);
                if *shares && let Some((sequence, _)) = outgoing.next() {
                    targets.push(channel.target_on(lane, sequence));
                }
            }
            send_data(&mut self.router, telemetry.as_deref_mut(), lane, &fragment, targets);
        }
        self.dirty.extend(peers.iter().filter(|(_, shares)| !shares).map(|(peer, _)| peer));
    }

    /// Sends the bundles, and the acknowledgements, keepalives and news of links that are owed.
    pub fn acknowledge(&mut self) {
        self.links.tell(self.now, |peer, news| {
            let packet = signal(PacketKind::LinkNews, Lane::Control, Vec::new());
            self.router
                .outbound
                .push((peer, Packet { payload: news.encode_to_vec().into(), ..packet }));
        });
        let mut keepalives = Vec::new();
        while let Some(peer) = self.dirty.pop_first() {
            LANES.into_iter().for_each(|lane| self.seal(peer, lane));
            let Some(channel) = self.channels.get_mut(&peer) else { continue };
            if std::mem::take(&mut channel.owes_keepalive) {
                keepalives.push(channel.keepalive(self.shares.credit_bytes, self.now));
            }
            for lane in LANES {
                let (kind, below, round) = match channel.incoming[lane as usize].take_feedback() {
                    Some((Feedback::Ack, below)) => (PacketKind::Ack, below, 0),
                    Some((Feedback::Hole { round }, below)) => (PacketKind::Hole, below, round),
                    None => continue,
                };
                self.router.originate(signal(kind, lane, vec![channel.target(below, round)]));
            }
        }
        self.router.originate(signal(PacketKind::Keepalive, Lane::Control, keepalives));
    }

    /// Sends what was waiting for credit, or was lost.
    pub fn resend(&mut self, telemetry: &mut Telemetry) {
        let mut overrun = Vec::new();
        for peer in &self.dirty {
            let Some(channel) = self.channels.get_mut(peer) else { continue };
            for lane in LANES {
                while let Some((at, fragment)) = channel.outgoing[lane as usize].next_in_window() {
                    let targets = vec![channel.target_on(lane, at)];
                    send_data(&mut self.router, Some(telemetry), lane, &fragment, targets);
                }
            }
            if channel.outgoing.iter().any(|lane| lane.buffered_bytes > MAX_BACKLOG_BYTES) {
                overrun.push(*peer);
            }
        }
        overrun.into_iter().for_each(|peer| self.reset(peer));
    }
}

fn data(lane: Lane, fragment: &Fragment, targets: Vec<Target>) -> Packet {
    let mut summaries = fragment
        .summaries
        .iter()
        .map(|it| Summary { destination: it.destination.as_bytes().clone(), ids: it.ids.clone() });
    let Summary { destination, ids } = summaries.next().unwrap_or_default();
    let (payload, more, further) = (fragment.payload.clone(), fragment.more, summaries.collect());
    Packet { payload, more, destination, ids, further, ..signal(PacketKind::Data, lane, targets) }
}

fn send_data(
    router: &mut Router,
    telemetry: Option<&mut Telemetry>,
    lane: Lane,
    fragment: &Fragment,
    targets: Vec<Target>,
) {
    let first_copy = router.outbound.len();
    router.originate(data(lane, fragment, targets));
    let Some(telemetry) = telemetry else { return };
    for copy in first_copy..router.outbound.len() {
        let hop = router.outbound[copy].0;
        fragment.summaries.iter().for_each(|summary| router.count_sent(telemetry, hop, summary));
    }
}
