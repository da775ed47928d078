//! What is done to a network with sites.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use fastrand::Rng;

use crate::{
    cluster::Cluster,
    faults::{self, Fault},
    network::Node,
    wide_area::{SITES, Weather},
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum SiteFault {
    /// A site's link gets another delay, and loses packets.
    Weather,
    CutOneWay,
    Cut,
    /// A site's NAT forgets its mappings, and tells neither end.
    ForgetMappings,
    /// Its agent and its broker.
    KillSite,
    /// A site is cut off and killed, and starts again from its disk while it is alone.
    RestartAlone,
    KillOperator,
    KillHubLeader,
    FreezeHubLeader,
    KillHub,
    /// Destinations get other homes, at the hub or at sites.
    Move,
}

/// Up to three faults from `deck`, which overlap. Returns when it is time to heal them.
pub async fn episode(
    deck: &mut Vec<SiteFault>,
    cluster: &mut Cluster,
    rng: &mut Rng,
) -> Result<()> {
    for fault in deck.split_off(deck.len().saturating_sub(rng.usize(2..=3))) {
        cluster.pass(Duration::from_millis(rng.u64(0..1_500))).await?;
        let what = inject(fault, cluster, &mut rng.fork()).await?;
        println!("  {:5.1} s  {what}", cluster.history.now_us() as f64 / 1e6);
        cluster.record_fault(what);
    }
    // Before a bridge is given up, after that, and past the reset of a channel.
    let hold_ms = [0..3_000, 3_000..9_000, 3_000..9_000, 18_000..22_000][rng.usize(..4)].clone();
    cluster.pass(Duration::from_millis(rng.u64(hold_ms))).await
}

async fn inject(fault: SiteFault, cluster: &mut Cluster, rng: &mut Rng) -> Result<String> {
    let wide_area = cluster.wide_area.clone().context("this network has no sites")?;
    let (broker, site, usual) = SITES[rng.usize(..SITES.len())];
    let node = Node { broker, replica: 0 };
    let (weather, what) = match fault {
        SiteFault::Weather => {
            let (round_trip_ms, percent) = (rng.u64(20..600), rng.u8(1..=8));
            let weather = Weather { round_trip_ms, loss: [f64::from(percent) / 100.0; 2] };
            (weather, format!("{round_trip_ms} ms and {percent}% loss to {site}"))
        }
        SiteFault::CutOneWay => {
            let (loss, way) = if rng.bool() { ([1.0, 0.0], "from") } else { ([0.0, 1.0], "to") };
            (Weather { loss, ..usual }, format!("drop packets {way} {site}"))
        }
        SiteFault::Cut | SiteFault::RestartAlone => {
            (Weather { loss: [1.0; 2], ..usual }, format!("cut {site} off"))
        }
        SiteFault::ForgetMappings => {
            wide_area.forget_mappings(site).await?;
            return Ok(format!("the NAT of {site} forgets its mappings"));
        }
        SiteFault::KillSite => {
            cluster.processes.kill(node).await?;
            return Ok(format!("kill -9 {site}"));
        }
        SiteFault::KillOperator => return faults::inject(Fault::OperatorAway, cluster, rng).await,
        SiteFault::KillHubLeader => return faults::inject(Fault::KillLeader, cluster, rng).await,
        SiteFault::FreezeHubLeader => {
            return faults::inject(Fault::FreezeLeader, cluster, rng).await;
        }
        SiteFault::KillHub => return faults::inject(Fault::KillGroup, cluster, rng).await,
        SiteFault::Move => return faults::inject(Fault::Move, cluster, rng).await,
    };
    wide_area.set(site, weather).await?;
    if fault != SiteFault::RestartAlone {
        return Ok(what);
    }
    cluster.pass(Duration::from_secs(1)).await?;
    cluster.processes.kill(node).await?;
    cluster.processes.release_one(node);
    Ok(format!("{what}, kill -9 it, and start it again"))
}
