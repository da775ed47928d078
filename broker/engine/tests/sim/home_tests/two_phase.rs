//! Commits that acknowledge at several homes. Broker 1 coordinates them, since its tokens come first.

use spanmq_home::examination::Examination;

use super::{backup, world::*};

const INPUTS: [&str; 3] = ["queue:one", "queue:two", "queue:three"];
const OUT: &str = "queue:out";

/// Each input has one message at the broker of its number, and all three are received.
pub fn received() -> (World, Vec<Got>) {
    let at = |name, home| Rule { home: Some(home), ..rule(name) };
    let small = Rule { max_bytes: Some(1), ..rule("queue:small") };
    let mut world = World::new([at(INPUTS[1], 2), at(INPUTS[2], 3), small]);
    let mut got = Vec::new();
    for input in INPUTS {
        world.publish(input, &plain("job"));
        got.extend(world.receive(input, 1));
    }
    (world, got)
}

fn request(got: &[Got]) -> Call {
    let messages = vec![message(OUT, "result")];
    Call::Commit(CommitRequest {
        id: "c".into(),
        tokens: tokens(got),
        messages,
        ..Default::default()
    })
}

/// Carries one envelope or writes one group, at the first broker from this one on that has any.
pub fn step(world: &mut World, first: usize) -> bool {
    BROKERS.into_iter().cycle().skip(first).take(BROKERS.len()).any(|to| {
        world.flush(to);
        BROKERS.into_iter().any(|from| world.carry(from, to)) || world.read(to) || world.write(to)
    }) || BROKERS.into_iter().any(|to| BROKERS.into_iter().any(|from| world.carry(from, to)))
}

/// Runs a test with the commit stopped after each of its steps, in several orders of the brokers.
fn at_each_step(mut test: impl FnMut(World, &[Got], u64)) {
    for first in 0..BROKERS.len() {
        for steps in 0.. {
            let (mut world, got) = received();
            let call = world.begin(3, request(&got));
            if !(0..steps).all(|_| step(&mut world, first)) {
                assert!(steps > 12 && world.seen.replies[&call].is_ok(), "{steps} steps");
                break;
            }
            test(world, &got, call);
        }
    }
}

/// Whether the commit has happened. It fails if only a part has.
fn is_done(world: &mut World) -> bool {
    let stored = |name| Some(world.depth(name)).map_or(0, |(depth, inflight)| depth + inflight);
    match [INPUTS[0], INPUTS[1], INPUTS[2], OUT].map(stored) {
        [0, 0, 0, 1] => true,
        [1, 1, 1, 0] => false,
        counts => panic!("the inputs and the output have {counts:?}"),
    }
}

fn assert_nothing_is_open(world: &World) {
    assert!(!world.brokers.values().any(|it| it.home.has_open_commits()));
}

pub fn causes(world: &World, broker: u32) -> Vec<Cause> {
    let policy = Policy::new(&world.plan, broker);
    let mut exam = Examination::new(&policy, None, world.now);
    world.brokers[&broker].home.examine(&mut exam);
    exam.finish(std::iter::empty()).findings.iter().map(Finding::cause).collect()
}

/// Leaves broker 2 prepared and cut off from the coordinator, which has committed or will abort.
pub fn leave_in_doubt(world: &mut World, got: &[Got], is_committed: bool) {
    world.begin(1, request(got));
    while world.carry(1, 1) {}
    world.flush(1);
    assert!(world.carry(1, 2));
    while world.write(2) {}
    world.flush(2);
    if is_committed {
        while world.carry(2, 1) {}
    }
    world.cut(1, 2);
    world.pass(20_000);
    assert!(world.brokers[&2].home.has_open_commits());
}

#[test]
fn a_commit_acknowledges_at_three_homes_and_a_repeat_changes_nothing() {
    let (mut world, got) = received();
    let first = world.call(request(&got)).unwrap();
    assert!(is_done(&mut world));
    assert_eq!(world.call(request(&got)), Ok(first));
    assert_eq!(world.commit("another", &got, &[message(OUT, "again")]), Err(Reason::StaleToken));
    assert!(is_done(&mut world));
    assert_nothing_is_open(&world);
}

