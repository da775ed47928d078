//! Brokers route around dead bridges by themselves. No test here hands out a new plan to all.

use spanmq_api::internal::v1::{Link, Plan};
use spanmq_engine::BrokerId;

use super::{for_each_seed, plan, producer::Producer, subscriber::Subscriber, world::World};

fn links(pairs: &[(BrokerId, BrokerId)]) -> Vec<Link> {
    pairs.iter().map(|&(from, to)| Link { from, to }).collect()
}

fn with_spares(plan: Plan, spares: &[(BrokerId, BrokerId)]) -> Plan {
    Plan { standby: links(spares), spares: links(spares), ..plan }
}

/// 1 is the home, and 3 is behind 2.
fn triangle() -> Plan {
    with_spares(plan(1, &[(2, 1), (3, 2)]), &[(3, 1)])
}

/// How long it takes until every broker that runs has this tree.
fn ms_until_tree(world: &mut World, tree: &[(BrokerId, BrokerId)]) -> u64 {
    let (began, tree) = (world.now, links(tree));
    world.until("the tree was as expected", |world| {
        let mut brokers = world.brokers().into_iter();
        brokers.all(|id| world.engine(id).is_none_or(|engine| engine.wiring().tree() == tree))
    });
    world.now - began
}

#[test]
fn what_was_in_flight_over_a_dead_broker_arrives_once_over_a_spare_link() {
    for_each_seed(10, |seed| {
        let mut world = World::new(seed, &triangle());
        let mut subscriber = Subscriber::live(&mut world, 1, "topic:t");
        let mut producer = Producer::new(0, "topic:t", false).at(&mut world, 3);
        producer.publish(&mut world, 20, 16);
        world.pass(2 * seed, |_| {});
        world.crash(2);
        producer.publish(&mut world, 20, 16);
        let began = world.now;
        world.until("all had come", |world| {
            producer.poll(world) & (subscriber.poll(world).numbers_from(0).len() == 40)
        });
        assert_eq!(subscriber.numbers_from(0), Vec::from_iter(1..=40));
        assert!(world.now - began < 500);
        world.start(2);
        ms_until_tree(&mut world, &[(2, 1), (3, 2)]);
    });
}

#[test]
fn a_link_that_keeps_failing_is_left_out_for_longer_each_time() {
    let mut world = World::new(0, &triangle());
    let held_for = [(); 4].map(|()| {
        world.cut(3, 2);
        ms_until_tree(&mut world, &[(2, 1), (3, 1)]);
        world.mend();
        ms_until_tree(&mut world, &[(2, 1), (3, 2)]) / 2_000 * 2
    });
    assert_eq!(held_for, [0, 4, 8, 16]);
}

#[test]
fn brokers_agree_on_the_tree_though_much_of_their_news_is_lost() {
    for_each_seed(10, |seed| {
        let chain = plan(1, &[(2, 1), (3, 2), (4, 3), (5, 4), (6, 5)]);
        let mut world = World::new(seed, &with_spares(chain, &[(6, 1)]));
        world.loss = 0.3;
        world.cut(4, 3);
        ms_until_tree(&mut world, &[(2, 1), (3, 2), (5, 4), (6, 5), (6, 1)]);
        world.mend();
        ms_until_tree(&mut world, &[(2, 1), (3, 2), (4, 3), (5, 4), (6, 5)]);
    });
}

/// The planner died after it had told only 1. By their own plans, 1 and 2 would each send what is
/// for 3 to the other.
#[test]
fn a_broker_that_missed_a_plan_routes_by_the_newest_links_that_it_hears_of() {
    let mut world = World::new(0, &with_spares(plan(1, &[(2, 1), (3, 1)]), &[(3, 2)]));
    world.give_plan(1, &with_spares(plan(2, &[(2, 1), (3, 2)]), &[(3, 1)]));
    ms_until_tree(&mut world, &[(2, 1), (3, 2)]);
    world.pass(20_000, |_| {});
    assert!(world.is_whole());
}

#[test]
fn what_a_dead_broker_last_said_expires() {
    let mut world = World::new(0, &with_spares(plan(1, &[(2, 1), (3, 2), (4, 3)]), &[(4, 2)]));
    world.cut(4, 3);
    ms_until_tree(&mut world, &[(2, 1), (3, 2), (4, 2)]);
    [3, 4].into_iter().for_each(|broker| world.crash(broker));
    assert!(ms_until_tree(&mut world, &[(2, 1), (4, 3), (3, 2)]) > 3_000);
}
