//! The health tracker and the planner together, on made-up brokers and a made-up clock.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use spanmq_api::internal::v1::{OpenStore, Plan};

use super::{
    decide,
    health::{HealthTracker, ends},
    sites_tests,
};
use crate::{
    manifest::Network,
    observed::{Observed, ReplicaReport, unreplicated},
    plan::named_links,
};

const STEP_MS: u64 = 100;
/// `b` is in transit between the home and `c`, unless it has to be gone round.
const TRIANGLE: &str = "ab bc ac9";

/// From links such as `"ab ac9"`, where the digit is a cost. The home is `a`.
fn network(links: &str) -> Network {
    let names: BTreeSet<char> = links.chars().filter(char::is_ascii_lowercase).collect();
    let brokers: Value = names.iter().map(|name| json!({"name": name})).collect();
    let link = |it: &str| json!({"from": it[..1], "to": it[1..2], "cost": it[2..].parse::<u32>().unwrap_or(1)});
    let links: Value = links.split(' ').map(link).collect();
    let spec = json!({"brokers": brokers, "links": links, "defaultHome": "a"});
    Network::check("default", "demo", &spec).unwrap()
}

struct World {
    network: Network,
    health: HealthTracker,
    observed: Observed,
    plan: Plan,
    now: Instant,
    /// Links that carry nothing, as in `"ab"`.
    cut: Vec<&'static str>,
    /// Brokers whose processes are gone.
    dead: &'static str,
    /// Brokers that do nothing, and are still attached.
    frozen: &'static str,
    /// Brokers that work, and are not attached.
    stray: &'static str,
    /// What the planner last saw. It is run only on news or at its own request, as in earnest.
    seen: String,
}

impl World {
    fn new(links: &str) -> Self {
        Self::of(network(links))
    }

    fn with_sites(brokers: &str, links: &str) -> Self {
        Self::of(sites_tests::checked(&sites_tests::spec(brokers, links)))
    }

    fn of(network: Network) -> Self {
        let (mut health, now) = (HealthTracker::default(), Instant::now());
        let observed = Observed::default();
        let plan =
            decide(&network, &health.history(&observed, None, now), |_, _| Default::default());
        let (cut, seen, [dead, frozen, stray]) = (Vec::new(), String::new(), [""; 3]);
        let mut world =
            Self { network, health, observed, plan: plan.0, now, cut, dead, frozen, stray, seen };
        assert_eq!(world.run(10), [""; 0]);
        world
    }

    fn restart_operator(&mut self) {
        (self.health, self.observed, self.seen) = Default::default();
    }

    fn report(&mut self) {
        let plan = &self.plan;
        self.observed.follow(Arc::new(plan.clone()));
        let is_stopped = |name: &str| self.dead.contains(name) || self.frozen.contains(name);
        let works = |a: &str, b: &str| {
            let (a, b) = ends(a, b);
            !is_stopped(&a) && !is_stopped(&b) && !self.cut.contains(&&*format!("{a}{b}"))
        };
        for broker in plan.brokers.iter().filter(|it| !self.frozen.contains(&it.name)) {
            if self.dead.contains(&broker.name) || self.stray.contains(&broker.name) {
                self.observed.detach(&broker.name, 0);
                continue;
            }
            let spares = if plan.sites.is_empty() { &[][..] } else { &plan.spares };
            let links = [&plan.bridges[..], &plan.avoided, spares].concat();
            let up = named_links(plan, &links).zip(&links).filter(|((a, b), _)| works(a, b));
            let ways = up.flat_map(|(_, it)| [(it.from, it.to), (it.to, it.from)]);
            let report = ReplicaReport {
                state: unreplicated(),
                epoch: plan.epoch,
                bridges_up: ways.filter(|way| way.0 == broker.id).map(|way| way.1).collect(),
                store: Some(OpenStore::default()),
                ..ReplicaReport::default()
            };
            self.observed.record(&broker.name, report);
        }
    }

    /// The bridges, and the avoided links after a `!`.
    fn wiring(&self) -> String {
        let list = |links, mark| {
            named_links(&self.plan, links).map(move |(from, to)| format!("{mark}{from}{to}"))
        };
        let all = list(&self.plan.bridges, "").chain(list(&self.plan.avoided, "!"));
        all.collect::<Vec<_>>().join(" ")
    }

