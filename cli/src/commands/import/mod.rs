//! `spanmq import`: moving in from ActiveMQ.

mod config;
mod files;
mod messages;

use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Print one manifest for these activemq.xml files, and on stderr what it leaves out
    Config(config::Args),
    /// Move the messages of a running ActiveMQ's queues here
    Messages(Box<messages::Args>),
}

pub async fn run(Args { what }: Args) -> Result<(), Failure> {
    match what {
        What::Config(args) => config::run(args).await,
        What::Messages(args) => messages::run(*args).await,
    }
}
