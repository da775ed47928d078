//! Invitations, and who gets in with one.

use std::{fs, time::SystemTime};

use serde_json::json;
use spanmq_api::{Reason, v1::InviteSiteRequest};
use spanmq_client::{Message, internal::ask};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::hub_and_shop;
use crate::harness::{
    Exit, Shape, copy_folder, eventually, in_time, message, numbers,
    sites::{FirstCluster, Machine},
    spanmq, take, text,
    tokens::{ADMIN, assert_refused},
};

async fn refusal(invitation: &str) -> Exit {
    let mut machine = Machine::new();
    machine.start(Some(invitation.as_bytes()));
    let exit = machine.exit().await;
    assert!(!exit.stderr.contains(&invitation[30..50]), "{exit:?}");
    exit
}

#[tokio::test]
async fn spokes_at_two_sites_get_one_copy_each_through_a_replicated_hub() {
    let brokers = json!([{"name": "a", "replicas": 3}, {"name": "c", "site": "x"}, {"name": "d", "site": "y"}]);
    let first = FirstCluster::start(json!({"brokers": brokers})).await;
    // One address, and not the leader's.
    first.gateway.lead_to(first.addresses("a")[first.followers("a").await[0]].clone());
    let (x, y) = tokio::join!(first.join("x"), first.join("y"));
    let mut at_c = x.client("c").await.subscribe("topic:t").await.unwrap();
    let mut at_d = y.client("d").await.subscribe("topic:t").await.unwrap();
    x.fill("c", "topic:t", 0..3).await;
    for body in numbers(0..3) {
        assert_eq!(
            [text(message(&mut at_c).await), text(message(&mut at_d).await)],
            [body.clone(), body]
        );
    }

    let mut worker = y.client("d").await.subscribe("queue:q").await.unwrap();
    x.fill("c", "queue:q", 0..50).await;
    first.kill("a");
    x.fill("c", "queue:q", 50..100).await;
    let mut seen = Vec::new();
    while seen.last().is_none_or(|it| it != "99") {
        seen.extend(
            take(&mut worker, 1)
                .await
                .into_iter()
                .filter(|it| !seen.contains(it))
                .collect::<Vec<_>>(),
        );
    }
    assert_eq!(seen, numbers(0..100));
}

#[tokio::test]
async fn a_bad_invitation_is_refused_saying_which_and_a_secret_shows_nowhere() {
    let (first, other) =
        tokio::join!(FirstCluster::start(hub_and_shop()), FirstCluster::start(hub_and_shop()));
    let (good, spare) = (first.invite("shop").await, first.invite("shop").await);
    let brief = first.json("invite shop --valid-for 1ms").await;

    let altered =
        format!("{}{}{}", &good[..60], if &good[60..61] == "A" { "B" } else { "A" }, &good[61..]);
    refusal(&altered).await.assert_failed(2, "has been altered");
    let expires = humantime::parse_rfc3339(brief["expires"].as_str().unwrap()).unwrap();
    eventually(true, async || {
        SystemTime::now().duration_since(expires).is_ok_and(|it| it.as_secs() >= 1)
    })
    .await;
    refusal(brief["invitation"].as_str().unwrap()).await.assert_failed(2, "expired at");
    other.invite("shop").await;
    first.gateway.lead_to(other.address("a"));
    refusal(&good).await.assert_failed(2, "does not match the CA's fingerprint");
    first.mend();
    let pasted =
        spanmq("", &format!("join --data /nonexistent --invitation {}", good.trim())).exit().await;
    pasted.assert_failed(2, "takes a file");
    assert!(!pasted.stderr.contains(good.trim()));

    // As PowerShell saves it.
    let saved = format!("\u{feff}{}\r\n", good.trim());
    let mut shop = Machine::new();
    shop.start(Some(&Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes))));
    shop.ready().await;
    refusal(&good).await.assert_failed(2, "used already");
    refusal(&spare).await.assert_failed(2, "has already joined, from another machine");

    let broker = shop.listed()["till"]["pids"][0].as_u64().unwrap() as u32;
    let arguments =
        [shop.pid(), broker].map(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap());
    let records = [first.data().join("tls/sites.json"), shop.data().join("tls/agent.json")];
    let records = records.map(|path| fs::read_to_string(path).unwrap());
    let secret = &good.trim()[good.len() - 45..];
    for text in [first.log(), shop.log()].iter().chain(&arguments).chain(&records) {
        assert!(!text.contains(&secret[..20]), "{text}");
    }
    // A service starts it with the same flags each time.
    shop.spanmq("till", "invite shop").await.exit().await.assert_failed(1, "own administrator");
    shop.stop().await;
    shop.start(Some(spare.as_bytes()));
    shop.exit().await.assert_failed(2, "with only --data it goes on");
    shop.start(Some(good.as_bytes()));
    shop.ready().await;
}

