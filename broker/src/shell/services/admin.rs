//! The `Admin` gRPC service.

use std::time::Duration;

use spanmq_api::{
    Error, Pattern, Reason,
    checks::check_label,
    internal::v1::{OverseeRequest, Overview},
    parse_message_id,
    v1::{self, admin_server::Admin},
};
use spanmq_engine::{
    Input, Question, Reply,
    doctor::{self, Case},
    relay::{self, Call},
};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};

use super::home_call::{call, deliveries, mismatched};
use crate::shell::{
    handle::{Handle, NO_PLAN, unavailable},
    outlets,
    port::door::Door,
};

/// How long the operator has to put an accepted loss into a plan.
const FORGET_WITHIN: Duration = Duration::from_secs(20);
const FORGET_POLL: Duration = Duration::from_millis(100);
const OVERVIEW_WITHIN: Duration = Duration::from_secs(2);

type Answer<T> = Result<Response<T>, Status>;

pub struct AdminFront(pub Handle);

impl AdminFront {
    async fn ask<T>(&self, request: &Request<T>, question: Question) -> Result<Reply, Status> {
        let bearer = request.extensions().get().cloned();
        Ok(outlets::call(&self.0, bearer, |client| Input::Ask { client, question }).await?)
    }

    /// Says whether the store is still lost.
    async fn accept_loss(&self, request: &Request<v1::ForgetBrokerRequest>) -> Result<bool, Error> {
        match self.ask(request, Question::Forget(request.get_ref().broker.clone())).await? {
            Reply::Forget(is_lost) => is_lost,
            _ => Err(mismatched().into()),
        }
    }

    async fn overview(&self, network: String) -> Option<Overview> {
        let mut operator = self.0.operator.client()?;
        let answer = timeout(OVERVIEW_WITHIN, operator.oversee(OverseeRequest { network })).await;
        Some(answer.ok()?.ok()?.into_inner())
    }

    async fn affect<T>(&self, request: Request<T>, which: fn(T) -> Call) -> Result<u64, Status> {
        match call(&self.0, request, which).await? {
            relay::Reply::Affected(messages) => Ok(messages),
            _ => Err(mismatched()),
        }
    }
}

/// An empty one stands for every destination.
fn filter(destination: &str) -> Result<Option<Pattern>, Error> {
    (!destination.is_empty()).then(|| destination.parse()).transpose()
}

