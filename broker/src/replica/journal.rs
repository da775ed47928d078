//! The log as openraft uses it: a table in memory, and one thread that has the files.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{Arc, atomic::Ordering, mpsc},
    thread,
    time::{Duration, Instant},
};

use futures::{Stream, stream};
use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::{Mutex, MutexGuard};
use spanmq_api::internal::v1 as proto;
use spanmq_store::{DiskFullWait, ReplicaLog, Slot, StoreError};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{
    table::EntryTable,
    wire::{Entry, LogId, MemberId, Types, Vote, Wire, count, pack_entry, unpack_entry},
};

/// About the most that one request to a follower carries, unless it is a single entry.
const REQUEST_WEIGHT: u64 = 1 << 20;
/// About the most that shares one sync.
const SYNC_BYTES: usize = 8 << 20;
/// A candidate waits little longer than this for an answer.
const SLOW_VOTE: Duration = Duration::from_millis(250);

type Work = Box<dyn FnOnce(&mut ReplicaLog) -> Result<(), StoreError> + Send>;

enum Task {
    Append(Vec<proto::Entry>, IOFlushed<Types>),
    Run(Work),
    Close,
}

/// A replica's Raft log. Clones share it.
#[derive(Clone)]
pub struct Journal {
    /// Unbounded in type only: Raft waits for its appends, and others for their answers.
    tasks: mpsc::Sender<Task>,
    shared: Arc<Shared>,
    /// Cancelled when the thread has ended, however it does.
    pub ended: CancellationToken,
    /// The IDs of the group that the log belongs to, and of this member.
    pub group: u64,
    pub member: MemberId,
}

/// What the journal's thread shares with its users.
struct Shared {
    table: Mutex<EntryTable>,
    disk_full_wait: Arc<DiskFullWait>,
    failure: Mutex<Option<StoreError>>,
    /// How many entries are on disk.
    written: watch::Sender<u64>,
}

fn closed() -> io::Error {
    io::Error::other("the replica's log has closed")
}

impl Shared {
    fn work(&self, log: &mut ReplicaLog, tasks: &mpsc::Receiver<Task>) -> Result<(), StoreError> {
        let mut next = tasks.recv().ok();
        while let Some(task) = next.take() {
            match task {
                Task::Close => break,
                Task::Run(work) => work(log)?,
                Task::Append(mut entries, flushed) => {
                    let mut waiting = vec![flushed];
                    let bytes =
                        |entries: &[_]| entries.iter().map(prost::Message::encoded_len).sum();
                    let mut total: usize = bytes(&entries);
                    while total < SYNC_BYTES && next.is_none() {
                        match tasks.try_recv() {
                            Ok(Task::Append(more, flushed)) => {
                                total += bytes(&more);
                                entries.extend(more);
                                waiting.push(flushed);
                            }
                            Ok(other) => next = Some(other),
                            Err(_) => break,
                        }
                    }
                    log.append(&entries)?;
                    entries.last().map(|last| self.written.send_replace(count(last.id)));
                    waiting.into_iter().for_each(|flushed| flushed.io_completed(Ok(())));
                }
            }
            next = next.or_else(|| tasks.recv().ok());
        }
        Ok(())
    }
}

impl Journal {
    pub fn start(mut log: ReplicaLog, slots: Vec<Slot>) -> io::Result<Self> {
        let table = EntryTable::new(log.file(), slots);
        let (group, member, disk_full_wait) =
            (log.file().group, log.file().member, log.disk_full_wait());
        disk_full_wait.may_wait.store(true, Ordering::Relaxed);
        let (written, failure) = (watch::Sender::new(table.held().end), Mutex::default());
        let shared = Arc::new(Shared { table: table.into(), disk_full_wait, failure, written });
        let ((tasks, queue), ended) = (mpsc::channel(), CancellationToken::new());
        let (worker, ending) = (shared.clone(), ended.clone().drop_guard());
        thread::Builder::new().name("journal".into()).spawn(move || {
            let _ending = ending;
            *worker.failure.lock() = worker.work(&mut log, &queue).err();
        })?;
        Ok(Self { tasks, shared, ended, group, member })
    }

