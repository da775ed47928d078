//! Local transactions: which link has declared each, and the deliveries that it settles.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error, Reason,
    checks::invalid,
    limits::{MAX_PREFETCH, MAX_TRANSACTION_OPERATIONS},
    v1::Message,
};
use spanmq_front::session::{Sending, Transactions};

use crate::{
    codec::Disposition,
    consumers::{Consumers, DeliveryKey},
    failure::{Failure, UNKNOWN_TRANSACTION},
    peer::Peer,
    protocol::{Amqp, Due, Link, LinkId, Promise},
};

struct Declared {
    by: LinkId,
    deliveries: BTreeSet<DeliveryKey>,
}

#[derive(Default)]
pub struct Coordinator {
    transactions: Transactions<Amqp>,
    open: BTreeMap<i64, Declared>,
    committing: BTreeMap<i64, BTreeSet<DeliveryKey>>,
    last_id: i64,
}

fn unknown() -> Failure {
    Failure::from(invalid("the transaction is not open on this connection"))
        .under(UNKNOWN_TRANSACTION)
}

impl Coordinator {
    pub fn declare(&mut self, link: &Link, by: LinkId) -> Result<i64, Failure> {
        self.last_id += 1;
        self.transactions.begin(link, self.last_id)?;
        self.open.insert(self.last_id, Declared { by, deliveries: BTreeSet::new() });
        Ok(self.last_id)
    }

    /// A failure dooms the transaction.
    pub fn send(
        &mut self,
        id: i64,
        messages: Result<Vec<Message>, Failure>,
    ) -> Result<(), Failure> {
        if self.open.contains_key(&id) {
            self.transactions.send(id, messages)
        } else {
            Err(unknown())
        }
    }

    /// What names no open transaction counts as rolled back.
    pub fn dispose(&mut self, consumers: &mut Consumers, channel: u16, it: &Disposition, id: i64) {
        let deliveries = consumers.enlist(channel, it, id).into_iter();
        let Some(open) = self.open.get_mut(&id) else {
            let committing = self.committing.get(&id);
            let late = deliveries.filter(|key| committing.is_none_or(|it| !it.contains(key)));
            return late.for_each(|key| consumers.rolled_back(key, id));
        };
        open.deliveries.extend(deliveries);
        // Those of links that have gone must not gather without end.
        if open.deliveries.len() > MAX_TRANSACTION_OPERATIONS + MAX_PREFETCH as usize {
            let message = format!(
                "a transaction has at most {MAX_TRANSACTION_OPERATIONS} sends and acknowledgements"
            );
            let _ = self
                .transactions
                .send(id, Err(Error::new(Reason::TransactionTooLarge, message).into()));
            std::mem::take(&mut open.deliveries)
                .into_iter()
                .for_each(|key| consumers.rolled_back(key, id));
        }
    }

    pub fn roll_back(&mut self, consumers: &mut Consumers, id: i64) -> Result<(), Failure> {
        let deliveries = self.open.remove(&id).ok_or_else(unknown)?.deliveries;
        self.transactions.roll_back(id);
        deliveries.into_iter().for_each(|key| consumers.rolled_back(key, id));
        Ok(())
    }

    /// A transaction does not outlast the link that declared it.
    pub fn detached(&mut self, consumers: &mut Consumers, link: LinkId) {
        let own = self.open.iter().filter(|it| it.1.by == link).map(|it| *it.0);
        Vec::from_iter(own).into_iter().for_each(|id| _ = self.roll_back(consumers, id));
    }

    /// [`Self::ended`] must follow when it is due.
    pub fn commit(
        &mut self,
        (link, consumers): (&mut Link, &Consumers),
        id: i64,
        due: Due,
    ) -> Result<(), Failure> {
        let deliveries = self.open.remove(&id).ok_or_else(unknown)?.deliveries;
        let promise = link.promise(due);
        let tokens = deliveries.iter().filter_map(|key| consumers.token_of(*key, id).transpose());
        // The commit reports a failure of this.
        let _ = self.transactions.acknowledge(id, tokens.collect::<Result<Vec<_>, Error>>());
        self.transactions.commit(link, id, |token| Ok(Some(*token)), promise);
        self.committing.insert(id, deliveries);
        Ok(())
    }

    pub fn committed(
        &mut self,
        (peer, consumers, sending): (&mut Peer, &mut Consumers, &mut Sending<Amqp>),
        (id, has_succeeded): (i64, bool),
        promise: &Promise,
    ) {
        self.transactions.committed(id, has_succeeded, sending, promise);
        if has_succeeded {
            let deliveries = self.committing.remove(&id).unwrap_or_default();
            deliveries.into_iter().for_each(|key| consumers.committed(peer, key, id));
        }
    }

    /// Rolls a commit back, unless it has succeeded.
    pub fn ended(&mut self, consumers: &mut Consumers, id: i64) {
        let deliveries = self.committing.remove(&id).unwrap_or_default();
        deliveries.into_iter().for_each(|key| consumers.rolled_back(key, id));
    }

    /// Whether a commit is under way that needs deliveries of this session, or with `None` any commit.
    pub fn is_committing(&self, channel: Option<u16>) -> bool {
        self.committing.values().any(|deliveries| {
            channel.is_none_or(|it| deliveries.range((it, 0)..=(it, u32::MAX)).next().is_some())
        })
    }

    pub fn memory_bytes(&self) -> usize {
        let own = self
            .open
            .values()
            .map(|it| size_of::<Declared>() + it.deliveries.len() * 2 * size_of::<DeliveryKey>());
        self.transactions.memory_bytes() + own.sum::<usize>()
    }
}
