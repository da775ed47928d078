//! The ways round a grant that must stay shut: tokens, commits, dead letters, replies, and the
//! names that another account has chosen.

use bytes::BytesMut;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use spanmq_api::{Reason, packed, v1};
use spanmq_client::{Message, Subscription};

use crate::harness::{
    Shape, eventually, in_time, message, raw, take, text,
    tokens::{ADMIN, Guarded, assert_denied, assert_refused},
};

const APP: &str = "default/app";
const OTHER: &str = "default/other";
const SHOP: &str = "shop/checkout";

fn ruled(shape: Shape, rules: Value) -> Shape {
    shape.with("access", json!({"rules": rules}))
}

fn shop() -> Shape {
    let own = ["queue:shop.>"];
    ruled(Shape::chain(), json!([{"serviceAccount": SHOP, "publish": own, "consume": own}]))
}

async fn put(network: &Guarded, account: &str, message: Message<'_>) {
    network.client("a", account).await.producer().await.unwrap().publish(message).await.unwrap();
}

async fn token_from(network: &Guarded, account: &str, from: &str, durable: &str) -> Vec<String> {
    let (destination, durable) = (from.into(), durable.into());
    let request = v1::ReceiveRequest { destination, durable, ..Default::default() };
    let received = in_time(from, network.stub("c", account).receive(request)).await.unwrap();
    vec![received.into_inner().deliveries.remove(0).token]
}

fn commit(id: &str, tokens: &[String], to: &[&str]) -> v1::CommitRequest {
    let messages = to.iter().map(|to| raw::message(to, "x")).collect();
    v1::CommitRequest { id: id.into(), tokens: tokens.into(), messages, ..Default::default() }
}

#[tokio::test]
async fn a_token_settles_nothing_past_a_grant_and_a_commit_is_refused_whole() {
    let network = Guarded::start(shop()).await;
    for to in ["queue:pay", "queue:shop.in"] {
        put(&network, APP, Message::new(to, "x")).await;
    }
    let foreign = token_from(&network, APP, "queue:pay", "").await;
    let own = token_from(&network, SHOP, "queue:shop.in", "").await;
    let (mut stub, not_its) = (network.stub("a", SHOP), "shop/checkout may not consume");
    let tokens = || foreign.clone();
    assert_denied(stub.ack(v1::AckRequest { tokens: tokens(), resent: false }).await, not_its);
    assert_denied(
        stub.nack(v1::NackRequest { tokens: tokens(), ..Default::default() }).await,
        not_its,
    );
    assert_denied(stub.commit(commit("1", &foreign, &["queue:shop.out"])).await, not_its);
    let mixed = commit("2", &own, &["queue:shop.out", "queue:pay"]);
    assert_denied(stub.commit(mixed).await, "publish to queue:pay");
    let mut steering = commit("3", &own, &["queue:shop.out"]);
    steering.messages[0].options.get_or_insert_default().reply_to = "queue:pay".into();
    assert_denied(stub.commit(steering).await, "cannot ask for a reply there");

    let first = v1::ConsumeRequest {
        subscribe: Some(v1::Subscribe {
            destination: "queue:shop.in".into(),
            ..Default::default()
        }),
        settle: Some(v1::Settle { id: 1, tokens: tokens(), ..Default::default() }),
        ..Default::default()
    };
    let responses = stub.consume(stream::iter([first])).await.unwrap().into_inner();
    let mut settled = Box::pin(responses.filter_map(async |it| it.unwrap().settled));
    assert_eq!(in_time("an answer", settled.next()).await.unwrap().stale, 1);
    assert_eq!(network.queues().await, ["queue:pay 1", "queue:shop.in 1"]);

    // What was committed is not reported as refused when it is asked about after a revocation.
    let good = commit("4", &own, &["queue:shop.out"]);
    let ids = stub.commit(good.clone()).await.unwrap().into_inner();
    let less = json!([{"serviceAccount": SHOP, "consume": ["topic:t"]}]);
    network.reshape(ruled(Shape::chain(), less)).await;
    assert_eq!(stub.commit(good).await.unwrap().into_inner(), ids);
    network.stub("a", APP).ack(v1::AckRequest { tokens: foreign, resent: false }).await.unwrap();
    assert_eq!(network.queues().await, ["queue:pay 0", "queue:shop.in 0", "queue:shop.out 1"]);
}

