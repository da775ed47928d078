//! Looking into queues and durable subscriptions, and changing what they hold.

use std::{
    error::Error as _,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use spanmq_api::v1::{
    self, BrowseQueueRequest, DeleteQueueRequest, ListQueuesRequest, MoveMessagesRequest,
    PauseQueueRequest, PurgeQueueRequest, RedriveQueueRequest, ReleaseMessagesRequest,
    RemoveMessagesRequest, ResumeQueueRequest, RewindSubscriptionRequest,
};
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use crate::{
    Browser, Error, Reason, RetainedInfo, Rewind, Start,
    admin_calls::{Admin, ask},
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
    /// What topics retain, for each rule and home.
    pub retained: Vec<RetainedInfo>,
    /// Brokers that did not answer, and whose queues are missing.
    pub unreachable: Vec<String>,
    /// Brokers whose store is lost, and whose queues are missing. See `spanmq forget`.
    pub lost: Vec<String>,
    /// How many were left out, by brokers of a release that does not list in pages.
    pub omitted: u64,
}

impl QueueList {
    /// What [`Queue::purge_listed`] takes, to purge the messages that this list counts for a queue
    /// or subscription. `None` if that is not listed, or has a home of the first release.
    pub fn purge_bound(&self, name: &str, durable: Option<&str>) -> Option<String> {
        let rows =
            self.queues.iter().filter(|it| it.name == name && it.durable.as_deref() == durable);
        let bounds: Vec<_> = rows.map(|it| it.purge_bound.as_deref()).collect::<Option<_>>()?;
        (!bounds.is_empty()).then(|| bounds.join(" "))
    }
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
    /// The broker that stores it, or for a partitioned queue the brokers, with commas between.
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
    /// Whether its delivery has been stopped.
    pub is_paused: bool,
    /// This row's share of [`QueueList::purge_bound`].
    pub purge_bound: Option<String>,
    /// Whether a rule, or the default, sends dead letters to it. `None` if its home does not say.
    pub takes_dead_letters: Option<bool>,
    /// Empty unless it is a partitioned queue. The numbers above are over all that are known.
    pub partitions: Vec<PartitionInfo>,
}

/// One partition of a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionInfo {
    /// Counted from 0.
    pub index: u32,
    /// What [`Client::queue`](crate::Client::queue) takes, to act on this partition alone.
    pub name: String,
    /// The broker that stores it.
    pub home: String,
    /// As in [`QueueInfo`].
    pub depth: u64,
    /// As in [`QueueInfo`].
    pub inflight: u64,
    /// As in [`QueueInfo`].
    pub consumers: u64,
    /// As in [`QueueInfo`].
    pub bytes: u64,
    /// Its share of the queue's `maxBytes`.
    pub max_bytes: Option<u64>,
    /// Its home did not answer, so its numbers mean nothing.
    pub is_unknown: bool,
    /// It delivers nothing until it is resumed.
    pub is_paused: bool,
}

/// Which messages to act on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Choice<'a> {
    /// Those with this ID, or else with this ID of their sender's, such as a `JMSMessageID`. If
    /// there is none, the call fails with [`Reason::NotFound`].
    Id(&'a str),
    /// Those that this selector matches. It cannot be empty, and `TRUE` matches all.
    Selector(&'a str),
}

impl Choice<'_> {
    fn id_and_selector(self) -> (String, String) {
        match self {
            Self::Id(id) => (id.into(), String::new()),
            Self::Selector(selector) => (String::new(), selector.into()),
        }
    }
}

/// What a removal, a move or a release did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Affected {
    /// For how many messages it was done.
    pub count: u64,
    /// Those that were chosen and stay as they were, by cause.
    pub kept: Vec<Kept>,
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

/// Messages that were chosen, and stay as they were.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kept {
    /// How many.
    pub count: u64,
    /// Such as [`Reason::NotFound`], for a durable subscription that has been deleted.
    pub cause: Error,
}

