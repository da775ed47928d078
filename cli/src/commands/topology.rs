//! `spanmq topology`.

use serde_json::{Value, json};
use spanmq_api::v1::{Bridge, BridgeState, TopologyRequest};
use spanmq_client::{Client, Error, internal::ask};

use crate::{admin, connect::Connection, failure::Failure};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
}

pub async fn json(client: &Client) -> Result<Value, Error> {
    let topology = ask(client, async |mut admin| admin.topology(TopologyRequest {}).await).await?;
    let brokers = topology.brokers.iter();
    let brokers =
        brokers.map(|it| json!({"name": it.name, "replicas": it.replicas, "leader": it.leader}));
    let json = json!({
        "epoch": topology.epoch,
        "bridges": topology.bridges.iter().map(bridge_json).collect::<Value>(),
        "brokers": brokers.collect::<Value>(),
        "defaultHome": topology.default_home,
    });
    Ok(admin::partial(json, topology.unreachable, 0))
}

pub async fn run(Args { connection }: Args) -> Result<(), Failure> {
    let topology = json(&admin::connect(&connection).await?).await?;
    admin::print(connection.output, &topology, |out| {
        let [bridges, brokers] = ["bridges", "brokers"].map(|key| admin::items(&topology[key]));
        out.line(format!("epoch {}", topology["epoch"]).as_bytes());
        out.table(admin::rows(&["from", "to", "state", "sent", "received"], bridges));
        if brokers.iter().any(|broker| broker["replicas"] != 1) {
            out.line(b"");
            out.table(admin::rows(&["name", "replicas", "leader"], brokers));
        }
    })
    .await
}

fn bridge_json(bridge: &Bridge) -> Value {
    let state = match bridge.state() {
        BridgeState::Up => "Up",
        BridgeState::Standby => "Standby",
        BridgeState::Down | BridgeState::Unspecified => "Down",
    };
    json!({
        "from": bridge.from,
        "to": bridge.to,
        "state": state,
        "sent": bridge.sent,
        "received": bridge.received,
    })
}
