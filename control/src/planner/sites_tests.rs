//! Plans of networks that have sites.

use std::collections::BTreeSet;

use petgraph::unionfind::UnionFind;
use serde_json::{Value, json};
use spanmq_api::internal::{
    LinkHealth,
    v1::{Link, PlannedLinks},
};

use super::{history::LinkProblem, *};
use crate::{
    observed::{Observed, ReplicaReport, SiteStatus},
    plan::named_links,
    saved_plan::{self, BadRecovery},
};

/// From brokers such as `"hub! east!@us till@shop"`, where `!` exposes one at `NAME:7400`, and links
/// such as `"east>hub till>east:3"`, where the number is a cost. With no links, they are left out.
pub(super) fn spec(brokers: &str, links: &str) -> Value {
    let broker = |text: &str| {
        let (name, site) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let expose = name.strip_suffix('!').map(|host| json!({"host": host}));
        json!({"name": name.trim_end_matches('!'), "site": site, "expose": expose})
    };
    let link = |text: &str| {
        let (ends, cost) = text.split_once(':').unwrap_or((text, "1"));
        let (from, to) = ends.split_once('>').unwrap();
        json!({"from": from, "to": to, "cost": cost.parse::<u32>().unwrap()})
    };
    let listed = (!links.is_empty()).then(|| Value::from_iter(links.split(' ').map(link)));
    json!({"brokers": Value::from_iter(brokers.split(' ').map(broker)), "links": listed})
}

pub(super) fn checked(spec: &Value) -> Network {
    Network::check("default", "demo", spec).unwrap()
}

fn plan_with(spec: &Value, history: &History) -> Plan {
    let addresses =
        |name: &str, _| Addresses { peer: format!("{name}:7401"), ..Addresses::default() };
    decide(&checked(spec), history, addresses).0
}

fn plan_of(brokers: &str, links: &str) -> Plan {
    plan_with(&spec(brokers, links), &History::default())
}

pub(super) fn shown(plan: &Plan, links: &[Link]) -> String {
    Vec::from_iter(named_links(plan, links).map(|(from, to)| format!("{from}>{to}"))).join(" ")
}

fn transit(brokers: &str, links: &str) -> String {
    let sites = plan_of(brokers, links).sites.into_iter();
    Vec::from_iter(sites.filter(|it| it.is_transit).map(|it| it.name)).join(" ")
}

#[test]
fn without_links_sites_dial_the_exposed_brokers_and_keep_their_own_traffic() {
    let plan = plan_of("a hub! other! x@us y@us till@shop", "");
    assert_eq!(broker_name(&plan, plan.default_home), Some("hub"));
    assert_eq!(shown(&plan, &plan.bridges), "a>hub other>hub till>hub x>hub y>x");
    assert_eq!(shown(&plan, &plan.spares), "a>other till>other x>other y>hub y>other");
    let addresses = plan.brokers.iter().map(|it| (&*it.peer_address, &*it.exposed_address));
    let expected = [("a:7401", ""), ("hub:7401", "hub:7400"), ("other:7401", "other:7400")];
    assert_eq!(Vec::from_iter(addresses), [expected, [("", ""); 3]].concat());
    assert_eq!((plan.format, transit("hub! x!@us till@shop", "")), (3, String::new()));
}

#[test]
fn a_site_is_transit_only_if_links_lead_another_through_it() {
    let brokers = "hub! x!@us till!@shop";
    assert_eq!(transit(brokers, "x>hub till>hub"), "");
    assert_eq!(transit(brokers, "hub>x hub>till"), "");
    assert_eq!(transit(brokers, "x>hub till>x"), "us");
    assert_eq!(transit(brokers, "x>hub till>x till>hub"), "us");
    assert_eq!(transit(brokers, "x>hub x>till"), "us");
    let brokers = "hub! x!@us e!@eu till!@shop";
    assert_eq!(transit(brokers, "x>hub e>hub x>till e>till"), "eu us");
    assert_eq!(transit(brokers, "x>hub e>x till>hub till>e"), "eu us");
}

#[test]
fn gateways_lead_toward_the_first_cluster() {
    let plan = plan_of("a! b! x!@us e!@eu till@shop", "a>b x>b e>b x>e e>x till>x till>e");
    let gateways = |site| plan.site(site).unwrap().gateways.join(" ").replace(":7400", "");
    assert_eq!(["us", "eu", "shop"].map(gateways), ["b a", "b a", "e x a b"]);
}

