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

use super::subscriptions::Subscriptions;
use crate::{io::ClientId, network::Network, plan::BrokerId};

/// Replies that may wait for one subscribe to return.
const MAX_EARLY_BYTES: usize = 128 << 20;
/// How long reports gather, when a repeat would do their subscriber no harm.
const REPORT_MS: u64 = 100;

/// A subscriber to a reply address.
struct Requester {
    address: Destination,
    client: ClientId,
    /// The version that announced its interest.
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
    /// The deliveries that the brokers which keep the replies have yet to hear of.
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

    pub fn delivered(&mut self, source: ReplySource, ids: Ids, now: u64) {
        self.reports.entry(source.broker).or_default().push(ids);
        let due = if source.is_urgent { now } else { now + REPORT_MS };
        self.report_at = Some(self.report_at.map_or(due, |at| at.min(due)));
    }

    /// Tells the replies' brokers what has been delivered, if it is time.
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

    /// The interests in an address that were announced by version `taken`.
    pub fn interests_in(&self, address: &Destination, taken: u64) -> Vec<u64> {
        let here = self.by_address.range((address.clone(), 0)..=(address.clone(), u64::MAX));
        here.map(|(_, id)| *id).filter(|id| self.by_interest[id].version <= taken).collect()
    }

    /// Buffers replies for one interest's subscriber, but not those that it has had.
    pub fn deliver(
        &mut self,
        table: &mut Subscriptions,
        network: &Network,
        interest: u64,
        (from, reply): (BrokerId, Publication),
    ) {
        let is_its = |it: &&mut Requester| *it.address.as_bytes() == reply.destination;
        let Some(requester) = self.by_interest.get_mut(&interest).filter(is_its) else { return };
        let (client, address) = (requester.client, requester.address.clone());
        if table.interests.barrier.holds(requester.version, client) {
            requester.early_bytes += reply.packed.len() + BATCH_OVERHEAD_BYTES;
            if requester.early_bytes <= MAX_EARLY_BYTES {
                requester.early.push((from, reply));
            }
            return;
        }
        let source = ReplySource { broker: from, is_urgent: !requester.ignores_repeats };
        let (now, slow_after_ms) =
            (network.now(), network.wiring().policy().slow_after_ms(&address));
        for (is_new, part) in requester.seen.sift(&reply, now) {
            for publication in table.interests.select(interest, &part) {
                if !is_new {
                    self.delivered(source, publication::ids(&publication), now);
                    continue;
                }
                if let Some(member) = table.members.by_id.get_mut(&client) {
                    member.count(publication.count.into(), slow_after_ms);
                }
                let Some((buffer, member)) = table.buffer_of(client) else { return };
                let (destination, members) = (address.clone(), member.into_iter().collect());
                let reply_source = Some(source);
                let batch =
                    LiveBatch { destination, publication, members, slow_after_ms, reply_source };
                buffer.push(batch, now);
            }
        }
    }

    /// Buffers the replies that came before an interest's subscribe returned.
    pub fn deliver_early(&mut self, table: &mut Subscriptions, network: &Network, interest: u64) {
        let Some(requester) = self.by_interest.get_mut(&interest) else { return };
        let (client, has_overflowed) = (requester.client, requester.early_bytes > MAX_EARLY_BYTES);
        for early in mem::take(&mut requester.early) {
            self.deliver(table, network, interest, early);
        }
        if has_overflowed {
            let detail = "too many replies came before the subscribe returned";
            table.push_gap(client, GapReason::Slow, detail);
        }
    }
}
