//! Edits of a network that has sites, step by step.

use serde_json::json;
use spanmq_api::internal::v1::{Holdings, HomeMap};

use super::{
    moves_tests::World,
    sites_tests::{checked, spec},
};
use crate::{manifest::Network, plan::broker_name};

/// With homes such as `"q=till"`. The default home is the first broker, and `till` has an outbox.
fn network(brokers: &str, homes: &str) -> Network {
    let mut spec = spec(brokers, "");
    let rule = |(queue, home)| json!({"match": format!("queue:{queue}"), "home": home});
    spec["destinations"] = homes.split(' ').filter_map(|it| it.split_once('=')).map(rule).collect();
    spec["defaultHome"] = spec["brokers"][0]["name"].clone();
    for broker in
        spec["brokers"].as_array_mut().unwrap().iter_mut().filter(|it| it["name"] == "till")
    {
        broker["storeAndForward"] = json!({"enabled": true});
    }
    checked(&spec)
}

fn homes(world: &World) -> String {
    let rules = HomeMap::of(&world.plan).rules.into_iter();
    let rules = rules
        .map(|it| format!("{}={}", &it.pattern[6..], broker_name(&world.plan, it.home).unwrap()));
    Vec::from_iter(rules).join(" ")
}

#[test]
fn a_removed_site_is_shut_out_at_once_and_leaves_once_it_holds_nothing() {
    let mut world = World::running(network("a! till@shop x@shop", ""));
    world.edit(network("a!", ""));
    assert_eq!((&*world.state(), &*world.bridges()), ("a still atill!x!", "x-till"));
    assert!(world.plan.is_removed("shop") && world.plan.sites[0].gateways == ["a:7400"]);
    world.drain("x");
    world.report("till", Holdings { outbox_bytes: 9, ..Holdings::default() });
    let (reason, message) = world.blocked();
    assert_eq!((reason, &*world.state()), ("RemovalBlocked", "a still atill!"));
    assert!(message.contains("has messages in its outbox: put it back"), "{message}");

    world.edit(network("a! till@shop", ""));
    assert_eq!((&*world.state(), &*world.bridges()), ("a still atill", "till-a"));
    world.edit(network("a!", ""));
    world.drain("till");
    assert_eq!((&*world.state(), world.plan.sites.len(), world.plan.format), ("a still a", 0, 1));
}

#[test]
fn an_empty_home_at_a_removed_site_is_given_up() {
    let mut world = World::running(network("a! x@us", "q=x"));
    world.edit(network("a!", ""));
    assert_eq!((&*world.state(), &*homes(&world)), ("a copying ax!", "q=x"));
    world.drain("x");
    assert_eq!((&*world.state(), &*homes(&world), &world.pending), ("a still a", "", &None));
}

#[test]
fn a_removed_site_that_is_not_heard_stays_only_if_it_may_hold_messages() {
    let mut world = World::running(network("a! till@shop x@us y@eu", ""));
    world.reports.retain(|name, _| name == "a" || name == "y");
    world.edit(network("a! y@eu", ""));
    assert_eq!(world.state(), "a still atill!y");
    assert!(world.blocked().1.contains("is not heard, and may hold messages"));

    let till = world.plan.brokers[1].id;
    for (asked, state) in [("y", "a still atill!y"), ("a", "a still ay")] {
        world.reports.get_mut(asked).unwrap().forgotten = vec![till];
        world.step();
        assert_eq!(world.state(), state);
    }
}

#[test]
fn a_broker_cannot_change_its_site() {
    let mut world = World::running(network("a! x@us", ""));
    let before = world.plan.clone();
    for edit in ["a! x@eu", "a! x"] {
        world.edit(network(edit, ""));
        let (reason, message) = world.blocked();
        assert_eq!((reason, &world.plan), ("EditHeld", &before));
        assert!(message.starts_with("broker x runs in site us, and cannot move to"), "{message}");
    }
}

#[test]
fn a_site_that_has_not_joined_holds_up_only_its_own_homes() {
    let mut world = World::running(network("a! b c", "q=b"));
    world.edit(network("a! b c x@us", "q=x"));
    assert!(world.pending.as_ref().unwrap().message.starts_with("waiting for site us to join"));

    world.edit(network("a! b x@us", "q=x r=b"));
    world.report("a", world.caught_up());
    ["a", "b"].into_iter().for_each(|name| world.finish(name));
    assert_eq!((&*homes(&world), &*world.state()), ("q=b r=b", "a copying abc!x"));
    world.drain("c");
    assert_eq!(world.state(), "a copying abx");

    world.start("x");
    world.step();
    ["a", "b"].into_iter().for_each(|name| world.report(name, world.caught_up()));
    assert_eq!(homes(&world), "q=x r=b");
}

#[test]
fn a_site_that_is_away_keeps_its_homes_and_lets_others_move() {
    let mut world = World::running(network("a! b x@us", "q=x"));
    world.plan.sites[0].member = 7;
    world.kill("x");
    world.edit(network("a! b x@us", "r=b"));
    world.report("a", world.caught_up());
    ["a", "b"].into_iter().for_each(|name| world.finish(name));
    assert_eq!((&*homes(&world), world.blocked().0), ("q=x r=b", "MoveBlocked"));
}

#[test]
fn a_site_that_is_away_keeps_no_hub_from_leaving() {
    let mut world = World::running(network("a h! x@us", ""));
    world.kill("x");
    world.edit(network("a! h! x@us", ""));
    assert_eq!(world.bridges(), "h-a x-h");
    world.edit(network("a! x@us", ""));
    world.drain("h");
    assert_eq!((&*world.state(), &*world.bridges()), ("a still ax", "x-a"));
}
