//! Acknowledgements share the syncs of the messages that follow them.

use super::world::*;

const QUEUE: &str = "queue:q";

/// A consumer that has acknowledged the last of a flow of messages, and has had no answer yet.
fn acknowledged() -> (World, u64) {
    let mut world = World::new([]);
    let stream = world.subscribe(3, to(QUEUE, 9));
    ["a", "b"].into_iter().for_each(|body| drop(world.publish(QUEUE, &plain(body))));
    let settle = Some(Settle { id: 1, ranges: ranges(&world.take(stream)), ..Settle::default() });
    world.may_linger = true;
    world.request(stream, ConsumeRequest { settle, ..Default::default() });
    assert!(!is_answered(&mut world, stream));
    (world, stream)
}

fn is_answered(world: &mut World, stream: u64) -> bool {
    world.run();
    world.stream(stream).notices.iter().any(|it| it.settled.is_some())
}

#[test]
fn an_acknowledgement_commits_with_the_next_message() {
    let (mut world, stream) = acknowledged();
    assert_eq!(world.publish("queue:other", &plain("c")).len(), 1);
    assert!(is_answered(&mut world, stream));
}

#[test]
fn it_commits_by_itself_if_none_comes() {
    let (mut world, stream) = acknowledged();
    world.pass(2);
    assert!(is_answered(&mut world, stream));
    world.crash(1);
    assert_eq!(world.depth(QUEUE), (0, 0));
}

#[test]
fn it_commits_when_the_broker_stops() {
    let (mut world, _) = acknowledged();
    world.broker(1).0.home.shut_down();
    assert!(world.write(1));
    world.crash(1);
    assert_eq!(world.depth(QUEUE), (0, 0));
}

#[test]
fn a_consumer_with_more_to_do_and_a_unary_call_do_not_wait() {
    let mut world = World::new([]);
    world.may_linger = true;
    let stream = world.subscribe(3, to(QUEUE, 1));
    ["a", "b"].into_iter().for_each(|body| drop(world.publish(QUEUE, &plain(body))));
    let first = world.take(stream);
    assert_eq!(world.settle(stream, Action::Ack, &first), 0);
    let last = world.take(stream);
    assert_eq!(world.ack(&last), Ok(Reply::Settled));
}
