//! Trees, IDs, epochs and saved plans.

use std::collections::BTreeSet;

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};
use spanmq_api::internal::v1::{Access, Grant, Link, PlannedReplica, TokenKey};

use super::{history::LinkProblem, *};
use crate::{observed::ReplicaReport, plan::named_links, saved_plan};

/// A connected graph over brokers `b0` to `b{size - 1}`.
#[derive(Clone, Debug)]
struct Shape {
    size: usize,
    links: Vec<(usize, usize, u32)>,
    /// The manifest has no `links`.
    open: bool,
}

impl Shape {
    fn network(&self) -> Network {
        self.in_order((0..self.size).collect(), self.links.clone())
    }

    fn in_order(&self, brokers: Vec<usize>, links: Vec<(usize, usize, u32)>) -> Network {
        let brokers: Value = brokers.iter().map(|b| json!({"name": format!("b{b}")})).collect();
        let links: Value = (links.iter())
            .map(|(a, b, cost)| json!({"from": format!("b{a}"), "to": format!("b{b}"), "cost": cost}))
            .collect();
        network(json!({"brokers": brokers, "links": (!self.open).then_some(links)}))
    }

    fn cost(&self, a: usize, b: usize) -> Option<u32> {
        let joins = |link: &&(usize, usize, u32)| [(a, b), (b, a)].contains(&(link.0, link.1));
        self.links.iter().filter(joins).map(|link| link.2).min()
    }

    fn pairs(&self) -> Vec<(usize, usize)> {
        let all = (0..self.size).flat_map(|b| (0..b).map(move |a| (a, b)));
        all.filter(|&(a, b)| self.cost(a, b).is_some()).collect()
    }

    /// Bellman-Ford over `pairs`: the planner's answer is checked by another method than its own.
    fn distances(&self, home: usize, pairs: &[(usize, usize)]) -> Vec<u32> {
        let mut found = vec![u32::MAX; self.size];
        found[home] = 0;
        for &(a, b) in pairs.iter().cycle().take(self.size * pairs.len()) {
            let cost = self.cost(a, b).unwrap();
            found[a] = found[a].min(found[b].saturating_add(cost));
            found[b] = found[b].min(found[a].saturating_add(cost));
        }
        found
    }
}

fn shapes(most: usize) -> impl Strategy<Value = Shape> {
    let link = || (any::<Index>(), any::<Index>(), any::<bool>(), 1..4u32);
    let (spine, extra) =
        (prop::collection::vec(link(), 0..most), prop::collection::vec(link(), 0..12));
    (spine, extra, prop::bool::weighted(0.15)).prop_map(|(spine, extra, open)| {
        let size = spine.len() + 1;
        let spine = spine.iter().zip(1..).map(|((earlier, _, flip, cost), b)| {
            if *flip { (b, earlier.index(b), *cost) } else { (earlier.index(b), b, *cost) }
        });
        let extra = extra.iter().map(|(a, b, _, cost)| (a.index(size), b.index(size), *cost));
        let every = (0..size).flat_map(|a| (0..size).map(move |b| (a, b, 1)));
        let mut links: Vec<_> = if open { every.collect() } else { spine.chain(extra).collect() };
        let mut seen = BTreeSet::new();
        links.retain(|&(a, b, _)| a != b && seen.insert((a, b)));
        Shape { size, links, open }
    })
}

fn network(spec: Value) -> Network {
    Network::check("default", "demo", &spec).unwrap()
}

fn of(names: &str) -> Network {
    network(json!({"brokers": names.chars().map(|c| json!({"name": c})).collect::<Value>()}))
}

fn addresses(name: &str, replica: u32) -> Addresses {
    let host = if replica == 0 { name.into() } else { format!("{name}.{replica}") };
    Addresses { peer: format!("{host}:7401"), client: format!("{host}:7400") }
}

fn plan_with(network: &Network, history: &History) -> Plan {
    decide(network, history, addresses).0
}

fn plan_after(network: &Network, saved: Option<&Plan>) -> Plan {
    plan_with(network, &History { saved, ..History::default() })
}

