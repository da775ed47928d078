//! Removing, moving and releasing chosen messages, a purge with a bound, and what a browse shows.

use spanmq_api::{
    internal::v1::{Edit, EditAction, HomeNews},
    unix_ms,
};

use super::{two_phase, world::*};

const Q: &str = "queue:q";
const FAR: &str = "queue:far";
const PARTS: &str = "topic:t.* d";

/// `chosen` is a selector, or an ID after a `#`.
fn edit(action: EditAction, name: &str, chosen: &str, target: &str) -> Call {
    let Subscribe { destination, durable, .. } = to(name, 0);
    let (id, selector) = chosen.strip_prefix('#').map_or(("", chosen), |id| (id, ""));
    let (action, id, selector) = (action.into(), id.into(), selector.into());
    Call::Edit(Edit { action, destination, durable, id, selector, to: target.into() })
}

pub fn remove(name: &str, chosen: &str) -> Call {
    edit(EditAction::Remove, name, chosen, "")
}

pub fn move_to(name: &str, chosen: &str, target: &str) -> Call {
    edit(EditAction::Move, name, chosen, target)
}

fn release(name: &str, chosen: &str) -> Call {
    edit(EditAction::Release, name, chosen, "")
}

/// A purge of what is listed now.
pub fn purge_listed(world: &mut World, name: &str) -> Call {
    let Subscribe { destination, durable, .. } = to(name, 0);
    let bounds =
        Vec::from_iter(world.list(&destination).queues.into_iter().map(|it| it.purge_bound));
    Call::PurgeQueue(PurgeQueueRequest { destination, durable, bound: bounds.join(" ") })
}

fn answer(world: &mut World, call: Call) -> Result<Reply, Reason> {
    let id = world.begin(3, call);
    world.pass(50);
    world.seen.replies.remove(&id).unwrap().map_err(|error| error.reason())
}

/// How many it changed, and how many stayed.
fn run(world: &mut World, call: Call) -> Result<(u64, u64), Reason> {
    let Reply::Edited { count, kept } = answer(world, call)? else { panic!() };
    Ok((count, kept.iter().map(|it| it.count).sum()))
}

fn browse(world: &mut World, name: &str) -> (Vec<Got>, Vec<MessageState>) {
    let Subscribe { destination, durable, .. } = to(name, 0);
    let request = BrowseQueueRequest { destination, durable, ..Default::default() };
    match world.call(Call::BrowseQueue(request)) {
        Ok(Reply::Browsed { batches, states, .. }) => {
            (batches.iter().flat_map(unpack).collect(), states)
        }
        Err(Reason::NotFound) => Default::default(),
        other => panic!("{other:?}"),
    }
}

fn stored(world: &mut World, name: &str) -> String {
    bodies(&browse(world, name).0)
}

fn id(got: &Got) -> String {
    format!("#{}", got.id)
}

fn counted(world: &World, step: TraceStep) -> u32 {
    world.seen.steps.iter().filter(|it| it.0 == step).map(|it| it.1.count).sum()
}

fn homed(pattern: &str, home: u32) -> Rule {
    Rule { home: Some(home), ..rule(pattern) }
}

#[test]
fn a_removal_takes_what_waits_is_delayed_or_is_held_and_nothing_else() {
    across_restarts_and_a_move(&[], |world, restart| {
        let mut sent = Vec::from_iter((0..6).map(numbered));
        sent[5].0.options = Some(Options { delay: seconds(60), ..Options::default() });
        world.publish(Q, &sent);
        let held = world.receive(Q, 2);
        assert_eq!(run(world, remove(Q, "n = 1 OR n = 3 OR n > 4")), Ok((3, 0)));
        assert_eq!(run(world, remove(Q, "n = 1 OR n = 3 OR n > 4")), Ok((0, 0)));
        assert_eq!(counted(world, TraceStep::Removed), 3);
        restart(world);
        assert_eq!(world.ack(&held[1..]), Err(Reason::StaleToken));
        assert_eq!(run(world, remove(Q, &id(&held[1]))), Err(Reason::NotFound));
        assert_eq!(stored(world, Q), "0 2 4");
        assert_eq!(run(world, remove(Q, &id(&held[0]))), Ok((1, 0)));
        assert_eq!(world.ack(&held[..1]), Err(Reason::StaleToken));
        world.pass(70_000);
        let rest = world.receive(Q, 9);
        assert_eq!(bodies(&rest), "2 4");
        world.ack(&rest).unwrap();
        assert_eq!(world.list(Q).queues[0].bytes, 0);
    });
}

