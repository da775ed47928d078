//! `spanmq doctor`: each broker examines its own home and subscribers, and the one that is asked
//! adds what follows from who has answered, and from what the operator sees.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Destination, Kind, Pattern, counted,
    internal::v1::{Answer, Examined, Overview, PlannedBroker},
    v1::{Cause, DiagnoseResponse, Finding, Replica, SiteState},
};
use spanmq_home::examination::{finding, join_with, thin_out};

use crate::plan::{BrokerId, Wiring, next_hops};

/// Keeps a response to the size that a gRPC client accepts, though each finding quotes a selector.
const MAX_FINDINGS: usize = 100;

/// The answers of the brokers that have answered an admin call.
pub type Answers = BTreeMap<BrokerId, Answer>;

/// What the doctor is asked about, and what the operator has said of the network.
#[derive(Clone, Debug)]
pub struct Case {
    pub filter: Option<Pattern>,
    /// `None` if the operator did not answer.
    pub overview: Option<Overview>,
}

impl Case {
    /// For whoever is no admin: why a move is stuck names queues.
    pub fn hide_names(&mut self) {
        for overview in self.overview.iter_mut().filter(|it| !it.stuck.is_empty()) {
            overview.stuck = vec!["an admin's `spanmq doctor` says why".into()];
        }
    }
}

/// Leaves in a broker's answer only what is wrong with the broker as a whole.
pub(crate) fn hide_names(answer: &mut Answer) {
    let is_general = |it: &Finding| matches!(it.cause(), Cause::StoreLost | Cause::DiskFull);
    if let Some(examined) = &mut answer.examined {
        let mut findings = std::mem::take(&mut examined.findings);
        findings.retain(|it| is_general(it) && it.destination.is_empty());
        *examined = Examined { findings, ..Examined::default() };
    }
}

/// Merges the brokers' findings, and adds those about brokers that are silent or behind.
pub fn verdict(wiring: &Wiring, case: &Case, answers: Answers) -> DiagnoseResponse {
    let filter = case.filter.as_ref();
    let epochs = answers.values().map(|answer| answer.epoch);
    let latest = epochs.chain(case.overview.as_ref().map(|it| it.epoch)).max().unwrap_or(0);
    let alone = cut_off_site(wiring, case, &answers);
    let mut findings = alone.clone().map_or_else(|| of_operator(wiring, case), |it| vec![it]);
    findings.extend(of_replicas(wiring, case.overview.as_ref(), &answers));
    for broker in wiring.plan().brokers.iter().filter(|broker| !broker.forgotten) {
        findings.extend(match answers.get(&broker.id) {
            None if alone.is_some() && broker.site != wiring.my_site() => None,
            None => silent(wiring, case, &answers, broker),
            Some(answer) => (answer.epoch < latest).then(|| lagging(broker, answer.epoch, latest)),
        });
    }
    let shares: BTreeMap<_, _> =
        answers.into_iter().filter_map(|(id, answer)| Some((id, answer.examined?))).collect();
    let tried = shares.values().flat_map(|share| &share.tried);
    let tried: BTreeSet<_> = tried.map(|it| (it.broker, it.interest)).collect();
    // A queue's consumers are known to its home, and a topic's may be anywhere.
    let has_heard_enough = wiring.brokers().all(|id| {
        shares.contains_key(&id)
            || filter.is_some_and(|it| it.kind() == Kind::Queue)
                && !wiring.policy().may_be_home(id, filter)
    });
    let has_consumers = shares.values().any(|share| share.consumers > 0);
    let mut omitted = 0_u64;
    for (id, share) in shares {
        let unmatched = share.unmatched.into_iter().filter(|it| tried.contains(&(id, it.0)));
        for found in share.findings.into_iter().chain(unmatched.map(|it| it.1)) {
            let apart = join_with(&mut findings, found);
            findings.extend(apart);
        }
        omitted = omitted.saturating_add(share.omitted);
    }
    for found in findings.iter_mut().filter(|it| it.partitions.len() > 1) {
        found.partitions.sort_unstable();
        let all = Vec::from_iter(found.partitions.iter().map(u32::to_string)).join(", ");
        let sum = match found.depth {
            0 => String::new(),
            depth => format!(", which have {} waiting in all", counted(depth, "message")),
        };
        found.problem += &format!(" (found in partitions {all}{sum})");
    }
    let explains = [Cause::NoConsumer, Cause::Unacknowledged, Cause::StoreLost];
    let holds_dead_letters = |it: &Finding, asked: &Pattern| {
        it.cause() == Cause::DeadLetters && it.destination == asked.to_string()
    };
    if let Some(filter) = filter.filter(|_| has_heard_enough && !has_consumers)
        && !findings
            .iter()
            .any(|it| explains.contains(&it.cause()) || holds_dead_letters(it, filter))
    {
        let fix = match filter.kind() {
            Kind::Queue => "start one, or check the name that it reads",
            Kind::Topic => {
                "start one; meanwhile only a durable subscription or retention keeps messages"
            }
        };
        let problem = format!("{filter} has no consumer");
        findings.push(finding(Cause::NoConsumer, "", Some(filter), problem, fix));
    }
    omitted = omitted.saturating_add(keep_worst(&mut findings));
    add_sites(wiring, &mut findings);
    DiagnoseResponse { findings, omitted }
}

