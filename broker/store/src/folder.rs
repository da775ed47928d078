//! The real [`Disk`]: a folder of the file system.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

use crate::{
    disk::{Disk, Space},
    error::{StoreError, StoreResult},
};

const MAX_OPEN_FILES: usize = 64;

/// A real folder, locked against other processes while this lives.
pub struct Folder {
    path: PathBuf,
    handle: File,
    open: Mutex<BTreeMap<String, OpenFile>>,
}

struct OpenFile {
    file: Arc<File>,
    /// Written and not synced. Such a file stays open, or its sync could miss a failed write.
    is_dirty: bool,
}

impl Folder {
    /// Makes the folder if it is not there. Its parent must be.
    pub fn open(path: &Path) -> StoreResult<Self> {
        let open = || {
            if !path.is_dir() {
                fs::create_dir(path)?;
            }
            sync_parents(path)?;
            let handle = File::open(path)?;
            handle.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => io::Error::other("another broker is using it"),
                TryLockError::Error(error) => error,
            })?;
            Ok(Self { path: path.to_owned(), handle, open: Mutex::default() })
        };
        open().map_err(|cause| StoreError::Io { file: path.display().to_string(), cause })
    }

    /// The open file of a name. `is_dirty` is noted if it is given.
    fn file(&self, name: &str, is_dirty: Option<bool>) -> io::Result<Arc<File>> {
        let mut open = self.open.lock();
        if let Some(entry) = open.get_mut(name) {
            entry.is_dirty = is_dirty.unwrap_or(entry.is_dirty);
            return Ok(entry.file.clone());
        }
        let file = Arc::new(File::options().read(true).write(true).open(self.path.join(name))?);
        if open.len() >= MAX_OPEN_FILES {
            open.extract_if(.., |_, entry| !entry.is_dirty).next();
        }
        open.insert(name.into(), OpenFile { file: file.clone(), is_dirty: is_dirty == Some(true) });
        Ok(file)
    }
}

/// Makes the path to a folder durable. This run or an earlier one may have made any part of it.
fn sync_parents(path: &Path) -> io::Result<()> {
    let (path, volume) = (path.canonicalize()?, path.metadata()?.dev());
    // One that this process may not open is not one that it has made.
    for parent in path.ancestors().skip(1).map_while(|parent| File::open(parent).ok()) {
        if parent.metadata()?.dev() != volume {
            break;
        }
        parent.sync_all()?;
    }
    Ok(())
}

impl Disk for Folder {
    fn path(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.path.join(name))?.len())
    }

    fn read(&self, name: &str, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file(name, None)?.read_exact_at(into, offset)
    }

    fn create(&self, name: &str) -> io::Result<()> {
        self.open.lock().remove(name);
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o660);
        options.open(self.path.join(name)).map(drop)
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file(name, Some(true))?.write_all_at(bytes, offset)
    }

    fn allocate(&self, name: &str, bytes: u64) -> io::Result<()> {
        Ok(fallocate(self.file(name, None)?, FallocateFlags::empty(), 0, bytes)?)
    }

    fn truncate(&self, name: &str, bytes: u64) -> io::Result<()> {
        self.file(name, None)?.set_len(bytes)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.open.lock().retain(|name, _| name != from && name != to);
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.open.lock().remove(name);
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        self.file(name, Some(false))?.sync_data()
    }

    fn sync_names(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    #[cfg(target_os = "linux")]
    fn evict(&self, name: &str) {
        if let Ok(file) = self.file(name, None) {
            _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }

    fn space(&self) -> io::Result<Space> {
        let volume = fstatvfs(&self.handle)?;
        Ok(Space {
            free_bytes: volume.f_bavail.saturating_mul(volume.f_frsize),
            total_bytes: volume.f_blocks.saturating_mul(volume.f_frsize),
        })
    }
}
