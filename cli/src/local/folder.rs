//! The data folder: `network.json` for scripts, `dev.json` or `join.json` for the next run, and a
//! folder for each replica of each broker.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, TryLockError},
    io::{ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use spanmq_api::internal::v1::Plan;
use spanmq_control::saved_plan;
use tempfile::TempDir;

pub const ADDRESS_FILE: &str = "network.json";
const STATE_FORMAT: u32 = 1;

/// What one run leaves for the next.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// The `--port` that `ports` were chosen for.
    pub first_port: u16,
    /// Each replica's ports for clients and for its peers, by its label.
    pub ports: BTreeMap<String, [u16; 2]>,
    pub plan: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    rest: T,
}

/// The command whose folder it is.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Dev,
    Join,
}

impl Owner {
    fn name(self) -> &'static str {
        match self {
            Self::Dev => "dev",
            Self::Join => "join",
        }
    }

    fn state_file(self) -> String {
        format!("{}.json", self.name())
    }
}

/// Clones share one lock.
#[derive(Clone)]
pub struct Folder {
    pub owner: Owner,
    held: Arc<Held>,
}

struct Held {
    path: PathBuf,
    _lock: File,
    _temporary: Option<TempDir>,
}

impl Folder {
    /// Takes `path` for this process alone. Without one, the folder is deleted afterwards.
    pub fn open(path: Option<PathBuf>, owner: Owner) -> Result<Self> {
        let (path, temporary) = match path {
            Some(path) => (path, None),
            None => {
                let folder = TempDir::with_prefix("spanmq-dev-")
                    .context("cannot make a temporary folder: name one with --data")?;
                (folder.path().into(), Some(folder))
            }
        };
        let cannot_use = || format!("cannot use {} as the data folder", path.display());
        // A site's folder has its keys, and its users' hashes.
        let mode = if owner == Owner::Join { 0o700 } else { 0o777 };
        DirBuilder::new().recursive(true).mode(mode).create(&path).with_context(cannot_use)?;
        let other = if owner == Owner::Dev { Owner::Join } else { Owner::Dev };
        ensure!(
            !path.join(other.state_file()).exists(),
            "{} is a folder of `spanmq {}`: choose another --data",
            path.display(),
            other.name()
        );
        let lock =
            File::create(path.join(format!("{}.lock", owner.name()))).with_context(cannot_use)?;
        match lock.try_lock() {
            Ok(()) => {
                Ok(Self { owner, held: Held { path, _lock: lock, _temporary: temporary }.into() })
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot_use),
            Err(TryLockError::WouldBlock) => bail!(
                "another `spanmq {}` is using {}: stop it, or choose another --data",
                owner.name(),
                path.display()
            ),
        }
    }

    pub fn path(&self) -> &Path {
        &self.held.path
    }

    pub fn of_replica(&self, label: &str) -> PathBuf {
        match self.owner {
            Owner::Dev => self.path().join(label),
            Owner::Join => self.path().join("brokers").join(label),
        }
    }

    /// Deletes the folder of a replica that has left its group, which has all that it held.
    pub fn discard(&self, label: &str) -> Result<()> {
        let path = self.of_replica(label);
        match fs::remove_dir_all(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot delete {}", path.display())),
        }
    }

    pub fn load(&self) -> Result<State> {
        let path = self.path().join(self.owner.state_file());
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(State::default()),
            bytes => (bytes.map_err(Into::into).and_then(|bytes| decode(&bytes)))
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn plan(&self, state: &State) -> Result<Option<Plan>> {
        (state.plan.as_deref().map(saved_plan::decode).transpose())
            .with_context(|| format!("cannot use the plan in {}", self.path().display()))
    }

    pub fn save(&self, state: &State) -> Result<()> {
        self.replace(&self.owner.state_file(), &Versioned { format: STATE_FORMAT, rest: state })
    }

    pub fn replace(&self, name: &str, value: &impl Serialize) -> Result<()> {
        replace_file(self.path(), name, &format!("{}\n", serde_json::to_string(value)?))
    }
}

/// Readers see the old file or the new one, never a part of either.
pub fn replace_file(folder: &Path, name: &str, text: &str) -> Result<()> {
    let (path, draft) = (folder.join(name), folder.join(format!(".{name}.new")));
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_data()?;
        fs::rename(&draft, &path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Drop for Held {
    /// Removes `network.json`, whose process IDs are about to mean other processes.
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.join(ADDRESS_FILE));
    }
}

fn decode(bytes: &[u8]) -> Result<State> {
    let damaged = "it is damaged; delete it, and the brokers will say what their plan was";
    let file: Versioned<serde_json::Value> = serde_json::from_slice(bytes).context(damaged)?;
    ensure!(file.format <= STATE_FORMAT, "a newer release of spanmq wrote it");
    serde_json::from_value(file.rest).context(damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_a_newer_one_refused() {
        let sample = br#"{"format":1,"firstPort":0,"ports":{"a":[40001,40003]},"plan":"CAE="}"#;
        let state = decode(sample).unwrap();
        assert_eq!((state.ports["a"], state.plan.as_deref()), ([40001, 40003], Some("CAE=")));
        let error = decode(br#"{"format":2}"#).err().unwrap();
        assert!(error.to_string().contains("newer release"), "{error}");
    }
}
