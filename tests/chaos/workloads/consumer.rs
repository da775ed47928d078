//! Consumers of queues and topics, plain and transacted.

use std::{
    ops::RangeInclusive,
    panic::{self, AssertUnwindSafe},
    time::Duration,
};

use anyhow::{Context, Result};
use fastrand::Rng;
use spanmq_client as client;
use spanmq_client::{Error, Message, Reason, Subscription, TransactedConsumer};
use spanmq_model::{Colour, Event, Id, Options, Outcome, Settling, Source};
use tokio::time::sleep;

use super::{actor::Actor, body};

pub const RECEIVE_WAIT: Duration = Duration::from_millis(250);
/// A consumer crashes only with this many new messages: enough for a charge to each to stand out, and
/// no backlog, since they all come back one at a time.
const CRASH_HOLDING: RangeInclusive<usize> = 6..=8;
const DELIVERIES_BETWEEN_CRASHES: usize = 80;

#[derive(Clone, Copy, Default)]
pub struct Habits {
    pub source: &'static str,
    pub durable: Option<&'static str>,
    pub prefetch: Option<u32>,
    /// Gives up on each receive after a while. Otherwise a forgotten pull is never made again.
    pub polls: bool,
    pub selects: Option<Colour>,
    pub exclusive: bool,
    pub nacks: bool,
    pub rejects: bool,
    pub crashes: bool,
    pub comes_and_goes: bool,
    /// Where it publishes, in the transactions that acknowledge what it receives.
    pub commits_to: &'static [&'static str],
}

impl Habits {
    fn subscription(&self) -> Subscription {
        let plain = Subscription::new(self.source).durable(self.durable.unwrap_or_default());
        let selector = self.selects.map(|colour| format!("colour = '{colour:?}'"));
        let chosen = plain.selector(selector.unwrap_or_default()).exclusive(self.exclusive);
        self.prefetch.into_iter().fold(chosen, Subscription::prefetch)
    }

    fn settle(&self, delivery: &client::Delivery, rng: &mut Rng) -> (Settling, client::Settlement) {
        match rng.u8(..10) {
            0 if self.nacks => (Settling::Nack, delivery.nack()),
            1 if self.rejects => (Settling::Reject, delivery.reject()),
            _ => (Settling::Ack, delivery.ack()),
        }
    }
}

pub async fn consume(actor: Actor, habits: Habits, mut rng: Rng) -> Result<()> {
    if !habits.commits_to.is_empty() {
        return transact(&actor, habits, &mut rng).await;
    }
    let source = Source::new(habits.source, habits.durable);
    let subscribe = || actor.client.subscribe(habits.subscription());
    let mut until_crash = 0;
    'sessions: while let Some(mut consumer) = open(&actor, habits, subscribe).await? {
        let stay = if habits.comes_and_goes {
            Duration::from_millis(rng.u64(300..4_000))
        } else {
            Duration::MAX
        };
        let mut leaving = std::pin::pin!(actor.stop.run_until_cancelled(sleep(stay)));
        let mut next = Vec::new();
        loop {
            if next.is_empty() {
                let first = tokio::select! {
                    biased;
                    _ = &mut leaving => break,
                    event = receive(&actor, &mut consumer, habits.polls) => event?,
                };
                next = take(&actor, first, &mut consumer)?;
            }
            if source.is_live() {
                next.clear();
            }
            let new = || next.iter().filter(|(_, delivery)| !delivery.is_redelivered());
            if habits.crashes && until_crash == 0 && CRASH_HOLDING.contains(&new().count()) {
                let held = new().map(|(id, _)| id.clone()).collect();
                actor.history.record(Event::Crashed { consumer: actor.name.into(), held });
                crash(consumer);
                until_crash = DELIVERIES_BETWEEN_CRASHES;
                continue 'sessions;
            }
            until_crash = until_crash.saturating_sub(next.len());
            let settle = |(id, delivery): (Id, client::Delivery)| {
                let (how, settlement) = habits.settle(&delivery, &mut rng);
                (id, how, settlement)
            };
            let asked = Vec::from_iter(next.into_iter().map(settle));
            let answer = async |(id, how, settlement)| {
                (id, how, actor.call("a settlement", settlement).await)
            };
            let answers = futures::future::join_all(asked.into_iter().map(answer)).await;
            next = take(&actor, None, &mut consumer)?;
            for (id, how, result) in answers {
                // A stale token may be that of another delivery in the same request.
                let outcome = match actor.outcome(&result, &[Reason::StaleToken]) {
                    Outcome::Refused => Outcome::Unknown,
                    outcome => outcome,
                };
                actor.history.record(Event::Settled {
                    consumer: actor.name.into(),
                    id,
                    how,
                    outcome,
                });
            }
        }
        actor.history.record(Event::Closed { consumer: actor.name.into() });
        // What it could not hand back, the home takes back.
        let _ = actor.call("close", consumer.close()).await;
    }
    Ok(())
}

