//! Accepts sockets, and starts TLS on those that ask for it.

use std::{
    io::{self, ErrorKind},
    sync::Arc,
    time::Duration,
};

use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

/// The type of the record that a TLS client begins with.
const HANDSHAKE_RECORD: u8 = 22;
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
