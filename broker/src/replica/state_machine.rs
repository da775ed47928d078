//! The state machine as openraft sees it. The store is its own snapshot, so this only keeps count;
//! the home's state follows at its own pace, in the [`Standby`].

use std::{io, sync::Arc};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::SnapshotOf,
};
use spanmq_api::internal::{v1 as proto, v1::StoreIndex};
use spanmq_home::Replay;
use spanmq_store::{Position, View};
use tokio::sync::{Mutex, watch};

use super::{
    journal::Journal,
    wire::{LogId, SnapshotMeta, StoredMembers, Types, Wire, meta_of, pack_stored_members},
};
use crate::process::blocking;

pub type Snapshot = SnapshotOf<Types, Files>;

/// The files of a snapshot: in a store, or come from one and waiting to be installed.
pub struct Files {
    pub snapshot: proto::Snapshot,
    pub index: StoreIndex,
    pub view: Option<View>,
}

#[derive(Clone)]
pub struct StateMachine {
    journal: Journal,
    standby: Standby,
    applied: watch::Sender<Option<LogId>>,
    members: StoredMembers,
}

impl StateMachine {
    pub async fn new(journal: Journal) -> io::Result<(Self, Standby)> {
        let snapshot = journal.ask(|log| Ok(log.file().snapshot.clone())).await?;
        let SnapshotMeta { last_log_id, last_membership } = meta_of(&snapshot.unwrap_or_default())?;
        let (applied, watched) = watch::channel(last_log_id);
        let standby = Standby { journal: journal.clone(), applied: watched, state: Arc::default() };
        Ok((Self { journal, standby: standby.clone(), applied, members: last_membership }, standby))
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = Files;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let last = self.journal.table().landmark(self.applied.borrow().pack());
        let members = pack_stored_members(&self.members);
        self.journal.ask(|log| log.take_snapshot(last, members)).await?;
        self.get_current_snapshot().await?.ok_or_else(|| io::Error::other("there is no snapshot"))
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Files;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembers)> {
        Ok((*self.applied.borrow(), self.members.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            if let EntryPayload::Membership(members) = entry.payload {
                self.members = StoredMembers::new(Some(entry.log_id), members);
            }
            self.applied.send_replace(Some(entry.log_id));
            responder.into_iter().for_each(|responder| responder.send(()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        Self { applied: watch::Sender::new(*self.applied.borrow()), ..self.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, files: Files) -> io::Result<()> {
        let Files { snapshot, index, .. } = files;
        let id = meta.last_log_id.pack();
        let mut state = self.standby.state.lock().await;
        if id.is_some_and(|id| self.journal.table().slot(id.index).is_some_and(|it| it.id == id)) {
            // Raft counts on the entries after it, and the log already amounts to the same.
            let last = self.journal.table().landmark(id);
            self.journal.ask(|log| log.take_snapshot(last, snapshot.membership)).await?;
        } else {
            *state = Replayed::default();
            self.journal.install(snapshot, index).await?;
        }
        self.applied.send_replace(meta.last_log_id);
        self.members = meta.last_membership.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let current = self.journal.ask(|log| {
            let snapshot = log.file().snapshot.clone();
            Ok(snapshot.map(|it| (log.view(&it.last.clone().unwrap_or_default()), it)))
        });
        let Some((view, snapshot)) = current.await? else { return Ok(None) };
        let meta = meta_of(&snapshot)?;
        let files = Files { snapshot, index: view.index.clone(), view: Some(view) };
        Ok(Some(Snapshot { meta, snapshot: files }))
    }
}

/// The home's state as of the committed log, so that a follower can take over without a replay.
#[derive(Clone)]
pub struct Standby {
    journal: Journal,
    applied: watch::Receiver<Option<LogId>>,
    state: Arc<Mutex<Replayed>>,
}

#[derive(Default)]
struct Replayed {
    replay: Replay,
    /// The checkpoint that it began from, and how far it has got.
    through: Option<(u64, Position)>,
}

impl Standby {
    /// Waits until more has committed.
    pub async fn changed(&mut self) {
        if self.applied.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn catch_up(&self) -> io::Result<()> {
        self.advance(|_, _| ()).await
    }

    /// Gives the state away, with the store that it is the state of. It starts over afterwards.
    pub async fn take(&self) -> io::Result<(Replay, View)> {
        self.advance(|state, view| (std::mem::take(state).replay, view)).await
    }

    /// Looks at the committed store, on another thread. No snapshot is installed meanwhile.
    pub async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&View) -> T + Send + 'static,
    ) -> io::Result<T> {
        self.with_view(move |_, view| look(&view)).await
    }

    async fn advance<T: Send + 'static>(
        &self,
        then: fn(&mut Replayed, View) -> T,
    ) -> io::Result<T> {
        let advanced = self.with_view(move |state, view| {
            let Replayed { replay, through } = state;
            view.replay(through.take(), |replayed| replay.apply(replayed))?;
            *through = Some((view.index.checkpoint, view.end()));
            Ok(then(state, view))
        });
        advanced.await?.map_err(|error: spanmq_store::StoreError| {
            let message = error.to_string();
            self.journal.fail(error);
            io::Error::other(message)
        })
    }

    async fn with_view<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Replayed, View) -> T + Send + 'static,
    ) -> io::Result<T> {
        let mut state = self.state.clone().lock_owned().await;
        let last = self.journal.table().landmark(self.applied.borrow().pack());
        let view = self.journal.ask(move |log| Ok(log.view(&last))).await?;
        Ok(blocking(move || work(&mut state, view)).await)
    }
}
