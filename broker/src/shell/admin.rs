//! The `Admin` gRPC service.

use spanmq_api::v1::{self, admin_server::Admin};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status};

use super::{
    clients::{Outlet, Presence},
    handle::{Command, Handle, unavailable},
};
use crate::core::{Input, Question, Reply, check_label};

type Answer<T> = Result<Response<T>, Status>;

pub struct AdminFront(pub Handle);

impl AdminFront {
    async fn ask(&self, question: Question) -> Result<Reply, Status> {
        let presence = Presence::new(&self.0);
        let (client, (asker, reply)) = (presence.client, oneshot::channel());
        let input = Input::Ask { client, question };
        self.0.send(Command::Open { client, outlet: Outlet::Asker(asker), input }).await;
        Ok(reply.await.unwrap_or_else(|_| Err(unavailable("the broker is stopping")))?)
    }
}

fn mismatched() -> Status {
    Status::internal("the broker answered another question")
}

#[tonic::async_trait]
impl Admin for AdminFront {
    async fn stats(&self, request: Request<v1::StatsRequest>) -> Answer<v1::StatsResponse> {
        let destination = Some(request.into_inner().destination).filter(|name| !name.is_empty());
        let filter = destination.map(|name| name.parse()).transpose()?;
        let Reply::Stats(stats) = self.ask(Question::Stats(filter)).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(stats))
    }

    async fn topology(&self, _: Request<v1::TopologyRequest>) -> Answer<v1::TopologyResponse> {
        let Reply::Topology(topology) = self.ask(Question::Topology).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(topology))
    }

    async fn list_clients(
        &self,
        _: Request<v1::ListClientsRequest>,
    ) -> Answer<v1::ListClientsResponse> {
        let Reply::Clients(clients) = self.ask(Question::Clients).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(clients))
    }

    async fn quit_client(
        &self,
        request: Request<v1::QuitClientRequest>,
    ) -> Answer<v1::QuitClientResponse> {
        let id = request.into_inner().id;
        check_label("id", &id)?;
        let Reply::Quit(result) = self.ask(Question::Quit(id)).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(result.map(|()| v1::QuitClientResponse {})?))
    }
}
