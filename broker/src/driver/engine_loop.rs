//! Drives the engine through one run. Each turn feeds it all that is waiting, and then carries out
//! what it decided, so batches form by themselves.

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use spanmq_api::unavailable;
use spanmq_engine::{ClientId, Effect, Fatal, Input, Store, Supervisor, Wiring};
use spanmq_front::OnWake;
use spanmq_store::{Fetched, Finished, Job};
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::cut_off::CutOff;
use crate::{
    auth::Refusals,
    bridge::Bridges,
    control::OperatorClient,
    inbox::{Command, Held, Inbox, Responders},
    process::{Process, blocking},
    timings::Timings,
};

const COMMANDS_PER_TURN: usize = 256;
const STATUS_EVERY_MS: u64 = 50;
const CLOSE_MS: u64 = 5_000;
const LEASE_RECHECK: Duration = Duration::from_millis(5);

/// Carries out the jobs of the engine's log.
pub trait LogWriter: Send + Sync {
    /// It may never end, if the run is about to.
    fn write(&self, job: Job) -> BoxFuture<'static, Finished>;

    /// False while another replica could be leading.
    fn may_serve(&self) -> bool;
}

/// What one run of the engine starts with. A lone broker has one run, and a replica has one each
/// time that it leads.
pub struct EngineRun {
    pub store: Store,
    /// The plan that the store was opened with.
    pub wiring: Arc<Wiring>,
    pub writer: Box<dyn LogWriter>,
    /// Asks the engine to finish what is under way and end.
    pub stop: CancellationToken,
    /// How long the other brokers then have to acknowledge what it has sent.
    pub drain_ms: u64,
}

/// Owns the engine for one run.
pub struct Driver {
    engine: Supervisor,
    process: Arc<Process>,
    writer: Box<dyn LogWriter>,
    writing: Option<BoxFuture<'static, Finished>>,
    write_began: Instant,
    reading: Option<BoxFuture<'static, Fetched>>,
    timings: Timings,
    stop: CancellationToken,
    drain_ms: u64,
    clients: Responders,
    bridges: Bridges,
    refusals: Arc<Refusals>,
    operator: OperatorClient,
    cut_off: CutOff,
    status_due: u64,
    phase: Phase,
}

/// Each phase of a stop has the time by which it must end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// The clients have been sent away, and what they sent is still going out.
    Draining(u64),
    /// The log is writing its last.
    Closing(u64),
}

impl Driver {
    pub fn new(
        process: Arc<Process>,
        bridges: Bridges,
        refusals: Arc<Refusals>,
        operator: OperatorClient,
        run: EngineRun,
    ) -> Self {
        let EngineRun { store, wiring, writer, stop, drain_ms } = run;
        // It starts on the latest plan, which may have the verdict on its store.
        let wiring =
            process.status.plan().filter(|latest| latest.me() == wiring.me()).unwrap_or(wiring);
        let (is_first_start, now) = (process.take_first_start(), process.clock.now());
        let incarnation = process.status.borrow().incarnation;
        Self {
            engine: Supervisor::new((*wiring).clone(), store, incarnation, is_first_start, now)
                .configured(process.config.replica, process.config.trace_steps)
                .within(process.config.budget.clone()),
            bridges,
            refusals,
            operator,
            cut_off: CutOff::default(),
            process,
            writer,
            writing: None,
            reading: None,
            write_began: Instant::now(),
            timings: Timings::default(),
            stop,
            drain_ms,
            clients: Responders::default(),
            status_due: 0,
            phase: Phase::Serving,
        }
    }

