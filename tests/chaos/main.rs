//! `make chaos`: real brokers under faults, judged by what their clients saw. See docs/testing.md.

mod calm;
mod cluster;
mod crowd;
mod disks;
mod faults;
mod history;
mod measure;
mod network;
mod operator;
mod planted;
mod processes;
mod round;
mod sandbox;
mod secrets;
mod site_faults;
mod wide_area;
mod witness;
mod workloads;

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use humantime::parse_duration;
use spanmq_model::progress::Tally;

use self::{
    faults::Fault,
    processes::Program,
    round::{Round, Setting},
    site_faults::SiteFault,
    wide_area::WideArea,
    workloads::mix::Mix,
};

/// Runs spanmq's brokers under faults, and checks its promises
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The program to test
    #[arg(long, global = true, value_name = "FILE", default_value = "target/debug/spanmq")]
    spanmq: PathBuf,
    /// Where the brokers keep their data, and where a round that fails stays
    #[arg(long, global = true, value_name = "DIR", default_value = "target/chaos")]
    data: PathBuf,
    /// How long the network may take to recover once it has been healed
    #[arg(long, global = true, value_name = "D", default_value = "60s", value_parser = parse_duration)]
    patience: Duration,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Plays rounds of seeded faults, until the time is up or one fails
    Run(Run),
    /// Fails unless each fault of a build with the feature planted-faults is caught
    Planted {
        /// The seed of the first round for each
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// The faults to plant [default: all]
        #[arg(value_parser = planted::names())]
        names: Vec<String>,
    },
    /// Measures the pauses of failovers, and the throughput of replicas
    Measure(measure::Args),
    /// Judges a history that was kept
    Check { history: PathBuf },
}

#[derive(clap::Args)]
struct Run {
    /// The seed of the first round; each next one has the next [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// For how long rounds begin
    #[arg(long, value_name = "D", default_value = "1m", value_parser = parse_duration)]
    duration: Duration,
    /// For how long faults begin in one round
    #[arg(long, value_name = "D", default_value = "1m", value_parser = parse_duration)]
    round: Duration,
    /// The kinds of fault [default: all]
    #[arg(long, value_name = "KIND,…", value_delimiter = ',')]
    faults: Vec<Fault>,
    /// How many replicas the default home starts with [default: 3 or 5, by the seed; with
    /// --sites, 1 or 3 by the first]
    #[arg(long, value_name = "N")]
    replicas: Option<u8>,
    /// Which clients take part
    #[arg(long, default_value = "all")]
    mix: Mix,
    /// Play a hub and three sites, behind NATs and long links
    #[arg(long, conflicts_with_all = ["faults", "mix"])]
    sites: bool,
    /// The kinds of fault with --sites [default: all]
    #[arg(long, value_name = "KIND,…", value_delimiter = ',', requires = "sites")]
    site_faults: Vec<SiteFault>,
}

fn main() -> ExitCode {
    start(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("chaos: {error:#}");
        ExitCode::FAILURE
    })
}

fn start(Cli { command, spanmq, data, patience }: Cli) -> Result<ExitCode> {
    if let Command::Check { history } = &command {
        let records = history::load(history)?;
        let verdict = spanmq_model::check(&records);
        ensure!(verdict.is_clean(), "a promise was broken:\n{verdict}");
        println!("every promise was kept: {}", Tally::of(&records));
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(spanmq.is_file(), "there is no {}: build it, or give --spanmq", spanmq.display());
    if !sandbox::is_inside() {
        return sandbox::enter();
    }
    let program = Program { path: spanmq.canonicalize()?, planted_fault: None };
    let setting =
        Setting { program, data, patience, mix: Mix::All, disks_seed: None, wide_area: None };
    let work = async {
        network::build().await?;
        match command {
            Command::Run(args) => run(setting, args).await,
            Command::Planted { seed, names } => planted::run(setting, seed, &names).await,
            Command::Measure(args) => measure::run(setting, args).await,
            Command::Check { .. } => Ok(()),
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            result = work => result.map(|()| ExitCode::SUCCESS),
            () = sandbox::orphaned() => bail!("interrupted"),
        }
    })
}

async fn run(setting: Setting, args: Run) -> Result<()> {
    let Run { seed, duration, round, faults, replicas, mix, sites, site_faults } = args;
    let first = seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let wide_area = match sites {
        true => Some(WideArea::build(replicas.unwrap_or([1, 3][first as usize % 2])).await?.into()),
        false => None,
    };
    let (setting, length) = (Setting { mix, wide_area, ..setting }, round.min(duration));
    let (started, mut rounds, mut total) = (Instant::now(), 0, Tally::default());
    while rounds == 0 || started.elapsed() < duration {
        let seed = first.wrapping_add(rounds);
        let round = match sites {
            true => Round::sites(&setting, seed, length, &site_faults).await?,
            false => Round::chaos(&setting, seed, length, &faults, replicas).await?,
        };
        println!("seed {seed}: {}", Tally::of(&round.history.records()));
        round.judge(&mut total).with_context(|| format!("seed {seed}"))?;
        rounds += 1;
    }
    println!("every promise was kept, in {rounds} rounds and {:.0?}: {total}", started.elapsed());
    Ok(())
}