fn number(plan: &Plan, id: u32) -> usize {
    broker_name(plan, id).unwrap()[1..].parse().unwrap()
}

fn pairs(plan: &Plan, links: &[Link]) -> Vec<(usize, usize)> {
    let ends = links.iter().map(|link| (number(plan, link.from), number(plan, link.to)));
    ends.map(|(a, b)| (a.min(b), a.max(b))).collect()
}

fn ids(plan: &Plan) -> Vec<(&str, u32)> {
    plan.brokers.iter().map(|broker| (broker.name.as_str(), broker.id)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7400),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_bridges_are_a_cheapest_path_tree(before in shapes(14), shape in shapes(14)) {
        let last = plan_after(&before.network(), None);
        for saved in [None, Some(&last)] {
            let plan = plan_after(&shape.network(), saved);
            let (bridges, home) = (pairs(&plan, &plan.bridges), number(&plan, plan.default_home));
            // With n - 1 edges that reach all n brokers, there is no loop.
            prop_assert_eq!(bridges.len(), shape.size - 1);
            let by_tree = shape.distances(home, &bridges);
            prop_assert!(!by_tree.contains(&u32::MAX));
            prop_assert_eq!(by_tree, shape.distances(home, &shape.pairs()));

            let mut all = [bridges, pairs(&plan, &plan.standby)].concat();
            all.sort_by_key(|&(a, b)| (b, a));
            prop_assert_eq!(all, shape.pairs());
            for link in &plan.bridges {
                let ends = (number(&plan, link.from), number(&plan, link.to));
                prop_assert!(shape.links.iter().any(|&(from, to, _)| (from, to) == ends));
            }
        }
    }

    #[test]
    fn what_healthy_links_can_join_is_joined_by_them(
        shape in shapes(10),
        dead in prop::collection::vec(prop::bool::weighted(0.4), 55),
        absent in prop::option::of(0..10usize),
        is_unsure: bool,
    ) {
        let (network, all, name) = (shape.network(), shape.pairs(), |b: usize| format!("b{b}"));
        let dead: Vec<_> = all.iter().zip(dead).filter(|it| it.1).map(|it| *it.0).collect();
        let assessment = Assessment {
            links: dead.iter().map(|&(a, b)| (health::ends(&name(a), &name(b)), LinkProblem::Dead)).collect(),
            cut_off: BTreeSet::new(),
            absent: absent.map(name).into_iter().collect(),
            is_unsure,
        };
        let after = |saved| History { saved: Some(saved), assessment: assessment.clone(), ..History::default() };
        let old = plan_after(&network, None);
        let new = plan_with(&network, &after(&old));
        prop_assert_eq!(&plan_with(&network, &after(&new)), &new);
        prop_assert_eq!(&keep(&after(&new)).unwrap(), &new);

        let (bridges, home) = (pairs(&new, &new.bridges), number(&new, new.default_home));
        prop_assert_eq!(bridges.len(), shape.size - 1);
        prop_assert!(!shape.distances(home, &bridges).contains(&u32::MAX));
        let healthy = |links: &[(usize, usize)]| -> Vec<_> {
            let works = |link: &(usize, usize)| {
                !dead.contains(link) && ![Some(link.0), Some(link.1)].contains(&absent)
            };
            links.iter().copied().filter(works).collect()
        };
        for broker in 0..shape.size {
            let [by_tree, best] = [&bridges, &all].map(|it| shape.distances(broker, &healthy(it)));
            prop_assert!(by_tree.iter().zip(&best).all(|(a, b)| (*a == u32::MAX) == (*b == u32::MAX)));
            prop_assert!(by_tree == best || broker != home || is_unsure);
        }
        let working = healthy(&pairs(&old, &old.bridges));
        prop_assert!(!is_unsure || working.iter().all(|bridge| bridges.contains(bridge)));

        // Each dead link is dialled, and from the side that dialled it before.
        let dialled = [&new.bridges[..], &new.avoided].concat();
        prop_assert!(dead.iter().all(|link| pairs(&new, &dialled).contains(link)));
        let is_turned = |it: &Link| dialled.contains(&Link { from: it.to, to: it.from });
        prop_assert!(!old.bridges.iter().any(is_turned));
        prop_assert!(new.avoided.iter().all(|link| new.standby.contains(link)));

        let healed = plan_after(&network, Some(&new));
        prop_assert_eq!(shape.distances(home, &pairs(&healed, &healed.bridges)), shape.distances(home, &all));
        prop_assert!(healed.avoided.is_empty());
    }

    #[test]
    fn the_order_of_the_manifest_does_not_matter(
        (shape, brokers, links) in shapes(14).prop_flat_map(|shape| {
            let brokers = Just(Vec::from_iter(0..shape.size)).prop_shuffle();
            (Just(shape.clone()), brokers, Just(shape.links).prop_shuffle())
        })
    ) {
        let shuffled = shape.in_order(brokers, links);
        prop_assert_eq!(plan_after(&shuffled, None), plan_after(&shape.network(), None));
    }

    #[test]
    fn planning_again_changes_nothing(before in shapes(14), shape in shapes(14)) {
        let first = plan_after(&before.network(), None);
        prop_assert_eq!(&plan_after(&before.network(), Some(&first)), &first);
        let second = plan_after(&shape.network(), Some(&first));
        prop_assert_eq!(&plan_after(&shape.network(), Some(&second)), &second);
    }

    #[test]
    fn no_cheapest_path_tree_keeps_more_bridges(before in shapes(6), after in shapes(6)) {
        let old = plan_after(&before.network(), None);
        let new = plan_after(&after.network(), Some(&old));
        let old_bridges = pairs(&old, &old.bridges);
        let kept = |tree: &[(usize, usize)]| tree.iter().filter(|p| old_bridges.contains(p)).count();

        let (home, all) = (number(&new, new.default_home), after.pairs());
        let cheapest = after.distances(home, &all);
        let best = (0..1u32 << all.len())
            .filter(|mask| mask.count_ones() as usize == after.size - 1)
            .map(|mask| Vec::from_iter((0..all.len()).filter(|i| mask >> i & 1 == 1).map(|i| all[i])))
            .filter(|tree| after.distances(home, tree) == cheapest)
            .map(|tree| kept(&tree))
            .max();
        prop_assert_eq!(Some(kept(&pairs(&new, &new.bridges))), best);
    }

    #[test]
    fn over_many_edits_ids_are_never_reused_and_the_home_is_kept(
        edits in prop::collection::vec(shapes(8), 2..8)
    ) {
        let mut last = plan_after(&edits[0].network(), None);
        let mut used: BTreeSet<u32> = last.brokers.iter().map(|broker| broker.id).collect();
        for shape in &edits[1..] {
            let plan = plan_after(&shape.network(), Some(&last));
            for (name, id) in ids(&plan) {
                match ids(&last).iter().find(|(old, _)| *old == name) {
                    Some((_, old_id)) => prop_assert_eq!(id, *old_id),
                    None => prop_assert!(used.insert(id)),
                }
            }
            if number(&last, last.default_home) < shape.size {
                prop_assert_eq!(plan.default_home, last.default_home);
            }
            prop_assert!(plan == last || plan.epoch == last.epoch + 1);
            last = plan;
        }
    }
}

