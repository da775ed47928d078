//! Sends a queue's dead letters back, again and again.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use spanmq_client::Reason;
use spanmq_model::Event;
use tokio::time::sleep;

use super::actor::Actor;

/// The queue is not found until it has had a dead letter.
const REFUSALS: [Reason; 4] =
    [Reason::DiskFull, Reason::NotFound, Reason::TimedOut, Reason::Unavailable];

pub async fn redrive(actor: Actor, queue: &str, mut rng: Rng) -> Result<()> {
    let mut pause = || sleep(Duration::from_millis(rng.u64(300..1_000)));
    while actor.stop.run_until_cancelled(pause()).await.is_some() {
        let result = actor.call("a redrive", actor.client.queue(queue).redrive("", None)).await;
        actor.outcome(&result, &REFUSALS);
        if let Ok(count @ 1..) = result {
            actor.history.record(Event::Redriven { count });
        }
    }
    Ok(())
}