/// A consumer that a panic drops hands nothing back, so its home sees it vanish.
fn crash(consumer: client::Consumer) {
    let _ = panic::catch_unwind(AssertUnwindSafe(move || {
        let _dropped_while_unwinding = consumer;
        // Unlike `panic!`, this prints nothing.
        panic::resume_unwind(Box::new(()))
    }));
}

/// Tries until it has subscribed, or it is time to stop.
async fn open<T, F>(actor: &Actor, habits: Habits, subscribe: impl Fn() -> F) -> Result<Option<T>>
where
    F: Future<Output = Result<T, Error>>,
{
    while !actor.stop.is_cancelled() {
        let asked_us = actor.history.now_us();
        match actor.call("subscribe", subscribe()).await {
            Ok(opened) => {
                actor.history.record(Event::Subscribed {
                    consumer: actor.name.into(),
                    source: Source::new(habits.source, habits.durable),
                    asked_us,
                    selects: habits.selects.into_iter().collect(),
                    began_apart: false,
                    exclusive: habits.exclusive,
                });
                return Ok(Some(opened));
            }
            Err(error) if error.reason() == Reason::TimedOut => {}
            Err(error) => return Err(error).context("cannot subscribe"),
        }
    }
    Ok(None)
}

async fn receive(
    actor: &Actor,
    consumer: &mut client::Consumer,
    polls: bool,
) -> Result<Option<client::Event>, Error> {
    if polls {
        actor
            .call_within(RECEIVE_WAIT, "a timed receive", consumer.receive_within(RECEIVE_WAIT))
            .await
    } else {
        consumer.receive().await.map(Some)
    }
}

/// Records `first`, and all else that has arrived.
fn take(
    actor: &Actor,
    first: Option<client::Event>,
    consumer: &mut client::Consumer,
) -> Result<Vec<(Id, client::Delivery)>> {
    let mut deliveries = Vec::new();
    for event in first.into_iter().chain(std::iter::from_fn(|| consumer.buffered())) {
        match event {
            client::Event::Message(delivery) => {
                deliveries.push((actor.received(&delivery)?, delivery))
            }
            client::Event::Gap(gap) => {
                let reason = format!("{}: {}", gap.reason.as_str(), gap.detail);
                actor.history.record(Event::Gap { consumer: actor.name.into(), reason });
            }
            _ => {}
        }
    }
    Ok(deliveries)
}

/// Each try publishes under new numbers, so a commit that is half done shows as a message that is
/// lost, or that came though it was refused.
async fn transact(actor: &Actor, habits: Habits, rng: &mut Rng) -> Result<()> {
    let subscribe = || actor.client.transacted(habits.subscription());
    let Some(mut consumer) = open(actor, habits, subscribe).await? else { return Ok(()) };
    let mut number = 0;
    while let Some(first) = actor.stop.run_until_cancelled(consumer.receive()).await {
        let mut taken = vec![actor.received(&first?)?];
        for _ in 0..rng.u8(..3) {
            let wait = RECEIVE_WAIT / 10;
            let more =
                actor.call_within(wait, "a timed receive", consumer.receive_within(wait)).await?;
            taken.extend(more.map(|delivery| actor.received(&delivery)).transpose()?);
        }
        let mut made = Vec::new();
        for &destination in habits.commits_to {
            number += 1;
            let id = Id(actor.name.into(), number);
            consumer.publish(Message::new(destination, &body::write(&id, 50)))?;
            let (destination, options) = (destination.into(), Options::default());
            actor.history.record(Event::Sent {
                id: id.clone(),
                destination,
                transient: false,
                has_one_path: true,
                options,
            });
            made.push(id);
        }
        let outcome = if habits.nacks && rng.u8(..10) == 0 {
            consumer.rollback();
            Outcome::Refused
        } else {
            commit(actor, &mut consumer).await
        };
        for id in taken {
            let (consumer, how) = (actor.name.into(), Settling::Commit);
            actor.history.record(Event::Settled { consumer, id, how, outcome });
        }
        made.into_iter().for_each(|id| actor.history.record(Event::Published { id, outcome }));
    }
    let _ = actor.call("close", consumer.close()).await;
    Ok(())
}

async fn commit(actor: &Actor, consumer: &mut TransactedConsumer) -> Outcome {
    loop {
        let outcome = actor.outcome(
            &actor.call("commit", consumer.commit()).await,
            &[Reason::StaleToken, Reason::DiskFull],
        );
        if outcome != Outcome::Unknown || actor.stop.is_cancelled() {
            return outcome;
        }
    }
}
