//! `--network`: reaches a network in a cluster by forwarding a local port to one of its brokers.

mod admission;

use std::{net::Ipv4Addr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{DynamicObject, ListParams, Portforwarder},
    config::{KubeConfigOptions, Kubeconfig},
};
use spanmq_client::internal::Credentials;
use spanmq_operator::{
    kubernetes::{
        crd, is_ready,
        names::{self, CLIENT_PORT},
    },
    manifest::is_dns_label,
};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tracing::{debug, warn};

use crate::failure::Failure;

const API_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 256;

/// A loopback port that leads to a broker, and a way in, for as long as this lives.
pub struct Forward {
    /// NAMESPACE/NAME.
    pub network: String,
    /// HOST:PORT.
    pub address: String,
    pub credentials: Credentials,
    _tasks: JoinSet<()>,
}

#[derive(clap::Args)]
pub struct Cluster {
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

impl Cluster {
    /// For a command that goes to no cluster.
    pub fn check_unused(&self) -> Result<(), Failure> {
        match self.namespace.is_some() || self.context.is_some() || self.kubeconfig.is_some() {
            true => Err(Failure::usage("--namespace, --context and --kubeconfig need --network")),
            false => Ok(()),
        }
    }

    /// Without `--network`, to the only one in the namespace.
    pub async fn forward(&self) -> Result<Forward, Failure> {
        for (flag, value) in [("--network", &self.network), ("--namespace", &self.namespace)] {
            if let Some(value) = value.as_ref().filter(|value| !is_dns_label(value)) {
                return Err(Failure::Usage(format!("{flag} {value:?} is not a DNS label")));
            }
        }
        let client = self.client().await?;
        let namespace = self.namespace.clone().unwrap_or(client.default_namespace().into());
        let name = match &self.network {
            Some(name) => name.clone(),
            None => only_network(&client, &namespace).await?,
        };
        let network = format!("{namespace}/{name}");
        let target = Target { client, namespace, name };
        // Opening one now turns a wrong name or a missing permission into an error that says so.
        let first = target.open().await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?.to_string();
        let (credentials, renew) = admission::admit(target.clone()).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn(renew);
        tasks.spawn(serve(listener, target, first));
        Ok(Forward { network, address, credentials, _tasks: tasks })
    }

    async fn client(&self) -> Result<Client> {
        if self.context.is_none() && self.kubeconfig.is_none() {
            return kube_client().await;
        }
        let open = async {
            let file =
                self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
            let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
            anyhow::Ok(Client::try_from(Config::from_custom_kubeconfig(file?, &options).await?)?)
        };
        open.await.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))
    }
}

pub async fn kube_client() -> Result<Client> {
    Client::try_default().await.map_err(|error| {
        anyhow!("found no cluster to use, so check `kubectl config current-context`: {error}")
    })
}

fn networks(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), namespace, &crd::resource())
}

async fn only_network(client: &Client, namespace: &str) -> Result<String, Failure> {
    let listed = in_time(async {
        let listed = networks(client, namespace).list(&ListParams::default()).await;
        listed.map_err(|it| anyhow!("cannot list the networks in {namespace}: {}", cause(&it)))
    });
    let names: Vec<_> = listed.await?.iter().map(DynamicObject::name_any).collect();
    match &names[..] {
        [only] => Ok(only.clone()),
        [] => Err(Failure::failed(format_args!(
            "namespace {namespace} has no network: see `kubectl get bn -A`"
        ))),
        _ => Err(Failure::usage(format_args!("choose with --network among: {}", names.join(", ")))),
    }
}

async fn serve(listener: TcpListener, target: Target, first: Portforwarder) {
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
async fn relay(mut local: TcpStream, target: Target, opened: Option<Portforwarder>) {
    let opened = match opened {
        Some(tunnel) => Ok(tunnel),
        None => target.open().await,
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

#[derive(Clone)]
struct Target {
    client: Client,
    namespace: String,
    name: String,
}

impl Target {
    async fn open(&self) -> Result<Portforwarder> {
        in_time(self.open_to_pod()).await
    }

    async fn open_to_pod(&self) -> Result<Portforwarder> {
        let Self { client, namespace, name } = self;
        let pods: Api<Pod> = Api::namespaced(client.clone(), namespace);
        let found = pods.list(&ListParams::default().labels(&names::network_selector(name))).await;
        let found = found.map_err(|error| {
            anyhow!(
                "cannot list pods, so check `kubectl get pods -n {namespace}`: {}",
                cause(&error)
            )
        })?;
        // With none ready, one that runs can still tell `spanmq doctor` why.
        let runs = |pod: &&Pod| {
            pod.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Running"))
        };
        let best = found.iter().find(|pod| is_ready(pod)).or_else(|| found.iter().find(runs));
        if let Some(pod) = best.map(Pod::name_any) {
            return pods.portforward(&pod, &[CLIENT_PORT]).await.map_err(|error| {
                anyhow!("cannot use pods/portforward on {namespace}/{pod}: {}", cause(&error))
            });
        }
        if let Ok(None) = networks(client, namespace).get_opt(name).await {
            bail!("namespace {namespace} has no network {name}: see `kubectl get bn -A`");
        }
        bail!(
            "network {name} has no running broker: see `kubectl describe bn {name} -n {namespace}`"
        )
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let done = timeout(API_TIMEOUT, work).await;
    done.context("the cluster does not answer, so check `kubectl cluster-info`")?
}

fn cause(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}
