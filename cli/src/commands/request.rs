//! `spanmq request`.

use std::{ffi::OsString, os::unix::ffi::OsStrExt, time::Duration};

use spanmq_api::Destination;

use crate::{
    compose::Compose,
    connect::Connection,
    failure::Failure,
    flags::positive_duration,
    output::{Stdout, delivery},
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to publish, such as queue:quotes
    #[arg(value_name = "DEST")]
    destination: String,
    /// The request's body
    #[arg(allow_negative_numbers = true)]
    body: OsString,
    #[command(flatten)]
    compose: Compose,
    /// How long to wait for the reply
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    args.destination.parse::<Destination>()?;
    let client = args.connection.client("request", args.timeout).await?;
    let message = args.compose.message(&args.destination, args.body.as_bytes());
    let reply = client.request(message).await?;
    let mut stdout = Stdout::new();
    delivery::print(&mut stdout, args.connection.output, &reply)?;
    Ok(stdout.flush().await?)
}