#[tokio::test]
async fn a_durable_name_is_its_accounts_own_and_an_admin_reaches_any() {
    let network = Guarded::start(Shape::chain()).await;
    let named = |name: &str| Subscription::new("topic:t").durable(name);
    let longest = "n".repeat(255);
    for (account, name) in
        [(APP, "audit"), (OTHER, "default/app/audit"), (ADMIN, "audit"), (APP, &longest)]
    {
        let consumer = network.client("a", account).await.subscribe(named(name)).await.unwrap();
        consumer.close().await.unwrap();
    }
    let other = network.client("c", OTHER).await;
    assert_refused(other.subscribe(named(&"n".repeat(256))).await, Reason::InvalidName, "255");
    let mut same_name = other.subscribe(named("audit").selector("1 = 1")).await.unwrap();
    put(&network, APP, Message::new("topic:t", "x")).await;
    assert_eq!(take(&mut same_name, 1).await, ["x"]);
    let tokens = token_from(&network, APP, "topic:t", "audit").await;
    let stolen = network.stub("a", OTHER).ack(v1::AckRequest { tokens, resent: false }).await;
    assert_denied(stolen, "default/other may not consume");
    same_name.close().await.unwrap();

    let stored = [
        ("audit", 1),
        ("default/app/audit", 1),
        (&format!("default/app/{longest}"), 1),
        ("default/other/audit", 0),
        ("default/other/default/app/audit", 1),
    ];
    assert_eq!(network.queues().await, stored.map(|(name, size)| format!("topic:t {name} {size}")));
    let admin = network.client("a", ADMIN).await;
    for (name, size) in stored {
        assert_eq!(admin.queue("topic:t").durable(name).delete().await, Ok(size));
    }
}

#[tokio::test]
async fn ids_and_keys_that_another_account_has_used_suppress_nothing() {
    let outbox =
        json!([{"name": "a", "storeAndForward": {"enabled": true}}, {"name": "b"}, {"name": "c"}]);
    let network = Guarded::start(Shape::chain().with("brokers", outbox)).await;
    let mut streams = Vec::new();
    // The third round is a repeat, and so must add nothing.
    for (round, account) in [APP, OTHER, APP].into_iter().enumerate() {
        let mut stub = network.stub("c", account);
        let mut batch = BytesMut::new();
        packed::push(&mut batch, &v1::Properties::default(), b"x");
        let (destination, packed) = ("queue:producer".into(), batch.freeze());
        let request = v1::ProduceRequest {
            open: Some(v1::OpenProducer { producer_id: "same".into(), ..Default::default() }),
            batches: vec![v1::Batch {
                destination,
                first_sequence: 1,
                floor: 1,
                packed,
                transient: false,
            }],
            ..Default::default()
        };
        let requests = stream::iter([request]).chain(stream::pending());
        let mut responses = stub.produce(requests).await.unwrap().into_inner();
        while responses.message().await.unwrap().unwrap().batch_outcomes.is_empty() {}
        streams.push(responses);

        stub.commit(commit("same", &[], &["queue:commit"])).await.unwrap();
        let mut keyed = commit(&round.to_string(), &[], &["queue:key.commit"]);
        keyed.messages[0].options.get_or_insert_default().idempotency_key = "same".into();
        stub.commit(keyed).await.unwrap();
        for (broker, to) in [("a", "queue:key.outbox"), ("c", "queue:key.direct")] {
            let producer = network.client(broker, account).await.producer().await.unwrap();
            producer.publish(Message::new(to, "x").idempotency_key("same")).await.unwrap();
        }
    }
    let admin = network.client("a", ADMIN).await;
    eventually(0, async || admin.queues("").await.unwrap().outboxes.len()).await;
    let names = ["commit", "key.commit", "key.direct", "key.outbox", "producer"];
    assert_eq!(network.queues().await, names.map(|name| format!("queue:{name} 2")));

    // A lower generation of the same consumer would be turned away.
    for (account, generation) in [(APP, 9), (OTHER, 1)] {
        let (destination, consumer_id) = ("queue:producer".into(), "same".into());
        let request =
            v1::ReceiveRequest { destination, consumer_id, generation, ..Default::default() };
        network.stub("c", account).receive(request).await.unwrap();
    }
    assert_eq!(admin.queues("queue:producer").await.unwrap().queues[0].inflight, 2);
}

