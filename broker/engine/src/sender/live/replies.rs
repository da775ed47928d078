//! Subscribers to reply addresses. The broker that fans a reply out keeps it for a while, and sends
//! it to each new subscriber until it hears that it has been delivered. So these subscribers have
//! an interest each, take replies from before their subscribe returned, and drop repeats.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use foldhash::HashSet;
use spanmq_api::{
    Destination,
    internal::v1::{Ids, Lane, Publication, RepliesDelivered, envelope::Body},
    limits::REPLY_KEEP_MS,
    v1::GapReason,
};

use super::{Arrived, Live, buffer::BATCH_OVERHEAD_BYTES};
use crate::{
    BrokerId, ClientId, context::Context, fan_out::MAX_DELIVERED, network::Network, publication,
};

/// Replies that may wait for one subscribe to return.
const MAX_EARLY_BYTES: usize = 128 << 20;
/// How long reports gather, when a repeat would do their subscriber no harm.
const REPORT_MS: u64 = 100;

/// The IDs of the replies that one subscriber has had, for as long as they could come again.
#[derive(Default)]
pub struct SeenReplies {
    young: HashSet<(u64, u64)>,
    old: HashSet<(u64, u64)>,
    young_since: u64,
}

impl SeenReplies {
    /// Cuts a publication into runs, and says of each whether it is new.
    pub fn sift(&mut self, publication: &Publication, now: u64) -> Vec<(bool, Publication)> {
        if now >= self.young_since + REPLY_KEEP_MS || self.young.len() >= 2 * MAX_DELIVERED {
            (self.old, self.young_since) = (mem::take(&mut self.young), now);
        }
        let numbers = publication.first_sequence..publication::end(publication);
        let ids = numbers.take(publication.packed.len()).map(|it| (publication.series, it));
        let is_new: Vec<_> =
            ids.map(|id| !self.old.contains(&id) && self.young.insert(id)).collect();
        publication::runs(publication, &is_new).map(|(is_new, run)| (*is_new, run)).collect()
    }
}

/// The broker that keeps a reply, and is to hear of its delivery.
#[derive(Clone, Copy)]
pub struct Keeper {
    broker: BrokerId,
    /// Its subscriber would take a repeat for a new reply.
    is_urgent: bool,
}

struct Requester {
    address: Destination,
    client: ClientId,
    version: u64,
    ignores_repeats: bool,
    seen: SeenReplies,
    /// What has come before its subscribe returned.
    early: Vec<(BrokerId, Publication)>,
    early_bytes: usize,
}

#[derive(Default)]
pub struct Requesters {
    by_interest: BTreeMap<u64, Requester>,
    by_address: BTreeSet<(Destination, u64)>,
    reports: BTreeMap<BrokerId, Vec<Ids>>,
    report_at: Option<u64>,
}

impl Requesters {
    pub fn add(
        &mut self,
        (interest, version): (u64, u64),
        client: ClientId,
        address: &Destination,
        ignores_repeats: bool,
    ) {
        let (address, (seen, early, early_bytes)) = (address.clone(), Default::default());
        self.by_address.insert((address.clone(), interest));
        let requester =
            Requester { address, client, version, ignores_repeats, seen, early, early_bytes };
        self.by_interest.insert(interest, requester);
    }

    pub fn remove(&mut self, interest: u64) {
        if let Some(requester) = self.by_interest.remove(&interest) {
            self.by_address.remove(&(requester.address, interest));
        }
    }

    pub fn delivered(&mut self, keeper: Keeper, ids: Ids, now: u64) {
        self.reports.entry(keeper.broker).or_default().push(ids);
        let due = if keeper.is_urgent { now } else { now + REPORT_MS };
        self.report_at = Some(self.report_at.map_or(due, |at| at.min(due)));
    }

    /// Tells the keepers what has been delivered, if it is time.
    pub fn report(&mut self, network: &mut Network) {
        if self.report_at.take_if(|at| *at <= network.now()).is_some() {
            for (broker, ids) in mem::take(&mut self.reports) {
                let report = Body::RepliesDelivered(RepliesDelivered { ids });
                network.send(broker, Lane::Control, report);
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        self.report_at.is_some()
    }
}

impl Live {
    /// For a reply as it is fanned out. A subscriber whose interest `from` has yet to take gets it
    /// among the kept ones instead, which keeps their order.
    pub(super) fn dispatch_reply(
        &mut self,
        cx: &Context,
        from: BrokerId,
        address: &Destination,
        reply: &Publication,
    ) {
        let (Requesters { by_address, by_interest, .. }, taken) =
            (&self.requesters, self.barrier.taken(from));
        let here = by_address.range((address.clone(), 0)..=(address.clone(), u64::MAX));
        let known = here.map(|(_, id)| *id).filter(|id| by_interest[id].version <= taken);
        for interest in known.collect::<Vec<_>>() {
            self.hand_reply(cx, from, interest, reply.clone());
        }
    }

    pub(super) fn hand_reply(
        &mut self,
        cx: &Context,
        from: BrokerId,
        interest: u64,
        reply: Publication,
    ) {
        let Some(requester) = self.requesters.by_interest.get_mut(&interest) else { return };
        let (client, destination) = (requester.client, requester.address.clone());
        if self.barrier.holds(requester.version, client) {
            requester.early_bytes += reply.packed.len() + BATCH_OVERHEAD_BYTES;
            if requester.early_bytes <= MAX_EARLY_BYTES {
                requester.early.push((from, reply));
            }
            return;
        }
        let keeper = Keeper { broker: from, is_urgent: !requester.ignores_repeats };
        let (now, slow_after_ms) = (cx.now(), cx.wiring().slow_after_ms(&destination));
        for (is_new, run) in requester.seen.sift(&reply, now) {
            for publication in self.interest.select(interest, run) {
                if !is_new {
                    self.requesters.delivered(keeper, publication::ids(&publication), now);
                    continue;
                }
                self.members.count(client, publication.count, slow_after_ms);
                let Some((buffer, member)) = self.buffer_of(client) else { return };
                let (destination, members, keeper) =
                    (destination.clone(), member.into_iter().collect(), Some(keeper));
                buffer.push(
                    Arrived { destination, publication, members, slow_after_ms, keeper },
                    now,
                );
            }
        }
    }

    /// Hands a subscriber whose subscribe has returned the replies that came before that.
    pub(super) fn hand_early_replies(&mut self, cx: &Context, interest: u64) {
        let Some(requester) = self.requesters.by_interest.get_mut(&interest) else { return };
        let (client, has_overflowed) = (requester.client, requester.early_bytes > MAX_EARLY_BYTES);
        for (from, reply) in mem::take(&mut requester.early) {
            self.hand_reply(cx, from, interest, reply);
        }
        if has_overflowed && let Some((buffer, member)) = self.buffer_of(client) {
            let detail = "too many replies came before the subscribe returned";
            buffer.push_gap_for(member.as_slice(), GapReason::Slow, detail);
        }
    }
}
