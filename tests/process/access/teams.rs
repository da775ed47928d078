//! The `manage` grant: a team looks after its own destinations, and no other team's.

use serde_json::json;
use spanmq_client::{Choice, Holder, Message, Subscription};

use crate::harness::{
    Shape, eventually, message,
    tokens::{ADMIN, Guarded, assert_denied},
};

const SHOP: &str = "shop/ops";

async fn network() -> Guarded {
    let rules = json!([
        {"serviceAccount": "shop/*", "manage": ["queue:shop.>", "queue:dlq.shop.>", "topic:shop.>"]},
        {"serviceAccount": "bank/app", "consume": ["topic:shop.>"]},
    ]);
    let limit = json!([{"match": "queue:shop.>", "maxBytes": "1Mi"}]);
    Guarded::start(Shape::chain().with("access", json!({"rules": rules})).rules(limit)).await
}

#[tokio::test]
async fn a_team_lists_browses_purges_and_traces_only_its_own() {
    let network = network().await;
    let (admin, team) = (network.client("a", ADMIN).await, network.client("c", SHOP).await);
    let bank = network.client("a", "bank/app").await;
    let _theirs =
        bank.subscribe(Subscription::new("topic:shop.sold").durable("audit")).await.unwrap();
    let producer = admin.producer().await.unwrap();
    let own = producer.publish(Message::new("queue:shop.orders", "ours")).await.unwrap();
    let other = producer.publish(Message::new("queue:bank.in", "theirs")).await.unwrap();

    let listed = team.queues("").await.unwrap();
    let seen = Vec::from_iter(listed.queues.iter().map(|it| (&*it.name, it.depth, it.max_bytes)));
    assert_eq!((seen, listed.omitted), (vec![("queue:shop.orders", 1, Some(1 << 20))], 0));
    let browsed = team.queue("queue:shop.orders").browse("").next().await.unwrap().unwrap();
    assert_eq!(browsed.body(), b"ours");
    assert_denied(team.queue("queue:bank.in").browse("").next().await, "manage queue:bank.in");
    assert_denied(team.queue("queue:bank.in").purge().await, "manage queue:bank.in");
    assert_denied(team.queue("queue:shop.orders").delete().await, "Admin calls");
    assert_denied(team.subscribe("queue:shop.orders").await, "consume");

    let run = async |command: String| {
        network.spanmq("c", &format!("{command} {}", network.flag(SHOP))).exit().await
    };
    assert!(run(format!("trace {own}")).await.text().contains("stored"));
    run(format!("trace {other}")).await.assert_failed(1, "manage where that message went");
    let purge_theirs = "queue purge topic:shop.sold --durable bank/app/audit --yes";
    run(purge_theirs.into()).await.assert_failed(1, "manage the durable subscription");
    for command in ["stats", "clients", "doctor", "topology"] {
        run(command.into()).await.assert_failed(1, "Admin calls");
    }
    assert_eq!(team.queue("queue:shop.orders").purge().await.unwrap(), 1);
}

#[tokio::test]
async fn a_team_redrives_its_dead_letters() {
    let network = network().await;
    let (admin, team) = (network.client("a", ADMIN).await, network.client("c", SHOP).await);
    admin
        .producer()
        .await
        .unwrap()
        .publish(Message::new("queue:shop.orders", "again"))
        .await
        .unwrap();
    let mut worker = admin.subscribe("queue:shop.orders").await.unwrap();
    message(&mut worker).await.reject();
    let dead = team.queue("queue:dlq.shop.orders");
    eventually(true, async || dead.browse("").next().await.is_ok_and(|it| it.is_some())).await;
    let redriven = network.spanmq(
        "c",
        &format!("queue redrive queue:dlq.shop.orders -o json {}", network.flag(SHOP)),
    );
    assert_eq!(redriven.exit().await.json()["redriven"], 1);
    assert_eq!(message(&mut worker).await.body(), b"again");
}

#[tokio::test]
async fn a_team_changes_only_its_own_and_moves_only_between_its_own() {
    let network = network().await;
    let (admin, team) = (network.client("a", ADMIN).await, network.client("c", SHOP).await);
    let producer = admin.producer().await.unwrap();
    for name in ["queue:shop.orders", "queue:bank.in"] {
        producer.publish(Message::new(name, "m")).await.unwrap();
    }
    let (own, other) = (team.queue("queue:shop.orders"), team.queue("queue:bank.in"));
    let (all, words) = (Choice::Selector("TRUE"), "manage queue:bank.in");
    assert_denied(other.remove(all).await, words);
    assert_denied(other.release(None).await, words);
    assert_denied(other.pause().await, words);
    assert_denied(other.resume().await, words);
    assert_denied(other.move_to("queue:shop.orders", all).await, words);
    assert_denied(own.move_to("queue:bank.in", all).await, words);
    eventually(true, async || network.log().contains(words)).await;

    own.pause().await.unwrap();
    own.resume().await.unwrap();
    assert_eq!(own.release(None).await.unwrap().count, 0);
    assert_eq!(own.move_to("queue:shop.parked", all).await.unwrap().count, 1);
    assert_eq!(own.remove(all).await.unwrap().count, 0);
}

#[tokio::test]
async fn a_consumer_that_browses_is_not_told_who_else_consumes() {
    let network = network().await;
    let (admin, bank) = (network.client("a", ADMIN).await, network.client("c", "bank/app").await);
    let mut consumer =
        bank.subscribe(Subscription::new("topic:shop.sold").durable("d")).await.unwrap();
    admin.producer().await.unwrap().publish(Message::new("topic:shop.sold", "m")).await.unwrap();
    let _held = message(&mut consumer).await;
    let holder = async |client: &spanmq_client::Client| {
        let mut browser = client.queue("topic:shop.sold").durable("bank/app/d").browse("");
        browser.next_with_state().await.unwrap().unwrap().1.holder.unwrap()
    };
    assert_eq!((holder(&admin).await.broker, holder(&bank).await), ("c".into(), Holder::default()));
}
