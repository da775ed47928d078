//! Keys that stay with their consumer.

use std::collections::{BTreeMap, BTreeSet};

use super::world::*;

const Q: &str = "queue:q";

fn sticky(prefetch: u32) -> Subscribe {
    Subscribe { sticky_keys: true, ..to(Q, prefetch) }
}

/// As `keyed`, and one that ends with a dot is the last of its key.
fn grouped(words: &str) -> Vec<Sent> {
    let mut messages = keyed(words);
    for (properties, body) in &mut messages {
        properties.options.as_mut().unwrap().last_of_key = body.ends_with('.');
    }
    messages
}

/// A plus marks the first of its key.
fn shown(got: &[Got]) -> String {
    let show = |it: &Got| format!("{}{}", if it.is_first_of_key { "+" } else { "" }, it.body);
    Vec::from_iter(got.iter().map(show)).join(" ")
}

/// Publishes each once all before it are acknowledged, and gives what each consumer has had.
fn one_by_one<const N: usize>(world: &mut World, to: [u64; N], words: &str) -> [String; N] {
    let mut had = to.map(|_| Vec::new());
    for message in grouped(words) {
        world.publish(Q, &[message]);
        had.iter_mut().zip(to).for_each(|(had, stream)| had.extend(world.drain(stream)));
    }
    had.map(|it| shown(&it))
}

#[test]
fn a_key_stays_until_its_last_message_or_until_its_consumer_goes() {
    let mut world = World::new([]);
    let both @ [one, two] = [2, 3].map(|at| world.subscribe(at, sticky(9)));
    assert_eq!(one_by_one(&mut world, both, "a1 a2 b1 b2 a3"), ["+a1 a2 a3", "+b1 b2"]);
    assert_eq!(one_by_one(&mut world, both, "a4. a5 a6"), ["a4.", "+a5 a6"]);
    world.vanish(two);
    assert_eq!(one_by_one(&mut world, [one], "a7 b3"), [""]);
    world.pass(2_000);
    assert_eq!(shown(&world.drain(one)), "+a7 +b3");
}

#[test]
fn a_full_owner_holds_up_only_its_own_keys_and_then_gets_them_oldest_first() {
    let mut world = World::new([]);
    let busy = world.subscribe(2, sticky(1));
    assert_eq!(one_by_one(&mut world, [busy], "a1 b1 c1"), ["+a1 +b1 +c1"]);
    world.publish(Q, &plain("job"));
    let (job, other) = (world.take(busy), world.subscribe(3, to(Q, 9)));
    world.publish(Q, &grouped("b2 a2 x1 c2 a3 x2 b3"));
    assert_eq!(shown(&world.drain(other)), "x1 x2");
    world.settle(busy, Action::Ack, &job);
    assert_eq!(shown(&world.drain(busy)), "b2 a2 c2 a3 b3");
}

#[test]
fn what_is_given_back_stays_but_a_first_message_that_was_never_seen_does_not() {
    let mut world = World::new([]);
    let owner = world.subscribe(2, sticky(0));
    let pulled = |world: &mut World, words| {
        world.publish(Q, &grouped(words));
        world.pull(owner, 1, false);
        world.take(owner)
    };
    let (first, unseen) = (pulled(&mut world, "a1"), pulled(&mut world, "b1"));
    world.settle(owner, Action::Ack, &first);
    let last = pulled(&mut world, "a2.");
    let other = world.subscribe(3, sticky(9));
    world.settle(owner, Action::Release, &[unseen, last].concat());
    assert_eq!(shown(&world.drain(other)), "+b1");
    assert_eq!(shown(&pulled(&mut world, "a3")), "a2.");
}

