//! Adds to a status what the cluster shows: where the replicas run, and what is wrong with them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spanmq_api::v1::{self, Finding};
use spanmq_control::manifest::printable;

use super::{
    conditions::next_condition,
    findings::{Survey, is_outage},
    network::{Problem, Status},
    outcome::Cause,
    replicas::Place,
};

const MAX_PROBLEMS: usize = 32;

impl Status {
    /// Adds what is wrong with other sites, as far as this cluster's own problems leave room.
    pub fn add_problems(&mut self, findings: &[Finding]) {
        let room = MAX_PROBLEMS.saturating_sub(self.problems.len());
        self.problems.extend(findings.iter().take(room).map(problem));
    }

    /// `old` is the status that this one follows. `findings` are this cluster's.
    pub fn add_survey(&mut self, old: &Self, survey: &Survey, findings: &[Finding]) {
        for (name, broker) in &mut self.brokers {
            let place = |number| {
                survey.pods.get(name, number).map_or_else(Place::default, |pod| Place {
                    node: Some(pod.node.clone()).filter(|node| !node.is_empty()),
                    started_at: pod.started_at.map(Time),
                    restarts: Some(pod.restarts).filter(|count| *count > 0),
                })
            };
            (0..).zip(&mut broker.replicas).for_each(|(number, it)| it.place = place(number));
            broker.place = if broker.replicas.is_empty() { place(0) } else { Place::default() };
        }
        self.problems = findings.iter().take(MAX_PROBLEMS).map(problem).collect();

        // A replica that is down is a fault, even while an edit is under way.
        let Some(first) = findings.iter().find(|it| is_outage(it)) else { return };
        let told =
            findings.iter().filter(|it| is_outage(it) || it.cause() == v1::Cause::RolloutHeld);
        let told = told.map(|it| it.problem.as_str()).collect::<Vec<_>>().join("; ");
        let is_lone = self.brokers.get(&first.broker).is_some_and(|it| it.replicas.is_empty());
        for condition in &mut self.conditions {
            if (condition.status == "True") != (condition.type_ == "Ready") {
                condition.message = printable(&format!("{}; {told}", condition.message));
            } else if condition.type_ == "Degraded" {
                let cause = Cause(
                    if is_lone { "BrokersNotReady" } else { "ReplicasNotReady" },
                    told.clone(),
                );
                *condition = next_condition(
                    &old.conditions,
                    "Degraded",
                    (true, cause),
                    self.observed_generation,
                    survey.now,
                );
            }
        }
    }
}

fn problem(finding: &Finding) -> Problem {
    let Finding { broker, pod, node, site, problem, fix, .. } = finding.clone();
    Problem {
        reason: format!("{:?}", finding.cause()),
        site,
        broker,
        pod,
        node,
        message: format!("{problem}; {fix}"),
    }
}
