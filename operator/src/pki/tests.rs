use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, fingerprint};

use super::{authority::Authority, *};
use crate::observed::{Attached, Observed};

const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);
const BROKERS: [&str; 2] = ["a", "ca"];

/// The operator keeps nothing between reviews, so each is also a restart.
struct World {
    stock: Stock,
    /// What each broker has loaded.
    loaded: BTreeMap<&'static str, Files>,
    /// What a client trusts.
    client: String,
    request: &'static str,
    now: SystemTime,
}

impl World {
    fn new() -> Self {
        let (stock, loaded, client) = Default::default();
        let mut world = Self { stock, loaded, client, request: "", now: SystemTime::now() };
        world.settle();
        world.load(&BROKERS);
        world.client = world.bundle();
        world
    }

    fn review(&self) -> Result<Review, Error> {
        let brokers = BTreeSet::from(BROKERS.map(String::from));
        let (network, request) = ("123/demo", self.request);
        let wish = Wish { network, brokers: &brokers, more_names: &[], request, step_time: HOUR };
        let planned = BROKERS.map(|name| PlannedBroker { name: name.into(), ..Default::default() });
        let mut observed = Observed::default();
        for (name, files) in &self.loaded {
            let credentials = fingerprint(&files[CERTIFICATE_FILE], &files[CA_FILE]);
            observed.record(name, Attached { credentials, ..Attached::default() });
        }
        let plan = Plan { brokers: planned.into(), ..Plan::default() };
        self.stock.review(wish, Some(&plan), &observed, self.now)
    }

    fn settle(&mut self) -> Review {
        for _ in 0..4 {
            let review = self.review().unwrap();
            if review.writes.is_empty() {
                return review;
            }
            self.stock.0.extend(review.writes);
        }
        panic!("it writes for ever");
    }

    fn bundle(&self) -> String {
        self.stock.0[&Place::Bundle][CA_FILE].clone()
    }

