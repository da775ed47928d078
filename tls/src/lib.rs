//! Mutual TLS between the brokers and the operator: who a certificate says that its holder is,
//! how to dial one of them, and how to learn who has dialled. Not for applications.

mod accept;
mod connection;
mod credentials;
mod dial;
mod identity;
mod lobby;
mod peer;

use tokio_util::either::Either;

pub use self::{
    accept::{Directory, accept, begins_with_tls, handshake},
    connection::PeerConnection,
    credentials::{CA_FILE, CERTIFICATE_FILE, Credentials, Distrust, KEY_FILE, fingerprint},
    dial::{Dialler, Keyring},
    identity::Identity,
    lobby::Lobby,
    peer::Peer,
};

/// An accepted connection, plain or with TLS.
pub type Socket = Either<tokio::net::TcpStream, Box<TlsStream>>;
type TlsStream = tokio_rustls::server::TlsStream<tokio::net::TcpStream>;
