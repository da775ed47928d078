//! Moves and removals, step by step.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use spanmq_api::internal::v1::{
    Departing, Holdings, HomeMap, OpenStore, Plan, QueueCreated, Stranded,
};

use super::{Addresses, History, PendingChange, decide, history::Assessment};
use crate::{
    manifest::Network,
    observed::{Observed, ReplicaReport},
    plan::{broker_name, named_links},
};

pub(super) struct World {
    network: Network,
    pub plan: Plan,
    pub pending: Option<PendingChange>,
    pub reports: BTreeMap<String, ReplicaReport>,
    dead: Vec<&'static str>,
}

/// From links such as `"a-b b-c"`.
pub(super) fn network(links: &str, more: Value) -> Network {
    let pairs: Vec<_> = links.split(' ').filter_map(|link| link.split_once('-')).collect();
    let mut names: Vec<_> = links.split([' ', '-']).collect();
    names.sort_unstable();
    names.dedup();
    let mut spec = json!({
        "brokers": Vec::from_iter(names.iter().map(|name| json!({"name": name}))),
        "links": Vec::from_iter(pairs.iter().map(|(from, to)| json!({"from": from, "to": to}))),
    });
    more.as_object().unwrap().iter().for_each(|(key, value)| spec[key] = value.clone());
    Network::check("default", "test", &spec).unwrap()
}

fn homed(links: &str, home: &str) -> Network {
    network(links, json!({"defaultHome": home}))
}

impl World {
    pub fn running(network: Network) -> Self {
        let (plan, pending, reports, dead) = Default::default();
        let mut world = Self { network, plan, pending, reports, dead };
        world.step();
        world.network.clone().broker_names().for_each(|name| world.start(name));
        world.step();
        world
    }

    pub fn start(&mut self, name: &str) {
        let store = Some(OpenStore { id: 7, opening: 1, committed: 9, ..OpenStore::default() });
        self.dead.retain(|it| *it != name);
        self.reports.insert(name.into(), ReplicaReport { store, ..ReplicaReport::default() });
    }

    pub fn kill(&mut self, name: &'static str) {
        self.reports.remove(name);
        self.dead.push(name);
    }

    pub fn edit(&mut self, network: Network) {
        self.network = network;
        self.step();
    }

    /// Plans until the plan stands, and checks that it does so soon.
    pub fn step(&mut self) {
        for _ in 0..4 {
            let absent = self.dead.iter().map(|name| name.to_string()).collect();
            let history = History {
                saved: Some(&self.plan).filter(|plan| plan.epoch > 0),
                reports: Some(&self.reports),
                assessment: Assessment { absent, ..Assessment::default() },
                ..History::default()
            };
            let (plan, pending) = decide(&self.network, &history, |_, _| Addresses::default());
            self.pending = pending;
            if std::mem::replace(&mut self.plan, plan) == self.plan {
                return;
            }
        }
        panic!("the plan never stands");
    }

    pub fn report(&mut self, name: &str, holdings: Holdings) {
        let report = self.reports.get_mut(name).unwrap();
        (report.epoch, report.holdings) = (self.plan.epoch, Some(holdings));
        self.step();
    }

    pub fn caught_up(&self) -> Holdings {
        let change = self.plan.moving.as_ref().unwrap();
        let departing = change.handovers.iter().map(|it| Departing {
            generation: change.generation,
            target: it.target,
            caught_up: true,
            ..Departing::default()
        });
        Holdings { departing: departing.collect(), ..Holdings::default() }
    }

    pub fn finish(&mut self, name: &str) {
        self.report(name, Holdings { finished: self.plan.homes_generation, ..Holdings::default() });
    }

    pub fn drain(&mut self, name: &str) {
        self.report(name, Holdings { drained: true, ..Holdings::default() });
    }

    /// The default home, the move, and each broker with `?` if it is leaving and `!` if closing.
    pub fn state(&self) -> String {
        let plan = &self.plan;
        let phase = match &plan.moving {
            None => "still",
            Some(change) if change.generation > plan.homes_generation => "copying",
            Some(_) => "switching",
        };
        let marks = |leaving, closing| {
            if closing {
                "!"
            } else if leaving {
                "?"
            } else {
                ""
            }
        };
        let brokers = plan.brokers.iter().map(|it| it.name.clone() + marks(it.leaving, it.closing));
        format!(
            "{} {phase} {}",
            broker_name(plan, plan.default_home).unwrap(),
            String::from_iter(brokers)
        )
    }

    pub fn bridges(&self) -> String {
        let links =
            named_links(&self.plan, &self.plan.bridges).map(|(from, to)| format!("{from}-{to}"));
        Vec::from_iter(links).join(" ")
    }

    pub fn blocked(&self) -> (&str, &str) {
        let pending = self.pending.as_ref().filter(|pending| pending.is_blocked).unwrap();
        (pending.reason, &pending.message)
    }
}

#[test]
fn a_home_changes_once_its_copy_has_caught_up_and_other_settings_at_once() {
    let mut world = World::running(homed("a-b", "a"));
    let rules = json!([{"match": "queue:x", "home": "b", "maxDeliveries": 3}]);
    world.edit(network("a-b", json!({"destinations": rules})));
    assert_eq!(world.state(), "a copying ab");
    assert_eq!(
        (HomeMap::of(&world.plan).rules.len(), world.plan.rules[0].max_deliveries),
        (0, Some(3))
    );
    world.report("a", world.caught_up());
    assert_eq!((world.state(), HomeMap::of(&world.plan).rules.len()), ("a switching ab".into(), 1));
    world.finish("a");
    assert_eq!(world.state(), "a switching ab");
    world.finish("b");
    assert_eq!((world.state(), world.pending), ("a still ab".into(), None));
}

