//! The processes of the brokers and of the JMS clients, their folders and their logs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use crate::{
    disks::Disks,
    history::History,
    network::{Node, OPERATOR},
    operator::{BUDGET_MIB, CONTROL_PORT, NETWORK},
    secrets::Secrets,
    wide_area::site_of,
};

/// A broker survives the panic of one of its actors, so only its log tells.
/// A site's agent starts a broker again that has ended.
const ALARMS: [&str; 3] = ["panicked at", "it was restarted", "starting it again"];

/// The `spanmq` to run.
#[derive(Clone)]
pub struct Program {
    pub path: PathBuf,
    /// Has an effect only on a build with the feature `planted-faults`.
    pub planted_fault: Option<&'static str>,
}

struct Process {
    child: Child,
    is_asked_to_stop: bool,
}

pub struct Processes {
    pub disks: Disks,
    pub program: Program,
    pub folder: PathBuf,
    /// Set for a network with sites.
    secrets: Option<Secrets>,
    history: History,
    running: BTreeMap<Node, Process>,
    kept_down: BTreeSet<Node>,
    /// Those on the clients' side, by name.
    clients: Vec<(&'static str, Child)>,
}

impl Processes {
    pub fn new(
        program: Program,
        folder: &Path,
        disks: Disks,
        secrets: Option<Secrets>,
        history: History,
    ) -> Self {
        let (running, kept_down, clients) = Default::default();
        Self {
            disks,
            program,
            folder: folder.into(),
            secrets,
            history,
            running,
            kept_down,
            clients,
        }
    }

    pub fn data(&self, node: Node) -> PathBuf {
        self.disks.of(node).unwrap_or(&self.folder).join(node.to_string())
    }

    fn log(&self, name: impl Display) -> PathBuf {
        self.folder.join(format!("{name}.log"))
    }

    /// It runs where the clients do, and until the end.
    pub fn start_client(&mut self, name: &'static str, mut command: Command) -> Result<()> {
        command.stdin(Stdio::null()).stderr(File::create(self.log(name))?).stdout(Stdio::null());
        self.clients.push((name, command.kill_on_drop(true).process_group(0).spawn()?));
        Ok(())
    }

    /// Does as a kubelet would: starts what is wanted, again if it has ended, and ends the rest.
    pub async fn tend(&mut self, wanted: &[Node]) -> Result<()> {
        for node in Vec::from_iter(self.running.keys().copied()) {
            if !wanted.contains(&node) {
                self.kill(node).await?;
                self.kept_down.remove(&node);
                self.wipe(node)?;
            }
            self.reap(node)?;
        }
        for &node in wanted {
            if !self.running.contains_key(&node) && !self.kept_down.contains(&node) {
                self.start(node)?;
            }
        }
        Ok(())
    }

    /// `None` until it has its certificate, or its invitation.
    fn command(&self, node: Node) -> Option<Command> {
        let mut command = node.command();
        command.arg(&self.program.path);
        if let Some((secrets, site)) = self.secrets.as_ref().zip(site_of(node.broker)) {
            let invitation = Some(secrets.invitation(site)).filter(|it| it.exists())?;
            command.args(["join", "--invitation"]).arg(invitation);
            return Some(command);
        }
        command.args(["broker", "--network", NETWORK]);
        if let Some(secrets) = &self.secrets {
            command
                .arg("--tls")
                .arg(Some(secrets.of_broker(node.broker)).filter(|it| it.exists())?);
        }
        command.args(["--name", &node.broker.to_string()]);
        command.args(["--replica", &node.replica.to_string()]);
        command.args(["--control", &format!("{OPERATOR}:{CONTROL_PORT}")]);
        command.args(["--listen", &node.client_address().to_string()]);
        command.args(["--peer-listen", &node.peer_address().to_string()]);
        Some(command)
    }

    /// The broker that a site's agent runs at this node.
    fn broker_of_site(&self, node: Node) -> Option<u32> {
        let listing = fs::read(self.data(node).join("network.json")).ok()?;
        let listing: serde_json::Value = serde_json::from_slice(&listing).ok()?;
        Some(listing["brokers"][node.broker.to_string()]["pids"][0].as_u64()? as u32)
    }