#[test]
fn a_removal_frees_the_key_and_the_credit_of_a_held_message() {
    let mut world = World::new([]);
    let stream = world.subscribe(3, Subscribe { packed: true, ..to(Q, 1) });
    world.publish(Q, &keyed("a1 a2 a3"));
    let (held, all) = (world.take(stream), browse(&mut world, Q).0);
    assert_eq!(run(&mut world, remove(Q, &id(&all[1]))), Ok((1, 0)));
    assert_eq!(run(&mut world, remove(Q, &id(&held[0]))), Ok((1, 0)));
    assert_eq!(world.stream(stream).notices.pop().unwrap().revoked, ranges(&held));
    assert_eq!(world.settle(stream, Action::Ack, &held), 1);
    assert_eq!(bodies(&world.drain(stream)), "a3");
}

#[test]
fn bad_requests_change_nothing() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a"));
    for (call, reason) in [
        (remove(Q, ""), Reason::InvalidRequest),
        (remove(Q, " "), Reason::InvalidRequest),
        (remove(Q, "n ="), Reason::InvalidSelector),
        (remove(Q, "#nonsense"), Reason::NotFound),
        (remove(Q, "#ID:"), Reason::NotFound),
        (release(Q, "#0000000000000001-1"), Reason::NotFound),
        (remove("queue:*", "TRUE"), Reason::InvalidPattern),
        (remove("queue:absent", "TRUE"), Reason::NotFound),
        (move_to(Q, "TRUE", Q), Reason::InvalidRequest),
        (move_to(Q, "TRUE", "topic:t"), Reason::InvalidRequest),
        (move_to(Q, "TRUE", "queue:*"), Reason::InvalidName),
        (move_to(Q, "TRUE", ""), Reason::InvalidName),
    ] {
        assert_eq!(run(&mut world, call.clone()), Err(reason), "{call:?}");
    }
    assert_eq!(stored(&mut world, Q), "a");
}

#[test]
fn what_a_commit_has_prepared_is_left_alone() {
    let (mut world, got) = two_phase::received();
    two_phase::leave_in_doubt(&mut world, &got[..2], true);
    let two = "queue:two";
    for call in [remove(two, &id(&got[1])), move_to(two, "TRUE", Q), release(two, "")] {
        assert_eq!(run(&mut world, call), Ok((0, 1)));
    }
    assert!(browse(&mut world, two).1[0].prepared);
    world.join(1, 2);
    world.pass(5_000);
    assert_eq!(["queue:out", two, Q].map(|it| stored(&mut world, it)), ["result", "", ""]);
}

#[test]
fn a_moved_message_is_as_it_was_and_can_come_back() {
    let mut world = World::new([homed(FAR, 2)]);
    let mut sent = with("m", |it| {
        (it.key, it.priority, it.idempotency_key) = ("k".into(), Some(7), "once".into());
        (it.delay, it.ttl) = (seconds(60), seconds(600));
    });
    sent.0.headers = numbered(1).0.headers;
    world.publish(Q, &[sent.clone()]);
    let (before, states) = browse(&mut world, Q);
    sent.0.options.as_mut().unwrap().idempotency_key.clear();
    // The first queue still knows the idempotency key, and must not take the message for a repeat.
    for (from, target) in [(Q, FAR), (FAR, Q), (Q, FAR)] {
        world.pass(1_000);
        assert_eq!(run(&mut world, move_to(from, &id(&before[0]), target)), Ok((1, 0)));
        let (after, after_states) = browse(&mut world, target);
        assert_eq!((&after[0].id, &after[0].properties), (&before[0].id, &sent.0));
        assert_eq!((&after_states, stored(&mut world, from)), (&states, String::new()));
    }
    assert_eq!(counted(&world, TraceStep::MovedToQueue), 3);
}

