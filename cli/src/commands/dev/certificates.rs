//! `--tls`: the operator's certificates, rotation and record of sites, with files for Secrets.
//! Writing a new text to `rotate-ca` beside them asks for a new CA.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    pki::{self, DesiredCertificates, Location},
    server::ControlServer,
};

use crate::local::Secrets;

pub const LOOK_EVERY: Duration = Duration::from_millis(500);

pub fn keep(secrets: &Secrets, plan: &Plan, server: &ControlServer) -> Result<()> {
    let desired = DesiredCertificates {
        source: pki::Source::Own,
        network: &plan.network,
        brokers: &pki::holders([plan]),
        extra_names: &["localhost", "127.0.0.1"],
        request: &fs::read_to_string(secrets.path().join("rotate-ca")).unwrap_or_default(),
        // Clients read the CAs each time they dial.
        step_time: Duration::ZERO,
    };
    let (mut inventory, now) = (secrets.read(desired.locations())?, SystemTime::now());
    let update = inventory.update(desired, Some(plan), &server.observe(&plan.network), now)?;
    for (location, files) in update.writes {
        secrets.write(&location, &files)?;
        inventory.0.insert(location, files);
    }
    while let Some(files) = server.take_inventory(&plan.network, &inventory, now)? {
        secrets.write(&Location::Sites, &files)?;
        inventory.0.insert(Location::Sites, files);
    }
    Ok(())
}
