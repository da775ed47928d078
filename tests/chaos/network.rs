//! A switch, with a network namespace on it for each broker process, and nftables to cut it.
//! The clients and the operator are in this process, each with an address on the switch itself.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use tokio::{io::AsyncWriteExt, process::Command};

pub const BROKERS: [char; 5] = ['a', 'b', 'c', 'd', GUEST];
/// The broker that is added and removed.
pub const GUEST: char = 'e';
pub const MAX_REPLICAS: u8 = 5;
/// The first address is the one that connections from here come from.
pub const CLIENTS: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
pub const OPERATOR: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 2);

/// Dropped on the switch, a packet vanishes with no word to either end.
const RULES: &str = "
    table bridge chaos {
        set cut { type ipv4_addr . ipv4_addr; }
        chain input { type filter hook input priority 0; ip saddr . ip daddr @cut drop; }
        chain forward { type filter hook forward priority 0; ip saddr . ip daddr @cut drop; }
        chain output { type filter hook output priority 0; ip saddr . ip daddr @cut drop; }
    }
";

/// The place of one replica of one broker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    pub broker: char,
    pub replica: u8,
}

impl Node {
    /// All that the broker could have.
    pub fn all_of(broker: char) -> impl Iterator<Item = Self> {
        (0..MAX_REPLICAS).map(move |replica| Self { broker, replica })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        BROKERS.into_iter().flat_map(Self::all_of)
    }

    pub fn ip(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, self.broker as u8 - b'a' + 1, self.replica + 10)
    }

    pub fn client_address(self) -> SocketAddr {
        (self.ip(), 7400).into()
    }

    pub fn peer_address(self) -> SocketAddr {
        (self.ip(), 7401).into()
    }

    /// Runs what is added to it in this node's namespace, as the same process.
    pub fn command(self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{self}"));
        command
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.broker, self.replica)
    }
}

/// Only for a process that is in the sandbox.
pub async fn build() -> Result<()> {
    run(Command::new("mount").args(["-n", "-t", "tmpfs", "tmpfs", "/run"]), "").await?;
    let mut script = format!(
        "link set lo up\nlink add switch up address 02:00:00:00:00:01 type bridge\n\
         address add {CLIENTS}/16 dev switch\naddress add {OPERATOR}/16 dev switch\n"
    );
    for node in Node::all() {
        script += &format!(
            "netns add {node}\n\
             link add to-{node} up master switch type veth peer name eth0 netns {node}\n"
        );
    }
    run(Command::new("ip").args(["-batch", "-"]), &script).await?;
    for node in Node::all() {
        let ip = node.ip();
        let script = format!("link set lo up\naddress add {ip}/16 dev eth0\nlink set eth0 up\n");
        run(node.command().args(["ip", "-batch", "-"]), &script).await?;
    }
    nft(RULES).await
}

/// Drops every packet from one of `from` to one of `to`.
pub async fn cut(from: &[Ipv4Addr], to: &[Ipv4Addr]) -> Result<()> {
    let pairs = from.iter().flat_map(|from| to.iter().map(move |to| (from, to)));
    let add = |(from, to)| format!("add element bridge chaos cut {{ {from} . {to} }}\n");
    nft(&pairs.map(add).collect::<String>()).await
}

pub async fn heal() -> Result<()> {
    nft("flush set bridge chaos cut\n").await
}

async fn nft(script: &str) -> Result<()> {
    run(Command::new("nft").args(["-f", "-"]), script).await
}

pub async fn run(command: &mut Command, script: &str) -> Result<()> {
    let name = command.as_std().get_program().display().to_string();
    let child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run {name}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // If it has stopped reading, its own complaint says more.
        let _ = stdin.write_all(script.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    ensure!(
        output.status.success(),
        "{name} failed (the kernel needs veth, bridge and nf_tables for bridges): {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
