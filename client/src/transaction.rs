//! Acknowledging and publishing as one step.

use std::{
    fmt, mem,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::{
    Destination,
    checks::invalid,
    limits::{MAX_TRANSACTION_BYTES, MAX_TRANSACTION_OPERATIONS},
    packed,
    v1::{self, CommitRequest, CommitResponse},
};

use crate::{
    Consumer, Delivery, Error, Event, Message, MessageId, Published, Reason, Subscription,
    connection::Connection,
    grpc::{broker, from_status},
    unique_id::unique_id,
};

/// Makes this process's commits count as one producer of a partitioned queue.
static SPREAD_KEY: LazyLock<String> = LazyLock::new(unique_id);

/// Acknowledgements and messages that take effect together or not at all. They are kept here
/// until [`commit`](Self::commit). After a commit or a rollback it is empty, and can be used again.
///
/// Dropping it rolls it back.
pub struct Transaction {
    connection: Arc<Connection>,
    /// Has an ID from the first commit until its outcome is known.
    request: CommitRequest,
    deliveries: Vec<Delivery>,
    bytes: usize,
}

impl Transaction {
    pub(crate) fn new(connection: Arc<Connection>) -> Self {
        Self { connection, request: CommitRequest::default(), deliveries: Vec::new(), bytes: 0 }
    }

    /// Adds the acknowledgement of a delivery from a queue or durable subscription. Its consumer
    /// must stay open until the commit. To take several messages of one key, a
    /// consumer needs [`Subscription::settles_together`].
    pub fn ack(&mut self, delivery: &Delivery) -> Result<(), Error> {
        let token = delivery.stored_token().ok_or_else(not_stored)?;
        self.check_room(0)?;
        self.request.tokens.push(token.to_string());
        self.deliveries.push(delivery.clone());
        Ok(())
    }

    /// Adds a persistent message, for any destination.
    pub fn publish(&mut self, message: Message<'_>) -> Result<(), Error> {
        let destination = Destination::for_publishing(&message.destination)?.to_string();
        if message.transient {
            return Err(invalid("a transaction's messages cannot be transient"));
        }
        let properties = *message.properties.unwrap_or_default();
        packed::check_properties(&properties)?;
        let bytes = properties.encoded_len() + message.body.len() + destination.len();
        self.check_room(bytes)?;
        self.bytes += bytes;
        self.request.messages.push(v1::Message {
            destination,
            body: Bytes::copy_from_slice(message.body),
            headers: properties.headers,
            transient: false,
            options: properties.options,
        });
        Ok(())
    }

    /// Commits, and gives the IDs of the messages. It asks again across reconnects, under one ID,
    /// so the effect happens once.
    ///
    /// If the client's timeout passes first, it fails with [`Reason::OutcomeUnknown`] and the
    /// transaction stays as it is, as it does when this call is cancelled. Call it again, within
    /// an hour, to learn the outcome. After any other error, it has been rolled back.
    pub async fn commit(&mut self) -> Result<Vec<MessageId>, Error> {
        Ok(self.commit_with_outcomes().await?.iter().map(|published| published.id).collect())
    }

    /// As [`commit`](Self::commit), and also says of each message whether it was a duplicate.
    pub async fn commit_with_outcomes(&mut self) -> Result<Vec<Published>, Error> {
        if self.operations() == 0 {
            return Ok(Vec::new());
        }
        if self.request.id.is_empty() {
            (self.request.id, self.request.spread_key) = (unique_id(), SPREAD_KEY.clone());
        }
        let attempt = |channel| {
            let request = self.request.clone();
            async {
                broker(channel).commit(request).await.map_err(from_status).map_err(|error| {
                    match error.reason() {
                        Reason::OutcomeUnknown => Error::new(Reason::Unavailable, error.message()),
                        _ => error,
                    }
                })
            }
        };
        match self.connection.attempt_in_time(attempt).await {
            Ok((response, _)) => {
                self.reset().iter().for_each(Delivery::mark_settled);
                let CommitResponse { ids, duplicates } = response.into_inner();
                let published = |(index, id): (usize, &String)| {
                    let is_duplicate = duplicates.get(index) == Some(&true);
                    Some(Published { id: MessageId::parse(id)?, is_duplicate })
                };
                Ok(ids.iter().enumerate().filter_map(published).collect())
            }
            Err(error) if error.reason() == Reason::TimedOut => {
                let message = format!("the commit may or may not have happened: {error}");
                Err(Error::new(Reason::OutcomeUnknown, message))
            }
            Err(error) => {
                self.rollback();
                Err(error)
            }
        }
    }

    /// Drops the messages and nacks the deliveries, which come again after their backoff. It does
    /// not undo a commit whose outcome is unknown.
    pub fn rollback(&mut self) {
        for delivery in self.reset() {
            delivery.nack();
        }
    }

    fn reset(&mut self) -> Vec<Delivery> {
        (self.request, self.bytes) = Default::default();
        mem::take(&mut self.deliveries)
    }

    fn operations(&self) -> usize {
        self.request.tokens.len() + self.request.messages.len()
    }

    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        if !self.request.id.is_empty() {
            return Err(invalid("the last commit's outcome is unknown; commit again or roll back"));
        }
        if self.operations() >= MAX_TRANSACTION_OPERATIONS
            || self.bytes + bytes > MAX_TRANSACTION_BYTES
        {
            let message = format!(
                "a transaction has at most {MAX_TRANSACTION_OPERATIONS} operations and \
                 {MAX_TRANSACTION_BYTES} bytes"
            );
            return Err(Error::new(Reason::TransactionTooLarge, message));
        }
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.rollback();
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("operations", &self.operations()).finish()
    }
}