#[tokio::test]
async fn a_reply_needs_no_grant_and_only_its_requester_reads_it() {
    let rules = json!([
        {"serviceAccount": SHOP, "publish": ["queue:quote"]},
        {"serviceAccount": "bank/quotes", "consume": ["queue:quote"]},
    ]);
    let network = Guarded::start(ruled(Shape::chain(), rules)).await;
    let (shop, bank) = (network.client("a", SHOP).await, network.client("c", "bank/quotes").await);
    let admin = network.client("a", ADMIN).await;
    let mut snoops = Vec::new();
    for to in ["topic:>".into(), Subscription::new("topic:>").durable("all")] {
        snoops.push(admin.subscribe(to).await.unwrap());
    }
    let mut requests = bank.subscribe("queue:quote").await.unwrap();
    let respond = async {
        let request = message(&mut requests).await;
        let sealed = request.reply_to().unwrap();
        let bare = sealed.rsplit_once('.').unwrap().0;
        assert_denied(bank.subscribe(sealed.as_str()).await, "not a reply address of bank/quotes");
        let durable = Subscription::new(bare).durable("d");
        assert_refused(bank.subscribe(durable).await, Reason::InvalidRequest, "no durable");
        let mut own = bank.subscribe(bare).await.unwrap();

        let producer = bank.producer().await.unwrap();
        assert_denied(producer.publish(Message::new(bare, "x")).await, "no owner");
        let delayed = request.reply("x").unwrap().delay(std::time::Duration::from_secs(1));
        assert_denied(producer.publish(delayed).await, "cannot have a delay");
        producer.publish(request.reply("2412").unwrap()).await.unwrap();
        own.try_receive().await.unwrap().is_none()
    };
    let (reply, saw_nothing) =
        tokio::join!(shop.request(Message::new("queue:quote", "gold")), respond);
    assert_eq!((text(reply.unwrap()).as_str(), saw_nothing), ("2412", true));
    put(&network, APP, Message::new("topic:t", "first")).await;
    for snoop in &mut snoops {
        assert_eq!(text(message(snoop).await), "first");
    }

    let producer = shop.producer().await.unwrap();
    let steering = Message::new("queue:quote", "x").reply_to("queue:pay");
    assert_denied(producer.publish(steering).await, "publish to queue:pay, so it cannot ask");
    producer.publish(Message::new("queue:quote", "x").reply_to("queue:quote")).await.unwrap();
}

#[tokio::test]
async fn a_dead_letter_is_read_and_redriven_only_within_grants() {
    let rules = json!([
        {"serviceAccount": SHOP, "publish": ["queue:shop.>"], "consume": ["queue:shop.>"]},
        {"serviceAccount": "ops/mend", "admin": true, "consume": ["queue:dead"], "publish": ["queue:shop.>"]},
        {"serviceAccount": "ops/watch", "admin": true, "publish": ["queue:>"]},
    ]);
    let dying = json!([{"match": "queue:>", "maxDeliveries": 1, "deadLetter": "queue:dead"}]);
    let network = Guarded::start(ruled(Shape::single().rules(dying), rules)).await;
    for (account, queue) in [(SHOP, "queue:shop.in"), (APP, "queue:pay")] {
        put(&network, account, Message::new(queue, "x")).await;
        let mut consumer = network.client("a", account).await.subscribe(queue).await.unwrap();
        message(&mut consumer).await.nack().await.unwrap();
        consumer.close().await.unwrap();
    }
    let sizes = async |sizes: [u32; 3]| {
        let lines = ["dead", "pay", "shop.in"].iter().zip(sizes);
        let lines = lines.map(|(name, size)| format!("queue:{name} {size}")).collect();
        eventually(lines, async || network.queues().await).await;
    };
    sizes([2, 0, 0]).await;

    let shop = network.client("a", SHOP).await;
    assert_denied(shop.subscribe("queue:dead").await, "consume queue:dead");
    let mut forged = raw::message("queue:shop.in", "x");
    let value = Some(v1::header_value::Value::Text("queue:pay".into()));
    forged
        .headers
        .insert("spanmq-dead-destination".into(), v1::HeaderValue { value, ..Default::default() });
    let forged =
        network.stub("a", SHOP).publish(v1::PublishRequest { message: Some(forged) }).await;
    assert_refused(forged, Reason::ReservedHeader, "reserved");

    let redrive = async |account| {
        network.client("a", account).await.queue("queue:dead").redrive("", None).await
    };
    assert_denied(redrive("ops/watch").await, "consume queue:dead");
    assert_eq!(redrive("ops/mend").await, Ok(1));
    sizes([1, 0, 1]).await;
    assert_eq!(redrive(ADMIN).await, Ok(1));
    sizes([0, 1, 1]).await;
}
