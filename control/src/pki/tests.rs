//! Renewals and rotations, on a made-up clock.

use std::{
    collections::BTreeMap,
    fs,
    process::Command,
    time::{Duration, SystemTime},
};

use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, fingerprint};

use super::{authority::Authority, *};
use crate::observed::{Observed, ReplicaReport};

const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);
const BROKERS: [&str; 2] = ["a", "ca"];

/// The operator keeps nothing between reviews, so each is also a restart.
struct World {
    inventory: Inventory,
    /// What each broker has loaded.
    loaded: BTreeMap<&'static str, Files>,
    /// What a client trusts.
    client: String,
    request: &'static str,
    given: Option<Ca>,
    now: SystemTime,
}

impl World {
    fn new() -> Self {
        let (inventory, loaded, client) = Default::default();
        let mut world =
            Self { inventory, loaded, client, request: "", given: None, now: SystemTime::now() };
        world.settle();
        world.load(&BROKERS);
        world.client = world.bundle();
        world
    }

    fn update(&self) -> Result<Update, Error> {
        let brokers = BROKERS.map(|name| (name.into(), None)).into();
        let (network, request) = ("123/demo", self.request);
        let desired = DesiredCertificates {
            source: self.given.as_ref().map_or(Source::Own, Source::Given),
            network,
            brokers: &brokers,
            extra_names: &[],
            request,
            step_time: HOUR,
        };
        let planned = BROKERS.map(|name| PlannedBroker { name: name.into(), ..Default::default() });
        let mut observed = Observed::default();
        for (name, files) in &self.loaded {
            let credentials = fingerprint(&files[CERTIFICATE_FILE], &files[CA_FILE]);
            observed.record(name, ReplicaReport { credentials, ..ReplicaReport::default() });
        }
        let plan = Plan { brokers: planned.into(), ..Plan::default() };
        self.inventory.update(desired, Some(&plan), &observed, self.now)
    }

    fn settle(&mut self) -> Update {
        for _ in 0..4 {
            let update = self.update().unwrap();
            if update.writes.is_empty() {
                return update;
            }
            self.inventory.0.extend(update.writes);
        }
        panic!("it writes for ever");
    }

    fn bundle(&self) -> String {
        self.inventory.0[&Location::Bundle][CA_FILE].clone()
    }

