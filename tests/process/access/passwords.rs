//! Users and their passwords, over OpenWire and TLS. The clients are at `a`, and their home is `b`.

use std::fs;

use serde_json::{Value, json};
use spanmq_client::Client;
use tempfile::TempDir;

use super::openwire::OpenWire;
use crate::harness::{
    Network, Shape, eventually,
    tokens::{ADMIN, Issuer},
};

const PASSWORD: &str = "öpen sesame";
const WRONG: &str = "the name or the password is wrong";

struct WithUsers {
    network: Network,
    issuer: Issuer,
    /// Has the Secret `mq`, with a key for each user.
    files: TempDir,
}

fn rule(user: &str) -> Value {
    json!({
        "user": user,
        "passwordSecretRef": {"name": "mq", "key": user},
        "publish": ["queue:orders"],
        "consume": ["queue:orders", "topic:prices"],
    })
}

fn shape(rules: Value) -> Shape {
    Shape::linked("a-b").with("defaultHome", "b".into()).with("access", json!({"rules": rules}))
}

impl WithUsers {
    /// The users that are named have a password, as `echo` writes it.
    async fn start(rules: Value, users: &[&str]) -> Self {
        let (issuer, files) = (Issuer::new("cluster"), TempDir::new().unwrap());
        let (keys, secret) = (files.path().join("keys.json"), files.path().join("mq"));
        fs::write(&keys, json!({"keys": [issuer.jwk()]}).to_string()).unwrap();
        fs::create_dir(&secret).unwrap();
        users.iter().for_each(|it| fs::write(secret.join(it), format!("{PASSWORD}\n")).unwrap());
        let network = shape(rules).start_as(|dev| {
            dev.env("SPANMQ_LOG", "info,spanmq=trace").args(["--tls", "--token-keys"]).arg(keys);
            dev.arg("--secrets").arg(files.path());
        });
        Self { network: network.await, issuer, files }
    }

    async fn log_in(&self, user: &str, password: &str) -> Result<OpenWire, String> {
        OpenWire::log_in(&self.network, user, password).await
    }

    async fn admin(&self) -> Client {
        let builder = self.network.builder(&self.network.address("a"));
        builder.token(self.issuer.token(ADMIN)).connect().await.unwrap()
    }
}

#[track_caller]
fn assert_says<T>(result: Result<T, String>, words: &str) {
    let said = result.err().unwrap_or_default();
    assert!(said.contains(words), "{words:?}: {said:?}");
}

#[tokio::test]
async fn a_user_gets_in_with_its_password_and_is_held_to_its_rule() {
    let mut billing = rule("billing");
    billing["limits"] = json!({"connections": 2});
    let users = WithUsers::start(json!([billing, rule("lacking")]), &["billing"]).await;

    let wrong = users.log_in("billing", "a guess").await.err().unwrap();
    assert!(wrong.contains("JMSSecurityException") && wrong.contains(WRONG), "{wrong}");
    for name in ["nobody", "lacking"] {
        assert_eq!(users.log_in(name, PASSWORD).await.err().unwrap(), wrong);
    }
    assert_says(users.log_in("billing", "").await, "no token and no password");

    let mut first = users.log_in("billing", PASSWORD).await.unwrap();
    first.send("queue:orders").await.unwrap();
    first.subscribe("topic:prices", "audit").await.unwrap();
    assert_says(first.send("queue:payroll").await, "lets user:billing publish to queue:payroll");
    assert_says(first.subscribe("queue:payroll", "").await, "lets user:billing consume");
    let queues = users.admin().await.queues("").await.unwrap().queues;
    let queues = Vec::from_iter(queues.iter().map(|it| (it.durable.as_deref(), it.depth)));
    assert_eq!(queues, [(None, 1), (Some("user:billing/ID:till:audit"), 0)]);

    // As from a program that has read the Secret's file whole.
    let _second = users.log_in("billing", &format!("{PASSWORD}\n")).await.unwrap();
    assert_says(users.log_in("billing", PASSWORD).await, "limits.connections is 2");

    // With a token, the name counts for nothing.
    let token = users.issuer.token("default/app");
    users.log_in("billing", &token).await.unwrap().send("queue:payroll").await.unwrap();
    assert_says(users.log_in("billing", &users.issuer.token("bank/app")).await, "lets bank/app");

    let plan = fs::read(users.network.data().join("a/plan")).unwrap();
    for text in [users.network.log(), String::from_utf8_lossy(&plan).into()] {
        assert!(text.contains("user:billing"));
        assert!(!text.contains("sesame") && !text.contains("a guess"));
    }
}

#[tokio::test]
async fn a_new_password_or_a_removal_ends_that_users_connections_and_no_others() {
    let users =
        WithUsers::start(json!([rule("billing"), rule("till")]), &["billing", "till"]).await;
    let pids = users.network.pids("a");
    let mut till = users.log_in("till", PASSWORD).await.unwrap();
    let idle = users.log_in("billing", PASSWORD).await.unwrap();
    let mut worker = users.log_in("billing", PASSWORD).await.unwrap();
    worker.subscribe("queue:orders", "").await.unwrap();
    till.send("queue:orders").await.unwrap();
    worker.await_message().await;

    let next = users.files.path().join("next");
    fs::write(&next, "another").unwrap();
    fs::rename(next, users.files.path().join("mq/billing")).unwrap();
    for connection in [idle, worker] {
        assert_says::<()>(Err(connection.ended().await), "of user:billing has been changed");
    }
    assert_says(users.log_in("billing", PASSWORD).await, WRONG);
    let billing = users.log_in("billing", "another").await.unwrap();
    let admin = users.admin().await;
    eventually(1, async || admin.queues("queue:orders").await.unwrap().queues[0].depth).await;

    users.network.edit(shape(json!([rule("till")])));
    assert_says::<()>(Err(billing.ended().await), "has been changed or removed");
    till.send("queue:orders").await.unwrap();
    assert_eq!(users.network.pids("a"), pids);
}

#[tokio::test]
async fn dev_takes_any_name_and_password() {
    let network = shape(json!([rule("billing")])).start().await;
    for (user, password) in [("billing", "a guess"), ("nobody", ""), ("", "eyJh.b.c")] {
        let mut client = OpenWire::log_in(&network, user, password).await.unwrap();
        client.send("queue:payroll").await.unwrap();
    }
}

#[tokio::test]
async fn a_wildcard_of_queues_needs_a_rule_that_covers_it() {
    let mut billing = rule("billing");
    (billing["publish"], billing["consume"]) = (json!(["queue:>"]), json!(["queue:orders.>"]));
    let users = WithUsers::start(json!([billing]), &["billing"]).await;
    let mut client = users.log_in("billing", PASSWORD).await.unwrap();
    assert_says(client.subscribe("queue:*.eu", "").await, "consume all of queue:*.eu");
    client.send("queue:orders").await.unwrap();
    client.subscribe("queue:orders.>", "").await.unwrap();
    client.send("queue:orders.eu").await.unwrap();
    let admin = users.admin().await;
    eventually(vec![("queue:orders".to_owned(), 0), ("queue:orders.eu".into(), 1)], async || {
        let queues = admin.queues("queue:>").await.unwrap().queues;
        Vec::from_iter(queues.into_iter().map(|queue| (queue.name, queue.inflight)))
    })
    .await;
}
