//! One network of broker processes under its operator, and the waiting for it.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use fastrand::Rng;
use spanmq_api::{internal::v1::PlannedBroker, v1::InviteSiteRequest};
use spanmq_client::{Client, internal::ask};
use spanmq_control::plan::{broker_name, named_links};
use spanmq_model::{Event, Phase, progress};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    crowd,
    disks::Disks,
    history::History,
    network::{self, Node},
    operator::{FIRST_HOMES, Homes, Operator, Sizes},
    processes::{Processes, Program},
    secrets::Secrets,
    wide_area::{HUB, SITES, WideArea},
    witness::Witness,
    workloads::connect_to,
};

const POLL: Duration = Duration::from_millis(50);
const BEHIND_AFTER: Duration = Duration::from_secs(2);

pub struct Cluster {
    pub history: History,
    pub operator: Operator,
    pub processes: Processes,
    /// These two are set for a network with sites.
    pub wide_area: Option<Arc<WideArea>>,
    pub secrets: Option<Secrets>,
    pub sizes: Sizes,
    pub homes: Homes,
    /// Greedy and stalled clients, until the next healing.
    pub crowd: JoinSet<()>,
    /// How long it may take to come together, at the start or after faults.
    pub patience: Duration,
    /// Consumers have been waited for a while. On a busy machine, one that pulls can work its
    /// backlog off only if the producers ease up.
    pub is_behind: Arc<AtomicBool>,
    /// Set once the planner has been killed for good.
    witness: Option<Witness>,
    healed_at: Instant,
}

impl Cluster {
    pub fn new(
        program: Program,
        folder: &Path,
        disks: Disks,
        sizes: Sizes,
        wide_area: Option<Arc<WideArea>>,
        patience: Duration,
    ) -> Result<Self> {
        let (history, secrets) = (History::new(), wide_area.as_ref().map(|_| Secrets::new(folder)));
        let operator = Operator::new(&sizes, secrets.clone(), history.clone())?;
        let processes = Processes::new(program, folder, disks, secrets.clone(), history.clone());
        let (homes, is_behind) = (FIRST_HOMES, Arc::default());
        Ok(Self {
            history,
            operator,
            processes,
            wide_area,
            secrets,
            sizes,
            homes,
            crowd: JoinSet::new(),
            patience,
            is_behind,
            witness: None,
            healed_at: Instant::now(),
        })
    }

    pub async fn start(&mut self) -> Result<()> {
        self.heal().await?;
        if let Some(secrets) = self.secrets.clone() {
            self.invite(&secrets).await?;
        }
        if let Some(why) = self.wait_out(Self::unsettled).await? {
            bail!("the network did not start: {why}");
        }
        Ok(())
    }

    /// Each site joins as soon as it has its invitation.
    async fn invite(&mut self, secrets: &Secrets) -> Result<()> {
        if self.wait_out(|it| it.leader(HUB).is_none().then_some(())).await?.is_some() {
            bail!("the hub did not start");
        }
        let client = connect_to(self, &HUB.to_string(), self.patience, &mut Rng::new()).await?;
        for (_, site, _) in SITES {
            let request = InviteSiteRequest { site: site.into(), ..InviteSiteRequest::default() };
            let invited = ask(&client, async |mut admin| admin.invite_site(request.clone()).await);
            std::fs::write(secrets.invitation(site), invited.await?.invitation)?;
        }
        Ok(())
    }

    /// From now on, `client` is the only way to learn how the network stands.
    pub fn kill_planner(&mut self, client: Client) {
        self.operator.stop();
        self.witness = Some(Witness::start(client));
    }

    pub fn has_planner(&self) -> bool {
        self.witness.is_none()
    }

    /// Those that the plan has, so a replica that is leaving too.
    pub fn nodes(&self) -> Vec<Node> {
        let nodes = |broker: &PlannedBroker| {
            let count = broker.replicas.len().max(1);
            Vec::from_iter(broker.name.chars().flat_map(Node::all_of).take(count))
        };
        self.operator.plan().brokers.iter().flat_map(nodes).collect()
    }

    pub fn nodes_of(&self, broker: char) -> Vec<Node> {
        self.nodes().into_iter().filter(|node| node.broker == broker).collect()
    }

    /// As far as is known.
    pub fn leader(&self, broker: char) -> Option<Node> {
        let replica = match &self.witness {
            Some(witness) => witness.leader(&broker.to_string()),
            None => self.operator.observe().leader(&broker.to_string()),
        }?;
        Some(Node { broker, replica: replica as u8 })
    }

    pub fn bridges(&self) -> Vec<(char, char)> {
        let plan = self.operator.plan();
        named_links(&plan, &plan.bridges)
            .flat_map(|(from, to)| from.chars().zip(to.chars()))
            .collect()
    }

