//! Replies that this broker has fanned out, kept for a requester that subscribes again.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use foldhash::HashMap;
use spanmq_api::{
    Destination,
    budget::{Budget, Holder, Reservation},
    internal::v1::{Ids, Publication, Replay},
    limits::{MAX_DELIVERED_REPLIES, REPLY_KEEP_MS},
    packed, publication,
};

/// One address may have one part in this many of the room, so that a requester that has gone does
/// not push out the others' replies.
const ADDRESS_PARTS: usize = 4;
/// Delivered replies are kept only in case their connection had died unnoticed.
const MAX_DELIVERED_BYTES: usize = MAX_DELIVERED_REPLIES * OVERHEAD_BYTES;
const OVERHEAD_BYTES: usize = 512;

struct Reply {
    address: Destination,
    /// It has one message.
    publication: Publication,
    kept_at: u64,
    memory: Reservation,
}

impl Reply {
    fn cost(&self) -> usize {
        self.memory.bytes()
    }

    fn has_expired(&self, wall_ms: u64) -> bool {
        let options = publication::properties(&self.publication).pop().and_then(|it| it.options);
        let ttl_ms = options.and_then(|it| it.ttl).map_or(0, packed::milliseconds);
        let age_ms = wall_ms.saturating_sub(self.publication.published_at_ms);
        (1..=age_ms).contains(&ttl_ms)
    }
}

/// A set of replies, by their numbers, and their cost.
#[derive(Default)]
struct Group {
    numbers: BTreeSet<u64>,
    bytes: usize,
}

impl Group {
    fn insert(&mut self, number: u64, cost: usize) {
        self.bytes += if self.numbers.insert(number) { cost } else { 0 };
    }

    fn remove(&mut self, number: u64, cost: usize) {
        self.bytes -= if self.numbers.remove(&number) { cost } else { 0 };
    }
}

#[derive(Default)]
pub struct KeptReplies {
    /// Numbered as they came.
    replies: BTreeMap<u64, Reply>,
    next_number: u64,
    bytes: usize,
    /// By series and sequence.
    by_id: BTreeMap<(u64, u64), u64>,
    by_address: HashMap<Destination, Group>,
    delivered: Group,
    /// Those with lower numbers have been passed on, if they were undelivered.
    passed_on: u64,
}

impl KeptReplies {
    /// Keeps each message, unless it is kept already. At a site, `address` is blinded.
    pub fn keep(
        &mut self,
        address: &Destination,
        mut rest: Publication,
        now: u64,
        budget: &Budget,
    ) {
        let most_bytes = budget.allowance(Holder::Replies);
        while rest.count > 0 {
            let mut publication = publication::split_to(&mut rest, 1);
            let (id, number) = ((publication.series, publication.first_sequence), self.next_number);
            if *self.by_id.entry(id).or_insert(number) != number {
                continue;
            }
            // Copied, so as not to keep alive the larger buffer that it came in.
            publication.packed = Bytes::copy_from_slice(&publication.packed);
            publication.destination = match *address.as_bytes() == publication.destination {
                true => address.as_bytes().clone(),
                false => Bytes::copy_from_slice(&publication.destination),
            };
            let memory =
                budget.charge(Holder::Replies, None, publication.packed.len() + OVERHEAD_BYTES);
            let reply = Reply { address: address.clone(), publication, kept_at: now, memory };
            self.by_address.entry(address.clone()).or_default().insert(number, reply.cost());
            (self.bytes, self.next_number) = (self.bytes + reply.cost(), number + 1);
            self.replies.insert(number, reply);
            while let Some(oldest) =
                self.excess(address, most_bytes).filter(|oldest| *oldest != number)
            {
                self.remove(oldest);
            }
        }
    }

    /// The reply to drop, if there are too many.
    fn excess(&self, address: &Destination, most_bytes: usize) -> Option<u64> {
        match self.by_address.get(address) {
            Some(own) if own.bytes > most_bytes / ADDRESS_PARTS => own.numbers.first(),
            _ if self.bytes > most_bytes => {
                self.delivered.numbers.first().or(self.replies.keys().next())
            }
            _ => None,
        }
        .copied()
    }

