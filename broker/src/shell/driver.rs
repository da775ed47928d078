//! The task that owns the core. It feeds it all that is waiting, then carries out what it
//! decided, so batches form by themselves.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Clock,
    bridge::Bridges,
    clients::Clients,
    data_dir::DataDir,
    handle::{Command, Handle, Inbox, unavailable},
};
use crate::core::{Failure, Input, Supervisor, Wiring};

const COMMANDS_PER_TURN: usize = 256;
const STATUS_EVERY_MS: u64 = 50;
const IDLE_MS: u64 = 60_000;
/// How long a stopping broker waits for the others to acknowledge what it has sent.
const DRAIN_MS: u64 = 1_000;

pub struct Driver {
    /// There is none until there is a plan.
    core: Option<Supervisor>,
    handle: Handle,
    data: Arc<DataDir>,
    clock: Clock,
    first_life: bool,
    clients: Clients,
    bridges: Bridges,
    status_due: u64,
    stopping_until: Option<u64>,
}

impl Driver {
    pub fn new(
        handle: Handle,
        data: Arc<DataDir>,
        clock: Clock,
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
            clock,
            first_life,
            clients: Clients::default(),
            status_due: 0,
            stopping_until: None,
        }
    }

    pub async fn run(mut self, inbox: Inbox, stop: CancellationToken) -> Result<(), String> {
        self.drive(inbox, stop).await.map_err(|failure| failure.to_string())
    }

    async fn drive(&mut self, mut inbox: Inbox, stop: CancellationToken) -> Result<(), Failure> {
        let mut commands = Vec::new();
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let mut stopped = std::pin::pin!(stop.cancelled());
        let mut timer_at = 0;
        loop {
            tokio::select! {
                biased;
                () = &mut stopped, if self.stopping_until.is_none() => self.begin_stopping()?,
                _ = inbox.recv_many(&mut commands, COMMANDS_PER_TURN) => {}
                () = &mut timer => timer_at = 0,
            }
            let now = self.clock.now();
            for (command, _permit) in commands.drain(..) {
                self.obey(command, now)?;
            }
            let deadline = self.finish_turn(now)?;
            let is_busy = || self.core.as_ref().is_some_and(Supervisor::is_busy);
            if self.stopping_until.is_some_and(|until| now >= until || !is_busy()) {
                return Ok(());
            }
            if deadline != timer_at {
                timer_at = deadline;
                timer
                    .as_mut()
                    .reset(Instant::now() + Duration::from_millis(deadline.saturating_sub(now)));
            }
        }
    }

    fn begin_stopping(&mut self) -> Result<(), Failure> {
        let now = self.clock.now();
        self.stopping_until = Some(now + DRAIN_MS);
        let dismissed = self.clients.dismiss("the broker is stopping", |_| true);
        dismissed.into_iter().try_for_each(|client| self.feed(Input::Disconnected { client }, now))
    }

    fn obey(&mut self, command: Command, now: u64) -> Result<(), Failure> {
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
            Command::Open { outlet, .. } if self.stopping_until.is_some() => {
                outlet.fail(unavailable("the broker is stopping"));
            }
            Command::Open { client, outlet, input } => {
                self.clients.open(client, outlet);
                self.feed(input, now)?;
            }
            Command::Produce { client, bytes, input } => {
                self.feed(input, now)?;
                self.core.iter().for_each(|core| self.clients.produced(core, client, bytes));
            }
            Command::Plan(wiring) => self.take_plan(*wiring, now)?,
            Command::Bridge(command) => {
                if let Some(input) = self.bridges.obey(command) {
                    self.feed(input, now)?;
                }
            }
        }
        Ok(())
    }

    /// Effects are carried out at once, so that a restart dismisses only the clients before it.
    fn feed(&mut self, input: Input, now: u64) -> Result<(), Failure> {
        let Some(core) = &mut self.core else { return Ok(()) };
        core.handle(input, now)?;
        core.take_effects().into_iter().for_each(|effect| self.clients.carry_out(core, effect));
        Ok(())
    }

    fn take_plan(&mut self, wiring: Wiring, now: u64) -> Result<(), Failure> {
        tracing::info!(epoch = wiring.plan().epoch, "a plan is in force");
        // Removed and added again under one name, it is a new broker to the others.
        if self.core.take_if(|core| core.wiring().me() != wiring.me()).is_some() {
            self.clients.dismiss("the broker has a new identity", |_| true);
            self.bridges = Bridges::new(self.handle.clone());
        }
        let shared = Arc::new(wiring.clone());
        self.handle.status.send_modify(|status| status.wiring = Some(shared.clone()));
        for peer in self.bridges.follow(shared) {
            self.feed(Input::Bridge { peer, up: false }, now)?;
        }
        if self.core.is_some() {
            return self.feed(Input::Plan(wiring.into()), now);
        }
        let incarnation = self.handle.status.borrow().incarnation;
        self.core = Some(Supervisor::new(wiring, incarnation, self.first_life, now));
        Ok(())
    }

    /// Returns when the next turn is due.
    fn finish_turn(&mut self, now: u64) -> Result<u64, Failure> {
        let Some(core) = &mut self.core else { return Ok(now + IDLE_MS) };
        core.poll(now)?;
        core.drain_packets().for_each(|(peer, packet)| self.bridges.push(peer, packet));
        core.take_effects().into_iter().for_each(|effect| self.clients.carry_out(core, effect));
        if now < self.status_due {
            return Ok(core.next_deadline().min(self.status_due));
        }
        self.status_due = now + STATUS_EVERY_MS;
        let (incarnation, report) = (core.incarnation(), core.report());
        self.handle.status.send_if_modified(|status| {
            if std::mem::replace(&mut status.incarnation, incarnation) != incarnation {
                let data = self.data.clone();
                tokio::task::spawn_blocking(move || data.save_incarnation(incarnation));
            }
            std::mem::replace(&mut status.report, report.clone()) != report
        });
        Ok(core.next_deadline())
    }
}
