//! The task that owns the core. It feeds it all that is waiting, then carries out what it
//! decided, so batches form by themselves.

use std::{sync::Arc, time::Duration};

use tokio::{
    task::{spawn_blocking, yield_now},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    bridge::Bridges,
    clients::Clients,
    data_dir::DataDir,
    handle::{Command, Handle, Inbox, Status, unavailable},
};
use crate::{
    core::{Fatal, Input, Store, Supervisor, Wiring},
    store::{Disk, Folder},
};

const COMMANDS_PER_TURN: usize = 256;
const STATUS_EVERY_MS: u64 = 50;
const IDLE_MS: u64 = 60_000;
/// How long a stopping broker waits for the others to acknowledge what it has sent.
const DRAIN_MS: u64 = 1_000;
const CLOSE_MS: u64 = 5_000;
/// How long a starting broker waits for the operator to judge its store, before it goes on without.
const VERDICT_WITHIN: Duration = Duration::from_secs(2);

pub struct Driver {
    /// There is none until there is a plan.
    core: Option<Supervisor>,
    handle: Handle,
    data: Arc<DataDir>,
    disk: Arc<dyn Disk>,
    first_life: bool,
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
    pub fn new(
        handle: Handle,
        data: Arc<DataDir>,
        disk: Folder,
        first_life: bool,
        stored: Option<Wiring>,
    ) -> Self {
        if let Some(wiring) = stored {
            // The control stream's first report must already carry it.
            handle.status.send_modify(|status| status.wiring = Some(Arc::new(wiring.clone())));
            handle.notify(Command::Plan(wiring.into()));
        }
        Self {
            core: None,
            bridges: Bridges::new(handle.clone()),
            handle,
            data,
            disk: Arc::new(disk),
            first_life,
            clients: Clients::default(),
            status_due: 0,
            phase: Phase::Serving,
        }
    }

    pub async fn run(mut self, inbox: Inbox, stop: CancellationToken) -> Result<(), String> {
        self.drive(inbox, stop).await.map_err(|failure| failure.to_string())
    }

    async fn drive(&mut self, mut inbox: Inbox, stop: CancellationToken) -> Result<(), Fatal> {
        let mut commands = Vec::new();
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let mut stopped = std::pin::pin!(stop.cancelled());
        let (mut timer_at, mut has_more) = (0, false);
        loop {
            tokio::select! {
                biased;
                () = &mut stopped, if self.phase == Phase::Serving => self.begin_stopping()?,
                _ = inbox.recv_many(&mut commands, COMMANDS_PER_TURN) => {}
                () = yield_now(), if has_more => {}
                () = &mut timer => timer_at = 0,
            }
            let mut now = self.handle.clock.now();
            for (command, _permit) in commands.drain(..) {
                self.obey(command, &mut now).await?;
            }
            let deadline = self.finish_turn(now)?;
            has_more = deadline <= now;
            match (self.phase, &mut self.core) {
                (Phase::Serving, _) => {}
                (_, None) => return Ok(()),
                (Phase::Draining { until }, Some(core))
                    if now >= until || !core.is_busy() && !core.is_writing() =>
                {
                    core.shut_down()?;
                    (self.phase, has_more) = (Phase::Closing { until: now + CLOSE_MS }, true);
                }
                (Phase::Closing { until }, Some(core)) if now >= until || !core.is_writing() => {
                    return Ok(());
                }
                _ => {}
            }
            if deadline != timer_at && !has_more {
                timer_at = deadline;
                timer.as_mut().reset(Instant::now() + Duration::from_millis(deadline - now));
            }
        }
    }

    async fn follow(&mut self, wiring: Wiring) -> Result<(), Fatal> {
        let wiring = match &self.core {
            None => self.start_core(wiring).await?,
            Some(core) if core.wiring().plan().epoch >= wiring.plan().epoch => return Ok(()),
            Some(core) if core.wiring().me() != wiring.me() => return Err(Fatal::NewIdentity),
            Some(_) => wiring,
        };
        self.take_plan(wiring, self.handle.clock.now())
    }

