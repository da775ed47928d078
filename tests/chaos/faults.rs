//! What is done to the network, and when.

use std::{fs, net::Ipv4Addr, os::unix::fs::FileExt, path::Path, time::Duration};

use anyhow::{Context, Result};
use clap::ValueEnum;
use fastrand::Rng;
use rustix::process::Signal;

use crate::{
    cluster::Cluster,
    crowd,
    network::{self, CLIENTS, GUEST, Node, OPERATOR},
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Fault {
    KillLeader,
    KillFollower,
    KillLone,
    KillGroup,
    /// The leader, once its answers have been dropped for a second: what it stored is resent.
    KillUnheard,
    TerminateLeader,
    TerminateAny,
    FreezeLeader,
    FreezeAny,
    /// The leader from its followers.
    CutLeader,
    /// Two replicas from each other, while both reach the rest.
    CutReplicas,
    CutBridge,
    /// The clients from all replicas of a broker, or from one.
    CutClients,
    /// A process from the operator.
    CutOperator,
    /// A process from everything.
    CutAll,
    OperatorAway,
    Wipe,
    FlipBit,
    /// Of the followers, of the leader, or of any one process.
    FillDisks,
    /// Greedy producers and stalled consumers come to a broker.
    Crowd,
    Resize,
    /// Destinations get other homes.
    Move,
    /// The guest broker is added as a home, or removed if it is there.
    AddOrRemove,
}

impl Fault {
    /// These begin an episode, when the network is whole, so that they never take a majority's disks.
    fn needs_whole_network(self) -> bool {
        matches!(self, Self::Wipe | Self::FlipBit | Self::Resize)
    }

    /// An edit needs a planner, and so does a replica that has lost its plan with its disk.
    fn needs_planner(self) -> bool {
        matches!(self, Self::Wipe | Self::Resize | Self::Move | Self::AddOrRemove)
    }
}

/// Deals faults from a shuffled deck, so that a short run has many kinds. The kinds and the times
/// follow from the seed alone; who is hit depends on who leads, too.
pub struct Schedule {
    rng: Rng,
    kinds: Vec<Fault>,
    deck: Vec<Fault>,
}

impl Schedule {
    /// No kinds means all.
    pub fn new(rng: Rng, kinds: &[Fault]) -> Self {
        let kinds = if kinds.is_empty() { Fault::value_variants() } else { kinds };
        Self { rng, kinds: kinds.into(), deck: Vec::new() }
    }

    /// Deals only faults that can end with no planner.
    pub fn do_without_planner(&mut self) {
        self.kinds.retain(|kind| !kind.needs_planner());
        self.deck.retain(|kind| !kind.needs_planner());
    }

    /// Up to three faults that overlap. Returns when it is time to heal them.
    pub async fn episode(&mut self, cluster: &mut Cluster) -> Result<()> {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.kinds);
            self.rng.shuffle(&mut self.deck);
        }
        // Most faults are for replicas, so the default home does not stay alone for long.
        let regrows = cluster.sizes[&'b'] == 1 && self.kinds.contains(&Fault::Resize);
        let mut faults =
            Vec::from_iter(if regrows { Some(Fault::Resize) } else { self.deck.pop() });
        for _ in 0..self.rng.usize(0..3) {
            faults.extend(self.deck.pop_if(|next| !next.needs_whole_network()));
        }
        // An edit is soon over, so it must be frequent if each kind of fault is to meet one.
        let edits =
            [Fault::Move, Fault::AddOrRemove].into_iter().filter(|it| self.kinds.contains(it));
        if let Some(edit) = self.rng.choice(Vec::from_iter(edits)).filter(|_| self.rng.bool()) {
            faults.insert(self.rng.usize(1..=faults.len()), edit);
        }
        let mut is_editing = false;
        for fault in faults {
            let pause_ms = self.rng.u64(0..if is_editing { 400 } else { 1_500 });
            cluster.pass(Duration::from_millis(pause_ms)).await?;
            is_editing = matches!(fault, Fault::Move | Fault::AddOrRemove);
            let what = inject(fault, cluster, &mut self.rng.fork()).await?;
            println!("  {:5.1} s  {what}", cluster.history.now_us() as f64 / 1e6);
            cluster.record_fault(what);
        }
        // Before an election, before a bridge is given up, and past a client's ping.
        let hold_ms =
            [0..800, 1_200..4_000, 1_200..4_000, 5_000..11_000][self.rng.usize(0..4)].clone();
        cluster.pass(Duration::from_millis(self.rng.u64(hold_ms))).await
    }
}