#[test]
fn a_key_leaves_a_consumer_that_is_stuck_or_does_not_select_it_or_is_not_the_exclusive_one() {
    let start = |subscribe| {
        let mut world = World::new([]);
        let owner = world.subscribe(2, subscribe);
        assert_eq!(one_by_one(&mut world, [owner], "a1"), ["+a1"]);
        let other = world.subscribe(3, sticky(9));
        (world, owner, other)
    };
    let (mut world, owner, other) =
        start(Subscribe { selector: "JMSPriority = 4".into(), ..sticky(9) });
    world.publish(Q, &[with("a2", |it| (it.key, it.priority) = ("a".into(), Some(5)))]);
    assert_eq!([owner, other].map(|it| shown(&world.drain(it))), ["", "+a2"]);

    let (mut world, owner, other) = start(Subscribe { hold: seconds(5), ..sticky(1) });
    world.publish(Q, &grouped("a2 a3"));
    assert_eq!(shown(&world.take(owner)), "a2");
    world.pass(7_000);
    assert_eq!(shown(&world.drain(other)), "+a2 a3");

    let (mut world, _, other) = start(sticky(1));
    world.quit(other);
    world.publish(Q, &plain("job"));
    world.subscribe(3, sticky(9));
    world.publish(Q, &grouped("a2"));
    let exclusive = world.subscribe(3, Subscribe { exclusive: true, ..to(Q, 9) });
    assert_eq!(shown(&world.drain(exclusive)), "a2");
}

#[test]
fn a_restart_or_a_move_leaves_a_consumer_the_keys_that_it_holds_messages_of() {
    across_restarts_and_a_move(&[], |world, upheaval| {
        let owner = world.subscribe(2, sticky(9));
        world.publish(Q, &grouped("a1 b1."));
        let (held, other) =
            (world.take(owner), world.subscribe(3, Subscribe { priority: 1, ..sticky(9) }));
        upheaval(world);
        world.pass(3_000);
        assert_eq!(world.settle(owner, Action::Ack, &held), 0);
        assert_eq!(one_by_one(world, [owner, other], "a2 b2"), ["a2", "+b2"]);
    });
}

#[test]
fn groups_keep_their_consumer_and_their_order_whatever_consumers_do() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new([Rule {
            max_deliveries: Some(0),
            redelivery_max_delay_ms: Some(50),
            ..rule(Q)
        }]);
        let key_window = seed as u32 % 3 + 1;
        let join = |world: &mut World, prefetch| {
            (world.subscribe(2, Subscribe { key_window, ..sticky(prefetch) }), Vec::<Got>::new())
        };
        let mut consumers = [1, 3, 8].map(|prefetch| join(&mut world, prefetch));
        let (mut open, mut owners) = (BTreeSet::new(), BTreeMap::new());
        for step in 1_000..4_000 {
            if step < 1_400 && random.bool() {
                let word = format!("{}{step}", random.char('a'..='h'));
                world.publish(Q, &keyed(&word));
                open.insert(word);
            }
            for (stream, held) in &mut consumers {
                for got in world.take(*stream) {
                    let key = got.body[..1].to_owned();
                    let mut earlier = open.range(key.clone()..got.body.clone());
                    let is_mine = |body: &String| held.iter().any(|it| it.body == *body);
                    assert!(earlier.all(is_mine), "seed {seed}: {got:?} overtook");
                    let (owner, first) = owners.entry(key).or_insert((*stream, got.id.clone()));
                    let expected = (*owner, *first == got.id);
                    assert_eq!((*stream, got.is_first_of_key), expected, "seed {seed}: {got:?}");
                    held.push(got);
                }
            }
            let (stream, held) = &mut consumers[random.usize(..3)];
            if random.u8(..50) == 0 {
                world.quit(*stream);
                owners.retain(|_, (owner, _)| owner != stream);
                (*stream, *held) = join(&mut world, random.u32(1..9));
            } else if !held.is_empty() {
                let got = held.remove(random.usize(..held.len()));
                let action = if random.u8(..4) == 0 { Action::Nack } else { Action::Ack };
                assert_eq!(world.settle(*stream, action, std::slice::from_ref(&got)), 0);
                open.retain(|body| action != Action::Ack || *body != got.body);
            }
            world.pass(10);
            if step > 1_400 && open.is_empty() {
                break;
            }
        }
        assert_eq!(world.depth(Q), (0, 0), "seed {seed}");
    }
}