    fn start(&mut self, node: Node) -> Result<()> {
        let Some(mut command) = self.command(node) else { return Ok(()) };
        let mut log = File::options().create(true).append(true).open(self.log(node))?;
        writeln!(log, "--- started at {} µs of the history", self.history.now_us())?;
        command.arg("--data").arg(self.data(node));
        command.envs(self.program.planted_fault.map(|name| ("SPANMQ_PLANTED_FAULT", name)));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).kill_on_drop(true);
        // So that Ctrl-C is not taken for a crash.
        let child = command.process_group(0).spawn().context("cannot run nsenter")?;
        self.running.insert(node, Process { child, is_asked_to_stop: false });
        Ok(())
    }

    /// Forgets a process that has ended. One that failed stays down until the next healing.
    fn reap(&mut self, node: Node) -> Result<()> {
        let Some(process) = self.running.get_mut(&node) else { return Ok(()) };
        let Some(status) = process.child.try_wait()? else { return Ok(()) };
        // The signal may come before a new process has its handler.
        let is_clean = status.success() || status.signal() == Some(Signal::TERM.as_raw());
        if !(process.is_asked_to_stop && is_clean) {
            let log = String::from_utf8_lossy(&fs::read(self.log(node))?).into_owned();
            let last = log.lines().next_back().unwrap_or_default().escape_debug();
            self.history.fail(node, format_args!("it ended ({status}) after saying: {last}"));
            self.kept_down.insert(node);
        }
        self.running.remove(&node);
        Ok(())
    }

    /// With SIGKILL. It stays down until [`Self::release`].
    pub async fn kill(&mut self, node: Node) -> Result<()> {
        self.reap(node)?;
        self.kept_down.insert(node);
        if let Some(mut process) = self.running.remove(&node) {
            let broker = self.broker_of_site(node);
            if let Some(peak @ BUDGET_MIB..) = broker.or(process.child.id()).and_then(peak_mib) {
                self.history.fail(node, format_args!("it has had {peak} MiB of memory"));
            }
            // Stopped first, it cannot take its agent's end for a request to stop in good order.
            let broker = broker.and_then(|id| Pid::from_raw(id as i32));
            broker.into_iter().for_each(|pid| _ = kill_process(pid, Signal::STOP));
            process.child.start_kill()?;
            broker.into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
            process.child.wait().await?;
        }
        Ok(())
    }

    /// With SIGTERM. It stays down until [`Self::release`].
    pub fn terminate(&mut self, node: Node) -> Result<()> {
        self.kept_down.insert(node);
        self.running.entry(node).and_modify(|process| process.is_asked_to_stop = true);
        self.signal(node, Signal::TERM)
    }

    pub fn signal(&self, node: Node, signal: Signal) -> Result<()> {
        let id = self.running.get(&node).and_then(|process| process.child.id());
        let pid = id.and_then(|id| Pid::from_raw(id as i32));
        Ok(pid.map_or(Ok(()), |pid| kill_process(pid, signal))?)
    }

    /// Lets what is frozen go on, and what is down start.
    pub fn release(&mut self) -> Result<()> {
        self.kept_down.clear();
        self.running.keys().try_for_each(|node| self.signal(*node, Signal::CONT))
    }

    pub fn release_one(&mut self, node: Node) {
        self.kept_down.remove(&node);
    }

    pub fn is_serving(&self, node: Node) -> bool {
        self.running.get(&node).is_some_and(|process| !process.is_asked_to_stop)
    }

    pub fn wipe(&self, node: Node) -> Result<()> {
        match fs::remove_dir_all(self.data(node)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Kills all, and records the panics in their logs.
    pub async fn finish(&mut self) -> Result<()> {
        for (name, mut child) in std::mem::take(&mut self.clients) {
            child.kill().await?;
            self.record_alarms(name);
        }
        for node in Node::all() {
            self.kill(node).await?;
            self.record_alarms(node);
        }
        self.disks.unmount().await
    }

    fn record_alarms(&self, name: impl Display) {
        let log = fs::read(self.log(&name)).unwrap_or_default();
        for line in String::from_utf8_lossy(&log).lines() {
            if ALARMS.iter().any(|alarm| line.contains(alarm)) {
                self.history.fail(&name, format_args!("its log says: {}", line.escape_debug()));
            }
        }
    }
}

/// The most that a process has had, but for its code, which is large in a debug build.
fn peak_mib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field))?;
        line.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some(kib("VmHWM:")?.saturating_sub(kib("RssFile:")?) >> 10)
}
