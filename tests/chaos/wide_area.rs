//! Takes some brokers away to sites. Each is behind a NAT of its own, at the end of a long link, and
//! all dial one address that leads to any replica of the hub, as a Service does.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::Mutex,
};

use crate::network::{CLIENTS, Node, run};

pub const HUB: char = 'b';
pub const EXPOSED_HOST: &str = "10.78.0.1";
/// Each site's one broker, the site's name, and its link while there is no fault.
pub const SITES: [(char, &str, Weather); 3] = [
    ('a', "shop", Weather { round_trip_ms: 120, loss: [0.005; 2] }),
    ('c', "region", Weather { round_trip_ms: 40, loss: [0.0; 2] }),
    ('d', "far", Weather { round_trip_ms: 300, loss: [0.0; 2] }),
];

/// It maps only connections that it has seen begin, and drops all else with no word.
const NAT: &str = "
    table ip nat {
        chain out { type nat hook postrouting priority 100; oifname wan masquerade fully-random; }
        chain through { type filter hook forward priority 0; ct state invalid drop; }
        chain own { type filter hook input priority 0; iifname wan drop; }
    }
";
/// A site's clients are on the switch like all others. To its broker they come from loopback.
const LOCAL_CLIENTS: &str = "
    table ip clients {
        chain to { type nat hook prerouting priority -100; iifname eth0 dnat to 127.0.0.1; }
        chain from { type nat hook input priority 100; iifname eth0 snat to 127.0.0.1; }
    }
";

#[derive(Clone, Copy)]
pub struct Weather {
    pub round_trip_ms: u64,
    /// The shares of packets that vanish on the way from the site, and to it.
    pub loss: [f64; 2],
}

pub fn site_of(broker: char) -> Option<&'static str> {
    SITES.iter().find(|it| it.0 == broker).map(|it| it.1)
}

pub struct WideArea {
    pub hub_replicas: u8,
    links: Mutex<(ChildStdin, Lines<BufReader<ChildStdout>>)>,
    _process: Child,
}

async fn shell(script: &str) -> Result<()> {
    run(Command::new("sh").arg("-e"), script).await
}

impl WideArea {
    /// After this the sandbox serves only rounds with sites.
    pub async fn build(hub_replicas: u8) -> Result<Self> {
        let hub = Vec::from_iter(Node::all_of(HUB).take(hub_replicas.into()));
        let replicas = hub.iter().map(|node| format!("{} : {}", node.replica, node.ip()));
        let replicas = Vec::from_iter(replicas).join(", ");
        let mut script = format!(
            "echo 1 > /proc/sys/net/ipv4/ip_forward
             nft 'table ip service {{ chain to {{ type nat hook prerouting priority -100;
                 ip daddr {EXPOSED_HOST} dnat to numgen random mod {hub_replicas} map {{ {replicas} }}; }}; }}'\n"
        );
        for node in hub {
            script += &format!("ip -n {node} route add default via {CLIENTS}\n");
        }
        for (broker, site, _) in SITES {
            let node = Node { broker, replica: 0 };
            let [at_nat, at_site] =
                [site, &node.to_string()].map(|it| format!("nsenter --net=/run/netns/{it}"));
            script += &format!(
                "ip netns add {site}
                 ip -n {site} link add lan up type veth peer name lan netns {node}
                 ip -n {site} address add 192.168.0.1/24 dev lan
                 ip -n {node} address add 192.168.0.2/24 dev lan
                 ip -n {node} link set lan up
                 ip -n {node} route add default via 192.168.0.1
                 {at_nat} nft '{NAT}'
                 {at_nat} sh -c 'cd /proc/sys/net; echo 1 > ipv4/ip_forward; echo 0 > netfilter/nf_conntrack_tcp_loose'
                 {at_site} nft '{LOCAL_CLIENTS}'
                 {at_site} sh -c 'echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet'\n"
            );
        }
        shell(&script).await.context("sites need nf_tables with NAT")?;

        let mut command = Command::new("python3");
        command.args(["-c", include_str!("wan.py"), "1500"]).args(SITES.map(|it| it.1));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.process_group(0).spawn().context("cannot run python3")?;
        let (input, output) =
            process.stdin.take().zip(process.stdout.take()).context("no pipes")?;
        let mut output = BufReader::new(output).lines();
        let kind = output.next_line().await?.context("the links between sites cannot be made")?;
        println!("the links between sites are made by {kind}");
        Ok(Self { hub_replicas, links: Mutex::new((input, output)), _process: process })
    }

    pub async fn set(&self, site: &str, weather: Weather) -> Result<()> {
        let (Weather { round_trip_ms, loss: [from, to] }, mut links) =
            (weather, self.links.lock().await);
        links.0.write_all(format!("{site} {round_trip_ms} {from} {to}\n").as_bytes()).await?;
        ensure!(links.1.next_line().await?.is_some(), "the links between sites have ended");
        Ok(())
    }

    pub async fn heal(&self) -> Result<()> {
        for (_, site, weather) in SITES {
            self.set(site, weather).await?;
        }
        Ok(())
    }

    /// The kernel drops a NAT's mappings together with its address.
    pub async fn forget_mappings(&self, site: &str) -> Result<()> {
        let number = 1 + SITES.iter().position(|it| it.1 == site).context("no such site")?;
        let script = format!(
            "address del 10.79.{number}.2/24 dev wan\naddress add 10.79.{number}.2/24 dev wan\n\
             route replace default via 10.79.{number}.1\n"
        );
        run(Command::new("ip").args(["-n", site, "-batch", "-"]), &script).await
    }
}
