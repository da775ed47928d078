//! Homes, links and removals across sites, and what the commands show of them.

use serde_json::{Value, json};
use spanmq_client::Message;
use tokio::net::TcpSocket;

use super::hub_and_shop;
use crate::{
    harness::{
        eventually, numbers,
        sites::{FirstCluster, Gateway, Machine},
        take,
        tokens::ADMIN,
    },
    moving::flows_through,
};

fn with(mut spec: Value, field: &str, value: Value) -> Value {
    spec[field] = value;
    spec
}

/// From links such as `"a>b"`.
fn links(text: &str) -> Value {
    let pairs = text.split(' ').filter_map(|link| link.split_once('>'));
    pairs.map(|(from, to)| json!({"from": from, "to": to})).collect()
}

/// The broker `east` of site `us`, exposed on a port that stays free for it while the socket is kept.
fn exposed_east() -> (Value, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let expose = json!({"host": "127.0.0.1", "port": socket.local_addr().unwrap().port()});
    (json!({"name": "east", "site": "us", "expose": expose}), socket)
}

/// These fields of each item, with spaces between fields and commas between items.
fn fields(list: &Value, keys: &[&str]) -> String {
    let item =
        |it: &Value| Vec::from_iter(keys.iter().filter_map(|key| it[key].as_str())).join(" ");
    Vec::from_iter(list.as_array().unwrap().iter().map(item)).join(", ")
}

async fn topology(first: &FirstCluster, list: &str, keys: &[&str]) -> String {
    fields(&first.json("topology").await[list], keys)
}

/// Waits until `doctor` says this in the first cluster.
async fn finds(first: &FirstCluster, text: &str) {
    let look = async || {
        let said = first.run("doctor").await.text();
        if said.contains(text) { text.into() } else { said }
    };
    eventually(text.to_owned(), look).await;
}

#[tokio::test]
async fn a_busy_queue_moves_to_a_site_on_to_another_and_back() {
    let brokers =
        json!([{"name": "a"}, {"name": "east", "site": "us"}, {"name": "west", "site": "eu"}]);
    let flow = ["queue:flow"];
    let rules = json!([
        {"serviceAccount": "us/local/default", "publish": flow},
        {"serviceAccount": "eu/local/default", "consume": flow, "manage": flow},
    ]);
    let homed = |home: &str| {
        let destinations = json!([{"match": "queue:flow", "home": home}]);
        json!({"brokers": brokers, "destinations": destinations, "access": {"rules": rules}})
    };
    let first = FirstCluster::start(homed("a")).await;
    let (us, eu) = tokio::join!(first.join("us"), first.join("eu"));
    let moves = async {
        for home in ["east", "west", "a"] {
            first.edit(homed(home));
            let homes = async || fields(&first.json("queue ls").await["queues"], &["home"]);
            eventually(home.to_owned(), homes).await;
        }
    };
    flows_through(&us.client("east").await, &eu.client("west").await, moves).await;
}

#[tokio::test]
async fn a_queues_partitions_lie_in_two_sites_and_keep_each_keys_order() {
    let rule = json!({"match": "queue:clicks", "partitions": 4, "homes": ["a", "east"]});
    let brokers = json!([{"name": "a"}, {"name": "east", "site": "us"}]);
    let first = FirstCluster::start(json!({"brokers": brokers, "destinations": [rule]})).await;
    let us = first.join("us").await;
    let producer = us.client("east").await.producer().await.unwrap();
    for number in 0..200 {
        let (body, key) = (number.to_string(), (number % 20).to_string());
        producer.send(Message::new("queue:clicks", &body).key(key)).await.unwrap();
    }
    producer.close().await.unwrap();
    let partitions = first.json("queue ls").await["queues"][0]["partitions"].take();
    assert_eq!(fields(&partitions, &["home"]), "a, east, a, east");
    assert!(partitions.as_array().unwrap().iter().all(|it| it["depth"] != 0), "{partitions}");

    let mut worker = first.client("a", ADMIN).await.subscribe("queue:clicks").await.unwrap();
    let by_key = |mut bodies: Vec<String>| {
        bodies.sort_by_key(|body| body.parse::<u32>().unwrap() % 20);
        bodies
    };
    assert_eq!(by_key(take(&mut worker, 200).await), by_key(numbers(0..200)));
}

#[tokio::test]
async fn a_spare_link_to_another_site_takes_over_with_no_operator() {
    let ((east, _port), other) = (exposed_east(), Gateway::new().await);
    let brokers = json!([
        {"name": "a"}, {"name": "b", "expose": other.expose()}, east, {"name": "till", "site": "shop"},
    ]);
    let links = links("b>a east>b till>a till>east");
    let first =
        FirstCluster::start(json!({"brokers": brokers, "links": links, "defaultHome": "a"})).await;
    other.lead_to(first.address("b"));
    let (_us, shop) = tokio::join!(first.join("us"), first.join("shop"));
    let states = async || topology(&first, "bridges", &["from", "to", "state"]).await;
    let usual = "b a Up, east b Up, till a Up, till east Standby";
    eventually(usual.to_owned(), states).await;

    let _frozen = first.freeze_operator();
    let cut = async {
        first.gateway.cut();
        eventually(true, async || states().await.contains("till east Up")).await;
    };
    flows_through(&shop.client("till").await, &first.client("a", ADMIN).await, cut).await;
    first.mend();
    eventually(usual.to_owned(), states).await;
}

