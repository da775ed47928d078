//! Passes a client's bytes to the replica that leads, and back. Only the leader knows the client's
//! protocol, so it judges how long the client may be silent, or read nothing.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use futures::FutureExt;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest, WriteHalf, copy_buf, sink, split},
    net::{TcpStream, tcp::ReadHalf},
    time::{sleep, timeout},
};

use super::{
    connection::{Connection, keep_alive},
    stall::STALL,
};

/// For each direction.
pub const BUFFER_BYTES: usize = 32 << 10;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Ends when the leader does, so that a client that it has dropped is not kept here.
pub async fn proxy(client: Connection, mut leader: TcpStream, buffer_bytes: usize) {
    let _ = leader.set_nodelay(true);
    keep_alive(&leader);
    let ((from_client, to_client), (from_leader, mut to_leader)) = (split(client), leader.split());
    let mut requests = BufReader::with_capacity(buffer_bytes, from_client);
    let mut responses = BufReader::with_capacity(buffer_bytes, from_leader);
    let upward = async {
        let _ = copy_buf(&mut requests, &mut to_leader).await;
        let _ = to_leader.shutdown().await;
        std::future::pending().await
    };
    let downward = async {
        let ended = pass_on(&mut responses, to_client).await;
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

async fn pass_on(
    responses: &mut BufReader<ReadHalf<'_>>,
    mut to_client: WriteHalf<Connection>,
) -> io::Result<()> {
    while !responses.fill_buf().await?.is_empty() {
        let written = tokio::select! {
            biased;
            written = to_client.write(responses.buffer()) => written?,
            () = given_up_by(responses.get_ref().as_ref()) => break,
        };
        responses.consume(written);
    }
    Ok(())
}

/// Waits out a stall, and then until the leader has closed, without reading from it.
async fn given_up_by(leader: &TcpStream) {
    sleep(STALL).await;
    let readiness = || leader.ready(Interest::READABLE).now_or_never();
    while readiness().is_none_or(|it| it.is_ok_and(|it| !it.is_read_closed())) {
        sleep(LOOK_EVERY).await;
    }
}
