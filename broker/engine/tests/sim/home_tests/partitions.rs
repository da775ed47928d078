//! A partitioned queue at its homes: commits, exclusive consumers, limits and the seal.

use spanmq_api::internal::v1::SetPaused;

use super::world::*;

const Q: &str = "queue:q";

/// Partition `n` is at broker `n + 1`.
fn world(more: Rule) -> World {
    let mut world = World::new([more]);
    mover::partition(&mut world.plan, Q, 3, &BROKERS);
    // A policy takes no other homes without a move, so the brokers start again.
    for id in BROKERS {
        world.crash(id);
    }
    world.run();
    world
}

/// Each has its first letter as its key.
fn messages(words: &str) -> Vec<Message> {
    let with_key =
        |(properties, body): Sent| Message { options: properties.options, ..message(Q, &body) };
    keyed(words).into_iter().map(with_key).collect()
}

const ALL: &str = "a b c d e f g h i j k l";

fn depths(world: &mut World) -> Vec<u64> {
    world.list(Q).queues.remove(0).partitions.iter().map(|it| it.depth).collect()
}

fn begin_commit(world: &mut World, broker: u32, id: &str, words: &str) -> u64 {
    let request = CommitRequest { id: id.into(), messages: messages(words), ..Default::default() };
    let call = world.begin(broker, Call::Commit(request));
    world.run();
    call
}

#[test]
fn a_commit_is_answered_only_once_every_partition_has_its_messages() {
    let mut world = world(rule(Q));
    world.commit("one", &[], &messages("a")).unwrap();
    let decider = depths(&mut world).iter().position(|depth| *depth == 1).unwrap() as u32 + 1;
    world.cut(decider, decider % 3 + 1);
    let calls = ["first try", "repeat"].map(|_| begin_commit(&mut world, decider, "all", ALL));
    assert!(calls.iter().all(|call| !world.seen.replies.contains_key(call)));
    world.join(decider, decider % 3 + 1);
    world.run();
    assert!(calls.iter().all(|call| world.seen.replies[call].is_ok()));
    assert_eq!(world.depth(Q), (13, 0));
}

#[test]
fn a_commit_says_which_of_its_messages_were_duplicates_and_they_keep_their_ids() {
    let mut world = world(rule(Q));
    let mut all = messages(&format!("{ALL} {ALL}"));
    for message in &mut all {
        message.options.as_mut().unwrap().idempotency_key =
            String::from_utf8_lossy(&message.body).into();
    }
    let Ok(Reply::Committed(response)) = world.commit("c", &[], &all) else { panic!() };
    assert_eq!(response.duplicates, [[false; 12], [true; 12]].concat());
    let mut got = world.receive(Q, 100);
    got.sort_by(|a, b| a.body.cmp(&b.body));
    assert!(got.iter().map(|it| &it.id).eq(&response.ids[..12]));
}

#[test]
fn all_partitions_choose_the_same_exclusive_consumer() {
    let mut world = world(rule(Q));
    let streams = [3, 1].map(|broker| {
        world.now += 1;
        world.open(broker, Subscribe { exclusive: true, ..to(Q, 100) })
    });
    // The later one reaches every home first.
    for _ in 0..10 {
        for home in BROKERS {
            while world.carry(1, home) {}
            world.flush(home);
            world.write(home);
            while world.carry(home, 1) {}
        }
    }
    world.run();
    world.commit("c", &[], &messages(ALL)).unwrap();
    assert_eq!(streams.map(|stream| world.drain(stream).len()), [12, 0]);
    world.quit(streams[0]);
    world.commit("d", &[], &messages(ALL)).unwrap();
    assert_eq!(world.drain(streams[1]).len(), 12);
}

#[test]
fn each_partition_has_its_share_of_the_size_limit() {
    let mut world = world(Rule { max_bytes: Some(3_000), ..rule(Q) });
    let large = format!("a{}", "x".repeat(600));
    world.commit("fits", &[], &messages(&large)).unwrap();
    assert_eq!(world.commit("too much", &[], &messages(&large)), Err(Reason::DestinationFull));
    let queue = world.list(Q).queues.remove(0);
    assert_eq!((queue.max_bytes, queue.partitions[0].max_bytes), (Some(3_000), Some(1_000)));
}

