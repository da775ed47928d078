//! Subscribers to reply addresses. The broker that fans a reply out keeps it for a while, and sends
//! it to each new subscriber until it hears that it has been delivered. So these subscribers have
//! an interest each, take replies from before their subscribe returned, and drop repeats.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use spanmq_api::{
    Destination,
    internal::v1::{Ids, Lane, Publication, RepliesDelivered, envelope::Body},
    live::{BATCH_OVERHEAD_BYTES, LiveBatch, ReplySource, SeenReplies},
    publication,
    v1::GapReason,
};

use super::Live;
use crate::{BrokerId, ClientId, context::Context, network::Network};

/// Replies that may wait for one subscribe to return.
const MAX_EARLY_BYTES: usize = 128 << 20;
/// How long reports gather, when a repeat would do their subscriber no harm.
const REPORT_MS: u64 = 100;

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

    pub fn delivered(&mut self, reply_source: ReplySource, ids: Ids, now: u64) {
        self.reports.entry(reply_source.broker).or_default().push(ids);
        let due = if reply_source.is_urgent { now } else { now + REPORT_MS };
        self.report_at = Some(self.report_at.map_or(due, |at| at.min(due)));
    }

    /// Tells the replies' sources what has been delivered, if it is time.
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
        let reply_source = ReplySource { broker: from, is_urgent: !requester.ignores_repeats };
        let (now, slow_after_ms) = (cx.now(), cx.wiring().slow_after_ms(&destination));
        for (is_new, run) in requester.seen.sift(&reply, now) {
            for publication in self.interest.select(interest, run) {
                if !is_new {
                    self.requesters.delivered(reply_source, publication::ids(&publication), now);
                    continue;
                }
                self.members.count(client, publication.count, slow_after_ms);
                let Some((buffer, member)) = self.buffer_of(client) else { return };
                let (destination, members, reply_source) =
                    (destination.clone(), member.into_iter().collect(), Some(reply_source));
                buffer.push(
                    LiveBatch { destination, publication, members, slow_after_ms, reply_source },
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
