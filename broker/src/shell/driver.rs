//! Owns the core for one tenure. It feeds it all that is waiting, then carries out what it
//! decided, so batches form by themselves.

use std::{sync::Arc, time::Duration};

use futures::future::{BoxFuture, OptionFuture};
use spanmq_engine::{ClientId, Effect, Fatal, Input, Supervisor, Wiring};
use spanmq_store::Finished;
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    bridge::Bridges,
    handle::{Command, Inbox, unavailable},
    outlets::Clients,
    process::Process,
    tenure::{Tenure, Writer},
};

const COMMANDS_PER_TURN: usize = 256;
const STATUS_EVERY_MS: u64 = 50;
const CLOSE_MS: u64 = 5_000;
const LEASE_RECHECK: Duration = Duration::from_millis(5);

pub struct Driver {
    core: Supervisor,
    process: Arc<Process>,
    writer: Box<dyn Writer>,
    writing: Option<BoxFuture<'static, Finished>>,
    write_began: Instant,
    /// How many writes have ended, and how long they took.
    commits: (u64, Duration),
    resign: CancellationToken,
    drain_ms: u64,
    clients: Clients,
    bridges: Bridges,
    status_due: u64,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// The clients have been sent away, and what they sent is still going out.
    Draining {
        until: u64,
    },
    /// The log is writing its last.
    Closing {
        until: u64,
    },
}

impl Driver {
    pub fn new(process: Arc<Process>, tenure: Tenure) -> Self {
        let Tenure { store, wiring, writer, resign, drain_ms } = tenure;
        // It starts on the latest plan, which may have the verdict on its store.
        let wiring = process.wiring().filter(|latest| latest.me() == wiring.me()).unwrap_or(wiring);
        let (first_life, now) = (process.take_first_life(), process.handle.clock.now());
        Self {
            core: Supervisor::new((*wiring).clone(), store, process.incarnation(), first_life, now)
                .configured(process.config.replica, process.config.trace_steps),
            bridges: Bridges::new(process.handle.clone()),
            process,
            writer,
            writing: None,
            write_began: Instant::now(),
            commits: Default::default(),
            resign,
            drain_ms,
            clients: Clients::default(),
            status_due: 0,
            phase: Phase::Serving,
        }
    }

    pub async fn run(&mut self, inbox: &mut Inbox) -> Result<(), Fatal> {
        let wiring = self.process.wiring().map_or(self.core.wiring().clone(), |it| (*it).clone());
        let now = self.read_clocks();
        self.take_plan(wiring, now)?;

        let mut commands = Vec::new();
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let mut resigned = std::pin::pin!(self.resign.clone().cancelled_owned());
        let (mut timer_at, mut has_more) = (0, false);
        loop {
            let mut written = None;
            tokio::select! {
                biased;
                () = &mut resigned, if self.phase == Phase::Serving => self.begin_stopping()?,
                Some(finished) = OptionFuture::from(self.writing.as_mut()) => {
                    (written, self.writing) = (Some(finished), None);
                    self.commits = (self.commits.0 + 1, self.commits.1 + self.write_began.elapsed());
                    while commands.len() < COMMANDS_PER_TURN && let Ok(command) = inbox.try_recv() {
                        commands.push(command);
                    }
                }
                _ = inbox.recv_many(&mut commands, COMMANDS_PER_TURN) => {}
                () = yield_now(), if has_more => {}
                () = &mut timer => timer_at = 0,
            }
            // A leader that was paused must not deliver what its successor has delivered since.
            while !self.writer.may_serve() {
                sleep(LEASE_RECHECK).await;
            }
            let now = self.read_clocks();
            self.core.set_refused(self.process.handle.refusals.total());
            written.map_or(Ok(()), |finished| self.feed(Input::Written(finished), now))?;
            for (command, _permit) in commands.drain(..) {
                self.obey(command, now)?;
            }
            let mut deadline = self.finish_turn(now)?;
            match self.phase {
                Phase::Serving => {}
                Phase::Draining { until } if now >= until || self.is_idle() => {
                    self.core.shut_down()?;
                    (self.phase, deadline) = (Phase::Closing { until: now + CLOSE_MS }, now);
                }
                Phase::Closing { .. } if !self.core.is_writing() => return Ok(()),
                Phase::Closing { until } if now >= until => return Err(Fatal::Unwritten),
                Phase::Draining { until } | Phase::Closing { until } => {
                    deadline = deadline.min(until)
                }
            }
            has_more = deadline <= now;
            if deadline != timer_at && !has_more {
                timer_at = deadline;
                timer.as_mut().reset(Instant::now() + Duration::from_millis(deadline - now));
            }
        }
    }

