//! The start of each fan-out. It keeps every broker's interests, matches a batch against them once,
//! and addresses the batch to the set of brokers that want it.

mod announcer;
pub mod blinding;
mod replies;
mod shares;

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Candidate, Destination, Pattern, Selector,
    internal::PatternIndex,
    internal::v1::{
        Ids, InterestState, InterestTaken, InterestUpdate, KeptReply, Lane, Publication, Replay,
        Skipped, TriedSelector, envelope::Body,
    },
    publication,
};
use spanmq_home::{access::digest, clock_step::ClockStep, leaf::Leaf, policy::Policy};

pub use self::announcer::{Announcer, Ending};
use self::{replies::KeptReplies, shares::Sharer};
use crate::{
    network::{BatchSummary, Network},
    plan::BrokerId,
    selectors,
    telemetry::Telemetry,
};

/// Different pairs of pattern and selector on one broker. Every other broker holds a copy of each.
pub const MAX_INTERESTS: usize = 200_000;
/// No kept replies are added to a lane that is this far behind.
const MAX_REPLAY_BACKLOG_BYTES: usize = 128 << 20;

/// A pattern and selector that some broker's subscribers want, as the index holds it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerInterest {
    broker: BrokerId,
    id: u64,
    paused: bool,
    selective: bool,
    /// It is for a reply address, at a broker that does not report what it delivers.
    is_unreported: bool,
    is_shared: bool,
}

#[derive(Default)]
struct Peer {
    interests: BTreeMap<u64, (Pattern, Selector, PeerInterest)>,
    /// Of the interests that have one: as it was given, and tied to its owner.
    shares: BTreeMap<u64, [u64; 2]>,
    /// Of the interests of a broker at a site that have one.
    owners: BTreeMap<u64, String>,
    /// The interests that its site has no grant for. They are not in the index.
    barred: BTreeSet<u64>,
    /// How many fan-outs there had been when its last version was taken.
    taken_at: Option<u64>,
    /// New subscribers to reply addresses, who get what is kept when their version is taken.
    requesters: BTreeMap<u64, (Destination, Replay)>,
}

/// Whether a broker may be sent what a pattern matches, for a share or a reply address of `owner`.
pub fn is_granted(policy: &Policy, broker: BrokerId, pattern: &Pattern, owner: &str) -> bool {
    Leaf::other(policy, broker)
        .is_none_or(|it| it.may_consume(pattern, "") && (owner.is_empty() || it.has_account(owner)))
}

#[derive(Default)]
pub struct FanOut {
    pub announcer: Announcer,
    pub replies: KeptReplies,
    pub index: PatternIndex<PeerInterest>,
    peers: BTreeMap<BrokerId, Peer>,
    /// Brokers that were left out of a fan-out for lack of room, and have not been told yet.
    skipped: BTreeSet<BrokerId>,
    /// The interests whose selectors a publication has been held against.
    tried: BTreeSet<(BrokerId, u64)>,
    fan_outs: u64,
    /// Something that made [`Self::may_send`] wait has changed.
    unblocked: bool,
}

impl FanOut {
    pub fn new(announcer: Announcer) -> Self {
        Self { announcer, ..Self::default() }
    }

    /// For a new incarnation, to which every broker declares its interest again.
    pub fn forget_interest(&mut self) {
        (self.index, self.peers, self.skipped, self.tried) = Default::default();
    }

    /// Follows the grants of leaves. One whose plan was ahead has missed what it was barred from.
    pub fn replan(&mut self, policy: &Policy) {
        let at_sites = self.peers.iter_mut().filter(|(id, _)| !policy.site_of(**id).is_empty());
        for (&broker, Peer { interests, owners, barred, .. }) in at_sites {
            for (id, (pattern, _, want)) in interests {
                if !is_granted(policy, broker, pattern, owners.get(id).map_or("", |it| it)) {
                    if barred.insert(*id) {
                        self.index.remove(pattern, want);
                        self.unblocked = true;
                    }
                } else if barred.remove(id) {
                    self.index.insert(pattern, *want);
                    self.skipped.insert(broker);
                }
            }
        }
    }

    pub fn tick(&mut self, network: &Network) {
        self.announcer.refresh(network);
        self.replies.expire(network.now());
    }

    pub fn topics_taken(&mut self, network: &Network, broker: BrokerId, version: u64) {
        self.announcer.taken(network, broker, version);
        self.unblocked = true;
    }

    /// The log has committed that these brokers are informed.
    pub fn committed(&mut self, network: &Network, informed: &[BrokerId]) {
        self.unblocked |= self.announcer.committed(network, informed);
    }

    /// A topic must stay listed until those who were left out of it have been told.
    pub fn may_sweep(&self) -> bool {
        self.skipped.is_empty()
    }