/// Says what it did. A fault that needs replicas where there are none falls back on a kill.
pub async fn inject(fault: Fault, cluster: &mut Cluster, rng: &mut Rng) -> Result<String> {
    let nodes = cluster.nodes();
    let mut brokers = Vec::from_iter(nodes.iter().map(|node| node.broker));
    brokers.dedup();
    let (replicated, lone): (Vec<_>, Vec<_>) =
        brokers.iter().copied().partition(|broker| cluster.nodes_of(*broker).len() > 1);
    let broker = rng.choice(replicated).unwrap_or('b');
    let group = cluster.nodes_of(broker);
    let member = pick(rng, &group)?;
    let leader = cluster.leader(broker).unwrap_or(member);
    let followers: Vec<_> = group.iter().copied().filter(|node| *node != leader).collect();
    let follower = pick(rng, &followers).unwrap_or(leader);
    let any_broker = pick(rng, &brokers)?;
    let any =
        pick(rng, &Vec::from_iter(nodes.iter().copied().filter(|it| it.broker == any_broker)))?;
    let has_spare = cluster.sizes[&broker] > 1;

    let killed = match fault {
        Fault::KillLeader => vec![leader],
        Fault::KillFollower => vec![follower],
        Fault::KillLone => cluster.nodes_of(pick(rng, &lone)?),
        Fault::KillGroup => group,
        Fault::KillUnheard => {
            network::cut(&Side::of(&group).1, &[CLIENTS]).await?;
            cluster.pass(Duration::from_secs(1)).await?;
            cluster.processes.kill(leader).await?;
            return Ok(format!("drop packets from {broker} to the clients, then kill -9 {leader}"));
        }
        Fault::TerminateLeader | Fault::TerminateAny => {
            let node = if fault == Fault::TerminateLeader { leader } else { any };
            cluster.processes.terminate(node)?;
            return Ok(format!("SIGTERM {node}"));
        }
        Fault::FreezeLeader | Fault::FreezeAny => {
            let node = if fault == Fault::FreezeLeader { leader } else { any };
            cluster.processes.signal(node, Signal::STOP)?;
            return Ok(format!("SIGSTOP {node}"));
        }
        Fault::CutLeader | Fault::CutReplicas | Fault::Wipe | Fault::FlipBit if !has_spare => {
            vec![leader]
        }
        Fault::CutLeader => return cut(rng, Side::of(&[leader]), Side::of(&followers)).await,
        Fault::CutReplicas => {
            let others: Vec<_> = group.iter().copied().filter(|node| *node != member).collect();
            let other = pick(rng, &others).unwrap_or(member);
            return cut(rng, Side::of(&[member]), Side::of(&[other])).await;
        }
        Fault::CutBridge => {
            let (from, to) = pick(rng, &cluster.bridges())?;
            return cut(rng, Side::of(&cluster.nodes_of(from)), Side::of(&cluster.nodes_of(to)))
                .await;
        }
        Fault::CutClients => {
            let far = if rng.bool() { cluster.nodes_of(any_broker) } else { vec![leader] };
            return cut(rng, Side("the clients".into(), vec![CLIENTS]), Side::of(&far)).await;
        }
        Fault::CutOperator => {
            let far = if rng.bool() { any } else { leader };
            return cut(rng, Side("the operator".into(), vec![OPERATOR]), Side::of(&[far])).await;
        }
        Fault::CutAll => {
            let near = if rng.bool() { any } else { leader };
            let rest = nodes.iter().filter(|node| **node != near).map(|node| node.ip());
            let rest = Side("all".into(), rest.chain([CLIENTS, OPERATOR]).collect());
            return cut(rng, Side::of(&[near]), rest).await;
        }
        Fault::OperatorAway => {
            cluster.operator.stop();
            return Ok("the operator is away".into());
        }
        Fault::Wipe => {
            let count = rng.usize(1..=group.len() / 2);
            let victims = rng.choose_multiple(group, count);
            for node in &victims {
                cluster.processes.kill(*node).await?;
                cluster.processes.wipe(*node)?;
            }
            // They come back at once, so that the next faults meet the rebuilding.
            cluster.processes.release()?;
            return Ok(format!("wipe {}", Side::of(&victims).0));
        }
        Fault::FlipBit => {
            cluster.processes.kill(member).await?;
            let place = flip_bit(&cluster.processes.data(member).join("log"), rng)?;
            cluster.processes.release()?;
            return Ok(format!("flip a bit of {member}, {place}"));
        }
        Fault::FillDisks if cluster.processes.disks.of(leader).is_none() => vec![leader],
        Fault::FillDisks => {
            let full = [followers, vec![leader], vec![any]].into_iter().nth(rng.usize(..3));
            let (full, free_mib) = (full.unwrap_or_default(), rng.u64(4..16));
            for node in &full {
                cluster.processes.disks.shrink(*node, free_mib).await?;
            }
            return Ok(format!("leave {free_mib} MiB free on the disks of {}", Side::of(&full).0));
        }
        Fault::Crowd => {
            let node = if rng.bool() { any } else { leader };
            crowd::gather(node, &mut cluster.crowd)?;
            cluster.pass(Duration::from_secs(2)).await?;
            return Ok(format!(
                "{} greedy and as many stalled clients come to {node}",
                crowd::EACH
            ));
        }
        Fault::Resize => {
            let broker = if cluster.sizes[&'b'] == 1 { 'b' } else { pick(rng, &['b', 'b', 'c'])? };
            let before = cluster.sizes[&broker];
            let after =
                pick(rng, &Vec::from_iter([1, 3, 5].into_iter().filter(|it| *it != before)))?;
            cluster.sizes.insert(broker, after);
            cluster.operator.edit(&cluster.sizes, cluster.homes)?;
            return Ok(format!("resize {broker} from {before} to {after}"));
        }
        Fault::Move | Fault::AddOrRemove => return edit(fault, cluster, rng),
    };
    for node in &killed {
        cluster.processes.signal(*node, Signal::STOP)?;
    }
    for node in &killed {
        cluster.processes.kill(*node).await?;
    }
    Ok(format!("kill -9 {}", Side::of(&killed).0))
}