#[test]
fn the_default_home_is_the_one_named_or_the_most_central() {
    let chain = Shape { size: 5, links: (0..4).map(|b| (b, b + 1, 1)).collect(), open: false };
    let central = plan_after(&chain.network(), None);
    assert_eq!(broker_name(&central, central.default_home), Some("b2"));

    let named = network(json!({"brokers": [{"name": "b2"}, {"name": "z"}], "defaultHome": "z"}));
    let plan = plan_after(&named, Some(&central));
    assert_eq!(broker_name(&plan, plan.default_home), Some("z"));
    assert_eq!(named_links(&plan, &plan.bridges).collect::<Vec<_>>(), [("b2", "z")]);
}

#[test]
fn a_replicated_broker_is_the_default_home_before_a_more_central_one() {
    let links = [["a", "b"], ["b", "c"]].map(|[from, to]| json!({"from": from, "to": to}));
    let brokers = json!([{"name": "a"}, {"name": "b"}, {"name": "c", "replicas": 3}]);
    let plan = plan_after(&network(json!({"brokers": brokers, "links": links})), None);
    assert_eq!(broker_name(&plan, plan.default_home), Some("c"));
    let last = &plan.brokers[2].replicas[2];
    assert_eq!((&*last.peer_address, &*last.client_address), ("c.2:7401", "c.2:7400"));
}

