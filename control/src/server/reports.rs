//! A replica's report, between its form on a stream and its form in [`Observed`].

use prost::Message;
use spanmq_api::{
    internal::v1::{Hello, Holdings, OpenStore, Report},
    limits::MAX_BROKERS,
};
use tonic::Status;

use crate::{
    manifest::{MAX_REPLICAS, printable},
    observed::{Observed, ReplicaReport, unreplicated},
    saved_plan,
};

/// Room for a handover to every other broker, each with its obstacle.
const MAX_HOLDINGS_BYTES: usize = 128 << 10;
const MAX_DAMAGE_CHARS: usize = 500;
const MAX_VERSION_CHARS: usize = 40;

/// What is known of a replica before its first report.
pub fn attached(stream: u64, hello: &Hello) -> ReplicaReport {
    let Hello { replica, incarnation, .. } = *hello;
    ReplicaReport {
        stream,
        replica,
        incarnation,
        version: version(&hello.version),
        ..ReplicaReport::default()
    }
}

pub fn version(claimed: &str) -> String {
    printable(&String::from_iter(claimed.chars().take(MAX_VERSION_CHARS)))
}

/// Records the report that follows `old`. Says whether more than counters and progress has changed.
pub fn record(
    observed: &mut Observed,
    broker: &str,
    old: ReplicaReport,
    report: Report,
) -> Result<bool, Status> {
    let mut replica = report.replica.unwrap_or_else(unreplicated);
    replica.damage = replica.damage.chars().take(MAX_DAMAGE_CHARS).collect();
    let Report { epoch, bridges_up, store, holdings, forgotten, round_trips_us, .. } = report;
    let Report { reachable, unreachable, credentials, volume_nearly_full, disk_full, .. } = report;
    let lists = [bridges_up.len(), forgotten.len(), unreachable.len(), round_trips_us.len()];
    let is_long = holdings.as_ref().is_some_and(|it| it.encoded_len() > MAX_HOLDINGS_BYTES)
        || lists.iter().any(|length| *length > MAX_BROKERS)
        || replica.members.len().max(replica.in_step.len()) > 2 * MAX_REPLICAS as usize;
    if epoch >= saved_plan::MAX_EPOCH || is_long {
        return Err(Status::invalid_argument("the report is out of range"));
    }
    let opening = |store: Option<OpenStore>| store.map(|it| (it.opening, it.loss_accepted));
    let standing = |it: &Option<Holdings>| it.clone().map(Holdings::without_progress);
    let has_changed = (old.epoch, &old.bridges_up, old.reachable, &old.state)
        != (epoch, &bridges_up, reachable, &replica)
        || (opening(old.store), &old.forgotten) != (opening(store), &forgotten)
        || standing(&old.holdings) != standing(&holdings)
        || (old.credentials, old.volume_nearly_full) != (credentials, volume_nearly_full)
        || (&old.unreachable, old.disk_full) != (&unreachable, disk_full);
    let new = ReplicaReport {
        state: replica,
        brought: old.brought.filter(|plan| plan.epoch >= epoch),
        epoch,
        bridges_up,
        reachable,
        unreachable,
        disk_full,
        round_trips_us,
        counters: report.counters.unwrap_or_default(),
        store,
        holdings,
        forgotten,
        credentials,
        volume_nearly_full,
        ..old
    };
    observed.record(broker, new);
    Ok(has_changed)
}

/// The reverse, for an agent to pass on. The plan that the replica has brought stays at the site.
pub fn relayed(broker: &str, report: &ReplicaReport) -> Report {
    let ReplicaReport {
        stream: _,
        brought: _,
        replica,
        state,
        incarnation,
        epoch,
        bridges_up,
        reachable,
        unreachable,
        counters,
        store,
        holdings,
        forgotten,
        credentials,
        volume_nearly_full,
        disk_full,
        round_trips_us,
        version,
    } = report.clone();
    Report {
        hello: Some(Hello {
            broker: broker.into(),
            replica,
            incarnation,
            version,
            ..Hello::default()
        }),
        replica: Some(state),
        counters: Some(counters),
        epoch,
        bridges_up,
        reachable,
        unreachable,
        store,
        holdings,
        forgotten,
        credentials,
        volume_nearly_full,
        disk_full,
        round_trips_us,
    }
}
