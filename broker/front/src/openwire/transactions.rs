//! Local transactions. Their sends and acknowledgements are kept here, and become one commit.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::{
    Error, Reason,
    budget::{Holder, Reservation, new_user},
    checks::invalid,
    limits::{MAX_TRANSACTION_BYTES, MAX_TRANSACTION_OPERATIONS},
    v1::{CommitRequest, Message, OpenProducer},
};

use super::{
    client::Client,
    codec::ConsumerKey,
    consumers::Consumers,
    exception::Exception,
    jobs,
    link::{Event, Link},
    promise::Promise,
    sending::{MESSAGE_OVERHEAD_BYTES, Sending},
};

/// On one connection. Each session has one at a time.
const MAX_OPEN: usize = 10_000;

struct Transaction {
    messages: Vec<Message>,
    acknowledged: BTreeSet<(ConsumerKey, i64)>,
    /// Its sends are not awaited, so its commit reports the first that was refused.
    failure: Option<Exception>,
    memory: Reservation,
}

#[derive(Default)]
pub struct Transactions {
    open: BTreeMap<i64, Transaction>,
    committing: BTreeMap<i64, Transaction>,
}

fn unknown() -> Exception {
    Exception::from(invalid("the transaction has not begun on this connection")).rolled_back()
}

fn taken_back() -> Exception {
    let message = "a message that it acknowledges is no longer this consumer's";
    Exception::from(Error::new(Reason::StaleToken, message)).rolled_back()
}

impl Transaction {
    fn fail(&mut self, failure: Exception) {
        self.failure.get_or_insert(failure);
        (self.messages, self.acknowledged) = Default::default();
        self.memory.resize(0);
    }

    fn check_size(&mut self, more_bytes: usize) -> Result<(), Exception> {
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

impl Transactions {
    pub fn begin(&mut self, link: &Link, id: i64) -> Result<(), Exception> {
        if self.open.len() + self.committing.len() >= MAX_OPEN {
            let message = format!("this connection has its limit of {MAX_OPEN} transactions");
            return Err(Error::new(Reason::LimitReached, message).into());
        }
        let memory = link.access.port.budget.charge(Holder::Publishing, Some(new_user()), 0);
        let (messages, acknowledged, failure) = Default::default();
        self.open.entry(id).or_insert(Transaction { messages, acknowledged, failure, memory });
        Ok(())
    }

    pub fn roll_back(&mut self, id: i64) {
        self.open.remove(&id);
    }

    /// Makes a change, and dooms the transaction if that fails.
    fn change(
        &mut self,
        id: i64,
        change: impl FnOnce(&mut Transaction) -> Result<(), Exception>,
    ) -> Result<(), Exception> {
        let transaction = self.open.get_mut(&id).ok_or_else(unknown)?;
        let result = transaction.failure.clone().map_or_else(|| change(transaction), Err);
        result.inspect_err(|failure| transaction.fail(failure.clone()))
    }

    pub fn send(
        &mut self,
        id: i64,
        messages: Result<Vec<Message>, Exception>,
    ) -> Result<(), Exception> {
        self.change(id, |it| {
            messages?.into_iter().try_for_each(|message| {
                // A copy, so that a small message does not keep the buffer that it came in.
                let encoded = Bytes::from(message.encode_to_vec());
                it.messages.extend(Message::decode(encoded.clone()));
                it.check_size(encoded.len() + MESSAGE_OVERHEAD_BYTES)
            })
        })
    }

    /// `is_whole` is false if the ack names messages that the consumer does not hold.
    pub fn acknowledge(
        &mut self,
        id: i64,
        consumer: ConsumerKey,
        (dispatches, is_whole): (Vec<i64>, bool),
    ) {
        let _ = self.change(id, |it| {
            it.acknowledged.extend(dispatches.into_iter().map(|dispatch| (consumer, dispatch)));
            if is_whole { it.check_size(0) } else { Err(taken_back()) }
        });
    }

    /// An [`Event::Committed`] follows, unless it fails at once.
    pub fn commit(
        &mut self,
        link: &mut Link,
        (client, consumers): (&Client, &Consumers),
        id: i64,
        promise: Promise,
    ) {
        let mut transaction = match self.open.remove(&id) {
            None => return promise.end(Err(unknown())),
            Some(Transaction { failure: Some(it), .. }) => {
                return promise.end(Err(it.rolled_back()));
            }
            Some(transaction) => transaction,
        };
        let mut request =
            CommitRequest { id: format!("{:032x}", fastrand::u128(..)), ..Default::default() };
        let OpenProducer { protocol, client_id, .. } = client.producer();
        (request.protocol, request.client_id) = (protocol, client_id);
        for (key, dispatch) in &transaction.acknowledged {
            match consumers.by_key.get(key).and_then(|it| it.held.get(*dispatch)) {
                Some(held) if !held.is_revoked => {
                    request.tokens.extend(held.token.map(|it| it.to_string()))
                }
                _ => return promise.end(Err(taken_back())),
            }
        }
        request.messages.extend(transaction.messages.extract_if(.., |it| !it.transient));
        self.committing.insert(id, transaction);
        let (access, is_empty) =
            (link.access.clone(), request.tokens.is_empty() && request.messages.is_empty());
        link.start(async move {
            let result = if is_empty { Ok(()) } else { jobs::commit(access, request).await };
            Event::Committed(id, result, promise)
        });
    }

    /// A commit has only persistent messages, so the others are sent once it has succeeded. The
    /// client delivers again by itself what a failed one has acknowledged.
    pub fn committed(
        &mut self,
        id: i64,
        has_succeeded: bool,
        (consumers, sending): (&mut Consumers, &mut Sending),
        promise: &Promise,
    ) {
        let Some(transaction) = self.committing.remove(&id).filter(|_| has_succeeded) else {
            return;
        };
        transaction
            .acknowledged
            .into_iter()
            .for_each(|(key, dispatch)| consumers.finish(key, dispatch, None));
        transaction.messages.into_iter().for_each(|message| sending.send(message, promise.part()));
    }

    pub fn memory_bytes(&self) -> usize {
        self.open.len() * size_of::<Transaction>()
    }
}
