//! A running member of a Raft group, and what it knows of the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use openraft::{
    Config, Instant as _, Raft, ServerState, SnapshotPolicy, async_runtime::watch::WatchReceiver,
};
use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};

use super::{
    journal::Journal,
    peers::{Peers, ProbeResults},
    protocol::SILENCE,
    state_machine::{Standby, StateMachine},
    transport::RaftNetwork,
    wire::{LeaderId, MemberId, Metrics, Types, Wire, count},
};
use crate::process::Process;

const HEARTBEAT_MS: u64 = 100;
/// For this long after it has heard from a leader, a follower votes for no other.
const LEASE_MS: u64 = 500;
/// After the lease, it waits between this and as long again before it stands itself.
const MIN_ELECTION_WAIT_MS: u64 = 300;
pub const LEASE: Duration = Duration::from_millis(LEASE_MS);
/// About how many bytes a member may lack and still be in step.
const LAG_WEIGHT: u64 = 16 << 20;

/// What scrubbing has found, for this replica's report.
#[derive(Clone, Default)]
pub struct ScrubReport {
    /// The first damage that could not be repaired, or nothing.
    pub damage: String,
    pub repairs: u64,
}

/// This member's Raft, and what its tasks tell each other.
pub struct Group {
    pub process: Arc<Process>,
    pub peers: Peers,
    pub raft: Raft<Types, StateMachine>,
    pub journal: Journal,
    pub standby: Standby,
    pub id: u64,
    pub member: MemberId,
    pub started_at: Instant,
    /// The entries below this are to be purged.
    pub purging: watch::Sender<u64>,
    /// When a leader was last accepted.
    pub heard_at: watch::Sender<Option<Instant>>,
    /// Held while a snapshot arrives.
    pub receiving: Mutex<()>,
    pub scrub_report: watch::Sender<ScrubReport>,
    pub probed: watch::Sender<ProbeResults>,
}

impl Group {
    pub async fn start(
        process: Arc<Process>,
        peers: Peers,
        journal: Journal,
    ) -> Result<Self, String> {
        let (id, member) = (journal.group, journal.member);
        let config = Config {
            heartbeat_interval: HEARTBEAT_MS,
            election_timeout_min: MIN_ELECTION_WAIT_MS,
            election_timeout_max: LEASE_MS,
            enable_pre_vote: Some(true),
            // A leader that reaches only a minority must let it vote for another.
            quorum_loss_probe_interval: Some(2 * LEASE_MS),
            // Whatever a restarted leader had not written may be on the others' disks.
            enable_leader_restore: Some(false),
            // Both are decided by bytes, in `upkeep`.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            max_payload_entries: 1_024,
            backoff: Some("20ms 40ms 80ms ...200ms".into()),
            ..Config::default()
        };
        let failed = |error: &dyn std::fmt::Display| format!("cannot start Raft: {error}");
        let config = Arc::new(config.validate().map_err(|error| failed(&error))?);
        let (state_machine, standby) =
            StateMachine::new(journal.clone()).await.map_err(|it| failed(&it))?;
        let (purging, watched) = watch::channel(0);
        let network = RaftNetwork {
            peers: peers.clone(),
            journal: journal.clone(),
            purging: watched,
            metrics: Arc::default(),
        };
        let metrics = network.metrics.clone();
        let raft = Raft::new(member, config, network, journal.clone(), state_machine).await;
        let raft = raft.map_err(|error| failed(&error))?;
        metrics.get_or_init(|| raft.metrics());
        let started_at = Instant::now();
        let (heard_at, receiving, scrub_report, probed) = Default::default();
        Ok(Self {
            process,
            peers,
            raft,
            journal,
            standby,
            id,
            member,
            started_at,
            purging,
            heard_at,
            receiving,
            scrub_report,
            probed,
        })
    }

    pub fn with_metrics<T>(&self, look: impl FnOnce(&Metrics) -> T) -> T {
        look(&self.raft.metrics().borrow_watched())
    }

