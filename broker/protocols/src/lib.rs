//! Serves every protocol on one port. All their clients speak first, so the first bytes choose.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::{Error, Reason};
use spanmq_front::{
    Standing,
    grpc::{self, Http2},
    port::{self, Accounts, Connection, Port, warn_of},
    session::Accepted,
};
use spanmq_openwire::{self as openwire, Programs};
use tokio::net::TcpListener;
use tonic::codegen::StdError;

/// Enough to tell any of them.
const FIRST_BYTES: usize = 13;

/// What a port's connections have in common.
#[derive(Clone)]
struct Shared {
    port: Arc<Port>,
    accounts: Arc<Accounts>,
    http2: Arc<Http2>,
    programs: Programs,
}

#[derive(Debug, PartialEq)]
enum Spoken {
    Grpc,
    OpenWire,
    /// What it looks like.
    Other(&'static str),
    Unknown,
}

/// `None` while more bytes could change the answer.
fn recognise(first: &[u8]) -> Option<Spoken> {
    Some(match first {
        [b'P', b'R', b'I', b' ', ..] => Spoken::Grpc,
        [_, _, _, _, 1, rest @ ..] if rest.starts_with(openwire::MAGIC) => Spoken::OpenWire,
        [0x16, 3, ..] => Spoken::Other("TLS, and this port is plaintext"),
        [b'A', b'M', b'Q', b'P', ..] => Spoken::Other("AMQP"),
        [0x10, rest @ ..] if rest.windows(2).any(|it| it == b"MQ") => Spoken::Other("MQTT"),
        _ if first.starts_with(b"STOMP") || first.starts_with(b"CONNECT") => Spoken::Other("STOMP"),
        _ if [&b"GET "[..], b"POST ", b"HEAD "].iter().any(|it| first.starts_with(it)) => {
            Spoken::Other("HTTP/1")
        }
        _ if first.len() < FIRST_BYTES => return None,
        _ => Spoken::Unknown,
    })
}

/// Serves a client port, at each of its addresses. After its `stop`, it ends when the open calls have.
pub fn serve(listeners: Vec<TcpListener>, port: Port) -> BoxFuture<'static, Result<(), StdError>> {
    Box::pin(async move {
        let (port, accounts) = (Arc::new(port), Arc::new(Accounts::default()));
        let (http2, health) = grpc::start(port.clone(), accounts.clone())?;
        let shared = Shared { port: port.clone(), accounts, http2, programs: Programs::default() };
        let protocol = Arc::new(move |connection| speak(shared.clone(), connection).boxed());
        tokio::select! {
            biased;
            never = health => match never {},
            () = port::accept(listeners, port, protocol) => Ok(()),
        }
    })
}

async fn speak(Shared { port, accounts, http2, programs }: Shared, mut connection: Connection) {
    // Where no token is asked for, nobody is a stranger. A failure shows at the first call.
    if port.backend.identify(None, Standing::Admitted).await.is_ok() {
        let _ = connection.info.seat.admit(1, 0);
    }
    let Some(Some(spoken)) =
        port.stop.run_until_cancelled(connection.peek(FIRST_BYTES, recognise)).await
    else {
        return;
    };
    let looks = match spoken {
        Spoken::Grpc => return http2.serve(connection).boxed().await,
        Spoken::OpenWire => {
            let (info, wire) = (connection.info.clone(), Box::new(connection.without_preface()));
            return openwire::serve(Accepted { port, accounts, info, wire }, programs)
                .boxed()
                .await;
        }
        Spoken::Other(protocol) => format!("look like {protocol}"),
        Spoken::Unknown => format!("are \"{}\"", connection.peeked().escape_ascii()),
    };
    let message = format!("a client speaks neither gRPC nor OpenWire: its first bytes {looks}");
    warn_of(&connection.info.address, &Error::new(Reason::Unsupported, message));
    // A client that wants TLS learns from HTTP/2's first frame that there is none.
    http2.serve(connection).boxed().await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_bytes_choose_however_they_are_cut() {
        for (first, spoken) in [
            (&b"PRI * HTTP/2.0\r\n"[..], Spoken::Grpc),
            (b"\0\0\x01\x52\x01ActiveMQ\0", Spoken::OpenWire),
            (b"\x10\x10\0\x04MQTT\x04\x02\0\x3c\0", Spoken::Other("MQTT")),
            (b"CONNECT\nhost:a\n\n\0", Spoken::Other("STOMP")),
            (b"SSH-2.0-OpenSSH_9", Spoken::Unknown),
        ] {
            assert_eq!(
                (0..=FIRST_BYTES).find_map(|length| recognise(&first[..length])),
                Some(spoken)
            );
        }
    }
}
