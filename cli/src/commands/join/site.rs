//! A site on this machine: its agent, and the brokers that follow what that brings.

use std::{
    convert::Infallible,
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    agent::{Agent, Link, Step, View},
    observed::Observed,
    pki::Location,
    plan_loop::{Given, PlanLoop},
    server::ControlServer,
    sites::Invitation,
};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::{
    failure::Failure,
    local::{Folder, LocalBrokers, Secrets},
    output::note,
};

/// How long the brokers wait at a start for the first cluster to say whether they may run.
const VERDICT_WITHIN: Duration = Duration::from_secs(2);
/// Longer than the operator takes to notice that this machine's last run has gone.
const COPY_GRACE: Duration = Duration::from_secs(15);
/// For certificates that come due.
const LOOK_EVERY: Duration = Duration::from_secs(60);

pub struct Site {
    agent: Agent,
    invitation: Option<Invitation>,
    secrets: Secrets,
    server: ControlServer,
    plan_loop: PlanLoop,
    folder: Folder,
    port: u16,
    control: SocketAddr,
    /// `None` until the site knows which it has.
    brokers: Option<LocalBrokers>,
    started: Instant,
    copy_since: Option<Instant>,
    warnings: Vec<String>,
    is_attached: bool,
    is_ready: bool,
}

impl Site {
    pub fn new(
        network: String,
        invitation: Option<Invitation>,
        folder: Folder,
        port: u16,
        server: &ControlServer,
        control: SocketAddr,
    ) -> Self {
        Self {
            agent: Agent::new(server, network.clone()),
            invitation,
            secrets: Secrets::within(folder.path()),
            server: server.clone(),
            plan_loop: PlanLoop::new(server, network),
            folder,
            port,
            control,
            brokers: None,
            started: Instant::now(),
            copy_since: None,
            warnings: Vec::new(),
            is_attached: false,
            is_ready: false,
        }
    }

    /// Runs until the site cannot go on. What a restart would not cure is a failure of usage.
    pub async fn run(&mut self) -> Failure {
        let Err(failure): Result<Infallible, _> = async {
            loop {
                let view = self.update()?;
                self.judge(&view)?;
                self.follow(&view).await?;
                self.changed().await;
            }
        }
        .await;
        failure
    }

    pub async fn stop(mut self) {
        if let Some(brokers) = &mut self.brokers {
            brokers.stop().await;
        }
    }

    fn update(&mut self) -> Result<Box<View>, Failure> {
        let saved = match &self.brokers {
            Some(brokers) => brokers.plan().cloned(),
            None => self.folder.plan(&self.folder.load()?)?,
        };
        loop {
            let inventory =
                self.secrets.read(Agent::locations(&self.secrets.read([Location::Agent])?))?;
            let step = self.agent.update(
                &inventory,
                self.invitation.as_ref(),
                saved.as_ref(),
                SystemTime::now(),
            );
            match step.map_err(Failure::usage)? {
                Step::Write(writes) => {
                    writes.iter().try_for_each(|(at, files)| self.secrets.write(at, files))?
                }
                Step::Done(view) => return Ok(view),
            }
        }
    }

