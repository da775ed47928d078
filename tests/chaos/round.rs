//! One round: a new network, something done to it, and the verdict on its history.

use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use spanmq_client::Client;
use spanmq_model::{Event, Phase, Verdict, check, progress::Tally};
use tempfile::TempDir;

use crate::{
    calm,
    cluster::Cluster,
    disks::Disks,
    faults::{Fault, Schedule, cut_a_bridge},
    history::History,
    operator::Sizes,
    processes::Program,
    site_faults::{self, SiteFault},
    wide_area::WideArea,
    workloads::{self, Workloads, connect, mix::Mix},
};

const WITNESS_TIMEOUT: Duration = Duration::from_secs(5);

/// What all rounds of a run share.
#[derive(Clone)]
pub struct Setting {
    pub program: Program,
    /// Each round has a folder in this one.
    pub data: PathBuf,
    pub patience: Duration,
    pub mix: Mix,
    /// Set for disks of uneven sizes, which follow from it.
    pub disks_seed: Option<u64>,
    /// Set for a network with sites.
    pub wide_area: Option<Arc<WideArea>>,
}

pub struct Round {
    pub history: History,
    folder: TempDir,
}

/// The replicas of the two homes. The other brokers have one each.
pub fn sizes(b: u8, c: u8) -> Sizes {
    [('a', 1), ('b', b), ('c', c), ('d', 1)].into()
}

/// Kills the planner for good. Then the clients must get on while a bridge stays cut.
async fn lose_planner(cluster: &mut Cluster, witness: Client, rng: &mut Rng) -> Result<()> {
    cluster.kill_planner(witness);
    println!("           the planner is dead for good");
    cluster.record_fault("the planner is dead for good".into());
    if cluster.recover().await? {
        let what = cut_a_bridge(cluster, rng).await?;
        println!("           {what}, until every client has got on");
        cluster.record_fault(what);
        let since = cluster.history.enter(Phase::Healed);
        ensure!(cluster.wait_for_clients(since, 1).await?, "the brokers did not route around it");
    }
    Ok(())
}

impl Round {
    /// An error of `script` goes into the history.
    pub async fn play(
        setting: &Setting,
        name: &str,
        sizes: Sizes,
        script: impl AsyncFnOnce(&mut Cluster) -> Result<()>,
    ) -> Result<Self> {
        let Setting { program, data, patience, .. } = setting;
        let folder = fs::create_dir_all(data)
            .and_then(|()| TempDir::with_prefix_in(format!("{name}-"), data))
            .with_context(|| format!("cannot make a folder in {}", data.display()))?;
        let disks = match setting.disks_seed {
            Some(seed) => Disks::uneven(folder.path(), &mut Rng::with_seed(seed)).await?,
            None => Disks::default(),
        };
        let mut cluster = Cluster::new(
            program.clone(),
            folder.path(),
            disks,
            sizes,
            setting.wide_area.clone(),
            *patience,
        )?;
        let played = async {
            cluster.start().await?;
            script(&mut cluster).await
        };
        if let Err(error) = played.await {
            cluster.history.fail("the round", error);
        }
        cluster.processes.finish().await?;
        Ok(Self { history: cluster.history.clone(), folder })
    }

