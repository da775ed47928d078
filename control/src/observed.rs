//! What the brokers of one network have reported, and what follows from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use spanmq_api::{
    internal::LinkHealth,
    internal::v1::{
        Holdings, Link, Loss, OpenStore, Plan, PlannedBroker, PlannedLinks, QueueCreated,
        QueueRole, ReplicaState, Role, Stranded,
    },
    v1::{BrokerInfo, Counters, Finding},
};

use crate::{
    manifest::printable,
    plan::{broker_name, has_replica, quorum, replica_count},
    stores,
};

/// The latest reports of the replicas that are attached to the control server.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The plan that was last handed out.
    pub sent: Option<Arc<Plan>>,
    /// The report of each broker's leader, by name, while one is attached. A lone broker leads.
    pub brokers: BTreeMap<String, ReplicaReport>,
    /// The replicas that are attached, by their broker's name and their number.
    pub replicas: BTreeMap<String, BTreeMap<u32, ReplicaReport>>,
    /// How far each store has got. It outlasts the broker's stream, to judge its next start by.
    pub progress: BTreeMap<String, OpenStore>,
    /// The sites that have been invited. It is empty until their record has been read.
    pub sites: BTreeMap<String, SiteStatus>,
    /// HOST:PORT that clusters have given to exposed brokers, by the brokers' names.
    pub addresses: BTreeMap<String, String>,
}

/// What the operator of the first cluster knows of a site.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteStatus {
    /// As in the plan. Zero until it has joined, and again once it is to be replaced.
    pub member: u64,
    /// When the invitation that is still unused runs out, or ran out.
    pub invited_until: Option<SystemTime>,
    pub is_attached: bool,
    /// When it last attached or left. `None` if it has done neither since this operator started.
    pub since: Option<SystemTime>,
    /// The releases of its agent and its brokers.
    pub version: String,
    /// Why it was last refused, or is of no use though it is attached.
    pub problem: Option<String>,
    /// The fingerprint of the CAs whose certificates all its replicas have loaded.
    pub loaded: u64,
    /// What its cluster shows of its replicas.
    pub findings: Vec<Finding>,
    pub brokers: Vec<BrokerInfo>,
}

/// One replica's latest report.
#[derive(Clone, Debug, Default)]
pub struct ReplicaReport {
    /// Tells this control stream from the replica's earlier ones.
    pub stream: u64,
    pub replica: u32,
    pub state: ReplicaState,
    pub incarnation: u64,
    /// The plan that the replica had when it attached, until it takes a newer one.
    pub brought: Option<Arc<Plan>>,
    pub epoch: u64,
    pub bridges_up: Vec<u32>,
    pub reachable: u32,
    pub unreachable: Vec<u32>,
    pub counters: Counters,
    pub store: Option<OpenStore>,
    pub holdings: Option<Holdings>,
    /// The brokers for which `spanmq forget` was run at this broker.
    pub forgotten: Vec<u32>,
    /// The fingerprint of the certificate and the CAs that it has loaded.
    pub credentials: u64,
    pub volume_nearly_full: bool,
    pub disk_full: bool,
    /// Of its bridges, by their peers.
    pub round_trips_us: BTreeMap<u32, u32>,
    /// Its release. Empty if that is too old to say.
    pub version: String,
}

impl ReplicaReport {
    fn leads(&self) -> bool {
        self.state.role() == Role::Leading
    }

    fn depose(&mut self) {
        if self.leads() {
            self.state = ReplicaState::default();
        }
    }
}

pub(crate) const STRANDED: &str = "MessagesStranded";

/// Something that a person must put right.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// A CamelCase reason, for a status condition.
    pub reason: &'static str,
    pub message: String,
}

impl Observed {
    /// Every replica of every broker that is attached.
    pub fn attached(&self) -> impl Iterator<Item = &ReplicaReport> {
        self.replicas.values().flat_map(BTreeMap::values)
    }

