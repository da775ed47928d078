//! The state shared with one other broker, end to end.
//!
//! Each side has a session number that only rises, and the pair names one life of the channel.
//! Lanes start afresh whenever either number changes, and carry data only once the other side
//! has shown that it knows both.

use spanmq_api::internal::v1::{Lane, Target};

use super::lane::{Incoming, Outgoing};
use crate::plan::BrokerId;

pub const LANES: [Lane; 3] = [Lane::Control, Lane::Homes, Lane::Live];

/// Leaves room for this many resets between incarnations.
const RESET_BITS: u32 = 20;

#[derive(Default)]
pub struct Channel {
    peer: BrokerId,
    /// This side's session number.
    mine: u64,
    /// The peer's session number, or zero while that is unknown.
    theirs: u64,
    open: bool,
    pub heard_at: u64,
    /// The peer needs to hear our sessions.
    pub owes_keepalive: bool,
    /// The peer has no memory for more deliveries.
    pub is_congested: bool,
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
        self.owes_keepalive |= opened || !current;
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
        self.is_congested = false;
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
