//! The status and conditions that follow from a plan and reports.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use spanmq_api::internal::v1::{KnownStore, Loss, OpenStore, Plan, PlannedReplica};
use spanmq_control::{
    manifest::Network,
    observed::{Observed, ReplicaReport, SiteStatus, unreplicated},
    plan_loop::Proposal,
    planner::{self, History},
};

use super::{findings::Survey, *};
use crate::{
    local,
    nodes::Node,
    pods::{BrokerPod, Pods},
    testing::WithGroup,
};

fn plan() -> Plan {
    let spec = json!({
        "brokers": [{"name": "a"}, {"name": "b"}, {"name": "c"}],
        "destinations": [{"match": "topic:x.>", "home": "c"}],
    });
    let network = Network::check("default", "demo", &spec).unwrap();
    let mut plan = planner::decide(&network, &History::default(), |_, _| Default::default()).0;
    plan.brokers.iter_mut().for_each(|broker| broker.store = Some(KnownStore::default()));
    plan
}

/// The named brokers, with a as the hub, each saying that all is well.
fn attached(names: &str) -> Observed {
    let store = Some(OpenStore::default());
    let mut observed = Observed::default();
    for name in names.chars() {
        let bridges_up = if name == 'a' { vec![2, 3] } else { vec![1] };
        let lone = ReplicaReport { state: unreplicated(), store, ..ReplicaReport::default() };
        observed.record(
            &name.to_string(),
            ReplicaReport { epoch: 1, bridges_up, reachable: 2, ..lone },
        );
    }
    observed
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn step(status: &Status, generation: i64, names: &str, second: i64) -> Status {
    let outcome = Outcome::Applied(Outstanding::default());
    status.next(generation, Some(&plan()), &attached(names), &outcome, at(second))
}

fn true_conditions(status: &Status) -> Vec<String> {
    let holding = status.conditions.iter().filter(|condition| condition.status == "True");
    holding.map(|condition| format!("{} {}", condition.type_, condition.reason)).collect()
}

#[test]
fn trouble_is_progress_after_an_edit_and_a_fault_after_being_ready() {
    let starting = step(&Status::default(), 1, "a", 0);
    assert_eq!(true_conditions(&starting), ["Progressing BrokersNotReady"]);
    assert_eq!(starting.conditions[0].message, "waiting for brokers: b, c");
    let ready = step(&starting, 1, "abc", 1);
    assert_eq!(true_conditions(&ready), ["Ready NetworkUp"]);
    let broken = step(&ready, 1, "ab", 2);
    assert_eq!(true_conditions(&broken), ["Degraded BrokersNotReady"]);
    let edited = step(&broken, 2, "ab", 3);
    assert_eq!(true_conditions(&edited), ["Progressing BrokersNotReady"]);
    let stuck = step(&edited, 2, "ab", 400);
    assert_eq!(
        true_conditions(&stuck),
        ["Progressing BrokersNotReady", "Degraded BrokersNotReady"]
    );
}

#[test]
fn a_status_read_back_does_not_change_with_time() {
    let ready = step(&Status::default(), 1, "abc", 0);
    let read_back: Status = serde_json::from_value(json!(ready)).unwrap();
    assert_eq!(step(&read_back, 1, "abc", 9999), read_back);
}

#[test]
fn brokers_and_links_are_described() {
    let status = json!(step(&Status::default(), 1, "ab", 0));
    assert_eq!((&status["readyBrokers"], &status["bridgesUp"]), (&json!("2/3"), &json!("1/2")));
    assert_eq!(status["brokers"]["c"], json!({"ready": false, "homes": ["topic:x.>"]}));
    assert_eq!(status["brokers"]["a"]["counters"]["enqueue"], 0);
    let links = json!([
        {"from": "b", "to": "a", "state": "Up"},
        {"from": "c", "to": "a", "state": "Down"},
        {"from": "b", "to": "c", "state": "Standby"},
    ]);
    assert_eq!(status["links"], links);
}

#[test]
fn a_network_that_goes_round_a_dead_link_is_ready_and_degraded() {
    let plan = Plan { avoided: plan().standby, ..plan() };
    let outcome = Outcome::Applied(Outstanding::default());
    let status = Status::default().next(1, Some(&plan), &attached("abc"), &outcome, at(0));
    assert_eq!(true_conditions(&status), ["Ready NetworkUp", "Degraded LinksAvoided"]);
    assert_eq!((&*status.bridges_up, status.links.len()), ("2/2", 3));
    assert_eq!(json!(status.links[2]), json!({"from": "b", "to": "c", "state": "Down"}));
}

#[test]
fn a_replicated_broker_is_ready_while_it_has_a_leader() {
    let mut plan = plan();
    plan.brokers[1].replicas = vec![PlannedReplica::default(); 3];
    let step = |status: &Status, roles: &str| {
        let rolling = Vec::from_iter(roles.contains('-').then(|| "b".to_owned()));
        let outcome = Outcome::Applied(Outstanding { rolling, ..Outstanding::default() });
        status.next(1, Some(&plan), &attached("abc").with_group("b", roles), &outcome, at(0))
    };
    let starting = step(&Status::default(), "FL-");
    assert_eq!(true_conditions(&starting), ["Progressing ReplicasNotReady"]);
    let b = &json!(starting)["brokers"]["b"];
    assert_eq!(b["leader"], "demo-spanmq-b-1");
    assert_eq!(
        b["replicas"][0],
        json!({"pod": "demo-spanmq-b-0", "role": "Follower", "inStep": true})
    );
    let ready = step(&starting, "FLF");
    assert_eq!(true_conditions(&ready), ["Ready NetworkUp"]);

    for (roles, is_ready, reason, message) in [
        ("FL-", "True", "ReplicasNotReady", "waiting for replicas: demo-spanmq-b-2"),
        ("dLF", "True", "ReplicaDamaged", "demo-spanmq-b-0 is damaged: a bad sum"),
        ("DLF", "True", "ReplicaDamaged", "demo-spanmq-b-0 is damaged: a bad sum"),
        (
            "Lll",
            "True",
            "ReplicasNotReady",
            "waiting for replicas: demo-spanmq-b-1, demo-spanmq-b-2; broker b is growing, and \
             confirms from 1 of its disks until they have caught up",
        ),
        ("W-W", "False", "BrokersNotReady", "waiting for brokers: b"),
        ("W-D", "False", "QuorumLost", "broker b needs 2 of its 3 replicas, and has 1"),
    ] {
        let [ready, _, degraded] = step(&ready, roles).conditions.try_into().unwrap();
        assert_eq!([ready.status, degraded.status], [is_ready, "True"]);
        assert_eq!([degraded.reason, degraded.message], [reason, message]);
    }
}

#[test]
fn a_paused_network_is_ready_until_an_edit_waits_and_still_shows_its_faults() {
    let pause = |status: &Status, generation, names| {
        status.next(generation, Some(&plan()), &attached(names), &Outcome::Paused, at(0))
    };
    let paused = pause(&step(&Status::default(), 1, "abc", 0), 1, "abc");
    assert_eq!(true_conditions(&paused), ["Ready NetworkUp"]);
    assert_eq!(paused.conditions[1].reason, "Paused");
    assert_eq!(true_conditions(&pause(&paused, 1, "ab")), ["Degraded BrokersNotReady"]);

    let edited = pause(&pause(&paused, 2, "abc"), 2, "abc");
    assert!(true_conditions(&edited).is_empty() && edited.conditions[0].reason == "EditPaused");
    assert_eq!(true_conditions(&step(&edited, 2, "ab", 0)), ["Progressing BrokersNotReady"]);
}

#[test]
fn a_refusal_keeps_the_plan_even_if_it_cannot_be_read() {
    let before = Status { plan: "from a later release".into(), ..Status::default() };
    let refused = Outcome::Refused(Cause("NewerPlan", "upgrade".into()));
    let after = before.next(2, None, &Observed::default(), &refused, at(0));
    assert_eq!(true_conditions(&after), ["Degraded NewerPlan"]);
    assert_eq!(after.plan, before.plan);
}

#[test]
fn a_lost_store_degrades_a_network_whose_bridges_are_up() {
    let mut plan = plan();
    plan.brokers[2].store = Some(KnownStore { loss: Loss::Older.into(), ..KnownStore::default() });
    let outcome = Outcome::Applied(Outstanding::default());
    let status = Status::default().next(1, Some(&plan), &attached("abc"), &outcome, at(0));
    assert_eq!(true_conditions(&status), ["Degraded StoreLost"]);
    assert!(status.conditions[2].message.contains("`spanmq forget c`"));
}

fn pod(broker: &str, number: u32, node: &str) -> ((String, u32), BrokerPod) {
    let (name, node) = (format!("demo-spanmq-{broker}-{number}"), node.into());
    (
        (broker.into(), number),
        BrokerPod { name, number, node, is_ready: true, ..BrokerPod::default() },
    )
}

/// The status after an edit of the template. `b` has three replicas, on these nodes. A node's zone is
/// its name in lower case.
fn surveyed(
    roles: &str,
    nodes: [&str; 3],
    outdated: &[String],
    change: impl Fn(&mut BrokerPod),
) -> Status {
    let mut plan = plan();
    plan.brokers[1].replicas = vec![PlannedReplica::default(); 3];
    let mut pods = Pods((0..).zip(nodes).map(|(number, node)| pod("b", number, node)).collect());
    pods.0.extend([pod("a", 0, "x"), pod("c", 0, "y")]);
    change(pods.0.get_mut(&("b".into(), 2)).unwrap());
    let node = |name: &str| {
        (name.into(), Node { zone: name.to_lowercase(), is_ready: true, ..Node::default() })
    };
    let nodes = Some(Arc::new(["x", "X", "y", "z"].map(node).into()));
    let proposal = Proposal {
        observed: attached("abc").with_group("b", roles),
        plan: Some(plan),
        ..Proposal::default()
    };
    let survey =
        Survey { proposal: &proposal, pods: &pods, nodes: &nodes, is_warm: true, now: at(60) };
    let (old, outcome) = (
        Status::default(),
        Outcome::Applied(Outstanding { outdated: outdated.into(), ..Default::default() }),
    );
    let mut status = old.next(2, proposal.plan.as_ref(), &proposal.observed, &outcome, at(60));
    status.add_survey(&old, &survey, &survey.findings(outdated));
    status
}

fn problems(status: &Status) -> Vec<String> {
    status
        .problems
        .iter()
        .map(|it| format!("{} {} {}", it.reason, it.pod, it.node).trim().into())
        .collect()
}

#[test]
fn a_dead_replica_and_its_node_are_named_throughout_an_edit_and_no_healthy_broker_is_blamed() {
    let spokes = ["a", "c"].map(String::from);
    let deleted = |pod: &mut BrokerPod| {
        (pod.is_ready, pod.is_terminating, pod.is_marked_silent) = (false, true, true)
    };
    for status in [
        surveyed("LF-", ["x", "y", "z"], &spokes, |_| {}),
        surveyed("LF-", ["x", "y", "z"], &spokes, deleted),
    ] {
        assert_eq!(
            true_conditions(&status),
            ["Progressing ReplicasNotReady", "Degraded ReplicasNotReady"]
        );
        assert!(status.conditions.iter().all(|it| {
            it.message.contains("pod demo-spanmq-b-2 of broker b, on node z, does not answer")
        }));
        assert_eq!(
            problems(&status),
            ["ReplicaDown demo-spanmq-b-2 z", "RolloutHeld demo-spanmq-b-2 z"]
        );
        assert_eq!(
            events(&Status::default(), &status)
                .iter()
                .filter(|it| it.reason == "ReplicaDown")
                .count(),
            1
        );
    }
    let replaced = surveyed("LF-", ["x", "y", "z"], &spokes, |pod| pod.is_ready = false);
    assert_eq!(
        (true_conditions(&replaced), replaced.problems),
        (vec!["Progressing ReplicasNotReady".into()], vec![])
    );
}

#[test]
fn crowded_replicas_a_pod_with_no_node_and_a_restart_are_named() {
    assert_eq!(problems(&surveyed("LFF", ["x", "y", "z"], &[], |_| {})), [""; 0]);
    assert_eq!(problems(&surveyed("LFF", ["x", "y", "x"], &[], |_| {})), ["SharedNode  x"]);
    assert_eq!(problems(&surveyed("LFF", ["x", "y", "X"], &[], |_| {})), ["SharedZone"]);
    let pending = surveyed("LF-", ["x", "y", ""], &[], |pod| {
        pod.unschedulable = Some(("no room".into(), at(59)))
    });
    assert_eq!(problems(&pending), ["Unschedulable demo-spanmq-b-2"]);
    let restarted = |second| {
        surveyed("LFF", ["x", "y", "z"], &[], move |pod| {
            pod.last_end = Some(("OOMKilled".into(), at(second)))
        })
    };
    assert_eq!(
        (problems(&restarted(0)), problems(&restarted(-600))),
        (vec!["Restarted demo-spanmq-b-2 z".into()], vec![])
    );
    assert_eq!(true_conditions(&restarted(0)), ["Ready NetworkUp"]);
}

#[test]
fn the_status_of_the_largest_network_is_under_256_kib() {
    let names = Vec::from_iter((0..256).map(|number| format!("{number:b>43}")));
    let rule = |number: usize| json!({"match": format!("queue:{number:q>255}"), "home": names[number % 256]});
    let brokers = Vec::from_iter(names.iter().map(|name| json!({"name": name, "replicas": 5})));
    let spec = json!({"brokers": brokers, "destinations": Vec::from_iter((0..1024).map(rule))});
    let network = Network::check(&"n".repeat(63), "d", &spec).unwrap();
    let plan = planner::decide(&network, &History::default(), |_, _| Default::default()).0;
    let observed =
        names.iter().fold(Observed::default(), |all, name| all.with_group(name, "LFF--"));
    let pods = Pods(
        names.iter().flat_map(|name| (0..5).map(|n| pod(name, n, &format!("{n:n>253}")))).collect(),
    );
    let proposal = Proposal { observed, plan: Some(plan), ..Proposal::default() };
    let survey =
        Survey { proposal: &proposal, pods: &pods, nodes: &None, is_warm: true, now: at(0) };
    let old = Status::default();
    let mut status = old.next(
        1,
        proposal.plan.as_ref(),
        &proposal.observed,
        &Outcome::Applied(Outstanding::default()),
        at(0),
    );
    status.add_survey(&old, &survey, &survey.findings(&names));
    status.fit();
    assert!(json!(status).to_string().len() < 256 << 10);
    assert_eq!((status.brokers.len(), status.problems.len(), status.omitted.len()), (256, 32, 5));
}

/// `hub` is exposed, and each of `shops` is a site with one broker of its name.
fn with_sites(shops: &[String]) -> Plan {
    let hub = json!({"name": "hub", "expose": {"host": "mq.example.com"}});
    let shops = shops.iter().map(|name| json!({"name": name, "site": name}));
    let spec = json!({"brokers": Vec::from_iter([hub].into_iter().chain(shops))});
    let network = Network::check("default", "d", &spec).unwrap();
    let mut plan = planner::decide(&network, &History::default(), |_, _| Default::default()).0;
    plan.brokers.iter_mut().for_each(|broker| broker.store = Some(KnownStore::default()));
    plan
}

/// The first cluster's status. All sites have joined, and are bridged if they have a round trip.
fn of_first_cluster(old: &Status, plan: &Plan, round_trip_ms: Option<u32>) -> Status {
    let mut observed = Observed::default();
    for broker in plan.brokers.iter().filter(|it| it.site.is_empty() || round_trip_ms.is_some()) {
        let others =
            Vec::from_iter(plan.brokers.iter().map(|it| it.id).filter(|id| *id != broker.id));
        let (bridges_up, unreachable): (Vec<_>, Vec<_>) =
            others.iter().partition(|_| round_trip_ms.is_some());
        let round_trips = bridges_up.iter().filter_map(|id| Some((*id, round_trip_ms? * 1_000)));
        let report = ReplicaReport {
            state: unreplicated(),
            store: Some(OpenStore::default()),
            epoch: plan.epoch,
            reachable: bridges_up.len() as u32,
            round_trips_us: round_trips.collect(),
            bridges_up,
            unreachable,
            ..ReplicaReport::default()
        };
        observed.record(&broker.name, report);
    }
    for site in &plan.sites {
        let (is_attached, problem) = (round_trip_ms.is_some(), None);
        let status = SiteStatus {
            member: 1,
            is_attached,
            problem,
            version: "0.2.0".into(),
            ..Default::default()
        };
        observed.sites.insert(site.name.clone(), status);
    }
    let whole = Proposal { observed, plan: Some(plan.clone()), ..Proposal::default() };
    let (part, outcome) = (local::part_of(&whole, ""), Outcome::Applied(Outstanding::default()));
    let mut status = old.next(1, part.plan.as_ref(), &part.observed, &outcome, at(0));
    status.problems.clear();
    status.describe(plan, &whole.observed);
    status.steady_round_trips(old);
    status.add_sites(old, plan, &whole.observed, at(0));
    status
}

#[test]
fn a_site_that_is_away_shows_in_its_own_condition_and_leaves_the_network_ready() {
    let plan = with_sites(&["shop".into()]);
    let up = of_first_cluster(&Status::default(), &plan, Some(80));
    assert_eq!(true_conditions(&up), ["Ready NetworkUp", "SitesReady SitesUp"]);
    let shown = json!(up);
    assert_eq!(shown["brokers"]["hub"]["address"], "mq.example.com:7400");
    assert_eq!([&shown["brokers"]["shop"]["site"], &shown["sitesAttached"]], ["shop", "1/1"]);
    assert_eq!(
        shown["links"],
        json!([{"from": "shop", "to": "hub", "state": "Up", "roundTripMs": 80}])
    );
    assert_eq!(of_first_cluster(&up, &plan, Some(95)), up);
    let slower = of_first_cluster(&up, &plan, Some(200));
    assert!(slower != up && slower.without_counters() == up.without_counters());

    let away = of_first_cluster(&up, &plan, None);
    assert_eq!(true_conditions(&away), ["Ready NetworkUp"]);
    assert_eq!(away.condition("SitesReady").unwrap().reason, "SitesAway");
    assert_eq!((problems(&away), &*away.ready_brokers), (vec!["SiteUnreachable".into()], "1/2"));
    assert_eq!(Vec::from_iter(events(&up, &away).into_iter().map(|it| it.reason)), ["SiteAway"]);
}

#[test]
fn a_status_has_room_for_200_sites_and_their_loss_is_one_event() {
    let plan = with_sites(&Vec::from_iter((0..200).map(|number| format!("{number:s>43}"))));
    let up = of_first_cluster(&Status::default(), &plan, Some(80));
    let away = of_first_cluster(&up, &plan, None);
    assert_eq!(events(&up, &away).len(), 1);
    for mut status in [up, away] {
        status.fit();
        assert_eq!((status.sites.len(), status.links.len(), status.omitted.len()), (200, 200, 0));
    }
}
