//! `spanmq topology`.

use serde_json::{Value, json};
use spanmq_api::v1::{Bridge, BridgeState, TopologyRequest};

use crate::{admin, connect::Connection, failure::Failure};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { connection }: Args) -> Result<(), Failure> {
    let topology =
        admin::ask(
            &connection,
            |mut admin| async move { admin.topology(TopologyRequest {}).await },
        )
        .await?;
    let bridges: Vec<_> = topology.bridges.iter().map(bridge_json).collect();
    let json = json!({"epoch": topology.epoch, "bridges": bridges});
    admin::print(connection.output, &topology.unreachable, json, |out| {
        out.line(format!("epoch {}", topology.epoch).as_bytes());
        out.table(admin::rows(&["from", "to", "state", "sent", "received"], &bridges));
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
