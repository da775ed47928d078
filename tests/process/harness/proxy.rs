//! A relay between one client and a broker, for losing answers and connections on cue.

use tokio::{
    io::copy,
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};
use tokio_util::sync::CancellationToken;

/// Relays one connection and refuses any more. Dropping it cuts that one.
pub struct Proxy {
    pub address: String,
    muted: CancellationToken,
    task: JoinHandle<()>,
}

impl Proxy {
    pub async fn to(broker: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let muted = CancellationToken::new();
        Self { address, task: tokio::spawn(relay(listener, broker, muted.clone())), muted }
    }

    /// From now on the broker hears the client, and the client hears nothing.
    pub fn mute(&self) {
        self.muted.cancel();
    }
}

async fn relay(listener: TcpListener, broker: String, muted: CancellationToken) {
    let (mut client, _) = listener.accept().await.unwrap();
    let mut broker = TcpStream::connect(broker).await.unwrap();
    let (mut from_client, mut to_client) = client.split();
    let (mut from_broker, mut to_broker) = broker.split();
    let down = muted.run_until_cancelled(copy(&mut from_broker, &mut to_client));
    // Closing each at once is quicker for the client than a port that says nothing.
    let refuse = async { while listener.accept().await.is_ok() {} };
    let _ = tokio::join!(copy(&mut from_client, &mut to_broker), down, refuse);
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}
