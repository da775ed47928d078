//! Works out a network's conditions: Ready, Progressing and Degraded.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::{SignedDuration, Timestamp},
};
use spanmq_api::internal::v1::{Link, Plan};
use spanmq_control::{
    manifest::{PAUSED_ANNOTATION, printable},
    observed::Observed,
    plan::named_links,
    planner::{MOVING_HOMES, PendingChange},
};

use super::{
    Cause, Outcome, Outstanding,
    network::{BrokerStatus, Status},
    replicas,
};

/// A change that takes longer than this to settle marks the network as degraded.
const PROGRESS_DEADLINE: SignedDuration = SignedDuration::from_mins(5);
const SETTLED: &str = "Settled";
/// The reason for a network that had settled before it was paused.
const PAUSED: &str = "Paused";

impl Status {
    /// The status that follows this one. `plan` and `observed` are this cluster's part of the
    /// network. There is no plan if there has never been a good spec.
    pub fn next(
        &self,
        generation: i64,
        plan: Option<&Plan>,
        observed: &Observed,
        outcome: &Outcome,
        now: Timestamp,
    ) -> Self {
        let mut next =
            Self { observed_generation: generation, site: String::new(), ..self.clone() };
        if let Some(plan) = plan {
            next.describe(plan, observed);
        }
        let [mut ready, progressing, mut degraded] = match outcome {
            Outcome::Refused(cause) => [false, false, true].map(|holds| (holds, cause.clone())),
            Outcome::Joining(cause) => {
                [(false, cause.clone()), (true, cause.clone()), degraded_by(None)]
            }
            Outcome::Applied(outstanding) => self.judge(&next, plan, observed, outstanding, now),
            Outcome::Paused if self.has_settled(generation) => {
                let [ready, _, degraded] =
                    self.judge(&next, plan, observed, &Outstanding::default(), now);
                let message = format!("{PAUSED_ANNOTATION} is set");
                [ready, (false, Cause(PAUSED, message)), degraded]
            }
            Outcome::Paused => {
                let message = format!("the spec waits while {PAUSED_ANNOTATION} is set");
                let waits = (false, Cause("EditPaused", message));
                let trouble = plan.and_then(|it| {
                    next.outage(plan, observed, &[], false)
                        .or_else(|| replicas::shortfall(it, observed))
                        .or_else(|| replicas::nearly_full(it, observed))
                });
                [waits.clone(), waits, degraded_by(trouble)]
            }
        };
        let faults = plan.map(|plan| observed.faults(plan)).unwrap_or_default();
        if let Some(first) = faults.first() {
            let messages: Vec<_> = faults.iter().map(|fault| fault.message.as_str()).collect();
            let cause = Cause(first.reason, messages.join(". "));
            (ready, degraded) = ((false, cause.clone()), (true, cause));
        }
        next.conditions = [("Ready", ready), ("Progressing", progressing), ("Degraded", degraded)]
            .map(|(kind, verdict)| next_condition(&self.conditions, kind, verdict, generation, now))
            .into();
        next
    }

    /// Ready, Progressing and Degraded for `next`, whose spec has been applied.
    fn judge(
        &self,
        next: &Self,
        plan: Option<&Plan>,
        observed: &Observed,
        outstanding: &Outstanding,
        now: Timestamp,
    ) -> [(bool, Cause); 3] {
        let Outstanding { rolling, outdated, pending, awaited, shortfall, .. } = outstanding;
        let generation = next.observed_generation;
        if let Some(PendingChange { reason, message, is_blocked }) = pending {
            let cause = Cause(reason, message.clone());
            // A large backlog may rightly take long.
            let is_late = *reason != MOVING_HOMES && self.is_late(generation, now);
            let late_outage = || {
                next.outage(plan, observed, &[], false).filter(|_| self.is_late(generation, now))
            };
            let trouble = (*is_blocked || is_late).then(|| cause.clone()).or_else(late_outage);
            let degraded = degraded_by(trouble);
            let ready = match outstanding.is_pending_elsewhere {
                true => next.outage(plan, observed, rolling, true).or_else(|| awaited.clone()),
                false => Some(cause.clone()),
            };
            let ready = ready.map_or((true, network_up()), |cause| (false, cause));
            return [ready, (!is_blocked, cause), degraded];
        }
        // A refused growth comes first: it is why the volume stays full.
        let otherwise = (shortfall.clone())
            .or_else(|| replicas::nearly_full(plan?, observed))
            .or_else(|| detour(plan?, observed, self.has_settled(generation)));
        let otherwise = degraded_by(otherwise);
        let outage = next.outage(plan, observed, rolling, self.has_settled(generation));
        let serves = outage.is_none();
        let hindrance = outage
            .or_else(|| replicas::shortfall(plan?, observed))
            .or_else(|| pods_awaited(rolling))
            .or_else(|| pods_awaited(outdated))
            .or_else(|| awaited.clone());
        match hindrance {
            None => [(true, network_up()), is_false(SETTLED), otherwise],
            Some(cause) if self.has_settled(generation) => {
                let ready = if serves { network_up() } else { cause.clone() };
                [(serves, ready), is_false(SETTLED), (true, cause)]
            }
            Some(cause) => {
                let is_late = self.is_late(generation, now);
                let degraded = if is_late { (true, cause.clone()) } else { otherwise };
                [(false, cause.clone()), (true, cause), degraded]
            }
        }
    }

