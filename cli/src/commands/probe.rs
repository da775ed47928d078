//! `spanmq probe`: an injected sidecar's startup probe, for an image that has no shell.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::Context;

use crate::failure::Failure;

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "IP:PORT")]
    address: SocketAddr,
}

pub fn run(Args { address }: Args) -> Result<(), Failure> {
    TcpStream::connect_timeout(&address, TIMEOUT)
        .with_context(|| format!("nothing listens on {address}"))?;
    Ok(())
}