    pub fn replica(&self, broker: &str, number: u32) -> Option<&ReplicaReport> {
        self.replicas.get(broker)?.get(&number)
    }

    /// The number of the replica that leads `broker`.
    pub fn leader(&self, broker: &str) -> Option<u32> {
        self.brokers.get(broker).map(|leader| leader.replica)
    }

    /// Takes a replica's report. Of two that claim to lead, the deposed one is taken as waiting,
    /// so that it is not believed again when its successor leaves.
    pub fn record(&mut self, broker: &str, mut report: ReplicaReport) {
        let known = self.planned(broker).and_then(|planned| planned.store);
        let group = self.replicas.entry(broker.into()).or_default();
        if let Some(open) = report.store.filter(|_| report.leads()) {
            let rivals = group.values().filter(|it| it.leads() && it.replica != report.replica);
            let rivals = rivals.filter_map(|it| it.store).map(|it| (it.id, it.tenure));
            // A copy from before the group was founded, which is about to be rebuilt.
            let predates = |(id, tenure)| id == open.id && open.tenure == 0 && tenure > 0;
            let mut others =
                rivals.clone().map(|(_, tenure)| tenure).chain(known.map(|it| it.tenure));
            if rivals.clone().any(predates)
                || others.any(|tenure| stores::is_deposed(&open, tenure))
            {
                report.depose();
            } else {
                group.values_mut().for_each(ReplicaReport::depose);
            }
        }
        group.insert(report.replica, report);
        self.find_leader(broker);
    }

    pub fn detach(&mut self, broker: &str, replica: u32) {
        self.replicas.get_mut(broker).and_then(|group| group.remove(&replica));
        self.find_leader(broker);
    }

    /// Drops what `plan`, which is being handed out, no longer has.
    pub(crate) fn follow(&mut self, plan: Arc<Plan>) {
        self.replicas.retain(|name, group| {
            group.retain(|number, _| has_replica(&plan, name, *number));
            !group.is_empty()
        });
        self.progress.retain(|name, _| has_replica(&plan, name, 0));
        self.brokers.clear();
        self.sent = Some(plan.clone());
        plan.brokers.iter().for_each(|broker| self.find_leader(&broker.name));
    }

    fn find_leader(&mut self, broker: &str) {
        let group = self.replicas.get(broker).into_iter().flat_map(BTreeMap::values);
        match group.filter(|it| it.leads()).max_by_key(|it| it.store.is_some()) {
            Some(leader) => self.brokers.insert(broker.into(), leader.clone()),
            None => self.brokers.remove(broker),
        };
        self.note_progress(broker);
    }

    fn planned(&self, broker: &str) -> Option<&PlannedBroker> {
        self.sent.as_ref()?.brokers.iter().find(|it| it.name == broker)
    }

    fn note_progress(&mut self, name: &str) {
        if let Some(known) = self.planned(name).and_then(|broker| broker.store)
            && let Some(open) = self.brokers.get(name).and_then(|broker| broker.store)
            && stores::is_same_opening(&known, &open)
        {
            self.progress.insert(name.into(), open);
        }
    }

    /// Lost stores, and then stranded messages.
    pub fn faults(&self, plan: &Plan) -> Vec<Fault> {
        let lost = |PlannedBroker { name, store, .. }: &PlannedBroker| {
            let (what, or_else) = match store.as_ref()?.loss() {
                Loss::None => return None,
                Loss::Replaced => ("an empty or a different store", ", or its own store is back"),
                Loss::Older => ("an older copy of its store", ""),
            };
            let message = format!(
                "broker {name} came back with {what}; its home is closed until \
                 `spanmq forget {name}` accepts the loss{or_else}"
            );
            Some(Fault { reason: "StoreLost", message })
        };
        let stranded = |(name, broker): (&String, &ReplicaReport)| {
            let holdings = broker.holdings.as_ref().filter(|_| broker.epoch == plan.epoch)?;
            if plan.brokers.iter().any(|it| it.name == *name && plan.is_removed(&it.site)) {
                return None;
            }
            // A move that is being prepared may be the cure.
            let stranded = holdings.stranded.as_ref().filter(|_| plan.moving.is_none())?;
            let message = format!(
                "broker {name} holds {} and is no longer the home: make it the home again, and \
                 it serves them",
                describe_queues(stranded)
            );
            Some(Fault { reason: STRANDED, message })
        };
        plan.brokers
            .iter()
            .filter_map(lost)
            .chain(self.brokers.iter().filter_map(stranded))
            .collect()
    }

