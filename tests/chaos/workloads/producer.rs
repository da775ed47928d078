//! A producer that keeps its pace, whatever becomes of its messages.

use std::{
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use fastrand::Rng;
use spanmq_client::{Message, Reason};
use spanmq_model::{Event, Id, Options};
use tokio::time::{Sleep, sleep};
use tokio_util::task::TaskTracker;

use super::{actor::Actor, body};

pub const REFUSALS: [Reason; 3] = [Reason::TimedOut, Reason::Unavailable, Reason::DiskFull];

#[derive(Clone)]
pub struct Output {
    pub destinations: &'static [&'static str],
    pub transient: bool,
    /// Between bursts, each of which has one destination.
    pub pause_ms: RangeInclusive<u64>,
    /// How many times longer the pauses are while the consumers are behind.
    pub eases_by: u32,
    pub burst: RangeInclusive<u32>,
    /// The share of messages that are large enough to travel in fragments.
    pub large_share: f64,
    /// Chooses those of a burst.
    pub options: fn(&mut Rng) -> Options,
}

impl Output {
    pub fn pause(&self, is_behind: &AtomicBool, rng: &mut Rng) -> Sleep {
        let slowness = if is_behind.load(Ordering::Relaxed) { self.eases_by } else { 1 };
        sleep(Duration::from_millis(rng.u64(self.pause_ms.clone())) * slowness)
    }

    pub fn body(&self, id: &Id, rng: &mut Rng) -> Vec<u8> {
        let most = if rng.f64() < self.large_share { body::MAX_FILLER_BYTES } else { 200 };
        body::write(id, rng.usize(..=most))
    }
}

fn with_options(mut message: Message<'_>, options: Options) -> Message<'_> {
    let Options { key, colour, delay_ms, ttl_ms } = options;
    if let Some(key) = key {
        message = message.key(key.to_string());
    }
    if let Some(colour) = colour {
        message = message.header("colour", format!("{colour:?}"));
    }
    if delay_ms > 0 {
        message = message.delay(Duration::from_millis(delay_ms));
    }
    if ttl_ms > 0 {
        message = message.ttl(Duration::from_millis(ttl_ms));
    }
    message
}

pub async fn produce(
    actor: Actor,
    output: Output,
    is_behind: &AtomicBool,
    mut rng: Rng,
) -> Result<()> {
    let producer = actor.call("opening", actor.client.producer()).await?;
    let (receipts, mut number) = (TaskTracker::new(), 0);
    while actor.stop.run_until_cancelled(output.pause(is_behind, &mut rng)).await.is_some() {
        let destination = *rng.choice(output.destinations).context("there is no destination")?;
        let options = (output.options)(&mut rng);
        for _ in 0..rng.u32(output.burst.clone()) {
            number += 1;
            let (id, transient) = (Id(actor.name.into(), number), output.transient);
            let body = output.body(&id, &mut rng);
            actor.history.record(Event::Sent {
                id: id.clone(),
                destination: destination.into(),
                transient,
                // A producer may go on to another broker, but no home moves.
                has_one_path: !transient,
                options,
            });
            let message =
                with_options(Message::new(destination, &body).transient(transient), options);
            let (sent, actor) = (actor.call("send", producer.send(message)).await, actor.clone());
            receipts.spawn(async move {
                let result = async { actor.call("a receipt", sent?).await }.await;
                actor
                    .history
                    .record(Event::Published { id, outcome: actor.outcome(&result, &REFUSALS) });
            });
        }
    }
    receipts.close();
    receipts.wait().await;
    // It reports the first failure, which has been recorded.
    let _ = actor.call("close", producer.close()).await;
    Ok(())
}
