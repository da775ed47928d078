//! `spanmq dev`: the operator's planning loop and control server, with child processes for pods.

mod certificates;
mod network;

use std::{
    fs,
    io::{self, Write},
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use spanmq_api::internal::v1::TokenKey;
use spanmq_control::{plan_loop::PlanLoop, server::ControlServer, tokens::read_keys};
use tokio::{
    net::TcpListener,
    time::{MissedTickBehavior, interval},
};
use tracing::{error, info};

use self::network::{LocalNetwork, as_run};
use crate::{
    failure::Failure,
    local::{ADDRESS_FILE, Folder, LocalBrokers, Owner},
    manifest_file::ManifestFile,
    signals::StopSignals,
};

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ManifestFile,

    /// Where the brokers keep their data, and where network.json goes [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,

    /// The first broker's port; the other brokers follow it, and then further replicas. 0 picks free ones
    #[arg(long, value_name = "N", default_value_t = 7400)]
    port: u16,

    /// For tests: ask for tokens that are signed with these keys, and enforce spec.access
    #[arg(long, value_name = "JWKS_FILE", hide = true)]
    token_keys: Option<PathBuf>,

    /// For tests: with --token-keys, read each user's password from DIR/SECRET/KEY
    #[arg(long, value_name = "DIR", hide = true, requires = "token_keys")]
    secrets: Option<PathBuf>,

    /// For tests: use TLS as on Kubernetes. Clients trust DIR/tls/ca.crt
    #[arg(long, hide = true)]
    tls: bool,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let bytes = args.file.bytes().map_err(Failure::Usage)?;
    let network = args.file.only_network(&bytes).map_err(Failure::Usage)?;
    let keys = args.token_keys.as_deref().map(token_keys).transpose().map_err(Failure::Usage)?;
    let mut stop = StopSignals::listen()?;
    let folder = Folder::open(args.data, Owner::Dev)?;
    let addresses = folder.path().join(ADDRESS_FILE);

    let server = if args.tls { ControlServer::with_tls() } else { ControlServer::default() };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let control = listener.local_addr()?;
    let mut plan_loop = PlanLoop::new(&server, network.id());
    let network = as_run(network, &server);
    let brokers = LocalBrokers::open(network, folder, args.port, server.clone(), control).await?;
    let mut local = LocalNetwork::new(brokers, server.clone(), keys, args.secrets);
    local.converge(&mut plan_loop).await?;
    info!("addresses are in {}", addresses.display());

    let edits = args.file.is_editable().then_some(Edits { applied: Ok(bytes), candidate: None });
    let result = tokio::select! {
        result = server.serve(listener) => result.context("the control server failed"),
        result = supervise(&mut local, &mut plan_loop, &args.file, edits) => result,
        () = stop.requested() => Ok(()),
    };
    Ok(result.and(local.stop().await)?)
}

fn token_keys(file: &Path) -> Result<Vec<TokenKey>, String> {
    let refuse = |why: String| format!("cannot use the keys in {}: {why}", file.display());
    let jwks = fs::read(file).map_err(|error| refuse(error.to_string()))?;
    read_keys(&jwks).map_err(|error| refuse(error.to_string()))
}

async fn supervise(
    local: &mut LocalNetwork,
    plan_loop: &mut PlanLoop,
    file: &ManifestFile,
    mut edits: Option<Edits>,
) -> anyhow::Result<()> {
    let mut ticks = interval(POLL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // `ready` is printed once for each start, edit and restart, however the bridges flap between.
    let mut announced = None;
    loop {
        let is_due = tokio::select! {
            () = plan_loop.changed() => true,
            () = local.changed() => true,
            _ = ticks.tick(), if edits.is_some() => {
                match edits.as_mut().and_then(|edits| edits.poll(file.bytes())) {
                    Some(bytes) => accept_edit(local, file, bytes).await,
                    None => false,
                }
            }
        };
        if is_due {
            local.converge(plan_loop).await?;
        }
        if let Some(settled) = local.settled().filter(|now| announced.as_ref() != Some(now)) {
            announced = Some(settled);
            // The network is of use even when nobody reads this any more.
            let _ = writeln!(io::stdout(), "ready");
        }
    }
}

/// Returns whether the edit was accepted. One that is refused changes nothing.
async fn accept_edit(local: &mut LocalNetwork, file: &ManifestFile, bytes: Contents) -> bool {
    let accepted = async { local.accept(file.only_network(&bytes?)?).await }.await;
    match &accepted {
        Ok(()) => info!("applying the edited manifest"),
        Err(why) => error!("{why}; the network is left as it was"),
    }
    accepted.is_ok()
}

type Contents = Result<Vec<u8>, String>;

/// Watches the manifest file for edits.
struct Edits {
    applied: Contents,
    candidate: Option<Contents>,
}

impl Edits {
    /// New contents, once two polls in a row have seen them: half a manifest can be a valid one.
    fn poll(&mut self, now: Contents) -> Option<Contents> {
        let before = self.candidate.take();
        if now == self.applied {
            return None;
        }
        if before.as_ref() != Some(&now) {
            self.candidate = Some(now);
            return None;
        }
        self.applied = now;
        before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_being_written_is_not_applied() {
        let text = |text: &str| Ok(text.as_bytes().to_vec());
        let mut edits = Edits { applied: text("old"), candidate: None };
        let seen = ["old", "", "ne", "new", "new", "new", "", "new"].map(|t| edits.poll(text(t)));
        assert_eq!(seen, [None, None, None, None, Some(text("new")), None, None, None]);
    }
}
