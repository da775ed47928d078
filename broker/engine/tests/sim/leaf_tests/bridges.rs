//! Packets, news of links, and who may have a bridge.

use prost::Message;
use spanmq_api::internal::v1::{
    Greeting, Link, LinkNews, LinkState, Packet, PacketKind, PlannedLinks, Target,
};
use spanmq_engine::{Input, Wiring, greeting};

use super::*;

fn inject(world: &mut World, packet: Packet) {
    world.feed(HUB, Input::Packets { bridge: SHOP, packets: vec![packet] });
    world.wait(200);
}

#[test]
fn a_packet_in_another_brokers_name_resets_no_channel() {
    for (source, broker) in [(EAST, HUB), (HUB, EAST)] {
        let mut world = world();
        // A later session would end the channel, and keep the real broker from opening another.
        let targets = vec![Target { broker, source_session: u64::MAX, ..Target::default() }];
        inject(&mut world, Packet { source, targets, hops_left: 3, ..Packet::default() });
        assert!(world.is_whole());
        assert_counted(&mut world, "may not send packets as broker");
    }
}

#[test]
fn a_leaf_brings_no_links_and_speaks_of_no_others() {
    let mut plan = usual_plan();
    plan.brokers[2].site.clear();
    plan.brokers.push(spanmq_api::internal::v1::PlannedBroker {
        id: 4,
        name: "b4".into(),
        ..Default::default()
    });
    plan.bridges.push(Link { from: 4, to: HUB });
    plan.spares = vec![Link { from: 4, to: EAST }];
    let mut world = World::new(0, &plan);
    let links =
        Some(PlannedLinks { epoch: 9, bridges: vec![plan.bridges[0]], ..Default::default() });
    let down = LinkState {
        broker: 4,
        incarnation: u64::MAX,
        expires_in_ms: 60_000,
        down: vec![HUB],
        ..Default::default()
    };
    for (links, states) in [(links, Vec::new()), (None, vec![down])] {
        let payload = LinkNews { epoch: 9, links, states }.encode_to_vec().into();
        inject(
            &mut world,
            Packet { kind: PacketKind::LinkNews.into(), payload, ..Packet::default() },
        );
        assert!(world.all_route_by(&plan));
    }
}

#[test]
fn a_newer_epoch_opens_no_bridge_from_another_site_or_from_one_that_has_left() {
    let wiring = |plan: &Plan, name| Wiring::new(plan.clone(), name).unwrap();
    let mut plan = usual_plan();
    let newer = |to| Greeting { epoch: 9, ..greeting::greet(&wiring(&usual_plan(), "b2"), 1, to) };
    assert!(greeting::check(&wiring(&plan, "b1"), &newer(HUB), false).is_ok());
    assert!(greeting::check(&wiring(&plan, "b3"), &newer(EAST), false).is_err());

    (plan.brokers, plan.bridges, plan.rules) = (plan.brokers[..1].into(), Vec::new(), Vec::new());
    assert!(greeting::check(&wiring(&plan, "b1"), &newer(HUB), false).is_err());
}

#[test]
fn a_removed_site_loses_its_bridge_though_it_keeps_its_plan() {
    let (mut world, mut plan) = (world(), Plan { epoch: 2, ..usual_plan() });
    plan.sites[0].is_removed = true;
    world.give_plan(HUB, &plan);
    world.wait(2_000);
    assert_eq!(world.engine(HUB).unwrap().report().bridges_up, [EAST]);
}