    pub fn table(&self) -> MutexGuard<'_, EntryTable> {
        self.shared.table.lock()
    }

    pub fn written(&self) -> u64 {
        *self.shared.written.borrow()
    }

    /// Waits until this many entries are on disk.
    pub async fn until_written(&self, entries: u64) -> io::Result<()> {
        let mut written = self.shared.written.subscribe();
        let reached = async { drop(written.wait_for(|written| *written >= entries).await) };
        self.ended.run_until_cancelled(reached).await.ok_or_else(closed)
    }

    fn queue(&self, work: impl FnOnce(&mut ReplicaLog) -> Result<(), StoreError> + Send + 'static) {
        let _ = self.tasks.send(Task::Run(Box::new(work)));
    }

    /// Runs `work` on the files, after all that was asked before. If it fails, the journal does.
    pub async fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut ReplicaLog) -> Result<T, StoreError> + Send + 'static,
    ) -> io::Result<T> {
        let (answer, answered) = oneshot::channel();
        self.queue(|log| work(log).map(|value| drop(answer.send(value))));
        answered.await.map_err(|_| closed())
    }

    /// For a fault in the files that was found elsewhere.
    pub fn fail(&self, error: StoreError) {
        self.queue(|_| Err(error));
    }

    pub fn is_waiting_for_space(&self) -> bool {
        self.shared.disk_full_wait.is_waiting.load(Ordering::Relaxed)
    }

    /// A write that waits for space ends the journal from now on.
    pub fn give_up_waiting(&self) {
        self.shared.disk_full_wait.may_wait.store(false, Ordering::Relaxed);
    }

    /// Gives the fault that had ended it, if one had.
    pub async fn close(&self) -> Option<StoreError> {
        self.give_up_waiting();
        let _ = self.tasks.send(Task::Close);
        self.ended.cancelled().await;
        self.shared.failure.lock().take().filter(|error| !error.is_full())
    }

    /// Replaces the log by a snapshot whose files have arrived.
    pub async fn install(
        &self,
        snapshot: proto::Snapshot,
        index: proto::StoreIndex,
    ) -> io::Result<()> {
        let shared = self.shared.clone();
        self.ask(move |log| {
            let last = snapshot.last.clone().unwrap_or_default();
            log.install(snapshot, index)?;
            let mut table = shared.table.lock();
            table.restart_after(&last);
            shared.written.send_replace(table.held().end);
            Ok(())
        })
        .await
    }

    fn within(&self, range: impl RangeBounds<u64>) -> Range<u64> {
        let held = self.table().held();
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        start.max(held.start)..end.min(held.end)
    }

    async fn read(&self, range: Range<u64>) -> io::Result<Vec<Entry>> {
        let cached: Option<Vec<_>> = {
            let table = self.table();
            range.clone().map(|index| table.body(index).cloned()).collect()
        };
        let shared = self.shared.clone();
        // On the files' thread, where no segment can go between finding an entry and reading it.
        let read = move |log: &mut ReplicaLog| {
            let found: Vec<_> = {
                let table = shared.table.lock();
                let find = |at| {
                    Some((table.body(at).cloned(), table.start_of(at), table.slot(at)?.clone()))
                };
                range.filter_map(find).collect()
            };
            let read = |(body, start, slot): (Option<_>, _, _)| {
                body.map_or_else(|| log.read(start, &slot), Ok)
            };
            found.into_iter().map(read).collect()
        };
        let entries = match cached {
            Some(entries) => entries,
            None => self.ask(read).await?,
        };
        entries.into_iter().map(unpack_entry).collect()
    }
}

impl RaftLogReader<Types> for Journal {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        self.read(self.within(range)).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let Range { start, end } = self.within(start..end);
        let limited = {
            let table = self.table();
            (start + 1..end).find(|next| table.weight(start..*next) > REQUEST_WEIGHT)
        };
        self.read(start..limited.unwrap_or(end)).await
    }

    /// It feeds the state machine, which reads the bodies from the segments and gets none here.
    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<Entry>> + Send {
        stream::iter(self.within(range).map(|index| {
            let table = self.table();
            unpack_entry(table.slot(index).ok_or_else(closed)?.entry(table.start_of(index)))
        }))
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(Wire::unpack(self.table().vote))
    }
}

impl RaftLogStorage<Types> for Journal {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let table = self.table();
        let (purged, last) = (table.purged(), table.last());
        Ok(LogState { last_purged_log_id: Wire::unpack(purged), last_log_id: Wire::unpack(last) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let (vote, began) = (vote.pack(), Instant::now());
        self.ask(move |log| log.save_vote(vote)).await?;
        if began.elapsed() > SLOW_VOTE {
            tracing::warn!(
                "the disk took {:.0?} to save a vote; elections can fail",
                began.elapsed()
            );
        }
        self.table().vote = Some(vote);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries: Vec<_> = entries.into_iter().map(pack_entry).collect();
        let (written, mut table) = (self.written(), self.table());
        entries.iter().for_each(|entry| table.push(entry.clone(), written));
        self.tasks.send(Task::Append(entries, flushed)).map_err(|_| closed())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let (first, shared) = (count(last.pack()), self.shared.clone());
        self.ask(move |log| {
            let (start, end) = {
                let mut table = shared.table.lock();
                table.truncate(first);
                (table.start_of(first), table.held().end)
            };
            shared.written.send_replace(end);
            log.truncate(first, start)
        })
        .await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let mut table = self.table();
        let landmark = table.landmark(Some(last.pack()));
        table.purge(last.pack());
        self.queue(|log| log.purge(landmark));
        Ok(())
    }
}