    /// Seeded faults, in episodes that begin for `duration`. No kinds means all.
    pub async fn chaos(
        setting: &Setting,
        seed: u64,
        duration: Duration,
        kinds: &[Fault],
        replicas: Option<u8>,
    ) -> Result<Self> {
        let mut rng = Rng::with_seed(seed);
        let (b, c) = [(3, 1), (3, 1), (3, 1), (5, 1), (3, 3)][rng.usize(..5)];
        let (b, c) = replicas.map_or((b, c), |b| (b, 1));
        // Enough, now and then, for the logs to be compacted and a replica to need a snapshot.
        let large_share = if rng.u8(..3) == 0 { 0.04 } else { 0.002 };
        println!(
            "seed {seed}: {b} replicas of b, {c} of c, {}% large messages",
            large_share * 100.0
        );
        let is_uneven = kinds.contains(&Fault::FillDisks) || kinds.is_empty() && seed % 2 == 1;
        let setting = &Setting { disks_seed: is_uneven.then_some(seed), ..setting.clone() };
        Self::play(setting, &format!("seed-{seed}"), sizes(b, c), async |cluster| {
            let mut schedule = Schedule::new(rng.fork(), kinds);
            calm::probe(cluster).await?;
            let workloads =
                Workloads::start(setting.mix.parts(large_share), cluster, &mut rng).await?;
            calm::count_duplicates(cluster).await?;
            // Every third round loses its planner halfway, in the midst of other faults.
            let (started, loses_planner) =
                (Instant::now(), seed.is_multiple_of(3) && kinds.is_empty());
            loop {
                let is_due =
                    loses_planner && cluster.has_planner() && started.elapsed() >= duration / 2;
                let witness = match is_due {
                    true => Some(connect("b", WITNESS_TIMEOUT, &mut rng).await?),
                    false => None,
                };
                if witness.is_some() {
                    schedule.do_without_planner();
                }
                schedule.episode(cluster).await?;
                if let Some(witness) = witness {
                    lose_planner(cluster, witness, &mut rng).await?;
                }
                let healed = Instant::now();
                if !cluster.recover().await? {
                    break;
                }
                cluster.history.set_homes_moving(false);
                println!("           healed, and whole after {:.1?}", healed.elapsed());
                if started.elapsed() >= duration && !(loses_planner && cluster.has_planner()) {
                    break;
                }
            }
            workloads.drain(cluster).await
        })
        .await
    }

    /// The same for a hub and its sites, which `setting` must have.
    pub async fn sites(
        setting: &Setting,
        seed: u64,
        duration: Duration,
        kinds: &[SiteFault],
    ) -> Result<Self> {
        let (mut rng, name) = (Rng::with_seed(seed), format!("sites-{seed}"));
        let kinds = if kinds.is_empty() { SiteFault::value_variants() } else { kinds };
        let replicas = setting.wide_area.as_ref().context("there are no sites")?.hub_replicas;
        println!("seed {seed}: three sites, and {replicas} of b");
        // The time that the sites take to join counts too.
        let started = Instant::now();
        Self::play(setting, &name, sizes(replicas, 1), async |cluster| {
            let workloads =
                Workloads::start(workloads::sites::parts(0.002), cluster, &mut rng).await?;
            let mut deck = Vec::new();
            loop {
                if deck.is_empty() {
                    deck = kinds.to_vec();
                    rng.shuffle(&mut deck);
                }
                site_faults::episode(&mut deck, cluster, &mut rng).await?;
                let healed = Instant::now();
                if !cluster.recover().await? {
                    break;
                }
                println!("           healed, and whole after {:.1?}", healed.elapsed());
                if started.elapsed() >= duration {
                    break;
                }
            }
            workloads.drain(cluster).await
        })
        .await
    }

    /// Whether it got as far as recording what the queues still hold.
    pub fn has_ended(&self) -> bool {
        let records = self.history.records();
        records.iter().any(|it| matches!(it.event, Event::Phase { phase: Phase::Ended }))
    }

    pub fn verdict(&self) -> Verdict {
        check(&self.history.records())
    }

    /// Fails unless the history is clean.
    pub fn judge(self, total: &mut Tally) -> Result<()> {
        total.add(&self.history.records());
        let verdict = self.verdict();
        if verdict.is_clean() {
            Ok(())
        } else {
            self.condemn(&format!("a promise was broken:\n{verdict}"))
        }
    }

    /// Keeps the history, the logs and the brokers' folders, and fails.
    pub fn condemn(self, why: &str) -> Result<()> {
        let folder = self.folder.keep();
        self.history.save(&folder.join("history.jsonl"))?;
        bail!("{}\nThe history and the logs are in {}", why.trim_end(), folder.display())
    }
}