    /// The first plan says who this broker is, and so lets it open its store. Returns the plan
    /// that it starts on.
    async fn start_core(&mut self, first: Wiring) -> Result<Wiring, Fatal> {
        let (disk, policy) = (self.disk.clone(), first.policy().clone());
        let (opening, now) = (fastrand::u64(1..), self.handle.clock.now());
        let opened = spawn_blocking(move || Store::open(disk, opening, policy)?.begin(now)).await;
        let store =
            opened.unwrap_or_else(|failed| std::panic::resume_unwind(failed.into_panic()))?;

        // The stored plan is as old as the store, so only the operator can tell if that is too old.
        self.handle.status.send_modify(|status| {
            (status.report.epoch, status.report.store) = (first.plan().epoch, store.report());
        });
        let is_judged = |status: &Status| {
            let known = status.offered.as_ref().and_then(|wiring| wiring.known_store());
            known.is_some_and(|known| known.opening == opening)
        };
        let mut status = self.handle.status.subscribe();
        let _ = timeout(VERDICT_WITHIN, status.wait_for(is_judged)).await;
        let Status { incarnation, offered, .. } = &*status.borrow();
        let wiring = offered.as_deref().unwrap_or(&first).clone();
        if wiring.me() != first.me() {
            return Err(Fatal::NewIdentity);
        }
        let now = self.handle.clock.now();
        self.core =
            Some(Supervisor::new(wiring.clone(), store, *incarnation, self.first_life, now));
        Ok(wiring)
    }

    fn begin_stopping(&mut self) -> Result<(), Fatal> {
        let now = self.handle.clock.now();
        self.phase = Phase::Draining { until: now + DRAIN_MS };
        let dismissed = self.clients.dismiss("the broker is stopping", |_| true);
        dismissed.into_iter().try_for_each(|client| self.feed(Input::Disconnected { client }, now))
    }

    async fn obey(&mut self, command: Command, clock: &mut u64) -> Result<(), Fatal> {
        let now = *clock;
        match command {
            Command::Input(input) => {
                if let Input::Disconnected { client } = input {
                    self.clients.remove(client);
                }
                self.feed(input, now)?;
            }
            Command::Open { outlet, .. } if self.core.is_none() => {
                outlet.fail(unavailable("the broker has no plan from the operator yet"));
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
                self.core.iter().for_each(|core| self.clients.produced(core, client, bytes));
            }
            Command::Plan(wiring) => {
                self.follow(*wiring).await?;
                *clock = self.handle.clock.now();
            }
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
        let Some(core) = &mut self.core else { return Ok(()) };
        core.handle(input, now)?;
        core.take_effects().into_iter().for_each(|effect| self.clients.carry_out(core, effect));
        Ok(())
    }

    fn take_plan(&mut self, wiring: Wiring, now: u64) -> Result<(), Fatal> {
        tracing::info!(epoch = wiring.plan().epoch, "a plan is in force");
        let shared = Arc::new(wiring.clone());
        self.handle.status.send_modify(|status| status.wiring = Some(shared.clone()));
        for peer in self.bridges.follow(shared) {
            self.feed(Input::Bridge { peer, up: false }, now)?;
        }
        self.feed(Input::Plan(wiring.into()), now)?;
        if let Some(loss) = self.core.as_ref().and_then(Supervisor::loss) {
            tracing::error!("{loss}");
        }
        Ok(())
    }

    /// Returns when the next turn is due.
    fn finish_turn(&mut self, now: u64) -> Result<u64, Fatal> {
        let Some(core) = &mut self.core else { return Ok(now + IDLE_MS) };
        if let Some(job) = core.poll(now)? {
            let handle = self.handle.clone();
            spawn_blocking(move || handle.notify(Command::Input(Input::Written(job.run()))));
        }
        core.drain_packets().for_each(|(peer, packet)| self.bridges.push(peer, packet));
        core.take_effects().into_iter().for_each(|effect| self.clients.carry_out(core, effect));
        self.clients.follow_window(core);
        if now < self.status_due {
            return Ok(core.next_deadline().min(self.status_due));
        }
        self.status_due = now + STATUS_EVERY_MS;
        let (incarnation, report) = (core.incarnation(), core.report());
        self.handle.status.send_if_modified(|status| {
            if std::mem::replace(&mut status.incarnation, incarnation) != incarnation {
                let data = self.data.clone();
                spawn_blocking(move || data.save_incarnation(incarnation));
            }
            std::mem::replace(&mut status.report, report.clone()) != report
        });
        Ok(core.next_deadline())
    }
}
