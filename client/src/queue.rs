//! Looking into queues and durable subscriptions, and emptying them.

use std::{error::Error as _, sync::Arc, vec};

use spanmq_api::v1::{
    self, BrowseQueueRequest, DeleteQueueRequest, ListQueuesRequest, PurgeQueueRequest,
    RedriveQueueRequest, admin_client::AdminClient,
};
use tonic::{Request, Response, Status};

use crate::{
    Delivery, Error, Reason,
    connection::Connection,
    credentials::Channel,
    grpc::{admin, from_status},
};

const PAGE_MESSAGES: u32 = 1000;

/// What [`Client::queues`](crate::Client::queues) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueList {
    /// Queues and durable subscriptions, by name.
    pub queues: Vec<QueueInfo>,
    /// Messages on their way to another home. `name` is where they go, `home` where they wait.
    pub outboxes: Vec<QueueInfo>,
    /// Brokers that did not answer, and whose queues are missing.
    pub unreachable: Vec<String>,
    /// Brokers whose store is lost, and whose queues are missing. See `spanmq forget`.
    pub lost: Vec<String>,
    /// How many were left out, by brokers of a release that does not list in pages.
    pub omitted: u64,
}

/// One queue or durable subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The queue, or the topic pattern of a durable subscription.
    pub name: String,
    /// The name of a durable subscription.
    pub durable: Option<String>,
    /// The selector of a durable subscription.
    pub selector: Option<String>,
    /// The broker that stores it.
    pub home: String,
    /// Messages that wait, delayed ones included. Leaves out `inflight`.
    pub depth: u64,
    /// Delivered and not yet settled.
    pub inflight: u64,
    /// Attached consumers.
    pub consumers: u64,
    /// What counts toward `maxBytes`.
    pub bytes: u64,
    /// Its `maxBytes`, if it has one.
    pub max_bytes: Option<u64>,
}

/// What a redrive did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Redrive {
    /// How many dead letters went back.
    pub redriven: u64,
    /// Those that were chosen and stay, by cause.
    pub kept: Vec<Kept>,
}

/// Dead letters that a redrive could not send back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kept {
    /// How many.
    pub count: u64,
    /// Such as [`Reason::NotFound`], for a durable subscription that has been deleted.
    pub cause: Error,
}

pub(crate) async fn list(connection: &Connection, pattern: &str) -> Result<QueueList, Error> {
    let request = |page_token| ListQueuesRequest {
        destination: pattern.to_owned(),
        page_token,
        ..Default::default()
    };
    let call = |mut admin: Admin, request| async move { admin.list_queues(request).await };
    let mut listed = ask(connection, request(String::new()), call).await?;
    while !listed.next_page_token.is_empty() {
        let page = ask(connection, request(listed.next_page_token), call).await?;
        listed.queues.extend(page.queues);
        listed.outboxes.extend(page.outboxes);
        for (all, some) in
            [(&mut listed.unreachable, page.unreachable), (&mut listed.lost, page.lost)]
        {
            all.extend(some);
            all.sort();
            all.dedup();
        }
        (listed.next_page_token, listed.omitted) = (page.next_page_token, page.omitted);
    }
    let info = |queue: v1::Queue| QueueInfo {
        name: queue.name,
        durable: Some(queue.durable).filter(|name| !name.is_empty()),
        selector: Some(queue.selector).filter(|text| !text.is_empty()),
        home: queue.home,
        depth: queue.depth,
        inflight: queue.inflight,
        consumers: queue.consumers,
        bytes: queue.bytes,
        max_bytes: queue.max_bytes,
    };
    Ok(QueueList {
        queues: listed.queues.into_iter().map(info).collect(),
        outboxes: listed.outboxes.into_iter().map(info).collect(),
        unreachable: listed.unreachable,
        lost: listed.lost,
        omitted: listed.omitted,
    })
}

/// Names a queue or durable subscription, to administer. Calls on one that does not exist fail
/// with [`Reason::NotFound`].
///
/// A purge, redrive or delete is never repeated, since a second one could take messages that the
/// first was not meant for. If its answer is lost, it fails with [`Reason::OutcomeUnknown`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Queue {
    connection: Arc<Connection>,
    destination: String,
    durable: String,
}

impl Queue {
    pub(crate) fn new(connection: Arc<Connection>, destination: String) -> Self {
        Self { connection, destination, durable: String::new() }
    }

    /// Names the durable subscription of this name to the topic pattern.
    pub fn durable(mut self, name: impl Into<String>) -> Self {
        self.durable = name.into();
        self
    }

