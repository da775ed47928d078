//! A `spanmq sidecar` on a free port.

use spanmq_api::v1::broker_client::BrokerClient;
use spanmq_client::Client;
use tonic::transport::{Channel, Endpoint};

use super::{Network, PATIENCE, Process, spanmq};

/// Dropping it kills the sidecar.
pub struct Sidecar {
    pub address: String,
    pub process: Process,
}

impl Sidecar {
    pub async fn of(network: &Network, broker: &str) -> Self {
        Self::start(&format!("-s {}", network.addresses(broker).join(","))).await
    }

    pub async fn start(flags: &str) -> Self {
        let mut process = spanmq("", &format!("sidecar --listen 127.0.0.1:0 {flags}"));
        let address = process.line().await.strip_prefix("listening on ").unwrap().to_owned();
        Self { address, process }
    }

    pub async fn client(&self) -> Client {
        Client::builder(&self.address).timeout(PATIENCE).connect().await.unwrap()
    }

    /// A connection of its own.
    pub async fn channel(&self) -> Channel {
        Endpoint::from_shared(format!("http://{}", self.address)).unwrap().connect().await.unwrap()
    }

    pub async fn stub(&self) -> BrokerClient<Channel> {
        BrokerClient::new(self.channel().await)
    }

    pub fn spanmq(&self, arguments: &str) -> Process {
        spanmq(&self.address, arguments)
    }
}
