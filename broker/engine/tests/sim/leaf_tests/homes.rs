//! A leaf as a home: what it does for any account, and what it cannot pass itself off as.

use spanmq_api::{
    Lease, Token,
    internal::v1::{
        Appended, Deliver, Edit, EditAction, Handover, HomeMap, HomeNews, Lane, Move, QueueCreated,
        Records, ToRelay, Transfer, envelope::Body, to_relay::Answer,
    },
    v1::{
        AckRequest, CommitRequest, DeliveryBatch, NackRequest, RedriveQueueRequest, Subscribe,
        TokenRange,
    },
};
use spanmq_engine::{Input, relay::Call};
use spanmq_home::access::{Account, series_of};

use super::{
    super::{mover, producer::Producer},
    *,
};

fn held(world: &mut World, queue: &str) -> String {
    world.publish_as(BANK, message(queue)).unwrap();
    world.take(BANK, queue).remove(0).token
}

fn ack(token: String) -> Call {
    Call::Ack(AckRequest { tokens: vec![token], resent: false })
}

#[test]
fn any_account_commits_across_a_leafs_queue_and_others() {
    let mut world = world();
    let [east, hub] = ["queue:east.in", "queue:in"].map(|it| held(&mut world, it));
    let other = held(&mut world, "queue:east.in");
    for (id, tokens, to) in [
        ("a", vec![east.clone(), hub.clone()], vec!["queue:out"]),
        ("b", vec![other], vec!["queue:out"]),
        ("c", Vec::new(), vec!["queue:east.out", "queue:out"]),
    ] {
        let messages = to.into_iter().map(message).collect();
        let commit = CommitRequest { id: id.into(), tokens, messages, ..Default::default() };
        (0..2).for_each(|_| _ = world.call_as(BANK, Call::Commit(commit.clone())).unwrap());
    }
    let own = CommitRequest {
        id: "d".into(),
        messages: vec![message("queue:east.out"), message("queue:orders")],
        ..Default::default()
    };
    assert_denied(world.call_as(TILL, Call::Commit(own.clone())));
    let own = CommitRequest { id: "e".into(), messages: own.messages[1..].into(), ..own };
    world.call_as(TILL, Call::Commit(own)).unwrap();
    world.denials.clear();
    world.wait(200);
    let queues = ["queue:out", "queue:east.out", "queue:orders"];
    assert_eq!(queues.map(|it| world.take(BANK, it).len()), [3, 1, 1]);
    for token in [east, hub] {
        assert_eq!(world.call_as(BANK, ack(token)).unwrap_err().reason(), Reason::StaleToken);
    }
    assert_eq!(world.denials, []);
}

#[test]
fn dead_letters_leave_a_leaf_and_go_back_and_a_move_beyond_its_grants_is_refused() {
    let mut world = world();
    let tokens = vec![held(&mut world, "queue:east.in")];
    world
        .call_as(BANK, Call::Nack(NackRequest { tokens, reject: true, ..Default::default() }))
        .unwrap();
    world.wait(200);
    let redrive =
        RedriveQueueRequest { destination: "queue:dlq.east.in".into(), ..Default::default() };
    world.call_as(ADMIN, Call::RedriveQueue(redrive)).unwrap();
    world.wait(200);
    assert_eq!(world.denials, []);

    let (action, selector) = (EditAction::Move.into(), "TRUE".into());
    let edit = Edit {
        action,
        destination: "queue:east.in".into(),
        selector,
        to: "queue:bank".into(),
        ..Edit::default()
    };
    assert_denied(world.call_as(ADMIN, Call::Edit(edit)));
    assert_eq!(world.take(BANK, "queue:east.in").len(), 1);
}

#[test]
fn a_leaf_confirms_nothing_for_another_home() {
    let mut world = world();
    world.cut(EAST, HUB);
    world.account = BANK.1;
    let mut producer = Producer::new(0, "queue:east.in", false).at(&mut world, HUB);
    producer.publish(&mut world, 1, 16);
    let id = Account::new(BANK.1).unwrap().seal("p0");
    let series = series_of(&producer.destination, "persistent", &id);
    let confirm = Appended { series, next_sequence: 2, ..Appended::default() };
    world.forge((SHOP, HUB), Lane::Homes, Body::Appended(confirm));
    assert!(!producer.poll(&mut world));
    assert_counted(&mut world, "whose home it is not");
}

