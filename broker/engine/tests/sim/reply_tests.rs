//! A reply waits for a requester that is reconnecting.

use spanmq_api::{
    limits::REPLY_KEEP_MS,
    v1::{CommitRequest, Message, Options, Subscribe},
};
use spanmq_engine::{BrokerId, Input, relay::Call};

use super::{plan, producer::Producer, subscriber::Subscriber, world::World};

const ADDRESS: &str = "topic:reply.0123456789abcdef0123456789abcdef";

/// A requester on `b3` and a replier on `b4`, joined by `b2`. The home is `b1`.
struct Pair {
    world: World,
    requester: Subscriber,
    replier: Producer,
}

impl Pair {
    fn new(transient: bool) -> Self {
        let mut world = World::new(1, &plan(1, &[(1, 2), (3, 2), (4, 2)]));
        let requester = Subscriber::live(&mut world, 3, ADDRESS);
        let replier = Producer::new(0, ADDRESS, transient).at(&mut world, 4);
        Self { world, requester, replier }
    }

    fn pass(&mut self, ms: u64) {
        self.world.pass(ms, |world| {
            self.replier.poll(world);
            self.requester.poll(world);
        });
    }

    fn reply(&mut self, count: usize) {
        self.replier.publish(&mut self.world, count, 16);
        self.pass(300);
        assert_eq!(self.replier.unanswered(), 0, "the replier does not wait for the requester");
    }

    /// What a new subscription gets. The old one is left as it is.
    fn come_back(&mut self, broker: BrokerId, ignores_repeats: bool) -> Vec<u64> {
        let to = Subscribe { destination: ADDRESS.into(), ignores_repeats, ..Default::default() };
        self.requester = Subscriber::with(&mut self.world, broker, to);
        self.pass(4_000);
        self.requester.numbers_from(0)
    }
}

#[test]
fn a_reply_waits_for_a_requester_that_lost_its_broker_or_its_connection_and_comes_once() {
    for transient in [false, true] {
        for (crashes, broker) in [(true, 2), (true, 3), (false, 3), (false, 4)] {
            let mut pair = Pair::new(transient);
            pair.reply(1);
            assert_eq!(pair.requester.numbers_from(0), [1]);
            match crashes {
                true => pair.world.crash(3),
                false => pair.requester.disconnect(&mut pair.world),
            }
            pair.reply(2);
            pair.world.start(3);
            assert_eq!(pair.come_back(broker, false), [2, 3]);
            pair.reply(1);
            assert_eq!(pair.requester.numbers_from(0), [2, 3, 4]);
            assert_eq!(pair.come_back(2, false), [0; 0]);
        }
    }
}

#[test]
fn a_reply_written_to_a_dead_connection_comes_again_to_a_requester_that_ignores_repeats() {
    let mut pair = Pair::new(false);
    pair.requester.is_reading = false;
    pair.reply(1);
    assert_eq!(pair.come_back(3, true), [1]);
}

#[test]
fn a_wildcard_subscriber_neither_takes_a_reply_from_its_requester_nor_gets_it_twice() {
    let mut pair = Pair::new(true);
    let mut watcher = Subscriber::live(&mut pair.world, 3, "topic:>");
    pair.requester.disconnect(&mut pair.world);
    pair.reply(1);
    assert_eq!(pair.come_back(3, false), [1]);
    watcher.poll(&mut pair.world);
    assert_eq!((watcher.numbers_from(0), watcher.gaps()), (vec![1], vec![]));
}

#[test]
fn replies_stay_in_order_for_a_requester_that_comes_back_among_them() {
    let mut pair = Pair::new(true);
    let _watcher = Subscriber::live(&mut pair.world, 3, "topic:>");
    pair.requester.disconnect(&mut pair.world);
    for number in 1..=100 {
        if number == 50 {
            pair.requester = Subscriber::new(&mut pair.world, 3, ADDRESS);
        }
        pair.replier.publish(&mut pair.world, 1, 16);
        pair.pass(2);
    }
    pair.pass(300);
    assert_eq!(pair.requester.numbers_from(0), Vec::from_iter(1..=100));
}

#[test]
fn a_reply_waits_no_longer_than_its_time_to_live_or_a_minute() {
    let mut pair = Pair::new(false);
    pair.requester.disconnect(&mut pair.world);
    pair.reply(1);
    pair.pass(REPLY_KEEP_MS - 2_000);
    pair.reply(1);
    let ttl = Some(prost_types::Duration { seconds: 1, nanos: 0 });
    pair.replier.options = Box::new(move |_| Some(Options { ttl, ..Options::default() }));
    pair.reply(1);
    pair.pass(3_000);
    assert_eq!(pair.come_back(3, false), [2]);
}

#[test]
fn a_reply_that_its_home_logged_just_before_a_crash_still_comes_once() {
    for crash_after_ms in (0..30).step_by(2) {
        let mut pair = Pair::new(false);
        pair.replier.publish(&mut pair.world, 1, 16);
        pair.pass(crash_after_ms);
        pair.world.crash(1);
        pair.world.start(1);
        pair.pass(4_000);
        assert_eq!(pair.requester.numbers_from(0), [1], "{crash_after_ms} ms");
    }
}

#[test]
fn a_reply_in_a_commit_that_is_repeated_after_a_crash_comes_once() {
    let body = [0_u64, 1].map(u64::to_le_bytes).concat().into();
    let reply = Message { destination: ADDRESS.into(), body, ..Default::default() };
    let request = CommitRequest { id: "c".into(), messages: vec![reply], ..Default::default() };
    for crash_after_ms in (0..30).step_by(2) {
        let mut pair = Pair::new(false);
        for (wait_ms, crashes) in [(crash_after_ms, true), (4_000, false)] {
            let call = Box::new(Call::Commit(request.clone()));
            pair.world.connect(4, |client| Input::Call { client, call, deadline: u64::MAX });
            pair.pass(wait_ms);
            if crashes {
                pair.world.crash(1);
                pair.world.start(1);
            }
        }
        assert_eq!(pair.requester.numbers_from(0), [1], "{crash_after_ms} ms");
    }
}

#[test]
fn a_broker_that_stops_has_another_keep_its_undelivered_replies() {
    let mut pair = Pair::new(false);
    pair.reply(1);
    pair.requester.disconnect(&mut pair.world);
    pair.reply(1);
    pair.world.engine(1).unwrap().begin_stopping();
    pair.reply(1);
    pair.world.crash(1);
    pair.world.start(1);
    assert_eq!(pair.come_back(3, false), [2, 3]);
}