/// Silences a bridge both ways, and says which.
pub async fn cut_a_bridge(cluster: &Cluster, rng: &mut Rng) -> Result<String> {
    let (from, to) = pick(rng, &cluster.bridges())?;
    let [near, far] = [from, to].map(|broker| Side::of(&cluster.nodes_of(broker)).1);
    network::cut(&near, &far).await?;
    network::cut(&far, &near).await?;
    Ok(format!("drop packets between {from} and {to}"))
}

fn edit(fault: Fault, cluster: &mut Cluster, rng: &mut Rng) -> Result<String> {
    let mut what = String::new();
    if fault == Fault::AddOrRemove && cluster.sizes.remove(&GUEST).is_some() {
        what = format!("remove {GUEST}, and ");
    } else if fault == Fault::AddOrRemove {
        cluster.sizes.insert(GUEST, 1);
        cluster.homes[rng.usize(..3)] = GUEST;
        what = format!("add {GUEST}, and ");
    }
    let brokers = Vec::from_iter(cluster.sizes.keys().copied());
    for home in &mut cluster.homes {
        if !brokers.contains(home) || fault == Fault::Move && rng.u8(..3) > 0 {
            *home = pick(rng, &brokers)?;
        }
    }
    cluster.history.set_homes_moving(true);
    cluster.operator.edit(&cluster.sizes, cluster.homes)?;
    let [default, queues, topics] = cluster.homes;
    Ok(format!("{what}make the homes {default}, {queues} and {topics}"))
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> Result<T> {
    rng.choice(choices).copied().context("there is nothing to choose from")
}

/// One side of a partition: its name, and its addresses.
struct Side(String, Vec<Ipv4Addr>);

impl Side {
    fn of(nodes: &[Node]) -> Self {
        let names = Vec::from_iter(nodes.iter().map(Node::to_string));
        Self(names.join(" "), nodes.iter().map(|node| node.ip()).collect())
    }
}

/// Both ways, half of the time.
async fn cut(rng: &mut Rng, near: Side, far: Side) -> Result<String> {
    let (near, far) = if rng.bool() { (near, far) } else { (far, near) };
    network::cut(&near.1, &far.1).await?;
    if rng.bool() {
        return Ok(format!("drop packets from {} to {}", near.0, far.0));
    }
    network::cut(&far.1, &near.1).await?;
    Ok(format!("drop packets between {} and {}", near.0, far.0))
}

/// In the fullest segment, and well before its end, where damage would pass for a torn write.
fn flip_bit(log: &Path, rng: &mut Rng) -> Result<String> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(log).with_context(|| format!("cannot list {}", log.display()))? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with("segment-") {
            let used = fs::read(entry.path())?.iter().rposition(|byte| *byte != 0);
            segments.push((used.unwrap_or(0) as u64, entry.file_name()));
        }
    }
    let (used, name) = segments.into_iter().max().context("the log has no segment")?;
    let file = fs::File::options().read(true).write(true).open(log.join(&name))?;
    let (offset, mut byte) = (rng.u64(0..=used / 2), [0]);
    file.read_exact_at(&mut byte, offset)?;
    file.write_all_at(&[byte[0] ^ (1 << rng.u8(0..8))], offset)?;
    Ok(format!("at {offset} of {}", name.display()))
}
