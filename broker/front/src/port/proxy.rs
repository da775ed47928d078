//! Passes a client's bytes to the replica that leads, and back.

use std::io::ErrorKind;

use tokio::{
    io::{AsyncWriteExt, BufReader, copy_buf, sink, split},
    net::TcpStream,
    time::timeout,
};

use super::{connection::Connection, stall::STALL};

/// For each direction.
pub const BUFFER_BYTES: usize = 32 << 10;

/// Ends when the leader does, so that a client that it has dropped is not kept here.
pub async fn proxy(client: Connection, mut leader: TcpStream) {
    let _ = leader.set_nodelay(true);
    // Only the leader knows how long this client's greeting is.
    let ((from_client, mut to_client), (from_leader, mut to_leader)) =
        (split(client.without_preface()), leader.split());
    let mut requests = BufReader::with_capacity(BUFFER_BYTES, from_client);
    let mut responses = BufReader::with_capacity(BUFFER_BYTES, from_leader);
    let upward = async {
        let _ = copy_buf(&mut requests, &mut to_leader).await;
        let _ = to_leader.shutdown().await;
        std::future::pending().await
    };
    let downward = async {
        let ended = copy_buf(&mut responses, &mut to_client).await;
        // The client has gone, and the leader is still to get the last that it sent.
        if ended.is_err_and(|it| it.kind() != ErrorKind::TimedOut) {
            let _ = timeout(STALL, copy_buf(&mut responses, &mut sink())).await;
        }
    };
    tokio::select! {
        biased;
        () = downward => {}
        () = upward => {}
    }
}