    /// Fails if the site may not run, and logs what else is wrong, once for each time that it arises.
    fn judge(
        &mut self,
        View { site, link, joining, problem, plan, has_joined, .. }: &View,
    ) -> Result<(), Failure> {
        self.copy_since =
            matches!(link, Link::Copy(_)).then(|| self.copy_since.unwrap_or_else(Instant::now));
        let trouble = match (joining, link) {
            (Some(Link::Refused(why)), _) => {
                let refusal = Failure::usage(format!("cannot join as site {site}: {why}"));
                return Err(with_way_out(
                    refusal,
                    *has_joined && !matches!(link, Link::Dismissed(_)),
                ));
            }
            (Some(Link::Away(why)), _) => Some(format!("cannot join yet: {why}; still trying")),
            (Some(_), _) | (_, Link::Dialling | Link::Attached) => None,
            (_, Link::Dismissed(why)) => {
                let data = self.folder.path().display();
                return Err(Failure::usage(format!(
                    "{why}. What its brokers hold stays in {data}"
                )));
            }
            (_, Link::Copy(why))
                if self.copy_since.is_some_and(|it| it.elapsed() >= COPY_GRACE) =>
            {
                return Err(Failure::usage(why));
            }
            (_, Link::Copy(_)) => {
                Some(format!("site {site} is attached already: waiting for that to end"))
            }
            (_, Link::Away(why) | Link::Refused(why)) => Some(format!(
                "cannot reach the first cluster's operator: {why}; going on without it"
            )),
        };
        let removal = plan.as_ref().filter(|plan| plan.is_removed(site)).map(|_| {
            format!(
                "site {site} has been taken out of the manifest, and takes no clients. If it holds \
                 messages, it waits until it is put back or `spanmq forget` gives them up"
            )
        });
        let warnings = Vec::from_iter(trouble.into_iter().chain(problem.clone()).chain(removal));
        warnings.iter().filter(|it| !self.warnings.contains(it)).for_each(|it| warn!("{it}"));
        if *link == Link::Attached && !self.is_attached {
            info!("attached as site {site}");
        }
        (self.warnings, self.is_attached) = (warnings, *link == Link::Attached);
        Ok(())
    }

    async fn follow(&mut self, view: &View) -> Result<(), Failure> {
        let Some(network) = view.network.clone() else { return Ok(()) };
        let brokers = match (&mut self.brokers, &view.link) {
            (_, Link::Dismissed(_)) | (None, Link::Copy(_)) => return Ok(()),
            (None, Link::Dialling) if self.started.elapsed() < VERDICT_WITHIN => return Ok(()),
            (Some(brokers), _) => {
                brokers.accept(network).await.map_err(Failure::failed)?;
                brokers
            }
            (None, _) => {
                let (folder, server) = (self.folder.clone(), self.server.clone());
                self.brokers.insert(
                    LocalBrokers::open(network, folder, self.port, server, self.control).await?,
                )
            }
        };
        let saved = brokers.plan().cloned();
        let given = Given {
            site: &view.site,
            plan: view.plan.as_ref(),
            saved: saved.as_ref(),
            ..Given::default()
        };
        let proposal = self.plan_loop.follow(given, brokers).await?;
        brokers.run().await?;
        let is_bridged =
            proposal.plan.is_some_and(|it| is_bridged(&it, &view.site, &proposal.observed));
        if is_bridged && !std::mem::replace(&mut self.is_ready, true) {
            note("ready");
        }
        Ok(())
    }

    async fn changed(&mut self) {
        let now = Instant::now();
        let times = [self.started + VERDICT_WITHIN]
            .into_iter()
            .chain(self.copy_since.map(|it| it + COPY_GRACE));
        let due = times.filter(|it| *it > now).fold(now + LOOK_EVERY, Instant::min);
        tokio::select! {
            _ = self.server.changed() => {}
            Some(()) = async { self.brokers.as_mut()?.changed().await; Some(()) } => {}
            () = sleep_until(due) => {}
        }
    }
}

/// A bad invitation must not make a site that works look broken.
pub fn with_way_out(refusal: Failure, has_joined: bool) -> Failure {
    match has_joined {
        true => refusal
            .followed_by("This folder has joined before: with only --data it goes on as it was"),
        false => refusal,
    }
}

/// Whether each of the site's brokers serves, and reaches the default home and some other site.
fn is_bridged(plan: &Plan, site: &str, observed: &Observed) -> bool {
    let leaders: Option<Vec<_>> =
        plan.brokers_at(site).map(|it| observed.brokers.get(&it.name)).collect();
    let mut elsewhere = plan.brokers.iter().filter(|it| it.site != site);
    leaders.is_some_and(|leaders| {
        elsewhere.any(|other| leaders.iter().any(|it| it.bridges_up.contains(&other.id)))
            && leaders.iter().all(|it| {
                it.store.is_some()
                    && it.reachable > 0
                    && !it.unreachable.contains(&plan.default_home)
            })
    })
}
