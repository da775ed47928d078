//! The `Admin` gRPC service of a sidecar, which asks upstream.

use std::time::Duration;

use spanmq_api::{
    Error, Reason,
    v1::{self, admin_server::Admin},
};
use spanmq_client::internal::{Channel, admin, from_status};
use tokio::time::Instant;
use tonic::{Request, Response};

use super::{
    broker::{Answer, Front},
    calls::{Call, is_cut_off, no_answer},
};

/// Whoever looks into a network wants to hear of an outage, not to wait it out.
const ATTEMPT_FOR: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Repeat {
    Safe,
    /// A second one could take messages that the first was not meant for.
    Never,
}

macro_rules! pass_through {
    ($($method:ident($request:ident) -> $response:ident, $repeat:ident;)*) => {
        #[tonic::async_trait]
        impl Admin for Front {$(
            async fn $method(&self, request: Request<v1::$request>) -> Answer<v1::$response> {
                let (call, request) = Call::begin(&self.0, request)?;
                let send = |channel| {
                    let mut admin = admin(channel);
                    let request = call.timed(Clone::clone(&request));
                    async move { admin.$method(request).await }
                };
                Ok(Response::new(ask(&call, Repeat::$repeat, send).await?))
            }
        )*}
    };
}

pass_through! {
    stats(StatsRequest) -> StatsResponse, Safe;
    topology(TopologyRequest) -> TopologyResponse, Safe;
    trace(TraceRequest) -> TraceResponse, Safe;
    diagnose(DiagnoseRequest) -> DiagnoseResponse, Safe;
    list_clients(ListClientsRequest) -> ListClientsResponse, Safe;
    quit_client(QuitClientRequest) -> QuitClientResponse, Safe;
    list_queues(ListQueuesRequest) -> ListQueuesResponse, Safe;
    browse_queue(BrowseQueueRequest) -> BrowseQueueResponse, Safe;
    purge_queue(PurgeQueueRequest) -> PurgeQueueResponse, Never;
    redrive_queue(RedriveQueueRequest) -> RedriveQueueResponse, Never;
    delete_queue(DeleteQueueRequest) -> DeleteQueueResponse, Never;
    forget_broker(ForgetBrokerRequest) -> ForgetBrokerResponse, Safe;
    back_up(BackUpRequest) -> BackUpResponse, Safe;
    restore(RestoreRequest) -> RestoreResponse, Safe;
}

async fn ask<T, F>(call: &Call, repeat: Repeat, send: impl Fn(Channel) -> F) -> Result<T, Error>
where
    F: Future<Output = Answer<T>>,
{
    let unknown = |cause: &str| {
        Error::new(Reason::OutcomeUnknown, format!("this may or may not be done: {cause}"))
    };
    let (give_up_at, send) = (Instant::now() + ATTEMPT_FOR, &send);
    let once = |channel: Channel| async move {
        send(channel).await.map(Response::into_inner).map_err(|status| {
            match repeat == Repeat::Never && is_cut_off(&status) {
                true => unknown(from_status(status).message()),
                false => from_status(status),
            }
        })
    };
    let attempt = |channel| async move {
        match once(channel).await {
            Err(error) if error.reason() != Reason::Unavailable => Err(error),
            Err(error) if Instant::now() < give_up_at => Err(error),
            Err(error) => {
                Ok(Err(Error::new(error.reason(), format!("the sidecar's upstream: {error}"))))
            }
            answer => Ok(answer),
        }
    };
    let silent = || no_answer(call.shared.upstream.last_failure());
    match call.in_time(call.shared.upstream.retry(attempt, &mut None)).await {
        Some(answer) => answer?.0,
        None if repeat == Repeat::Never => Err(unknown(&silent())),
        None => Err(Error::new(Reason::TimedOut, silent())),
    }
}