    fn load(&mut self, brokers: &[&'static str]) {
        for broker in brokers {
            self.loaded.insert(broker, self.stock.0[&Place::Broker(broker.to_string())].clone());
        }
    }

    fn trusts_all(&self, cas: &str) -> bool {
        self.loaded.values().all(|files| {
            let (certificate, key) = (files[CERTIFICATE_FILE].clone(), files[KEY_FILE].clone());
            Pair { certificate, key }.is_valid(cas, &["demo-spanmq.123.svc".into()], self.now)
        })
    }

    fn is_connected(&self) -> bool {
        self.loaded.values().all(|files| self.trusts_all(&files[CA_FILE]))
            && self.trusts_all(&self.client)
    }

    fn operator_is_connected(&self) -> bool {
        let authority = Authority::read(&self.stock.0[&Place::Authority]).unwrap().unwrap();
        let pair = authority.issue(&[], self.now).unwrap();
        self.trusts_all(&authority.bundle())
            && self.loaded.values().all(|files| pair.is_valid(&files[CA_FILE], &[], self.now))
    }

    /// Stops after each write. Broker `a` loads at once, and all others as late as they may.
    fn rotate(&mut self, check: impl Fn(&Self) -> bool) -> Vec<Step> {
        let (before, mut steps) = (self.client.clone(), Vec::new());
        for _ in 0..100 {
            let Review { writes, step, wait, .. } = self.review().unwrap();
            steps.extend(step.filter(|step| steps.last() != Some(step)));
            match (writes.into_iter().next(), wait) {
                (Some((place, files)), _) => _ = self.stock.0.insert(place, files),
                (None, Some(Wait::Replicas(_))) => self.load(&["ca"]),
                (None, Some(Wait::Clients { until })) => {
                    (self.now, self.client) = (until, self.bundle());
                }
                (None, None) => {
                    assert!(!self.client.contains(&before) && !self.trusts_all(&before));
                    return steps;
                }
            }
            self.load(&["a"]);
            assert!(check(self), "cut off in {step:?}");
        }
        panic!("the rotation does not end");
    }
}

const STEPS: [Step; 3] = [Step::Trusting, Step::Issuing, Step::Dropping];

#[test]
fn a_rotation_cuts_nobody_off_wherever_the_operator_is_killed() {
    let mut world = World::new();
    world.request = "now";
    assert_eq!(world.rotate(|it| it.is_connected() && it.operator_is_connected()), STEPS);
    world.request = "";
    assert_eq!(world.settle().step, None);
}

#[test]
fn a_step_waits_for_each_replica_but_not_for_ever() {
    let mut world = World::new();
    world.request = "now";
    for step in STEPS {
        world.settle();
        world.load(&["a"]);
        world.now += DAY;
        let review = world.settle();
        let wait = Wait::Replicas(vec![("ca".into(), 0)]);
        assert_eq!((review.step, review.wait), (Some(step), Some(wait)));
        world.now += HOUR;
    }
    assert_eq!(world.settle().step, None);
    world.load(&BROKERS);
    assert!(world.operator_is_connected());
}

#[test]
fn a_step_is_timed_from_when_all_its_files_were_written() {
    let mut world = World::new();
    world.request = "now";
    world.stock.0.extend(world.review().unwrap().writes.into_iter().take(1));
    world.now += DAY * 30;
    assert_eq!(world.settle().step, Some(Step::Trusting));
}

#[test]
fn twelve_years_pass_with_a_long_margin_and_few_writes() {
    let (mut world, mut rotations, mut renewals) = (World::new(), 0, 0);
    for _ in 0..12 * 12 {
        world.now += DAY * 30;
        let review = world.review().unwrap();
        if review.step.is_some() {
            world.rotate(World::is_connected);
            rotations += 1;
        }
        renewals += usize::from(!review.writes.is_empty());
        world.settle();
        world.load(&BROKERS);
        assert!(world.stock.first_expiry() >= Some(world.now + DAY * 270));
    }
    assert!(rotations == 3 && renewals <= 4 * 12, "{rotations}, {renewals}");
}

#[test]
fn a_ca_that_ran_out_while_the_operator_was_away_is_replaced_at_once() {
    let mut world = World::new();
    world.now += DAY * 3650;
    assert_eq!(world.settle().step, Some(Step::Issuing));
    world.load(&BROKERS);
    assert!(world.operator_is_connected());
}

#[test]
fn a_lost_or_damaged_ca_is_rotated_away_from_with_the_brokers_connected() {
    for damaged in [None, Some("ca.key"), Some("state.json")] {
        let mut world = World::new();
        let mut files = world.stock.0.remove(&Place::Authority).unwrap();
        if let Some(name) = damaged {
            files.insert(name.into(), "junk".into());
            world.stock.0.insert(Place::Authority, files);
        }
        assert_eq!(world.rotate(World::is_connected), STEPS);
    }
}

#[test]
fn only_what_is_missing_or_wrong_is_written_again() {
    let mut world = World::new();
    let [a, ca] = BROKERS.map(|name| Place::Broker(name.into()));
    world.stock.0.remove(&Place::Bundle);
    world.stock.0.insert(a.clone(), world.stock.0[&ca].clone());
    let places: Vec<_> = world.review().unwrap().writes.into_iter().map(|it| it.0).collect();
    assert_eq!(places, [Place::Bundle, a]);
}

#[test]
fn the_state_of_format_1_is_read_and_a_newer_one_left_alone() {
    let mut world = World::new();
    let mut with_state = |state: &str| {
        let files = world.stock.0.get_mut(&Place::Authority).unwrap();
        files.insert("state.json".into(), state.into());
        world.review().map(|review| (review.step, review.writes.len()))
    };
    let first = with_state(r#"{"format":1,"step":"Dropping","handedOut":4000000000,"request":7}"#);
    assert_eq!(first.unwrap(), (Some(Step::Dropping), 0));
    assert!(matches!(with_state(r#"{"format":2,"step":"Other"}"#), Err(Error::Newer)));
}