    /// Has another broker keep the undelivered replies, since this one is about to go.
    pub fn pass_on_replies(&mut self, network: &mut Network) {
        let staying = network.wiring().plan().brokers.iter().filter(|it| !it.leaving);
        let is_trusted = |it: &BrokerId| Leaf::other(network.wiring().policy(), *it).is_none();
        let mut others = staying.map(|it| it.id).filter(|it| *it != network.me() && is_trusted(it));
        if let Some(other) = others.find(|it| network.is_reachable(*it)) {
            for reply in self.replies.pass_on() {
                network.send(other, Lane::Live, Body::ReplyToKeep(reply.clone()));
            }
        }
    }

    /// Keeps a reply for a broker that is going. Its requester may be back already.
    pub fn keep_reply(&mut self, network: &mut Network, reply: Publication) {
        let address = publication::destination(&reply).filter(|it| it.reply_address().is_some());
        let Some(address) = address.filter(|_| reply.count == 1) else { return };
        let address = blinding::key(network.wiring().my_site(), &address);
        self.index.for_each_match(&address, |want| {
            let kept = KeptReply { interest: want.id, publication: Some(reply.clone()) };
            network.send(want.broker, Lane::Live, Body::KeptReply(kept));
        });
        self.replies.keep(&address, reply, network.now(), network.budget());
    }

    pub fn take_unblocked(&mut self) -> bool {
        std::mem::take(&mut self.unblocked)
    }

    /// Takes changes to a broker's interests, and answers the last update of a version.
    pub fn update(
        &mut self,
        network: &mut Network,
        clock_step: ClockStep,
        broker: BrokerId,
        update: InterestUpdate,
    ) {
        let (peer, policy) = (self.peers.entry(broker).or_default(), network.wiring().policy());
        for change in update.changes {
            let before = peer.interests.remove(&change.id);
            if let Some((pattern, _, want)) = &before {
                self.index.remove(pattern, want);
                peer.shares.remove(&change.id);
                peer.owners.remove(&change.id);
                peer.barred.remove(&change.id);
            }
            if change.state() == InterestState::Removed {
                peer.requesters.remove(&change.id);
                self.tried.remove(&(broker, change.id));
            }
            // A selector from a later release lets everything through, for its own broker to judge.
            if change.state() != InterestState::Removed
                && peer.interests.len() < MAX_INTERESTS
                && let Ok(mut pattern) = change.pattern.parse::<Pattern>()
                && let Ok(selector) =
                    selectors::parse(&change.selector).or_else(|_| selectors::parse(""))
            {
                let is_granted = is_granted(policy, broker, &pattern, &change.account);
                if let Some(address) = pattern.reply_address().filter(|_| !change.is_blinded) {
                    pattern = blinding::key(policy.site(), address).into_owned().into();
                }
                let paused = change.state() == InterestState::Paused;
                let (address, replay) = (pattern.reply_address(), change.replay());
                let want = PeerInterest {
                    broker,
                    id: change.id,
                    paused,
                    selective: !change.selector.is_empty(),
                    is_shared: change.share != 0,
                    is_unreported: address.is_some() && replay == Replay::None,
                };
                // A pause, or its end, is no new subscriber.
                if let Some(address) = address.filter(|_| replay != Replay::None && is_granted)
                    && before.is_none_or(|(.., before)| before.paused == paused)
                {
                    peer.requesters.insert(change.id, (address.clone(), replay));
                }
                match is_granted {
                    true => self.index.insert(&pattern, want),
                    false => _ = peer.barred.insert(change.id),
                }
                if want.is_shared {
                    let owned = digest(&[&change.share.to_string(), &change.account]) as u64;
                    peer.shares.insert(change.id, [change.share, owned]);
                }
                if !change.account.is_empty() && !policy.site_of(broker).is_empty() {
                    peer.owners.insert(change.id, change.account);
                }
                peer.interests.insert(change.id, (pattern, selector, want));
            }
        }
        self.unblocked = true;
        if update.version != 0 {
            let wall_ms = clock_step.wall_ms(network.now());
            for (interest, (address, replay)) in std::mem::take(&mut peer.requesters) {
                for publication in self.replies.replay(&address, replay, wall_ms) {
                    if network.backlog_bytes(broker, Lane::Live) < MAX_REPLAY_BACKLOG_BYTES {
                        let kept = KeptReply { interest, publication: Some(publication.clone()) };
                        network.send(broker, Lane::Live, Body::KeptReply(kept));
                    }
                }
            }
            let fanned_out = match peer.taken_at.replace(self.fan_outs) {
                Some(before) => before != self.fan_outs,
                None => self.fan_outs > 0 || self.announcer.owes_gap(broker),
            };
            // On the live lane, so that a gap lands between the right two messages.
            let taken = InterestTaken { version: update.version, fanned_out };
            network.send(broker, Lane::Live, Body::InterestTaken(taken));
        }
    }

    pub fn closed(&mut self, network: &Network, broker: BrokerId) {
        self.topics_taken(network, broker, 0);
        let interests = self.peers.remove(&broker).unwrap_or_default().interests;
        interests.values().for_each(|(pattern, _, interest)| self.index.remove(pattern, interest));
        self.skipped.remove(&broker);
        self.tried.retain(|(whose, _)| *whose != broker);
    }

