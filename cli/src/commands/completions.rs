//! `spanmq completions`.

use std::io::{self, Write};

use clap_complete::{Shell, generate};

use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(Args { shell }: Args, mut cli: clap::Command) -> Result<(), Failure> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    generate(shell, &mut cli, "spanmq", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