/// Gives each finding about a broker that broker's site.
pub(crate) fn add_sites(wiring: &Wiring, findings: &mut [Finding]) {
    for found in findings.iter_mut().filter(|it| it.site.is_empty()) {
        found.site = wiring.named(&found.broker).map(|it| it.site.clone()).unwrap_or_default();
    }
}

/// For a site that hears no broker of the first cluster: the one cause of all that it misses.
fn cut_off_site(wiring: &Wiring, case: &Case, answers: &Answers) -> Option<Finding> {
    let site = wiring.plan().site(wiring.my_site())?;
    if wiring.plan().brokers_at("").any(|it| answers.contains_key(&it.id)) {
        return None;
    }
    let problem = format!(
        "site {} is cut off from the first cluster: it serves its own homes and live topics, and \
         the rest waits",
        site.name
    );
    let gateway = site.gateways.first().map_or("an exposed broker", String::as_str);
    let fix = match case.overview {
        Some(_) => {
            "it reaches the operator, so see its brokers' logs for why they have no bridge".into()
        }
        None => format!("see that it reaches {gateway}; it catches up by itself then"),
    };
    Some(Finding {
        site: site.name.clone(),
        ..finding(Cause::SiteUnreachable, "", None, problem, &fix)
    })
}

/// Puts the most serious first, and returns how many it has left out.
pub(crate) fn keep_worst(findings: &mut Vec<Finding>) -> u64 {
    // Causes are numbered from the most serious, but for these.
    findings.sort_by_key(|finding| match finding.cause() {
        Cause::SiteNotJoined | Cause::SiteUnreachable => (Cause::QuorumLost as i32, finding.cause),
        Cause::ReplicaDown | Cause::Unschedulable => (Cause::StoreLost as i32, finding.cause),
        Cause::RolloutHeld | Cause::VolumeNearlyFull => (Cause::DiskFull as i32, finding.cause),
        Cause::CommitInDoubt => (Cause::MoveStuck as i32, finding.cause),
        Cause::MemoryShort | Cause::QuotaReached => (Cause::QueueFull as i32, finding.cause),
        _ => (finding.cause, 0),
    });
    thin_out(findings, MAX_FINDINGS)
}

/// A broker's replicas: where the operator sees them run, and how their leader finds them.
pub(crate) fn members(
    broker: &PlannedBroker,
    overview: Option<&Overview>,
    answer: Option<&Answer>,
) -> Vec<Replica> {
    let placed = overview.and_then(|it| it.brokers.iter().find(|it| it.name == broker.name));
    let in_step = answer.map(|it| &it.in_step).filter(|it| !it.is_empty());
    let member = |number: usize| Replica {
        in_step: in_step.map(|replicas| replicas.contains(&(number as u32))),
        ..placed.and_then(|it| it.members.get(number)).cloned().unwrap_or_default()
    };
    (0..broker.replicas.len().max(1)).map(member).collect()
}

