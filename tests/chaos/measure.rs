//! The benchmark of failover: how long clients pause, and what replicas cost. Each round's history
//! goes through the checker too.

use std::{collections::BTreeMap, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use spanmq_model::{
    Event, Phase, Record,
    progress::{Client, Tally, served},
};
use tokio::process::Command;

use crate::{
    cluster::Cluster,
    network::{self, Node},
    round::{Round, Setting, sizes},
    workloads::{Workloads, mix},
};

#[derive(clap::Args)]
pub struct Args {
    /// How many times to kill the leader
    #[arg(long, value_name = "N", default_value_t = 100)]
    kills: u32,
    /// How many times to send the leader SIGTERM
    #[arg(long, value_name = "N", default_value_t = 20)]
    hand_overs: u32,
    /// How many times to silence a bridge
    #[arg(long, value_name = "N", default_value_t = 5)]
    silences: u32,
    /// How many times to measure the throughput of 1 and of 3 replicas, in turn
    #[arg(long, value_name = "N", default_value_t = 3)]
    throughputs: u32,
}

#[derive(Clone, Copy)]
enum Blow {
    Kill,
    HandOver,
    Silence,
}

pub async fn run(setting: Setting, args: Args) -> Result<()> {
    let mut total = Tally::default();
    // A round's history is in memory. After a silence, the tree is slow to come back, by design.
    for (blow, title, count, per_round) in [
        (Blow::Kill, "leader killed", args.kills, 25),
        (Blow::HandOver, "leader sent SIGTERM", args.hand_overs, 25),
        (Blow::Silence, "bridge silent", args.silences, 1),
    ] {
        let mut pauses = Pauses::new();
        for done in (0..count).step_by(per_round as usize) {
            eprintln!("{title}: {done} of {count}");
            let script = async |cluster: &mut Cluster| {
                strike(cluster, blow, per_round.min(count - done)).await
            };
            let round = Round::play(&setting, "failover", sizes(3, 1), script).await?;
            add_pauses(&mut pauses, &round.history.records());
            round.judge(&mut total)?;
        }
        print_pauses(title, pauses);
    }
    println!("nothing lost, doubled or reordered: {total}");
    compare_throughput(&setting, args.throughputs).await
}

async fn strike(cluster: &mut Cluster, blow: Blow, times: u32) -> Result<()> {
    let mut rng = Rng::new();
    let workloads = Workloads::start(mix::even(), cluster, &mut rng).await?;
    for _ in 0..times {
        // So as not to fall in step with a heartbeat.
        let longest_period_ms = if matches!(blow, Blow::Silence) { 1_000 } else { 100 };
        cluster.pass(Duration::from_millis(100 + rng.u64(..longest_period_ms))).await?;
        let leader = cluster.leader('b').context("b has no leader")?;
        match blow {
            Blow::Kill => {
                cluster.record_fault(format!("kill -9 {leader}"));
                cluster.processes.kill(leader).await?;
            }
            Blow::HandOver => {
                cluster.record_fault(format!("SIGTERM {leader}"));
                cluster.processes.terminate(leader)?;
            }
            Blow::Silence => {
                cluster.record_fault("drop packets between d and c".into());
                let [d, c] = ['d', 'c'].map(|broker| [Node { broker, replica: 0 }.ip()]);
                network::cut(&d, &c).await?;
                network::cut(&c, &d).await?;
            }
        }
        // The fault lasts until the clients have got on without what it took.
        if !matches!(blow, Blow::Silence) {
            cluster
                .wait_out(|it| it.leader('b').is_none_or(|now| now == leader).then_some(()))
                .await?;
        }
        let struck = cluster.history.records().len();
        ensure!(cluster.wait_for_clients(struck, 1).await?, "the clients did not get on");
        if !cluster.recover().await? {
            break;
        }
    }
    workloads.drain(cluster).await
}

/// For each client and each fault, in microseconds.
type Pauses = BTreeMap<Client, Vec<u64>>;

/// A fault's pause is the longest time between two confirms, or deliveries, up to the next fault.
fn add_pauses(pauses: &mut Pauses, records: &[Record]) {
    let (mut last_us, mut longest_us) = (BTreeMap::new(), None::<BTreeMap<Client, u64>>);
    for Record { at_us, event } in records {
        if let Event::Fault { .. } | Event::Phase { phase: Phase::Draining } = event {
            for (client, pause_us) in longest_us.replace(BTreeMap::new()).unwrap_or_default() {
                pauses.entry(client).or_default().push(pause_us);
            }
        } else if let Some(client) = served(event)
            && let Some(before_us) = last_us.insert(client.clone(), *at_us)
            && let Some(longest_us) = &mut longest_us
        {
            let longest_us = longest_us.entry(client).or_default();
            *longest_us = (at_us - before_us).max(*longest_us);
        }
    }
}

/// By nearest rank.
fn percentile<T: Copy>(sorted: &[T], percent: usize) -> T {
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}

fn print_pauses(title: &str, pauses: Pauses) {
    for (client, mut pauses_us) in pauses {
        pauses_us.sort_unstable();
        let [p50, p99, max] = [50, 99, 100].map(|percent| percentile(&pauses_us, percent) / 1_000);
        let (client, count) = (client.to_string(), pauses_us.len());
        println!(
            "{title:20} {client:20} n {count:3}   p50 {p50:5} ms   p99 {p99:5} ms   max {max:5} ms"
        );
    }
}

async fn compare_throughput(setting: &Setting, times: u32) -> Result<()> {
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..times {
        for (replicas, rates) in [1, 3].into_iter().zip(&mut rates) {
            let script = async |cluster: &mut Cluster| {
                rates.push(throughput(setting, cluster).await?);
                Ok(())
            };
            let round = Round::play(setting, "throughput", sizes(replicas, 1), script).await?;
            let failure = round.history.records().iter().find_map(|record| match &record.event {
                Event::Failed { who, why } => Some(format!("{who}: {why}")),
                _ => None,
            });
            failure.map_or(Ok(()), |why| round.condemn(&why))?;
        }
    }
    if times > 0 {
        rates.iter_mut().for_each(|rates| rates.sort_unstable());
        let [one, three] = rates.each_ref().map(|rates| percentile(rates, 50));
        println!("1 replica:  {one} messages a second, the median of {:?}", rates[0]);
        println!("3 replicas: {three} messages a second, the median of {:?}", rates[1]);
        println!("ratio: {:.2}", three as f64 / one as f64);
    }
    Ok(())
}

async fn throughput(setting: &Setting, cluster: &mut Cluster) -> Result<u64> {
    let leader = cluster.leader('b').context("b has no leader")?.client_address().to_string();
    let mut command = Command::new(&setting.program.path);
    command.args(["bench", "queue:bench", "-s", &leader, "-o", "json"]);
    command.args(["--size", "128", "--duration", "4s", "--prefetch", "16384"]);
    let output = cluster.during(command.stdin(Stdio::null()).kill_on_drop(true).output()).await??;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    let result: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    ensure!(result["lost"] == 0 && result["duplicates"] == 0, "spanmq bench says {result}");
    Ok(result["rate"].as_f64().context("spanmq bench gave no rate")? as u64)
}

#[test]
fn a_pause_counts_from_the_last_confirm_before_its_fault() {
    use spanmq_model::{Id, Outcome};
    let confirm = || Event::Published { id: Id("p".into(), 1), outcome: Outcome::Confirmed };
    let fault = || Event::Fault { what: String::new() };
    let events = [
        (0, confirm()),
        (900, confirm()),
        (910, fault()),
        (1_000, confirm()),
        (1_005, confirm()),
        (1_006, fault()),
        (1_010, confirm()),
        (1_060, confirm()),
        (1_061, Event::Phase { phase: Phase::Draining }),
        (9_000, confirm()),
    ];
    let mut pauses = Pauses::new();
    add_pauses(&mut pauses, &events.map(|(at_us, event)| Record { at_us, event }));
    assert_eq!(pauses, [(Client::Producer("p".into()), vec![100, 50])].into());
    let hundred = Vec::from_iter(1..=100);
    assert_eq!([50, 99, 100].map(|percent| percentile(&hundred, percent)), [50, 99, 100]);
}