    pub async fn run(&mut self, inbox: &mut Inbox) -> Result<(), Fatal> {
        let wiring =
            self.process.status.plan().map_or(self.engine.wiring().clone(), |it| (*it).clone());
        let now = self.read_clocks();
        self.take_plan(wiring, now)?;

        let mut commands = Vec::new();
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let mut stopped = OnWake::new(self.stop.clone().cancelled_owned());
        let (mut timer_at, mut has_more) = (0, false);
        loop {
            let mut written = None;
            tokio::select! {
                biased;
                () = &mut stopped, if self.phase == Phase::Serving => self.begin_stopping()?,
                Some(finished) = OptionFuture::from(self.writing.as_mut()) => {
                    (written, self.writing) = (Some(finished), None);
                    self.timings.note_commit(self.write_began.elapsed());
                    take_waiting(inbox, &mut commands);
                }
                Some(fetched) = OptionFuture::from(self.reading.as_mut()) => {
                    self.reading = None;
                    commands.push((Command::Input(Input::Fetched(fetched)), (None, None)));
                    take_waiting(inbox, &mut commands);
                }
                _ = inbox.recv_many(&mut commands, COMMANDS_PER_TURN) => {}
                () = yield_now(), if has_more => {}
                // A timer that is due would win before the yield has let any other task run.
                () = &mut timer, if !has_more => timer_at = 0,
            }
            // A leader that was paused must not deliver what its successor has delivered since.
            while !self.writer.may_serve() {
                sleep(LEASE_RECHECK).await;
            }
            let now = self.read_clocks();
            self.engine.set_refused(self.refusals.total());
            written.map_or(Ok(()), |finished| self.feed(Input::Written(finished), now))?;
            for (command, _held) in commands.drain(..) {
                self.apply(command, now)?;
            }
            self.poll_engine(now)?;
            self.timings.note_turn(now, self.process.clock.now());
            let mut deadline = self.finish_turn(now)?;
            match self.phase {
                Phase::Serving => {}
                Phase::Draining(until) if now >= until || self.is_idle() => {
                    self.engine.shut_down()?;
                    (self.phase, deadline) = (Phase::Closing(now + CLOSE_MS), now);
                }
                Phase::Closing(..) if !self.engine.is_writing() => return Ok(()),
                Phase::Closing(until) if now >= until => return Err(Fatal::Unwritten),
                Phase::Draining(until) | Phase::Closing(until) => deadline = deadline.min(until),
            }
            has_more = deadline <= now;
            if deadline != timer_at && !has_more {
                timer_at = deadline;
                timer.as_mut().reset(Instant::now() + Duration::from_millis(deadline - now));
            }
        }
    }

    /// Gives the monotonic time, and tells the engine if the wall clock has been set.
    fn read_clocks(&mut self) -> u64 {
        let (clock, known) = (self.process.clock, self.engine.clock_step());
        let now = clock.now();
        if let Some(step) = clock.new_step(known, now) {
            tracing::info!(ms = step.0 - known.0, "the wall clock was set");
            self.engine.set_clock_step(step);
        }
        now
    }

    fn is_idle(&self) -> bool {
        !self.engine.is_busy() && !self.engine.is_writing()
    }

    /// Sends every client away.
    pub fn dismiss(&mut self, why: &str) -> Vec<ClientId> {
        self.clients.dismiss(why, |_| true)
    }

    fn dismiss_one(&mut self, client: ClientId, why: &str, now: u64) -> Result<(), Fatal> {
        match self.clients.dismiss_one(client, why) {
            true => self.feed(Input::Disconnected { client }, now),
            false => Ok(()),
        }
    }

    fn begin_stopping(&mut self) -> Result<(), Fatal> {
        let now = self.process.clock.now();
        self.phase = Phase::Draining(now + self.drain_ms);
        self.engine.begin_stopping();
        let dismissed = self.dismiss("the broker is stopping");
        dismissed.into_iter().try_for_each(|client| self.feed(Input::Disconnected { client }, now))
    }