#[tonic::async_trait]
impl Admin for AdminFront {
    async fn stats(&self, request: Request<v1::StatsRequest>) -> Answer<v1::StatsResponse> {
        let filter = filter(&request.get_ref().destination)?;
        let Reply::Stats(stats) = self.ask(&request, Question::Stats(filter)).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(stats))
    }

    async fn topology(
        &self,
        request: Request<v1::TopologyRequest>,
    ) -> Answer<v1::TopologyResponse> {
        let Reply::Topology(topology) = self.ask(&request, Question::Topology).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(topology))
    }

    async fn trace(&self, request: Request<v1::TraceRequest>) -> Answer<v1::TraceResponse> {
        let id = request.get_ref().id.clone();
        parse_message_id(&id)?;
        let Reply::Trace(path) = self.ask(&request, Question::Trace(id)).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(path))
    }

    async fn diagnose(
        &self,
        request: Request<v1::DiagnoseRequest>,
    ) -> Answer<v1::DiagnoseResponse> {
        let filter = filter(&request.get_ref().destination)?;
        let wiring = self.0.status.borrow().offered.clone().ok_or_else(|| unavailable(NO_PLAN))?;
        let case = Case { filter, overview: self.overview(wiring.plan().network.clone()).await };
        if matches!(*self.0.door.borrow(), Door::Closed(_)) && !wiring.replicas().is_empty() {
            return Ok(Response::new(doctor::verdict_without_leader(&wiring, &case)));
        }
        let Reply::Diagnosis(found) = self.ask(&request, Question::Diagnose(case)).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(found))
    }

    async fn list_clients(
        &self,
        request: Request<v1::ListClientsRequest>,
    ) -> Answer<v1::ListClientsResponse> {
        let Reply::Clients(clients) = self.ask(&request, Question::Clients).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(clients))
    }

    async fn quit_client(
        &self,
        request: Request<v1::QuitClientRequest>,
    ) -> Answer<v1::QuitClientResponse> {
        let id = request.get_ref().id.clone();
        check_label("id", &id)?;
        let Reply::Quit(result) = self.ask(&request, Question::Quit(id)).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(result.map(|()| v1::QuitClientResponse {})?))
    }

    async fn list_queues(
        &self,
        request: Request<v1::ListQueuesRequest>,
    ) -> Answer<v1::ListQueuesResponse> {
        let relay::Reply::Listed(queues) = call(&self.0, request, Call::ListQueues).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(queues))
    }

    async fn browse_queue(
        &self,
        request: Request<v1::BrowseQueueRequest>,
    ) -> Answer<v1::BrowseQueueResponse> {
        let relay::Reply::Browsed { batches, cursor } =
            call(&self.0, request, Call::BrowseQueue).await?
        else {
            return Err(mismatched());
        };
        Ok(Response::new(v1::BrowseQueueResponse { messages: deliveries(batches), cursor }))
    }

    async fn purge_queue(
        &self,
        request: Request<v1::PurgeQueueRequest>,
    ) -> Answer<v1::PurgeQueueResponse> {
        let purged = self.affect(request, Call::PurgeQueue).await?;
        Ok(Response::new(v1::PurgeQueueResponse { purged }))
    }

    async fn redrive_queue(
        &self,
        request: Request<v1::RedriveQueueRequest>,
    ) -> Answer<v1::RedriveQueueResponse> {
        let relay::Reply::Redriven(response) = call(&self.0, request, Call::RedriveQueue).await?
        else {
            return Err(mismatched());
        };
        Ok(Response::new(response))
    }

    async fn delete_queue(
        &self,
        request: Request<v1::DeleteQueueRequest>,
    ) -> Answer<v1::DeleteQueueResponse> {
        let purged = self.affect(request, Call::DeleteQueue).await?;
        Ok(Response::new(v1::DeleteQueueResponse { purged }))
    }

    async fn back_up(&self, request: Request<v1::BackUpRequest>) -> Answer<v1::BackUpResponse> {
        let relay::Reply::BackedUp(parts) = call(&self.0, request, Call::BackUp).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(parts))
    }

    async fn restore(&self, request: Request<v1::RestoreRequest>) -> Answer<v1::RestoreResponse> {
        let restored = self.affect(request, Call::Restore).await?;
        Ok(Response::new(v1::RestoreResponse { restored }))
    }

    async fn forget_broker(
        &self,
        request: Request<v1::ForgetBrokerRequest>,
    ) -> Answer<v1::ForgetBrokerResponse> {
        let broker = &request.get_ref().broker;
        check_label("broker", broker)?;
        if !self.accept_loss(&request).await? {
            let message = format!("broker {broker} has lost nothing that the network knows of");
            return Err(Error::new(Reason::NothingLost, message).into());
        }
        let served = timeout(FORGET_WITHIN, async {
            // One that was leaving is gone from the plan soon after.
            let is_gone = |error: Error| error.reason() == Reason::NotFound;
            while !self.accept_loss(&request).await.map_or_else(is_gone, |is_lost| !is_lost) {
                sleep(FORGET_POLL).await;
            }
        });
        served.await.map_err(|_| {
            let message = format!(
                "the loss of broker {broker} is accepted, and takes effect once the operator has \
                 recorded it: check that the operator is running"
            );
            Error::new(Reason::TimedOut, message)
        })?;
        Ok(Response::new(v1::ForgetBrokerResponse {}))
    }
}
