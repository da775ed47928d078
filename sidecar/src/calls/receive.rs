//! The unary `Receive`. Its attempts share a consumer ID, so that what one of them took, and nobody
//! saw, goes back to the queue with the next and does not wait out its `ackTimeout`.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures::future::OptionFuture;
use spanmq_api::{
    Error, Reason,
    checks::invalid,
    v1::{ConsumeRequest, Quit, ReceiveRequest, ReceiveResponse, Subscribe},
};
use spanmq_client::internal::{self, from_status};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::forward::{UnaryCall, is_cut_off, no_answer};
use crate::{
    identity::ConsumerIdentity,
    shutdown::{Permit, stopping},
    upstream::{StreamEvent, Upstream},
};

/// How long a receive waits past its `wait` for a broker that has not failed.
const ANSWER_MARGIN: Duration = Duration::from_secs(1);
/// Homes remember a receive for a minute.
const TAKE_BACK_WITHIN: Duration = Duration::from_secs(30);

/// A wait runs on this machine's clock, and ends with no messages whether connected or not.
pub async fn receive(
    call: UnaryCall<'_>,
    mut receive: ReceiveRequest,
) -> Result<ReceiveResponse, Error> {
    let wait = receive.wait.map(Duration::try_from).transpose();
    let wait = wait.map_err(|_| invalid("wait is negative"))?;
    let waits = wait != Some(Duration::ZERO);
    let end = wait.filter(|_| waits).and_then(|wait| call.began.checked_add(wait));
    let identity = ConsumerIdentity::new(&receive.consumer_id, receive.generation)?;
    receive.consumer_id.clone_from(&identity.consumer_id);
    let may_hold = AtomicBool::new(false);
    let attempt = |channel| async {
        let mut request =
            ReceiveRequest { generation: identity.next_generation(), ..receive.clone() };
        if let Some(end) = end.filter(|_| identity.attempts() > 1) {
            request.wait = end.saturating_duration_since(Instant::now()).try_into().ok();
        }
        let held_before = may_hold.swap(true, Relaxed);
        internal::receive(channel, &request, call.time_left()).await.map_err(|status| {
            may_hold.store(held_before || is_cut_off(&status), Relaxed);
            from_status(status)
        })
    };
    let waited = async {
        OptionFuture::from(end.map(sleep_until)).await?;
        if identity.attempts() <= 1 {
            sleep(ANSWER_MARGIN).await;
        }
        Some(())
    };
    let mut last_failure = None;
    let is_stopping = tokio::select! {
        biased;
        answer = call.upstream.connection.retry(attempt, &mut last_failure) => {
            return Ok(answer?.0);
        }
        () = call.shutdown.stopping.cancelled() => true,
        Some(()) = waited => false,
        Some(()) = OptionFuture::from(call.deadline.map(sleep_until)) => false,
    };
    if may_hold.load(Relaxed) {
        let last = ReceiveRequest { generation: identity.next_generation(), ..receive };
        tokio::spawn(timeout(
            TAKE_BACK_WITHIN,
            take_back(call.upstream.clone(), last, call.permit),
        ));
    }
    match (is_stopping, waits) {
        (true, _) => Err(stopping()),
        (false, true) => Ok(ReceiveResponse::default()),
        (false, false) => Err(Error::new(Reason::TimedOut, no_answer(last_failure))),
    }
}

/// Declares the same consumer, holding nothing and asking for nothing.
async fn take_back(upstream: Upstream, last: ReceiveRequest, _permit: Permit) {
    let ReceiveRequest { destination, selector, durable, consumer_id, generation, .. } = last;
    let subscribe = Some(Subscribe {
        destination,
        selector,
        durable,
        consumer_id,
        generation,
        prefetch: Some(0),
        pod: upstream.pod.to_string(),
        ..Default::default()
    });
    let mut stream = upstream.consume_stream();
    stream
        .open(None, move || ConsumeRequest { subscribe: subscribe.clone(), ..Default::default() });
    if let Ok(StreamEvent::Opened(_)) = stream.next(true).await {
        stream.send(ConsumeRequest { quit: Some(Quit::default()), ..Default::default() });
        let _ = stream.next(true).await;
    }
}
