//! The keys, certificates and invitations of a network with sites. They outlast the operator, as
//! Secrets do.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    pki::{self, DesiredCertificates, Inventory, Location},
    server::ControlServer,
};
use spanmq_tls::CA_FILE;

/// A name in the hub's certificate.
pub const SERVER_NAME: &str = "localhost";

/// Clones share them.
#[derive(Clone)]
pub struct Secrets {
    folder: PathBuf,
    inventory: Arc<Mutex<Inventory>>,
}

impl Secrets {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), inventory: Arc::default() }
    }

    /// It is there once the broker has its certificate.
    pub fn of_broker(&self, name: impl std::fmt::Display) -> PathBuf {
        self.folder.join(format!("{name}.tls"))
    }

    pub fn ca(&self, broker: char) -> PathBuf {
        self.of_broker(broker).join(CA_FILE)
    }

    pub fn invitation(&self, site: &str) -> PathBuf {
        self.folder.join(format!("{site}.invitation"))
    }

    /// The operator's part: issues what `plan` needs, and stores who is invited and has joined.
    pub fn keep(&self, plan: &Plan, server: &ControlServer) -> Result<()> {
        let desired = DesiredCertificates {
            source: pki::Source::Own,
            network: &plan.network,
            brokers: &pki::holders([plan]),
            extra_names: &[SERVER_NAME],
            request: "",
            step_time: Duration::ZERO,
        };
        let mut inventory = self.inventory.lock().unwrap_or_else(PoisonError::into_inner);
        let (observed, now) = (server.observe(&plan.network), SystemTime::now());
        for (location, files) in inventory.update(desired, Some(plan), &observed, now)?.writes {
            if let Location::Broker(name) = &location {
                let draft = self.folder.join("draft.tls");
                fs::create_dir(&draft)?;
                files.iter().try_for_each(|(name, text)| fs::write(draft.join(name), text))?;
                // Nothing is renewed within a round, so this fails if a certificate changes.
                fs::rename(draft, self.of_broker(name))?;
            }
            inventory.0.insert(location, files);
        }
        while let Some(files) = server.take_inventory(&plan.network, &inventory, now)? {
            inventory.0.insert(Location::Sites, files);
        }
        Ok(())
    }
}