/// What the operator has found in the cluster, and the other replicas that their leaders miss.
pub(crate) fn of_replicas(
    wiring: &Wiring,
    overview: Option<&Overview>,
    answers: &Answers,
) -> Vec<Finding> {
    let seen = overview.map_or(&[][..], |it| &it.findings);
    let is_explained = |pod: &str| {
        let explains =
            |it: &Finding| matches!(it.cause(), Cause::ReplicaDown | Cause::Unschedulable);
        seen.iter().any(|it| it.pod == pod && explains(it))
    };
    let mut findings = seen.to_vec();
    for broker in &wiring.plan().brokers {
        let members = members(broker, overview, answers.get(&broker.id));
        for (number, (planned, member)) in broker.replicas.iter().zip(members).enumerate() {
            if member.in_step != Some(false) || planned.leaving || is_explained(&member.pod) {
                continue;
            }
            let (name, Replica { pod, node, .. }) = (&broker.name, member);
            let place = if node.is_empty() {
                String::new()
            } else {
                format!(" (pod {pod} on node {node})")
            };
            let problem = format!(
                "replica {number} of broker {name}{place} does not answer its leader, or has yet to catch up"
            );
            let fix = "see that it runs and reaches the others; until then the broker survives one failure fewer";
            findings.push(Finding {
                pod,
                node,
                ..finding(Cause::ReplicaDown, name, None, problem, fix)
            });
        }
    }
    findings
}

/// From a replica that reaches no leader, and so no other broker.
pub fn verdict_without_leader(wiring: &Wiring, case: &Case) -> DiagnoseResponse {
    let (name, replicas) = (wiring.my_name(), wiring.replicas().len());
    let lost = lost_quorum(name, replicas, healthy_replicas(case, wiring.me()));
    let replicas = of_replicas(wiring, case.overview.as_ref(), &Answers::new());
    let mut findings = [vec![lost], replicas, of_operator(wiring, case)].concat();
    DiagnoseResponse { omitted: keep_worst(&mut findings), findings }
}

/// How many working replicas a broker has, if the operator says that they are too few.
fn healthy_replicas(case: &Case, broker: BrokerId) -> Option<u32> {
    case.overview.as_ref()?.lost_quorums.get(&broker).copied()
}

fn lost_quorum(name: &str, replicas: usize, healthy: Option<u32>) -> Finding {
    let has = healthy.map_or("fewer reach each other".into(), |healthy| format!("has {healthy}"));
    let problem = format!(
        "broker {name} has lost its quorum: it needs {} of its {replicas} replicas, and {has}",
        replicas / 2 + 1
    );
    let fix = "bring the others back, on empty volumes if need be, and let them reach each other";
    finding(Cause::QuorumLost, name, None, problem, fix)
}

/// `None` if a finding about the broker's site says all that there is to say.
fn silent(
    wiring: &Wiring,
    case: &Case,
    answers: &Answers,
    broker: &PlannedBroker,
) -> Option<Finding> {
    let (name, asker, filter) = (&broker.name, wiring.my_name(), case.filter.as_ref());
    if let Some(healthy) = healthy_replicas(case, broker.id) {
        return Some(lost_quorum(name, broker.replicas.len(), Some(healthy)));
    }
    if wiring.plan().is_removed(&broker.site) {
        return None;
    }
    let mut sites = case.overview.iter().flat_map(|it| &it.sites);
    let is_away = sites.any(|it| it.name == broker.site && it.state() != SiteState::Attached);
    let nearer = next_hops(wiring.tree(), broker.id).remove(&wiring.me());
    let fix = &match nearer.filter(|it| !answers.contains_key(it)).map(|it| wiring.name(it)) {
        _ if is_away => format!("bring site {} into the network", broker.site),
        Some(nearer) => {
            format!("it lies beyond broker {nearer}: bring that one back, or add a link round it")
        }
        None => "see that it runs, and that `spanmq topology` shows its bridges up".into(),
    };
    if !wiring.policy().may_be_home(broker.id, filter) {
        let problem =
            format!("broker {name} is out of reach of broker {asker}, and so are its clients");
        return (!is_away).then(|| finding(Cause::BrokerUnreachable, name, None, problem, fix));
    }
    let of = |filter| match wiring.policy().is_partitioned(filter) {
        true => format!("the home of some partitions of {filter}"),
        false => format!("the home of {filter}"),
    };
    let of = filter.map_or("a home".into(), of);
    let problem = format!(
        "broker {name}, {of}, is out of reach of broker {asker}, so its producers and consumers wait"
    );
    Some(finding(Cause::HomeUnreachable, name, filter, problem, fix))
}

