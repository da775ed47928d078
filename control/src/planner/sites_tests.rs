//! Plans of networks that have sites.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spanmq_api::internal::v1::Link;

use super::*;
use crate::{
    observed::{Observed, SiteStatus},
    plan::named_links,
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
    assert!(crate::saved_plan::encode(&plan).len() < 32 << 10);
}
