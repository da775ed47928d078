//! The unary `Publish`. Each call has a numbering producer to itself, so that it can be resent, and
//! so that one that is held back, refused or cancelled touches no other.

use std::{convert::Infallible, sync::Mutex, time::Duration};

use futures::FutureExt;
use spanmq_api::{
    Error, Reason,
    v1::{Message, OpenProducer, PublishResponse},
};
use spanmq_client::internal::Proxy;
use tokio::time::{Instant, sleep};

use super::{
    calls::{Call, no_answer},
    lock,
    produce::check,
};

/// What the list of clients calls these producers.
const NAME: &str = "Publish";
const IDLE_TIME: Duration = Duration::from_secs(60);

/// Producers between calls, the last used on top. They are used again so that a million calls do
/// not leave a million resend records. No more are idle than calls were open at once.
#[derive(Default)]
pub struct Pool(Mutex<Vec<(Proxy, Instant)>>);

impl Pool {
    fn take(&self) -> Option<Proxy> {
        let mut idle = lock(&self.0);
        std::iter::from_fn(|| Some(idle.pop()?.0)).find(|it| it.ended().now_or_never().is_none())
    }

    pub async fn close_idle(&self) -> Infallible {
        loop {
            sleep(IDLE_TIME).await;
            lock(&self.0).retain(|(_, since)| since.elapsed() < IDLE_TIME);
        }
    }
}

impl Call {
    pub async fn publish(&self, message: Message) -> Result<PublishResponse, Error> {
        check(&message, &message.destination.parse()?)?;
        let producer = match self.shared.pool.take() {
            Some(producer) => producer,
            None => self.new_producer().await?,
        };
        let outcome = match producer.try_send(&message) {
            Ok(Some(receipt)) => self.in_time(receipt.outcome()).await.ok_or_else(|| {
                let cause = no_answer(self.shared.upstream.last_failure());
                let message = format!("the message may or may not have been published: {cause}");
                Error::new(Reason::OutcomeUnknown, message)
            })?,
            Ok(None) => return Err(Error::new(Reason::Unavailable, "the producer has no room")),
            // Its limit on bodies may be out of date, so the next call gets another.
            Err(error) => return Err(error),
        };
        lock(&self.shared.pool.0).push((producer, Instant::now()));
        outcome.map(|it| PublishResponse { id: it.id.to_string(), duplicate: it.is_duplicate })
    }

    async fn new_producer(&self) -> Result<Proxy, Error> {
        let (name, pod) = (NAME.to_owned(), self.shared.pod.clone());
        let opening =
            self.shared.upstream.producer(OpenProducer { name, pod, ..Default::default() });
        let late = || Error::new(Reason::TimedOut, no_answer(self.shared.upstream.last_failure()));
        Ok(self.in_time(opening).await.ok_or_else(late)??.0)
    }
}