    /// Why the network is not whole: every replica running and in step, and every bridge up.
    pub fn unsettled(&self) -> Option<String> {
        let (plan, observed, nodes) = (self.operator.plan(), self.operator.observe(), self.nodes());
        if let Some(fault) = observed.faults(&plan).pop() {
            return Some(fault.message);
        }
        if let Some(node) = nodes.iter().find(|node| !self.processes.is_serving(**node)) {
            return Some(format!("{node} is down, or has not stopped"));
        }
        if let Some(witness) = &self.witness {
            return witness.unsettled(self.healed_at);
        }
        for (broker, size) in &self.sizes {
            let count = nodes.iter().filter(|node| node.broker == *broker).count();
            if count != usize::from(*size) {
                return Some(format!("the plan has {count} replicas of {broker}, not {size}"));
            }
        }
        let plain = plan.rules.iter().filter(|it| it.homes.is_empty());
        let homes = [plan.default_home].into_iter().chain(plain.filter_map(|it| it.home));
        let homes = String::from_iter(homes.filter_map(|id| broker_name(&plan, id)));
        if homes != String::from_iter(self.homes)
            || plan.moving.is_some()
            || plan.brokers.len() != self.sizes.len()
        {
            let holdings = observed.brokers.iter().map(|(name, it)| (name, &it.holdings));
            return Some(format!(
                "an edit is not in force: {:?}, {:?}",
                plan.moving,
                Vec::from_iter(holdings)
            ));
        }
        (!observed.is_settled_everywhere(&plan)).then(|| {
            let reports = observed.replicas.iter().flat_map(|(name, replicas)| {
                replicas.iter().map(move |(number, replica)| {
                    let (epoch, role, in_step) =
                        (replica.epoch, replica.state.role(), &replica.state.in_step);
                    format!("{name}-{number} {role:?} on {epoch} with {in_step:?}")
                })
            });
            let (epoch, reports) = (plan.epoch, Vec::from_iter(reports).join(", "));
            format!("the network has not settled on plan {epoch}: {reports}")
        })
    }

    /// Keeps the processes running until `work` is done.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            self.processes.tend(&self.nodes()).await?;
            tokio::select! {
                result = &mut work => return Ok(result),
                () = sleep(POLL) => {}
            }
        }
    }

    pub async fn pass(&mut self, time: Duration) -> Result<()> {
        self.during(sleep(time)).await
    }

    /// Waits until there is no obstacle, or gives the one that outlasted the patience.
    pub async fn wait_out<T>(
        &mut self,
        mut obstacle: impl FnMut(&Self) -> Option<T>,
    ) -> Result<Option<T>> {
        let (started, mut pause) = (Instant::now(), POLL);
        loop {
            self.pass(pause).await?;
            match obstacle(self) {
                Some(_) if started.elapsed() < self.patience => {
                    pause = POLL.max(started.elapsed() / 10)
                }
                last => return Ok(last),
            }
        }
    }

    pub fn record_fault(&self, what: String) {
        self.history.record(Event::Fault { what });
    }

    /// Ends every fault.
    pub async fn heal(&mut self) -> Result<()> {
        network::heal().await?;
        if let Some(wide_area) = &self.wide_area {
            wide_area.heal().await?;
        }
        crowd::disperse(&mut self.crowd).await?;
        self.processes.disks.restore().await?;
        if self.has_planner() {
            self.operator.start()?;
        }
        self.healed_at = Instant::now();
        self.processes.release()
    }

    /// Waits until every client has had a confirm or a delivery of a message that was sent after
    /// the history's record `since`.
    pub async fn wait_for_clients(&mut self, since: usize, enough: usize) -> Result<bool> {
        let clients = progress::clients(&self.history.records());
        let began = Instant::now();
        let lagging = |it: &Self| {
            it.is_behind.store(began.elapsed() > BEHIND_AFTER, Ordering::Relaxed);
            progress::lagging(&clients, &it.history.records()[since..], enough).pop()
        };
        let has_served = self.wait_out(lagging).await?.is_none();
        self.is_behind.store(false, Ordering::Relaxed);
        Ok(has_served)
    }

    /// Heals, and says whether the clients got on and the network became whole in time.
    pub async fn recover(&mut self) -> Result<bool> {
        self.heal().await?;
        let healed = self.history.enter(Phase::Healed);
        let has_served = self.wait_for_clients(healed, 1).await?;
        let Some(why) = self.wait_out(Self::unsettled).await? else { return Ok(has_served) };
        self.history.record(Event::Unsettled { why });
        Ok(false)
    }
}
