//! The state shared with one other broker, end to end.
//!
//! Each side has a session number that only rises, and the pair names one life of the channel.
//! Lanes start afresh whenever either number changes, and carry data only once the other side
//! has shown that it knows both.

use spanmq_api::internal::v1::{Lane, Packet, Target};

use super::{
    lane::{Arrival, FRAGMENT_BYTES, Incoming, Outgoing, WINDOW_BYTES},
    path::{Pace, Path, slack_ms},
};
use crate::plan::BrokerId;

pub const LANES: [Lane; 3] = [Lane::Control, Lane::Homes, Lane::Live];

/// Leaves room for this many resets between incarnations.
const RESET_BITS: u32 = 20;
/// For each lane, how many round trips of its pace it may have on its way. With more than one, a
/// pace that only the window limits keeps rising. One flow has only half of the homes lane.
const GAINS: [usize; 3] = [2, 4, 3];
/// To another site, a fragment is what the lane carries in this time, so that a slow bridge shows
/// that it is alive.
const FRAGMENT_MS: u64 = 100;
const SMALLEST_FRAGMENT_BYTES: usize = 32 << 10;

/// How a broker learns that a peer is alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watch {
    /// By keepalives.
    #[default]
    Direct,
    /// By the word of the brokers on the way.
    Vouched,
    /// One of those says that it has lost the next.
    Parted,
    /// None says so, but the peer must be heard itself before their word counts.
    Unasked,
    Asked,
}

#[derive(Default)]
pub struct Channel {
    peer: BrokerId,
    /// This side's session number.
    mine: u64,
    /// The peer's session number, or zero while that is unknown.
    theirs: u64,
    open: bool,
    /// The peer is of another site. Only then is the path measured.
    pub is_far: bool,
    pub path: Path,
    pub watch: Watch,
    pub heard_at: u64,
    /// When the peer was last known to be alive on the word of others.
    pub vouched_at: u64,
    /// The next keepalive asks for one back.
    pub wants_answer: bool,
    /// What the lanes have carried since the last keepalive.
    carried_bytes: usize,
    /// The peer needs to hear our sessions.
    pub owes_keepalive: bool,
    /// The peer has no memory for more deliveries.
    pub is_congested: bool,
    /// Its keepalives say that it reads a `Bundle`.
    pub takes_bundles: bool,
    /// As in its last `Envelope`.
    pub epoch: u64,
    pub outgoing: [Outgoing; 3],
    pub incoming: [Incoming; 3],
}

/// What a packet's sessions did to the channel.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Heard {
    pub closed: bool,
    pub opened: bool,
    /// The packet belongs to this life of the channel.
    pub current: bool,
}