#[test]
fn a_copy_can_be_called_off_and_a_switch_cannot() {
    let mut world = World::running(homed("a-b b-c", "a"));
    world.edit(homed("a-b b-c", "b"));
    let of_the_first = world.caught_up();
    world.edit(homed("a-b b-c", "a"));
    assert_eq!(world.state(), "a still abc");
    world.edit(homed("a-b b-c", "b"));
    world.report("a", of_the_first);
    assert_eq!(world.state(), "a copying abc");

    world.report("a", world.caught_up());
    world.edit(homed("a-b b-c", "c"));
    assert_eq!(world.state(), "b switching abc");
    ["a", "b"].into_iter().for_each(|name| world.finish(name));
    assert_eq!(world.state(), "b copying abc");
}

#[test]
fn a_renamed_hub_joins_the_others_until_its_successor_runs_and_goes_last() {
    let mut world = World::running(homed("a-b c-b", "b"));
    world.edit(homed("a-x c-x", "x"));
    assert_eq!((world.state(), world.bridges()), ("b copying ab?cx".into(), "a-b a-x c-b".into()));
    world.start("x");
    world.step();
    assert_eq!(world.bridges(), "a-b a-x c-x");
    world.report("b", world.caught_up());
    world.drain("b");
    assert_eq!(world.state(), "x switching ab?cx");
    ["b", "x"].into_iter().for_each(|name| world.finish(name));
    assert_eq!(world.state(), "x still ab!cx");
    world.drain("b");
    assert_eq!((world.state(), world.pending), ("x still acx".into(), None));
}

#[test]
fn a_broker_whose_every_neighbour_goes_too_is_still_linked() {
    let mut world = World::running(homed("a", "a"));
    world.edit(homed("x-y", "y"));
    assert_eq!(world.bridges(), "a-y x-y");
}

#[test]
fn a_dead_broker_blocks_its_removal_only_if_it_may_hold_messages() {
    let mut world = World::running(homed("a-b a-c", "b"));
    ["b", "c"].into_iter().for_each(|name| world.kill(name));
    world.edit(homed("a", "a"));
    assert_eq!(world.state(), "b copying ab?");
    let (reason, message) = world.blocked();
    assert!(reason == "RemovalBlocked" && message.contains("`spanmq forget b`"), "{message}");

    world.reports.get_mut("a").unwrap().forgotten = vec![1, 2];
    world.step();
    assert_eq!((world.state(), world.pending), ("a still a".into(), None));
}

#[test]
fn the_annotation_gives_up_only_on_a_broker_that_is_leaving() {
    let mut world = World::running(homed("a-b", "a"));
    world.kill("a");
    world.edit(homed("a-b", "b").abandoning(Some("x, a")));
    assert_eq!((world.state().as_str(), world.blocked().0), ("a copying ab", "MoveBlocked"));
    world.edit(homed("b", "b").abandoning(Some("x, a")));
    assert_eq!(world.state(), "b still b");
}

#[test]
fn a_former_home_is_never_taken_for_empty() {
    let mut world = World::running(homed("a-b", "a"));
    world.edit(homed("a-b", "b"));
    world.report("a", world.caught_up());
    ["a", "b"].into_iter().for_each(|name| world.finish(name));
    world.kill("a");
    world.edit(homed("b", "b"));
    assert_eq!(world.blocked().0, "RemovalBlocked");
}

#[test]
fn a_subscription_that_would_span_two_homes_holds_the_move() {
    let mut world = World::running(homed("a-b", "a"));
    world.edit(homed("a-b", "b"));
    let durable = QueueCreated {
        role: 1,
        pattern: "topic:>".into(),
        durable: "d".into(),
        ..Default::default()
    };
    let spanning = Some(Stranded { examples: vec![durable], count: 1 });
    world.report("a", Holdings { spanning, ..world.caught_up() });
    assert_eq!(world.state(), "a copying ab");
    assert!(world.blocked().1.contains("spread the durable subscription \"d\" to topic:> over"));
}

#[test]
fn an_outbox_stays_until_it_has_drained_under_the_plan_that_closes_it() {
    let brokers = json!([{"name": "a"}, {"name": "b", "storeAndForward": {"enabled": true}}]);
    let mut world = World::running(network("a-b", json!({"brokers": brokers})));
    world.drain("b");
    world.edit(network("a-b", json!({})));
    assert_eq!(world.state(), "a still ab!");
    assert!(world.plan.brokers[1].store_and_forward.is_some());
    world.drain("b");
    assert_eq!(
        (world.state(), world.plan.brokers[1].store_and_forward),
        ("a still ab".into(), None)
    );
}

#[test]
fn stranded_messages_are_a_fault() {
    let mut world = World::running(homed("a-b", "a"));
    let examples = vec![QueueCreated { pattern: "queue:q".into(), ..QueueCreated::default() }];
    world.report(
        "b",
        Holdings { stranded: Some(Stranded { examples, count: 3 }), ..Default::default() },
    );
    let observed = Observed { brokers: world.reports, ..Observed::default() };
    let [fault] = &observed.faults(&world.plan)[..] else { panic!() };
    assert!(fault.message.starts_with("broker b holds queue:q and 2 more"), "{fault:?}");
}

#[test]
fn an_edit_waits_if_the_brokers_that_are_leaving_would_take_the_plan_past_its_limit() {
    let chain = |prefix| Vec::from_iter((1..130).map(|n| format!("{prefix}{}-{prefix}{n}", n - 1)));
    let mut world = World::running(homed(&chain("a").join(" "), "a0"));
    let before = world.plan.clone();
    world.edit(homed(&chain("b").join(" "), "b0"));
    assert!(world.blocked().1.contains("over 256 brokers"));
    assert_eq!(world.plan, before);
}
