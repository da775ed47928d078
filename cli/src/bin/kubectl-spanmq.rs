//! What kubectl runs for `kubectl spanmq`: the `spanmq` beside it, under this name.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

fn main() -> ExitCode {
    let spanmq = env::current_exe().unwrap_or_default().with_file_name("spanmq");
    let cause = Command::new(&spanmq).arg0("kubectl-spanmq").args(env::args_os().skip(1)).exec();
    eprintln!("kubectl-spanmq: cannot run {}: {cause}", spanmq.display());
    ExitCode::FAILURE
}