#[test]
fn a_replica_stays_in_the_plan_until_its_leader_has_dropped_it() {
    let sized = |replicas| network(json!({"brokers": [{"name": "a", "replicas": replicas}]}));
    let mut plan = plan_after(&sized(5), None);
    let mut step = |replicas: u32, lag: u64, members: Option<&[u32]>| -> String {
        let leader = |members: &[u32]| {
            let mut leader = ReplicaReport { epoch: plan.epoch - lag, ..ReplicaReport::default() };
            leader.state.members = members.into();
            ("a".to_owned(), leader)
        };
        let reports = members.map(leader).into_iter().collect();
        let history = History { saved: Some(&plan), reports: Some(&reports), ..History::default() };
        plan = plan_with(&sized(replicas), &history);
        plan.brokers[0].replicas.iter().map(|it| if it.leaving { '-' } else { '+' }).collect()
    };
    // A leader that has not seen them marked may be about to add them.
    assert_eq!(step(1, 0, Some(&[0])), "+----");
    assert_eq!(step(1, 1, Some(&[0])), "+----");
    assert_eq!(step(1, 0, None), "+----");
    assert_eq!(step(1, 0, Some(&[0, 3])), "+---");
    assert_eq!(step(3, 0, Some(&[0, 3])), "+++-");
    assert_eq!(step(1, 0, Some(&[0])), "+--");
    assert_eq!(step(1, 0, Some(&[0])), "");
}

#[test]
fn the_epoch_is_above_every_reported_one() {
    let saved = plan_after(&of("ab"), None);
    let history = History { saved: Some(&saved), highest_epoch: 41, ..History::default() };
    assert_eq!(plan_with(&of("ab"), &history).epoch, 42);
}

#[test]
fn a_reported_plan_outranks_a_lost_or_restored_status() {
    let backup = plan_after(&of("bc"), None);
    let running = plan_after(&of("abc"), Some(&backup));
    assert_eq!(ids(&running), [("a", 3), ("b", 1), ("c", 2)]);
    let guess = plan_after(&of("abc"), None);
    for saved in [None, Some(&backup), Some(&guess)] {
        let history = History {
            saved,
            in_force: vec![&running],
            highest_epoch: running.epoch,
            ..History::default()
        };
        assert_eq!(plan_with(&of("abc"), &history), running);
    }

    // The guess was made, and sent, under the epoch that the brokers already run.
    let guess = Plan { epoch: running.epoch, ..guess };
    let history = History {
        saved: Some(&guess),
        in_force: vec![&running, &guess],
        highest_epoch: 2,
        ..History::default()
    };
    assert_eq!(plan_with(&of("abc"), &history), Plan { epoch: 3, ..running.clone() });
}

#[test]
fn the_largest_network_is_planned_and_fits_in_a_status() {
    let plan = plan_after(&Shape { size: 256, links: vec![], open: true }.network(), None);
    assert_eq!((plan.bridges.len(), plan.standby.len()), (255, 255 * 254 / 2));
    assert!(saved_plan::encode(&plan).len() < 400 << 10);
}

#[test]
fn a_plan_stored_in_format_1_is_still_the_plan_of_its_manifest() {
    let sample = include_str!("../../tests/samples/plan-format-1.txt");
    let spec = json!({
        "brokers": [{"name": "a"}, {"name": "b"}, {"name": "c"}],
        "destinations": [{"match": "topic:a.>", "home": "c", "slowAfter": "5s"}],
    });
    let saved = saved_plan::decode(sample.trim()).unwrap();
    assert_eq!((saved.epoch, ids(&saved)), (2, vec![("a", 3), ("b", 1), ("c", 4)]));
    let with_spares = Plan { epoch: 3, spares: saved.standby.clone(), ..saved.clone() };
    assert_eq!(plan_after(&network(spec), Some(&saved)), with_spares);

    let newer = saved_plan::encode(&Plan { format: 99, ..saved.clone() });
    assert_eq!(saved_plan::decode(&newer), Err(saved_plan::BadPlan::Newer(99)));
    let reusing = saved_plan::encode(&Plan { next_broker_id: 4, ..saved });
    assert_eq!(saved_plan::decode(&reusing), Err(saved_plan::BadPlan::Damaged));
}

