//! Reaches a network from outside its cluster, by forwarding a local port to one of its brokers.

mod requests;

use std::{net::Ipv4Addr, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, bail};
use futures::future::BoxFuture;
use kube::{
    Client, Config, ResourceExt,
    api::{ListParams, Portforwarder},
    config::{KubeConfigOptions, Kubeconfig},
};
use spanmq_control::manifest::is_dns_label;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::sleep,
};
use tracing::{debug, warn};

use self::requests::{cause, credentials, in_time, open_tunnel};
use crate::{
    api::{Kind, default_client},
    names::{self, CLIENT_PORT},
    owner::Owner,
};

const MAX_CONNECTIONS: usize = 256;
const RENEW_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, clap::Args)]
pub struct ClusterFlags {
    /// Reach this BrokerNetwork through the kubeconfig, in place of -s and its credentials
    #[arg(long, global = true, value_name = "NAME")]
    pub network: Option<String>,
    /// The namespace of --network [default: the context's]
    #[arg(short, long, global = true, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// The kubeconfig's context for --network [default: the current one]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig for --network [default: kubectl's]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl ClusterFlags {
    /// Whether a flag is given that has no meaning without a cluster.
    pub fn has_details(&self) -> bool {
        self.namespace.is_some() || self.context.is_some() || self.kubeconfig.is_some()
    }
}

/// A loopback port that leads to a broker, and an admin's credentials, for as long as this lives.
pub struct Forward {
    /// NAMESPACE/NAME.
    pub network: String,
    /// HOST:PORT.
    pub address: String,
    pub server_name: String,
    /// The CA and the token are kept fresh, and never written to a file.
    pub ca: watch::Receiver<String>,
    pub token: watch::Receiver<String>,
    _tasks: JoinSet<()>,
}

/// The error for flags that do not name one network.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadFlags(String);

/// Without `--network`, forwards to the only network in the namespace.
pub fn open(flags: ClusterFlags) -> BoxFuture<'static, Result<Forward>> {
    Box::pin(async move {
        for (flag, value) in [("--network", &flags.network), ("--namespace", &flags.namespace)] {
            if let Some(value) = value.as_ref().filter(|value| !is_dns_label(value)) {
                bail!(BadFlags(format!("{flag} {value:?} is not a DNS label")));
            }
        }
        let client = client(flags.context, flags.kubeconfig).await?;
        let namespace = flags.namespace.unwrap_or(client.default_namespace().into());
        let name = match flags.network {
            Some(name) => name,
            None => only_network(&client, &namespace).await?,
        };
        let network = format!("{namespace}/{name}");
        let server_name = format!("{}.{namespace}.svc", names::of_network(&name));
        let target = Owner { client, namespace, name, uid: String::new() };
        // Opening one now turns a wrong name or a missing permission into an error that says so.
        let first = open_tunnel(&target).await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?.to_string();
        let [(new_ca, ca), (new_token, token)] = credentials(&target).await?.map(watch::channel);
        let mut tasks = JoinSet::new();
        tasks.spawn(serve(listener, target.clone(), first));
        tasks.spawn(async move {
            loop {
                sleep(RENEW_EVERY).await;
                match credentials(&target).await {
                    Ok([ca, token]) => drop((new_ca.send(ca), new_token.send(token))),
                    Err(error) => warn!("{error:#}"),
                }
            }
        });
        Ok(Forward { network, address, server_name, ca, token, _tasks: tasks })
    })
}

async fn client(context: Option<String>, kubeconfig: Option<PathBuf>) -> Result<Client> {
    if context.is_none() && kubeconfig.is_none() {
        return default_client().await;
    }
    let open = async {
        let file = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let options = KubeConfigOptions { context, ..Default::default() };
        anyhow::Ok(Client::try_from(Config::from_custom_kubeconfig(file?, &options).await?)?)
    };
    open.await.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))
}

async fn only_network(client: &Client, namespace: &str) -> Result<String> {
    let listed = in_time(async {
        let listed = Kind::BrokerNetwork.api(client, namespace).list(&ListParams::default()).await;
        listed.map_err(|it| anyhow!("cannot list the networks in {namespace}: {}", cause(&it)))
    });
    let names: Vec<_> = listed.await?.iter().map(ResourceExt::name_any).collect();
    match &names[..] {
        [only] => Ok(only.clone()),
        [] => Err(anyhow!("namespace {namespace} has no network: see `kubectl get bn -A`")),
        _ => bail!(BadFlags(format!("choose with --network among: {}", names.join(", ")))),
    }
}

async fn serve(listener: TcpListener, target: Owner, first: Portforwarder) {
    let mut first = Some(first);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                let Ok((local, _)) = accepted else { return };
                connections.spawn(relay(local, target.clone(), first.take()));
            }
            Some(_) = connections.join_next() => {}
        }
    }
}

/// Each connection finds a pod anew, so a client that reconnects outlives the pod that it was on.
async fn relay(mut local: TcpStream, target: Owner, opened: Option<Portforwarder>) {
    let opened = match opened {
        Some(tunnel) => Ok(tunnel),
        None => open_tunnel(&target).await,
    };
    let Ok(mut tunnel) = opened.inspect_err(|error| warn!("{error:#}")) else { return };
    let _ = local.set_nodelay(true);
    if let Some(mut remote) = tunnel.take_stream(CLIENT_PORT)
        && let Err(error) = copy_bidirectional(&mut local, &mut remote).await
    {
        debug!("a forwarded connection ended: {error}");
    }
    tunnel.abort();
}
