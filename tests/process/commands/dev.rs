//! `spanmq dev` and `spanmq plan`.

use std::{fs, net::TcpListener};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::harness::{Process, Project, Shape, eventually, signal, spanmq};

const HUB: &str = include_str!("../../../examples/hub-and-spoke.yaml");
const MESH: &str = include_str!("../../../examples/mesh.yaml");

async fn listening(addresses: &[Value]) -> usize {
    let mut count = 0;
    for address in addresses {
        count += usize::from(TcpStream::connect(address.as_str().unwrap()).await.is_ok());
    }
    count
}

fn plan(arguments: &str) -> Process {
    spanmq("", &format!("plan -f {arguments}"))
}

#[tokio::test]
async fn plan_shows_the_wiring_of_each_network() {
    let both = format!("{HUB}---\n{MESH}");
    let plans = plan("- -o json").given(&both).await.json_lines();
    let spokes = ["a", "c", "d"].map(|spoke| json!({"from": spoke, "to": "b"}));
    assert_eq!(plans[0], json!({"bridges": spokes, "standby": [], "defaultHome": "b"}));
    assert_eq!(plans[1]["standby"][1], json!({"from": "south", "to": "north"}));

    let dot = plan("- -o dot --name mesh").given(&both).await.text();
    assert!(dot.starts_with("digraph \"mesh\" {\n"), "{dot}");
    assert!(dot.contains("\"south\" -> \"north\" [style=dashed];"), "{dot}");
    let text = plan("-").given(MESH).await.text();
    assert!(include_str!("../../../docs/manifest.md").contains(&text), "{text}");
}

#[tokio::test]
async fn a_bad_manifest_is_exit_code_2_with_its_line() {
    let bad = HUB.replace("{from: c,", "{from: x,");
    let cause = "line 14: spec.links[1].from: unknown broker \"x\"";
    plan("-").given(&bad).await.assert_failed(2, cause);
    Project::new(&bad).dev(0).exit().await.assert_failed(2, cause);
    plan("no-such.yaml").exit().await.assert_failed(2, "cannot read no-such.yaml");
    let both = Project::new(&format!("{HUB}---\n{MESH}"));
    both.dev(0).exit().await.assert_failed(2, "choose one with --name");
}

#[tokio::test]
async fn edits_restart_no_broker_and_a_bad_one_changes_nothing() {
    let project = Project::new(HUB);
    let mut dev = project.ready().await;
    let (pids, epoch) = (project.listed("pids"), project.epoch().await);

    project.edit(&HUB.replace("{from: d, to: b}", "{from: d, to: d}"));
    dev.logs("line 15: spec.links[2]: broker \"d\" cannot link to itself").await;
    project.edit(&HUB.replace("demo", "other"));
    dev.logs("cannot be renamed").await;
    assert_eq!(project.epoch().await, epoch);

    let with_e = HUB.replace("  links:", "    - name: e\n  links:\n    - {from: e, to: a}");
    project.edit(&with_e);
    assert_eq!(dev.line().await, "ready");
    let addresses = project.listed("addresses");
    assert_eq!(listening(&addresses).await, 5);

    project.edit(HUB);
    assert_eq!(dev.line().await, "ready");
    assert_eq!(project.listed("pids"), pids);

    // It comes back with its old plan on disk, and gets a new ID.
    project.edit(&with_e);
    assert_eq!(dev.line().await, "ready");
}

#[tokio::test]
async fn a_broker_that_dies_comes_back_on_its_port() {
    let project = Project::new(HUB);
    let mut dev = project.ready().await;
    let (addresses, pids) = (project.listed("addresses"), project.listed("pids"));
    signal(serde_json::from_value(pids[1].clone()).unwrap(), Signal::KILL);
    assert_eq!(dev.line().await, "ready");
    let now = project.listed("pids");
    assert_eq!([0, 1, 2, 3].map(|broker| now[broker] == pids[broker]), [true, false, true, true]);
    assert_eq!((listening(&addresses).await, project.listed("addresses")), (4, addresses));
}

#[tokio::test]
async fn replicas_come_and_go_while_the_first_keeps_running() {
    let network = Shape::single().start().await;
    let first = (network.address("a"), network.pid_of("a", 0));
    for count in [3, 5, 3, 1, 3] {
        network.reshape(Shape::single().replicas("a", count)).await;
        let (addresses, count) = (network.addresses("a"), count as usize);
        assert_eq!((addresses[0].clone(), network.pid_of("a", 0)), first);
        assert_eq!(
            listening(&addresses.into_iter().map(Value::from).collect::<Vec<_>>()).await,
            count
        );
        assert_eq!(network.pids("a").into_iter().flatten().count(), count);
    }

    // `ready` comes again after a follower's restart, and after the leader's.
    for replica in [network.followers("a").await[0], network.leader("a").await] {
        let before = network.pids("a");
        network.kill_replica("a", replica);
        network.ready().await;
        let after = network.pids("a");
        assert!((0..3).all(|number| (before[number] == after[number]) == (number != replica)));
    }
}

#[tokio::test]
async fn brokers_end_with_dev_and_the_next_run_carries_on() {
    let project = Project::new(HUB);
    let mut dev = project.ready().await;
    project.edit(&format!("{HUB}  defaultHome: a\n"));
    assert_eq!(dev.line().await, "ready");
    let (addresses, first) = (project.listed("addresses"), project.epoch().await);
    project.dev(0).exit().await.assert_failed(1, "another `spanmq dev` is using");

    drop(dev); // kill -9
    eventually(0, async || listening(&addresses).await).await;
    let dev = project.ready().await;
    let second = project.epoch().await;
    assert!(project.listed("addresses") == addresses && second > first);
    dev.terminate();
    assert_eq!(dev.exit().await.text(), "");
    assert_eq!(listening(&addresses).await, 0);

    // The plan that the brokers hold outranks a lost one.
    fs::remove_file(project.data("dev.json")).unwrap();
    let _dev = project.ready().await;
    assert!(project.epoch().await > second);
}

#[tokio::test]
async fn a_taken_port_gets_one_line_that_says_what_to_do() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let exit = Project::new(HUB).dev(port).exit().await;
    exit.assert_failed(1, &format!("port {port}, for broker a, is taken: stop what is using it"));
    assert_eq!(exit.stderr.lines().count(), 1, "{exit:?}");
}
