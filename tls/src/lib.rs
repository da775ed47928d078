//! Mutual TLS between the brokers and the operator: who a certificate says that its holder is,
//! how to dial one of them, and how to learn who has dialled. Not for applications.

mod accept;
mod connection;
mod credentials;
mod dial;
mod identity;
mod peer;
mod pending;
mod registrar;
mod socket;

pub use self::{
    accept::{Answer, Directory, accept},
    connection::PeerConnection,
    credentials::{CA_FILE, CERTIFICATE_FILE, Credentials, Distrust, KEY_FILE, fingerprint},
    dial::{Dialler, Keyring},
    identity::{Asked, Identity, Membership, NAME_SUFFIX, registrar_name},
    peer::Peer,
    pending::{IDENTIFY_WITHIN, PendingConnections},
    registrar::{Chain, Digest, Registrar, certificate_digest, sha256, short_digest},
    socket::{Socket, begins_with_tls, handshake, next_socket, peek_asked, sockets},
};