    fn load(&mut self, brokers: &[&'static str]) {
        for broker in brokers {
            self.loaded
                .insert(broker, self.inventory.0[&Location::Broker(broker.to_string())].clone());
        }
    }

    fn trusts_all(&self, cas: &str) -> bool {
        self.loaded.values().all(|files| {
            let (certificate, key) = (files[CERTIFICATE_FILE].clone(), files[KEY_FILE].clone());
            PemPair { certificate, key }.is_valid(cas, &["demo-spanmq.123.svc".into()], self.now)
        })
    }

    fn is_connected(&self) -> bool {
        self.loaded.values().all(|files| self.trusts_all(&files[CA_FILE]))
            && self.trusts_all(&self.client)
    }

    fn operator_is_connected(&self) -> bool {
        let authority = Authority::read(&self.inventory.0[&Location::Authority]).unwrap().unwrap();
        let pair = authority.issue(&[], self.now).unwrap();
        self.trusts_all(&authority.bundle())
            && self.loaded.values().all(|files| pair.is_valid(&files[CA_FILE], &[], self.now))
    }

    /// Stops after each write. Broker `a` loads at once, and all others as late as they may.
    fn rotate(&mut self, check: impl Fn(&Self) -> bool) -> Vec<RotationStep> {
        let (before, mut steps) = (self.client.clone(), Vec::new());
        for _ in 0..100 {
            let Update { writes, step, wait, .. } = self.update().unwrap();
            steps.extend(step.filter(|step| steps.last() != Some(step)));
            match (writes.into_iter().next(), wait) {
                (Some((location, files)), _) => _ = self.inventory.0.insert(location, files),
                (None, Some(RotationWait::Replicas(_))) => self.load(&["ca"]),
                (None, Some(RotationWait::Clients { until })) => {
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

const STEPS: [RotationStep; 3] =
    [RotationStep::Trusting, RotationStep::Issuing, RotationStep::Dropping];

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
        let update = world.settle();
        let wait = RotationWait::Replicas(vec![("ca".into(), 0)]);
        assert_eq!((update.step, update.wait), (Some(step), Some(wait)));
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
    world.inventory.0.extend(world.update().unwrap().writes.into_iter().take(1));
    world.now += DAY * 30;
    assert_eq!(world.settle().step, Some(RotationStep::Trusting));
}

#[test]
fn twelve_years_pass_with_a_long_margin_and_few_writes() {
    let (mut world, mut rotations, mut renewals) = (World::new(), 0, 0);
    for _ in 0..12 * 12 {
        world.now += DAY * 30;
        let update = world.update().unwrap();
        if update.step.is_some() {
            world.rotate(World::is_connected);
            rotations += 1;
        }
        renewals += usize::from(!update.writes.is_empty());
        world.settle();
        world.load(&BROKERS);
        assert!(world.inventory.first_expiry() >= Some(world.now + DAY * 270));
    }
    assert!(rotations == 3 && renewals <= 4 * 12, "{rotations}, {renewals}");
}

#[test]
fn a_ca_that_ran_out_while_the_operator_was_away_is_replaced_at_once() {
    let mut world = World::new();
    world.now += DAY * 3650;
    assert_eq!(world.settle().step, Some(RotationStep::Issuing));
    world.load(&BROKERS);
    assert!(world.operator_is_connected());
}

#[test]
fn a_lost_or_damaged_ca_is_rotated_away_from_with_the_brokers_connected() {
    for damaged in [None, Some("ca.key"), Some("state.json")] {
        let mut world = World::new();
        let mut files = world.inventory.0.remove(&Location::Authority).unwrap();
        if let Some(name) = damaged {
            files.insert(name.into(), "junk".into());
            world.inventory.0.insert(Location::Authority, files);
        }
        assert_eq!(world.rotate(World::is_connected), STEPS);
    }
}

#[test]
fn only_what_is_missing_or_wrong_is_written_again() {
    let mut world = World::new();
    let [a, ca] = BROKERS.map(|name| Location::Broker(name.into()));
    world.inventory.0.remove(&Location::Bundle);
    world.inventory.0.insert(a.clone(), world.inventory.0[&ca].clone());
    let locations: Vec<_> = world.update().unwrap().writes.into_iter().map(|it| it.0).collect();
    assert_eq!(locations, [Location::Bundle, a]);
}

#[test]
fn the_state_of_format_1_is_read_and_a_newer_one_left_alone() {
    let mut world = World::new();
    let mut with_state = |state: &str| {
        let files = world.inventory.0.get_mut(&Location::Authority).unwrap();
        files.insert("state.json".into(), state.into());
        world.update().map(|update| (update.step, update.writes.len()))
    };
    let first = with_state(r#"{"format":1,"step":"Dropping","handedOut":4000000000,"request":7}"#);
    assert_eq!(first.unwrap(), (Some(RotationStep::Dropping), 0));
    assert!(matches!(with_state(r#"{"format":3,"step":"Other"}"#), Err(Error::Newer)));
}

/// A CA as `openssl` makes it, signed by `parent` if there is one. `form` rewrites its key.
fn users_ca(key: &str, form: &str, parent: Option<&PemPair>) -> PemPair {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let mut request = format!(
        "req -x509 -nodes -days 90 -subj /O=Shop/CN={} -keyout k -out c -newkey {key}",
        parent.is_some()
    );
    if let Some(PemPair { certificate, key }) = parent {
        fs::write(path("p"), [&**certificate, key].concat()).unwrap();
        request += " -CA p -addext basicConstraints=critical,CA:TRUE";
    }
    for arguments in [request, format!("{form} -in k -out key")] {
        let ran = Command::new("openssl")
            .args(arguments.split(' '))
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(ran.status.success(), "{ran:?}");
    }
    let [certificate, key] = ["c", "key"].map(|name| fs::read_to_string(path(name)).unwrap());
    PemPair { certificate: certificate + parent.map_or("", |it| &it.certificate), key }
}

#[test]
fn a_network_rotates_to_each_kind_of_ca_that_a_user_may_give_and_back_to_its_own() {
    let rsa = users_ca("rsa:2048", "rsa -traditional", None);
    let windows = |text: &str| format!("Bag Attributes\r\n{}", text.replace('\n', "\r\n"));
    let edwards = users_ca("ed25519", "pkey", None);
    let given = [
        users_ca("ec -pkeyopt ec_paramgen_curve:P-384", "ec", Some(&rsa)),
        PemPair { certificate: windows(&edwards.certificate), key: windows(&edwards.key) },
        rsa,
    ];
    let mut world = World::new();
    for pair in given.into_iter().map(Some).chain([None]) {
        world.given = pair.map(|pair| Ca::from_pair(pair).unwrap());
        assert_eq!(world.rotate(|it| it.is_connected() && it.operator_is_connected()), STEPS);
        assert!(world.given.as_ref().is_none_or(|ca| world.bundle() == ca.certificate()));
        // A short life is no reason to replace it.
        assert!(world.settle().step.is_none());
    }
}

#[test]
fn a_certificate_that_is_no_ca_is_refused() {
    let leaf = Ca::new(SystemTime::now(), DAY).unwrap().issue(&[], SystemTime::now(), DAY).unwrap();
    assert!(matches!(Ca::from_pair(leaf), Err(Error::NoCa)));
}
