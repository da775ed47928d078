//! `--tls`: the operator's certificates and rotation, with files for Secrets.
//!
//! The folder has `ca.crt` for clients, `authority.json`, and `brokers/NAME` for each broker.
//! Writing a new text to `rotate-ca` there asks for a new CA.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    pki::{DesiredCertificates, Files, Inventory, Location},
    server::ControlServer,
};
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};

pub const LOOK_EVERY: Duration = Duration::from_millis(500);
const AUTHORITY_FILE: &str = "authority.json";

pub struct Certificates(PathBuf);

impl Certificates {
    pub fn within(data: &Path) -> Self {
        Self(data.join("tls"))
    }

    pub fn of_broker(&self, name: &str) -> PathBuf {
        self.0.join("brokers").join(name)
    }

    pub fn keep(&self, plan: &Plan, server: &ControlServer) -> Result<()> {
        let brokers: BTreeSet<_> = plan.brokers.iter().map(|it| it.name.clone()).collect();
        let desired = DesiredCertificates {
            source: spanmq_control::pki::Source::Own,
            network: &plan.network,
            brokers: &brokers,
            extra_names: &["localhost", "127.0.0.1"],
            request: &fs::read_to_string(self.0.join("rotate-ca")).unwrap_or_default(),
            // Clients read the CAs each time they dial.
            step_time: Duration::ZERO,
        };
        let held = desired.locations().into_iter().map(|it| (it.clone(), self.read(&it)));
        let mut inventory = Inventory(held.collect());
        let now = SystemTime::now();
        let update = inventory.update(desired, Some(plan), &server.observe(&plan.network), now)?;
        for (location, files) in update.writes {
            (self.write(&location, &files))
                .with_context(|| format!("cannot write in {}", self.0.display()))?;
            inventory.0.insert(location, files);
        }
        let credentials = inventory.operator_credentials(&plan.network, now);
        server
            .set_credentials(credentials.context("cannot make the control server's certificate")?);
        Ok(())
    }

    /// What is missing is left out, and so made again.
    fn read(&self, location: &Location) -> Files {
        let read = |folder: &Path, names: &[&str]| {
            let read =
                |name: &&str| Some((name.to_string(), fs::read_to_string(folder.join(name)).ok()?));
            names.iter().filter_map(read).collect()
        };
        match location {
            Location::Authority => {
                let bytes = fs::read(self.0.join(AUTHORITY_FILE)).unwrap_or_default();
                serde_json::from_slice(&bytes).unwrap_or_default()
            }
            Location::Bundle => read(&self.0, &[CA_FILE]),
            Location::Broker(name) => {
                read(&self.of_broker(name), &[CERTIFICATE_FILE, KEY_FILE, CA_FILE])
            }
        }
    }

    fn write(&self, location: &Location, files: &Files) -> Result<()> {
        let (folder, files) = match location {
            // One file, so that it changes at one moment.
            Location::Authority => {
                (self.0.clone(), [(AUTHORITY_FILE.into(), serde_json::to_string(files)?)].into())
            }
            Location::Bundle => (self.0.clone(), files.clone()),
            Location::Broker(name) => (self.of_broker(name), files.clone()),
        };
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        files.iter().try_for_each(|(name, text)| super::folder::replace_file(&folder, name, text))
    }
}