    /// Each new wiring within this many seconds, after the millisecond at which it came.
    fn run(&mut self, seconds: u64) -> Vec<String> {
        let mut changes = Vec::new();
        for ms in (0..seconds * 1000).step_by(STEP_MS as usize) {
            self.report();
            let seen = format!("{:?} {:?}", self.observed.brokers, self.network.spec().links);
            let is_due = self.health.next_deadline().is_some_and(|at| at <= self.now);
            if std::mem::replace(&mut self.seen, seen) != self.seen || is_due {
                let before = self.wiring();
                let history = self.health.history(&self.observed, Some(&self.plan), self.now);
                self.plan = decide(&self.network, &history, |_, _| Default::default()).0;
                changes
                    .extend((self.wiring() != before).then(|| format!("{ms} {}", self.wiring())));
            }
            self.now += Duration::from_millis(STEP_MS);
        }
        changes
    }

    #[track_caller]
    fn stays(&mut self, seconds: u64) {
        assert_eq!(self.run(seconds), [""; 0]);
    }
}

#[test]
fn a_dead_link_is_replaced_and_returns_once_it_is_steady() {
    let mut world = World::new(TRIANGLE);
    world.cut = vec!["bc"];
    assert_eq!(world.run(60), ["1000 ab ac !bc"]);
    world.cut.clear();
    assert_eq!(world.run(60), ["5000 ab bc"]);
    assert_eq!(world.health.next_deadline(), None);
}

#[test]
fn a_flapping_link_is_left_out_for_longer_each_time() {
    let mut world = World::new(TRIANGLE);
    let mut flap = |up_seconds| {
        world.cut = vec!["bc"];
        let down = world.run(2);
        world.cut.clear();
        [down, world.run(up_seconds)].concat()
    };
    assert_eq!(flap(6), ["1000 ab ac !bc", "5000 ab bc"]);
    assert_eq!(flap(6), ["1000 ab ac !bc"]);
    assert_eq!(flap(21), ["20000 ab bc"]);
    assert_eq!(flap(30), ["1000 ab ac !bc"]);
    (0..40).for_each(|_| assert_eq!(flap(30), [""; 0]));
    assert_eq!(flap(1000), ["300000 ab bc"]);
    assert_eq!(flap(6), ["1000 ab ac !bc", "5000 ab bc"]);
}

#[test]
fn a_quick_restart_or_failover_moves_nothing() {
    let mut world = World::new(TRIANGLE);
    world.dead = "b";
    world.stays(2);
    (world.dead, world.cut) = ("", vec!["ab", "bc"]);
    world.stays(2);
    world.cut.clear();
    world.stays(60);
}

#[test]
fn a_broker_that_keeps_restarting_is_gone_round() {
    let mut world = World::new(TRIANGLE);
    world.cut = vec!["ab", "bc"];
    for dead in ["b", "", "b", "", "b", "", "b"] {
        world.dead = dead;
        world.run(1);
    }
    assert_eq!(world.wiring(), "ab ac !bc");
}

#[test]
fn a_dead_broker_is_gone_round_and_its_other_links_are_not_tried() {
    let mut world = World::new("ab bc bd bf2 be2 af ae cd5 ce9");
    world.dead = "b";
    assert_eq!(world.run(60), ["3000 ab ae af cd ce !bc !bd"]);
    world.dead = "";
    assert_eq!(world.run(60), ["5000 ab ae af bc bd"]);
}

#[test]
fn a_dead_leaf_changes_nothing_even_as_it_comes_back() {
    let mut world = World::new(TRIANGLE);
    let epoch = world.plan.epoch;
    world.dead = "c";
    world.stays(60);
    (world.dead, world.cut) = ("", vec!["bc"]);
    world.stays(2);
    world.cut.clear();
    world.stays(60);
    assert_eq!(world.plan.epoch, epoch);
}

#[test]
fn a_frozen_broker_is_in_no_path_once_it_has_ignored_a_plan() {
    let mut world = World::new("ab bc ad ce bd2 be3 de9");
    world.frozen = "b";
    let first = "1000 ad bd be ce !ab !bc";
    assert_eq!(world.run(60), [first, "2100 ad bd ce de !ab !bc"]);
}

#[test]
fn the_others_stay_together_when_the_home_is_cut_off() {
    let mut world = World::new("ab ac ad bc9 cd9");
    world.dead = "a";
    assert_eq!(world.run(60), ["3000 ab bc cd !ac !ad"]);
}

