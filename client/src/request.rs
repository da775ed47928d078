//! Request and reply.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Consumer, Delivery, Error, Event, Message, Producer, Reason, Subscription,
    connection::Connection, unique_id::unique_id,
};

/// A client's reply address, and the producer of its requests.
#[derive(Debug)]
pub(crate) struct Requester {
    address: String,
    producer: Producer,
    waiting: Arc<Mutex<Waiting>>,
    _listener: AbortOnDropHandle<()>,
}

#[derive(Debug, Default)]
struct Waiting {
    by_correlation_id: HashMap<String, oneshot::Sender<Delivery>>,
    requests_made: u64,
    ended: Option<Error>,
}

impl Waiting {
    /// A reply with no correlation ID is unambiguous only while there has been one request.
    fn take(&mut self, correlation_id: Option<String>) -> Option<oneshot::Sender<Delivery>> {
        let only = || self.by_correlation_id.keys().next().filter(|_| self.requests_made == 1);
        let id = correlation_id.or_else(|| only().cloned())?;
        self.by_correlation_id.remove(&id)
    }
}

/// Forgets a request, however its call ends.
struct RequestGuard<'a>(&'a Mutex<Waiting>, String);

impl Drop for RequestGuard<'_> {
    fn drop(&mut self) {
        self.0.lock().by_correlation_id.remove(&self.1);
    }
}

impl Requester {
    pub async fn open(connection: &Arc<Connection>) -> Result<Self, Error> {
        let address = format!("topic:reply.{}", unique_id());
        let mut subscription = Subscription::new(&address);
        subscription.0.ignores_repeats = true;
        let (replies, producer) = tokio::try_join!(
            Consumer::open(connection.clone(), subscription),
            Producer::open(connection.clone()),
        )?;
        let waiting = Arc::<Mutex<Waiting>>::default();
        let listener = AbortOnDropHandle::new(tokio::spawn(listen(replies, waiting.clone())));
        Ok(Self { address, producer, waiting, _listener: listener })
    }

    pub async fn request(&self, message: Message<'_>) -> Result<Delivery, Error> {
        let guard = RequestGuard(&self.waiting, unique_id());
        let (sender, mut reply) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            if let Some(error) = &waiting.ended {
                return Err(error.clone());
            }
            waiting.requests_made += 1;
            waiting.by_correlation_id.insert(guard.1.clone(), sender);
        }
        let message = message.reply_to(&self.address).correlation_id(&guard.1);
        let receipt = self.producer.send(message).await?;
        // A reply proves that the request was published, whatever becomes of its receipt.
        let reply = tokio::select! {
            reply = &mut reply => reply,
            outcome = receipt => match outcome {
                Err(error) if error.reason() != Reason::OutcomeUnknown => return Err(error),
                _ => reply.await,
            },
        };
        reply.map_err(|_| {
            let stopped = || Error::new(Reason::Quit, "the client's runtime has stopped");
            self.waiting.lock().ended.clone().unwrap_or_else(stopped)
        })
    }
}

/// A reply that nobody waits for is late, or a second one.
async fn listen(mut replies: Consumer, waiting: Arc<Mutex<Waiting>>) {
    loop {
        match replies.receive().await {
            Ok(Event::Message(reply)) => {
                if let Some(caller) = waiting.lock().take(reply.correlation_id()) {
                    let _ = caller.send(reply);
                }
            }
            Ok(Event::Gap(gap)) => tracing::debug!(gap.detail, "a gap among the replies"),
            Err(error) => {
                *waiting.lock() = Waiting { ended: Some(error), ..Waiting::default() };
                return;
            }
        }
    }
}