#[tokio::test]
async fn a_shop_behind_a_transit_site_shows_in_topology_trace_and_doctor() {
    let (east, _port) = exposed_east();
    let brokers = json!([{"name": "a"}, east, {"name": "till", "site": "shop"}]);
    let first =
        FirstCluster::start(json!({"brokers": brokers, "links": links("east>a till>east")})).await;
    let causes = async || fields(&first.json("doctor").await["findings"], &["cause", "site"]);
    assert_eq!(causes().await, "SITE_NOT_JOINED shop, SITE_NOT_JOINED us");
    let (_us, invitation) = (first.join("us").await, first.invite("shop").await);
    finds(&first, "site shop has been invited, and has not joined").await;
    let mut shop = Machine::new();
    shop.start(Some(invitation.as_bytes()));
    shop.ready().await;
    eventually(String::new(), causes).await;

    let sites = topology(&first, "sites", &["name", "state", "role", "version"]).await;
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(sites, format!("shop Attached Leaf {version}, us Attached Transit {version}"));
    assert_eq!(topology(&first, "brokers", &["name", "site"]).await, "a, east us, till shop");
    let measured = async || first.run("topology").await.text().matches(" ms\n").count();
    eventually(2, measured).await;

    let id = shop.spanmq("till", "pub queue:q sold").await.exit().await.text();
    let drawn = first.run(&format!("trace {}", id.trim())).await.text();
    for line in
        ["till in site shop\n", "till → east in site us, round trip ", "east → a, round trip "]
    {
        assert!(drawn.contains(line), "{drawn}");
    }
    assert_eq!(first.run("sub queue:q --count 1").await.text(), "sold\n");

    first.gateway.cut();
    eventually("SITE_UNREACHABLE shop, SITE_UNREACHABLE us".to_owned(), causes).await;
    finds(&first, "site shop has been away since 2").await;
    let at_shop = async || {
        let found = shop.spanmq("till", "doctor -o json").await.exit().await.json();
        fields(&found["findings"], &["cause", "site"])
    };
    eventually("SITE_UNREACHABLE shop".to_owned(), at_shop).await;
}

#[tokio::test]
async fn a_broker_that_leaves_a_site_which_stays_hands_over_what_it_holds() {
    let named = |name: &str| {
        let till = json!({"name": name, "site": "shop", "storeAndForward": {"enabled": true}});
        let rule = json!({"match": "queue:shop", "home": name});
        json!({"brokers": [{"name": "a"}, till], "destinations": [rule]})
    };
    let first = FirstCluster::start(named("old")).await;
    let shop = first.join("shop").await;
    shop.fill("old", "queue:shop", 0..20).await;
    first.edit(named("new"));
    let brokers = async || topology(&first, "brokers", &["name"]).await;
    eventually("a, new".to_owned(), brokers).await;
    let mut worker = shop.client("new").await.subscribe("queue:shop").await.unwrap();
    assert_eq!(take(&mut worker, 20).await, numbers(0..20));
}

#[tokio::test]
async fn a_removed_site_that_holds_messages_waits_to_be_put_back_or_forgotten() {
    let spec = |home: &str| {
        with(hub_and_shop(), "destinations", json!([{"match": "queue:shop", "home": home}]))
    };
    let only_hub = || json!({"brokers": [{"name": "a"}]});
    let first = FirstCluster::start(spec("till")).await;
    let mut shop = first.join("shop").await;
    shop.fill("till", "queue:shop", 0..5).await;
    first.edit(only_hub());
    finds(&first, "site shop has been removed, and its broker till still holds").await;
    assert_eq!(topology(&first, "sites", &["state"]).await, "Removed");
    assert_eq!(topology(&first, "bridges", &["state"]).await, "");

    first.edit(spec("a"));
    let mut worker = first.client("a", ADMIN).await.subscribe("queue:shop").await.unwrap();
    assert_eq!(take(&mut worker, 5).await, numbers(0..5));
    let homes = async || fields(&first.json("queue ls").await["queues"], &["home"]);
    eventually("a".to_owned(), homes).await;

    first.gateway.cut();
    shop.fill("till", "queue:orders", 0..5).await;
    first.edit(only_hub());
    finds(&first, "its broker till is not heard, and may hold messages").await;
    first.mend();
    finds(&first, "its broker till still has messages in its outbox").await;
    shop.logs("has been taken out of the manifest, and takes no clients").await;
    let refused = shop.spanmq("till", "pub queue:orders x").await.exit().await;
    refused.assert_failed(1, "has been taken out of the manifest");
    first.run("forget till --yes").await.text();
    shop.exit().await.assert_failed(2, "site shop has been removed");
    assert_eq!(first.json("queue ls queue:orders").await["queues"], json!([]));
    assert_eq!(topology(&first, "sites", &["name"]).await, "");
}

#[tokio::test]
async fn a_removed_site_whose_home_and_outbox_are_empty_leaves_by_itself() {
    let rules = json!([{"match": "queue:shop", "home": "till"}]);
    let first = FirstCluster::start(with(hub_and_shop(), "destinations", rules)).await;
    let mut shop = first.join("shop").await;
    let client = first.client("a", ADMIN).await;
    for queue in ["queue:shop", "queue:orders"] {
        shop.fill("till", queue, 0..5).await;
        assert_eq!(take(&mut client.subscribe(queue).await.unwrap(), 5).await, numbers(0..5));
    }
    let outboxes = async || first.json("queue ls").await["outboxes"].to_string().contains("till");
    eventually(false, outboxes).await;
    first.edit(json!({"brokers": [{"name": "a"}]}));
    shop.exit().await.assert_failed(2, "site shop has been removed");
    first.run("pub queue:shop again").await.text();
    assert_eq!(first.run("sub queue:shop --count 1").await.text(), "again\n");
}