#[test]
fn a_refusal_at_any_home_leaves_the_other_tokens_good() {
    for stale in 0..3 {
        let (mut world, mut got) = received();
        let too_much = [message("queue:small", "too much")];
        assert_eq!(world.commit("full", &got, &too_much), Err(Reason::DestinationFull));
        let tokens = tokens(&got[stale..=stale]);
        world
            .call(Call::Nack(NackRequest { tokens, release: true, ..Default::default() }))
            .unwrap();
        assert_eq!(world.commit("stale", &got, &[message(OUT, "x")]), Err(Reason::StaleToken));
        world.pass(10_000);
        assert!(!is_done(&mut world));

        got[stale] = world.receive(INPUTS[stale], 1).remove(0);
        world.call(request(&got)).unwrap();
        assert!(is_done(&mut world));
    }
}

#[test]
fn a_crash_or_a_reset_at_each_step_leaves_all_or_nothing() {
    let faults: [fn(&mut World); 8] = [
        |it| it.crash(1),
        |it| it.crash(2),
        |it| it.crash(3),
        |it| BROKERS.into_iter().for_each(|id| it.crash(id)),
        |it| {
            BROKERS.into_iter().for_each(|id| it.broker(id).0.home.checkpoint());
            while BROKERS.into_iter().any(|id| it.write(id)) {}
            BROKERS.into_iter().for_each(|id| it.crash(id))
        },
        |it| [World::cut, World::join].into_iter().for_each(|change| change(it, 1, 2)),
        |it| [World::cut, World::join].into_iter().for_each(|change| change(it, 1, 3)),
        |it| {
            it.cut(1, 2);
            it.pass(20_000);
            it.join(1, 2)
        },
    ];
    let mut outcomes = [0; 2];
    for (fault, is_repeated) in faults.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        at_each_step(|mut world, got, call| {
            fault(&mut world);
            let repeat = is_repeated.then(|| world.begin(2, request(got)));
            world.pass(12_000);
            let is_done = is_done(&mut world);
            outcomes[usize::from(is_done)] += 1;
            assert!(is_done || !matches!(world.seen.replies.get(&call), Some(Ok(_))));
            if let Some(repeat) = repeat {
                assert!(is_done && world.seen.replies[&repeat].is_ok());
            }
            assert_nothing_is_open(&world);
            world.now += 1_900_000;
            world.pass(3_000);
            for input in INPUTS {
                assert_eq!(world.receive(input, 9).len(), usize::from(!is_done), "{input}");
            }
        });
    }
    assert!(outcomes.iter().all(|count| *count > 10), "{outcomes:?}");
}

#[test]
fn a_move_at_each_step_lets_the_commit_happen_once() {
    let moves: [fn(&mut HomeMap); 3] = [
        |homes| homes.default_home = 2,
        |homes| homes.rules[0].home = 1,
        |homes| homes.rules.iter_mut().for_each(|rule| rule.home = 5 - rule.home),
    ];
    for change in moves {
        for steps in 0..30 {
            let (mut world, got) = received();
            assert!(world.begin_move(change));
            world.replan();
            world.pass(500);
            let call = world.begin(3, request(&got));
            (0..steps).for_each(|_| _ = step(&mut world, steps % 3));
            assert!(world.advance_move());
            world.finish_move();
            world.pass(5_000);
            assert!(
                world.seen.replies[&call].is_ok() && is_done(&mut world),
                "after {steps} steps"
            );
            assert_nothing_is_open(&world);
        }
    }
}

#[test]
fn a_backup_at_each_step_has_all_of_a_commit_or_none() {
    let mut outcomes = [0; 2];
    for seals in [[1, 2, 3], [3, 2, 1]] {
        for steps in 0..24 {
            let (mut world, got) = received();
            let begin = |world: &mut World| {
                let begin = BROKERS.map(|id| {
                    let (broker, step) = (format!("b{id}"), BackUpStep::Begin.into());
                    let it =
                        BackUpRequest { broker, step, snapshot: "s".into(), ..Default::default() };
                    world.begin(id, Call::BackUp(it))
                });
                while !begin.iter().all(|call| world.seen.replies.contains_key(call)) {
                    world.now += u64::from(!step(world, 0));
                }
            };
            if steps == 0 {
                begin(&mut world);
            }
            let call = world.begin(3, request(&got));
            (0..steps).for_each(|_| _ = step(&mut world, steps % 3));
            begin(&mut world);
            for broker in seals {
                backup::tell(&mut world, broker, BackUpStep::Seal).unwrap();
                world.pass(200);
            }
            assert!(world.seen.replies[&call].is_ok());
            let mut restored = backup::restored(&mut world, &BROKERS, 64 << 20);
            outcomes[usize::from(is_done(&mut restored))] += 1;
        }
    }
    assert!(outcomes.iter().all(|count| *count > 1), "{outcomes:?}");
}

