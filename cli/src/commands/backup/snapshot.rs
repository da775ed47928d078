//! One attempt to read every broker's share of a backup, from snapshots that fit together.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use spanmq_api::{
    Error, Reason,
    v1::{BackUpRequest, BackUpResponse, BackUpStep},
};
use spanmq_client::{Client, internal::ask};

use super::file::Kind;
use crate::{failure::Failure, output::note};

/// Well under a connection's limit of `Admin` calls.
const CALLS_AT_ONCE: usize = 32;
/// Well under the time for which a broker keeps a snapshot that is not being read.
const RENEW_EVERY: Duration = Duration::from_secs(60);
const RELEASE_WITHIN: Duration = Duration::from_secs(2);

/// Why an attempt ended early.
pub enum Interruption {
    /// Something changed under the attempt, and another may well succeed.
    Transient(String),
    Failure(Failure),
}

impl From<Failure> for Interruption {
    fn from(failure: Failure) -> Self {
        Self::Failure(failure)
    }
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        match error.reason() {
            Reason::NotFound => Self::Transient(error.message().to_owned()),
            _ => Self::Failure(error.into()),
        }
    }
}

pub struct SnapshotReader<'a> {
    client: &'a Client,
    /// The brokers that have yet to be read to their end.
    brokers: &'a [String],
    /// The snapshot's ID. Empty if a broker is too old to take one.
    snapshot: String,
    generation: Option<u64>,
}

impl<'a> SnapshotReader<'a> {
    pub fn new(client: &'a Client, brokers: &'a [String], snapshot: String) -> Self {
        Self { client, brokers, snapshot, generation: None }
    }

    pub async fn read(
        &mut self,
        mut take: impl FnMut(Kind, &BackUpResponse) -> Result<(), Failure>,
    ) -> Result<(), Interruption> {
        let begun = self.send_to_all(BackUpStep::Begin).await?;
        if begun.iter().all(|response| response.from_snapshot) {
            let sealed = self.send_to_all(BackUpStep::Seal).await?;
            begun.iter().chain(&sealed).try_for_each(|response| self.check(response))?;
        } else {
            self.release().await;
            self.snapshot.clear();
            note(
                "warning: a broker is too old to take a snapshot, so this backup can miss a \
                 message that passes from one queue to another meanwhile",
            );
        }
        let mut renewed = Instant::now();
        // Outboxes first: with no snapshot, what leaves one meanwhile is then found in its queue.
        for kind in [Kind::OutboxPart, Kind::QueuePart] {
            for broker in self.brokers {
                let outboxes = kind == Kind::OutboxPart;
                let mut request =
                    BackUpRequest { outboxes, ..self.request(broker, BackUpStep::Read) };
                loop {
                    if renewed.elapsed() > RENEW_EVERY {
                        self.send_to_all(BackUpStep::Seal).await?;
                        renewed = Instant::now();
                    }
                    let response = self.send(request.clone()).await?;
                    self.check(&response)?;
                    take(kind, &response)?;
                    request.cursor = response.cursor;
                    if request.cursor.is_empty() {
                        break;
                    }
                }
                if !outboxes {
                    self.release_at(&self.brokers[..1]).await;
                    self.brokers = &self.brokers[1..];
                }
            }
        }
        Ok(())
    }

    /// Lets go of the snapshots that are left. A broker that misses this drops its own in time.
    pub async fn release(&self) {
        self.release_at(self.brokers).await;
    }

    async fn release_at(&self, brokers: &[String]) {
        let released = self.send_to(brokers, BackUpStep::Release).count();
        _ = tokio::time::timeout(RELEASE_WITHIN, released).await;
    }

    fn check(&mut self, response: &BackUpResponse) -> Result<(), Interruption> {
        let why = if *self.generation.get_or_insert(response.generation) != response.generation {
            "a home moved"
        } else if response.from_snapshot == self.snapshot.is_empty() {
            "an older broker took over"
        } else {
            return Ok(());
        };
        Err(Interruption::Transient(why.into()))
    }

    async fn send_to_all(&self, step: BackUpStep) -> Result<Vec<BackUpResponse>, Error> {
        self.send_to(self.brokers, step).try_collect().await
    }

    fn send_to(
        &self,
        brokers: &[String],
        step: BackUpStep,
    ) -> impl futures::Stream<Item = Result<BackUpResponse, Error>> {
        let brokers = brokers.iter().filter(|_| !self.snapshot.is_empty());
        let calls = brokers.map(move |broker| self.send(self.request(broker, step)));
        stream::iter(calls).buffer_unordered(CALLS_AT_ONCE)
    }

    fn request(&self, broker: &str, step: BackUpStep) -> BackUpRequest {
        let (broker, snapshot) = (broker.to_owned(), self.snapshot.clone());
        BackUpRequest { broker, snapshot, step: step.into(), ..Default::default() }
    }

    async fn send(&self, request: BackUpRequest) -> Result<BackUpResponse, Error> {
        ask(self.client, async |mut admin| admin.back_up(request.clone()).await).await
    }
}
