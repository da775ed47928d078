//! The fields of a network's status, and how they follow from the plan and the brokers' reports.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spanmq_api::internal::v1::{Link, Plan, PlannedBroker};
use spanmq_control::{observed::Observed, plan::broker_name};

use super::{
    certificates::CertificateStatus,
    moves::{self, MoveStatus},
    replicas::{self, Place, ReplicaStatus},
    site_status::SiteStatus,
};

/// Without `links`, 256 brokers have 32,385 that stand by: too many to store.
const MAX_STANDBY_SHOWN: usize = 1024;
/// A round trip that has changed by no more than this, or than a quarter, is not written again.
const ROUND_TRIP_SLACK_MS: u32 = 10;

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// The generation of the spec that this status is about.
    pub observed_generation: i64,
    /// Ready, Progressing and Degraded, which are about this cluster's brokers. With sites, the
    /// first cluster has SitesReady too, and each other has Attached.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The number of the plan. It rises with each change of wiring or rules, and each start of a broker.
    pub epoch: u64,
    /// Brokers that run the plan, out of all, such as "3/4".
    pub ready_brokers: String,
    /// Bridges that are up, out of all, such as "2/3".
    pub bridges_up: String,
    /// Sites that the operator hears, out of all, such as "1/2".
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sites_attached: String,
    /// In a second cluster: the site that it is.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub site: String,
    /// The root of the tree, and the home of each destination that no rule gives one.
    pub default_home: String,
    /// The image that brokers run while the spec names none: the last that all of them ran.
    pub image: String,
    /// Each broker, by name. A second cluster has only its own.
    pub brokers: BTreeMap<String, BrokerStatus>,
    /// In the first cluster: each other site, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sites: BTreeMap<String, SiteStatus>,
    /// The bridges, and up to 1024 other links.
    pub links: Vec<LinkStatus>,
    /// Destinations that are on their way from one home to another.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<MoveStatus>,
    /// When the certificates run out, and how a rotation of the CA stands.
    pub certificates: CertificateStatus,
    /// What is wrong with the pods, their nodes and their volumes, and with sites. The 32 worst are listed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
    /// The details that are left out, because a network this large would have too long a status.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub omitted: Vec<String>,
    /// A plan that an earlier release saved here. The operator moves it to a Secret.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub plan: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Problem {
    /// ReplicaDown, Unschedulable, RolloutHeld, VolumeNearlyFull, SharedNode, SharedZone, Restarted,
    /// SiteNotJoined or SiteUnreachable.
    pub reason: String,
    /// The site, if it concerns another than this one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub site: String,
    /// The broker that it concerns.
    pub broker: String,
    /// The pod, if it concerns one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pod: String,
    /// The node, if it concerns one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node: String,
    /// What is wrong, and what to do.
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BrokerStatus {
    /// Whether it is attached to the operator and runs the current plan.
    pub ready: bool,
    /// Where it runs. Absent for the first cluster.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub site: String,
    /// HOST:PORT that reaches it from outside, if it is exposed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub address: String,
    /// Set if it stores and forwards.
    #[serde(rename = "storeAndForward", skip_serializing_if = "std::ops::Not::not")]
    pub store_and_forward: bool,
    /// Set while the spec no longer has it, and it passes on what it holds.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    /// The pod that leads it, or its only one. Absent while none is attached to the operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// Each replica, if it has several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaStatus>,
    #[serde(flatten)]
    pub place: Place,
    /// Set while it has lost the rest of the network, and is left out of the network's Service.
    #[serde(rename = "cutOff", skip_serializing_if = "std::ops::Not::not")]
    pub cut_off: bool,
    /// The patterns of the rules that make it a home.
    pub homes: Vec<String>,
    /// Counts since it started, up to 30 seconds old. Absent while it is not attached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counters: Option<Counters>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Counters {
    /// Messages taken in, from a producer or a bridge.
    enqueue: i64,
    /// Copies done with: confirmed by a consumer, or passed on where no confirmation is owed.
    dequeue: i64,
    /// Copies handed to a consumer or a bridge.
    dispatch: i64,
    /// Of those, to a bridge.
    forward: i64,
    /// Dispatched and not yet confirmed.
    inflight: i64,
    /// Consumers that are connected to this broker.
    consumers: i64,
    /// Resent copies that were dropped.
    duplicates: i64,
    /// Calls, subscriptions and batches that were refused for their token or for want of a grant.
    refused: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LinkStatus {
    /// The broker that dials.
    from: String,
    /// The broker that is dialled.
    to: String,
    /// Up or Down for a bridge. A link that is not in the tree is Standby, or Down while it is
    /// avoided and does not work.
    state: LinkState,
    /// Of a bridge between sites, in milliseconds. Small changes are not written.
    #[serde(rename = "roundTripMs", default, skip_serializing_if = "Option::is_none")]
    round_trip_ms: Option<u32>,
}

impl LinkStatus {
    pub(super) fn stands_by(&self) -> bool {
        self.state == LinkState::Standby
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum LinkState {
    Up,
    Down,
    Standby,
}

impl Status {
    /// Describes all that is heard here: in a second cluster its own brokers and their links.
    pub fn describe(&mut self, plan: &Plan, observed: &Observed) {
        let site = self.site.clone();
        let is_heard = |broker: &&PlannedBroker| site.is_empty() || broker.site == site;
        self.epoch = plan.epoch;
        self.omitted.clear();
        self.default_home = broker_name(plan, plan.default_home).unwrap_or_default().into();
        self.moves = if site.is_empty() { moves::describe(plan, observed) } else { Vec::new() };
        self.brokers = (plan.brokers.iter().filter(is_heard))
            .map(|broker| {
                let rules =
                    plan.rules.iter().filter(|rule| rule.all_homes().any(|it| it == broker.id));
                let status = BrokerStatus {
                    ready: observed.is_current(plan, &broker.name),
                    site: broker.site.clone(),
                    address: broker.exposed_address.clone(),
                    store_and_forward: broker.store_and_forward.is_some(),
                    leaving: broker.leaving,
                    leader: (observed.leader(&broker.name))
                        .map(|number| replicas::pod_name(plan, broker, number)),
                    replicas: replicas::describe(plan, broker, observed),
                    place: Place::default(),
                    cut_off: broker.cut_off,
                    homes: rules.map(|rule| rule.pattern.clone()).collect(),
                    counters: observed.brokers.get(&broker.name).map(|it| (&it.counters).into()),
                };
                (broker.name.clone(), status)
            })
            .collect();

        let brokers = BTreeMap::from_iter(plan.brokers.iter().map(|broker| (broker.id, broker)));
        let describe = |link: &Link, state: fn(bool) -> LinkState| {
            let (from, to) = (*brokers.get(&link.from)?, *brokers.get(&link.to)?);
            let mut ends = vec![(from, to), (to, from)];
            ends.retain(|(end, _)| is_heard(end));
            let says = |(end, peer): &(&PlannedBroker, &PlannedBroker)| {
                let report = observed.brokers.get(&end.name)?;
                report.bridges_up.contains(&peer.id).then(|| report.round_trips_us.get(&peer.id))
            };
            let is_up = ends.iter().all(|it| says(it).is_some());
            let round_trip = ends.iter().find_map(|it| says(it)?);
            let round_trip = round_trip.filter(|_| is_up && from.site != to.site);
            (!ends.is_empty()).then(|| LinkStatus {
                from: from.name.clone(),
                to: to.name.clone(),
                state: state(is_up),
                round_trip_ms: round_trip.map(|us| us.div_ceil(1_000)),
            })
        };
        let bridge = |it| describe(it, |is_up| if is_up { LinkState::Up } else { LinkState::Down });
        let avoided =
            |it| describe(it, |is_up| if is_up { LinkState::Standby } else { LinkState::Down });
        let spares = plan.standby.iter().filter(|link| !plan.avoided.contains(link));
        let spares = spares.filter_map(|it| describe(it, |_| LinkState::Standby));
        let others = plan.avoided.iter().filter_map(avoided).chain(spares);
        self.links = plan.bridges.iter().filter_map(bridge).collect();
        let bridges = self.links.len();
        self.links.extend(others.take(MAX_STANDBY_SHOWN));

        let ready = self.brokers.values().filter(|broker| broker.ready).count();
        let up = self.links.iter().filter(|link| link.state == LinkState::Up).count();
        self.ready_brokers = format!("{ready}/{}", self.brokers.len());
        self.bridges_up = format!("{up}/{bridges}");
    }

    /// Keeps the round trips of `old` that are still about right. No two measurements are equal, and
    /// an idle network is to cause no writes.
    pub fn steady_round_trips(&mut self, old: &Self) {
        let before =
            old.links.iter().filter_map(|it| Some(((&it.from, &it.to), it.round_trip_ms?)));
        let before = BTreeMap::from_iter(before);
        for link in &mut self.links {
            if let Some((new, &old)) = link.round_trip_ms.zip(before.get(&(&link.from, &link.to)))
                && new.abs_diff(old) <= ROUND_TRIP_SLACK_MS.max(old / 4)
            {
                link.round_trip_ms = Some(old);
            }
        }
    }

    /// The replicas that worked when this was written, each by its broker's name and its number.
    pub fn working(&self) -> impl Iterator<Item = (&str, u32)> {
        self.brokers.iter().flat_map(|(name, broker)| {
            let in_step =
                (0..).zip(&broker.replicas).filter(|(_, it)| it.in_step).map(|(number, _)| number);
            in_step
                .chain((broker.ready && broker.replicas.is_empty()).then_some(0))
                .map(|it| (name.as_str(), it))
        })
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    pub fn without_counters(&self) -> Self {
        let mut rest = self.clone();
        rest.brokers.values_mut().for_each(|broker| broker.counters = None);
        rest.links.iter_mut().for_each(|link| link.round_trip_ms = None);
        rest.moves.iter_mut().for_each(|it| (it.bytes, it.bytes_left) = (None, None));
        rest
    }
}

impl From<&spanmq_api::v1::Counters> for Counters {
    fn from(counters: &spanmq_api::v1::Counters) -> Self {
        // The API server refuses a whole status for one integer that is out of its range.
        let fit = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
        Self {
            enqueue: fit(counters.enqueue),
            dequeue: fit(counters.dequeue),
            dispatch: fit(counters.dispatch),
            forward: fit(counters.forward),
            inflight: fit(counters.inflight),
            consumers: fit(counters.consumers),
            duplicates: fit(counters.duplicates),
            refused: fit(counters.refused),
        }
    }
}
