//! `spanmq completions`.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::{Shell, generate};

use super::Cli;
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> Result<(), Failure> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    generate(shell, &mut Cli::command(), "spanmq", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
