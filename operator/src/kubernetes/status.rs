//! A network's status, and how it follows from the plan and the brokers' reports. No IO.

use std::collections::BTreeMap;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::{SignedDuration, Timestamp},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spanmq_api::internal::v1::{Link, Plan};

use super::{
    certificates::CertificateStatus,
    move_status::{self, MoveStatus},
    replica_status::{self, ReplicaStatus},
};
use crate::{
    manifest::{PAUSED_ANNOTATION, printable},
    observed::Observed,
    planner::{
        broker_name,
        hold::{Hold, MOVING_HOMES},
        named_links,
    },
    stored,
};

/// Without `links`, 256 brokers have 32,385 that stand by: too many to store.
const MAX_STANDBY_SHOWN: usize = 1024;
/// A change that takes longer than this to settle marks the network as degraded.
const PROGRESS_DEADLINE: SignedDuration = SignedDuration::from_mins(5);
const SETTLED: &str = "Settled";
/// Settled, and paused since.
const PAUSED: &str = "Paused";

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// The generation of the spec that this status is about.
    pub observed_generation: i64,
    /// Ready, Progressing and Degraded.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The number of the plan. It rises with each change of wiring or rules, and each start of a broker.
    pub epoch: u64,
    /// Brokers that run the plan, out of all, such as "3/4".
    pub ready_brokers: String,
    /// Bridges that are up, out of all, such as "2/3".
    pub bridges_up: String,
    /// The root of the tree, and the home of each destination that no rule gives one.
    pub default_home: String,
    /// The image that brokers run while the spec names none: the last that all of them ran.
    pub image: String,
    /// Each broker, by name.
    pub brokers: BTreeMap<String, BrokerStatus>,
    /// The bridges, and up to 1024 other links.
    pub links: Vec<LinkStatus>,
    /// Destinations that are on their way from one home to another.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<MoveStatus>,
    /// When the certificates run out, and how a rotation of the CA stands.
    pub certificates: CertificateStatus,
    /// The plan, for the operator's own use.
    pub plan: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BrokerStatus {
    /// Whether it is attached to the operator and runs the current plan.
    pub ready: bool,
    /// Set while the spec no longer has it, and it passes on what it holds.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    /// The pod that leads it, or its only one. Absent while none is attached to the operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// Each replica, if it has several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaStatus>,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum LinkState {
    Up,
    Down,
    Standby,
}

/// The reason and message of a condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause(pub &'static str, pub String);

/// How far the spec has been carried out.
pub enum Outcome {
    /// Not at all. Whatever was running has been left alone.
    Refused(Cause),
    /// No further than it was, until a person takes the pause off.
    Paused,
    Applied(Remainder),
}

/// What is not as an applied spec has it.
#[derive(Default)]
pub struct Remainder {
    /// Brokers whose pods are not ready, or not yet as the spec has them.
    pub rolling: Vec<String>,
    /// A move or a removal.
    pub hold: Option<Hold>,
    /// Something else that is on its way.
    pub awaited: Option<Cause>,
    /// A part of the spec that cannot be carried out, and does not hinder the rest.
    pub shortfall: Option<Cause>,
}

impl Status {
    /// The status that follows this one. `plan` is `None` if there has never been a good spec.
    pub fn next(
        &self,
        generation: i64,
        plan: Option<&Plan>,
        observed: &Observed,
        outcome: &Outcome,
        now: Timestamp,
    ) -> Self {
        let mut next = Self { observed_generation: generation, ..self.clone() };
        if let Some(plan) = plan {
            next.describe(plan, observed);
        }
        let [mut ready, progressing, mut degraded] = match outcome {
            Outcome::Refused(cause) => [false, false, true].map(|holds| (holds, cause.clone())),
            Outcome::Applied(remainder) => self.judge(&next, plan, observed, remainder, now),
            Outcome::Paused if self.has_settled(generation) => {
                let [ready, _, degraded] =
                    self.judge(&next, plan, observed, &Remainder::default(), now);
                let message = format!("{PAUSED_ANNOTATION} is set");
                [ready, (false, Cause(PAUSED, message)), degraded]
            }
            Outcome::Paused => {
                let message = format!("the spec waits while {PAUSED_ANNOTATION} is set");
                let waits = (false, Cause("EditPaused", message));
                let trouble = plan.and_then(|it| {
                    next.outage(plan, observed, &[])
                        .or_else(|| replica_status::shortfall(it, observed))
                        .or_else(|| replica_status::nearly_full(it, observed))
                });
                [waits.clone(), waits, trouble.map_or(good("AsExpected"), |cause| (true, cause))]
            }
        };
        let faults = plan.map(|plan| observed.faults(plan)).unwrap_or_default();
        if let Some(first) = faults.first() {
            let messages: Vec<_> = faults.iter().map(|fault| fault.message.as_str()).collect();
            let cause = Cause(first.reason, messages.join(". "));
            (ready, degraded) = ((false, cause.clone()), (true, cause));
        }
        next.conditions = [("Ready", ready), ("Progressing", progressing), ("Degraded", degraded)]
            .map(|(kind, (holds, cause))| self.moved(kind, holds, cause, generation, now))
            .into();
        next
    }