#[test]
fn an_address_is_the_manifests_then_the_clusters_then_the_last_plans() {
    let address = |expose: Value, given: Option<&str>, saved: Option<&Plan>| {
        let addresses = given.map(|it| ("hub".into(), it.into())).into_iter().collect();
        let history = History { saved, addresses: Some(&addresses), ..History::default() };
        plan_with(&json!({"brokers": [{"name": "hub", "expose": expose}]}), &history)
    };
    let of = |plan: Plan| plan.brokers[0].exposed_address.clone();
    let node_port = || json!({"type": "NodePort", "host": "::1"});
    assert_eq!(of(address(json!({}), None, None)), "");
    assert_eq!(of(address(json!({}), Some("lb:1"), None)), "lb:1");
    assert_eq!(of(address(json!({"host": "mq"}), Some("lb:1"), None)), "mq:7400");
    assert_eq!(of(address(node_port(), Some("node:30001"), None)), "[::1]:30001");
    let saved = address(json!({"port": 9}), Some("lb:1"), None);
    assert_eq!((saved.format, of(saved.clone())), (1, "lb:9".into()));
    assert_eq!(address(json!({"port": 9}), None, Some(&saved)), saved);
    assert_eq!(of(address(Value::Null, Some("lb:1"), Some(&saved))), "");
}

#[test]
fn a_new_member_applies_even_while_the_manifest_is_refused() {
    let (spec, mut observed) = (spec("hub! till@shop", ""), Observed::default());
    let mut joined = |member| {
        observed.sites.insert("shop".into(), SiteStatus { member, ..SiteStatus::default() });
        observed.clone()
    };
    let first = plan_with(&spec, &History::of(&joined(7), None));
    assert_eq!(first.sites[0].member, 7);
    assert_eq!(plan_with(&spec, &History::of(&Observed::default(), Some(&first))), first);
    let replaced = keep(&History::of(&joined(0), Some(&first))).unwrap();
    assert_eq!((replaced.sites[0].member, replaced.epoch), (0, first.epoch + 1));
}

#[test]
fn two_hundred_sites_have_few_links_each() {
    let shops = Vec::from_iter((0..200).map(|it| format!("till{it}@shop{it}"))).join(" ");
    let plan = plan_of(&format!("a! b! c {shops}"), "");
    assert_eq!((plan.bridges.len(), plan.standby.len(), plan.spares.len()), (202, 201, 201));
    assert_eq!(BTreeSet::from_iter(plan.sites.iter().map(|it| it.gateways.len())), [2].into());
    assert!(saved_plan::encode(&plan).len() < 32 << 10);
}

#[test]
fn a_site_can_neither_raise_the_epoch_nor_bring_a_plan() {
    let (spec, mut observed) = (spec("hub! till@shop", ""), Observed::default());
    let saved = plan_with(&spec, &History::default());
    let brought = Some(Plan { epoch: 99, next_broker_id: 50, ..saved.clone() }.into());
    observed.record("till", ReplicaReport { epoch: 99, brought, ..ReplicaReport::default() });
    assert_eq!(plan_with(&spec, &History::of(&observed, Some(&saved))), saved);
}

#[test]
fn a_sites_copy_stands_in_for_a_lost_plan() {
    let before = plan_of("hub! till@shop", "");
    let spec = spec("a hub! till@shop", "");
    let mut copy = plan_with(&spec, &History { saved: Some(&before), ..History::default() });
    (copy.revision, copy.sites[0].member) = (4, 7);
    copy.brokers[2].peer_address = "127.0.0.1:7401".into();
    let text = saved_plan::encode(&copy);
    let pasted = format!(" \"{}\n  {}\"\n", &text[..30], &text[30..]);
    let recovered = saved_plan::recover(&pasted, "default/demo").unwrap();
    let next = plan_with(&spec, &History { saved: Some(&recovered), ..History::default() });
    assert!(next.epoch > copy.epoch + 1_000_000);
    assert_eq!(
        (next.revision, next.sites[0].member, &*recovered.brokers[2].peer_address),
        (0, 0, "")
    );
    assert_eq!(Vec::from_iter(next.brokers.iter().map(|it| it.id)), [3, 1, 2]);

    let other = saved_plan::recover(&text, "default/new").unwrap_err().to_string();
    assert!(other.contains("is the plan of network default/demo, and this is default/new"));
    let text = saved_plan::encode(&Plan { revision: 0, ..copy.clone() });
    for length in 0..text.len() - 4 {
        let cut = saved_plan::recover(&text[..length], "default/demo");
        assert_eq!(cut, Err(BadRecovery::Damaged), "{length}");
    }
    let newer = saved_plan::encode(&Plan { format: 99, ..copy });
    assert!(
        saved_plan::recover(&newer, "default/demo").unwrap_err().to_string().contains("upgrade")
    );
}

/// A manifest with up to four sites, which may be refused.
fn random_spec(rng: &mut fastrand::Rng) -> Value {
    let sites = ["", "", "@p", "@p", "@q", "@q", "@r", "@s", "@s"];
    let chosen = sites.iter().enumerate().filter(|(at, _)| *at == 0 || rng.u8(..4) > 0);
    let chosen = Vec::from_iter(chosen.map(|(at, site)| (format!("b{at}"), *site)));
    let exposed = Vec::from_iter((0..chosen.len()).map(|at| at == 0 || rng.bool()));
    let mut links = Vec::new();
    for (from, own) in &chosen {
        for ((to, site), is_exposed) in chosen.iter().zip(&exposed).filter(|it| it.0.0 != *from) {
            let odds = if own == site || site.is_empty() { 2 } else { 7 };
            if (own == site || *is_exposed) && rng.u8(..odds) == 0 {
                links.push(format!("{from}>{to}:{}", rng.u8(1..5)));
            }
        }
    }
    let brokers = chosen.iter().zip(&exposed);
    let brokers =
        brokers.map(|((name, site), it)| format!("{name}{}{site}", if *it { "!" } else { "" }));
    links.retain(|_| rng.u8(..8) > 0);
    let links = if rng.u8(..6) == 0 { String::new() } else { links.join(" ") };
    let mut spec = spec(&Vec::from_iter(brokers).join(" "), &links);
    spec["defaultHome"] = rng.bool().then(|| chosen[rng.usize(..chosen.len())].0.clone()).into();
    spec
}

