//! Live topics, shares and replies.

use bytes::BytesMut;
use spanmq_api::{
    internal::v1::{
        InterestChange, InterestState, InterestUpdate, KeptReply, Lane, Publication, Replay,
        SharedTurn, envelope::Body,
    },
    packed,
    v1::{Properties, Subscribe},
};
use spanmq_engine::{ClientId, Effect, Input};
use spanmq_home::access::Account;

use super::*;

const ID: &str = "0123456789abcdef0123456789abcdef";

fn subscribe(world: &mut World, by: Caller, topic: &str, share: &str) -> ClientId {
    let subscribe =
        Subscribe { destination: topic.into(), share: share.into(), ..Subscribe::default() }.into();
    let client = world.open(by, |client| Input::ConsumerConnected {
        client,
        address: String::new(),
        subscribe,
    });
    world.until("subscribe returned", |world| !world.receive(client).is_empty());
    client
}

/// The messages and the gaps since the last look.
fn seen(world: &mut World, client: ClientId) -> (usize, usize) {
    world.wait(100);
    world.receive(client).into_iter().fold((0, 0), |(messages, gaps), effect| {
        let Effect::Consumed { response, .. } = effect else { panic!("{effect:?}") };
        let count = response.batches.iter().flat_map(|it| packed::items(&it.packed)).count();
        (messages + count, gaps + usize::from(response.gap.is_some()))
    })
}

fn shout(world: &mut World, by: Caller, topic: &str) {
    world.publish_as(by, Message { transient: true, ..message(topic) }).unwrap();
}

fn publication(topic: &str) -> Publication {
    let mut packed = BytesMut::new();
    packed::push(&mut packed, &Properties::default(), b"forged");
    let (destination, packed) = (topic.to_owned().into(), packed.freeze());
    Publication { destination, packed, count: 1, first_sequence: 1, ..Publication::default() }
}

fn want(world: &mut World, at: u32, change: InterestChange) {
    let changes = vec![InterestChange { id: 77, state: InterestState::Active.into(), ..change }];
    world.forge(
        (SHOP, at),
        Lane::Control,
        Body::InterestUpdate(InterestUpdate { version: 99, changes }),
    );
}

/// All that has crossed the shop's bridge toward it since the last look.
fn sent_to_shop(world: &mut World) -> Vec<Body> {
    world.wait(100);
    let all = world.tap.replace(Vec::new()).unwrap().into_iter();
    all.filter(|(to, _)| *to == SHOP).map(|(_, body)| body).collect()
}

fn last_interest(bodies: Vec<Body>) -> InterestChange {
    let announced = |body| match body {
        Body::InterestUpdate(mut it) => it.changes.pop(),
        _ => None,
    };
    bodies.into_iter().filter_map(announced).next_back().unwrap()
}

#[track_caller]
fn assert_shop_got_no_message(world: &mut World) {
    let has_message = |it: &Body| {
        matches!(
            it,
            Body::Publication(_) | Body::SharedTurn(_) | Body::KeptReply(_) | Body::ReplyToKeep(_)
        )
    };
    assert_eq!(sent_to_shop(world).into_iter().find(has_message), None);
}

#[test]
fn a_leaf_fans_out_only_what_it_may_publish_and_the_rest_is_a_gap() {
    let mut world = world();
    take_over(&mut world);
    let all = subscribe(&mut world, BANK, "topic:>", "");
    shout(&mut world, TILL, "topic:sales");
    assert_eq!(seen(&mut world, all), (1, 0));
    shout(&mut world, TILL, "topic:prices");
    assert_eq!(seen(&mut world, all), (0, 1));
    assert_counted(&mut world, "may not publish to topic:prices");
}

