//! `spanmq join`: a site's agent on a machine, with child processes for its brokers.

mod site;

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::Context;
use spanmq_control::{
    agent::Agent,
    pki::Location,
    server::ControlServer,
    sites::{BadInvitation, Invitation, MAX_INVITATION_BYTES},
};
use tokio::net::TcpListener;

use self::site::{Site, with_way_out};
use crate::{
    failure::Failure,
    local::{Folder, Owner, Secrets},
    signals::StopSignals,
};

const DEFAULT_PORT: u16 = 7400;

#[derive(clap::Args)]
pub struct Args {
    /// A file with what `spanmq invite` has printed, or - for stdin. Only the first start needs it
    #[arg(long, value_name = "FILE")]
    invitation: Option<PathBuf>,

    /// Where the site keeps its keys and its brokers' data
    #[arg(long, value_name = "DIR")]
    data: PathBuf,

    /// The first broker's port on loopback; others follow it. 0 picks free ones [default: as at the last start, or 7400]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

pub async fn run(Args { invitation, data, port }: Args) -> Result<(), Failure> {
    let joined =
        Agent::joined_network(&Secrets::within(&data).read([Location::Agent])?).map_err(|why| {
            Failure::usage(format!("{}: {why}", data.join("tls/agent.json").display()))
        })?;
    let invitation = match invitation {
        Some(file) => read_invitation(&file, joined.is_some())
            .map_err(|it| with_way_out(it, joined.is_some()))?,
        None => None,
    };
    let network =
        joined.or_else(|| Some(invitation.as_ref()?.network.clone())).ok_or_else(|| {
            Failure::usage(format!(
                "{} is not the folder of a site that has joined: give --invitation FILE, with what \
             `spanmq invite SITE` prints",
                data.display()
            ))
        })?;
    let mut stop = StopSignals::listen()?;
    let folder = Folder::open(Some(data), Owner::Join)?;
    let last = folder.load()?;
    let port = port.or(last.plan.map(|_| last.first_port)).unwrap_or(DEFAULT_PORT);

    let server = ControlServer::with_tls();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let mut site = Site::new(network, invitation, folder, port, &server, listener.local_addr()?);
    let result = tokio::select! {
        result = server.serve(listener) => Ok(result.context("the control server failed")?),
        failure = site.run() => Err(failure),
        () = stop.requested() => Ok(()),
    };
    site.stop().await;
    result
}

/// A service's command line stays the same after its invitation has been used and deleted.
fn read_invitation(file: &Path, has_joined: bool) -> Result<Option<Invitation>, Failure> {
    let shown = file.display();
    if !matches!(
        Invitation::read(shown.to_string().as_bytes()),
        Err(BadInvitation::Other | BadInvitation::Empty)
    ) {
        return Err(Failure::usage(
            "--invitation takes a file, since others can read a process's arguments: save the \
             invitation in one, or pipe it in with `--invitation -`",
        ));
    }
    let source: io::Result<Box<dyn Read>> = match file == Path::new("-") {
        true => Ok(Box::new(io::stdin())),
        false => File::open(file).map(|it| Box::new(it) as _),
    };
    let mut bytes = Vec::new();
    match source.and_then(|it| it.take(MAX_INVITATION_BYTES).read_to_end(&mut bytes)) {
        Err(error) if has_joined && error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(Failure::usage(format!("cannot read {shown}: {error}"))),
        Ok(_) => {}
    }
    match Invitation::read(&bytes) {
        Err(BadInvitation::Empty) if has_joined => Ok(None),
        read => read.map(Some).map_err(|why| Failure::usage(format!("{shown}: {why}"))),
    }
}
