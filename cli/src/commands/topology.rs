//! `spanmq topology`.

use serde_json::{Value, json};
use spanmq_api::v1::{Bridge, BridgeState, BrokerInfo, Replica, TopologyRequest, TopologyResponse};
use spanmq_client::internal::ask;

use super::{doctor::finding_json, trace::time::rfc_3339};
use crate::{admin, connect::Connection, failure::Failure};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
}

pub fn to_json(topology: TopologyResponse) -> Value {
    let json = json!({
        "epoch": topology.epoch,
        "bridges": topology.bridges.iter().map(bridge_json).collect::<Value>(),
        "brokers": topology.brokers.iter().map(broker_json).collect::<Value>(),
        "findings": topology.findings.iter().map(finding_json).collect::<Value>(),
        "defaultHome": topology.default_home,
    });
    admin::partial(json, topology.unreachable, 0)
}

pub async fn run(Args { connection }: Args) -> Result<(), Failure> {
    let client = admin::connect(&connection).await?;
    let answer = ask(&client, async |mut admin| admin.topology(TopologyRequest {}).await).await?;
    let topology = to_json(answer);
    admin::print(connection.output, &topology, |out| {
        let [bridges, brokers] = ["bridges", "brokers"].map(|key| admin::items(&topology[key]));
        out.line(format!("epoch {}", topology["epoch"]).as_bytes());
        out.table(admin::rows(&["from", "to", "state", "sent", "received"], bridges));
        out.line(b"");
        out.table(admin::rows(&["name", "replicas", "leader", "leadingSince"], brokers));
        let members =
            Vec::from_iter(brokers.iter().flat_map(|it| admin::items(&it["members"])).cloned());
        if members.iter().any(|member| !member["pod"].is_null()) {
            out.line(b"");
            out.table(admin::rows(&["pod", "node", "zone", "inStep", "restarts"], &members));
        }
        for (index, finding) in admin::items(&topology["findings"]).iter().enumerate() {
            if index == 0 {
                out.line(b"");
            }
            out.line(format!("{}.", admin::text(&finding["problem"])).as_bytes());
        }
    })
    .await
}

fn broker_json(broker: &BrokerInfo) -> Value {
    let member = |it: &Replica| {
        let [pod, node, zone] = [&it.pod, &it.node, &it.zone].map(|text| admin::or_null(text));
        json!({"inStep": it.in_step, "pod": pod, "node": node, "zone": zone, "restarts": it.restarts})
    };
    json!({
        "name": broker.name,
        "replicas": broker.replicas,
        "leader": broker.leader,
        "leadingSince": broker.leading_since.map(rfc_3339),
        "members": broker.members.iter().map(member).collect::<Value>(),
    })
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