    /// Waits until the vote, the leader or the members change, or for `at_most`.
    pub async fn changed(&self, at_most: Duration) {
        let mut metrics = self.raft.server_metrics();
        drop(metrics.borrow_and_update());
        if tokio::time::timeout(at_most, metrics.changed()).await.is_ok_and(|it| it.is_err()) {
            tokio::time::sleep(at_most).await;
        }
    }

    /// Says why Raft cannot go on, once it cannot.
    pub async fn failed(&self) -> String {
        let mine = self.process.config.replica;
        loop {
            let problem = self.with_metrics(|metrics| {
                match (&metrics.running_state, metrics.membership_config.get_node(&self.member)) {
                    (Err(fatal), _) => Some(format!("Raft has stopped: {fatal}")),
                    (_, Some(replica)) if *replica != mine => Some(format!(
                        "{} belongs to replica {replica}, and this is replica {mine}",
                        self.process.disk.path("")
                    )),
                    _ => None,
                }
            });
            if let Some(problem) = problem {
                return problem;
            }
            let mut metrics = self.raft.server_metrics();
            drop(metrics.borrow_and_update());
            tokio::select! {
                () = self.journal.ended.cancelled() => return "the replica's log has closed".into(),
                Err(_) = metrics.changed() => return "Raft has stopped".into(),
                () = tokio::time::sleep(SILENCE) => {}
            }
        }
    }

    /// If this member has been elected: in which term, and how long ago a majority said so.
    pub fn leadership(&self) -> Option<(LeaderId, Duration)> {
        self.with_metrics(|metrics| {
            let is_alone = [&metrics.membership_config, &metrics.committed_membership_config]
                .iter()
                .all(|members| members.voter_ids().eq([self.member]));
            let silence = match metrics.last_quorum_acked {
                _ if is_alone => Duration::ZERO,
                Some(acked) => acked.elapsed(),
                None => Duration::MAX,
            };
            let leads = metrics.state == ServerState::Leader && metrics.vote.committed;
            (leads && metrics.vote.leader_id.node_id == self.member)
                .then_some((metrics.vote.leader_id, silence))
        })
    }

    /// Whether the group is new, and has fewer voters than the plan asks for. It must not serve
    /// yet, or it would confirm from fewer disks than were promised.
    pub fn is_forming(&self) -> bool {
        let voters = || self.with_metrics(|it| it.committed_membership_config.voter_ids().count());
        let wanted = || self.process.status.replicas().iter().filter(|it| !it.leaving).count();
        let is_unused = self.journal.table().is_unused();
        is_unused && voters() < wanted()
    }

    /// At a leader: how many entries each member has on disk.
    pub fn matched(&self) -> BTreeMap<MemberId, u64> {
        self.with_metrics(|metrics| {
            let matched = metrics.replication.iter().flatten();
            matched.map(|(member, last)| (*member, count(last.pack()))).collect()
        })
    }

    /// At a leader: the other members that answer it.
    pub fn answering(&self, within: Duration) -> BTreeSet<MemberId> {
        self.with_metrics(|metrics| {
            let heard = metrics.heartbeat.iter().flatten();
            let heard = heard.filter(|(_, at)| at.is_some_and(|at| at.elapsed() < within));
            heard.map(|(member, _)| *member).filter(|member| *member != self.member).collect()
        })
    }

    /// At a leader: the members that answer and lack little, itself included.
    pub fn in_step(&self) -> BTreeSet<MemberId> {
        let (matched, answering) = (self.matched(), self.answering(SILENCE));
        let committed = self.with_metrics(|metrics| count(metrics.last_applied.pack()));
        let table = self.journal.table();
        let keeps_up = |member: &MemberId| {
            let has = matched.get(member).copied().unwrap_or(0);
            has > 0 && has >= table.held().start && table.weight(has..committed) <= LAG_WEIGHT
        };
        answering.into_iter().filter(keeps_up).chain([self.member]).collect()
    }
}
