//! How the command behaves in a shell.

use std::{io, process::Stdio};

use serde_json::Value;
use tokio::process::Command;

use crate::harness::{Shape, command, in_time, spanmq};

#[tokio::test]
async fn a_closed_pipe_ends_it_quietly() {
    let network = Shape::single().start().await;
    network.fill("a", "queue:q", 0..1).await;
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/mesh.yaml");
    for arguments in [
        &["--help"][..],
        &["completions", "zsh"],
        &["plan", "-f", manifest],
        &["stats", "--watch"],
        &["topology"],
        &["clients"],
        &["doctor"],
        &["queue", "ls"],
        &["queue", "browse", "queue:q"],
        &["sub", "queue:q"],
    ] {
        let (mut run, (_, closed)) = (command(), io::pipe().unwrap());
        run.env("SPANMQ_SERVER", network.address("a")).args(arguments).stdout(closed);
        let ended = in_time(arguments[0], run.spawn().unwrap().wait_with_output()).await.unwrap();
        let said = String::from_utf8_lossy(&ended.stderr).replace("ready\n", "");
        assert_eq!((ended.status.code(), &*said), (Some(0), ""), "{arguments:?}");
    }
}

#[tokio::test]
async fn watched_stats_follow_the_traffic_until_a_signal() {
    let network = Shape::single().start().await;
    let mut watch = network.spanmq("a", "stats --watch --interval 20ms -o json");
    let mut enqueued = async || {
        serde_json::from_str::<Value>(&watch.line().await).unwrap()["brokers"]["a"]["enqueue"]
            .take()
    };
    assert_eq!(enqueued().await, 0);
    network.fill("a", "queue:q", 0..3).await;
    in_time("the count", async { while enqueued().await != 3 {} }).await;
    watch.terminate();
    assert_eq!(watch.exit().await.code, Some(0));

    let mut watch = network.spanmq("a", "stats --watch --interval 20ms");
    let is_at_rest = |line: String| line.split_whitespace().take(2).eq(["enqueue/s", "0"]);
    in_time("a rate", async { while !is_at_rest(watch.line().await) {} }).await;
}

#[tokio::test]
async fn completions_know_the_commands_and_their_flags() {
    let script = spanmq("", "completions bash").exit().await.text();
    let ask = "COMP_WORDS=(spanmq stats --wat); COMP_CWORD=2; _spanmq spanmq --wat stats; echo $COMPREPLY";
    let completed = Command::new("bash").arg("-c").arg(format!("{script}\n{ask}")).output().await;
    assert_eq!(String::from_utf8_lossy(&completed.unwrap().stdout), "--watch\n");
}

#[tokio::test]
async fn as_a_plugin_of_kubectl_it_goes_to_the_cluster_unless_it_has_a_server() {
    let network = Shape::single().start().await;
    let plugin = async |arguments: &[&str]| {
        let mut run = Command::new(env!("CARGO_BIN_EXE_kubectl-spanmq"));
        let ended = run.args(arguments).env_remove("SPANMQ_SERVER").stdin(Stdio::null()).output();
        let ended = in_time("the plugin", ended).await.unwrap();
        String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap()
    };
    assert!(plugin(&["--help"]).await.contains("Usage: kubectl spanmq <COMMAND>"));
    assert!(plugin(&["topology", "-s", &network.address("a")]).await.starts_with("epoch "));
    let said = plugin(&["topology", "--kubeconfig", "/nonexistent"]).await;
    assert!(said.contains("cannot use the kubeconfig"), "{said}");
    network.spanmq("a", "topology -n shop").exit().await.assert_failed(2, "need --network");
}

#[tokio::test]
async fn an_error_escapes_control_characters() {
    let failed = spanmq("", "plan -f \x1b[2Jnone").exit().await;
    failed.assert_failed(2, "\\u001b[2Jnone");
}