#[test]
fn a_backup_that_dies_before_its_seal_holds_commits_up_only_briefly() {
    let (mut world, got) = received();
    backup::tell(&mut world, 2, BackUpStep::Begin).unwrap();
    let call = world.begin(3, request(&got));
    world.pass(11_000);
    assert!(world.seen.replies[&call].is_ok());
    assert_eq!(backup::tell(&mut world, 2, BackUpStep::Seal), Err(Reason::NotFound));
}

#[test]
fn what_is_in_doubt_neither_comes_back_nor_expires_nor_is_passed() {
    let two = INPUTS[1];
    for is_committed in [false, true] {
        let mut world = World::new([Rule { home: Some(2), ..rule(two) }]);
        world.publish(INPUTS[0], &plain("job"));
        let first = with("k1", |it| (it.key, it.ttl) = ("k".into(), seconds(600)));
        world.publish(two, &[first]);
        let consumer = world.subscribe(2, Subscribe { key_window: 9, ..to(two, 9) });
        let got = [world.receive(INPUTS[0], 1), world.take(consumer)].concat();
        leave_in_doubt(&mut world, &got, is_committed);
        assert!(causes(&world, 2).contains(&Cause::CommitInDoubt));

        world.quit(consumer);
        world.publish(two, &plain("purged"));
        let (destination, durable) = (String::from(two), String::new());
        let purge = PurgeQueueRequest { destination, ..Default::default() };
        assert_eq!(world.call(Call::PurgeQueue(purge)), Ok(Reply::Affected(1)));
        let delete = DeleteQueueRequest { destination: two.into(), durable };
        assert_eq!(world.call(Call::DeleteQueue(delete)), Err(Reason::QueueInUse));
        world.publish(two, &keyed("k2 other"));
        assert_eq!(world.drain_queue(two), "other");
        let ack =
            world.begin(3, Call::Ack(AckRequest { tokens: tokens(&got[1..]), resent: false }));
        world.pass(15_000);
        let refusal = world.seen.replies[&ack].clone().unwrap_err();
        assert!(refusal.message().contains("in doubt, which b1 decides"), "{refusal}");

        world.crash(2);
        world.cut(1, 2);
        world.pass(5_000);
        world.now += 4_000_000;
        world.pass(5_000);
        assert_eq!((world.drain_queue(two), world.depth(two)), (String::new(), (1, 1)));

        world.join(1, 2);
        world.pass(5_000);
        assert_eq!(world.drain_queue(two), "k2");
        assert_eq!(world.drain_queue("queue:dlq.two"), if is_committed { "" } else { "k1" });
        assert_eq!(world.drain_queue(OUT), if is_committed { "result" } else { "" });
        assert_nothing_is_open(&world);
    }
}

#[test]
fn a_move_waits_for_a_commit_in_doubt_and_says_so() {
    let (mut world, got) = received();
    leave_in_doubt(&mut world, &got[..2], true);
    assert!(world.begin_move(|homes| homes.rules[0].home = 3));
    world.replan();
    world.pass(5_000);
    assert!(!world.advance_move());
    let departing = world.brokers[&2].home.holdings().unwrap().departing.remove(0);
    assert!(departing.obstacle.contains("commit in doubt"), "{departing:?}");
    world.join(1, 2);
    world.finish_move();
    assert_eq!(world.depth(INPUTS[1]), (0, 0));
}

#[test]
fn forgetting_the_coordinator_gives_back_what_is_in_doubt() {
    let (mut world, got) = received();
    leave_in_doubt(&mut world, &got[..2], true);
    world.plan.brokers[0].forgotten = true;
    world.give_plan(2);
    world.now += 1_900_000;
    assert_eq!(world.drain_queue(INPUTS[1]), "job");
}

impl World {
    fn drain_queue(&mut self, name: &str) -> String {
        let stream = self.subscribe(3, to(name, 9));
        self.pass(3_000);
        let got = self.drain(stream);
        self.quit(stream);
        bodies(&got)
    }
}
