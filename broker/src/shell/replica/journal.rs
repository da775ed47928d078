//! The log as openraft uses it: a table in memory, and one thread that has the files.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{Arc, Mutex, MutexGuard, atomic::Ordering, mpsc},
    thread,
    time::{Duration, Instant},
};

use futures::{Stream, stream};
use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use spanmq_api::internal::v1 as proto;
use spanmq_store::{DiskFullWait, ReplicaLog, Slot, StoreError};
use tokio::sync::{oneshot, watch};

use super::{
    table::Table,
    wire::{Entry, LogId, Types, Vote, Wire, count, pack_entry, unpack_entry},
};
use crate::lock::lock;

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

/// Clones share one log.
#[derive(Clone)]
pub struct Journal {
    /// Unbounded in type only: Raft waits for its appends, and others for their answers.
    tasks: mpsc::Sender<Task>,
    shared: Arc<Shared>,
    /// How many entries are on disk. It closes when the thread has ended.
    written: watch::Receiver<u64>,
}

struct Shared {
    table: Mutex<Table>,
    disk_full_wait: Arc<DiskFullWait>,
    failure: Mutex<Option<StoreError>>,
    written: Mutex<Option<watch::Sender<u64>>>,
}

fn closed() -> io::Error {
    io::Error::other("the replica's log has closed")
}

impl Shared {
    fn set_written(&self, entries: u64) {
        lock(&self.written).iter().for_each(|written| _ = written.send_replace(entries));
    }

    fn work(
        &self,
        mirror: &mut ReplicaLog,
        tasks: &mpsc::Receiver<Task>,
    ) -> Result<(), StoreError> {
        let mut next = tasks.recv().ok();
        while let Some(task) = next.take() {
            match task {
                Task::Close => break,
                Task::Run(work) => work(mirror)?,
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
                    mirror.append(&entries)?;
                    entries.last().iter().for_each(|last| self.set_written(count(last.id)));
                    waiting.into_iter().for_each(|flushed| flushed.io_completed(Ok(())));
                }
            }
            next = next.or_else(|| tasks.recv().ok());
        }
        Ok(())
    }
}

/// Closes `written` however the thread ends.
struct Ending(Arc<Shared>);

impl Drop for Ending {
    fn drop(&mut self) {
        lock(&self.0.written).take();
    }
}

impl Journal {
    pub fn start(mut mirror: ReplicaLog, slots: Vec<Slot>) -> io::Result<Self> {
        let table = Table::new(mirror.file(), slots);
        let ((sender, written), (tasks, queue)) =
            (watch::channel(table.held().end), mpsc::channel());
        let disk_full_wait = mirror.disk_full_wait();
        disk_full_wait.may_wait.store(true, Ordering::Relaxed);
        let (table, failure, sender) = (table.into(), Mutex::default(), Some(sender).into());
        let shared = Arc::new(Shared { table, disk_full_wait, failure, written: sender });
        let ending = Ending(shared.clone());
        thread::Builder::new().name("journal".into()).spawn(move || {
            let ending = ending;
            *lock(&ending.0.failure) = ending.0.work(&mut mirror, &queue).err();
        })?;
        Ok(Self { tasks, shared, written })
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.shared.table)
    }

    pub fn written(&self) -> u64 {
        *self.written.borrow()
    }

    /// Waits until this many entries are on disk.
    pub async fn until_written(&self, entries: u64) -> io::Result<()> {
        self.written
            .clone()
            .wait_for(|written| *written >= entries)
            .await
            .map(drop)
            .map_err(|_| closed())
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
        self.queue(|mirror| work(mirror).map(|value| drop(answer.send(value))));
        answered.await.map_err(|_| closed())
    }

    /// For a fault in the files that was found elsewhere.
    pub fn fail(&self, error: StoreError) {
        self.queue(|_| Err(error));
    }

    /// Waits until the files are no longer used.
    pub async fn ended(&self) {
        let _ = self.written.clone().wait_for(|_| false).await;
    }

    pub fn has_ended(&self) -> bool {
        self.written.has_changed().is_err()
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
        self.ended().await;
        lock(&self.shared.failure).take().filter(|error| !error.is_full())
    }

    /// Replaces the log by a snapshot whose files have arrived.
    pub async fn install(
        &self,
        snapshot: proto::Snapshot,
        index: proto::StoreIndex,
    ) -> io::Result<()> {
        let shared = self.shared.clone();
        self.ask(move |mirror| {
            let last = snapshot.last.clone().unwrap_or_default();
            mirror.install(snapshot, index)?;
            let mut table = lock(&shared.table);
            table.restart_after(&last);
            shared.set_written(table.held().end);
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
        let read = move |mirror: &mut ReplicaLog| {
            let found: Vec<_> = {
                let table = lock(&shared.table);
                let find = |at| {
                    Some((table.body(at).cloned(), table.start_of(at), table.slot(at)?.clone()))
                };
                range.filter_map(find).collect()
            };
            let read = |(body, start, slot): (Option<_>, _, _)| {
                body.map_or_else(|| mirror.read(start, &slot), Ok)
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
        self.ask(move |mirror| mirror.save_vote(vote)).await?;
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
        self.ask(move |mirror| {
            let (start, end) = {
                let mut table = lock(&shared.table);
                table.truncate(first);
                (table.start_of(first), table.held().end)
            };
            shared.set_written(end);
            mirror.truncate(first, start)
        })
        .await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let mut table = self.table();
        let landmark = table.landmark(Some(last.pack()));
        table.purge(last.pack());
        self.queue(|mirror| mirror.purge(landmark));
        Ok(())
    }
}
