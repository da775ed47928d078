//! What a leaf has homes store: directly, and from its outbox.

use bytes::BytesMut;
use spanmq_api::{
    internal::v1::{
        Append, Forward, Lane, Publication, StoreAndForward, envelope::Body, to_home::Request,
    },
    packed,
    v1::{DeliveryBatch, HeaderValue, Options, Properties, header_value::Value},
};
use spanmq_home::{
    access::{Account, series_made_by, series_of},
    to_home,
};

use super::{super::producer::Producer, *};

const BARRED: &str = "queue:dlq.site.s2";

fn one(properties: &Properties) -> bytes::Bytes {
    let mut packed = BytesMut::new();
    packed::push(&mut packed, properties, &[0; 16]);
    packed.freeze()
}

fn text(value: &str) -> HeaderValue {
    Value::Text(value.into()).into()
}

fn letter_from(origin: &str) -> Properties {
    Properties { headers: [("spanmq-dead-destination".into(), text(origin))].into(), options: None }
}

fn append(series: u64, number: u64, properties: &Properties) -> Append {
    let (destination, packed) = ("queue:orders".into(), one(properties));
    let publication = Publication {
        destination,
        series,
        first_sequence: number,
        count: 1,
        packed,
        ..Default::default()
    };
    Append {
        publication: Some(publication),
        floor: number,
        account: TILL.1.into(),
        ..Append::default()
    }
}

#[test]
fn a_leaf_stores_only_for_its_own_accounts_and_within_their_grants() {
    let mut world = world();
    take_over(&mut world);
    world.publish_as(TILL, message("queue:orders")).unwrap();
    assert_denied(world.publish_as(TILL, message("queue:bank")));
    let options = Some(Options { reply_to: "queue:bank".into(), ..Options::default() });
    assert_denied(world.publish_as(TILL, Message { options, ..message("queue:orders") }));
    for account in [BANK.1, ADMIN.1] {
        let client = world.start_publishing((SHOP, account), message("queue:orders"));
        world.wait(500);
        assert_eq!(world.outcome_for(client), None);
        assert_counted(&mut world, &format!("may not act for {account}"));
    }
    let own =
        |seed, properties| Append { seed, ..append(series_made_by(SHOP, seed), 1, &properties) };
    let nobodys = Append { account: String::new(), ..own(1, Properties::default()) };
    for forged in [nobodys, own(2, letter_from("queue:bank"))] {
        world.forge((SHOP, HUB), Lane::Homes, Body::Append(forged));
    }
    assert_eq!(["queue:orders", "queue:bank"].map(|it| world.take(BANK, it).len()), [1, 0]);
}

#[test]
fn a_leaf_cannot_have_anothers_messages_taken_for_resends() {
    let (mut world, id) = (world(), Account::new(BANK.1).unwrap().seal("p0"));
    let series = series_of(&"queue:orders".parse().unwrap(), "persistent", &id);
    for producer_id in [String::new(), "p0".into(), id] {
        let forged = Append { producer_id, ..append(series, 1_000, &Properties::default()) };
        world.forge((SHOP, HUB), Lane::Homes, Body::Append(forged));
        assert_counted(&mut world, "another's series");
    }
    world.forge((SHOP, HUB), Lane::Homes, forward(series, "queue:orders", &Properties::default()));
    assert_counted(&mut world, "another's series");

    world.account = BANK.1;
    let mut producer = Producer::new(0, "queue:orders", false).at(&mut world, HUB);
    producer.publish(&mut world, 3, 16);
    world.until("they were confirmed", |world| producer.poll(world));
    assert_eq!(world.take(BANK, "queue:orders").len(), 3);
}

#[test]
fn a_producer_at_a_leaf_with_a_newer_plan_waits_for_the_hub_to_get_it() {
    let (mut world, newer) = (world(), plan_with(2, &["queue:new"], &[]));
    world.give_plan(SHOP, &newer);
    let client = world.start_publishing(TILL, message("queue:new"));
    world.wait(1_000);
    assert_eq!(world.outcome_for(client), None);
    world.give_plan(HUB, &newer);
    world.wait(1_000);
    assert_eq!(world.outcome_for(client), Some(Ok(())));
}

fn with_outbox(mut plan: Plan) -> Plan {
    plan.brokers[1].store_and_forward = Some(StoreAndForward::default());
    plan
}

#[test]
fn what_an_outbox_has_confirmed_is_kept_whichever_way_its_grant_changes() {
    let mut world = World::new(0, &with_outbox(usual_plan()));
    world.cut(SHOP, HUB);
    (0..3).for_each(|_| world.publish_as(TILL, message("queue:orders")).unwrap());
    world.give_plan(HUB, &with_outbox(plan_with(2, &[], &[])));
    world.mend();
    world.wait(2_000);
    assert!(world.take(BANK, "queue:orders").is_empty());
    let letters = world.take(BANK, BARRED);
    assert_eq!(letters.len(), 3);
    let headers = &letters[0].properties.headers;
    assert_eq!(headers["spanmq-dead-destination"], text("queue:orders"));
    assert_eq!(headers["spanmq-dead-reason"], text("not-granted"));

    let newer = with_outbox(plan_with(3, &["queue:new"], &[]));
    world.give_plan(SHOP, &newer);
    world.publish_as(TILL, message("queue:new")).unwrap();
    world.wait(1_000);
    world.give_plan(HUB, &newer);
    world.wait(1_000);
    assert_eq!(["queue:new", BARRED].map(|it| world.take(BANK, it).len()), [1, 0]);
}

/// In the bank's name, with the seed zero.
fn forward(series: u64, to: &str, properties: &Properties) -> Body {
    let batch =
        DeliveryBatch { destination: to.into(), packed: one(properties), ..Default::default() };
    let forward = Forward {
        batch: Some(batch),
        first_sequence: 1,
        floor: 1,
        account: BANK.1.into(),
        ..Forward::default()
    };
    to_home(series, Request::Forward(forward.into()))
}

#[test]
fn an_outbox_forges_no_dead_letter_and_uses_no_others_idempotency_key() {
    let series = series_made_by(SHOP, 0);
    for (to, properties) in [
        ("queue:bank", Properties::default()),
        ("queue:dlq.bank", letter_from("queue:bank")),
        ("queue:orders", letter_from("queue:bank")),
        ("queue:bank", letter_from("queue:orders")),
    ] {
        let mut world = world();
        world.forge((SHOP, HUB), Lane::Homes, forward(series, to, &properties));
        assert_eq!([to, BARRED].map(|it| world.take(BANK, it).len()), [0, 1], "{to}");
    }
    let mut world = world();
    let options = Some(Options { idempotency_key: "k".into(), ..Options::default() });
    let keyed = Properties { options: options.clone(), ..Properties::default() };
    world.forge((SHOP, HUB), Lane::Homes, forward(series, "queue:orders", &keyed));
    world.publish_as(BANK, Message { options, ..message("queue:orders") }).unwrap();
    assert_eq!(world.take(BANK, "queue:orders").len(), 2);
}
