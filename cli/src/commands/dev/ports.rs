//! Loopback ports for the brokers.

use std::{
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use tokio::{net::TcpSocket, time::sleep};

/// A port that is set aside for a broker, even while the broker is down.
pub struct Port {
    pub address: SocketAddr,
    /// Bound and not listening. Linux lets the broker listen beside it, and gives the port to
    /// nobody who asks for a free one. Other systems would refuse the broker too.
    _hold: Option<TcpSocket>,
}

impl Port {
    /// 0 takes any free port.
    pub fn reserve(number: u16) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, number).into())?;
        let address = socket.local_addr()?;
        Ok(Self { address, _hold: cfg!(target_os = "linux").then_some(socket) })
    }

    /// Takes a port of the last run, whose brokers may still be on their way out.
    pub async fn reclaim(number: u16) -> io::Result<Self> {
        for _ in 0..40 {
            match Self::reserve(number) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                result => return result,
            }
            sleep(Duration::from_millis(50)).await;
        }
        Self::reserve(number)
    }

    /// The port of the last run if there is one to be had, else any.
    pub async fn kept_or_free(kept: Option<u16>) -> io::Result<Self> {
        match kept {
            Some(number) => Self::reclaim(number).await.or_else(|_| Self::reserve(0)),
            None => Self::reserve(0),
        }
    }
}