/// A consumer of a queue or durable subscription whose every delivery joins a [`Transaction`], as
/// in a transacted JMS session. Its prefetch is 0 unless the subscription sets one.
#[derive(Debug)]
pub struct TransactedConsumer {
    /// First, so that it rolls back before the consumer closes.
    transaction: Transaction,
    consumer: Consumer,
    prefetch: u32,
}

impl TransactedConsumer {
    pub(crate) async fn open(
        connection: Arc<Connection>,
        subscription: Subscription,
    ) -> Result<Self, Error> {
        let prefetch = subscription.0.prefetch();
        let subscription = subscription.prefetch(prefetch).settles_together(true);
        let consumer = Consumer::open(connection.clone(), subscription).await?;
        if !consumer.is_stored() {
            return Err(not_stored());
        }
        Ok(Self { transaction: Transaction::new(connection), consumer, prefetch })
    }

    /// As [`Consumer::receive`]. Where the transaction already has as many deliveries as the
    /// prefetch allows, it fails with [`Reason::LimitReached`] instead of waiting for ever.
    pub async fn receive(&mut self) -> Result<Delivery, Error> {
        loop {
            self.check_room()?;
            let event = self.consumer.receive().await?;
            if let Some(delivery) = self.join(Some(event))? {
                return Ok(delivery);
            }
        }
    }

    /// As [`Consumer::receive_within`].
    pub async fn receive_within(&mut self, wait: Duration) -> Result<Option<Delivery>, Error> {
        self.check_room()?;
        let event = self.consumer.receive_within(wait).await?;
        self.join(event)
    }

    /// As [`Consumer::try_receive`].
    pub async fn try_receive(&mut self) -> Result<Option<Delivery>, Error> {
        self.check_room()?;
        let event = self.consumer.try_receive().await?;
        self.join(event)
    }

    /// As [`Transaction::publish`].
    pub fn publish(&mut self, message: Message<'_>) -> Result<(), Error> {
        self.transaction.publish(message)
    }

    /// As [`Transaction::commit`], acknowledging all that was received since the last one.
    pub async fn commit(&mut self) -> Result<Vec<MessageId>, Error> {
        self.transaction.commit().await
    }

    /// As [`Transaction::commit_with_outcomes`].
    pub async fn commit_with_outcomes(&mut self) -> Result<Vec<Published>, Error> {
        self.transaction.commit_with_outcomes().await
    }

    /// As [`Transaction::rollback`].
    pub fn rollback(&mut self) {
        self.transaction.rollback();
    }

    /// Rolls back what is not committed, and closes the consumer.
    pub async fn close(mut self) -> Result<(), Error> {
        self.transaction.rollback();
        self.consumer.close().await
    }

    fn check_room(&self) -> Result<(), Error> {
        let prefetch = self.prefetch as usize;
        if prefetch > 0 && self.transaction.deliveries.len() >= prefetch {
            let message = format!("the transaction has all {prefetch} deliveries of the prefetch");
            return Err(Error::new(Reason::LimitReached, message));
        }
        self.transaction.check_room(0)
    }

    fn join(&mut self, event: Option<Event>) -> Result<Option<Delivery>, Error> {
        let Some(Event::Message(delivery)) = event else { return Ok(None) };
        self.transaction.ack(&delivery)?;
        Ok(Some(delivery))
    }
}

fn not_stored() -> Error {
    invalid("a transaction acknowledges only from a queue or a durable subscription")
}
