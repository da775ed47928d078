//! Runs this program again in namespaces of its own: user, network, mount and process. It needs no
//! root, cannot touch the host's network, and takes every process with it when it ends.

use std::{
    env, io,
    process::{Command, ExitCode, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;

const INSIDE: &str = "SPANMQ_CHAOS_INSIDE";
const UNSHARE: [&str; 7] =
    ["--user", "--map-root-user", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"];
const PROGRAMS: [(&str, &str); 6] = [
    ("unshare", "util-linux"),
    ("nsenter", "util-linux"),
    ("mount", "mount"),
    ("umount", "mount"),
    ("ip", "iproute2"),
    ("nft", "nftables"),
];

/// Being the first process shows that the variable was not merely inherited.
pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some() && std::process::id() == 1
}

/// Waits for the copy inside, and gives its exit code.
pub fn enter() -> Result<ExitCode> {
    ensure!(cfg!(target_os = "linux"), "this needs Linux, for its network namespaces");
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    folders.extend(["/usr/sbin".into(), "/sbin".into()]);
    for (program, package) in PROGRAMS {
        let is_there = folders.iter().any(|folder| folder.join(program).is_file());
        ensure!(is_there, "`{program}` is not on PATH: install the package {package}");
    }
    let path = env::join_paths(folders)?;
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(UNSHARE).env("PATH", &path);
        command
    };
    let trial = unshare().arg("true").output().context("cannot run unshare")?;
    ensure!(
        trial.status.success(),
        "this system does not let this user make namespaces ({}). Run as root, outside a container \
         or in a privileged one. Or allow it: on Ubuntu, with the sysctl \
         kernel.apparmor_restrict_unprivileged_userns=0; elsewhere, see user.max_user_namespaces",
        String::from_utf8_lossy(&trial.stderr).trim()
    );

    let mut command = unshare();
    command.arg(env::current_exe()?).args(env::args_os().skip(1)).env(INSIDE, "1");
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    // Waiting would close it. It must close only if this process is killed.
    let _stdin = child.stdin.take();
    Ok(if child.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns once the copy outside has gone, whatever ended it.
pub async fn orphaned() {
    let (alive, gone) = oneshot::channel::<()>();
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        drop(alive);
    });
    let _ = gone.await;
}
