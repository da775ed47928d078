//! `spanmq request`.

use std::time::Duration;

use spanmq_api::Destination;

use crate::{
    connect::Connection,
    failure::Failure,
    flags::positive_duration,
    input::Source,
    message_flags::MessageFlags,
    output::{Stdout, delivery},
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to publish, such as queue:quotes
    #[arg(value_name = "DEST")]
    destination: String,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    message: MessageFlags,
    /// How long to wait for the reply
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    Destination::for_publishing(&args.destination)?;
    let body = args.source.read().await?;
    let body = body.ok_or_else(|| Failure::usage("give a BODY, - for stdin, or --file FILE"))?;
    let client = args.connection.client("request", args.timeout).await?;
    let message = args.message.message(&args.destination, &body);
    let reply = client.request(message).await?;
    let mut stdout = Stdout::new();
    delivery::print(&mut stdout, args.connection.output, &reply)?;
    Ok(stdout.flush().await?)
}
