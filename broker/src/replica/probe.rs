//! Asks the other replicas what they hold, a few times a second.

use std::{collections::BTreeMap, error::Error, iter::successors, sync::Arc, time::Duration};

use futures::future::join_all;
use spanmq_api::internal::v1::{Holding, ProbeRequest};
use spanmq_front::Route;
use spanmq_tls::Distrust;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::Code;

use super::{
    decide::{Observation, Transition},
    membership::{Membership, SharedMembership},
    peers::{Peers, ProbeResults},
    protocol::{OLDEST_PROTOCOL, PROTOCOL},
    room,
};
use crate::process::Process;

const ASK_EVERY: Duration = Duration::from_millis(250);
const ANSWER_WITHIN: Duration = Duration::from_millis(500);
/// Answers are not from one moment, so a lost majority must be seen for this long.
const SURE_AFTER: Duration = Duration::from_secs(3);
/// For how long clients are held while there is no leader, before they are told so.
const HOLD_CLIENTS: Duration = Duration::from_secs(3);

/// Where a replica that does not lead sends its clients.
pub struct ClientRouter {
    had_leader_at: Instant,
}

impl ClientRouter {
    pub fn new() -> Self {
        Self { had_leader_at: Instant::now() }
    }

    pub fn route(&mut self, process: &Process, leader: Option<u32>) -> Route {
        match leader.and_then(|replica| process.status.replica(replica)) {
            Some(leader) => {
                self.had_leader_at = Instant::now();
                Route::Proxy(leader.client_address)
            }
            None if self.had_leader_at.elapsed() < HOLD_CLIENTS => Route::Hold,
            None => Route::Refuse(format!(
                "broker {} has no leader: replica {} does not reach a quorum",
                process.config.name, process.config.replica
            )),
        }
    }
}

/// Probes the other replicas, and decides from their answers what this one must become.
pub struct Prober {
    pub process: Arc<Process>,
    pub peers: Peers,
    pub membership: SharedMembership,
    pub results: ProbeResults,
    planned: usize,
    lost_since: Option<Instant>,
    router: ClientRouter,
    last_refusal: String,
}

impl Prober {
    pub fn new(process: Arc<Process>, peers: Peers, membership: SharedMembership) -> Self {
        let (results, planned, lost_since, last_refusal) = Default::default();
        let router = ClientRouter::new();
        Self { process, peers, membership, results, planned, lost_since, router, last_refusal }
    }

    /// For a replica that is in no group.
    pub fn route(&mut self) -> Route {
        self.router.route(&self.process, self.results.leader())
    }

    /// Whether another replica has the log of a group that was founded on this store.
    pub fn sees_group_of(&self, store: u64) -> bool {
        let mut members =
            self.results.answers.values().filter(|it| it.holding() == Holding::Member);
        members.any(|member| member.group == store && member.last.is_some())
    }

    pub async fn probe(&mut self) -> &ProbeResults {
        let (asked_at, config) = (Instant::now(), &self.process.config);
        let request = ProbeRequest {
            protocol: OLDEST_PROTOCOL,
            network: config.network.clone(),
            broker: config.name.clone(),
            replica: 0,
            epoch: self.process.status.borrow().epoch(),
        };
        let (replicas, mut clients) =
            (self.process.status.replicas(), self.peers.answering.lock().clone());
        let planned = replicas.len();
        let others = (0..).zip(replicas).filter(|(replica, _)| *replica != config.replica);
        let asked = others.map(|(replica, planned)| {
            let (address, request) =
                (planned.peer_address, ProbeRequest { replica, ..request.clone() });
            let client = clients.remove(&address).or_else(|| self.peers.connect(&address).ok());
            async move {
                let mut client = client?;
                let answer = timeout(ANSWER_WITHIN, client.probe(request)).await.ok()?;
                Some((replica, address, client, answer))
            }
        });
        // A connection that fails is dropped, in case it has gone silent.
        let (mut answers, mut answering) = (BTreeMap::new(), BTreeMap::new());
        let (own_room, asked) = tokio::join!(room::room_bytes(&self.process), join_all(asked));
        for (replica, address, client, answer) in asked.into_iter().flatten() {
            match answer.map(tonic::Response::into_inner) {
                Ok(mut answer) => {
                    if let Some(plan) = answer.plan.take() {
                        self.process.take_plan(plan).await;
                    }
                    if answer.protocol < PROTOCOL && !self.results.answers.contains_key(&replica) {
                        tracing::info!(
                            "replica {replica} runs an earlier release: it can lead this one, and cannot follow it"
                        );
                    }
                    answering.insert(address, client);
                    answers.insert(replica, answer);
                }
                Err(refusal) => self.note(replica, &refusal),
            }
        }
        *self.peers.answering.lock() = answering;
        let rooms = answers.values().map(|answer| answer.room_bytes);
        let shortfall = own_room.and_then(|own| room::shortfall_bytes(own, rooms, planned));
        let shortfall_bytes = shortfall.unwrap_or(self.results.shortfall_bytes);
        (self.results, self.planned) =
            (ProbeResults { asked_at: Some(asked_at), answers, shortfall_bytes }, planned);
        &self.results
    }

    fn note(&mut self, replica: u32, refusal: &tonic::Status) {
        let distrust =
            successors(refusal.source(), |it| (*it).source()).find(|it| it.is::<Distrust>());
        let (verb, why) = match (distrust, refusal.code()) {
            (Some(distrust), _) => ("is refused", distrust.to_string()),
            (None, Code::FailedPrecondition | Code::Unauthenticated | Code::PermissionDenied) => {
                ("refuses this one", refusal.message().to_owned())
            }
            _ => return,
        };
        if why != self.last_refusal {
            tracing::warn!("replica {replica} {verb}: {}", why.escape_debug());
            self.last_refusal = why;
        }
    }

    /// Probes again when that is due, and says what this replica must do.
    pub async fn next(&mut self) -> Option<Transition> {
        if let Some(asked_at) = self.results.asked_at {
            sleep_until(asked_at + ASK_EVERY).await;
        }
        self.probe().await;
        let (membership, wiring) = (self.membership.borrow().clone()?, self.process.status.plan()?);
        let voters = match &membership {
            Membership::Outside(..) => Vec::new(),
            Membership::Member(group) => group
                .with_metrics(|it| it.membership_config.membership().get_joint_config().clone()),
        };
        let observed = Observation {
            replica: self.process.config.replica,
            mine: membership.describe(&self.process.status),
            voters,
            planned: self.planned.max(wiring.replicas().len()),
            is_shrinking_to_one: wiring.replicas().iter().skip(1).all(|it| it.leaving),
            answers: &self.results.answers,
            known: wiring.known_store().map(|known| known.id),
        };
        let next = observed.next_transition();
        let since = self.lost_since.take().unwrap_or_else(Instant::now);
        if next == Some(Transition::FoundAgain) {
            self.lost_since = Some(since);
            return next.filter(|_| since.elapsed() > SURE_AFTER);
        }
        next
    }
}
