//! Loopback ports for the brokers.

use std::{
    future::ready,
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use tokio::net::TcpSocket;

/// A port that is set aside for a broker, even while the broker is down.
pub struct Port {
    pub address: SocketAddr,
    /// Bound and not listening. Linux lets the broker listen beside it, and gives the port to
    /// nobody who asks for a free one. Other systems would refuse the broker too.
    _socket: Option<TcpSocket>,
}

impl Port {
    /// 0 takes any free port.
    pub fn reserve(number: u16) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, number).into())?;
        let address = socket.local_addr()?;
        Ok(Self { address, _socket: cfg!(target_os = "linux").then_some(socket) })
    }

    /// Takes a port of the last run, whose brokers may still be on their way out.
    pub async fn reclaim(number: u16) -> io::Result<Self> {
        let backoff =
            ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(40);
        let reserve = || ready(Self::reserve(number));
        reserve.retry(backoff).when(|error| error.kind() == ErrorKind::AddrInUse).await
    }

    /// The port of the last run if there is one to be had, else any.
    pub async fn kept_or_free(kept: Option<u16>) -> Result<Self, String> {
        let port = match kept {
            Some(number) => Self::reclaim(number).await.or_else(|_| Self::reserve(0)),
            None => Self::reserve(0),
        };
        port.map_err(|error| format!("no free port: {error}"))
    }
}
