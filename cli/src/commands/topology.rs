//! `spanmq topology`.

use serde_json::{Value, json};
use spanmq_api::v1::{
    Bridge, BridgeState, BrokerInfo, Replica, SiteInfo, SiteState, TopologyRequest,
    TopologyResponse,
};
use spanmq_client::internal::ask;

use super::{
    doctor::finding_json,
    trace::time::{in_ms, ms_text, rfc_3339},
};
use crate::{admin, connect::Connection, failure::Failure};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
}

pub fn to_json(topology: TopologyResponse) -> Value {
    let bridge = |bridge: &Bridge| {
        let mut json = bridge_json(bridge);
        if !topology.sites.is_empty() {
            json["roundTripMs"] = bridge.round_trip.map(in_ms).into();
        }
        json
    };
    let json = json!({
        "epoch": topology.epoch,
        "bridges": topology.bridges.iter().map(bridge).collect::<Value>(),
        "brokers": topology.brokers.iter().map(broker_json).collect::<Value>(),
        "sites": topology.sites.iter().map(site_json).collect::<Value>(),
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
        let sites = admin::items(&topology["sites"]);
        let mut table = admin::rows(&["from", "to", "state", "sent", "received"], bridges);
        let round_trip = |it: &Value| it["roundTripMs"].as_f64().map_or("-".into(), ms_text);
        let round_trips = ["ROUND TRIP".into()].into_iter().chain(bridges.iter().map(round_trip));
        let mut columns = vec!["name", "replicas", "leader", "leadingSince"];
        if !sites.is_empty() {
            table.iter_mut().zip(round_trips).for_each(|(row, cell)| row.push(cell));
            columns.push("site");
        }
        columns.extend(brokers.iter().any(|it| !it["address"].is_null()).then_some("address"));
        out.table(table);
        out.line(b"");
        out.table(admin::rows(&columns, brokers));
        if !sites.is_empty() {
            out.line(b"");
            let mut table = admin::rows(&["name", "state", "role", "version"], sites);
            table[0][0] = "SITE".into();
            out.table(table);
        }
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

fn site_json(site: &SiteInfo) -> Value {
    let state = match site.state() {
        SiteState::Unspecified => None,
        SiteState::NotInvited => Some("NotInvited"),
        SiteState::Invited => Some("Invited"),
        SiteState::Attached => Some("Attached"),
        SiteState::Away => Some("Away"),
        SiteState::Removed => Some("Removed"),
    };
    let role = if site.is_leaf { "Leaf" } else { "Transit" };
    json!({"name": site.name, "state": state, "role": role, "version": admin::or_null(&site.version)})
}

fn broker_json(broker: &BrokerInfo) -> Value {
    let member = |it: &Replica| {
        let [pod, node, zone] = [&it.pod, &it.node, &it.zone].map(|text| admin::or_null(text));
        json!({"inStep": it.in_step, "pod": pod, "node": node, "zone": zone, "restarts": it.restarts})
    };
    json!({
        "name": broker.name,
        "site": admin::or_null(&broker.site),
        "address": admin::or_null(&broker.address),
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