impl Channel {
    pub fn new(peer: BrokerId, incarnation: u64) -> Self {
        Self { peer, mine: incarnation << RESET_BITS, owes_keepalive: true, ..Self::default() }
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    pub fn knows_peer(&self) -> bool {
        self.theirs != 0
    }

    /// The address of a packet for the peer, in this life of the channel.
    pub fn target(&self, sequence: u64, round: u32) -> Target {
        let (broker, source_session, target_session) = (self.peer, self.mine, self.theirs);
        Target { broker, source_session, target_session, sequence, round, ..Target::default() }
    }

    /// The address of a fragment or a probe on a lane, in the lane's current round.
    pub fn target_on(&self, lane: Lane, sequence: u64) -> Target {
        self.target(sequence, self.outgoing[lane as usize].round)
    }

    /// The address of a keepalive. `credit_bytes` is what each of the peer's lanes may have.
    pub fn keepalive(&mut self, credit_bytes: usize, now: u64) -> Target {
        if !self.is_far {
            return Target { takes_bundles: true, ..self.target(0, 0) };
        }
        self.carried_bytes = 0;
        let (credit_bytes, wants_answer) =
            (credit_bytes as u32, std::mem::take(&mut self.wants_answer));
        self.path.stamp(Target { credit_bytes, wants_answer, ..self.target(0, 0) }, now)
    }

    /// For a peer beyond the next hop, given when that hop was heard if it is within reach. Says
    /// whether to send a keepalive. A channel that carries much has them, to measure its path.
    pub fn follow_hop(&mut self, hop_heard_at: Option<u64>, is_period_over: bool) -> bool {
        match (self.watch, hop_heard_at) {
            (_, None) => self.watch = Watch::Unasked,
            (Watch::Vouched, Some(at)) => {
                self.vouched_at = at;
                return is_period_over && self.carried_bytes >= SMALLEST_FRAGMENT_BYTES;
            }
            (Watch::Asked, _) if !is_period_over => {}
            _ => (self.watch, self.wants_answer) = (Watch::Asked, true),
        }
        self.wants_answer
    }

    /// Zero within a site, and until it has been measured.
    pub fn round_trip_ms(&self) -> u64 {
        if self.is_far { self.path.round_trip_ms() } else { 0 }
    }

    pub fn slack_ms(&self) -> u64 {
        slack_ms(self.round_trip_ms())
    }

    /// What a lane lately brings from the peer in a round trip.
    pub fn pace_from(&self, lane: Lane, now: u64) -> usize {
        self.incoming[lane as usize].pace.bytes(self.round_trip_ms(), now)
    }

    pub fn fragment_bytes(&self, lane: Lane, now: u64) -> usize {
        self.fragment_at(&self.outgoing[lane as usize].pace, now)
    }

    fn fragment_at(&self, pace: &Pace, now: u64) -> usize {
        let round_trip_ms @ 1.. = self.round_trip_ms() else { return FRAGMENT_BYTES };
        let bytes = pace.bytes(round_trip_ms, now) as u64 * FRAGMENT_MS / round_trip_ms;
        bytes.clamp(SMALLEST_FRAGMENT_BYTES as u64, FRAGMENT_BYTES as u64) as usize
    }

    /// Gives each lane the window for its pace, up to `most_bytes`. True if that makes room.
    pub fn fit_windows(&mut self, most_bytes: usize, now: u64) -> bool {
        let (round_trip_ms, mut has_made_room) = (self.round_trip_ms(), false);
        for (lane, gain) in self.outgoing.iter_mut().zip(GAINS) {
            let wanted = (gain * lane.pace.bytes(round_trip_ms, now)).min(self.path.credit_bytes);
            let window_bytes = wanted.max(WINDOW_BYTES).min(most_bytes);
            has_made_room |= window_bytes > lane.window_bytes && !lane.has_room();
            lane.window_bytes = window_bytes;
        }
        has_made_room
    }

    /// Takes a fragment of this life of the channel.
    pub fn accept(&mut self, lane: Lane, target: &Target, packet: &Packet, now: u64) -> Arrival {
        let (round_trip_ms, at) = (self.round_trip_ms(), lane as usize);
        let payload = packet.payload.clone();
        let arrival = self.incoming[at].accept(target.sequence, target.round, payload, packet.more);
        if round_trip_ms > 0 && matches!(arrival, Arrival::Whole(_) | Arrival::Partial) {
            self.carried_bytes += packet.payload.len();
            self.incoming[at].pace.add(packet.payload.len(), round_trip_ms, now);
            let fragment_bytes = self.fragment_at(&self.incoming[at].pace, now);
            self.incoming[at].acknowledge_past(fragment_bytes);
        }
        arrival
    }

    pub fn acknowledge(&mut self, lane: Lane, below: u64, now: u64) {
        let (round_trip_ms, outgoing) = (self.round_trip_ms(), &mut self.outgoing[lane as usize]);
        let before = outgoing.buffered_bytes;
        outgoing.acknowledge(below, now);
        if round_trip_ms > 0 {
            self.carried_bytes += before - outgoing.buffered_bytes;
            outgoing.pace.add(before - outgoing.buffered_bytes, round_trip_ms, now);
        }
    }

    /// Takes the session numbers of a packet from the peer.
    pub fn hear(&mut self, target: &Target, now: u64) -> Heard {
        if target.source_session < self.theirs || target.source_session == 0 {
            return Heard::default();
        }
        let closed = target.source_session > self.theirs && self.clear();
        self.theirs = target.source_session;
        self.heard_at = now;
        let current = target.target_session == self.mine;
        let opened = current && !self.open;
        self.open |= opened;
        self.owes_keepalive |= opened || !current || target.wants_answer;
        if current && matches!(self.watch, Watch::Unasked | Watch::Asked) {
            self.watch = Watch::Vouched;
        }
        Heard { closed, opened, current }
    }

    /// Ends this life of the channel, and says whether it was open. The peer's session is
    /// forgotten, so that one that lost both its disk and its clock can still come back.
    pub fn reset(&mut self, incarnation: u64) -> bool {
        self.mine = (self.mine + 1).max(incarnation << RESET_BITS);
        self.theirs = 0;
        self.owes_keepalive = true;
        self.clear()
    }

    fn clear(&mut self) -> bool {
        (self.is_congested, self.takes_bundles) = (false, false);
        if self.watch == Watch::Vouched {
            self.watch = Watch::Unasked;
        }
        self.outgoing = Default::default();
        self.incoming = Default::default();
        std::mem::take(&mut self.open)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shake(a: &mut Channel, b: &mut Channel) {
        for _ in 0..2 {
            b.hear(&a.target(0, 0), 0);
            a.hear(&b.target(0, 0), 0);
        }
        assert!(a.is_open() && b.is_open());
    }

    #[test]
    fn a_packet_from_an_earlier_life_changes_nothing() {
        let (mut a, mut b) = (Channel::new(2, 1), Channel::new(1, 1));
        shake(&mut a, &mut b);
        let (from_old_a, to_old_a) = (a.target(0, 0), b.target(0, 0));

        a = Channel::new(2, 2);
        assert!(!a.hear(&to_old_a, 0).current);
        assert_eq!(b.hear(&a.target(0, 0), 0), Heard { closed: true, opened: true, current: true });
        assert_eq!(b.hear(&from_old_a, 0), Heard::default());
        shake(&mut a, &mut b);
    }
}
