//! The service for sites' agents. It is all that a site can reach of the operator.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use spanmq_api::internal::v1::{
    Assignment, JoinRequest, JoinResponse, OverseeRequest, Overview, SiteReport,
    sites_server::Sites,
};
use spanmq_tls::{Digest, Peer};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use super::{
    brokers::{HELLO_TIMEOUT, no_hello},
    joining,
    site_session::{SiteSession, member_named},
    state::State,
};

/// Between one site's reports, so that none can keep the operator busy.
const PACE: Duration = Duration::from_millis(50);

pub struct SiteService(pub Arc<Mutex<State>>);

/// The network that the caller has asked for, and its key.
fn caller<T>(request: &Request<T>) -> Result<(String, Digest), Status> {
    match Peer::of(request) {
        Peer::Site { network, key, .. } => Ok((network, key)),
        _ => Err(Status::unauthenticated("this service is for sites, which show their keys")),
    }
}

/// Records reports until there is something to send. `None` when the site has left.
async fn next_assignment(
    session: &mut SiteSession,
    reports: &mut Streaming<SiteReport>,
) -> Result<Option<Assignment>, Status> {
    loop {
        if let Some(assignment) = session.assignment()? {
            return Ok(Some(assignment));
        }
        tokio::select! {
            report = reports.message() => match report? {
                Some(report) => session.take(report)?,
                None => return Ok(None),
            },
            news = session.news() => news?,
        }
        sleep(PACE).await;
    }
}

#[tonic::async_trait]
impl Sites for SiteService {
    type AttachStream = BoxStream<Assignment>;

    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let (network, key) = caller(&request)?;
        joining::join(&self.0, &network, key, request.into_inner()).await?;
        Ok(Response::new(JoinResponse {}))
    }

    async fn attach(
        &self,
        request: Request<Streaming<SiteReport>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let ((network, key), mut reports) = (caller(&request)?, request.into_inner());
        let first = timeout(HELLO_TIMEOUT, reports.message()).await.map_err(|_| no_hello())?;
        let mut first = first?.ok_or_else(no_hello)?;
        let hello = first.hello.take().ok_or_else(no_hello)?;
        let mut session = SiteSession::admit(self.0.clone(), network, key, &hello)?;
        session.take(first)?;
        let assignments =
            stream::try_unfold((session, reports), |(mut session, mut reports)| async {
                let assignment = next_assignment(&mut session, &mut reports).await?;
                Ok(assignment.map(|it| (it, (session, reports))))
            });
        Ok(Response::new(assignments.boxed()))
    }

    async fn oversee(
        &self,
        request: Request<OverseeRequest>,
    ) -> Result<Response<Overview>, Status> {
        let ((network, key), mut state) = (caller(&request)?, self.0.lock());
        let (entry, roster) = state.with_sites(&network)?;
        member_named(roster, &key)?;
        // Those name queues that the site may have no grant for.
        Ok(Response::new(Overview { stuck: Vec::new(), ..entry.overview() }))
    }
}