#[test]
fn a_plan_stored_in_format_2_keeps_its_grants_keys_and_replicas() {
    let sample = include_str!("../../tests/samples/plan-format-2.txt");
    let grant = Grant {
        limits: None,
        service_account: "shop/*".into(),
        manage: Vec::new(),
        publish: vec!["queue:orders.>".into()],
        consume: vec!["topic:news".into()],
        admin: true,
        ..Default::default()
    };
    let key = TokenKey {
        id: "k".into(),
        algorithm: "RS256".into(),
        modulus: vec![9; 4].into(),
        exponent: vec![1, 0, 1].into(),
        ..TokenKey::default()
    };
    let access = Access {
        grants: vec![grant],
        administrator: "ops/admin".into(),
        keys: vec![key],
        ..Access::default()
    };
    let replica = |number| PlannedReplica {
        peer_address: format!("a-{number}:7401"),
        client_address: format!("a-{number}:7400"),
        leaving: number == 2,
    };
    let replicas = (0..3).map(replica).collect();
    let expected = Plan {
        format: 2,
        network: "default/demo".into(),
        epoch: 7,
        brokers: vec![PlannedBroker { id: 1, name: "a".into(), replicas, ..Default::default() }],
        next_broker_id: 2,
        default_home: 1,
        access: Some(access),
        ..Plan::default()
    };
    assert_eq!(saved_plan::decode(sample.trim()), Ok(expected));
}

#[test]
fn a_plan_that_a_broker_brings_undoes_no_revocation() {
    let network = of("ab");
    let access = network.access().planned(Vec::new(), Default::default());
    let mut wider = access.clone();
    wider.grants.push(Default::default());
    let first = plan_with(&network, &History { access: Some(wider), ..History::default() });
    let brought = Plan { epoch: 9, ..first };
    let history = History { in_force: vec![&brought], access: Some(access), ..History::default() };
    for next in [plan_with(&network, &history), keep(&history).unwrap()] {
        assert_eq!((next.epoch, next.format, &next.access), (10, 2, &history.access));
        let again = History { saved: Some(&next), ..history.clone() };
        assert_eq!(plan_with(&network, &again), next);
    }
}

#[test]
fn only_a_plan_that_retains_has_the_format_that_older_brokers_refuse() {
    for (rule, format) in [
        (json!({"match": "topic:a", "keepLast": false}), 1),
        (json!({"match": "topic:a", "keepLast": true}), 3),
        (json!({"match": "topic:a", "retain": {"maxAge": "1d"}}), 3),
    ] {
        let network = network(json!({"brokers": [{"name": "a"}], "destinations": [rule]}));
        assert_eq!(plan_after(&network, None).format, format);
    }
}

#[test]
fn a_plan_stored_in_format_3_keeps_its_sites_partitions_and_retention() {
    let spec = json!({
        "brokers": [
            {"name": "a", "expose": {"host": "a.example", "port": 7402}},
            {"name": "b"},
            {"name": "till", "site": "shop", "storeAndForward": {"enabled": true}},
        ],
        "destinations": [
            {"match": "queue:clicks", "partitions": 4, "homes": ["a", "b"]},
            {"match": "topic:events.>", "retain": {"maxAge": "7d"}, "keepLast": true},
        ],
    });
    let sample = include_str!("../../tests/samples/plan-format-3.txt");
    let saved = saved_plan::decode(sample.trim()).unwrap();
    assert_eq!((saved.format, saved.sites.len()), (3, 1));
    assert_eq!(plan_after(&network(spec), Some(&saved)), saved);
}
