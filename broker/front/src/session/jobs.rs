//! What takes a connection several calls: a browse, a commit, and removing subscriptions.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use spanmq_api::{
    Error, Reason,
    budget::{Holder, Reserved},
    unavailable,
    v1::{
        BrowseQueueRequest, CommitRequest, ConsumeRequest, ConsumeResponse, DeleteQueueRequest,
        Drained, ListQueuesRequest, Queue, Subscribe, Subscribed,
    },
};
use tokio::time::{Instant, sleep};

use super::{
    link::{Access, notice},
    protocol::Protocol,
};
use crate::{
    backend::{Messages, Outgoing},
    call::{Call, Reply},
};

/// For how long a commit is repeated while its outcome is unknown.
const COMMIT_WITHIN: Duration = Duration::from_mins(10);
const REPEAT_AFTER: Duration = Duration::from_millis(200);

fn mismatched() -> Error {
    unavailable("the broker answered another question")
}

/// Reads a queue as a stream that pulls would. It is `drained` at the end of the queue.
pub fn browse(access: Access, requests: Messages<Reserved<ConsumeRequest>>) -> Messages<Outgoing> {
    let browser = Browser { access, requests, next: None, wanted: 0, is_at_end: false };
    stream::try_unfold(browser, async |mut browser| {
        Ok(browser.next().await?.map(|it| (it, browser)))
    })
    .boxed()
}

struct Browser {
    access: Access,
    requests: Messages<Reserved<ConsumeRequest>>,
    next: Option<BrowseQueueRequest>,
    wanted: u32,
    is_at_end: bool,
}

impl Browser {
    async fn next(&mut self) -> Result<Option<Outgoing>, Error> {
        if std::mem::take(&mut self.is_at_end) {
            self.wanted = 0;
            return Ok(Some(notice(ConsumeResponse {
                drained: Some(Drained::default()),
                ..Default::default()
            })));
        }
        while self.wanted == 0 || self.next.is_none() {
            let request = self.requests.try_next().await?.map(|it| it.value);
            let Some(request) = request.filter(|it| it.quit.is_none()) else { return Ok(None) };
            self.wanted = request.pull.map_or(self.wanted, |pull| pull.count);
            if let Some(Subscribe { destination, durable, selector, .. }) = request.subscribe {
                let first =
                    BrowseQueueRequest { destination, durable, selector, ..Default::default() };
                // So that a refusal comes when the browser is made.
                self.read(BrowseQueueRequest {
                    max_messages: 1,
                    selector: String::new(),
                    ..first.clone()
                })
                .await?;
                self.next = Some(first);
                return Ok(Some(notice(ConsumeResponse {
                    subscribed: Some(Subscribed::default()),
                    ..Default::default()
                })));
            }
        }
        let request = self.next.take().unwrap_or_default();
        let (response, cursor) =
            self.read(BrowseQueueRequest { max_messages: self.wanted, ..request.clone() }).await?;
        self.wanted = self.wanted.saturating_sub(response.deliveries.len() as u32);
        (self.next, self.is_at_end) =
            ((cursor != 0).then_some(BrowseQueueRequest { cursor, ..request }), cursor == 0);
        let memory =
            self.access.port.budget.charge(Holder::Deliveries, None, response.encoded_len());
        Ok(Some(Outgoing { memory: Some(memory), ..notice(response) }))
    }

    /// A page, and the cursor of the next.
    async fn read(&mut self, request: BrowseQueueRequest) -> Result<(ConsumeResponse, u64), Error> {
        match self.access.call(Call::BrowseQueue(request)).await {
            Ok(Reply::BrowseQueue(page)) => Ok((
                ConsumeResponse { deliveries: page.messages, ..Default::default() },
                page.cursor,
            )),
            Ok(_) => Err(mismatched()),
            Err(error) if error.reason() == Reason::NotFound => Ok(Default::default()),
            Err(error) => Err(error),
        }
    }
}

/// Repeats a commit until its home has decided it.
pub async fn commit<P: Protocol>(access: Access, request: CommitRequest) -> Result<(), P::Failure> {
    let deadline = Instant::now() + COMMIT_WITHIN;
    loop {
        let Err(error) = access.call(Call::Commit(request.clone())).await else { return Ok(()) };
        if !matches!(
            error.reason(),
            Reason::Unavailable | Reason::OutcomeUnknown | Reason::TimedOut
        ) {
            return Err(P::rolled_back(error.into()));
        }
        if Instant::now() > deadline
            || access.caller.bearer.as_ref().is_some_and(|it| it.has_expired())
        {
            let message = format!("the transaction may or may not have been committed: {error}");
            return Err(Error::new(Reason::OutcomeUnknown, message).into());
        }
        sleep(REPEAT_AFTER).await;
    }
}

/// One that is not there counts as deleted.
pub async fn delete(access: &Access, destination: String, durable: String) -> Result<(), Error> {
    match access.call(Call::DeleteQueue(DeleteQueueRequest { destination, durable })).await {
        Err(error) if error.reason() != Reason::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// The caller's durable subscriptions of a name. If one `must_exist`, it fails unless it finds one.
pub async fn subscriptions(
    access: &Access,
    name: &str,
    must_exist: bool,
) -> Result<Vec<Queue>, Error> {
    let request = ListQueuesRequest { own_durable: name.into(), ..Default::default() };
    let Reply::ListQueues(listed) = access.call(Call::ListQueues(request)).await? else {
        return Err(mismatched());
    };
    if must_exist && listed.queues.is_empty() {
        return Err(match listed.unreachable.first() {
            Some(broker) => unavailable(format!(
                "broker {broker}, which may have the subscription, does not answer"
            )),
            None => {
                Error::new(Reason::NotFound, format!("there is no durable subscription {name:?}"))
            }
        });
    }
    Ok(listed.queues)
}

/// Deletes the caller's durable subscriptions of a name, but for those that `kept` has, with their
/// patterns and selectors. Keeping none, it fails unless it finds one.
pub async fn unsubscribe(access: Access, name: String, kept: Vec<Subscribe>) -> Result<(), Error> {
    for queue in subscriptions(&access, &name, kept.is_empty()).await? {
        if !kept
            .iter()
            .any(|it| it.destination == queue.name && it.selector.trim() == queue.selector)
        {
            delete(&access, queue.name, queue.durable).await?;
        }
    }
    Ok(())
}
