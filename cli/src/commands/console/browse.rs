//! Pages of messages: those of a queue, and those that topics retain.
//!
//! Cursors go to the page as text, since JavaScript would round 64-bit integers.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use spanmq_api::{
    limits::MAX_FRAME_BYTES,
    v1::{BrowseQueueRequest, ConsumeRequest, GapReason, MessageState, Pull, Subscribe},
};
use spanmq_client::{
    Client, Error, Reason,
    internal::{Channel, ask, connection, consume, response},
};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Request;

use super::message;

const PAGE_MESSAGES: usize = 50;
/// After this a page ends, however few messages its selector has matched.
const SEARCH_FOR: Duration = Duration::from_secs(3);
/// Less than the client waits, so that the broker can say which home is away.
const BROKER_TIMEOUT: Duration = Duration::from_secs(5);

/// A queue's messages from the request's cursor on, and the next page's cursor if there is one.
pub async fn stored(client: &Client, mut request: BrowseQueueRequest) -> Result<Value, Error> {
    let (mut messages, until) = (Vec::new(), Instant::now() + SEARCH_FOR);
    loop {
        request.max_messages = (PAGE_MESSAGES - messages.len()) as u32;
        let found = ask(client, async |mut admin| {
            let mut request = Request::new(request.clone());
            request.set_timeout(BROKER_TIMEOUT);
            admin.browse_queue(request).await
        });
        let found = found.await?;
        // A broker of the first release gives no states.
        let unknown = MessageState::default();
        for (place, it) in found.messages.iter().enumerate() {
            messages.push(message::json(it, Some(found.states.get(place).unwrap_or(&unknown))));
        }
        request.cursor = found.cursor;
        if found.cursor == 0 || messages.len() >= PAGE_MESSAGES || Instant::now() >= until {
            let next = (found.cursor != 0).then(|| found.cursor.to_string());
            return Ok(json!({"messages": messages, "next": next}));
        }
    }
}

/// The same for retained messages, from the subscription's cursor or else from its start.
pub async fn retained(client: &Client, subscribe: Subscribe) -> Result<Value, Error> {
    let subscribe = Subscribe {
        name: "spanmq console".into(),
        prefetch: Some(0),
        max_response_bytes: MAX_FRAME_BYTES as u64,
        ..subscribe
    };
    Ok(connection(client).attempt_in_time(|channel| read(channel, subscribe.clone())).await?.0)
}

/// Reads with one pull that does not wait, which a broker answers with `drained` at the end.
async fn read(channel: Channel, subscribe: Subscribe) -> Result<Value, Error> {
    let pull = Pull { id: 1, count: PAGE_MESSAGES as u32, no_wait: true, ..Default::default() };
    let away = format!("a home of {} does not answer", subscribe.destination);
    let requests = [
        ConsumeRequest { subscribe: Some(subscribe), ..Default::default() },
        ConsumeRequest { pull: Some(pull), ..Default::default() },
    ];
    let mut responses = consume(channel, stream::iter(requests).boxed()).await?;
    // A reader starts only once all its homes have answered.
    let first = timeout(BROKER_TIMEOUT, responses.message()).await;
    let first = response(first.map_err(|_| Error::new(Reason::TimedOut, away))?)?;
    if !first.knows_start {
        let message = "a broker on the way is of a release that retains nothing";
        return Err(Error::new(Reason::Unsupported, message));
    }
    let (mut messages, mut gap, mut next) = (Vec::new(), None, Some(first.cursor));
    // A response that has become several has its cursor in the last, so a page cannot end before.
    let (mut may_end, until) = (true, Instant::now() + SEARCH_FOR);
    while next.is_some() && !(may_end && messages.len() >= PAGE_MESSAGES) {
        let found = match timeout_at(until, responses.message()).await {
            Ok(found) => response(found)?,
            Err(_) if may_end => break,
            Err(_) => response(responses.message().await)?,
        };
        if let Some(quit) = found.quit {
            return Err(Error::new(Reason::Quit, quit.reason));
        }
        messages.extend(found.deliveries.iter().map(|it| message::json(it, None)));
        // Other gaps are in the live messages of topics that retain nothing.
        let lost = found.gap.filter(|it| it.reason() == GapReason::Retention);
        gap = gap.or(lost.map(|it| it.detail));
        may_end = !found.cursor.is_empty() || may_end && found.deliveries.is_empty();
        if found.drained.is_some() {
            next = None;
        } else if !found.cursor.is_empty() {
            next = Some(found.cursor);
        }
    }
    let next = next.map(|cursor| BASE64_STANDARD.encode(cursor));
    Ok(json!({"messages": messages, "next": next, "gap": gap}))
}
