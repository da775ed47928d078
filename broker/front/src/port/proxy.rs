//! Passes a client's bytes to the replica that leads, and back.

use tokio::{
    io::{AsyncWriteExt, BufReader, copy_buf, split},
    net::TcpStream,
};

use super::connection::Connection;

/// For each direction.
pub const BUFFER_BYTES: usize = 32 << 10;

/// Ends when the leader does, so that a client that it has dropped is not kept here.
pub async fn proxy(client: Connection, mut leader: TcpStream) -> std::io::Result<u64> {
    let _ = leader.set_nodelay(true);
    let ((from_client, mut to_client), (from_leader, mut to_leader)) =
        (split(client), leader.split());
    let mut requests = BufReader::with_capacity(BUFFER_BYTES, from_client);
    let mut responses = BufReader::with_capacity(BUFFER_BYTES, from_leader);
    let upward = async {
        copy_buf(&mut requests, &mut to_leader).await?;
        to_leader.shutdown().await?;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        ended = copy_buf(&mut responses, &mut to_client) => ended,
        failed = upward => failed,
    }
}
