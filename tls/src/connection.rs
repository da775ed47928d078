//! A connection on a port for brokers. An unidentified one fails after a short time or a few bytes.

use std::{
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, future::BoxFuture};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use crate::{Peer, Socket};

const UNIDENTIFIED_BYTES: usize = 64 << 10;

pub struct PeerConnection {
    socket: Socket,
    peer: Peer,
    allowance: Option<Allowance>,
}

/// What an unidentified connection has left.
struct Allowance {
    evicted: BoxFuture<'static, ()>,
    bytes_left: usize,
}

impl PeerConnection {
    /// `evicted` ends the connection only if it is unidentified.
    pub(crate) fn new(socket: Socket, peer: Peer, evicted: BoxFuture<'static, ()>) -> Self {
        let allowance = Allowance { evicted, bytes_left: UNIDENTIFIED_BYTES };
        let is_stranger =
            matches!(peer, Peer::Unidentified(_) | Peer::Site { is_member: false, .. });
        Self { socket, allowance: is_stranger.then_some(allowance), peer }
    }

    fn socket(&mut self, cx: &mut Context) -> io::Result<Pin<&mut Socket>> {
        if let Some(allowance) = &mut self.allowance
            && (allowance.bytes_left == 0 || allowance.evicted.poll_unpin(cx).is_ready())
        {
            allowance.bytes_left = 0;
            return Err(ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut self.socket))
    }
}

impl Connected for PeerConnection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for PeerConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(self.socket(cx)?.poll_read(cx, into))?;
        if let Some(allowance) = &mut self.allowance {
            allowance.bytes_left =
                allowance.bytes_left.saturating_sub(into.filled().len() - before);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for PeerConnection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.socket(cx)?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.socket(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.socket(cx)?.poll_shutdown(cx)
    }
}
