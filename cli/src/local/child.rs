//! Keeps one replica's process running.

use std::{
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::Stdio,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{ChildStderr, Command},
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const RESTART: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(LONGEST_PAUSE)
    .without_max_times();
const STOP_GRACE: Duration = Duration::from_secs(5);
const MAX_LINE_BYTES: u64 = 64 << 10;

/// Each replica's process ID, by its label, while it has one.
pub type Pids = watch::Sender<std::collections::BTreeMap<String, u32>>;

pub struct Child {
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Child {
    /// `command` must end when its stdin closes, so that it cannot outlive this process.
    pub fn start(name: String, mut command: Command, pids: Pids) -> Self {
        // In a process group of its own, the broker gets Ctrl-C by way of `stop` and is not taken
        // for a crash.
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        command.process_group(0).kill_on_drop(true);
        let stop = CancellationToken::new();
        Self { task: tokio::spawn(keep_running(name, command, pids, stop.clone())), stop }
    }

    pub async fn stop(self) {
        self.stop.cancel();
        let _ = self.task.await;
    }
}

async fn keep_running(name: String, mut command: Command, pids: Pids, stop: CancellationToken) {
    let (mut pause, mut backoff) = (Duration::ZERO, RESTART.build());
    while stop.run_until_cancelled(sleep(pause)).await.is_some() {
        let started = Instant::now();
        let ended = run_once(&name, &mut command, &pids, &stop).await;
        let was_killed =
            ended.inspect_err(|it| error!("cannot run broker {name}: {it}")).unwrap_or(false);
        if was_killed || started.elapsed() > LONGEST_PAUSE {
            (pause, backoff) = (Duration::ZERO, RESTART.build());
        } else {
            pause = backoff.next().unwrap_or(LONGEST_PAUSE);
            pids.send_modify(|pids| _ = pids.remove(&name));
        }
    }
    pids.send_modify(|pids| _ = pids.remove(&name));
}

/// Returns whether the process was ended from outside, and so has no fault to wait out.
async fn run_once(
    name: &str,
    command: &mut Command,
    pids: &Pids,
    stop: &CancellationToken,
) -> io::Result<bool> {
    let mut child = command.spawn()?;
    pids.send_modify(|pids| pids.extend(child.id().map(|pid| (name.into(), pid))));
    // `wait` would close stdin, which tells the broker to stop.
    let stdin = child.stdin.take();
    if let Some(stderr) = child.stderr.take() {
        tokio::spawn(relay_log(name.into(), stderr));
    }
    let Some(status) = stop.run_until_cancelled(child.wait()).await.transpose()? else {
        drop(stdin);
        if timeout(STOP_GRACE, child.wait()).await.is_err() {
            child.kill().await?;
        }
        return Ok(true);
    };
    warn!("broker {name} ended ({status}); starting it again");
    Ok(status.signal() == Some(Signal::KILL.as_raw()))
}

/// Copies a broker's log to stderr, with its name before each line.
async fn relay_log(name: String, log: ChildStderr) {
    let mut log = BufReader::new(log);
    loop {
        let mut line = format!("{name} | ").into_bytes();
        let Ok(1..) = (&mut log).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await else {
            return;
        };
        let _ = io::stderr().write_all(&line);
    }
}