    /// The first thing that keeps a broker from serving, or from reaching another. Once the
    /// network has settled, a spare link will do in place of a bridge.
    fn outage(
        &self,
        plan: Option<&Plan>,
        observed: &Observed,
        rolling: &[String],
        has_settled: bool,
    ) -> Option<Cause> {
        let Some(plan) = plan else { return Some(Cause::connecting()) };
        let named = |test: &dyn Fn(&String, &BrokerStatus) -> bool| -> Vec<String> {
            self.brokers.iter().filter(|it| test(it.0, it.1)).map(|it| it.0.clone()).collect()
        };
        let tree = if has_settled { observed.tree(plan) } else { plan.bridges.clone() };
        replicas::lost_quorum(plan, observed)
            .or_else(|| {
                Cause::listing("BrokersNotReady", "waiting for brokers", &named(&|_, it| !it.ready))
            })
            .or_else(|| {
                Cause::listing(
                    "BridgesDown",
                    "waiting for bridges",
                    &links_down(plan, &tree, observed),
                )
            })
            .or_else(|| {
                pods_awaited(&named(&|name, it| it.replicas.is_empty() && rolling.contains(name)))
            })
            .or_else(|| (!observed.is_joined(plan)).then(Cause::connecting))
    }

    fn progress(&self, generation: i64) -> Option<&Condition> {
        self.condition("Progressing").filter(|it| it.observed_generation == Some(generation))
    }

    /// Whether this generation has been ready, so that trouble now is a fault and not progress.
    pub fn has_settled(&self, generation: i64) -> bool {
        self.progress(generation)
            .is_some_and(|progress| [SETTLED, PAUSED].contains(&&*progress.reason))
    }

    fn is_late(&self, generation: i64, now: Timestamp) -> bool {
        self.progress(generation).is_some_and(|progress| {
            progress.status == "True"
                && now.duration_since(progress.last_transition_time.0) > PROGRESS_DEADLINE
        })
    }
}

/// The condition that follows those in `old`. Its time moves only when its status flips.
pub fn next_condition(
    old: &[Condition],
    kind: &str,
    (holds, Cause(reason, message)): (bool, Cause),
    generation: i64,
    now: Timestamp,
) -> Condition {
    let status = if holds { "True" } else { "False" };
    let unchanged = old.iter().find(|old| old.type_ == kind && old.status == status);
    Condition {
        type_: kind.into(),
        status: status.into(),
        reason: reason.into(),
        message: printable(&message),
        observed_generation: Some(generation),
        last_transition_time: unchanged.map_or(Time(now), |it| it.last_transition_time.clone()),
    }
}

fn is_false(reason: &'static str) -> (bool, Cause) {
    (false, Cause(reason, String::new()))
}

fn degraded_by(trouble: Option<Cause>) -> (bool, Cause) {
    trouble.map_or(is_false("AsExpected"), |cause| (true, cause))
}

fn network_up() -> Cause {
    Cause("NetworkUp", "every broker in this cluster reaches every other".into())
}

fn pods_awaited(brokers: &[String]) -> Option<Cause> {
    Cause::listing("PodsNotReady", "waiting for the pods of brokers", brokers)
}

fn detour(plan: &Plan, observed: &Observed, has_settled: bool) -> Option<Cause> {
    let in_use = observed.tree(plan);
    let replaced = plan.bridges.iter().filter(|bridge| has_settled && !in_use.contains(bridge));
    let down = links_down(plan, &Vec::from_iter(replaced.chain(&plan.avoided).copied()), observed);
    Cause::listing("LinksAvoided", "routing around links that are down", &down)
}

pub(super) fn links_down(plan: &Plan, links: &[Link], observed: &Observed) -> Vec<String> {
    let down = named_links(plan, links).zip(links).filter(|(_, link)| !observed.is_up(plan, link));
    down.map(|((from, to), _)| format!("{from} -> {to}")).collect()
}
