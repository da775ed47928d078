//! The benchmarks' clients, where `spanmq bench` does not serve.

mod backlog;
mod budget;
mod repeats;
mod retention;
mod rounds;
mod services;
mod stream;
mod stub;

use anyhow::Result;
use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Load {
    Backlog(backlog::Args),
    Budget(budget::Args),
    Repeats(repeats::Args),
    Retention(retention::Args),
    Rounds(rounds::Args),
    Services(services::Args),
    Stream(stream::Args),
    Stub(stub::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Load::parse() {
        Load::Backlog(args) => backlog::run(args).await,
        Load::Budget(args) => budget::run(args).await,
        Load::Repeats(args) => repeats::run(args),
        Load::Retention(args) => retention::run(args).await,
        Load::Rounds(args) => rounds::run(args).await,
        Load::Services(args) => services::run(args).await,
        Load::Stream(args) => stream::run(args).await,
        Load::Stub(args) => stub::run(args).await,
    }
}