#[test]
fn a_standby_link_that_is_dead_too_is_passed_over() {
    let mut world = World::new("ab bc ad ac5 cd9");
    world.cut = vec!["bc", "ac"];
    assert_eq!(world.run(60), ["1000 ab ac ad !bc", "4100 ab ad cd !ac !bc"]);
    // Any link that works is better than none, steady or not.
    world.cut = vec!["ac", "cd"];
    assert_eq!(world.run(2), ["1000 ab ad bc !ac !cd"]);
}

#[test]
fn losing_the_operator_moves_nothing() {
    for (cut, dead) in [(vec![], ""), (vec!["bc"], ""), (vec![], "b")] {
        let mut world = World::new("ab bc ad ce bd2 be3 de9");
        (world.cut, world.dead) = (cut, dead);
        world.run(60);
        for stray in ["b", "bc", "ce", "abcde", ""] {
            world.stray = stray;
            world.stays(20);
        }
        world.restart_operator();
        for stray in ["abcde", "bcde", "bce", "c"] {
            world.stray = stray;
            world.stays(2);
        }
        world.stray = "";
        world.stays(60);
    }
}

#[test]
fn the_cheaper_tree_waits_for_a_broker_that_could_not_be_told() {
    let mut world = World::new(TRIANGLE);
    world.cut = vec!["bc"];
    world.run(2);
    (world.cut, world.stray) = (vec![], "c");
    world.stays(60);
    world.stray = "";
    assert_eq!(world.run(1), ["0 ab bc"]);
}

#[test]
fn a_broker_that_is_leaving_is_gone_round_and_one_that_holds_nothing_goes_once_it_is_dead() {
    let mut world = World::new(TRIANGLE);
    (world.network, world.dead) = (network("ac"), "b");
    assert_eq!(world.run(60), ["0 ab ac", "3000 ac"]);
}

#[test]
fn a_new_broker_has_time_to_start_and_is_used_as_soon_as_it_has() {
    let mut world = World::new("ac9");
    (world.network, world.dead) = (network(TRIANGLE), "b");
    assert_eq!(world.run(60), ["0 ab bc", "30100 ab ac !bc"]);
    world.dead = "";
    assert_eq!(world.run(1), ["0 ab bc"]);
}

#[test]
fn a_site_that_comes_and_goes_changes_no_plan() {
    let mut world = World::with_sites("a! b! x@us y@us z@shop", "");
    let before = world.plan.clone();
    for seconds in [2, 12, 60] {
        (world.cut, world.stray) = (vec!["ax", "ay", "bx", "by"], "xy");
        world.stays(seconds);
        // Its spares and its agent may be back before its bridge is.
        (world.cut, world.stray) = (vec!["ax"], "");
        world.stays(if seconds > 10 { 5 } else { 0 });
        world.cut.clear();
        world.stays(1);
    }
    assert_eq!(world.plan, before);
}

#[test]
fn a_site_is_away_only_if_nobody_hears_it() {
    let mut world = World::with_sites("a! x@us y@us", "x>a y>x");
    let absent = |world: &mut World| {
        world.stays(60);
        let history = world.health.history(&world.observed, Some(&world.plan), world.now);
        String::from_iter(history.assessment.absent)
    };
    world.stray = "xy";
    assert_eq!(absent(&mut world), "");
    world.cut = vec!["ax"];
    assert_eq!(absent(&mut world), "xy");
    world.cut.clear();
    assert_eq!(absent(&mut world), "");
}

#[test]
fn a_site_whose_bridge_stays_down_gets_another_and_goes_back() {
    let mut world = World::with_sites("a! x!@us z@shop", "x>a z>a z>x");
    world.cut = vec!["az"];
    assert_eq!(world.run(20), ["15000 xa zx !za"]);
    world.cut.clear();
    assert_eq!(world.run(20), ["5000 xa za"]);
}

#[test]
fn a_site_without_its_agent_holds_up_no_cheaper_tree() {
    let mut world = World::with_sites("a! b c z@shop", "a>b b>c a>c:9 z>a");
    (world.cut, world.stray) = (vec!["bc"], "z");
    assert_eq!(world.run(5).len(), 1);
    world.cut.clear();
    assert_eq!(world.run(10), ["5000 ab bc za"]);
}
