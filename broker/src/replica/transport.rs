//! Raft's requests to another member, over gRPC.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::{
    FutureExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use openraft::{
    RaftNetworkFactory,
    async_runtime::watch::WatchReceiver,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{
        Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
    },
    raft::{
        AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
        TransferLeaderResponse, VoteRequest, VoteResponse,
    },
    type_config::alias::WatchReceiverOf,
};
use spanmq_api::internal::{
    v1 as proto,
    v1::{Addressee, SnapshotPart, replicate_response::Outcome},
};
use spanmq_store::{StoreError, View};
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    journal::Journal,
    peers::{Client, Peers},
    protocol::{PART_WITHIN, PROTOCOL, SILENCE},
    state_machine::{Files, Snapshot},
    wire::{LogId, MemberId, Metrics, Types, Vote, Wire, count, pack_entry, unpack_vote},
};
use crate::process::blocking;

const SNAPSHOT_RETRY: Duration = Duration::from_secs(1);
const PART_BYTES: usize = 1 << 20;

/// Makes Raft's connections to the other members.
#[derive(Clone)]
pub struct RaftNetwork {
    pub peers: Peers,
    pub journal: Journal,
    /// The entries below this are to be purged.
    pub purging: watch::Receiver<u64>,
    /// Set once Raft has started.
    pub metrics: Arc<OnceLock<WatchReceiverOf<Types, Metrics>>>,
}

impl RaftNetwork {
    /// How many entries a member has said that it has, to the leader with this vote.
    fn matched(&self, member: MemberId, vote: Vote) -> u64 {
        let metrics = self.metrics.get().map(|metrics| metrics.borrow_watched());
        let metrics = metrics.filter(|metrics| metrics.vote == vote);
        count(metrics.and_then(|it| *it.replication.as_ref()?.get(&member)?).pack())
    }

    fn addressee(&self, member: MemberId) -> Option<Addressee> {
        let (group, incarnation) = (self.journal.group, self.peers.status.borrow().incarnation);
        Some(Addressee { protocol: PROTOCOL, group, member, incarnation })
    }
}

impl RaftNetworkFactory<Types> for RaftNetwork {
    type Network = RaftConnection;

    async fn new_client(&mut self, member: MemberId, replica: &u32) -> RaftConnection {
        let (network, replica) = (self.clone(), *replica);
        RaftConnection { network, member, replica, client: None, is_for_heartbeats: false }
    }

    async fn new_heartbeat_client(&mut self, member: MemberId, replica: &u32) -> RaftConnection {
        RaftConnection { is_for_heartbeats: true, ..self.new_client(member, replica).await }
    }
}

/// A connection of its own, so that heartbeats never wait behind entries or a snapshot.
pub struct RaftConnection {
    network: RaftNetwork,
    member: MemberId,
    replica: u32,
    client: Option<(String, Client)>,
    is_for_heartbeats: bool,
}

fn unreachable(cause: impl ToString) -> Unreachable<Types> {
    Unreachable::new(&io::Error::other(cause.to_string()))
}

impl RaftConnection {
    /// Raft makes a new one of these for each vote, which has too little time for handshakes.
    fn open_client(&mut self) -> Result<Client, Unreachable<Types>> {
        self.network.peers.open_to(self.replica).map_or_else(|| self.client(), Ok)
    }

    fn client(&mut self) -> Result<Client, Unreachable<Types>> {
        let planned = self.network.peers.status.replica(self.replica);
        let address =
            planned.ok_or_else(|| unreachable("the plan has no such replica"))?.peer_address;
        let client = match self.client.take() {
            Some((dialled, client)) if dialled == address => client,
            _ => self.network.peers.connect(&address).map_err(unreachable)?,
        };
        self.client = Some((address, client.clone()));
        Ok(client)
    }

    /// Passes Raft's requests on. It ends only to fail the stream. That is for a member that still
    /// `needs` entries which are to be purged, since Raft keeps them while the stream is open; and
    /// for a heartbeat that gets no answer, since Raft sends no other meanwhile.
    fn pump<S>(
        &self,
        mut requests: S,
        sender: mpsc::Sender<proto::ReplicateRequest>,
        needs: Arc<AtomicU64>,
    ) -> impl Future<Output = Unreachable<Types>> + Send + use<S>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin,
    {
        let (network, member, is_for_heartbeats) =
            (self.network.clone(), self.member, self.is_for_heartbeats);
        async move {
            let pass_on = async {
                let mut is_first = true;
                while let Ok(room) = sender.reserve().await
                    && let Some(request) = requests.next().await
                {
                    needs.fetch_min(count(request.prev_log_id.pack()), Ordering::Relaxed);
                    let matched = std::mem::take(&mut is_first)
                        .then(|| network.matched(member, request.vote));
                    room.send(proto::ReplicateRequest {
                        matched: matched.unwrap_or(0),
                        to: network.addressee(member),
                        vote: Some(request.vote.pack()),
                        previous: request.prev_log_id.pack(),
                        entries: request.entries.into_iter().map(pack_entry).collect(),
                        committed: request.leader_commit.pack(),
                    });
                }
                drop(sender);
                std::future::pending::<()>().await;
            };
            let mut purging = network.purging.clone();
            let is_in_the_way =
                |below: &u64| !is_for_heartbeats && needs.load(Ordering::Relaxed) < *below;
            tokio::select! {
                biased;
                () = pass_on => {}
                _ = purging.wait_for(is_in_the_way).map(drop) => {}
                () = sleep(SILENCE), if is_for_heartbeats => {}
            }
            unreachable("it is too far behind")
        }
    }