    /// Gives the monotonic time, and tells the core if the wall clock has been set.
    fn read_clocks(&mut self) -> u64 {
        let (clock, known) = (self.process.handle.clock, self.core.clock_step());
        let now = clock.now();
        if let Some(step) = clock.new_step(known, now) {
            tracing::info!(ms = step.0 - known.0, "the wall clock was set");
            self.core.set_clock_step(step);
        }
        now
    }

    fn is_idle(&self) -> bool {
        !self.core.is_busy() && !self.core.is_writing()
    }

    /// Sends every client away.
    pub fn dismiss(&mut self, why: &str) -> Vec<ClientId> {
        self.clients.dismiss(why, |_| true)
    }

    fn begin_stopping(&mut self) -> Result<(), Fatal> {
        let now = self.process.handle.clock.now();
        self.phase = Phase::Draining { until: now + self.drain_ms };
        self.core.begin_stopping();
        let dismissed = self.dismiss("the broker is stopping");
        dismissed.into_iter().try_for_each(|client| self.feed(Input::Disconnected { client }, now))
    }

    fn obey(&mut self, command: Command, now: u64) -> Result<(), Fatal> {
        match command {
            Command::Input(input) => {
                if let Input::Disconnected { client } = input {
                    self.clients.remove(client);
                }
                self.feed(input, now)?;
            }
            Command::Open { outlet, .. } if self.phase != Phase::Serving => {
                outlet.fail(unavailable("the broker is stopping"));
            }
            Command::Open { client, outlet, input, once } => {
                self.clients.open(client, outlet, once);
                self.feed(input, now)?;
            }
            Command::Produce { client, bytes, input } => {
                self.feed(input, now)?;
                self.clients.produced(&self.core, client, bytes);
            }
            Command::Dismiss { client, why } => {
                if self.clients.dismiss_one(client, why) {
                    self.feed(Input::Disconnected { client }, now)?;
                }
            }
            Command::Plan(wiring) if wiring.plan().epoch <= self.core.wiring().plan().epoch => {}
            Command::Plan(wiring) => self.take_plan(*wiring, now)?,
            Command::Measure(reply) => _ = reply.send((self.core.gauges(), self.commits)),
            Command::Bridge(command) => {
                if let Some(input) = self.bridges.obey(command) {
                    self.feed(input, now)?;
                }
            }
        }
        Ok(())
    }

    /// Effects are carried out at once, so that a restart dismisses only the clients before it.
    fn feed(&mut self, input: Input, now: u64) -> Result<(), Fatal> {
        self.core.handle(input, now)?;
        self.carry_out_effects();
        Ok(())
    }

    fn carry_out_effects(&mut self) {
        for effect in self.core.take_effects() {
            if let Effect::Denied(error) = &effect {
                self.process.handle.refusals.record(error, None);
            }
            self.clients.carry_out(&self.core, effect);
        }
    }

    fn take_plan(&mut self, wiring: Wiring, now: u64) -> Result<(), Fatal> {
        if wiring.me() != self.core.wiring().me() {
            return Err(Fatal::NewIdentity);
        }
        tracing::info!(epoch = wiring.plan().epoch, "a plan is in force");
        let shared = Arc::new(wiring.clone());
        self.process.handle.status.send_modify(|status| status.wiring = Some(shared.clone()));
        for peer in self.bridges.follow(shared) {
            self.feed(Input::Bridge { peer, up: false }, now)?;
        }
        self.feed(Input::Plan(wiring.into()), now)?;
        if let Some(loss) = self.core.loss() {
            tracing::error!("{loss}");
        }
        Ok(())
    }

    /// Returns when the next turn is due.
    fn finish_turn(&mut self, now: u64) -> Result<u64, Fatal> {
        if let Some(job) = self.core.poll(now)? {
            (self.writing, self.write_began) = (Some(self.writer.write(job)), Instant::now());
        }
        self.core.drain_packets().for_each(|(peer, packet)| self.bridges.push(peer, packet));
        self.carry_out_effects();
        self.clients.follow_window(&self.core);
        if now < self.status_due {
            return Ok(self.core.next_deadline().min(self.status_due));
        }
        self.status_due = now + STATUS_EVERY_MS;
        self.process.raise_incarnation(self.core.incarnation());
        let (status, report) = (&self.process.handle.status, self.core.report());
        status.send_if_modified(|it| std::mem::replace(&mut it.report, report.clone()) != report);
        Ok(self.core.next_deadline())
    }
}
