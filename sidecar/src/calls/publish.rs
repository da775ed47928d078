//! The unary `Publish`. Each call has a numbering producer to itself, so that it can be resent, and
//! so that one that is held back, refused or cancelled touches no other.

use std::{convert::Infallible, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use spanmq_api::{
    Error, Reason, unavailable,
    v1::{OpenProducer, PublishRequest, PublishResponse},
};
use spanmq_client::internal::{ProxyProducer, unique_id};
use tokio::time::{Instant, sleep};

use super::forward::{UnaryCall, no_answer};
use crate::{produce::check, upstream::Upstream};

/// What the list of clients calls these producers.
const NAME: &str = "Publish";
const IDLE_TIME: Duration = Duration::from_secs(60);

/// Producers between calls, the last used on top. They are used again so that a million calls do
/// not leave a million resend records. No more are idle than calls were open at once.
pub struct ProducerPool {
    idle: Mutex<Vec<(ProxyProducer, Instant)>>,
    /// Gives them all one partition, so that one call after another keeps its order.
    spread_key: String,
}

impl Default for ProducerPool {
    fn default() -> Self {
        Self { idle: Mutex::default(), spread_key: unique_id() }
    }
}

impl ProducerPool {
    fn take(&self) -> Option<ProxyProducer> {
        let mut idle = self.idle.lock();
        std::iter::from_fn(|| Some(idle.pop()?.0)).find(|it| it.ended().now_or_never().is_none())
    }

    pub async fn close_idle(&self) -> Infallible {
        loop {
            sleep(IDLE_TIME).await;
            self.idle.lock().retain(|(_, since)| since.elapsed() < IDLE_TIME);
        }
    }
}

pub async fn publish(
    call: &UnaryCall<'_>,
    pool: &ProducerPool,
    request: PublishRequest,
) -> Result<PublishResponse, Error> {
    let (message, Upstream { connection, pod, .. }) =
        (request.message.unwrap_or_default(), call.upstream);
    let silence = || no_answer(connection.last_failure());
    check(&message, &message.destination.parse()?)?;
    let producer = match pool.take() {
        Some(producer) => producer,
        None => {
            let (name, spread_key) = (NAME.into(), pool.spread_key.clone());
            let labels =
                OpenProducer { name, pod: pod.to_string(), spread_key, ..Default::default() };
            let opened = call.in_time(ProxyProducer::open(connection.clone(), labels)).await;
            opened.ok_or_else(|| Error::new(Reason::TimedOut, silence()))??.0
        }
    };
    // A producer that refuses is dropped, since its limit on bodies may be out of date.
    let receipt =
        producer.try_send(&message)?.ok_or_else(|| unavailable("the producer has no room"))?;
    drop(message);
    let outcome = call.in_time(receipt.outcome()).await.ok_or_else(|| {
        let message = format!("the message may or may not have been published: {}", silence());
        Error::new(Reason::OutcomeUnknown, message)
    })?;
    pool.idle.lock().push((producer, Instant::now()));
    outcome.map(|it| PublishResponse { id: it.id.to_string(), duplicate: it.is_duplicate })
}