    async fn ask_for_vote(
        &mut self,
        request: VoteRequest<Types>,
        trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let request = proto::VoteRequest {
            to: self.network.addressee(self.member),
            vote: Some(request.vote.pack()),
            last: request.last_log_id.pack(),
            trial,
            handed_over_by: request.leadership_transfer_from.pack(),
        };
        let answer =
            self.open_client()?.request_vote(request).await.map_err(unreachable)?.into_inner();
        Ok(VoteResponse::new(unpack_vote(answer.vote), Wire::unpack(answer.last), answer.granted))
    }
}

impl NetBackoff<Types> for RaftConnection {
    fn backoff(&self) -> Option<Backoff> {
        None
    }
}

impl NetVote<Types> for RaftConnection {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, true).await
    }
}

type Outcomes<'a> = BoxStream<'a, Result<AppendResult<Types>, RPCError<Types>>>;

impl NetStreamAppend<Types> for RaftConnection {
    fn stream_append<'a, S>(
        &'a mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'a, Result<Outcomes<'a>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        // Raft's stream holds a lock that its next one needs, so it must not be left with a
        // connection that polls it no more: it is driven from here, and dropped with the answers.
        let ((sender, sent), needs) = (mpsc::channel(1), Arc::new(AtomicU64::new(u64::MAX)));
        let mut pump = self.pump(requests, sender, needs.clone()).boxed();
        let open = async move {
            let mut client = self.client()?;
            let answers = tokio::select! {
                biased;
                stalled = &mut pump => return Err(stalled.into()),
                opened = client.replicate(ReceiverStream::new(sent)) => opened.map_err(unreachable)?,
            };
            let outcomes = stream::unfold(Some((answers.into_inner(), pump)), move |state| {
                let needs = needs.clone();
                async move {
                    let (mut answers, mut pump) = state?;
                    let answer = tokio::select! {
                        biased;
                        stalled = &mut pump => return Some((Err(stalled.into()), None)),
                        answer = answers.next() => answer?,
                    };
                    let outcome = answer.map(|answer| outcome_of(answer, &needs));
                    Some((
                        outcome.map_err(|status| unreachable(status).into()),
                        Some((answers, pump)),
                    ))
                }
            });
            Ok(outcomes.boxed())
        };
        open.boxed()
    }
}

fn outcome_of(answer: proto::ReplicateResponse, needs: &AtomicU64) -> AppendResult<Types> {
    match answer.outcome {
        None => Ok(None),
        Some(Outcome::Matched(id)) => {
            needs.store(count(Some(id)), Ordering::Relaxed);
            Ok(Some(LogId::unpack(id)))
        }
        Some(Outcome::Conflict(id)) => {
            Err(AppendError::Conflict { log_id: LogId::unpack(id), hint: None })
        }
        Some(Outcome::HigherVote(vote)) => Err(AppendError::HigherVote(Vote::unpack(vote))),
    }
}

impl NetSnapshot<Types> for RaftConnection {
    type SnapshotData = Files;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let Files { snapshot, index, view } = snapshot.snapshot;
        let (mut client, journal) = (self.client()?, self.network.journal.clone());
        let bytes: u64 = index.segments.iter().map(|segment| segment.bytes).sum();
        let first = SnapshotPart {
            to: self.network.addressee(self.member),
            vote: Some(vote.pack()),
            snapshot: Some(snapshot),
            index: Some(index),
            ..SnapshotPart::default()
        };
        let (parts, ready) = mpsc::channel(1);
        tokio::spawn(async move {
            // Nothing is read for a replica that cannot be reached.
            if parts.send(first).await.is_ok()
                && timeout(PART_WITHIN, parts.reserve()).await.is_ok_and(|room| room.is_ok())
                && let Some(view) = view
                && let Err(error) = blocking(move || send_files(&view, &parts)).await
            {
                journal.fail(error);
            }
        });
        let send = async {
            let answer = client.install_snapshot(ReceiverStream::new(ready)).await;
            if answer.is_err() {
                sleep(SNAPSHOT_RETRY).await;
            }
            answer.map_err(unreachable)
        };
        let answer = tokio::select! {
            closed = cancel => return Err(closed.into()),
            answer = send => answer?,
        };
        tracing::info!(replica = self.replica, bytes, "a replica has been sent a snapshot");
        Ok(SnapshotResponse::new(unpack_vote(answer.into_inner().vote)))
    }
}

/// Memory holds one file at a time.
fn send_files(view: &View, parts: &mpsc::Sender<SnapshotPart>) -> Result<(), StoreError> {
    for file in view.files() {
        let (file, pieces) = file?;
        for mut rest in pieces {
            while !rest.is_empty() {
                let bytes = rest.split_to(rest.len().min(PART_BYTES));
                let part = SnapshotPart { file: file.clone(), bytes, ..Default::default() };
                if Handle::current().block_on(parts.send_timeout(part, PART_WITHIN)).is_err() {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

impl NetTransferLeader<Types> for RaftConnection {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = proto::HandOverRequest {
            to: self.network.addressee(self.member),
            vote: Some(request.from_leader().pack()),
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().pack(),
        };
        self.open_client()?.hand_over(request).await.map_err(unreachable)?;
        Ok(Ok(()))
    }
}
