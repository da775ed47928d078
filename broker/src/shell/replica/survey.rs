//! Asks the other replicas what they hold, a few times a second.

use std::{collections::BTreeMap, error::Error, iter::successors, sync::Arc, time::Duration};

use futures::future::join_all;
use spanmq_api::internal::v1::{Holding, ProbeRequest, ProbeResponse};
use spanmq_tls::Distrust;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::Code;

use super::{
    OLDEST_PROTOCOL, PROTOCOL, Standing,
    decide::{Facts, Move},
    transport::{Client, connect},
};
use crate::shell::{port::door::Door, process::Process};

const ASK_EVERY: Duration = Duration::from_millis(250);
const ANSWER_WITHIN: Duration = Duration::from_millis(500);
/// Answers are not from one moment, so a lost majority must be seen for this long.
const SURE_AFTER: Duration = Duration::from_secs(3);
/// For how long clients are held while there is no leader, before they are told so.
const HOLD_CLIENTS: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct Sight {
    pub asked_at: Option<Instant>,
    pub answers: BTreeMap<u32, ProbeResponse>,
}

impl Sight {
    pub fn leader(&self) -> Option<u32> {
        self.answers.iter().find(|(_, answer)| answer.leading).map(|(replica, _)| *replica)
    }
}

/// Where a replica that does not lead sends its clients.
pub struct Usher {
    had_leader_at: Instant,
}

impl Usher {
    pub fn new() -> Self {
        Self { had_leader_at: Instant::now() }
    }

    pub fn door(&mut self, process: &Process, leader: Option<u32>) -> Door {
        let leader =
            leader.and_then(|replica| process.replicas().into_iter().nth(replica as usize));
        match leader {
            Some(leader) => {
                self.had_leader_at = Instant::now();
                Door::Relay(leader.client_address)
            }
            None if self.had_leader_at.elapsed() < HOLD_CLIENTS => Door::Waiting,
            None => Door::Closed(format!(
                "broker {} has no leader: replica {} does not reach a quorum",
                process.config.name, process.config.replica
            )),
        }
    }
}

pub struct Survey {
    process: Arc<Process>,
    /// By address. One that fails is dropped, in case its connection has gone silent.
    clients: BTreeMap<String, Client>,
    sight: Sight,
    planned: usize,
    hopeless_since: Option<Instant>,
    usher: Usher,
    last_refusal: String,
}

impl Survey {
    pub fn new(process: &Arc<Process>) -> Self {
        Self {
            process: process.clone(),
            clients: BTreeMap::new(),
            sight: Sight::default(),
            planned: 0,
            hopeless_since: None,
            usher: Usher::new(),
            last_refusal: String::new(),
        }
    }

    pub fn sight(&self) -> &Sight {
        &self.sight
    }

    /// For a replica that is in no group.
    pub fn door(&mut self) -> Door {
        self.usher.door(&self.process, self.sight.leader())
    }

    /// Whether another replica has the log of a group that was founded on this store.
    pub fn sees_group_of(&self, store: u64) -> bool {
        let mut members = self.sight.answers.values().filter(|it| it.holding() == Holding::Member);
        members.any(|member| member.group == store && member.last.is_some())
    }

    pub async fn look(&mut self) -> &Sight {
        let (asked_at, config) = (Instant::now(), &self.process.config);
        let request = ProbeRequest {
            protocol: OLDEST_PROTOCOL,
            network: config.network.clone(),
            broker: config.name.clone(),
            replica: 0,
            epoch: self.process.wiring().map_or(0, |wiring| wiring.plan().epoch),
        };
        let (replicas, mut clients) = (self.process.replicas(), std::mem::take(&mut self.clients));
        let planned = replicas.len();
        let others = (0..).zip(replicas).filter(|(replica, _)| *replica != config.replica);
        let asked = others.map(|(replica, planned)| {
            let (address, request) =
                (planned.peer_address, ProbeRequest { replica, ..request.clone() });
            let client = clients.remove(&address).or_else(|| connect(&self.process, &address).ok());
            async move {
                let mut client = client?;
                let answer = timeout(ANSWER_WITHIN, client.probe(request)).await.ok()?;
                Some((replica, address, client, answer))
            }
        });
        let mut answers = BTreeMap::new();
        for (replica, address, client, answer) in join_all(asked).await.into_iter().flatten() {
            match answer.map(tonic::Response::into_inner) {
                Ok(mut answer) => {
                    if let Some(plan) = answer.plan.take() {
                        self.process.take_plan(plan).await;
                    }
                    if answer.protocol < PROTOCOL && !self.sight.answers.contains_key(&replica) {
                        tracing::info!(
                            "replica {replica} runs an earlier release: it can lead this one, and cannot follow it"
                        );
                    }
                    self.clients.insert(address, client);
                    answers.insert(replica, answer);
                }
                Err(refusal) => self.note(replica, &refusal),
            }
        }
        self.process.answering.send_replace(self.clients.clone());
        (self.sight, self.planned) = (Sight { asked_at: Some(asked_at), answers }, planned);
        &self.sight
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

    /// Looks again when that is due, and says what this replica must do.
    pub async fn next(&mut self) -> Option<Move> {
        if let Some(asked_at) = self.sight.asked_at {
            sleep_until(asked_at + ASK_EVERY).await;
        }
        self.look().await;
        let (standing, wiring) = (self.process.standing.borrow().clone()?, self.process.wiring()?);
        let voters = match &standing {
            Standing::Outside(..) => Vec::new(),
            Standing::Member(group) => group
                .with_metrics(|it| it.membership_config.membership().get_joint_config().clone()),
        };
        let facts = Facts {
            replica: self.process.config.replica,
            mine: standing.describe(&self.process),
            voters,
            planned: self.planned.max(wiring.replicas().len()),
            is_shrinking_to_one: wiring.replicas().iter().skip(1).all(|it| it.leaving),
            answers: &self.sight.answers,
            known: wiring.known_store().map(|known| known.id),
        };
        let next = facts.next_move();
        let since = self.hopeless_since.take().unwrap_or_else(Instant::now);
        if next == Some(Move::FoundAgain) {
            self.hopeless_since = Some(since);
            return next.filter(|_| since.elapsed() > SURE_AFTER);
        }
        next
    }
}