#[test]
fn a_leaf_answers_no_consumer_of_another_home_and_delivers_only_its_own() {
    let mut world = world();
    let consumers = ["queue:bank", "queue:bank.*", "queue:east.in"].map(|queue| {
        let subscribe = Subscribe { destination: queue.into(), ..Subscribe::default() }.into();
        world.open(BANK, |client| Input::ConsumerConnected {
            client,
            address: String::new(),
            subscribe,
        })
    });
    world.wait(200);
    consumers.iter().for_each(|it| assert_eq!(world.receive(*it).len(), 1));
    let deliver = |destination: &str, home| {
        let tokens =
            Some(TokenRange { lease: Lease::new(home, 1, 1, 0).0, first_offset: 1, count: 1 });
        let batches = vec![DeliveryBatch {
            destination: destination.into(),
            tokens,
            packed: vec![0, 0].into(),
            ..Default::default()
        }];
        Answer::Deliver(Deliver { batches, ..Deliver::default() })
    };
    let refusal = Answer::Refusal(Error::new(Reason::NotFound, "forged").into());
    let mut to_all = |from, answer: Answer| {
        for handle in 0..10 {
            let answer = Some(answer.clone());
            world.forge((from, HUB), Lane::Homes, Body::ToRelay(ToRelay { handle, answer }));
        }
        consumers.map(|it| world.receive(it).len())
    };
    assert_eq!(to_all(SHOP, refusal), [0, 0, 0]);
    assert_eq!(to_all(EAST, deliver("queue:east.in", EAST)), [0, 0, 1]);
    assert_eq!(to_all(EAST, deliver("queue:bank", EAST)), [0, 0, 0]);
    assert_eq!(to_all(EAST, deliver("queue:east.in", HUB)), [0, 0, 0]);
    assert_counted(&mut world, "deliver what it is not the home of");
}

#[test]
fn a_leaf_changes_no_home_and_adopts_no_token() {
    let mut world = world();
    let token = held(&mut world, "queue:bank");
    let adopted = vec![Lease(token.parse::<Token>().unwrap().lease).origin()];
    let to = Some(HomeMap { default_home: EAST, ..HomeMap::default() });
    let handovers = vec![Handover { source: HUB, target: EAST }];
    let change = Move { generation: 9, from: Some(HomeMap::of(&usual_plan())), to, handovers };
    for (from, change) in [(EAST, Some(change)), (EAST, None), (SHOP, None)] {
        let news = HomeNews { change, adopted: adopted.clone(), ..HomeNews::default() };
        world.forge((from, HUB), Lane::Homes, Body::HomeNews(news.into()));
    }
    assert_eq!(world.engine(HUB).unwrap().wiring().policy().generation(), 0);
    world.call_as(BANK, ack(token)).unwrap();
}

fn finish_move(world: &mut World, plan: &mut Plan) {
    give_all(world, plan);
    world.until("the move was over", |world| {
        let mut reports = |broker| {
            let report = world.engine(broker)?.report();
            Some((report.epoch, report.holdings?))
        };
        if mover::advance(plan, &mut reports) {
            // The leaves hear first, and the hub does not take their word.
            [SHOP, EAST].into_iter().for_each(|broker| world.give_plan(broker, plan));
            world.wait(300);
            world.give_plan(HUB, plan);
        }
        plan.moving.is_none()
    });
}

#[test]
fn a_queue_moves_to_a_leaf_and_back_with_its_tokens() {
    let (mut world, mut plan) = (world(), usual_plan());
    for home in [HUB, EAST] {
        let token = held(&mut world, "queue:east.in");
        world.publish_as(BANK, message("queue:east.waiting")).unwrap();
        let mut homes = HomeMap::of(&plan);
        homes.rules[0].home = home;
        assert!(mover::begin(&mut plan, homes));
        finish_move(&mut world, &mut plan);
        world.call_as(BANK, ack(token)).unwrap();
    }
    assert_eq!(world.take(BANK, "queue:east.waiting").len(), 2);
}

#[test]
fn a_leaf_hands_over_only_what_the_plan_moves_from_it() {
    let (mut world, mut plan) = (world(), usual_plan());
    let mut homes = HomeMap::of(&plan);
    homes.rules[0].home = HUB;
    mover::begin(&mut plan, homes);
    world.give_plan(HUB, &plan);
    let queue =
        |name: &str| vec![QueueCreated { queue: 1, pattern: name.into(), ..Default::default() }];
    for (from, generation, created) in
        [(SHOP, 0, Vec::new()), (SHOP, 2, queue("queue:east.in")), (EAST, 2, queue("queue:bank"))]
    {
        let records = Some(Records::default());
        let transfer =
            Transfer { generation, begins: true, created, records, ..Transfer::default() };
        world.forge((from, HUB), Lane::Homes, Body::Transfer(transfer.into()));
        assert_counted(&mut world, "hand over what the plan does not move");
    }
}
