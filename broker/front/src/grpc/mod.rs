//! The gRPC protocol: the `Broker` and `Admin` services, health and reflection.

mod calls;
mod deadline;
mod guard;
mod gzip;
mod http2;
mod library;
mod requests;
mod rerun;
mod responses;
mod scan;
mod schema;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::v1::{admin_server, broker_server};
use tokio::{net::TcpListener, sync::watch};
use tonic::codegen::StdError;
use tonic_health::{ServingStatus, server::HealthReporter};

pub use self::guard::bearer_token;
use self::{calls::Services, http2::Http2};
use crate::port::{self, Port, Route};

/// Whose health the client port reports.
const SERVICES: [&str; 3] = ["", broker_server::SERVICE_NAME, admin_server::SERVICE_NAME];

/// Serves a client port. After its `stop` it sends `GOAWAY`, and ends when the open calls have.
pub fn serve(listener: TcpListener, port: Port) -> BoxFuture<'static, Result<(), StdError>> {
    Box::pin(async move {
        let (port, (reporter, library)) = (Arc::new(port), library::services()?);
        let health =
            report_health(reporter, &SERVICES, port.route.clone(), |it| *it == Route::Local);
        let http2 = Arc::new(Http2::new(Services::new(port.clone(), library)));
        let protocol = Arc::new(move |connection| http2.clone().serve(connection).boxed());
        tokio::select! {
            biased;
            never = health => match never {},
            () = port::accept(listener, port, protocol) => Ok(()),
        }
    })
}

/// Keeps gRPC health in line with something that is watched.
pub async fn report_health<T>(
    reporter: HealthReporter,
    services: &[&str],
    mut watched: watch::Receiver<T>,
    is_healthy: fn(&T) -> bool,
) -> Infallible {
    loop {
        let healthy = is_healthy(&watched.borrow());
        let status = if healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in services {
            reporter.set_service_status(service, status).await;
        }
        if watched.wait_for(|now| is_healthy(now) != healthy).await.is_err() {
            return std::future::pending().await;
        }
    }
}