#[tokio::test]
async fn only_the_administrator_invites_and_only_a_site_of_the_manifest() {
    let mut spec = hub_and_shop();
    spec["access"] = json!({"rules": [{"serviceAccount": "ops/watch", "admin": true}]});
    let (first, plain) = tokio::join!(FirstCluster::start(spec), Shape::single().start());
    let (watch, request) = (
        first.client("a", "ops/watch").await,
        InviteSiteRequest { site: "shop".into(), ..Default::default() },
    );
    let invited = ask(&watch, async |mut admin| admin.invite_site(request.clone()).await).await;
    assert_refused(invited, Reason::PermissionDenied, ADMIN);
    first.run("invite shoe").await.assert_failed(1, "has no site \"shoe\"");
    first.run("invite till").await.assert_failed(1, "invite its site, shop");
    first.run("invite shop --valid-for 31d").await.assert_failed(1, "up to 30 days");
    plain.spanmq("a", "invite shop").exit().await.assert_failed(1, "`spanmq dev` runs the brokers");
    assert!(first.invite("shop -o yaml").await.contains("name: \"test-spanmq-invitation\""));
}

#[tokio::test]
async fn a_replaced_machine_is_shut_out_with_the_certificates_that_it_has() {
    let spec = json!({"brokers": [{"name": "a"}, {"name": "till", "site": "shop"}]});
    let first = FirstCluster::start(spec).await;
    let mut old = first.join("shop").await;
    let mut seen = first.client("a", ADMIN).await.subscribe("topic:t").await.unwrap();
    let producer = old.client("till").await.producer().await.unwrap();

    // Its agent does not obey, so only the hub can end its bridge.
    let agent = crate::harness::Frozen::new(old.pid());
    let (mut new, invitation) = (Machine::new(), first.invite("shop --replace").await);
    eventually(json!("Down"), async || first.json("topology").await["bridges"][0]["state"].take())
        .await;
    producer.send(Message::new("topic:t", "old").transient(true)).await.unwrap();
    new.start(Some(invitation.as_bytes()));
    new.ready().await;
    new.fill("till", "topic:t", 0..1).await;
    assert_eq!(text(crate::harness::message_after_restart(&mut seen).await), "0");
    drop(agent);
    let exit = old.exit().await;
    exit.assert_failed(2, "has been given to another machine");
    old.start(None);
    old.exit().await.assert_failed(2, "has been given to another machine");
    assert!(!old.log().contains("takes clients"));
}

#[tokio::test]
async fn a_copy_of_a_machine_runs_no_broker_until_the_original_has_gone() {
    let first = FirstCluster::start(hub_and_shop()).await;
    let (mut shop, mut copy) = (first.join("shop").await, Machine::new());
    shop.stop().await;
    copy_folder(&shop.data(), &copy.data());
    shop.start(None);
    shop.ready().await;
    copy.start(None);
    copy.logs("is attached already").await;
    assert!(!copy.log().contains("takes clients"));
    shop.crash().await;
    copy.logs("attached as site shop").await;
    copy.logs("takes clients").await;
}

#[tokio::test]
async fn the_exposed_port_serves_clients_and_gives_a_stranger_nothing() {
    let first = FirstCluster::start(hub_and_shop()).await;
    let address = format!("127.0.0.1:{}", first.gateway.port);
    let client = first.builder(&address).token(first.issuer.token(ADMIN)).connect().await.unwrap();
    client.producer().await.unwrap().publish(Message::new("queue:q", "x")).await.unwrap();

    let mut strangers = Vec::new();
    for hello in [&b"\x16\x03\x01\x02\x00\x01"[..], b"\x16\x03\x01\x00\x02\xff\xff"].repeat(100) {
        let mut stranger = TcpStream::connect(&address).await.unwrap();
        stranger.write_all(hello).await.unwrap();
        strangers.push(stranger);
    }
    let shop = first.join("shop").await;
    assert_eq!(
        take(&mut shop.client("till").await.subscribe("queue:q").await.unwrap(), 1).await,
        ["x"]
    );
    let mut answer = Vec::new();
    let _ = in_time("a hang-up", strangers[1].read_to_end(&mut answer)).await;
    assert!(answer.len() <= 7, "more than a TLS alert: {answer:?}");
}

#[tokio::test]
async fn a_machine_follows_edits_of_the_manifest_until_it_is_removed() {
    let first = FirstCluster::start(hub_and_shop()).await;
    let mut shop = first.join("shop").await;
    let mut spec = hub_and_shop();
    spec["brokers"].as_array_mut().unwrap().push(json!({"name": "scale", "site": "shop"}));
    first.edit(spec);
    shop.spanmq("scale", "pub queue:q weighed").await.exit().await.text();
    assert_eq!(first.run("sub queue:q --count 1").await.text(), "weighed\n");

    first.edit(json!({"brokers": [{"name": "a"}]}));
    shop.exit().await.assert_failed(2, "site shop has been removed");
    assert!(shop.data().join("brokers/till").exists());
}
