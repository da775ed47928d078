//! A client's acknowledgements, as the settling of tokens.

use spanmq_api::{Error, unavailable, v1::Action};

use super::{Consumer, Consumers};
use crate::{
    client::Client,
    codec::{Ack, AckKind, ConsumerKey},
    protocol::Promise,
};

/// How the client's duplicate filter begins the cause of a poison ack.
const SUPPRESSED: &str = "Suppressing duplicate delivery";
/// The default redelivery policy gives a message up after 7 tries, so a few of them pass.
const MAX_STALE: u32 = 32;
const MAX_STALE_IF_RECONNECTING: u32 = 2;

impl Consumers {
    /// Forgets a dispatch, and settles it unless a commit has done so.
    pub fn finish(&mut self, key: ConsumerKey, dispatch: i64, action: Option<Action>) {
        let Some(it) = self.by_key.get_mut(&key).and_then(|it| it.held.remove(dispatch)) else {
            return;
        };
        self.held -= 1;
        self.legs.settle(
            it.leg,
            action.unwrap_or_default(),
            it.token.filter(|_| action.is_some() && !it.is_revoked),
        );
    }

    /// Takes an ack. Of one within a transaction, it gives what [`Held::named_by`] does. An error
    /// ends the connection.
    pub fn acknowledge(
        &mut self,
        client: &mut Client,
        ack: &Ack,
        promise: &Promise,
    ) -> Result<Option<(Vec<i64>, bool)>, Error> {
        let key = ack.consumer;
        let is_done =
            matches!(ack.kind, AckKind::Standard | AckKind::Individual | AckKind::Unmatched);
        let is_transacted = is_done && ack.transaction.is_some();
        let is_suppressed = ack.cause.starts_with(SUPPRESSED);
        // The filter is the connection's, so the first copy may wait unseen at another consumer.
        let is_held_twice = is_suppressed
            && self.by_key.iter().any(|(other, it)| *other != key && it.held.has(&ack.last));
        let Some(consumer) = self.by_key.get_mut(&key) else {
            return Ok(is_transacted.then(Default::default));
        };
        self.legs.touch(&consumer.legs);
        let (dispatches, is_whole) = consumer.held.named_by(ack);
        let named = || dispatches.iter().filter_map(|it| consumer.held.get(*it));
        let has_revoked = named().any(|it| it.is_revoked);
        // It was acknowledged on this connection, and that was lost in a home's failover. What an
        // earlier connection delivered may have failed unseen, so it is kept as a dead letter.
        let was_consumed = is_suppressed
            && !is_held_twice
            && !client.has_reconnected
            && named().all(|it| it.was_redelivered);
        // A client keeps a duplicate from its application, and does not pull again. One that it
        // expects in a transaction gets the only delivered ack that is no range.
        let is_swallowed = is_suppressed || ack.kind == AckKind::Delivered && ack.first.is_none();
        let unanswered = consumer.answered.take_if(|it| is_swallowed && it.0 == ack.last.dispatch);
        if is_transacted || matches!(ack.kind, AckKind::Delivered | AckKind::Redelivered) {
            dispatches.iter().for_each(|dispatch| consumer.held.begin(*dispatch));
            if is_transacted {
                consumer.count_transaction(client, has_revoked || !is_whole)?;
                return Ok(Some((dispatches, is_whole)));
            }
        } else {
            let action = match ack.kind {
                // The others have failed only by sharing its transactions.
                AckKind::Poison if has_revoked => Action::Abandon,
                AckKind::Poison if !was_consumed => Action::Reject,
                // Its home then finds that it has expired, if need be after a backoff.
                AckKind::Expired => Action::Nack,
                _ => Action::Ack,
            };
            let legs = if promise.is_awaited() { consumer.legs.clone() } else { Vec::new() };
            dispatches.into_iter().for_each(|dispatch| self.finish(key, dispatch, Some(action)));
            for leg in legs {
                self.legs
                    .get_mut(leg)
                    .into_iter()
                    .for_each(|leg| leg.await_settled(promise.part()));
            }
        }
        unanswered.map_or(Ok(()), |(_, until_ms)| self.pull(client, key, until_ms)).map(|()| None)
    }
}

impl Consumer {
    /// A client redelivers from its own memory after a rollback, even what it can never commit. Only
    /// the end of its connection makes it forget that, which costs one that reconnects little.
    fn count_transaction(&mut self, client: &Client, is_stale: bool) -> Result<(), Error> {
        self.stale_transactions = if is_stale { self.stale_transactions + 1 } else { 0 };
        let most = if client.reconnects { MAX_STALE_IF_RECONNECTING } else { MAX_STALE };
        if self.stale_transactions <= most {
            return Ok(());
        }
        Err(unavailable(format!(
            "{most} transactions in a row have acknowledged messages that are no longer this \
             consumer's, since it was cut off from their home for too long: connect again"
        )))
    }
}
