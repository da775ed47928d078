//! A leaf that has been taken over, and one that is honest. A broker lies here by having a plan of
//! its own, by serving an account that is not its site's, or by a forged envelope.

mod bridges;
mod garbled;
mod homes;
mod live;
mod publishing;
mod requests;

use spanmq_api::{
    Error, Reason,
    internal::v1::{Grant, Plan, Rule},
    v1::Message,
};

use super::{
    leaves::{self, ALL, Caller, grant},
    plan,
    world::World,
};

const HUB: u32 = 1;
/// A leaf that is the home of nothing.
const SHOP: u32 = 2;
/// A leaf that is the home of all that starts with `east`.
const EAST: u32 = 3;
const ADMIN: Caller = (HUB, "mq/admin");
const BANK: Caller = (HUB, "bank/app");
const TILL: Caller = (SHOP, "s2/local/default");
const DEPOT: Caller = (EAST, "s3/local/default");

/// With these grants for the shop.
fn plan_with(epoch: u64, publish: &[&str], consume: &[&str]) -> Plan {
    let mut plan = plan(epoch, &[(SHOP, HUB), (EAST, HUB)]);
    leaves::assign(&mut plan);
    let east = ["queue:east.>", "topic:east.>"];
    let rule = |it: &str| Rule { pattern: it.into(), home: Some(EAST), ..Rule::default() };
    plan.rules = east.map(rule).into();
    let access = plan.access.as_mut().unwrap();
    access.administrator = ADMIN.1.into();
    access.grants = vec![
        grant(TILL.1, publish, consume),
        Grant { admin: true, ..grant(ADMIN.1, ALL, ALL) },
        grant(BANK.1, ALL, ALL),
        grant(DEPOT.1, &east, &east),
    ];
    plan
}

fn usual_plan() -> Plan {
    plan_with(1, &["queue:orders", "topic:sales"], &["queue:shop", "topic:prices"])
}

fn world() -> World {
    let mut world = World::new(0, &usual_plan());
    world.tap = Some(Vec::new());
    world
}

/// The shop gives itself every grant.
fn take_over(world: &mut World) {
    let mut plan = plan_with(1, ALL, ALL);
    plan.access.as_mut().unwrap().grants[0].admin = true;
    world.give_plan(SHOP, &plan);
}

fn give_all(world: &mut World, plan: &Plan) {
    [HUB, SHOP, EAST].into_iter().for_each(|broker| world.give_plan(broker, plan));
}

fn message(destination: &str) -> Message {
    Message { destination: destination.into(), body: vec![0; 16].into(), ..Message::default() }
}

#[track_caller]
fn assert_denied<T: std::fmt::Debug>(result: Result<T, Error>) {
    let error = result.unwrap_err();
    assert_eq!(error.reason(), Reason::PermissionDenied, "{error}");
}

/// Checks that a refusal has been counted since the last look.
#[track_caller]
fn assert_counted(world: &mut World, what: &str) {
    let denials = std::mem::take(&mut world.denials);
    assert!(denials.iter().any(|it| it.message().contains(what)), "{what}: {denials:?}");
}
