//! What every client of a workload has: a name, a connection, and a pen for the history.

use std::{pin::pin, time::Duration};

use anyhow::{Context, Result};
use spanmq_client::{Client, Delivery, Error, Reason};
use spanmq_model::{Event, Id, Outcome};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::body;
use crate::history::History;

/// How late a call may return on a busy machine.
const SLACK: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Actor {
    pub name: &'static str,
    pub client: Client,
    /// The client's.
    pub timeout: Duration,
    pub history: History,
    pub stop: CancellationToken,
}

impl Actor {
    /// Awaits a call that must end by the client's timeout.
    pub async fn call<T>(&self, name: &str, call: impl IntoFuture<Output = T>) -> T {
        self.call_within(self.timeout, name, call).await
    }

    pub async fn call_within<T>(
        &self,
        limit: Duration,
        name: &str,
        call: impl IntoFuture<Output = T>,
    ) -> T {
        let mut call = pin!(call.into_future());
        // In steps, so that a pause of this whole process leaves the client's tasks time to catch up.
        for step in [limit, SLACK / 2, SLACK / 2] {
            if let Ok(result) = timeout(step, &mut call).await {
                return result;
            }
        }
        self.history.record(Event::Overdue { client: self.name.into(), call: name.into() });
        call.await
    }

    /// Faults explain the reasons in `refusals`, and no others but an unknown outcome.
    pub fn outcome<T>(&self, result: &Result<T, Error>, refusals: &[Reason]) -> Outcome {
        let Err(error) = result else { return Outcome::Confirmed };
        if error.reason() == Reason::OutcomeUnknown {
            return Outcome::Unknown;
        }
        if !refusals.contains(&error.reason()) {
            self.history.fail(self.name, format_args!("{}: {error}", error.reason().as_str()));
        }
        Outcome::Refused
    }

    pub fn received(&self, delivery: &Delivery) -> Result<Id> {
        let id = body::read(delivery.body()).with_context(|| format!("{delivery:?} is garbled"))?;
        let (consumer, redelivered) = (self.name.into(), delivery.is_redelivered());
        let failures = delivery.delivery_count().saturating_sub(1);
        self.history.record(Event::Received {
            consumer,
            id: id.clone(),
            redelivered,
            failures,
            stamp: None,
        });
        Ok(id)
    }
}