    /// Reads the messages that a selector chooses, oldest first, and leaves them as they are. An
    /// empty selector chooses all.
    pub fn browse(&self, selector: impl Into<String>) -> Browser {
        let request = BrowseQueueRequest {
            destination: self.destination.clone(),
            durable: self.durable.clone(),
            selector: selector.into(),
            max_messages: PAGE_MESSAGES,
            cursor: 0,
        };
        let (connection, page) = (self.connection.clone(), Vec::new().into_iter());
        Browser { connection, request: Some(request), page }
    }

    /// Drops every message that no consumer holds, and says how many.
    pub async fn purge(&self) -> Result<u64, Error> {
        let Self { destination, durable, .. } = self.clone();
        let call = |mut admin: Admin, request| async move { admin.purge_queue(request).await };
        Ok(self.once(PurgeQueueRequest { destination, durable }, call).await?.purged)
    }

    /// Sends the dead letters that a selector chooses back to where they came from, up to a
    /// limit, and says how many. An empty selector chooses all. One that has nowhere to go stays.
    pub async fn redrive(&self, selector: &str, limit: Option<u64>) -> Result<u64, Error> {
        Ok(self.redrive_with_outcomes(selector, limit).await?.redriven)
    }

    /// As [`redrive`](Self::redrive), and also says which stay, and why.
    pub async fn redrive_with_outcomes(
        &self,
        selector: &str,
        limit: Option<u64>,
    ) -> Result<Redrive, Error> {
        if limit == Some(0) {
            return Ok(Redrive::default());
        }
        let Self { destination, durable, .. } = self.clone();
        let (selector, max_messages) = (selector.to_owned(), limit.unwrap_or_default());
        let request = RedriveQueueRequest { destination, durable, selector, max_messages };
        let call = |mut admin: Admin, request| async move { admin.redrive_queue(request).await };
        let v1::RedriveQueueResponse { redriven, kept } = self.once(request, call).await?;
        let kept = kept.into_iter().map(|v1::Kept { count, refusal }| Kept {
            count,
            cause: refusal.unwrap_or_default().into(),
        });
        Ok(Redrive { redriven, kept: kept.collect() })
    }

    /// Removes it, and says how many messages went with it. Fails with [`Reason::QueueInUse`]
    /// while it has consumers.
    pub async fn delete(&self) -> Result<u64, Error> {
        let Self { destination, durable, .. } = self.clone();
        let call = |mut admin: Admin, request| async move { admin.delete_queue(request).await };
        Ok(self.once(DeleteQueueRequest { destination, durable }, call).await?.purged)
    }

    async fn once<R: Clone, T, F>(
        &self,
        request: R,
        call: impl Fn(Admin, Request<R>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let unknown = |cause: Error| {
            Error::new(Reason::OutcomeUnknown, format!("this may or may not be done: {cause}"))
        };
        let attempt = |channel: Channel| async {
            // Shows that the connection works, while another can still be tried safely.
            let probe =
                ListQueuesRequest { destination: self.destination.clone(), ..Default::default() };
            admin(channel.clone()).list_queues(probe).await.map_err(from_status)?;
            let answer = call(admin(channel), timed(&self.connection, request.clone())).await;
            answer.map(Response::into_inner).map_err(|status| match status.source() {
                Some(_) => unknown(from_status(status)),
                None => from_status(status),
            })
        };
        match self.connection.attempt_in_time(attempt).await {
            Err(error) if error.reason() == Reason::TimedOut => Err(unknown(error)),
            result => Ok(result?.0),
        }
    }
}

/// Goes through stored messages, a page at a time. They cannot be settled, and their delivery
/// count is the one that their next delivery would have.
#[derive(Debug)]
pub struct Browser {
    connection: Arc<Connection>,
    /// For the next page, if there is one.
    request: Option<BrowseQueueRequest>,
    page: vec::IntoIter<v1::Delivery>,
}

impl Browser {
    /// The next message, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Delivery>, Error> {
        loop {
            if let Some(message) = self.page.next() {
                return Ok(Delivery::browsed(message));
            }
            let Some(request) = self.request.clone() else { return Ok(None) };
            let call = |mut admin: Admin, request| async move { admin.browse_queue(request).await };
            let page = ask(&self.connection, request.clone(), call).await?;
            let next = BrowseQueueRequest { cursor: page.cursor, ..request };
            self.request = Some(next).filter(|next| next.cursor != 0);
            self.page = page.messages.into_iter();
        }
    }
}

type Admin = AdminClient<Channel>;

/// The broker gives up a little before the client does, and can then say which home is away.
fn timed<R>(connection: &Connection, request: R) -> Request<R> {
    let mut request = Request::new(request);
    request.set_timeout(connection.timeout.mul_f64(0.9));
    request
}

/// For calls that are safe to repeat.
async fn ask<R: Clone, T, F>(
    connection: &Connection,
    request: R,
    call: impl Fn(Admin, Request<R>) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    connection.call(|channel| call(admin(channel), timed(connection, request.clone()))).await
}
