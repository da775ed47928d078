//! Consumers, calls to homes and admin queries.

use spanmq_api::{
    internal::v1::{
        Declare, Edit, EditAction, Lane, Locate, Lookup, Prepare, Read, SetPaused, Survey, ToHome,
        ToRelay, Transaction, envelope::Body, to_home::Request, to_relay::Answer,
    },
    v1::*,
};
use spanmq_engine::{Effect, Input, Question, Reply, doctor::Case, relay::Call};
use spanmq_home::access::Account;

use super::{super::consumer::Consumer, *};

/// Each kind of call, on the bank's queue.
fn calls(token: &str) -> Vec<Call> {
    let (destination, tokens) = (|| String::from("queue:bank"), || vec![token.to_owned()]);
    let edit = |action: EditAction| {
        let (action, selector, to) = (action.into(), "TRUE".into(), "queue:orders".into());
        Call::Edit(Edit { action, destination: destination(), selector, to, ..Edit::default() })
    };
    vec![
        Call::Receive(ReceiveRequest { destination: destination(), ..Default::default() }),
        Call::Ack(AckRequest { tokens: tokens(), ..Default::default() }),
        Call::Commit(CommitRequest { tokens: tokens(), ..Default::default() }),
        Call::Commit(CommitRequest { messages: vec![message("queue:bank")], ..Default::default() }),
        Call::BrowseQueue(BrowseQueueRequest { destination: destination(), ..Default::default() }),
        Call::PurgeQueue(PurgeQueueRequest { destination: destination(), ..Default::default() }),
        Call::RedriveQueue(RedriveQueueRequest {
            destination: destination(),
            ..Default::default()
        }),
        Call::DeleteQueue(DeleteQueueRequest { destination: destination(), ..Default::default() }),
        Call::SetPaused(SetPaused {
            destination: destination(),
            is_paused: true,
            ..Default::default()
        }),
        Call::BackUp(BackUpRequest {
            broker: "b1".into(),
            snapshot: "s".into(),
            ..Default::default()
        }),
        edit(EditAction::Remove),
        edit(EditAction::Move),
    ]
}

#[test]
fn a_leaf_makes_no_call_beyond_its_grants_or_for_another_account() {
    let mut world = world();
    world.publish_as(BANK, message("queue:bank")).unwrap();
    let token = world.take(BANK, "queue:bank").remove(0).token;
    take_over(&mut world);
    for account in [TILL.1, ADMIN.1] {
        for call in calls(&token) {
            assert_denied(world.call_as((SHOP, account), call));
        }
        let listed = world.call_as((SHOP, account), Call::ListQueues(Default::default()));
        assert!(!format!("{listed:?}").contains("queue:bank"), "{listed:?}");
    }
    assert_counted(&mut world, "may not act for mq/admin");
    world.call_as(BANK, Call::Ack(AckRequest { tokens: vec![token], resent: false })).unwrap();
    assert!(world.take(BANK, "queue:bank").is_empty());
}

/// The hub's answer to a forged request.
fn ask(world: &mut World, account: &str, request: Request) -> Body {
    world.tap = Some(Vec::new());
    let (request, account) = (Some(request), account.into());
    let request = Body::ToHome(ToHome { handle: 1 << 40, request, account, for_part: None });
    world.forge((SHOP, HUB), Lane::Homes, request);
    let mut heard = world.tap.take().unwrap().into_iter();
    heard
        .find(|(to, body)| *to == SHOP && matches!(body, Body::ToRelay(_) | Body::ToHome(_)))
        .unwrap()
        .1
}

fn declare(destination: &str, durable: &str, consumer_id: &str) -> Request {
    let [destination, durable, consumer_id] = [destination, durable, consumer_id].map(String::from);
    let subscribe = Some(Subscribe { destination, durable, consumer_id, ..Subscribe::default() });
    Request::Declare(Declare { subscribe, ..Declare::default() }.into())
}

#[test]
fn a_forged_request_is_refused_and_an_honest_one_is_not() {
    let (mut world, bank) = (world(), Account::new(BANK.1).unwrap());
    let (topic, claim) =
        (|| String::from("topic:bank"), format!("queue:/claim.a.{}", bank.seal("a")));
    let commit = Transaction { id: bank.seal("c"), given_id: "c".into(), ..Default::default() };
    let own_durable = "bank/app/audit".into();
    for (account, request) in [
        ("", declare("queue:shop", "", "c")),
        (DEPOT.1, declare("queue:shop", "", "c")),
        (TILL.1, declare("queue:shop", "", "\u{0}1-5-6")),
        (TILL.1, declare("topic:prices", "bank/app/audit", "c")),
        (TILL.1, declare("topic:prices", "the-administrators", "c")),
        (TILL.1, declare(&claim, "", "c")),
        (TILL.1, Request::Transaction(commit)),
        ("", Request::Transaction(Transaction::default())),
        (
            "",
            Request::Purge(PurgeQueueRequest {
                destination: "queue:shop".into(),
                ..Default::default()
            }),
        ),
        (TILL.1, Request::List(ListQueuesRequest { own_durable, ..Default::default() })),
        (TILL.1, Request::Restore(Box::default())),
        (
            TILL.1,
            Request::Rewind(
                RewindSubscriptionRequest { destination: topic(), ..Default::default() }.into(),
            ),
        ),
        ("", Request::Survey(Survey { destination: "queue:>".into(), durable: String::new() })),
        ("", Request::Locate(Locate { destination: topic(), ..Default::default() }.into())),
        ("", Request::Read(Read { destination: topic(), ..Default::default() }.into())),
    ] {
        let asked = format!("{account} {request:?}");
        let Body::ToRelay(ToRelay { answer: Some(Answer::Refusal(refusal)), .. }) =
            ask(&mut world, account, request)
        else {
            panic!("{asked}")
        };
        assert_eq!(Error::from(refusal).reason(), Reason::PermissionDenied, "{asked}");
    }
    let lookup = Request::Lookup(Lookup { topic: topic(), ..Lookup::default() }.into());
    for (request, what) in
        [(Request::Prepare(Prepare::default()), "act for bank/app"), (lookup, "redrive to")]
    {
        assert!(matches!(ask(&mut world, BANK.1, request), Body::ToHome(_)));
        assert_counted(&mut world, what);
    }
    let own = ask(&mut world, TILL.1, declare("topic:prices", "site:s2/local/default/a", "c"));
    assert!(matches!(own, Body::ToRelay(ToRelay { answer: Some(Answer::Done(_)), .. })), "{own:?}");
}