#[test]
fn a_leaf_is_sent_a_topic_only_while_it_has_the_grant() {
    let mut world = world();
    take_over(&mut world);
    let all = subscribe(&mut world, TILL, "topic:>", "");
    assert_counted(&mut world, "may not subscribe to topic:>");
    for (epoch, consume, expected) in
        [(1, "topic:prices", (0, 0)), (2, "topic:>", (2, 1)), (3, "topic:a", (0, 0))]
    {
        [HUB, EAST]
            .into_iter()
            .for_each(|it| world.give_plan(it, &plan_with(epoch, &[], &[consume])));
        sent_to_shop(&mut world);
        shout(&mut world, BANK, "topic:bank");
        shout(&mut world, DEPOT, "topic:east.a");
        let (messages, gaps) = seen(&mut world, all);
        assert_eq!((messages, gaps.min(1)), expected, "epoch {epoch}");
        if expected.0 == 0 {
            assert_shop_got_no_message(&mut world);
        }
    }
}

#[test]
fn a_leaf_takes_no_turn_of_anothers_share_and_gives_it_no_other_topic() {
    let mut world = world();
    let sharer = subscribe(&mut world, BANK, "topic:prices", "workers");
    let theirs = last_interest(sent_to_shop(&mut world));
    for account in [BANK.1, "", TILL.1] {
        want(&mut world, HUB, InterestChange { account: account.into(), ..theirs.clone() });
        (0..4).for_each(|_| shout(&mut world, BANK, "topic:prices"));
        assert_eq!(seen(&mut world, sharer), (4, 0), "{account}");
    }
    let turn = SharedTurn { interest: theirs.id, publication: Some(publication("topic:sales")) };
    world.forge((SHOP, HUB), Lane::Live, Body::SharedTurn(turn));
    assert_eq!(seen(&mut world, sharer), (0, 0));
}

fn address_of(account: &str) -> String {
    format!("topic:reply.{ID}.{}", Account::new(account).unwrap().seal(ID))
}

#[test]
fn replies_go_every_way_and_are_kept_for_a_requester_that_comes_late() {
    for (requester, responder) in [(BANK, TILL), (TILL, BANK), (TILL, DEPOT), (TILL, TILL)] {
        let (mut world, address) = (world(), address_of(requester.1));
        shout(&mut world, responder, &address);
        let subscribe =
            Subscribe { destination: format!("topic:reply.{ID}"), ..Subscribe::default() }.into();
        let client = world.open(requester, |client| Input::ConsumerConnected {
            client,
            address: String::new(),
            subscribe,
        });
        assert_eq!(seen(&mut world, client), (1, 0), "{requester:?} {responder:?}");
        shout(&mut world, responder, &address);
        assert_eq!(seen(&mut world, client), (1, 0), "{requester:?} {responder:?}");
        assert_eq!(world.denials, []);
    }
}

#[test]
fn a_leaf_neither_learns_nor_reads_nor_answers_anothers_reply_address() {
    let (mut world, address) = (world(), address_of(BANK.1));
    let requester = subscribe(&mut world, BANK, &format!("topic:reply.{ID}"), "");
    let told = sent_to_shop(&mut world);
    assert!(!format!("{told:?}").contains(ID));
    let blinded = last_interest(told);

    let reply =
        KeptReply { interest: blinded.id, publication: Some(publication(&blinded.pattern)) };
    world.forge((SHOP, HUB), Lane::Live, Body::KeptReply(reply));
    assert_eq!(seen(&mut world, requester), (0, 0));

    let clear = |account: &str, is_blinded| {
        let (pattern, account, replay) = (address.clone(), account.into(), Replay::All.into());
        InterestChange { pattern, account, replay, is_blinded, ..InterestChange::default() }
    };
    for change in [blinded, clear(BANK.1, false), clear(TILL.1, false), clear("", true)] {
        [HUB, EAST].into_iter().for_each(|at| want(&mut world, at, change.clone()));
        [BANK, DEPOT].into_iter().for_each(|by| shout(&mut world, by, &address));
        assert_eq!(seen(&mut world, requester), (2, 0));
        assert_shop_got_no_message(&mut world);
    }
}

#[test]
fn a_stopping_broker_leaves_its_replies_with_no_leaf() {
    let mut world = world();
    shout(&mut world, BANK, &address_of(BANK.1));
    world.engine(HUB).unwrap().begin_stopping();
    world.wait(1_500);
    assert_shop_got_no_message(&mut world);
}
