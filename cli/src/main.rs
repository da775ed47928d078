//! The `spanmq` command. `commands` has the subcommands, and the other modules what they share.

mod admin;
mod commands;
mod connect;
mod failure;
mod flags;
mod huge_pages;
mod input;
mod local;
mod logging;
mod manifest_file;
mod memory;
mod message_flags;
mod metrics;
mod output;
mod signals;

use std::{env, process::ExitCode, thread};

use clap::{CommandFactory, FromArgMatches};
use tokio::runtime::Builder;

use crate::{
    commands::{Cli, Command},
    connect::is_kubectl_plugin,
    failure::Failure,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    huge_pages::put_off();
    let name = if is_kubectl_plugin() { "kubectl spanmq" } else { "spanmq" };
    let matches = Cli::command().bin_name(name).get_matches();
    let Cli { command } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if !matches!(command, Command::Broker(_) | Command::Sidecar(_)) {
        huge_pages::allow();
    }
    let Err(failure) = logging::start(command.is_server()).and_then(|()| block_on(command)) else {
        return ExitCode::SUCCESS;
    };
    let (message, code) = failure.into_parts();
    if let Some(message) = message {
        output::notes(&format!("spanmq: {message}"));
    }
    code
}

fn block_on(command: Command) -> Result<(), Failure> {
    // With few cores, handing work between threads costs more than it gains.
    let many_cores = thread::available_parallelism().is_ok_and(|cores| cores.get() > 2)
        || env::var_os("TOKIO_WORKER_THREADS").is_some();
    let mut builder = if command.uses_every_core() && many_cores {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    };
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(commands::run(command));
    // A read of stdin cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    result
}
