//! A client's outcomes, as the settling of tokens: at once, or at the end of a transaction.

use std::collections::{BTreeSet, btree_map::Range};

use spanmq_api::{Error, Token, v1::Action};
use spanmq_front::session::taken_back;

use super::{Consumers, DeliveryKey, Enlisted, Held, Kept};
use crate::{
    codec::{Disposition, Outcome},
    peer::Peer,
    protocol::{Due, Link, SessionId},
};

/// A live message has no backoff and no dead letter. It is dropped when it has failed so often.
const MAX_LIVE_FAILURES: u32 = 10;

fn action_for(outcome: Outcome, held: &Held, peer: &Peer) -> Action {
    match outcome {
        Outcome::Accepted => Action::Ack,
        Outcome::Rejected => Action::Reject,
        // Its home then finds that it has expired, and does what its rule says.
        Outcome::Modified { is_undeliverable_here: true, .. }
            if held.expires_ms.is_some_and(|ms| ms <= peer.now_ms as i64) =>
        {
            Action::Nack
        }
        // A home cannot keep a message from one consumer, and this one would get it again for ever.
        Outcome::Modified { is_undeliverable_here: true, .. } => Action::Reject,
        // JMS has it come again at once, in its order.
        Outcome::Modified { has_failed: true, .. } if peer.is_jms => Action::Abandon,
        Outcome::Modified { has_failed: true, .. } => Action::Nack,
        Outcome::Modified { .. } | Outcome::Released => Action::Release,
    }
}

impl Consumers {
    /// Those that are held, from the first ID to the last. IDs wrap around.
    fn named(&self, channel: u16, first: u32, last: u32) -> Vec<DeliveryKey> {
        let between = |first, last| self.held.range((channel, first)..=(channel, last));
        let named = match last.wrapping_sub(first) as i32 {
            ..0 => return Vec::new(),
            _ if first <= last => between(first, last).chain(Range::default()),
            _ => between(first, u32::MAX).chain(between(0, last)),
        };
        named.map(|(key, _)| *key).collect()
    }

    /// Forgets a delivery, and settles it unless a commit has done so. Gives the leg that it used.
    fn finish(&mut self, key: DeliveryKey, action: Option<Action>) -> Option<u64> {
        let Held { link, kept, .. } = self.held.remove(&key)?;
        let consumer = self.all.get_mut(&link)?;
        consumer.held -= 1;
        self.dirty.insert(link);
        match kept {
            Kept::Stored { leg, token } => {
                self.legs.settle(leg, action?, Some(token));
                return Some(leg);
            }
            Kept::Live(place, mut copy) => match action {
                Some(action @ (Action::Release | Action::Nack | Action::Abandon))
                    if action == Action::Release || copy.failures + 1 < MAX_LIVE_FAILURES =>
                {
                    copy.failures += u32::from(action != Action::Release);
                    consumer.again.insert(place, copy);
                }
                _ => self.copied_bytes -= copy.bytes(),
            },
        }
        None
    }

    /// Takes a disposition that is part of no transaction.
    pub fn dispose(&mut self, (peer, link): (&Peer, &Link), session: SessionId, it: &Disposition) {
        if it.state.outcome.is_none() && !it.is_settled {
            return;
        }
        let mut legs = BTreeSet::new();
        for key in self.named(session.channel, it.first, it.last) {
            let Some(held) = self.held.get_mut(&key) else { continue };
            if let Some(enlisted) = &mut held.enlisted {
                enlisted.is_settled |= it.is_settled;
                continue;
            }
            let default = || self.all.get(&held.link)?.terms.default_outcome;
            let outcome = it.state.outcome.or_else(default).unwrap_or(Outcome::FAILED);
            let action = action_for(outcome, held, peer);
            legs.extend(self.finish(key, Some(action)).filter(|_| !it.is_settled));
        }
        // The client waits to hear that its outcome is stored.
        if let Some(outcome) = it.state.outcome.filter(|_| !it.is_settled) {
            let promise = link.promise(Due::Settlement(session, (it.first, it.last), outcome));
            for leg in legs {
                self.legs.get_mut(leg).into_iter().for_each(|it| it.await_settled(promise.part()));
            }
            promise.end(Ok(()));
        }
    }

    /// Takes a disposition within a transaction, and gives the deliveries that are now part of it.
    pub fn enlist(&mut self, channel: u16, it: &Disposition, transaction: i64) -> Vec<DeliveryKey> {
        let Some(outcome) = it.state.outcome else { return Vec::new() };
        let mut named = self.named(channel, it.first, it.last);
        named.retain(|key| {
            let held = self.held.get_mut(key);
            let free = held.filter(|it| it.enlisted.is_none_or(|it| it.transaction == transaction));
            let enlisted = Enlisted { transaction, outcome, is_settled: it.is_settled };
            let Some(held) = free else { return false };
            held.enlisted = Some(enlisted);
            self.transacting.insert(held.link);
            true
        });
        named
    }

    fn enlisted(&self, key: DeliveryKey, transaction: i64) -> Option<(&Held, Enlisted)> {
        let held = self.held.get(&key)?;
        Some((held, held.enlisted.filter(|it| it.transaction == transaction)?))
    }

    /// The token that a commit is to acknowledge, if any. It fails if the link has gone.
    pub fn token_of(&self, key: DeliveryKey, transaction: i64) -> Result<Option<Token>, Error> {
        match self.enlisted(key, transaction).ok_or_else(taken_back)? {
            (Held { kept: Kept::Stored { token, .. }, .. }, it)
                if it.outcome == Outcome::Accepted =>
            {
                Ok(Some(*token))
            }
            _ => Ok(None),
        }
    }

    pub fn committed(&mut self, peer: &mut Peer, key: DeliveryKey, transaction: i64) {
        let Some((held, enlisted)) = self.enlisted(key, transaction) else { return };
        let (action, session) = (action_for(enlisted.outcome, held, peer), held.link.session);
        self.finish(key, Some(action).filter(|it| *it != Action::Ack));
        if !enlisted.is_settled {
            peer.settle_own(session, (key.1, key.1), enlisted.outcome);
        }
    }

    /// One that the client has not settled stays the client's. Any other comes again.
    pub fn rolled_back(&mut self, key: DeliveryKey, transaction: i64) {
        match self.enlisted(key, transaction) {
            Some((_, Enlisted { is_settled: true, .. })) => {
                _ = self.finish(key, Some(Action::Abandon))
            }
            Some(_) => _ = self.held.entry(key).and_modify(|it| it.enlisted = None),
            None => {}
        }
    }
}
