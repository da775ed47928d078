//! A link's credit as its legs' pulls, and the answer to a drain.

use spanmq_api::{limits::MAX_PREFETCH, v1::Pull};

use super::{Consumers, Pulling};
use crate::{
    codec::Flow,
    peer::Peer,
    protocol::{Link, LinkId, Promise},
};

/// How long a drain waits to hear that a home has nothing more. A browser's waits for ever, since
/// its client would take the answer for the end of the queue.
const DRAIN_WITHIN_MS: u64 = 5_000;
const RETRY_MS: u64 = 100;

impl Consumers {
    /// False if the link is no consumer.
    pub fn flow(&mut self, peer: &mut Peer, id: LinkId, flow: &Flow) -> bool {
        let Some(consumer) = self.all.get_mut(&id) else { return false };
        if let Some(credit) = flow.credit {
            let on_their_way = consumer.delivery_count.wrapping_sub(flow.delivery_count);
            consumer.credit = credit.saturating_sub(on_their_way);
        }
        let by_ms =
            if consumer.terms.is_browser { u64::MAX } else { peer.now_ms + DRAIN_WITHIN_MS };
        let before = std::mem::replace(&mut consumer.drain_by_ms, flow.drains.then_some(by_ms));
        before.into_iter().for_each(|ms| _ = self.drain_deadlines.remove(&(ms, id)));
        self.drain_deadlines.extend(consumer.drain_by_ms.map(|ms| (ms, id)));
        // What a home has said before this flow does not answer it.
        for feed in &mut consumer.feeds {
            feed.pulling = match feed.pulling {
                Pulling::Dry => Pulling::Freely,
                Pulling::ForDrain(_) => Pulling::ForDrain(0),
                other => other,
            };
        }
        if flow.wants_echo && consumer.is_started {
            peer.flow(id, (consumer.delivery_count, consumer.credit, flow.drains));
        }
        self.dirty.insert(id);
        true
    }

    pub fn deadline_ms(&self, now_ms: u64) -> Option<u64> {
        let retry_ms = (!self.blocked.is_empty()).then_some(now_ms + RETRY_MS);
        self.drain_deadlines.first().map(|it| it.0).into_iter().chain(retry_ms).min()
    }

    /// Sends what has gathered, to the client and to the homes.
    pub fn flush(&mut self, peer: &mut Peer, link: &Link) {
        while let Some(&(_, id)) = self.drain_deadlines.first().filter(|it| it.0 <= peer.now_ms) {
            self.drain_deadlines.pop_first();
            self.dirty.insert(id);
        }
        self.dirty.append(&mut self.blocked);
        for id in std::mem::take(&mut self.dirty) {
            self.dispatch(peer, id);
            let may_copy = self.may_copy(&link.access.port.budget);
            self.end_drain(peer, id, may_copy);
            self.pull(id, may_copy);
        }
        self.legs.flush(link, |_, _| {});
    }

    fn end_drain(&mut self, peer: &mut Peer, id: LinkId, may_copy: bool) {
        let Some(consumer) = self.all.get_mut(&id).filter(|it| it.is_started) else { return };
        let Some(by_ms) = consumer.drain_by_ms else { return };
        let has_no_more = consumer.again.is_empty()
            && consumer.feeds.iter().all(|it| {
                let is_stopped = !(it.is_stored || may_copy || consumer.terms.is_presettled);
                let is_dry = is_stopped || matches!(it.pulling, Pulling::Dry | Pulling::Finished);
                it.waiting.is_empty() && (is_dry || by_ms <= peer.now_ms)
            });
        if peer.has_unfinished(id) {
            self.blocked.insert(id);
        } else if has_no_more || consumer.credit == 0 {
            consumer.delivery_count = consumer.delivery_count.wrapping_add(consumer.credit);
            (consumer.credit, consumer.drain_by_ms) = (0, None);
            self.drain_deadlines.remove(&(by_ms, id));
            peer.flow(id, (consumer.delivery_count, 0, true));
        }
    }

    /// Each leg is asked for all the credit, since any of them may have the next messages. A pull
    /// is replaced only once it is used up, so that as a rule no more come than there is credit for.
    fn pull(&mut self, id: LinkId, may_copy: bool) {
        let Some(consumer) = self.all.get_mut(&id).filter(|it| it.is_started) else { return };
        let (terms, credit) = (consumer.terms, consumer.credit);
        let waiting = consumer.feeds.iter().map(|it| it.waiting.len()).sum::<usize>();
        let waiting = (waiting + consumer.again.len()) as u32;
        let count = credit.min(MAX_PREFETCH.saturating_sub(consumer.held)).saturating_sub(waiting);
        let mut is_blocked = credit > 0 && waiting > 0;
        for feed in &mut consumer.feeds {
            let Some(outstanding) = self.legs.get(feed.leg).map(|it| it.outstanding) else {
                continue;
            };
            let may_bring = feed.is_stored || may_copy || terms.is_presettled;
            let no_wait = consumer.drain_by_ms.is_some() && !terms.is_browser;
            let pull = match feed.pulling {
                Pulling::Withdrawn => None,
                // What a link has no credit for must not wait here while other consumers are idle.
                _ if credit == 0 && feed.is_stored && !terms.is_browser => {
                    (outstanding > 0 || !feed.waiting.is_empty()).then(|| {
                        self.waiting_bytes -= feed.give_back(&mut self.legs);
                        feed.pulling = Pulling::Withdrawn;
                        Pull { count: 0, no_wait: true, ..Pull::default() }
                    })
                }
                Pulling::Freely if count > 0 && may_bring && (no_wait || outstanding == 0) => {
                    feed.pulling = if no_wait { Pulling::ForDrain(count) } else { Pulling::Freely };
                    Some(Pull { count, no_wait, ..Pull::default() })
                }
                _ => None,
            };
            if let Some(leg) = self.legs.get_mut(feed.leg) {
                leg.set_paused(!feed.waiting.is_empty() || !may_bring);
                pull.into_iter().for_each(|pull| leg.pull(pull));
            }
            is_blocked |= !may_bring;
        }
        if is_blocked {
            self.blocked.insert(id);
        }
    }

    /// For a client that has vanished. The promise ends once what it had settled is stored. Its legs
    /// are not closed, so their homes see them vanish too.
    pub fn abandon(&mut self, promise: &Promise) {
        for consumer in std::mem::take(&mut self.all).into_values() {
            let is_settling = consumer.is_started && !consumer.terms.is_browser;
            for mut feed in consumer.feeds.into_iter().filter(|it| is_settling && it.is_stored) {
                self.waiting_bytes -= feed.give_back(&mut self.legs);
                let Some(leg) = self.legs.get_mut(feed.leg) else { continue };
                leg.set_paused(false);
                leg.pull(Pull::default());
                leg.await_all_settled(promise.part());
            }
        }
    }
}
