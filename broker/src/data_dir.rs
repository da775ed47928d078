//! The small files of a broker's folder: its lock, its last plan and its incarnation.
//!
//! Each file is `SPMQ`, a format number and a CRC-32C of the rest, both little-endian `u32`s,
//! then the content. It is replaced whole, by a rename.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use prost::Message;
use spanmq_api::internal::v1::Plan;

use crate::config::RunError;

const MAGIC: &[u8; 4] = b"SPMQ";
const FORMAT: u32 = 1;
const PLAN: &str = "plan";
const INCARNATION: &str = "incarnation";

/// A folder that this process has locked.
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path) -> Result<Self, RunError> {
        let refuse = |problem: String| RunError::Data { path: path.to_owned(), problem };
        let lock = fs::create_dir_all(path).and_then(|()| File::create(path.join("lock")));
        let lock = lock.map_err(|cause| refuse(format!("cannot write here: {cause}")))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(refuse(
                "another broker is using this folder; stop it, or choose another with --data"
                    .into(),
            )),
            Err(TryLockError::Error(cause)) => Err(refuse(format!("cannot lock it: {cause}"))),
        }
    }

    pub fn load_plan(&self) -> Result<Option<Plan>, RunError> {
        self.load(PLAN, |content| Plan::decode(content).ok())
    }

    pub fn save_plan(&self, plan: &Plan) {
        self.save(PLAN, &plan.encode_to_vec());
    }

    pub fn load_incarnation(&self) -> Result<Option<u64>, RunError> {
        self.load(INCARNATION, |content| Some(u64::from_le_bytes(content.try_into().ok()?)))
    }

    pub fn save_incarnation(&self, incarnation: u64) {
        self.save(INCARNATION, &incarnation.to_le_bytes());
    }

    /// A damaged file counts as missing: the operator and the clock can replace them.
    fn load<T>(&self, name: &str, decode: fn(&[u8]) -> Option<T>) -> Result<Option<T>, RunError> {
        let path = self.path.join(name);
        let bytes = match fs::read(&path) {
            Ok(bytes) => bytes,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(cause) => return Err(RunError::Data { path, problem: cause.to_string() }),
        };
        let value = match unframe(&bytes) {
            Some((format, ..)) if format > FORMAT => {
                let problem = format!("it has format {format} and this build reads up to {FORMAT}");
                return Err(RunError::Data { path, problem });
            }
            Some((_, checksum, content)) if checksum == crc32c::crc32c(content) => decode(content),
            _ => None,
        };
        if value.is_none() {
            tracing::warn!("{} is damaged, and is ignored", path.display());
        }
        Ok(value)
    }

    /// A failure is only logged: a broker whose disk is full must still run.
    fn save(&self, name: &str, content: &[u8]) {
        let (path, draft) = (self.path.join(name), self.path.join(format!("{name}.new")));
        let header = [*MAGIC, FORMAT.to_le_bytes(), crc32c::crc32c(content).to_le_bytes()];
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&[header.as_flattened(), content].concat())?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.path)?.sync_all()
        };
        if let Err(cause) = write() {
            tracing::warn!("cannot save {}: {cause}", path.display());
        }
    }
}

fn unframe(bytes: &[u8]) -> Option<(u32, u32, &[u8])> {
    let (format, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (checksum, content) = rest.split_first_chunk()?;
    Some((u32::from_le_bytes(*format), u32::from_le_bytes(*checksum), content))
}

#[cfg(test)]
mod tests {
    use spanmq_engine::testing::plan;

    use super::*;

    const STORED_PLAN: &[u8] = include_bytes!("../samples/folder-1/plan");
    const STORED_INCARNATION: &[u8] = include_bytes!("../samples/folder-1/incarnation");

    fn folder(plan: &[u8]) -> (tempfile::TempDir, DataDir) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(PLAN), plan).unwrap();
        fs::write(folder.path().join(INCARNATION), STORED_INCARNATION).unwrap();
        let data = DataDir::open(folder.path()).unwrap();
        (folder, data)
    }

    #[test]
    fn files_of_the_first_format_open() {
        let (_folder, data) = folder(STORED_PLAN);
        let stored = Plan { format: 1, ..plan(5, &[(1, 2), (3, 2)]) };
        assert_eq!(data.load_plan().unwrap(), Some(stored));
        assert_eq!(data.load_incarnation().unwrap(), Some(1_798_200_000_000));

        let newer = plan(6, &[(1, 2)]);
        data.save_plan(&newer);
        assert_eq!(data.load_plan().unwrap(), Some(newer));
    }

    #[test]
    fn a_damaged_file_is_ignored_and_a_newer_one_refused() {
        let changed = |at: usize| {
            let mut bytes = STORED_PLAN.to_vec();
            bytes[at] ^= 2;
            folder(&bytes).1.load_plan()
        };
        assert_eq!(changed(STORED_PLAN.len() - 1).unwrap(), None);
        assert!(changed(4).unwrap_err().to_string().contains("plan: it has format 3"));
    }

    #[test]
    fn a_second_broker_on_one_folder_is_refused() {
        let (folder, _first) = folder(STORED_PLAN);
        let error = DataDir::open(folder.path()).err().unwrap();
        assert!(error.to_string().contains("another broker is using this folder"));
    }
}
