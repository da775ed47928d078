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
mod widening;

use std::{convert::Infallible, sync::Arc};

use spanmq_api::v1::{admin_server, broker_server};
use tokio::sync::watch;
use tonic_health::{ServingStatus, server::HealthReporter};

use self::calls::Services;
pub use self::guard::bearer_token;
pub use self::http2::Http2;
use crate::port::{Accounts, Port, Route};

/// Whose health the client port reports.
const SERVICES: [&str; 3] = ["", broker_server::SERVICE_NAME, admin_server::SERVICE_NAME];

/// Gives what serves a connection, and what keeps the port's health up to date.
pub fn start(
    port: Arc<Port>,
    accounts: Arc<Accounts>,
) -> (Arc<Http2>, impl Future<Output = Infallible>) {
    let (reporter, library) = library::health();
    let health = report_health(reporter, &SERVICES, port.route.clone(), |it| *it == Route::Local);
    (Arc::new(Http2::new(Services::new(port, accounts, library))), health)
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
