//! A broker that comes back with an empty or an older store, and `spanmq forget`.

use std::{fs, time::Duration};

use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;

use crate::harness::{
    Cabled, Frozen, Process, Project, Shape, copy_folder, eventually, signal, spanmq,
};

/// b is between the others. It is the home of `queue:b`, and sends the rest through its outbox.
const MANIFEST: &str = "
apiVersion: spanmq.io/v1alpha1
kind: BrokerNetwork
metadata: {name: test}
spec:
  brokers: [{name: a}, {name: b, storeAndForward: {enabled: true}}, {name: c}]
  links: [{from: a, to: b}, {from: c, to: b}]
  defaultHome: c
  destinations: [{match: 'queue:b', home: b}]
";

async fn stop(dev: Process) {
    dev.terminate();
    assert_eq!(dev.exit().await.text(), "", "`ready` was printed once too often");
}

/// Puts the folder called `other` in the place of b's, which is then called `before`.
fn swap(project: &Project, other: &str) {
    fs::rename(project.data("b"), project.data("before")).unwrap();
    fs::rename(project.data(other), project.data("b")).unwrap();
}

async fn crash(project: &Project, dev: &mut Process) {
    signal(project.pid("b").unwrap(), Signal::KILL);
    assert_eq!(dev.line().await, "ready");
}

async fn assert_lost(project: &Project) {
    for command in ["pub queue:b refused", "sub queue:b"] {
        let exit = project.spanmq("a", command).exit().await;
        exit.assert_failed(1, "`spanmq forget b` accepts the loss (STORE_LOST)");
    }
    let listed = project.spanmq("c", "queue ls -o json").exit().await;
    assert!(listed.stderr.contains("spanmq forget b"), "{listed:?}");
    assert_eq!(listed.json()["lost"], json!(["b"]));
}

#[tokio::test]
async fn an_emptied_broker_routes_but_serves_nothing_until_it_is_forgotten() {
    let project = Project::new(MANIFEST);
    let mut dev = project.ready().await;
    project.run("a", "pub queue:b gone").await;
    project.spanmq("b", "pub queue:c").given("1\n2\n3\n").await.text();
    assert_eq!(project.run("c", "sub queue:c --count 3").await, "1\n2\n3\n");
    project.spanmq("a", "forget b --yes").exit().await.assert_failed(1, "NOTHING_LOST");
    project.spanmq("a", "forget x --yes").exit().await.assert_failed(1, "no broker \"x\"");

    fs::create_dir(project.data("empty")).unwrap();
    let frozen = Frozen::new(project.pid("b").unwrap());
    project
        .spanmq("a", "forget b --yes")
        .exit()
        .await
        .assert_failed(1, "take it out of the manifest");
    swap(&project, "empty");
    frozen.kill();
    assert_eq!(dev.line().await, "ready");
    dev.logs("broker b came back with an empty or a different store").await;
    assert_lost(&project).await;
    project.run("a", "pub queue:c through").await;
    assert_eq!(project.run("a", "sub queue:c --count 1").await, "through\n");

    project.spanmq("a", "forget b").given("").await.assert_failed(1, "--yes");
    crash(&project, &mut dev).await;
    assert_lost(&project).await;

    project.spanmq("c", "forget b").given("y\n").await.text();
    for queue in ["queue:b", "queue:c"] {
        project.run("b", &format!("pub {queue} new")).await;
        assert_eq!(project.run("a", &format!("sub {queue} --count 1")).await, "new\n");
    }
    stop(dev).await;
}

#[tokio::test]
async fn an_older_copy_is_noticed_and_its_new_messages_are_not_taken_for_old_ones() {
    let project = Project::new(MANIFEST);
    let dev = project.ready().await;
    project.run("a", "pub queue:b kept").await;
    project.run("b", "pub queue:c 1").await;
    assert_eq!(project.run("c", "sub queue:c --count 1").await, "1\n");
    stop(dev).await;
    copy_folder(&project.data("b"), &project.data("backup"));

    let dev = project.ready().await;
    project.run("a", "pub queue:b gone").await;
    project.spanmq("b", "pub queue:c").given("2\n3\n").await.text();
    assert_eq!(project.run("c", "sub queue:c --count 2").await, "2\n3\n");
    stop(dev).await;

    swap(&project, "backup");
    let mut dev = project.ready().await;
    dev.logs("broker b came back with an older copy").await;
    // Each start writes, so that its log soon ends later than the newer one did.
    for _ in 0..3 {
        crash(&project, &mut dev).await;
    }
    assert_lost(&project).await;

    project.run("a", "forget b --yes").await;
    project.run("b", "pub queue:c 4").await;
    assert_eq!(project.run("c", "sub queue:c --count 1").await, "4\n");
    project.run("a", "pub queue:b new").await;
    assert_eq!(project.run("a", "sub queue:b --count 2").await, "kept\nnew\n");
    crash(&project, &mut dev).await;
    project.run("a", "pub queue:b served").await;
}

#[tokio::test]
async fn a_broker_serves_again_when_its_own_store_returns() {
    let project = Project::new(MANIFEST);
    let dev = project.ready().await;
    project.run("a", "pub queue:b kept").await;
    stop(dev).await;
    fs::rename(project.data("b"), project.data("own")).unwrap();

    // The other brokers remember, even if `dev` does not.
    fs::remove_file(project.data("dev.json")).unwrap();
    let dev = project.ready().await;
    assert_lost(&project).await;
    stop(dev).await;

    swap(&project, "own");
    let _dev = project.ready().await;
    assert_eq!(project.run("a", "sub queue:b --count 1").await, "kept\n");
}

#[tokio::test]
async fn an_outbox_keeps_its_messages_for_a_closed_home_across_restarts() {
    let project = Project::new(MANIFEST);
    stop(project.ready().await).await;
    fs::remove_dir_all(project.data("c")).unwrap();
    let mut dev = project.ready().await;
    for body in ["1", "2", "3"] {
        project.run("b", &format!("pub queue:c {body}")).await;
        crash(&project, &mut dev).await;
    }
    project.run("a", "forget c --yes").await;
    assert_eq!(project.run("a", "sub queue:c --count 3").await, "1\n2\n3\n");
}

#[tokio::test]
async fn a_crash_at_any_moment_of_a_start_is_no_loss() {
    let project = Project::new(MANIFEST);
    let mut dev = project.dev(0);
    dev.logs("addresses are in").await;
    let mut killed = None;
    for round in 0..25 {
        eventually(true, async || ![None, killed].contains(&project.pid("b"))).await;
        // Not a wait for anything: it chooses the moment.
        sleep(Duration::from_millis(round * round / 3)).await;
        killed = project.pid("b");
        signal(killed.unwrap(), Signal::KILL);
    }
    let published = async || project.spanmq("a", "pub queue:b whole").exit().await.code;
    eventually(Some(0), published).await;
    dev.terminate();
    let log = dev.exit().await.stderr;
    assert!(!log.contains("came back with"), "{log}");
}

#[tokio::test]
async fn a_broker_that_has_held_nothing_needs_no_forget() {
    let mut network = Cabled::start(Shape::chain()).await;
    network.kill("c", 0).await;
    fs::remove_dir_all(network.folder_of("c", 0)).unwrap();
    network.revive("c", 0);
    network.settled().await;
    let observed = network.observe();
    assert_eq!(observed.faults(observed.sent.as_ref().unwrap()), []);
    assert!(
        spanmq(&network.servers("c"), "doctor").exit().await.text().starts_with("nothing is wrong")
    );
}
