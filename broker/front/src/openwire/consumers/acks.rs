//! A client's acknowledgements, as the settling of tokens.

use spanmq_api::v1::Action;

use super::{Consumer, Consumers};
use crate::openwire::{
    client::Client,
    codec::{Ack, AckKind, ConsumerKey},
    promise::Promise,
};

/// How the client's duplicate filter begins the cause of a poison ack.
const SUPPRESSED: &str = "Suppressing duplicate delivery";

impl Consumers {
    /// Forgets a dispatch, and settles it unless a commit has done so.
    pub fn finish(&mut self, key: ConsumerKey, dispatch: i64, action: Option<Action>) {
        let Some(it) = self.by_key.get_mut(&key).and_then(|it| it.held.remove(dispatch)) else {
            return;
        };
        self.held -= 1;
        self.settle(
            it.leg,
            action.unwrap_or_default(),
            it.token.filter(|_| action.is_some() && !it.is_revoked),
        );
    }

    /// Takes an ack. Of one within a transaction, it gives what [`Held::named_by`] does.
    pub fn acknowledge(
        &mut self,
        client: &Client,
        ack: &Ack,
        promise: &Promise,
    ) -> Option<(Vec<i64>, bool)> {
        let key = ack.consumer;
        let is_done =
            matches!(ack.kind, AckKind::Standard | AckKind::Individual | AckKind::Unmatched);
        let is_transacted = is_done && ack.transaction.is_some();
        let Some(Consumer { held, legs, .. }) = self.by_key.get_mut(&key) else {
            return is_transacted.then(Default::default);
        };
        self.dirty.extend(&*legs);
        let (dispatches, is_whole) = held.named_by(ack);
        if is_transacted || matches!(ack.kind, AckKind::Delivered | AckKind::Redelivered) {
            dispatches.iter().for_each(|dispatch| held.begin(*dispatch));
            return is_transacted.then_some((dispatches, is_whole));
        }
        // The application has had it, and only its acknowledgement was lost in the failover.
        let was_consumed = client.has_reconnected
            && ack.cause.starts_with(SUPPRESSED)
            && dispatches.iter().all(|it| held.get(*it).is_some_and(|it| it.was_redelivered));
        let action = match ack.kind {
            AckKind::Poison if !was_consumed => Action::Reject,
            // Its home then finds that it has expired, if need be after a backoff.
            AckKind::Expired => Action::Nack,
            _ => Action::Ack,
        };
        let legs = if promise.is_awaited() { legs.clone() } else { Vec::new() };
        dispatches.into_iter().for_each(|dispatch| self.finish(key, dispatch, Some(action)));
        for leg in legs {
            self.leg(leg).into_iter().for_each(|leg| leg.await_settled(promise.part()));
        }
        None
    }
}