fn kept_from_wire(kept: Vec<v1::Kept>) -> Vec<Kept> {
    let one =
        |v1::Kept { count, refusal }| Kept { count, cause: refusal.unwrap_or_default().into() };
    kept.into_iter().map(one).collect()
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
    let partition = |it: v1::QueuePartition| PartitionInfo {
        index: it.index,
        name: it.name,
        home: it.home,
        depth: it.depth,
        inflight: it.inflight,
        consumers: it.consumers,
        bytes: it.bytes,
        max_bytes: it.max_bytes,
        is_unknown: it.is_unknown,
        is_paused: it.is_paused,
    };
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
        is_paused: queue.paused,
        purge_bound: Some(queue.purge_bound).filter(|bound| !bound.is_empty()),
        takes_dead_letters: queue.takes_dead_letters,
        partitions: queue.partitions.into_iter().map(partition).collect(),
    };
    Ok(QueueList {
        queues: listed.queues.into_iter().map(info).collect(),
        outboxes: listed.outboxes.into_iter().map(info).collect(),
        retained: listed.retained.into_iter().map(RetainedInfo::from_wire).collect(),
        unreachable: listed.unreachable,
        lost: listed.lost,
        omitted: listed.omitted,
    })
}

/// Names a queue or durable subscription, to administer. Calls on one that does not exist fail
/// with [`Reason::NotFound`].
///
/// A call that changes anything is never repeated, since a second one could take messages that the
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
        Browser::new(self.connection.clone(), request)
    }

    /// Drops every message that no consumer holds, and says how many.
    pub async fn purge(&self) -> Result<u64, Error> {
        let Self { destination, durable, .. } = self.clone();
        let call = |mut admin: Admin, request| async move { admin.purge_queue(request).await };
        let request = PurgeQueueRequest { destination, durable, bound: String::new() };
        Ok(self.once(request, call).await?.purged)
    }

    /// As [`purge`](Self::purge), but only for what was waiting when the queue was listed. The bound
    /// is from [`QueueList::purge_bound`]. Fails with [`Reason::QueueInUse`] if consumers have given
    /// so much back that more would go than was listed.
    pub async fn purge_listed(&self, bound: &str) -> Result<u64, Error> {
        if bound.is_empty() {
            return Err(Error::new(Reason::InvalidRequest, "the bound of a purge is empty"));
        }
        let Self { destination, durable, .. } = self.clone();
        let request = PurgeQueueRequest { destination, durable, bound: bound.into() };
        let call = |mut admin: Admin, request| async move { admin.purge_queue(request).await };
        // A sidecar or a broker that drops the bounds of a listing would drop this one too.
        let is_understood =
            |it: &v1::Queue| it.name != self.destination || !it.purge_bound.is_empty();
        Ok(self.once_if(is_understood, request, call).await?.purged)
    }

    /// Drops the chosen messages, also delayed ones and those that consumers hold.
    pub async fn remove(&self, choice: Choice<'_>) -> Result<Affected, Error> {
        let (Self { destination, durable, .. }, (id, selector)) =
            (self.clone(), choice.id_and_selector());
        let request = RemoveMessagesRequest { destination, durable, id, selector };
        let call = |mut admin: Admin, request| async move { admin.remove_messages(request).await };
        let done = self.once(request, call).await?;
        Ok(Affected { count: done.removed, kept: kept_from_wire(done.kept) })
    }

    /// Puts the chosen messages at the end of another queue. None is ever in both, or lost.
    pub async fn move_to(&self, queue: &str, choice: Choice<'_>) -> Result<Affected, Error> {
        let (Self { destination, durable, .. }, (id, selector)) =
            (self.clone(), choice.id_and_selector());
        let request = MoveMessagesRequest { destination, durable, id, selector, to: queue.into() };
        let call = |mut admin: Admin, request| async move { admin.move_messages(request).await };
        let done = self.once(request, call).await?;
        Ok(Affected { count: done.moved, kept: kept_from_wire(done.kept) })
    }

    /// Takes back all that consumers hold, or only the message with an [ID](Choice::Id). It goes
    /// out again, and is charged no failure.
    pub async fn release(&self, id: Option<&str>) -> Result<Affected, Error> {
        if id == Some("") {
            return Err(Error::new(Reason::InvalidRequest, "the ID is empty"));
        }
        let Self { destination, durable, .. } = self.clone();
        let request =
            ReleaseMessagesRequest { destination, durable, id: id.unwrap_or_default().into() };
        let call = |mut admin: Admin, request| async move { admin.release_messages(request).await };
        let done = self.once(request, call).await?;
        Ok(Affected { count: done.released, kept: kept_from_wire(done.kept) })
    }

    /// Stops delivery until [`resume`](Self::resume). Producers go on.
    pub async fn pause(&self) -> Result<(), Error> {
        let Self { destination, durable, .. } = self.clone();
        let call = |mut admin: Admin, request| async move { admin.pause_queue(request).await };
        self.once(PauseQueueRequest { destination, durable }, call).await.map(drop)
    }

    /// Ends a pause, if there is one.
    pub async fn resume(&self) -> Result<(), Error> {
        let Self { destination, durable, .. } = self.clone();
        let call = |mut admin: Admin, request| async move { admin.resume_queue(request).await };
        self.once(ResumeQueueRequest { destination, durable }, call).await.map(drop)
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
        Ok(Redrive { redriven, kept: kept_from_wire(kept) })
    }

    /// Gives a durable subscription the retained messages from a point on again. It keeps what it
    /// has, and gets none of that twice. Its consumers lose what they hold, and go on from the oldest.
    pub async fn rewind(&self, to: Start) -> Result<Rewind, Error> {
        let Self { destination, durable, .. } = self.clone();
        let request = RewindSubscriptionRequest { destination, durable, start: Some(to.into()) };
        let call =
            |mut admin: Admin, request| async move { admin.rewind_subscription(request).await };
        let v1::RewindSubscriptionResponse { rewound, is_partial } =
            ask(&self.connection, request, call).await?;
        Ok(Rewind { rewound, is_partial })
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
        self.once_if(|_| true, request, call).await
    }

    /// Makes the call only if each row that the same server lists shows that it is understood.
    async fn once_if<R: Clone, T, F>(
        &self,
        is_understood: impl Fn(&v1::Queue) -> bool,
        request: R,
        call: impl Fn(Admin, Request<R>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let unknown = |cause: Error| {
            Error::new(Reason::OutcomeUnknown, format!("this may or may not be done: {cause}"))
        };
        let (start, limit) = (Instant::now(), self.connection.timeout);
        let may_be_done = AtomicBool::new(false);
        let attempt = |channel: Channel| async {
            // Shows that the connection works, while another can still be tried safely.
            let probe =
                ListQueuesRequest { destination: self.destination.clone(), ..Default::default() };
            let listed = admin(channel.clone()).list_queues(probe).await.map_err(from_status)?;
            if !listed.get_ref().queues.iter().all(&is_understood) {
                let message = "the server or the queue's home is too old for this; upgrade it";
                return Err(Error::new(Reason::Unsupported, message));
            }
            // The broker gives up before the client does, and so can say that it has done nothing.
            let left = limit.mul_f64(0.9).saturating_sub(start.elapsed());
            if left < limit / 10 {
                return pending().await;
            }
            let mut request = Request::new(request.clone());
            request.set_timeout(left);
            may_be_done.store(true, Relaxed);
            let answer = call(admin(channel), request).await;
            let answer = answer.map(Response::into_inner).map_err(|status| match status.source() {
                Some(_) => unknown(from_status(status)),
                None => from_status(status),
            });
            let is_refused = answer.as_ref().is_err_and(|it| it.reason() == Reason::Unavailable);
            may_be_done.store(!is_refused, Relaxed);
            answer
        };
        match self.connection.attempt_in_time(attempt).await {
            Err(error) if error.reason() == Reason::TimedOut => {
                Err(match may_be_done.load(Relaxed) {
                    true => unknown(error),
                    false => Error::new(Reason::Unavailable, format!("nothing was done: {error}")),
                })
            }
            result => Ok(result?.0),
        }
    }
}