#[test]
fn a_move_keeps_what_can_never_fit_and_waits_for_room_for_the_rest() {
    let mut world = World::new([Rule { max_bytes: Some(4), ..homed(FAR, 2) }]);
    world.publish(Q, &plain("a too-large b"));
    assert_eq!(run(&mut world, move_to(Q, "TRUE", FAR)), Ok((2, 1)));
    assert_eq!([Q, FAR].map(|it| stored(&mut world, it)), ["too-large", "a"]);
    let stream = world.subscribe(3, to(FAR, 9));
    assert_eq!(bodies(&world.drain(stream)), "a b");
}

#[test]
fn a_move_loses_and_doubles_nothing_whoever_crashes_at_whatever_step() {
    for (home, crashed) in [(1, 1), (2, 1), (2, 2), (2, 3)] {
        let mut outcomes = std::collections::BTreeSet::new();
        for steps in 0.. {
            let mut world = World::with_disks([homed(FAR, home)], 256 << 10);
            world.publish(Q, &Vec::from_iter((0..4).map(numbered)));
            world.receive(Q, 1);
            let request = move_to(Q, "n <> 2", FAR);
            let call = world.begin(3, request.clone());
            let is_over = !(0..steps).all(|_| two_phase::step(&mut world, steps));
            world.random = fastrand::Rng::with_seed(steps as u64);
            // The crash may come in the middle of a write.
            if let Some(job) = world.broker(crashed).0.home.log_mut().take_job(u64::MAX) {
                world.brokers[&crashed].disk.fail_after(steps as u32 % 4);
                drop(job.run());
            }
            world.crash(crashed);
            world.pass(5_000);
            let seen = [Q, FAR].map(|it| stored(&mut world, it));
            let is_done = seen == ["2", "0 1 3"];
            assert!(is_done || seen == ["0 1 2 3", ""], "{seen:?} after {steps} steps");
            assert!(is_done || !world.seen.replies.get(&call).is_some_and(Result::is_ok));
            assert_eq!(run(&mut world, request), Ok((if is_done { 0 } else { 3 }, 0)));
            assert_eq!([Q, FAR].map(|it| stored(&mut world, it)), ["2", "0 1 3"]);
            outcomes.insert(is_done);
            if is_over {
                break;
            }
        }
        assert!(outcomes.len() == 2 || crashed == 2, "{outcomes:?}");
    }
}

#[test]
fn a_release_costs_nothing_and_passes_over_the_consumer_that_held_on() {
    let mut world = World::new([Rule { max_deliveries: Some(1), ..rule(Q) }]);
    let hung = world.subscribe(3, to(Q, 3));
    world.publish(Q, &plain("a b c"));
    let (held, other) = (world.take(hung), world.subscribe(2, to(Q, 3)));
    assert_eq!(run(&mut world, release(Q, &id(&held[1]))), Ok((1, 0)));
    assert_eq!(bodies(&world.drain(other)), "b");
    assert_eq!(run(&mut world, release(Q, "")), Ok((2, 0)));
    let again = world.drain(other);
    assert_eq!(bodies(&again), "a c");
    assert!(again.iter().all(|it| it.redelivered && it.count == 1));
    assert_eq!(run(&mut world, release(Q, "")), Ok((0, 0)));
    assert_eq!(world.settle(hung, Action::Ack, &held), 3);
    assert_eq!(counted(&world, TraceStep::TakenBack), 3);
}

#[test]
fn a_release_voids_the_tokens_from_before_a_restart() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a"));
    let held = world.receive(Q, 1);
    world.crash(1);
    run(&mut world, release(Q, "")).unwrap();
    assert_eq!(world.ack(&held), Err(Reason::StaleToken));
    assert_eq!(run(&mut world, release(Q, &id(&held[0]))), Ok((0, 0)));
}

