//! Answers the other replicas.

use std::sync::Arc;

use futures::{
    StreamExt, future,
    stream::{self, BoxStream},
};
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use spanmq_api::internal::{
    v1 as proto,
    v1::{
        Addressee, SnapshotPart,
        replicas_server::{Replicas, ReplicasServer},
        replicate_response::Outcome,
    },
};
use spanmq_store::{Incoming, StoreError};
use tokio::time::{Instant, timeout};
use tonic::{Request, Response, Status, Streaming};

use super::{
    group::{Group, LEASE},
    membership::{Membership, SharedMembership},
    protocol::{MAX_MESSAGE_BYTES, OLDEST_PROTOCOL, PART_WITHIN, PROTOCOL},
    state_machine::{Files, Snapshot},
    wire::{LogId, Types, Vote, Wire, count, meta_of, unpack_entry, unpack_vote},
};
use crate::process::{Process, blocking};

type Answer<T> = Result<Response<T>, Status>;

pub fn service(
    process: Arc<Process>,
    membership: SharedMembership,
) -> ReplicasServer<ReplicaService> {
    ReplicasServer::new(ReplicaService { process, membership })
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[derive(Clone)]
pub struct ReplicaService {
    process: Arc<Process>,
    membership: SharedMembership,
}

fn stopped(cause: impl ToString) -> Status {
    Status::unavailable(cause.to_string())
}

fn malformed(what: &str) -> Status {
    Status::invalid_argument(format!("{what} is malformed"))
}

impl ReplicaService {
    fn membership(&self, protocol: u32) -> Result<Membership, Status> {
        if !(OLDEST_PROTOCOL..=PROTOCOL).contains(&protocol) {
            let (name, replica) = (&self.process.config.name, self.process.config.replica);
            let message = format!(
                "replica {replica} of broker {name} speaks replica protocols {OLDEST_PROTOCOL} to {PROTOCOL}, and was asked in {protocol}"
            );
            return Err(Status::failed_precondition(message));
        }
        self.membership.borrow().clone().ok_or_else(|| stopped("it is starting"))
    }

    /// A replica that has been rebuilt must not answer for the member that it was.
    fn addressed(&self, to: Option<Addressee>) -> Result<Arc<Group>, Status> {
        let to = to.unwrap_or_default();
        match self.membership(to.protocol)? {
            Membership::Member(group) if (group.id, group.member) == (to.group, to.member) => {
                self.process.raise_incarnation(to.incarnation);
                Ok(group)
            }
            _ => Err(Status::failed_precondition("this replica is not that member")),
        }
    }
}

/// Raft takes these things on trust, and would panic.
fn is_in_order(vote: Vote, ids: impl IntoIterator<Item = LogId>) -> bool {
    let mut last: Option<LogId> = None;
    let follows = |id: LogId| {
        let fits =
            last.replace(id).is_none_or(|last| last < id && count(Some(last.pack())) == id.index);
        fits && id.leader_id <= vote.leader_id && id.index < u64::MAX
    };
    vote.committed && ids.into_iter().all(follows)
}

fn unpack_request(request: proto::ReplicateRequest) -> Option<AppendEntriesRequest<Types>> {
    let entries: Result<Vec<_>, _> = request.entries.into_iter().map(unpack_entry).collect();
    let (vote, entries) = (unpack_vote(request.vote), entries.ok()?);
    let prev_log_id: Option<LogId> = Wire::unpack(request.previous);
    let leader_commit = Wire::unpack(request.committed);
    (is_in_order(vote, prev_log_id.into_iter().chain(entries.iter().map(|entry| entry.log_id)))
        && entries.first().is_none_or(|first| first.log_id.index == count(request.previous)))
    .then_some(AppendEntriesRequest { vote, prev_log_id, entries, leader_commit })
}

#[tonic::async_trait]
impl Replicas for ReplicaService {
    type ReplicateStream = BoxStream<'static, Result<proto::ReplicateResponse, Status>>;

    async fn probe(&self, request: Request<proto::ProbeRequest>) -> Answer<proto::ProbeResponse> {
        let (asked, config) = (request.into_inner(), &self.process.config);
        if (&asked.network, &asked.broker, asked.replica)
            != (&config.network, &config.name, config.replica)
        {
            let message = format!(
                "it is replica {} of broker {} of {}",
                config.replica, config.name, config.network
            );
            return Err(Status::failed_precondition(message));
        }
        let newer = self.process.status.plan().filter(|wiring| wiring.plan().epoch > asked.epoch);
        let plan = newer.map(|wiring| wiring.plan().clone());
        let room_bytes = super::room::room_bytes(&self.process).await;
        Ok(Response::new(proto::ProbeResponse {
            plan,
            room_bytes,
            ..self.membership(asked.protocol)?.describe(&self.process.status)
        }))
    }

    async fn request_vote(
        &self,
        request: Request<proto::VoteRequest>,
    ) -> Answer<proto::VoteResponse> {
        let proto::VoteRequest { to, vote, last, trial, handed_over_by } = request.into_inner();
        let (group, vote) = (self.addressed(to)?, unpack_vote(vote));
        // Before it restarted, it may have promised a leader to vote for no other.
        if handed_over_by.is_none() && group.started_at.elapsed() < LEASE {
            return Err(stopped("it has only just started"));
        }
        let request = VoteRequest {
            vote,
            last_log_id: Wire::unpack(last),
            leadership_transfer_from: Wire::unpack(handed_over_by),
        };
        let answer =
            if trial { group.raft.pre_vote(request).await } else { group.raft.vote(request).await };
        let answer = answer.map_err(stopped)?;
        let (vote, last) = (Some(answer.vote.pack()), answer.last_log_id.pack());
        Ok(Response::new(proto::VoteResponse { vote, granted: answer.vote_granted, last }))
    }

    async fn replicate(
        &self,
        request: Request<Streaming<proto::ReplicateRequest>>,
    ) -> Answer<Self::ReplicateStream> {
        let (mut requests, this) = (request.into_inner(), self.clone());
        // A leader may open its stream long before it has anything to send.
        let Some(first) = requests.message().await? else {
            return Ok(Response::new(stream::empty().boxed()));
        };
        let group = self.addressed(first.to)?;
        let (member, promised) = (group.member, first.matched);
        let requests = stream::iter([Ok(first)]).chain(requests).scan((), move |(), request| {
            let is_mine = |to| this.addressed(to).is_ok_and(|group| group.member == member);
            future::ready(request.ok().filter(|it| is_mine(it.to)).and_then(unpack_request))
        });
        let answers = group.raft.stream_append(requests).map(move |outcome| {
            let outcome = match outcome.map_err(stopped)? {
                Ok(matched) => matched.pack().map(Outcome::Matched),
                // It may have forgotten a vote too, so it is not brought up to date as this member.
                Err(AppendError::Conflict { log_id: id, .. }) if id.index < promised => {
                    let error = StoreError::OlderCopy { folder: group.process.disk.path("") };
                    let refusal = stopped(&error);
                    group.journal.fail(error);
                    return Err(refusal);
                }
                Err(AppendError::Conflict { log_id: id, .. }) => Some(Outcome::Conflict(id.pack())),
                Err(AppendError::HigherVote(vote)) => Some(Outcome::HigherVote(vote.pack())),
            };
            if !matches!(outcome, Some(Outcome::HigherVote(_))) {
                group.heard_at.send_replace(Some(Instant::now()));
            }
            Ok(proto::ReplicateResponse { outcome })
        });
        Ok(Response::new(answers.boxed()))
    }

    async fn install_snapshot(
        &self,
        request: Request<Streaming<SnapshotPart>>,
    ) -> Answer<proto::InstallSnapshotResponse> {
        let mut parts = request.into_inner();
        let first = next_part(&mut parts).await?.ok_or_else(|| malformed("the snapshot"))?;
        let group = self.addressed(first.to)?;
        // A task of its own, so that a caller that leaves cannot interrupt an installation.
        let vote = tokio::spawn(receive_snapshot(group, first, parts)).await.map_err(stopped)??;
        Ok(Response::new(proto::InstallSnapshotResponse { vote: Some(vote.pack()) }))
    }

    async fn hand_over(
        &self,
        request: Request<proto::HandOverRequest>,
    ) -> Answer<proto::HandOverResponse> {
        let proto::HandOverRequest { to, vote, successor, last } = request.into_inner();
        let request = TransferLeaderRequest::new(unpack_vote(vote), successor, Wire::unpack(last));
        self.addressed(to)?
            .raft
            .handle_transfer_leader(request)
            .await
            .map_err(stopped)?
            .map_err(stopped)?;
        Ok(Response::new(proto::HandOverResponse {}))
    }

    async fn read_part(
        &self,
        request: Request<proto::ReadPartRequest>,
    ) -> Answer<proto::ReadPartResponse> {
        let proto::ReadPartRequest { to, part } = request.into_inner();
        let (group, part) = (self.addressed(to)?, part.unwrap_or_default());
        let read = group.standby.inspect(move |view| view.has(part).then(|| view.read_part(part)));
        let read = read.await.map_err(stopped)?;
        let bytes = read.ok_or_else(|| Status::not_found("this replica has no such part"))?;
        Ok(Response::new(proto::ReadPartResponse { bytes: bytes.map_err(stopped)? }))
    }
}

async fn next_part(parts: &mut Streaming<SnapshotPart>) -> Result<Option<SnapshotPart>, Status> {
    timeout(PART_WITHIN, parts.message())
        .await
        .map_err(|_| stopped("the snapshot stopped coming"))?
}

async fn receive_snapshot(
    group: Arc<Group>,
    first: SnapshotPart,
    parts: Streaming<SnapshotPart>,
) -> Result<Vote, Status> {
    let _only = group.receiving.try_lock().map_err(|_| stopped("another snapshot is arriving"))?;
    let (snapshot, index) = (first.snapshot.unwrap_or_default(), first.index.unwrap_or_default());
    let (vote, meta) =
        (unpack_vote(first.vote), meta_of(&snapshot).map_err(|_| malformed("the snapshot"))?);
    if meta.last_log_id.is_none() || !is_in_order(vote, meta.last_log_id) {
        return Err(malformed("the snapshot"));
    }
    let installed = match receive_files(&group, index.clone(), parts).await {
        Err(status) => Err(status),
        Ok(()) => {
            let snapshot = Snapshot { meta, snapshot: Files { snapshot, index, view: None } };
            // If Raft has stopped, the files may yet be installed. The next start sees to them.
            Ok(group.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?.vote)
        }
    };
    let _ = group.journal.ask(|log| log.clear_incoming()).await;
    installed
}

async fn receive_files(
    group: &Group,
    index: proto::StoreIndex,
    mut parts: Streaming<SnapshotPart>,
) -> Result<(), Status> {
    let failed = |error: StoreError| {
        let status = stopped(&error);
        match error.is_full() && group.journal.table().last().is_some() {
            true => {
                group.journal.fail(StoreError::NoRoomForTwo { folder: group.process.disk.path("") })
            }
            false => tracing::warn!("cannot take in a snapshot: {error}"),
        }
        status
    };
    let mut incoming =
        group.journal.ask(move |log| log.begin_incoming(&index)).await.map_err(stopped)?;
    while let Some(SnapshotPart { file, bytes, .. }) = next_part(&mut parts).await? {
        // The folder is no longer this member's once its journal has closed.
        if group.journal.ended.is_cancelled() {
            return Err(stopped("the replica's log has closed"));
        }
        let write = move || Ok(incoming.write(&file, &bytes)?.then_some(incoming));
        incoming =
            blocking(write).await.map_err(failed)?.ok_or_else(|| malformed("the snapshot"))?;
    }
    let is_whole = blocking(move || Incoming::finish(incoming)).await.map_err(failed)?;
    is_whole.then_some(()).ok_or_else(|| malformed("the snapshot"))
}
