//! The few things that the store asks of a file system.

use std::io;

/// One folder of files. A change may be lost in a crash until it has been synced.
pub trait Disk: Send + Sync {
    /// How to name a file to a person.
    fn path(&self, name: &str) -> String;
    fn list(&self) -> io::Result<Vec<String>>;
    fn size(&self, name: &str) -> io::Result<u64>;
    fn read(&self, name: &str, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// Makes an empty file, in place of any of that name.
    fn create(&self, name: &str) -> io::Result<()>;
    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Takes space for an empty file.
    fn allocate(&self, name: &str, bytes: u64) -> io::Result<()>;
    fn truncate(&self, name: &str, bytes: u64) -> io::Result<()>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes a file's contents durable.
    fn sync(&self, name: &str) -> io::Result<()>;
    /// Makes creations, renamings and removals durable.
    fn sync_names(&self) -> io::Result<()>;
    fn space(&self) -> io::Result<Space>;
    /// Drops a file from the system's cache where that is possible, so that a read reaches the disk.
    fn evict(&self, _name: &str) {}
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl Space {
    /// The least that is left free, for acknowledgements and compaction.
    pub fn reserve_bytes(&self) -> u64 {
        (self.total_bytes / 4).min(64 << 20)
    }
}
