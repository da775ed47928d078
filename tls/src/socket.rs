//! Accepts sockets, and starts TLS on those that ask for it.

use std::{
    io::{self, ErrorKind},
    sync::Arc,
    time::Duration,
};

use futures::{Stream, stream};
use rustls::{ServerConfig, server::Acceptor};
use tokio::{
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::Asked;

/// The type of the record that a TLS client begins with.
const HANDSHAKE_RECORD: u8 = 22;
/// More than the hello of any broker or site.
const HELLO_BYTES: usize = 2 << 10;
const RETRY: Duration = Duration::from_millis(100);

/// An accepted connection, plain or with TLS.
pub type Socket = Either<TcpStream, Box<TlsStream>>;
type TlsStream = tokio_rustls::server::TlsStream<TcpStream>;

/// Waits out a failure, which is a lack of descriptors or a caller that left at once.
pub async fn next_socket(listener: &TcpListener) -> TcpStream {
    loop {
        if let Ok((socket, _)) = listener.accept().await {
            let _ = socket.set_nodelay(true);
            return socket;
        }
        sleep(RETRY).await;
    }
}

pub fn sockets(listener: TcpListener) -> impl Stream<Item = TcpStream> {
    stream::unfold(listener, async |it| Some((next_socket(&it).await, it)))
}

/// Whom a TLS hello asks for, if that is a broker or an operator. It leaves the hello to be read.
pub async fn peek_asked(socket: &TcpStream) -> Option<Asked> {
    if !begins_with_tls(socket).await.ok()? {
        return None;
    }
    let (mut hello, mut pause) = (vec![0; HELLO_BYTES], Duration::from_millis(1));
    loop {
        let (length, mut acceptor) = (socket.peek(&mut hello).await.ok()?, Acceptor::default());
        acceptor.read_tls(&mut &hello[..length]).ok()?;
        match acceptor.accept().ok()? {
            Some(accepted) => return Asked::from_dns_name(accepted.client_hello().server_name()?),
            None if length == HELLO_BYTES => return None,
            // A socket with unread bytes is always ready, so there is nothing to wait on.
            None => sleep(pause).await,
        }
        pause *= 2;
    }
}

/// Waits for the first byte, and leaves it to be read.
pub async fn begins_with_tls(socket: &TcpStream) -> io::Result<bool> {
    let mut first = [0];
    match socket.peek(&mut first).await? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(first == [HANDSHAKE_RECORD]),
    }
}

pub async fn handshake(socket: TcpStream, config: Arc<ServerConfig>) -> io::Result<Box<TlsStream>> {
    // Boxed, so that a connection that only waits does not pay for its size.
    Ok(Box::new(Box::pin(TlsAcceptor::from(config).accept(socket)).await?))
}
