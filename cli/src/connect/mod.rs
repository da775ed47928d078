//! The flags that every client command takes.

mod cluster;
mod credentials;

use std::time::Duration;

use spanmq_client::{
    Client, Reason,
    internal::{Credentials, with_credentials},
};
use tokio::sync::OnceCell;

use self::cluster::{Cluster, Forward};
pub use self::{cluster::kube_client, credentials::CredentialFlags};
use crate::{failure::Failure, is_kubectl_plugin, output::Format};

/// For calls whose time no flag sets.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_SERVER: &str = "localhost:7400";

#[derive(clap::Args)]
#[command(next_help_heading = "Connection and output")]
pub struct Connection {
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
    cluster: Cluster,
    #[arg(skip)]
    forward: OnceCell<Forward>,
    /// How to print; json is one object a line
    #[arg(short, long, global = true, value_enum, default_value_t)]
    pub output: Format,
}

impl Connection {
    /// Connects, as "spanmq COMMAND" in the list of clients.
    pub async fn client(&self, command: &str, timeout: Duration) -> Result<Client, Failure> {
        if self.cluster.network.is_none() && (self.server.is_some() || !is_kubectl_plugin()) {
            self.cluster.check_unused()?;
            let servers = self.server.as_deref().unwrap_or(DEFAULT_SERVER);
            return self.client_at(servers, "-s", command, timeout).await;
        }
        let forward = self.forward.get_or_try_init(|| self.cluster.forward());
        let Forward { address, credentials, .. } = forward.await?;
        dial(address, credentials.clone(), "-s", command, timeout).await
    }

    /// What it was connected to, for people.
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