    fn remove(&mut self, number: u64) {
        let Some(reply) = self.replies.remove(&number) else { return };
        self.bytes -= reply.cost();
        self.by_id.remove(&(reply.publication.series, reply.publication.first_sequence));
        self.delivered.remove(number, reply.cost());
        if let Some(own) = self.by_address.get_mut(&reply.address) {
            own.remove(number, reply.cost());
            if own.numbers.is_empty() {
                self.by_address.remove(&reply.address);
            }
        }
    }

    pub fn delivered(&mut self, Ids { series, first, count, .. }: Ids) {
        let ids = (series, first)..(series, first.saturating_add(count.into()));
        for (_, number) in self.by_id.range(ids) {
            self.delivered.insert(*number, self.replies[number].cost());
        }
        while self.delivered.bytes > MAX_DELIVERED_BYTES
            && let Some(&oldest) = self.delivered.numbers.first()
        {
            self.remove(oldest);
        }
    }

    pub fn expire(&mut self, now: u64) {
        while let Some((&number, oldest)) = self.replies.first_key_value()
            && now >= oldest.kept_at + REPLY_KEEP_MS
        {
            self.remove(number);
        }
    }

    /// The undelivered replies that have come since the last call.
    pub fn pass_on(&mut self) -> impl Iterator<Item = &Publication> {
        let new = self.replies.range(std::mem::replace(&mut self.passed_on, self.next_number)..);
        let undelivered = new.filter(|(number, _)| !self.delivered.numbers.contains(number));
        undelivered.map(|(_, reply)| &reply.publication)
    }

    /// What a new subscriber to this address is owed, oldest first.
    pub fn replay(
        &self,
        address: &Destination,
        replay: Replay,
        wall_ms: u64,
    ) -> impl Iterator<Item = &Publication> {
        let numbers = self.by_address.get(address).into_iter().flat_map(|own| &own.numbers);
        let owed =
            numbers.filter(move |it| replay == Replay::All || !self.delivered.numbers.contains(it));
        let replies = owed.map(|number| &self.replies[number]);
        replies.filter(move |reply| !reply.has_expired(wall_ms)).map(|reply| &reply.publication)
    }
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use spanmq_api::{packed, v1::Properties};

    use super::*;

    fn address(number: u64) -> Destination {
        format!("topic:reply.{number:032x}").parse().unwrap()
    }

    /// Each address has a series of its own.
    fn keep(kept: &mut KeptReplies, series: u64, first_sequence: u64, bytes: usize) {
        let mut buffer = BytesMut::new();
        packed::push(&mut buffer, &Properties::default(), &vec![0; bytes]);
        let packed = buffer.freeze();
        let reply = Publication { series, first_sequence, count: 1, packed, ..Default::default() };
        kept.keep(&address(series), reply, 0, &Budget::default());
    }

    fn owed(kept: &KeptReplies, series: u64, replay: Replay) -> Vec<u64> {
        kept.replay(&address(series), replay, 0).map(|it| it.first_sequence).collect()
    }

    #[test]
    fn neither_a_flood_for_one_address_nor_delivered_replies_push_out_one_that_waits() {
        let mut kept = KeptReplies::default();
        keep(&mut kept, 1, 1, 16);
        for first in 1..=100 {
            keep(&mut kept, 2, first, 1 << 20);
            keep(&mut kept, 3, first, 1 << 20);
            kept.delivered(Ids::consecutive(3, first, 1));
        }
        assert_eq!(owed(&kept, 1, Replay::Undelivered), [1]);
        assert_eq!(owed(&kept, 2, Replay::Undelivered), Vec::from_iter(86..=100));
        assert_eq!(owed(&kept, 3, Replay::Undelivered), [0; 0]);
        assert_eq!(owed(&kept, 3, Replay::All), Vec::from_iter(94..=100));
    }

    #[test]
    fn all_addresses_together_are_bounded_and_leave_nothing_behind() {
        let mut kept = KeptReplies::default();
        (1..=100).for_each(|series| keep(&mut kept, series, 1, 1 << 20));
        assert_eq!(kept.replies.len(), 63);
        kept.expire(REPLY_KEEP_MS);
        assert_eq!((kept.bytes, kept.by_id.len(), kept.by_address.len()), (0, 0, 0));
    }
}