    /// How many replicas a broker that has run has left, if they are too few to elect a leader.
    pub fn short_of_quorum(&self, broker: &PlannedBroker) -> Option<u32> {
        let is_fit =
            |it: &&ReplicaReport| !matches!(it.state.role(), Role::Damaged | Role::Learning);
        let group = self.replicas.get(&broker.name).into_iter().flat_map(BTreeMap::values);
        let fit = group.filter(is_fit).count() as u32;
        let has_run = !broker.replicas.is_empty() && broker.store.is_some();
        let is_short = fit < quorum(replica_count(broker));
        (has_run && is_short && self.leader(&broker.name).is_none()).then_some(fit)
    }

    /// How many disks a broker confirms from, while it has fewer voters than the plan asks for.
    pub fn quorum_while_growing(&self, broker: &PlannedBroker) -> Option<u32> {
        let wanted = broker.replicas.iter().filter(|replica| !replica.leaving).count() as u32;
        let voters = self.brokers.get(&broker.name)?.state.voters;
        (1..wanted).contains(&voters).then(|| quorum(voters))
    }

    /// Whether a broker of the first cluster that runs `plan` has a working channel to `broker`.
    pub(crate) fn is_reached(&self, plan: &Plan, broker: &PlannedBroker) -> bool {
        plan.brokers_at("").filter_map(|it| self.brokers.get(&it.name)).any(|it| {
            it.epoch == plan.epoch
                && it.reachable as usize + it.unreachable.len() + 1 == plan.brokers.len()
                && !it.unreachable.contains(&broker.id)
        })
    }

    /// Whether the plan records the store that the broker has open. If not, a new plan is due.
    fn is_judged(&self, plan: &Plan, broker: &PlannedBroker) -> bool {
        let open = self.brokers.get(&broker.name).and_then(|it| it.store);
        open.is_some_and(|open| broker.store == Some(stores::judge_broker(plan, broker, &open)))
    }

    /// Whether both ends say that the bridge is up.
    pub fn is_up(&self, plan: &Plan, bridge: &Link) -> bool {
        let sees = |id, peer| {
            let broker = broker_name(plan, id).and_then(|name| self.brokers.get(name));
            broker.is_some_and(|broker| broker.bridges_up.contains(&peer))
        };
        sees(bridge.from, bridge.to) && sees(bridge.to, bridge.from)
    }

    /// The tree that the brokers use now. It runs ahead of the plan when a bridge goes down.
    pub fn tree(&self, plan: &Plan) -> Vec<Link> {
        let health =
            |link: &Link| if self.is_up(plan, link) { LinkHealth::Up } else { LinkHealth::Down };
        PlannedLinks::of(plan).tree(health)
    }

    /// Whether the broker is attached and runs `plan`.
    pub fn is_current(&self, plan: &Plan, name: &str) -> bool {
        self.brokers.get(name).is_some_and(|broker| broker.epoch == plan.epoch)
    }

    /// Whether a replica is a voter that has caught up, by its own word and its leader's.
    pub fn is_in_step(&self, broker: &str, number: u32) -> bool {
        let serves =
            |it: &ReplicaReport| matches!(it.state.role(), Role::Leading | Role::Following);
        self.replica(broker, number).is_some_and(serves)
            && self.brokers.get(broker).is_some_and(|it| it.state.in_step.contains(&number))
    }