    /// Tells the brokers that were left out, if they have room again. It must run between the
    /// return of room and the next fan-out.
    pub fn tell_skipped(&mut self, network: &mut Network) {
        let has_room = |broker: &BrokerId| network.has_room(*broker, Lane::Live);
        let brokers: Vec<_> = self.skipped.extract_if(.., has_room).collect();
        network.multicast(&brokers, Lane::Live, Body::Skipped(Skipped {}), None);
    }

    /// Whether every target has room, so that one copy can serve them all. One that has been
    /// stuck for the destination's `slowAfter` is not waited for. The topic must be announced too.
    pub fn may_send(&mut self, network: &mut Network, destination: &Destination) -> bool {
        let mut must_wait = self.awaits_interest(network);
        let key = blinding::key(network.wiring().my_site(), destination);
        self.index.for_each_match(&key, |&PeerInterest { broker, paused, .. }| {
            must_wait |= paused && network.is_reachable(broker)
                || network.is_congested(broker)
                || !network.has_room(broker, Lane::Live)
                    && network.stalled_ms(broker, Lane::Live)
                        <= network.wiring().policy().slow_after_ms(destination);
        });
        !must_wait && self.announcer.announce(network, destination)
    }

    /// Sends each message to the brokers that want it. One with no room is skipped, and told later.
    /// Returns those that went to none.
    pub fn send(
        &mut self,
        network: &mut Network,
        telemetry: &mut Telemetry,
        destination: &Destination,
        publication: Publication,
    ) -> Vec<Ids> {
        self.fan_outs += 1;
        let key = blinding::key(network.wiring().my_site(), destination);
        if destination.reply_address().is_some() {
            self.replies.keep(&key, publication.clone(), network.now(), network.budget());
            self.index.for_each_match(&key, |want| {
                if want.is_unreported {
                    self.replies.delivered(publication::ids(&publication));
                }
            });
        }
        let (mut takers, mut selective, mut sharers) = (Vec::new(), Vec::new(), Vec::new());
        self.index.for_each_match(&key, |want| match want {
            PeerInterest { broker, .. } if !network.has_room(*broker, Lane::Live) => {
                _ = self.skipped.insert(*broker)
            }
            &PeerInterest { broker, id, is_shared: true, .. } => {
                let peer = &self.peers[&broker];
                // Only with sites can a share be forged, and only then do all name its owner.
                let share = peer.shares[&id][usize::from(network.wiring().policy().has_sites())];
                let selector = &peer.interests[&id].1;
                sharers.push(Sharer { share, broker, interest: id, selector });
            }
            PeerInterest { broker, selective: false, .. } => takers.push(*broker),
            PeerInterest { broker, id, .. } => {
                self.tried.insert((*broker, *id));
                selective.push((*broker, &self.peers[broker].interests[id].1));
            }
        });
        takers.sort_unstable();
        takers.dedup();
        selective.retain(|(broker, _)| !takers.contains(broker));
        let is_shared = shares::send((network, telemetry), destination, &publication, sharers);
        let mut unsent = Vec::new();
        let mut multicast = |targets: &[BrokerId], part: Publication| {
            let ids = publication::ids(&part);
            if targets.is_empty() {
                return unsent.extend((!is_shared).then_some(ids));
            }
            let summary =
                Some((BatchSummary::new(destination.clone(), vec![ids]), &mut *telemetry));
            network.multicast(targets, Lane::Live, Body::Publication(part), summary);
        };
        if selective.is_empty() {
            multicast(&takers, publication);
            return unsent;
        }
        let targets_of = |(index, properties)| {
            let message = Candidate::of(&publication, index, &properties);
            let mut targets = takers.clone();
            for (broker, selector) in &selective {
                if !targets.contains(broker) && selector.matches(message) {
                    targets.push(*broker);
                }
            }
            targets
        };
        let targets: Vec<_> =
            publication::properties(&publication).into_iter().enumerate().map(targets_of).collect();
        publication::runs(&publication, &targets)
            .for_each(|(targets, part)| multicast(targets, part));
        unsent
    }

    /// The selectors that have had something to match, on patterns that overlap `filter`.
    pub fn tried(&self, filter: Option<&Pattern>) -> impl Iterator<Item = TriedSelector> {
        self.tried.iter().filter_map(move |&(broker, interest)| {
            let (pattern, ..) = self.peers.get(&broker)?.interests.get(&interest)?;
            let is_chosen = filter.is_none_or(|it| it.overlaps(pattern));
            is_chosen.then_some(TriedSelector { broker, interest })
        })
    }

    /// A broker that has just started gives the others a moment to say what they want.
    fn awaits_interest(&self, network: &Network) -> bool {
        let has_declared = |broker| self.peers.get(&broker).is_some_and(|p| p.taken_at.is_some());
        let is_awaited = |broker| !has_declared(broker) && network.is_awaited_at_start(broker);
        network.is_starting() && network.wiring().brokers().any(is_awaited)
    }
}