    /// Ready, Progressing and Degraded for `next`, whose spec has been applied.
    fn judge(
        &self,
        next: &Self,
        plan: Option<&Plan>,
        observed: &Observed,
        Remainder { rolling, hold, awaited, shortfall }: &Remainder,
        now: Timestamp,
    ) -> [(bool, Cause); 3] {
        let generation = next.observed_generation;
        if let Some(Hold { reason, message, is_blocked }) = hold {
            let cause = Cause(reason, message.clone());
            // A large backlog may rightly take long.
            let is_late = *reason != MOVING_HOMES && self.is_late(generation, now);
            let late_outage =
                || next.outage(plan, observed, &[]).filter(|_| self.is_late(generation, now));
            let trouble = (*is_blocked || is_late).then(|| cause.clone()).or_else(late_outage);
            let degraded = trouble.map_or(good("AsExpected"), |cause| (true, cause));
            return [(false, cause.clone()), (!is_blocked, cause), degraded];
        }
        // A refused growth comes first: it is why the volume stays full.
        let otherwise = (shortfall.clone())
            .or_else(|| replica_status::nearly_full(plan?, observed))
            .or_else(|| detour(plan?, observed));
        let otherwise = otherwise.map_or(good("AsExpected"), |cause| (true, cause));
        let outage = next.outage(plan, observed, rolling);
        let serves = outage.is_none();
        let hindrance = outage
            .or_else(|| replica_status::shortfall(plan?, observed))
            .or_else(|| pods_awaited(rolling))
            .or_else(|| awaited.clone());
        match hindrance {
            None => [(true, network_up()), good(SETTLED), otherwise],
            Some(cause) if self.has_settled(generation) => {
                let ready = if serves { network_up() } else { cause.clone() };
                [(serves, ready), good(SETTLED), (true, cause)]
            }
            Some(cause) => {
                let is_late = self.is_late(generation, now);
                let degraded = if is_late { (true, cause.clone()) } else { otherwise };
                [(false, cause.clone()), (true, cause), degraded]
            }
        }
    }

    fn describe(&mut self, plan: &Plan, observed: &Observed) {
        self.epoch = plan.epoch;
        self.plan = stored::encode(plan);
        self.default_home = broker_name(plan, plan.default_home).unwrap_or_default().into();
        self.moves = move_status::describe(plan, observed);
        self.brokers = (plan.brokers.iter())
            .map(|broker| {
                let rules = plan.rules.iter().filter(|rule| rule.home == Some(broker.id));
                let status = BrokerStatus {
                    ready: observed.is_current(plan, &broker.name),
                    leaving: broker.leaving,
                    leader: (observed.leader(&broker.name))
                        .map(|number| replica_status::pod_name(plan, broker, number)),
                    replicas: replica_status::describe(plan, broker, observed),
                    homes: rules.map(|rule| rule.pattern.clone()).collect(),
                    counters: observed.brokers.get(&broker.name).map(|it| (&it.counters).into()),
                };
                (broker.name.clone(), status)
            })
            .collect();

        let state = |link, if_up| if observed.is_up(plan, link) { if_up } else { LinkState::Down };
        let bridges = named_links(plan, &plan.bridges).zip(&plan.bridges);
        let bridges = bridges.map(|(ends, link)| (ends, state(link, LinkState::Up)));
        let avoided = named_links(plan, &plan.avoided).zip(&plan.avoided);
        let avoided = avoided.map(|(ends, link)| (ends, state(link, LinkState::Standby)));
        let spare = named_links(plan, &plan.standby).zip(&plan.standby);
        let spare = spare.filter(|(_, link)| !plan.avoided.contains(link));
        let spare = spare.map(|(ends, _)| (ends, LinkState::Standby));
        self.links = (bridges.chain(avoided.chain(spare).take(MAX_STANDBY_SHOWN)))
            .map(|((from, to), state)| LinkStatus { from: from.into(), to: to.into(), state })
            .collect();

        let ready = self.brokers.values().filter(|broker| broker.ready).count();
        let up = self.links.iter().filter(|link| link.state == LinkState::Up).count();
        self.ready_brokers = format!("{ready}/{}", plan.brokers.len());
        self.bridges_up = format!("{up}/{}", plan.bridges.len());
    }