    fn apply(&mut self, command: Command, now: u64) -> Result<(), Fatal> {
        match command {
            Command::Input(input) => {
                if let Input::Disconnected { client } = input {
                    self.clients.remove(client);
                    self.cut_off.remove(client);
                }
                self.feed(input, now)?;
            }
            Command::Open { responder, .. } if self.phase != Phase::Serving => {
                responder.fail(unavailable("the broker is stopping"));
            }
            Command::Open { client, responder, input, unsafe_to_repeat, mobility } => {
                if !self.cut_off.admit(&self.engine, client, mobility, &input) {
                    responder.fail(spanmq_api::cut_off());
                    return Ok(());
                }
                self.clients.open(client, responder, unsafe_to_repeat);
                self.feed(input, now)?;
            }
            Command::Produce { client, bytes, input } => {
                self.feed(input, now)?;
                self.clients.produced(&self.engine, client, bytes);
            }
            Command::Dismiss { client, why } => self.dismiss_one(client, why, now)?,
            Command::Plan(wiring) if !wiring.plan().is_after(self.engine.wiring().plan()) => {}
            Command::Plan(wiring) => self.take_plan(*wiring, now)?,
            Command::Measure(reply) => _ = reply.send((self.engine.gauges(), self.timings)),
            Command::Bridge(command) => {
                if let Some(input) = self.bridges.apply(command) {
                    self.feed(input, now)?;
                }
            }
        }
        Ok(())
    }

    /// Effects are carried out at once, so that a restart dismisses only the clients before it.
    fn feed(&mut self, input: Input, now: u64) -> Result<(), Fatal> {
        self.engine.handle(input, now)?;
        self.carry_out_effects();
        Ok(())
    }

    fn carry_out_effects(&mut self) {
        for effect in self.engine.take_effects() {
            if let Effect::Denied(error) = &effect {
                self.refusals.record(error, None);
            }
            self.clients.carry_out(&self.engine, effect);
        }
    }

    fn take_plan(&mut self, wiring: Wiring, now: u64) -> Result<(), Fatal> {
        if wiring.me() != self.engine.wiring().me() {
            return Err(Fatal::NewIdentity);
        }
        tracing::info!(epoch = wiring.plan().epoch, "a plan is in force");
        let shared = Arc::new(wiring.clone());
        self.process.status.send_modify(|status| status.serving_plan = Some(shared.clone()));
        for peer in self.bridges.follow(shared) {
            self.feed(Input::Bridge { peer, up: false }, now)?;
        }
        self.feed(Input::Plan(wiring.into()), now)?;
        if let Some(loss) = self.engine.loss() {
            tracing::error!("{loss}");
        }
        Ok(())
    }

    /// Starts the engine's jobs, and gives its packets to the bridges.
    fn poll_engine(&mut self, now: u64) -> Result<(), Fatal> {
        if let Some(job) = self.engine.poll(now)? {
            (self.writing, self.write_began) = (Some(self.writer.write(job)), Instant::now());
        }
        if let Some(job) = self.engine.take_read() {
            self.reading = Some(blocking(move || job.run()).boxed());
        }
        let caps = self.engine.queue_caps();
        for (peer, packet) in self.engine.drain_packets() {
            self.bridges.push(peer, packet, caps);
            self.timings.packets += 1;
        }
        Ok(())
    }

    /// Returns when the next turn is due.
    fn finish_turn(&mut self, now: u64) -> Result<u64, Fatal> {
        self.carry_out_effects();
        self.clients.follow_window(&self.engine);
        if now < self.status_due {
            return Ok(self.engine.next_deadline().min(self.status_due));
        }
        self.status_due = now + STATUS_EVERY_MS;
        self.process.raise_incarnation(self.engine.incarnation());
        let (status, report) = (&self.process.status, self.engine.report());
        status.send_if_modified(|it| std::mem::replace(&mut it.report, report.clone()) != report);
        self.engine.set_in_step(&status.borrow().replica.in_step);
        let (lost, hears_operator) = (&report.unreachable, self.operator.is_attached());
        let leaving = self.cut_off.review(&self.engine, lost, hears_operator, now);
        leaving
            .iter()
            .try_for_each(|client| self.dismiss_one(*client, spanmq_api::CUT_OFF, now))?;
        Ok(if leaving.is_empty() { self.engine.next_deadline() } else { now })
    }
}

fn take_waiting(inbox: &mut Inbox, commands: &mut Vec<(Command, Held)>) {
    let room = COMMANDS_PER_TURN - commands.len();
    commands.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(room));
}
