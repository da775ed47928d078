//! Producers and consumers on other people's clients: failing over between brokers, or behind a sidecar.

mod remote;

use std::{collections::HashSet, sync::atomic::AtomicBool, time::Duration};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use spanmq_client::Reason;
use spanmq_model::{Event, Id, Options, Outcome, Settling, Source};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::remote::{Got, Remote, Thrown};
pub use self::remote::{Library, Mode, SIDECAR, start};
use super::{
    body,
    consumer::{Habits, RECEIVE_WAIT},
    producer::{Output, REFUSALS},
};
use crate::history::History;

/// How a client connects.
#[derive(Clone, Copy)]
pub struct Settings {
    pub library: Library,
    pub mode: Mode,
    /// More of a JMS URL's.
    pub options: &'static str,
}

pub struct Client {
    pub name: &'static str,
    /// Or [`SIDECAR`].
    pub brokers: &'static str,
    pub settings: Settings,
    pub history: History,
    pub stop: CancellationToken,
    pub rng: Rng,
}

impl Client {
    async fn connect(&mut self, more: &str) -> Result<Remote> {
        let Settings { library, mode, options } = self.settings;
        if library != Library::Jms {
            return Remote::connect_python(library, self.name, self.brokers, &mut self.rng).await;
        }
        let options = [more, options].join("&");
        Remote::connect_jms(self.brokers, options.trim_start_matches('&'), mode, &mut self.rng)
            .await
    }

    /// A client that fails over cannot tell whether an earlier try of a refused call took effect.
    fn refused(&self) -> Outcome {
        if self.brokers == SIDECAR { Outcome::Refused } else { Outcome::Unknown }
    }

    fn record_sent(&self, id: &Id, destination: &str, transient: bool) {
        self.history.record(Event::Sent {
            id: id.clone(),
            destination: destination.into(),
            transient,
            has_one_path: !transient,
            options: Options::default(),
        });
    }

    fn record_received(&self, id: &Id, redelivered: bool) {
        let (consumer, id) = (self.name.into(), id.clone());
        self.history.record(Event::Received {
            consumer,
            id,
            redelivered,
            failures: 0,
            stamp: None,
        });
    }

    fn record_settled(&self, id: Id, how: Settling, outcome: Outcome) {
        self.history.record(Event::Settled { consumer: self.name.into(), id, how, outcome });
    }

    /// Each send waits for its confirm.
    pub async fn produce(mut self, output: Output, is_behind: &AtomicBool) -> Result<()> {
        let mut remote = self.connect("jms.alwaysSyncSend=true").await?;
        let (mut number, transient) = (0, output.transient);
        while self.stop.run_until_cancelled(output.pause(is_behind, &mut self.rng)).await.is_some()
        {
            let to = *self.rng.choice(output.destinations).context("there is no destination")?;
            for _ in 0..self.rng.u32(output.burst.clone()) {
                number += 1;
                let id = Id(self.name.into(), number);
                let body = output.body(&id, &mut self.rng);
                self.record_sent(&id, to, transient);
                let outcome = match remote.call(&format!("send {to} {transient}"), &body).await? {
                    Ok(()) => Outcome::Confirmed,
                    Err(it) if it.is_any_of(&[Reason::OutcomeUnknown]) => Outcome::Unknown,
                    Err(it) if it.is_any_of(&REFUSALS) => self.refused(),
                    Err(Thrown(why)) => bail!("cannot send: {why}"),
                };
                self.history.record(Event::Published { id, outcome });
            }
        }
        Ok(())
    }

