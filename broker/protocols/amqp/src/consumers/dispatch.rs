//! Takes what a link's legs bring, and sends it as far as credit and the session's window go.

use prost::Message as _;
use spanmq_api::{
    budget::{Budget, Holder},
    limits::MAX_TRANSACTION_BYTES,
    v1::{Action, Delivery},
};

use super::{Consumers, Copy, DELIVERY_BYTES, Held, Kept, Pulling};
use crate::{
    message::{Outbound, write_again},
    peer::Peer,
    protocol::LinkId,
};

/// A connection takes no more live messages while its unsettled ones take this much.
const MAX_COPIED_BYTES: usize = MAX_TRANSACTION_BYTES;
/// While memory is short.
const FEW_COPIED_BYTES: usize = 64 << 10;

impl Consumers {
    pub(super) fn may_copy(&self, budget: &Budget) -> bool {
        self.copied_bytes < FEW_COPIED_BYTES
            || self.copied_bytes < MAX_COPIED_BYTES && !budget.is_pressed(Holder::Deliveries)
    }

    /// `is_drained` is as in `Brought::Response`.
    pub fn brought(
        &mut self,
        (peer, budget): (&mut Peer, &Budget),
        (id, leg): (LinkId, u64),
        deliveries: Vec<Delivery>,
        is_drained: Option<bool>,
    ) {
        let Some(consumer) = self.all.get_mut(&id) else { return };
        let Some(feed) = consumer.feeds.iter_mut().find(|it| it.leg == leg) else { return };
        if let Pulling::ForDrain(left) = &mut feed.pulling {
            *left = left.saturating_sub(deliveries.len() as u32);
        }
        for delivery in deliveries {
            let bytes = delivery.encoded_len() + DELIVERY_BYTES;
            self.waiting_bytes += bytes;
            feed.waiting.push_back((delivery, bytes));
        }
        if feed.pulling == Pulling::Withdrawn {
            self.waiting_bytes -= feed.give_back(&mut self.legs);
        }
        feed.pulling = match (is_drained, feed.pulling) {
            (Some(_), _) if consumer.terms.is_browser => Pulling::Finished,
            (Some(true), Pulling::ForDrain(1..)) => Pulling::Dry,
            (Some(true), _) => Pulling::Freely,
            (_, unchanged) => unchanged,
        };
        self.dirty.insert(id);
        self.dispatch(peer, id);
        // So that no more gather here. The next flush has it go on if it can.
        let feed = self.all.get(&id).and_then(|it| it.feeds.iter().find(|it| it.leg == leg));
        if feed.is_some_and(|it| !it.waiting.is_empty() || !it.is_stored && !self.may_copy(budget))
        {
            self.legs.get(leg).inspect(|leg| leg.set_paused(true));
        }
    }

    pub(super) fn dispatch(&mut self, peer: &mut Peer, id: LinkId) {
        let Some(consumer) = self.all.get_mut(&id) else { return };
        let (terms, is_jms, read) = (consumer.terms, peer.is_jms, peer.read_collection);
        while consumer.is_started && consumer.credit > 0 && peer.may_transfer(id) {
            let (delivery_id, kept, expires_ms);
            if let Some((place, copy)) = consumer.again.pop_first() {
                let write = |to: &mut _| write_again(&copy.message, copy.failures, to);
                delivery_id = peer.transfer(id, false, write);
                (kept, expires_ms) = (Some(Kept::Live(place, copy)), None);
            } else if let Some((leg, (delivery, bytes))) =
                consumer.feeds.iter_mut().find_map(|it| Some((it.leg, it.waiting.pop_front()?)))
            {
                self.waiting_bytes -= bytes;
                let token = delivery.token.parse().ok().filter(|_| !terms.is_browser);
                let message = Outbound::new(delivery);
                let is_left_out = terms.is_no_local && message.sender() == peer.sender;
                if is_left_out || terms.is_presettled {
                    self.legs.settle(leg, Action::Ack, token);
                }
                if is_left_out {
                    continue;
                }
                let is_copied = token.is_none() && !terms.is_presettled && !terms.is_browser;
                let mut copied = None;
                delivery_id = peer.transfer(id, terms.is_presettled, |to| {
                    let start = to.len();
                    message.write(is_jms, read, to);
                    copied = is_copied.then(|| Copy { message: to[start..].into(), failures: 0 });
                });
                self.copies_made += u64::from(is_copied);
                self.copied_bytes += copied.as_ref().map_or(0, Copy::bytes);
                let stored =
                    token.filter(|_| !terms.is_presettled).map(|token| Kept::Stored { leg, token });
                kept = stored.or(copied.map(|copy| Kept::Live(self.copies_made, copy)));
                expires_ms = message.expires_ms;
            } else {
                break;
            }
            consumer.credit -= 1;
            consumer.delivery_count = consumer.delivery_count.wrapping_add(1);
            if let Some(kept) = kept {
                let held = Held { link: id, kept, expires_ms, enlisted: None };
                // An ID comes again after 2³² deliveries. One that is still unsettled then is forgotten.
                let forgotten = self.held.insert((id.session.channel, delivery_id), held);
                consumer.held += u32::from(forgotten.is_none_or(|it| it.link != id));
            }
        }
        let emptied = consumer.feeds.iter_mut().filter(|it| it.waiting.is_empty());
        emptied.for_each(|it| it.waiting.shrink_to_fit());
    }
}
