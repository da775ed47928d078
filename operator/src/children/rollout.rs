//! Changes a replicated broker's pods without costing it its quorum. No IO.
//!
//! A StatefulSet's own rolling update would replace a working pod while another is down, and the
//! leader's at any point. So the operator picks the pods.

use kube::api::DynamicObject;
use spanmq_api::internal::v1::PlannedBroker;
use spanmq_control::{observed::Observed, plan::replica_count};

use super::{placement::same_revisions, stateful_set::revision_of};
use crate::pods::BrokerPod;

/// Whether a pod was made from the template of `set`. `None` until that is known.
pub fn is_up_to_date(pod: &BrokerPod, set: &DynamicObject) -> Option<bool> {
    let is_same = same_revisions(set).contains(&*pod.revision);
    is_same.then_some(true).or_else(|| Some(revision_of(set)? == pod.revision))
}

/// What matters of one replica's pod.
pub struct ReplicaPod {
    number: u32,
    is_outdated: bool,
    is_ready: bool,
}

impl ReplicaPod {
    /// `None` for a pod that is being deleted.
    pub fn of(pod: &BrokerPod, set: &DynamicObject) -> Option<Self> {
        let is_outdated = !is_up_to_date(pod, set)?;
        (!pod.is_terminating).then_some(Self {
            number: pod.number,
            is_outdated,
            is_ready: pod.is_ready,
        })
    }
}

/// The replica whose pod is to be replaced now: one that does not work anyway, or else, while all
/// work, a follower, and last the leader.
pub fn next_to_replace(
    pods: &[ReplicaPod],
    broker: &PlannedBroker,
    observed: &Observed,
) -> Option<u32> {
    let outdated = pods.iter().filter(|pod| pod.is_outdated);
    let is_idle =
        |pod: &&ReplicaPod| !pod.is_ready && !observed.is_in_step(&broker.name, pod.number);
    if let Some(idle) = outdated.clone().find(is_idle) {
        return Some(idle.number);
    }
    let is_ready = |number| pods.iter().any(|pod| pod.number == number && pod.is_ready);
    let all_work = observed.is_whole(broker) && (0..replica_count(broker)).all(is_ready);
    let leader = observed.leader(&broker.name);
    let numbers = outdated.map(|pod| pod.number).filter(|_| all_work);
    numbers.max_by_key(|number| (Some(*number) != leader, *number))
}

/// How many pods the broker is to have, given that it has `running`. A plan that was made after the
/// status was lost may not know of them all, so a pod goes only once the leader no longer lists it.
pub fn size(broker: &PlannedBroker, running: u32, observed: &Observed) -> u32 {
    let planned = replica_count(broker);
    let leader = observed.brokers.get(&broker.name);
    let can_shrink = leader.is_some_and(|it| it.state.members.iter().all(|n| *n < planned));
    if can_shrink { planned } else { planned.max(running) }
}

#[cfg(test)]
mod tests {
    use spanmq_api::internal::v1::PlannedReplica;

    use super::*;
    use crate::testing::WithGroup;

    fn broker(replicas: usize) -> PlannedBroker {
        let replicas = vec![PlannedReplica::default(); replicas];
        PlannedBroker { name: "a".into(), replicas, ..PlannedBroker::default() }
    }

    /// Pods are `o` if old and `n` if new, in capitals if ready, and `-` if missing.
    fn next(pods: &str, roles: &str) -> Option<u32> {
        let pod = |(number, it): (u32, char)| ReplicaPod {
            number,
            is_outdated: it.eq_ignore_ascii_case(&'o'),
            is_ready: it.is_uppercase(),
        };
        let pods: Vec<_> = (0..).zip(pods.chars()).filter(|it| it.1 != '-').map(pod).collect();
        next_to_replace(&pods, &broker(3), &Observed::default().with_group("a", roles))
    }

    #[test]
    fn followers_are_replaced_first_and_only_while_all_work() {
        assert_eq!(next("OOO", "FFL"), Some(1));
        assert_eq!(next("ONO", "FFL"), Some(0));
        assert_eq!(next("NNO", "FFL"), Some(2));
        assert_eq!(next("NNN", "FFL"), None);
        // Kubernetes and the leader each notice first at times.
        assert_eq!(next("O-O", "FFL"), None);
        assert_eq!(next("OnO", "FFL"), None);
        assert_eq!(next("ONO", "F-L"), None);
        assert_eq!(next("OOO", "---"), None);
    }

    #[test]
    fn a_pod_that_does_not_work_is_replaced_so_that_a_fix_can_reach_it() {
        assert_eq!(next("oOO", "-FL"), Some(0));
        assert_eq!(next("noo", "---"), Some(1));
        assert_eq!(next("oOO", "FFL"), None);
    }

    #[test]
    fn no_pod_goes_while_it_may_be_a_member() {
        let lone = |roles| size(&broker(0), 3, &Observed::default().with_group("a", roles));
        assert_eq!(["", "LFF", "L"].map(lone), [3, 3, 1]);
        assert_eq!(size(&broker(5), 3, &Observed::default()), 5);
    }
}
