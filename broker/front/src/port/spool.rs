//! A nameless file for what clients have yet to read, while memory is short. A delivery cannot be
//! taken back once its first byte has gone out, and its consumer may only be busy.

use std::{
    collections::VecDeque, fs::File, io, os::unix::fs::FileExt, path::PathBuf, sync::Arc,
    time::Duration,
};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use spanmq_api::framing::Pieces;
use tokio::{runtime::Handle, sync::Semaphore, task::spawn_blocking};

/// A client that is behind for this long may have its bytes spooled.
pub const SPOOL_AFTER: Duration = Duration::from_millis(100);
const BLOCK_BYTES: usize = 64 << 10;
/// How many threads may wait for the disk.
const THREADS: usize = 2;
/// The volume keeps this much free, or a third of its size, for the messages that it stores.
const KEPT_FREE_BYTES: u64 = 256 << 20;

/// Clones share one file.
#[derive(Clone)]
pub struct Spool(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    threads: Semaphore,
    /// Unset while nothing is spooled.
    blocks: Mutex<Option<Blocks>>,
}

struct Blocks {
    file: Arc<File>,
    count: u64,
    free: Vec<u64>,
}

/// A part of the file, which is free again when this is dropped.
struct Block {
    spool: Spool,
    file: Arc<File>,
    number: u64,
    unread: std::ops::Range<usize>,
}

/// One client's bytes in the file, in order.
#[derive(Default)]
pub struct Spooled(VecDeque<Block>);

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        Self(Arc::new(Shared {
            folder,
            threads: Semaphore::new(THREADS),
            blocks: Mutex::default(),
        }))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let _thread = self.0.threads.acquire().await;
        spawn_blocking(work).await?
    }

    /// Adds these bytes to a client's. After an error nothing has changed.
    pub async fn append(&self, to: &mut Spooled, bytes: &Pieces) -> io::Result<()> {
        let (spool, mut copy) = (self.clone(), Pieces::default());
        bytes.iter().for_each(|piece| copy.push(piece.clone()));
        to.0.extend(self.run(move || spool.write(copy)).await?);
        Ok(())
    }

    fn write(&self, mut bytes: Pieces) -> io::Result<Vec<Block>> {
        let volume = rustix::fs::statvfs(&self.0.folder)?;
        let [free, total] = [volume.f_bavail, volume.f_blocks].map(|it| it * volume.f_frsize);
        if free < KEPT_FREE_BYTES.min(total / 3) + bytes.remaining() as u64 {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let mut blocks = Vec::new();
        while bytes.has_remaining() {
            let part = bytes.copy_to_bytes(bytes.remaining().min(BLOCK_BYTES));
            let block = self.take_block(part.len())?;
            block.file.write_all_at(&part, block.offset())?;
            blocks.push(block);
        }
        Ok(blocks)
    }

    fn take_block(&self, bytes: usize) -> io::Result<Block> {
        let mut all = self.0.blocks.lock();
        let blocks = match &mut *all {
            Some(blocks) => blocks,
            None => {
                let file = tempfile::tempfile_in(&self.0.folder)?.into();
                all.insert(Blocks { file, count: 0, free: Vec::new() })
            }
        };
        let number = blocks.free.pop().unwrap_or(blocks.count);
        blocks.count = blocks.count.max(number + 1);
        Ok(Block { spool: self.clone(), file: blocks.file.clone(), number, unread: 0..bytes })
    }
}

impl Block {
    fn offset(&self) -> u64 {
        self.number * BLOCK_BYTES as u64 + self.unread.start as u64
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut all = self.spool.0.blocks.lock();
        all.iter_mut().for_each(|blocks| blocks.free.push(self.number));
        // Closing a large file takes a while.
        if let Some(unused) = all.take_if(|it| it.free.len() as u64 == it.count)
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn_blocking(move || drop(unused));
        }
    }
}

impl Spooled {
    /// How much of the file it takes.
    pub fn takes_bytes(&self) -> usize {
        self.0.len() * BLOCK_BYTES
    }

    /// How many bytes the next read can give. Zero if there are none left.
    pub fn ready_bytes(&self) -> usize {
        self.0.front().map_or(0, |block| block.unread.len())
    }

    /// Takes up to this many bytes.
    pub async fn read(&mut self, most: usize) -> io::Result<Bytes> {
        let Some(block) = self.0.front_mut() else { return Ok(Bytes::new()) };
        let (file, offset, length) = (block.file.clone(), block.offset(), block.unread.len());
        let read = move || {
            let mut bytes = vec![0; length.min(most)];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        let bytes = block.spool.run(read).await?;
        block.unread.start += bytes.len();
        self.0.pop_front_if(|block| block.unread.is_empty());
        Ok(bytes.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_client_reads_back_its_own_bytes_and_the_file_then_goes() {
        let folder = tempfile::tempdir().unwrap();
        let spool = Spool::new(folder.path().into());
        let mut clients: [(Spooled, Vec<u8>); 2] = Default::default();
        for (round, length) in [1, 3 * BLOCK_BYTES + 7, BLOCK_BYTES, 500].into_iter().enumerate() {
            let (spooled, all) = &mut clients[round % 2];
            let bytes: Vec<_> = (0..length).map(|at| (at % 251 + round) as u8).collect();
            all.extend(&bytes);
            let mut pieces = Pieces::default();
            bytes.chunks(9_999).for_each(|piece| pieces.push(piece.to_vec().into()));
            spool.append(spooled, &pieces).await.unwrap();
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 0, "it has no name");
        for (mut spooled, all) in clients {
            let mut read = Vec::new();
            while spooled.ready_bytes() > 0 {
                read.extend(spooled.read(10_000).await.unwrap());
            }
            assert!(read == all);
        }
        assert!(spool.0.blocks.lock().is_none());
    }
}