#[test]
fn each_reaches_every_part_of_a_subscription_and_no_other_subscription() {
    let mut world = World::new([homed("topic:t.b", 2)]);
    world.receive(PARTS, 1);
    world.receive("topic:t.* other", 1);
    world.publish("topic:t.a", &Vec::from_iter((0..4).map(numbered)));
    world.publish("topic:t.b", &Vec::from_iter((4..8).map(numbered)));
    let mut held = world.receive(PARTS, 8);
    held.sort_by(|a, b| a.body.cmp(&b.body));
    assert_eq!(run(&mut world, remove(PARTS, &id(&held[7]))), Ok((1, 0)));
    assert_eq!(run(&mut world, remove(PARTS, &id(&held[7]))), Err(Reason::NotFound));
    assert_eq!(run(&mut world, move_to(PARTS, "n = 0 OR n = 4", Q)), Ok((2, 0)));
    assert_eq!(run(&mut world, release(PARTS, "")), Ok((5, 0)));
    let purge = purge_listed(&mut world, PARTS);
    world.publish("topic:t.b", &plain("later"));
    assert_eq!(answer(&mut world, purge), Ok(Reply::Affected(5)));
    assert_eq!([Q, PARTS].map(|it| stored(&mut world, it)), ["0 4", "later"]);
    assert_eq!(world.receive("topic:t.* other", 99).len(), 9);
}

#[test]
fn a_purge_with_a_bound_takes_no_more_than_was_listed() {
    across_restarts_and_a_move(&[], |world, restart| {
        world.publish(Q, &plain("a b"));
        let purge = purge_listed(world, Q);
        world.publish(Q, &plain("c d e"));
        restart(world);
        assert_eq!(answer(world, purge.clone()), Ok(Reply::Affected(2)));
        assert_eq!(answer(world, purge), Ok(Reply::Affected(0)));
        assert_eq!((stored(world, Q), world.list(Q).queues[0].bytes), ("c d e".into(), 9));

        world.pass(3_000);
        world.receive(Q, 2);
        let purge = purge_listed(world, Q);
        run(world, release(Q, "")).unwrap();
        assert_eq!(answer(world, purge), Err(Reason::QueueInUse));
        let purge = purge_listed(world, Q);
        assert_eq!(answer(world, purge), Ok(Reply::Affected(3)));
        assert_eq!(counted(world, TraceStep::Purged), 5);
    });
}

#[test]
fn a_browse_shows_what_is_due_what_expires_and_who_holds_what() {
    let mut world = World::new([Rule { redelivery_delay_ms: Some(7_000), ..rule(Q) }]);
    let start = world.now as i64;
    let later = with("later", |it| (it.delay, it.ttl) = (seconds(60), seconds(90)));
    world.publish(Q, &[plain("failed held"), vec![later]].concat());
    let stream = world.subscribe(2, Subscribe { name: "worker".into(), ..to(Q, 2) });
    let got = world.take(stream);
    world.settle(stream, Action::Nack, &got[..1]);
    let shown = browse(&mut world, Q).1.into_iter().map(|it| {
        let times = [it.due_at, it.expires_at].map(|at| at.map(|at| unix_ms(at) - start));
        (times, it.holder.map(|it| format!("{} {}", it.name, it.broker)))
    });
    let held = ([None, None], Some("worker b2".into()));
    let expected = [([Some(7_000), None], None), held, ([Some(60_000), Some(90_000)], None)];
    assert_eq!(Vec::from_iter(shown), expected);
}

#[test]
fn a_home_of_the_first_release_is_not_asked() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a"));
    let purge = purge_listed(&mut world, Q);
    let (broker, out) = world.broker(3);
    broker.relay.take_news(1, &HomeNews::default(), out);
    for call in [purge, remove(Q, "TRUE")] {
        assert_eq!(answer(&mut world, call), Err(Reason::Unsupported));
    }
}