#[test]
fn a_leaf_takes_over_no_consumer_of_another_account() {
    let mut world = world();
    let (destination, consumer_id) = ("queue:shop".into(), "c".into());
    let subscribe = Subscribe { destination, consumer_id, ..Subscribe::default() }.into();
    let client = world.open(BANK, |client| Input::ConsumerConnected {
        client,
        address: String::new(),
        subscribe,
    });
    world.until("it had subscribed", |world| !world.receive(client).is_empty());
    for id in ["c".into(), Account::new(BANK.1).unwrap().seal("c")] {
        ask(&mut world, TILL.1, declare("queue:shop", "", &id));
    }
    assert!(world.receive(client).is_empty());
}

#[test]
fn the_home_ends_a_consumer_whose_leaf_ignores_the_loss_of_its_grant() {
    let mut world = world();
    let subscribe = Subscribe { destination: "queue:shop".into(), ..Subscribe::default() }.into();
    let client = world.open(TILL, |client| Input::ConsumerConnected {
        client,
        address: String::new(),
        subscribe,
    });
    world.publish_as(BANK, message("queue:shop")).unwrap();
    world.wait(100);
    assert_eq!(world.receive(client).len(), 2, "it has subscribed, and holds the message");

    world.give_plan(HUB, &plan_with(2, &[], &["topic:prices"]));
    world.publish_as(BANK, message("queue:shop")).unwrap();
    world.wait(100);
    let [Effect::Close { error: Some(error), .. }] = &world.receive(client)[..] else { panic!() };
    assert_eq!(error.reason(), Reason::PermissionDenied);
    assert_eq!((0..3).flat_map(|_| world.take(BANK, "queue:shop")).count(), 2);
}

#[test]
fn a_consumer_at_a_leaf_with_a_newer_plan_waits_for_the_hub_to_get_it() {
    let (mut world, newer) = (world(), plan_with(2, &[], &["queue:new"]));
    world.give_plan(SHOP, &newer);
    let mut worker =
        Consumer::new(Subscribe { destination: "queue:new".into(), ..Subscribe::default() });
    world.account = TILL.1;
    worker.connect(&mut world, SHOP);
    world.pass(1_000, |world| assert!(worker.read(world) && !worker.is_attached));
    world.give_plan(HUB, &newer);
    world.until("it was attached", |world| worker.read(world) && worker.is_attached);
}

fn query(world: &mut World, by: Caller, question: Question) -> Result<Reply, Error> {
    let client = world.open(by, |client| Input::Ask { client, question });
    world.reply_to(client)
}

#[test]
fn a_leaf_with_no_admin_sees_how_the_network_stands_and_no_more() {
    let mut world = world();
    world.publish_as(BANK, message("queue:bank")).unwrap();
    let producer = world.start_publishing(BANK, message("queue:bank"));
    world.wait(2_000);
    let diagnose = || Question::Diagnose(Case { filter: None, overview: Some(Default::default()) });
    let shown =
        |world: &mut World, by, question| format!("{:?}", query(world, by, question).unwrap());
    assert!(shown(&mut world, ADMIN, diagnose()).contains("queue:bank"));
    let Ok(Reply::Diagnosis(found)) = query(&mut world, TILL, diagnose()) else { panic!() };
    assert_eq!(found.findings, []);
    let Ok(Reply::Topology(topology)) = query(&mut world, TILL, Question::Topology(None)) else {
        panic!()
    };
    assert_eq!(topology.unreachable, [""; 0]);
    assert_denied(query(&mut world, TILL, Question::Stats(None)));

    let Ok(Reply::Clients(all)) = query(&mut world, ADMIN, Question::Clients(String::new())) else {
        panic!()
    };
    take_over(&mut world);
    world.receive(producer);
    for account in [TILL.1, ADMIN.1] {
        let id = all.producers[0].id.clone();
        for question in [
            Question::Clients(String::new()),
            Question::Quit(id),
            Question::Forget("b1".into()),
            Question::Stats(None),
        ] {
            world.denials.clear();
            assert!(!shown(&mut world, (SHOP, account), question).contains("queue:bank"));
            assert_eq!(world.denials.len(), 2, "the two other brokers refuse it");
        }
    }
    assert!(world.receive(producer).is_empty(), "it was not made to quit");
}