    pub async fn consume(mut self, habits: Habits) -> Result<()> {
        let prefetch = habits.prefetch.map(|count| format!("jms.prefetchPolicy.all={count}"));
        let mut remote = self.connect(&prefetch.unwrap_or_default()).await?;
        if self.settings.mode == Mode::Transacted {
            self.subscribe(&mut remote, habits).await?;
            return self.transact(&mut remote, habits).await;
        }
        let wait =
            if habits.polls || habits.comes_and_goes { RECEIVE_WAIT } else { Duration::ZERO };
        while !self.stop.is_cancelled() {
            let is_live = self.subscribe(&mut remote, habits).await?.is_live();
            let leaves_at = Instant::now() + Duration::from_millis(self.rng.u64(300..4_000));
            while !(self.stop.is_cancelled() || habits.comes_and_goes && Instant::now() > leaves_at)
            {
                let (id, marked) = match remote.receive(wait, &self.stop).await? {
                    Got::Message(id, marked) => (id, marked),
                    Got::AnotherConsumer => {
                        self.history.record(Event::Closed { consumer: self.name.into() });
                        self.record_subscribed(habits, self.history.now_us());
                        continue;
                    }
                    Got::Nothing => continue,
                };
                self.record_received(&id, marked);
                if self.settings.mode == Mode::ClientAcknowledge && !self.stop.is_cancelled() {
                    remote.must("acknowledge").await?;
                }
                // None of them learns the outcome of an acknowledgement.
                if !is_live {
                    self.record_settled(id, Settling::Ack, Outcome::Unknown);
                }
            }
            self.history.record(Event::Closed { consumer: self.name.into() });
            if !self.stop.is_cancelled() {
                remote.must("close").await?;
            }
        }
        Ok(())
    }

    async fn subscribe(&self, remote: &mut Remote, habits: Habits) -> Result<Source> {
        let asked_us = self.history.now_us();
        let request = match habits.durable {
            Some(name) => format!("subscribe {} {name}", habits.source),
            None => format!("consume {}", habits.source),
        };
        remote.must(&request).await?;
        Ok(self.record_subscribed(habits, asked_us))
    }

    fn record_subscribed(&self, habits: Habits, asked_us: u64) -> Source {
        let source = Source::new(habits.source, habits.durable);
        self.history.record(Event::Subscribed {
            consumer: self.name.into(),
            source: source.clone(),
            asked_us,
            selects: Vec::new(),
            began_apart: false,
            exclusive: false,
        });
        self.history.record(Event::HearsNoGaps { consumer: self.name.into() });
        source
    }

    /// Each try publishes under new numbers, as the Rust client's transactions do.
    async fn transact(&mut self, remote: &mut Remote, habits: Habits) -> Result<()> {
        let (mut number, mut rolled_back) = (0, HashSet::new());
        while !self.stop.is_cancelled()
            && let Got::Message(taken, marked) = remote.receive(Duration::ZERO, &self.stop).await?
        {
            // The client redelivers from its own memory, which says nothing of what the home has sent.
            if !(rolled_back.remove(&taken) && marked) {
                self.record_received(&taken, marked);
            }
            if self.stop.is_cancelled() {
                break;
            }
            let mut made = Vec::new();
            for &to in habits.commits_to {
                number += 1;
                let id = Id(self.name.into(), number);
                self.record_sent(&id, to, false);
                if let Err(Thrown(why)) =
                    remote.call(&format!("send {to} false"), &body::write(&id, 50)).await?
                {
                    bail!("cannot send in a transaction: {why}");
                }
                made.push(id);
            }
            let outcome = if habits.nacks && self.rng.u8(..10) == 0 {
                remote.must("rollback").await?;
                Outcome::Refused
            } else {
                self.commit(remote).await?
            };
            if outcome != Outcome::Confirmed {
                rolled_back.insert(taken.clone());
            }
            self.record_settled(taken, Settling::Commit, outcome);
            made.into_iter().for_each(|id| self.history.record(Event::Published { id, outcome }));
        }
        Ok(())
    }

    async fn commit(&self, remote: &mut Remote) -> Result<Outcome> {
        let Err(thrown) = remote.call("commit", &[]).await? else { return Ok(Outcome::Confirmed) };
        // A client that fails over reports whatever was under way as rolled back.
        let is_explained =
            self.brokers != SIDECAR || thrown.is_any_of(&[Reason::StaleToken, Reason::DiskFull]);
        if !(thrown.is_rollback() && is_explained) {
            bail!("cannot commit: {}", thrown.0);
        }
        Ok(self.refused())
    }
}
