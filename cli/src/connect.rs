//! The flags that every client command takes.

use std::time::Duration;

use spanmq_client::{Client, Reason, internal::Credentials};
use tokio::sync::OnceCell;

use crate::{
    credentials::CredentialFlags,
    failure::Failure,
    network::{Forward, forward},
    output::Format,
};

/// For calls whose time no flag sets.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Connection {
    /// Brokers to connect to; the first that answers is used
    #[arg(
        short,
        long,
        global = true,
        env = "SPANMQ_SERVER",
        default_value = "localhost:7400",
        value_name = "HOST:PORT[,HOST:PORT…]"
    )]
    server: String,
    #[command(flatten)]
    credentials: CredentialFlags,
    /// Reach this BrokerNetwork through the kubeconfig, in place of -s and its credentials
    #[arg(long, global = true, value_name = "NAME")]
    network: Option<String>,
    /// The namespace of --network [default: the kubeconfig's]
    #[arg(short, long, global = true, requires = "network", value_name = "NAMESPACE")]
    namespace: Option<String>,
    #[arg(skip)]
    forward: OnceCell<Forward>,
    /// How to print; json is one object a line
    #[arg(short, long, global = true, value_enum, default_value_t)]
    pub output: Format,
}

impl Connection {
    /// Connects, as "spanmq COMMAND" in the list of clients.
    pub async fn client(&self, command: &str, timeout: Duration) -> Result<Client, Failure> {
        let Some(name) = &self.network else {
            return self.client_at(&self.server, "-s", command, timeout).await;
        };
        let forward = self.forward.get_or_try_init(|| forward(name, self.namespace.as_deref()));
        let Forward { address, credentials, .. } = forward.await?;
        dial(address, credentials.clone(), "-s", command, timeout).await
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
    builder.credentials(credentials).connect().await.map_err(|error| match error.reason() {
        Reason::Unavailable => Failure::failed(format!(
            "{error}. Start a network with `spanmq dev -f FILE`, or name a broker with {flag} \
             HOST:PORT"
        )),
        Reason::Untrusted => error.into(),
        _ => Failure::usage(error),
    })
}

/// Reads a flag such as `500ms`.
pub fn duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    match humantime::parse_duration(text) {
        Ok(duration) if duration > LONGEST => Err("it must be a year at most".into()),
        Ok(duration) => Ok(duration),
        Err(_) => Err("a duration is a number and a unit, such as 500ms or 30s".into()),
    }
}

/// As [`duration`], where nothing could be done in no time.
pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|time| !time.is_zero()).ok_or("it must be more than zero".into())
}
