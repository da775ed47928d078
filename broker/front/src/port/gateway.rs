//! What an exposed broker's port takes beside clients: other sites' bridges, and their connections
//! to the operator. The name in a TLS hello tells them apart, and TLS does not end here.

use std::{sync::Arc, time::Duration};

use spanmq_tls::Asked;
use tokio::{net::TcpStream, sync::mpsc, time::timeout};

use super::{connection::Connection, proxy::proxy, stall::STALL};

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
/// For each direction. Only reports and plans pass.
const BUFFER_BYTES: usize = 4 << 10;

pub struct Gateway {
    /// `NAMESPACE/NAME`.
    pub network: String,
    /// Gives the addresses that lead to the operator, or `None` while the broker is not exposed.
    pub to_operator: Arc<dyn Fn() -> Option<Vec<String>> + Send + Sync>,
    /// Takes a bridge's socket, with nothing read from it.
    pub bridges: mpsc::Sender<TcpStream>,
}

impl Gateway {
    /// Whom of this network a connection asks for, if it is no client's.
    pub(super) async fn asked_by(&self, socket: &TcpStream) -> Option<Asked> {
        (self.to_operator)()?;
        let asked = timeout(STALL, spanmq_tls::peek_asked(socket)).await.ok()??;
        (asked.network() == self.network).then_some(asked)
    }

    /// The connection stays among the strangers until the operator has kept it for longer than it
    /// keeps one, so nobody takes a client's room this way.
    pub(super) async fn pass_to_operator(&self, connection: Connection) {
        for address in (self.to_operator)().unwrap_or_default() {
            let Ok(Ok(upstream)) = timeout(CONNECT_WITHIN, TcpStream::connect(address)).await
            else {
                continue;
            };
            let info = connection.info.clone();
            let mut passing = Box::pin(proxy(connection.without_preface(), upstream, BUFFER_BYTES));
            if timeout(spanmq_tls::IDENTIFY_WITHIN + CONNECT_WITHIN, &mut passing).await.is_err() {
                // With no room among the clients, it goes on as a stranger.
                if info.seat.admit(2, 0).is_ok() {
                    info.seat.shrink_to(0);
                }
                passing.await;
            }
            return;
        }
    }
}
