//! Local transactions. Their sends and acknowledgements are kept here, and become one commit.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::{
    Error, Reason, Token,
    budget::{Holder, Reservation, new_user},
    checks::invalid,
    limits::{MAX_TRANSACTION_BYTES, MAX_TRANSACTION_OPERATIONS},
    v1::{CommitRequest, Message},
};

use super::{
    jobs,
    link::{Event, Link},
    promise::Promise,
    protocol::Protocol,
    sending::{MESSAGE_OVERHEAD_BYTES, Sending},
};

/// On one connection. Each session has one at a time.
const MAX_OPEN: usize = 10_000;

struct Transaction<P: Protocol> {
    messages: Vec<Message>,
    acknowledged: BTreeSet<P::Delivery>,
    /// Its sends are not awaited, so its commit reports the first that was refused.
    failure: Option<P::Failure>,
    memory: Reservation,
}

/// Each has a number that its protocol chooses.
pub struct Transactions<P: Protocol> {
    open: BTreeMap<i64, Transaction<P>>,
    committing: BTreeMap<i64, Transaction<P>>,
}

fn unknown() -> Error {
    invalid("the transaction has not begun on this connection")
}

pub fn taken_back() -> Error {
    Error::new(Reason::StaleToken, "a message that it acknowledges is no longer this consumer's")
}

impl<P: Protocol> Transaction<P> {
    fn fail(&mut self, failure: P::Failure) {
        self.failure.get_or_insert(failure);
        (self.messages, self.acknowledged) = Default::default();
        self.memory.resize(0);
    }

    fn check_size(&mut self, more_bytes: usize) -> Result<(), P::Failure> {
        let (bytes, count) =
            (self.memory.bytes() + more_bytes, self.messages.len() + self.acknowledged.len());
        let too_large = |most, what| {
            Error::new(
                Reason::TransactionTooLarge,
                format!("a transaction has at most {most} {what}"),
            )
        };
        if count > MAX_TRANSACTION_OPERATIONS {
            return Err(too_large(MAX_TRANSACTION_OPERATIONS, "sends and acknowledgements").into());
        }
        if bytes > MAX_TRANSACTION_BYTES + count * MESSAGE_OVERHEAD_BYTES {
            return Err(too_large(MAX_TRANSACTION_BYTES, "bytes").into());
        }
        Ok(self.memory.try_resize(bytes, "so large a transaction")?)
    }
}

impl<P: Protocol> Default for Transactions<P> {
    fn default() -> Self {
        Self { open: BTreeMap::new(), committing: BTreeMap::new() }
    }
}

impl<P: Protocol> Transactions<P> {
    pub fn begin(&mut self, link: &Link<P>, id: i64) -> Result<(), P::Failure> {
        if self.open.len() + self.committing.len() >= MAX_OPEN {
            let message = format!("this connection has its limit of {MAX_OPEN} transactions");
            return Err(Error::new(Reason::LimitReached, message).into());
        }
        let memory = link.access.port.budget.charge(Holder::Publishing, Some(new_user()), 0);
        let (messages, acknowledged, failure) = Default::default();
        self.open.entry(id).or_insert(Transaction { messages, acknowledged, failure, memory });
        Ok(())
    }

    /// Gives what it had acknowledged.
    pub fn roll_back(&mut self, id: i64) -> BTreeSet<P::Delivery> {
        self.open.remove(&id).map(|it| it.acknowledged).unwrap_or_default()
    }

    /// Makes a change, and dooms the transaction if that fails.
    fn change(
        &mut self,
        id: i64,
        change: impl FnOnce(&mut Transaction<P>) -> Result<(), P::Failure>,
    ) -> Result<(), P::Failure> {
        let transaction = self.open.get_mut(&id).ok_or_else(|| P::rolled_back(unknown().into()))?;
        let result = transaction.failure.clone().map_or_else(|| change(transaction), Err);
        result.inspect_err(|failure| transaction.fail(failure.clone()))
    }

    pub fn send(
        &mut self,
        id: i64,
        messages: Result<Vec<Message>, P::Failure>,
    ) -> Result<(), P::Failure> {
        self.change(id, |it| {
            messages?.into_iter().try_for_each(|message| {
                // A copy, so that a small message does not keep the buffer that it came in.
                let encoded = Bytes::from(message.encode_to_vec());
                it.messages.extend(Message::decode(encoded.clone()));
                it.check_size(encoded.len() + MESSAGE_OVERHEAD_BYTES)
            })
        })
    }

    /// An error dooms the transaction.
    pub fn acknowledge(
        &mut self,
        id: i64,
        deliveries: Result<impl IntoIterator<Item = P::Delivery>, Error>,
    ) -> Result<(), P::Failure> {
        self.change(id, |it| {
            it.acknowledged.extend(deliveries?);
            it.check_size(0)
        })
    }

    /// An [`Event::Committed`] follows, unless it fails at once. `token_of` gives a delivery's token,
    /// if it has one, and fails for one that is not held.
    pub fn commit(
        &mut self,
        link: &mut Link<P>,
        id: i64,
        token_of: impl Fn(&P::Delivery) -> Result<Option<Token>, Error>,
        promise: Promise<P>,
    ) {
        let mut transaction = match self.open.remove(&id) {
            None => return promise.end(Err(P::rolled_back(unknown().into()))),
            Some(Transaction { failure: Some(it), .. }) => {
                return promise.end(Err(P::rolled_back(it)));
            }
            Some(transaction) => transaction,
        };
        let mut request =
            CommitRequest { id: format!("{:032x}", fastrand::u128(..)), ..Default::default() };
        (request.protocol, request.client_id) = (P::NAME.into(), link.client_id.clone());
        for delivery in &transaction.acknowledged {
            match token_of(delivery) {
                Ok(token) => request.tokens.extend(token.map(|it| it.to_string())),
                Err(error) => return promise.end(Err(P::rolled_back(error.into()))),
            }
        }
        request.messages.extend(transaction.messages.extract_if(.., |it| !it.transient));
        self.committing.insert(id, transaction);
        let (access, is_empty) =
            (link.access.clone(), request.tokens.is_empty() && request.messages.is_empty());
        link.start(async move {
            let result = if is_empty { Ok(()) } else { jobs::commit::<P>(access, request).await };
            Event::Committed(id, result, promise)
        });
    }

    /// A commit has only persistent messages, so the others are sent once it has succeeded. Gives the
    /// deliveries that it has acknowledged, or would have.
    pub fn committed(
        &mut self,
        id: i64,
        has_succeeded: bool,
        sending: &mut Sending<P>,
        promise: &Promise<P>,
    ) -> BTreeSet<P::Delivery> {
        let Some(transaction) = self.committing.remove(&id) else { return BTreeSet::new() };
        if has_succeeded {
            transaction.messages.into_iter().for_each(|it| sending.send(it, promise.part()));
        }
        transaction.acknowledged
    }

    pub fn memory_bytes(&self) -> usize {
        self.open.len() * size_of::<Transaction<P>>()
    }
}
