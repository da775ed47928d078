//! Decides where each client connection goes: to this replica's services, or to the leader's.

use std::{
    convert::Infallible,
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, Stream, future::BoxFuture};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf, copy_bidirectional_with_sizes},
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::{Connected, TcpConnectInfo};

/// For the last answers of a leader that has resigned to reach its clients.
const LINGER: Duration = Duration::from_millis(100);
const CONNECT_WITHIN: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);
/// How often a leader that this replica follows is dialled for one client.
const DIALS: u32 = 30;
const RELAY_BUFFER_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Door {
    /// This replica is the broker.
    Open,
    /// The leader's address. Bytes are passed on unread, so all its limits and checks apply.
    Relay(String),
    /// Connections are held, since there will soon be a leader.
    Waiting,
    /// Calls are refused, for this reason.
    Closed(String),
}

impl Door {
    fn is_local(&self) -> bool {
        matches!(self, Self::Open | Self::Closed(_))
    }
}

/// Gives the connections that are to be served here.
pub fn admit(
    listener: TcpListener,
    door: watch::Receiver<Door>,
) -> impl Stream<Item = Result<Connection, Infallible>> {
    let (local, admitted) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = local.closed() => return,
                accepted = listener.accept() => match accepted {
                    Ok((socket, _)) => drop(tokio::spawn(lead_in(socket, door.clone(), local.clone()))),
                    // Out of descriptors, or a client that left at once.
                    Err(_) => sleep(RETRY).await,
                },
            }
        }
    });
    ReceiverStream::new(admitted)
}

async fn lead_in(
    mut socket: TcpStream,
    mut door: watch::Receiver<Door>,
    local: mpsc::Sender<Result<Connection, Infallible>>,
) {
    let _ = socket.set_nodelay(true);
    for _ in 0..DIALS {
        let Ok(way) = door.wait_for(|door| *door != Door::Waiting).await.map(|it| it.clone())
        else {
            return;
        };
        let Door::Relay(leader) = &way else {
            let cut = async move {
                let _ = door.wait_for(|door| !door.is_local()).await;
                sleep(LINGER).await;
            };
            return drop(local.send(Ok(Connection { socket, cut: Some(cut.boxed()) })).await);
        };
        let mut moved = std::pin::pin!(door.wait_for(|door| *door != way).map(drop));
        let dial = async {
            let dialled = timeout(CONNECT_WITHIN, TcpStream::connect(leader)).await;
            if !matches!(dialled, Ok(Ok(_))) {
                sleep(RETRY).await;
            }
            dialled.ok()?.ok()
        };
        let upstream = tokio::select! {
            () = &mut moved => None,
            upstream = dial => upstream,
        };
        if let Some(mut upstream) = upstream {
            let _ = upstream.set_nodelay(true);
            let bytes = RELAY_BUFFER_BYTES;
            return tokio::select! {
                biased;
                _ = copy_bidirectional_with_sizes(&mut socket, &mut upstream, bytes, bytes) => {}
                () = moved => {}
            };
        }
    }
}

/// A client's connection, which ends when this replica stops being the place for it. The client
/// then connects again, and is held or relayed.
pub struct Connection {
    socket: TcpStream,
    cut: Option<BoxFuture<'static, ()>>,
}

impl Connected for Connection {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.socket.connect_info()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.cut.take_if(|cut| cut.poll_unpin(cx).is_ready());
        match self.cut {
            Some(_) => Pin::new(&mut self.socket).poll_read(cx, into),
            None => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
        }
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
