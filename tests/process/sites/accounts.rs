//! Who a machine's clients are: its local account, and the users that may log in there.

use std::{fs, path::Path};

use rustix::process::Signal;
use serde_json::{Value, json};
use spanmq_api::{Reason, internal::v1::Plan};
use spanmq_client::Client;
use spanmq_control::saved_plan;
use tokio::net::TcpSocket;

use crate::{
    access::openwire::OpenWire,
    harness::{
        eventually, signal,
        sites::FirstCluster,
        tokens::{ADMIN, assert_denied, assert_refused},
    },
};

const PASSWORD: &str = "open sesame";

/// The hub `a`, and at the site `shop` the broker `till`, with more fields.
fn spec(mut till: Value, rules: Value) -> Value {
    (till["name"], till["site"]) = ("till".into(), "shop".into());
    json!({"brokers": [{"name": "a"}, till], "access": {"rules": rules}})
}

/// A port that is kept for a broker to listen on, as an address and as its `expose`.
fn exposed() -> (TcpSocket, String, Value) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let expose = json!({"type": "ClusterIP", "host": "127.0.0.1", "port": address.port()});
    (socket, address.to_string(), expose)
}

#[track_caller]
fn assert_says<T>(result: Result<T, String>, words: &str) {
    let said = result.err().unwrap_or_default();
    assert!(said.contains(words), "{words:?}: {said:?}");
}

#[tokio::test]
async fn the_local_account_only_looks_on_until_a_rule_names_it() {
    // Neither the first cluster's namespace `shop`, nor a site that is not there, is this site.
    let others = ["shop/*", "local/default", "gone/local/default"];
    let others = others.map(|it| json!({"serviceAccount": it, "publish": ["queue:>"]}));
    let first = FirstCluster::start(spec(json!({}), json!(others))).await;
    let shop = first.join("shop").await;
    let (client, address) = (shop.client("till").await, shop.servers("till").await);
    assert_denied(client.producer().await, "{serviceAccount: shop/local/default, publish:");
    assert_says(OpenWire::log_in_at(&address, None, "", "").await, "lets shop/local/default");

    first.run("pub queue:payroll 1").await.text();
    assert!(first.run("doctor").await.text().contains("queue:payroll"));
    let doctor = shop.spanmq("till", "doctor").await.exit().await.text();
    assert!(doctor.starts_with("nothing is wrong"), "{doctor}");
    let topology = shop.spanmq("till", "topology -o json").await.exit().await.json();
    assert_eq!(topology["bridges"][0]["state"], "Up", "{topology}");
    let stats = shop.spanmq("till", "stats").await.exit().await;
    assert!(
        stats.stderr.contains("{serviceAccount: shop/local/default, admin: true}"),
        "{stats:?}"
    );

    let rule = json!({"serviceAccount": "shop/local/default", "publish": ["queue:orders"], "consume": ["topic:prices"]});
    first.edit(spec(json!({}), json!([rule])));
    let log_in = async || OpenWire::log_in_at(&address, None, "anybody", "anything").await;
    eventually(true, async || log_in().await.is_ok()).await;
    let mut till = log_in().await.unwrap();
    till.send("queue:orders").await.unwrap();
    assert_says(till.send("queue:payroll").await, "lets shop/local/default publish");
    till.subscribe("topic:prices", "board").await.unwrap();
    assert!(first.run("queue ls").await.text().contains("site:shop/local/default/"));
}

/// Whether any file below a folder has these bytes.
fn holds(folder: &Path, bytes: &[u8]) -> bool {
    fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).any(|path| match path.is_dir() {
        true => holds(&path, bytes),
        false => fs::read(path).unwrap_or_default().windows(bytes.len()).any(|it| it == bytes),
    })
}

fn saved_in(file: &Path) -> Plan {
    let state: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    saved_plan::decode(state["plan"].as_str().unwrap()).unwrap()
}

#[tokio::test]
async fn a_user_logs_in_only_at_the_sites_of_its_rule_and_no_other_has_its_hash() {
    let (_port, address, expose) = exposed();
    let with_scanner_at = |sites: &[&str]| {
        let user = |name, sites| {
            let secret = json!({"name": "mq", "key": "password"});
            json!({"user": name, "passwordSecretRef": secret, "sites": sites, "publish": ["queue:stock"]})
        };
        spec(
            json!({"expose": expose}),
            json!([user("scanner", sites), user("billing", &["other"])]),
        )
    };
    let first = FirstCluster::start(spec(json!({"expose": expose}), json!([]))).await;
    fs::create_dir_all(first.files.path().join("secrets/mq")).unwrap();
    fs::write(first.files.path().join("secrets/mq/password"), PASSWORD).unwrap();
    first.edit(with_scanner_at(&["shop"]));
    let hashes = || saved_in(&first.data().join("dev.json")).access.unwrap().passwords;
    eventually(2, async || hashes().len()).await;
    let shop = first.join("shop").await;

    let ca = first.data().join("tls/ca.crt");
    let log_in =
        async |user| OpenWire::log_in_at(&address, Some((&ca, "127.0.0.1")), user, PASSWORD).await;
    let mut scanner = log_in("scanner").await.unwrap();
    scanner.send("queue:stock").await.unwrap();
    let unknown = log_in("nobody").await.err().unwrap();
    assert!(unknown.contains("does not have shop in its `sites`"), "{unknown}");
    assert_eq!(log_in("billing").await.err().unwrap(), unknown);
    OpenWire::log_in(&first, "billing", PASSWORD).await.unwrap();

    let is_on_disk = |user: &str| holds(&shop.data(), &hashes()[user].hash);
    assert_eq!(["user:scanner", "user:billing"].map(is_on_disk), [true, false]);
    let access = saved_in(&shop.data().join("join.json")).access.unwrap();
    assert!(access.keys.is_empty() && !access.passwords.contains_key("user:billing"));
    let token = first.issuer.token(ADMIN);
    let admin = OpenWire::log_in_at(&address, Some((&ca, "127.0.0.1")), "any", &token).await;
    assert_says(admin, "unknown key");

    first.edit(with_scanner_at(&[]));
    assert!(scanner.ended().await.contains("has been changed or removed"));
}

#[tokio::test]
async fn plaintext_is_local_at_any_replica_and_never_by_way_of_the_exposed_port() {
    let (_port, address, expose) = exposed();
    let rules = json!([{"serviceAccount": "*/local/default", "publish": ["queue:q"]}]);
    let first = FirstCluster::start(spec(json!({"replicas": 3, "expose": expose}), rules)).await;
    let shop = first.join("shop").await;
    // The first replica has the exposed port, and is to be one that passes its clients on.
    let till = || shop.listed()["till"].take();
    shop.servers("till").await;
    if till()["leader"] == 0 {
        signal(till()["pids"][0].as_u64().unwrap() as u32, Signal::TERM);
    }
    eventually(true, async || till()["leader"].as_u64().is_some_and(|it| it > 0)).await;
    let follower = till()["addresses"][0].as_str().unwrap().to_owned();
    eventually(true, async || {
        let Ok(client) = Client::connect(&follower).await else { return false };
        client.producer().await.is_ok()
    })
    .await;
    OpenWire::log_in_at(&follower, None, "", "").await.unwrap().send("queue:q").await.unwrap();

    assert_says(OpenWire::log_in_at(&address, None, "", "").await, "this port needs TLS");
    let producer = async { Client::connect(&address).await?.producer().await };
    assert_refused(producer.await, Reason::Unauthenticated, "needs TLS");
}
