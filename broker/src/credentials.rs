//! Reads a broker's certificate, key and CAs, and again when they change.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, Credentials, Identity, KEY_FILE, Keyring};
use tokio::{sync::watch, time::sleep};

use crate::{
    config::{Config, RunError},
    process::blocking,
    status::SharedStatus,
};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// As much as a Secret holds.
const MAX_FILE_BYTES: u64 = 1 << 20;

type Files = Result<[String; 3], String>;

/// Watches the folder of credentials, and keeps the keyring up to date.
pub struct Reloader {
    folder: PathBuf,
    identity: Identity,
    loaded: Files,
    current: watch::Sender<Arc<Credentials>>,
}

impl Reloader {
    pub fn open(folder: &Path, config: &Config) -> Result<Self, RunError> {
        let (folder, identity, loaded) = (folder.to_owned(), config.identity(), read(folder));
        match parse(&loaded, &identity) {
            Ok(first) => Ok(Self { folder, identity, loaded, current: watch::Sender::new(first) }),
            Err(problem) => Err(RunError::Data { path: folder, problem }),
        }
    }

    pub fn keyring(&self) -> Keyring {
        self.current.subscribe()
    }

    /// New connections get the new files. Open ones stay as they are.
    pub async fn follow(mut self, status: SharedStatus) -> String {
        let mut last = self.loaded.clone();
        loop {
            sleep(LOOK_EVERY).await;
            let folder = self.folder.clone();
            let files = blocking(move || read(&folder)).await;
            // The three are not read at one moment, so a change counts once it is seen twice.
            if files == last && files != self.loaded {
                self.load(files.clone(), &status);
            }
            last = files;
        }
    }

    fn load(&mut self, files: Files, status: &SharedStatus) {
        let folder = self.folder.display();
        match parse(&files, &self.identity) {
            Ok(credentials) => {
                let fingerprint = credentials.fingerprint();
                self.current.send_replace(credentials);
                status.send_modify(|status| status.credentials = fingerprint);
                tracing::info!("loaded new certificates from {folder}");
            }
            Err(problem) => tracing::warn!("{folder}: {problem}; keeping the last certificates"),
        }
        self.loaded = files;
    }
}

fn read(folder: &Path) -> Files {
    let read = |name| {
        let mut text = String::new();
        File::open(folder.join(name))
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text))
            .map_err(|error| format!("cannot read {name}: {error}"))?;
        Ok::<_, String>(text)
    };
    Ok([read(CERTIFICATE_FILE)?, read(KEY_FILE)?, read(CA_FILE)?])
}

fn parse(files: &Files, identity: &Identity) -> Result<Arc<Credentials>, String> {
    let [certificate, key, cas] = files.as_ref()?;
    let credentials = Credentials::new(certificate, key, cas)?;
    match credentials.identity() {
        // Its certificate says which site it is at.
        found if found.clone().at(None) == *identity => Ok(credentials.into()),
        found => Err(format!("{CERTIFICATE_FILE} is that of {found}, not of {identity}")),
    }
}