#[test]
fn a_seal_holds_through_a_restart_with_an_older_plan_and_its_dead_letters_find_their_partition() {
    let mut world = world(Rule { dead_letter: Some(Q.into()), ..rule("queue:source") });
    world.publish("queue:source", &keyed(ALL));
    let (got, older) = (world.receive("queue:source", 100), world.plan.clone());
    mover::begin_recount(&mut world.plan, Q, 2);
    world.replan();
    world.pass(200);
    let sealing = std::mem::replace(&mut world.plan, older);
    BROKERS.into_iter().skip(1).for_each(|id| world.crash(id));
    world.plan = sealing;
    let calls = Vec::from_iter(ALL.split(' ').map(|word| begin_commit(&mut world, 3, word, word)));
    world
        .call(Call::Nack(NackRequest { tokens: tokens(&got), reject: true, ..Default::default() }))
        .unwrap();
    assert!(calls.iter().all(|call| !world.seen.replies.contains_key(call)));
    assert_eq!(world.depth(Q), (0, 0));

    world.finish_move();
    world.pass(200);
    assert_eq!((depths(&mut world).len(), world.depth(Q)), (2, (24, 0)));
    assert_eq!(world.list("").outboxes, []);
}

/// Runs brokers 1 and 3 alone. The channels to broker 2 stay open, as just after it has died.
fn run_without_2(world: &mut World) {
    for _ in 0..20 {
        for to in [1, 3] {
            while world.carry(1, to) || world.carry(3, to) {}
            world.flush(to);
            world.read(to);
            world.write(to);
        }
    }
}

#[test]
fn a_change_begins_only_once_every_home_has_answered() {
    let purge = PurgeQueueRequest { destination: Q.into(), ..Default::default() };
    let delete = DeleteQueueRequest { destination: Q.into(), ..Default::default() };
    let pause = SetPaused { destination: Q.into(), is_paused: true, ..Default::default() };
    for call in [Call::PurgeQueue(purge), Call::DeleteQueue(delete), Call::SetPaused(pause)] {
        for is_noticed in [false, true] {
            let mut world = world(rule(Q));
            world.commit("c", &[], &messages(ALL)).unwrap();
            let id = world.begin(3, call.clone());
            run_without_2(&mut world);
            if is_noticed {
                world.cut(2, 3);
            }
            world.now += 60_000;
            run_without_2(&mut world);
            let error = world.seen.replies.remove(&id).unwrap().unwrap_err();
            assert_eq!(error.reason(), Reason::Unavailable, "{error}");
            assert!(error.message().contains("broker b2"), "{error}");

            world.join(2, 3);
            world.run();
            let queue = world.list(Q).queues.remove(0);
            assert_eq!((queue.depth, queue.paused), (12, false));
            world.call(call.clone()).unwrap();
        }
    }
}

#[test]
fn a_share_does_not_pass_the_one_before_it_that_was_lost_or_dropped() {
    for is_dropped in [false, true] {
        let mut world = world(rule(Q));
        let send = |world: &mut World, (word, number, follows): (&str, u64, u64)| {
            let share = append("queue:q?partition=0/3", 9, number, &plain(word), world.now);
            let share = Append { floor: 1, follows, pinned: false, ..share };
            world.send(2, 1, Body::Append(share)).pop().unwrap()
        };
        // The numbers between these went to other partitions.
        let [first, second, third] = [("first", 1, 0), ("second", 3, 2), ("third", 7, 4)];
        assert_eq!(send(&mut world, first).next_sequence, 2);
        if is_dropped {
            // A home takes nothing while it is sealed for a change of count.
            mover::begin_recount(&mut world.plan, Q, 2);
            world.replan();
            world.pass(200);
            assert!(send(&mut world, second).retry);
            (world.plan.moving, world.plan.epoch) = (None, world.plan.epoch + 1);
            world.replan();
            world.pass(200);
        }
        let early = send(&mut world, third);
        let refusal = early.refusal.map(|it| Error::from(it).reason());
        let expected = (is_dropped, (!is_dropped).then_some(Reason::OutOfSequence));
        assert_eq!(((early.retry, refusal), world.depth(Q)), (expected, (1, 0)));

        assert_eq!([second, third].map(|it| send(&mut world, it).next_sequence), [4, 8]);
        assert_eq!(bodies(&world.receive(Q, 10)), "first second third");
    }
}

#[test]
fn a_share_that_is_too_large_is_refused_only_after_the_one_that_waits_before_it() {
    let mut world = world(Rule { max_bytes: Some(3_000), ..rule(Q) });
    let mut answers = Vec::new();
    for (bytes, number, follows) in [(600, 1, 0), (600, 3, 2), (1_500, 7, 4)] {
        let words = plain(&"x".repeat(bytes));
        let share = append("queue:q?partition=0/3", 9, number, &words, world.now);
        answers.extend(world.send(2, 1, Body::Append(Append { floor: 1, follows, ..share })));
    }
    let purge = PurgeQueueRequest { destination: Q.into(), ..Default::default() };
    world.call(Call::PurgeQueue(purge)).unwrap();
    answers.extend(world.answers());
    let decided = answers.iter().filter(|it| it.next_sequence > 0);
    let outcomes = Vec::from_iter(decided.map(|it| (it.next_sequence, it.refusal.is_some())));
    assert_eq!(outcomes, [(2, false), (4, false), (8, true)]);
}