/// Checks that `tree` joins all that the manifest has, can be dialled, and passes through no leaf.
#[track_caller]
fn check_tree(plan: &Plan, tree: &[Link], seed: u64) {
    let broker = |id| plan.brokers.iter().find(|it| it.id == id).unwrap();
    for (from, to) in tree.iter().map(|it| (broker(it.from), broker(it.to))) {
        let is_shut_out = plan.is_removed(&from.site) || plan.is_removed(&to.site);
        let may_cross = !to.exposed_address.is_empty() && !is_shut_out;
        assert!(from.site == to.site || may_cross, "seed {seed}: {}>{}", from.name, to.name);
    }
    let leaves = plan.sites.iter().filter(|it| !it.is_transit).map(|it| &*it.name);
    for without in leaves.chain(["no site"]) {
        let counts = |id| broker(id).site != without && !plan.is_removed(&broker(id).site);
        let mut joined = UnionFind::new(plan.next_broker_id as usize);
        let mut links = tree.iter().filter(|it| counts(it.from) && counts(it.to));
        let count = links.clone().count();
        assert!(links.all(|it| joined.union(it.from, it.to)), "seed {seed}: a loop");
        let brokers = plan.brokers.iter().filter(|it| counts(it.id)).count();
        assert_eq!(count + 1, brokers, "seed {seed}: without {without}, {}", shown(plan, tree));
    }
}

fn check_gateways(plan: &Plan, seed: u64) {
    let site_at = |address: &String| {
        &*plan.brokers.iter().find(|it| it.exposed_address == *address).unwrap().site
    };
    let mut led = BTreeSet::from([""]);
    for _ in &plan.sites {
        let next =
            plan.sites.iter().filter(|it| it.gateways.iter().all(|it| led.contains(site_at(it))));
        led.extend(Vec::from_iter(next.filter(|it| !it.gateways.is_empty()).map(|it| &*it.name)));
    }
    assert_eq!(led.len(), plan.sites.len() + 1, "seed {seed}: {:?}", plan.sites);
}

#[test]
fn no_tree_passes_through_a_leaf_whatever_fails_or_is_edited() {
    let (mut homes_at_leaves, mut removals) = (0, 0);
    for seed in 0..300 {
        let (mut rng, mut saved) = (fastrand::Rng::with_seed(seed), None::<Plan>);
        for _ in 0..4 {
            let mut specs = std::iter::repeat_with(|| random_spec(&mut rng));
            let network = specs.find_map(|it| Network::check("default", "demo", &it).ok()).unwrap();
            let ends =
                network.links().into_iter().map(|it| health::ends(&it.from.name, &it.to.name));
            let assessment = Assessment {
                links: ends
                    .filter(|_| rng.u8(..4) == 0)
                    .map(|it| (it, LinkProblem::Dead))
                    .collect(),
                absent: network
                    .broker_names()
                    .filter(|_| rng.u8(..8) == 0)
                    .map(Into::into)
                    .collect(),
                ..Assessment::default()
            };
            let history = History { saved: saved.as_ref(), assessment, ..History::default() };
            let kept = keep(&history);
            let mut plan = decide(&network, &history, |_, _| Addresses::default()).0;
            for plan in kept.iter().chain([&plan]) {
                check_tree(plan, &plan.bridges, seed);
                check_gateways(plan, seed);
                let links = PlannedLinks::of(plan);
                for _ in 0..6 {
                    let healths = [LinkHealth::Up, LinkHealth::Recovering, LinkHealth::Down];
                    let said = BTreeMap::from_iter(
                        links.all().map(|it| ((it.from, it.to), healths[rng.usize(..3)])),
                    );
                    check_tree(plan, &links.tree(|it| said[&(it.from, it.to)]), seed);
                }
            }
            let home = plan.brokers.iter().find(|it| it.id == plan.default_home).unwrap();
            homes_at_leaves += usize::from(plan.is_leaf(&home.site));
            removals += plan.sites.iter().filter(|it| it.is_removed).count();
            // They have run, so that the next edit leaves some of them in the plan.
            plan.brokers.iter_mut().for_each(|it| it.store = Some(Default::default()));
            plan.brokers.iter_mut().for_each(|it| it.has_stored = true);
            saved = Some(plan);
        }
    }
    assert!(homes_at_leaves > 50 && removals > 50, "{homes_at_leaves} {removals}");
}