    /// The first thing that keeps a broker from serving, or from reaching another.
    fn outage(
        &self,
        plan: Option<&Plan>,
        observed: &Observed,
        rolling: &[String],
    ) -> Option<Cause> {
        let connecting = || Cause("Connecting", "not every broker reaches every other yet".into());
        let Some(plan) = plan else { return Some(connecting()) };
        let named = |test: &dyn Fn(&String, &BrokerStatus) -> bool| -> Vec<String> {
            self.brokers.iter().filter(|it| test(it.0, it.1)).map(|it| it.0.clone()).collect()
        };
        replica_status::lost_quorum(plan, observed)
            .or_else(|| awaited("BrokersNotReady", "brokers", &named(&|_, it| !it.ready)))
            .or_else(|| {
                awaited("BridgesDown", "bridges", &links_down(plan, &plan.bridges, observed))
            })
            .or_else(|| {
                pods_awaited(&named(&|name, it| it.replicas.is_empty() && rolling.contains(name)))
            })
            .or_else(|| (!observed.is_connected(plan)).then(connecting))
    }

    /// Whether a broker or replica that worked when this was written is not attached.
    pub fn misses_a_broker(&self, observed: &Observed) -> bool {
        self.brokers.iter().any(|(name, broker)| {
            let mut replicas = (0..).zip(&broker.replicas);
            broker.ready && observed.leader(name).is_none()
                || replicas
                    .any(|(number, it)| it.in_step && observed.replica(name, number).is_none())
        })
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    fn progress(&self, generation: i64) -> Option<&Condition> {
        self.condition("Progressing").filter(|it| it.observed_generation == Some(generation))
    }

    /// Whether this generation has been ready, so that trouble now is a fault and not progress.
    fn has_settled(&self, generation: i64) -> bool {
        self.progress(generation)
            .is_some_and(|progress| [SETTLED, PAUSED].contains(&&*progress.reason))
    }

    fn is_late(&self, generation: i64, now: Timestamp) -> bool {
        self.progress(generation).is_some_and(|progress| {
            progress.status == "True"
                && now.duration_since(progress.last_transition_time.0) > PROGRESS_DEADLINE
        })
    }

    /// A condition whose time moves only when its status flips.
    fn moved(
        &self,
        kind: &str,
        holds: bool,
        Cause(reason, message): Cause,
        generation: i64,
        now: Timestamp,
    ) -> Condition {
        let status = if holds { "True" } else { "False" };
        let unchanged = self.condition(kind).filter(|old| old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: printable(&message),
            observed_generation: Some(generation),
            last_transition_time: unchanged.map_or(Time(now), |it| it.last_transition_time.clone()),
        }
    }

    pub fn without_counters(&self) -> Self {
        let mut rest = self.clone();
        rest.brokers.values_mut().for_each(|broker| broker.counters = None);
        rest.moves.iter_mut().for_each(|it| (it.bytes, it.bytes_left) = (None, None));
        rest
    }
}

fn good(reason: &'static str) -> (bool, Cause) {
    (false, Cause(reason, String::new()))
}

fn network_up() -> Cause {
    Cause("NetworkUp", "every broker reaches every other".into())
}

fn awaited(reason: &'static str, what: &str, names: &[String]) -> Option<Cause> {
    (!names.is_empty()).then(|| Cause(reason, format!("waiting for {what}: {}", names.join(", "))))
}

fn pods_awaited(brokers: &[String]) -> Option<Cause> {
    awaited("PodsNotReady", "the pods of brokers", brokers)
}

fn detour(plan: &Plan, observed: &Observed) -> Option<Cause> {
    let down = links_down(plan, &plan.avoided, observed);
    let message = format!("routing around links that are down: {}", down.join(", "));
    (!down.is_empty()).then_some(Cause("LinksAvoided", message))
}

fn links_down(plan: &Plan, links: &[Link], observed: &Observed) -> Vec<String> {
    let down = named_links(plan, links).zip(links).filter(|(_, link)| !observed.is_up(plan, link));
    down.map(|((from, to), _)| format!("{from} -> {to}")).collect()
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

#[cfg(test)]
#[path = "status_tests.rs"]
mod tests;