    /// Whether anybody hears a replica: the operator, its leader, or with no leader attached, a neighbour.
    pub fn is_heard(&self, broker: &PlannedBroker, number: u32) -> bool {
        let is_linked = || self.brokers.values().any(|it| it.bridges_up.contains(&broker.id));
        self.replica(&broker.name, number).is_some()
            || self
                .brokers
                .get(&broker.name)
                .map_or_else(is_linked, |it| it.state.in_step.contains(&number))
    }

    /// Whether `broker` has just the replicas that the manifest asks for, all in step.
    pub fn is_whole(&self, broker: &PlannedBroker) -> bool {
        !broker.replicas.iter().any(|replica| replica.leaving)
            && (0..replica_count(broker)).all(|number| self.is_in_step(&broker.name, number))
    }

    /// Whether the first cluster is connected, and every replica there is in step and runs `plan`.
    /// Like the two below, it leaves sites out: one may be away for weeks.
    pub fn is_settled(&self, plan: &Plan) -> bool {
        self.are_settled(plan, &Vec::from_iter(plan.brokers_at("")))
    }

    /// Whether every broker runs `plan`, has its bridges up and reaches all the others.
    pub fn is_connected(&self, plan: &Plan) -> bool {
        self.are_connected(plan, &Vec::from_iter(plan.brokers_at("")))
    }

    /// Whether every broker runs `plan` and reaches all the others, over whichever links.
    pub fn is_joined(&self, plan: &Plan) -> bool {
        self.are_joined(plan, &Vec::from_iter(plan.brokers_at("")))
    }

    /// As [`Self::is_settled`], with every site that the manifest has.
    pub fn is_settled_everywhere(&self, plan: &Plan) -> bool {
        let wanted = plan.brokers.iter().filter(|it| !plan.is_removed(&it.site));
        self.are_settled(plan, &Vec::from_iter(wanted))
    }

    fn are_settled(&self, plan: &Plan, brokers: &[&PlannedBroker]) -> bool {
        let groups = brokers.iter().filter_map(|it| self.replicas.get(&it.name));
        self.are_connected(plan, brokers)
            && brokers.iter().all(|broker| self.is_whole(broker))
            && groups.flat_map(BTreeMap::values).all(|replica| replica.epoch == plan.epoch)
    }

    fn are_connected(&self, plan: &Plan, brokers: &[&PlannedBroker]) -> bool {
        let ids = BTreeSet::from_iter(brokers.iter().map(|it| it.id));
        let mut own =
            plan.bridges.iter().filter(|it| ids.contains(&it.from) && ids.contains(&it.to));
        self.are_joined(plan, brokers) && own.all(|bridge| self.is_up(plan, bridge))
    }

    fn are_joined(&self, plan: &Plan, brokers: &[&PlannedBroker]) -> bool {
        let ids = BTreeSet::from_iter(brokers.iter().map(|it| it.id));
        let reaches_all = |broker: &ReplicaReport| {
            let excused = broker.unreachable.iter().filter(|id| !ids.contains(id)).count();
            broker.reachable as usize + excused + 1 == plan.brokers.len()
        };
        brokers.iter().all(|it| {
            self.is_current(plan, &it.name)
                && self.is_judged(plan, it)
                && self.brokers.get(&it.name).is_some_and(reaches_all)
        })
    }
}

/// The state of a broker whose reports say nothing of replicas.
pub fn unreplicated() -> ReplicaState {
    let role = Role::Leading.into();
    ReplicaState { role, members: vec![0], in_step: vec![0], voters: 1, ..ReplicaState::default() }
}

/// Names some queues and durable subscriptions, for a message.
pub(crate) fn describe_queues(some: &Stranded) -> String {
    let one = |QueueCreated { pattern, durable, role, .. }: &QueueCreated| {
        printable(&match QueueRole::try_from(*role).unwrap_or_default() {
            QueueRole::Durable => format!("the durable subscription {durable:?} to {pattern}"),
            _ => pattern.clone(),
        })
    };
    let named = some.examples.iter().map(one).collect::<Vec<_>>().join(", ");
    match some.count.saturating_sub(some.examples.len() as u64) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