fn lagging(PlannedBroker { name, .. }: &PlannedBroker, epoch: u64, latest: u64) -> Finding {
    let problem = format!(
        "broker {name} lags on epoch {epoch} while the latest is {latest}, so it goes by old \
         links and rules"
    );
    let fix = "see that it reaches the operator; its log says why it has not taken the plan";
    finding(Cause::LaggingEpoch, name, None, problem, fix)
}

fn of_operator(wiring: &Wiring, case: &Case) -> Vec<Finding> {
    let Some(overview) = &case.overview else {
        let name = wiring.my_name();
        let problem = format!(
            "broker {name} does not reach the operator: traffic goes on, but edits and moves wait"
        );
        let fix = "see that the operator runs; the broker's log says why it is not attached";
        return vec![finding(Cause::OperatorUnreachable, name, None, problem, fix)];
    };
    let stuck = |why: &String| {
        let fix = "once that is mended it goes on by itself; or undo the edit of the manifest";
        finding(Cause::MoveStuck, "", None, format!("a move is stuck: {why}"), fix)
    };
    // The operator names only the first few queues that keep their counts.
    let mut words = overview.stuck.iter().flat_map(|why| why.split(' '));
    let asked = case.filter.as_ref().and_then(Pattern::literal).map(Destination::whole);
    let unnamed = asked.filter(|asked| {
        !overview.stuck.is_empty()
            && !words.any(|word| word.trim_end_matches([',', ':']) == asked.as_str())
    });
    let own = unnamed.and_then(|queue| awaited_count(wiring, &queue));
    own.iter().chain(&overview.stuck).map(stuck).collect()
}

/// Says so, if a queue has yet to get the count of partitions that the manifest asks for.
fn awaited_count(wiring: &Wiring, queue: &Destination) -> Option<String> {
    let policy = wiring.policy();
    let (count, wanted) = (policy.partitions(queue), policy.wanted_counts()?.of(queue));
    (count != wanted).then(|| {
        let has = counted(count.into(), "partition");
        format!("{queue} has {has}, and can get {wanted} only while it is empty and not paused")
    })
}

#[cfg(test)]
mod tests {
    use spanmq_api::{
        internal::v1::{PlannedSite, Rule},
        v1::SiteInfo,
    };

    use super::*;
    use crate::testing::plan;

    /// Around the hub `b1`, each other broker is a site of its name, and `b3` is a home.
    fn causes(
        asked: &str,
        answering: &[BrokerId],
        overview: Option<Overview>,
    ) -> Vec<(Cause, String)> {
        let mut plan = plan(1, &[(2, 1), (3, 1), (4, 1)]);
        plan.rules = vec![Rule { pattern: "queue:a".into(), home: Some(3), ..Rule::default() }];
        for broker in &mut plan.brokers[1..] {
            broker.site.clone_from(&broker.name);
            plan.sites.push(PlannedSite { name: broker.name.clone(), ..PlannedSite::default() });
        }
        let answers = answering.iter().map(|id| (*id, Answer { epoch: 1, ..Answer::default() }));
        let (wiring, case) = (Wiring::new(plan, asked).unwrap(), Case { filter: None, overview });
        let findings = verdict(&wiring, &case, answers.collect()).findings;
        findings.into_iter().map(|it| (it.cause(), it.site)).collect()
    }

    #[test]
    fn a_site_that_is_cut_off_says_only_that() {
        assert_eq!(causes("b2", &[2], None), [(Cause::SiteUnreachable, "b2".into())]);
    }

    #[test]
    fn a_silent_broker_of_a_site_that_is_away_is_named_only_if_it_is_a_home() {
        let site = |name: &str, state: SiteState| SiteInfo {
            name: name.into(),
            state: state.into(),
            ..SiteInfo::default()
        };
        let sites = vec![
            site("b2", SiteState::Away),
            site("b3", SiteState::Away),
            site("b4", SiteState::Attached),
        ];
        assert_eq!(
            causes("b1", &[1], Some(Overview { epoch: 1, sites, ..Overview::default() })),
            [(Cause::HomeUnreachable, "b3".into()), (Cause::BrokerUnreachable, "b4".into())]
        );
    }
}
