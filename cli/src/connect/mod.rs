//! The flags that every client command takes.

mod credentials;

use std::{env, ops::Deref, path::Path, time::Duration};

use spanmq_client::{
    Client, Reason,
    internal::{Credentials, Source, with_credentials},
};
use spanmq_operator::forward::{self, BadFlags, ClusterFlags, Forward};
use tokio::sync::OnceCell;

pub use self::credentials::CredentialFlags;
use crate::{failure::Failure, output::Format};

/// For calls whose time no flag sets.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const HEADING: &str = "Connection and output";
const DEFAULT_SERVER: &str = "localhost:7400";

#[derive(clap::Args)]
pub struct Connection {
    #[command(flatten)]
    servers: Servers,
    /// How to print; json is one object a line
    #[arg(short, long, global = true, value_enum, default_value_t, help_heading = HEADING)]
    pub output: Format,
}

impl Deref for Connection {
    type Target = Servers;

    fn deref(&self) -> &Servers {
        &self.servers
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct Servers {
    /// Brokers to connect to; the first that answers is used [default: localhost:7400]
    #[arg(
        short,
        long,
        global = true,
        env = "SPANMQ_SERVER",
        value_name = "HOST:PORT[,HOST:PORT…]"
    )]
    server: Option<String>,
    #[command(flatten)]
    credentials: CredentialFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[arg(skip)]
    forward: OnceCell<Forward>,
}

impl Servers {
    /// Connects, as "spanmq COMMAND" in the list of clients.
    pub async fn client(&self, command: &str, timeout: Duration) -> Result<Client, Failure> {
        if self.cluster.network.is_none() && (self.server.is_some() || !is_kubectl_plugin()) {
            if self.cluster.has_details() {
                return Err(Failure::usage(
                    "--namespace, --context and --kubeconfig need --network",
                ));
            }
            let servers = self.server.as_deref().unwrap_or(DEFAULT_SERVER);
            return self.client_at(servers, "-s", command, timeout).await;
        }
        let forward = self.forward.get_or_try_init(|| forward::open(self.cluster.clone())).await;
        let Forward { address, server_name, ca, token, .. } = forward
            .map_err(|it| if it.is::<BadFlags>() { Failure::usage(it) } else { it.into() })?;
        let [ca, token] = [ca, token].map(|it| Some(Source::Watched(it.clone())));
        let credentials = Credentials { ca, server_name: Some(server_name.clone()), token };
        dial(address, credentials, "-s", command, timeout).await
    }

    /// The network or the servers that were connected to, for messages.
    pub fn label(&self) -> &str {
        let server = self.server.as_deref().unwrap_or(DEFAULT_SERVER);
        self.forward.get().map_or(server, |forward| &forward.network)
    }

    /// Connects to the servers that `flag` named.
    pub async fn client_at(
        &self,
        servers: &str,
        flag: &str,
        command: &str,
        timeout: Duration,
    ) -> Result<Client, Failure> {
        dial(servers, self.credentials.credentials(), flag, command, timeout).await
    }
}

/// Whether this runs as `kubectl spanmq`, which goes to a cluster unless it is told otherwise.
pub fn is_kubectl_plugin() -> bool {
    env::args_os().next().is_some_and(|it| Path::new(&it).ends_with("kubectl-spanmq"))
}

async fn dial(
    servers: &str,
    credentials: Credentials,
    flag: &str,
    command: &str,
    timeout: Duration,
) -> Result<Client, Failure> {
    let builder = Client::builder(servers).name(format!("spanmq {command}")).timeout(timeout);
    with_credentials(builder, credentials).connect().await.map_err(|error| match error.reason() {
        Reason::Unavailable => Failure::failed(format!(
            "{error}. Start a network with `spanmq dev -f FILE`, or name a broker with {flag} \
             HOST:PORT"
        )),
        Reason::Untrusted => error.into(),
        _ => Failure::usage(error),
    })
}
