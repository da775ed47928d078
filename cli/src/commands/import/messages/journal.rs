//! Remembers which messages are here while ActiveMQ may still have them too.
//!
//! Each batch is committed together with a record that names its messages, and the record is
//! removed once ActiveMQ has stored their acknowledgement. So a later run knows what one that was
//! killed had moved, however long ago that was. Idempotency keys would know only for `dedupWindow`.

use std::{collections::HashSet, time::Duration};

use ring::digest::{SHA256, digest};
use spanmq_api::v1;
use spanmq_client::{Client, Error, Event, Message, Reason, Subscription, internal::from_wire};
use spanmq_openwire::activemq::Handle;

/// A commit runs at the home of its first destination by name. This sorts last, so a batch is
/// checked against its own queue's limits, and does not wait in an outbox.
const QUEUE: &str = "queue:~import";
/// As many as one selector can name.
const REMOVED_AT_ONCE: usize = 100;
/// For a record that does not come, as when another import has removed it.
const WAIT_FOR_RECORD: Duration = Duration::from_secs(5);

/// Stands for a message in one queue. A record's body is a row of these.
pub type Digest = [u8; 16];
/// A record's correlation ID.
pub type RecordId = String;

pub fn digest_of(handle: &Handle) -> Digest {
    let whole = digest(&SHA256, format!("{}\0{}", handle.queue(), handle.unique_id()).as_bytes());
    std::array::from_fn(|at| whole.as_ref()[at])
}

/// What an earlier run has left, of this broker or of another.
struct OldRecord {
    id: RecordId,
    queue: String,
    digests: HashSet<Digest>,
    /// It names this broker's URL, or a message that this broker has shown.
    is_ours: bool,
}

pub struct Journal {
    client: Client,
    /// The URL of ActiveMQ.
    source: String,
    old: Vec<OldRecord>,
    /// Records that are no longer needed.
    spent: Vec<RecordId>,
}

impl Journal {
    pub async fn open(client: Client, source: &str) -> Result<Self, Error> {
        let (mut records, mut old) = (client.queue(QUEUE).browse(""), Vec::new());
        loop {
            let record = match records.next().await {
                Ok(Some(record)) => record,
                Err(error) if error.reason() != Reason::NotFound => return Err(error),
                _ => return Ok(Self { client, source: source.into(), old, spent: Vec::new() }),
            };
            let id = record.correlation_id().filter(|it| it.chars().all(char::is_alphanumeric));
            let origin = record.message_type().unwrap_or_default();
            if let Some((id, (address, queue))) = id.zip(origin.split_once(' ')) {
                let digests = record.body().as_chunks().0.iter().copied().collect();
                old.push(OldRecord {
                    id,
                    queue: queue.into(),
                    digests,
                    is_ours: address == source,
                });
            }
        }
    }

    /// Whether an earlier run has moved this message.
    pub fn has(&mut self, digest: &Digest) -> bool {
        let record = self.old.iter_mut().find(|record| record.digests.contains(digest));
        record.map(|record| record.is_ours = true).is_some()
    }

    /// Stores messages of one queue with their record, or nothing. Also gives how many were new.
    pub async fn commit(
        &self,
        queue: &str,
        messages: impl Iterator<Item = (&Digest, &v1::Message)>,
    ) -> Result<(Option<RecordId>, u64), Error> {
        let (mut transaction, mut body) = (self.client.transaction(), Vec::new());
        for (digest, message) in messages {
            transaction.publish(from_wire(message))?;
            body.extend(digest);
        }
        if body.is_empty() {
            return Ok((None, 0));
        }
        let id = format!("{:016x}", fastrand::u64(..));
        let origin = format!("{} {queue}", self.source);
        transaction.publish(Message::new(QUEUE, &body).correlation_id(&id).message_type(origin))?;
        let outcomes = transaction.commit_with_outcomes().await?;
        let new = outcomes.iter().rev().skip(1).filter(|it| !it.is_duplicate).count();
        Ok((Some(id), new as u64))
    }

    /// ActiveMQ no longer has this record's messages.
    pub fn spend(&mut self, record: Option<RecordId>) {
        self.spent.extend(record);
    }

    /// The same for the old records of queues that ActiveMQ has nothing more of.
    pub fn spend_old(&mut self, is_empty: impl Fn(&str) -> bool) {
        let spent = self.old.extract_if(.., |record| record.is_ours && is_empty(&record.queue));
        self.spent.extend(spent.map(|record| record.id));
    }

    /// Removes the spent records, if there are this many.
    pub async fn tidy(&mut self, at_least: usize) -> Result<(), Error> {
        if self.spent.len() < at_least {
            return Ok(());
        }
        for ids in std::mem::take(&mut self.spent).chunks(REMOVED_AT_ONCE) {
            let selector = format!("JMSCorrelationID IN ('{}')", ids.join("', '"));
            let subscription = Subscription::new(QUEUE).selector(selector);
            let mut consumer = self.client.subscribe(subscription).await?;
            for _ in ids {
                match consumer.receive_within(WAIT_FOR_RECORD).await? {
                    Some(Event::Message(record)) => drop(record.ack()),
                    _ => break,
                }
            }
            consumer.close().await?;
        }
        Ok(())
    }
}
