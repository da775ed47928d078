//! Serves every protocol on one port. All their clients speak first, so the first bytes choose.

mod spoken;
mod upgrade;

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use spanmq_front::{
    Standing,
    grpc::{self, Http2},
    port::{self, Accounts, Connection, ConnectionInfo, Port, Spooling, warn_of},
    session::{Accepted, Wire},
};
use spanmq_openwire::{self as openwire, Programs};
use tokio::net::TcpListener;

use self::spoken::{FIRST_BYTES, Spoken, Translated};

/// What a port's connections have in common.
#[derive(Clone)]
struct Shared {
    port: Arc<Port>,
    accounts: Arc<Accounts>,
    http2: Arc<Http2>,
    programs: Programs,
}

/// Serves a client port, at each of its addresses. After its `stop`, it ends when the open calls have.
pub fn serve(listeners: Vec<TcpListener>, port: Port) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let (port, accounts) = (Arc::new(port), Arc::new(Accounts::default()));
        let (http2, health) = grpc::start(port.clone(), accounts.clone());
        let shared = Shared { port: port.clone(), accounts, http2, programs: Programs::default() };
        let protocol = Arc::new(move |connection| {
            choose(shared.clone(), connection).boxed().then(OptionFuture::from).map(drop).boxed()
        });
        tokio::select! {
            biased;
            never = health => match never {},
            () = port::accept(listeners, port, protocol) => {}
        }
    })
}

/// What serves a connection, unless that ends first.
async fn choose(shared: Shared, mut connection: Connection) -> Option<BoxFuture<'static, ()>> {
    let (port, info) = (&shared.port, connection.info.clone());
    // Where no token is asked for, nobody is a stranger. A failure shows at the first call.
    if port.backend.identify(None, Standing::Admitted).await.is_ok() {
        let _ = info.seat.admit(1, 0);
    }
    let spoken = port.stop.run_until_cancelled(connection.peek(FIRST_BYTES, Spoken::of)).await??;
    // Each is boxed, so that a connection has the room for its own protocol alone.
    Some(match spoken {
        Spoken::Grpc => grpc(&shared, connection),
        Spoken::Tls | Spoken::Unknown => {
            let served = "gRPC, OpenWire, AMQP, STOMP and MQTT";
            warn_of(&info.address, &spoken.refusal(connection.peeked(), served));
            // A client that wants TLS learns from HTTP/2's first frame that there is none.
            return matches!(spoken, Spoken::Tls).then(|| grpc(&shared, connection));
        }
        Spoken::Http1 => {
            let opened = port.stop.run_until_cancelled(upgrade::open(connection, port).boxed());
            let (protocol, socket) = opened.await??;
            translate(&shared, protocol, info, Box::new(socket))
        }
        Spoken::Translated(protocol) => {
            let connection = match protocol {
                // ActiveMQ's client has a thread that always reads.
                Translated::OpenWire => connection.without_preface(),
                _ => connection.patient(&port.budget),
            };
            translate(&shared, protocol, info, Box::new(Spooling::new(connection, port)))
        }
    })
}

fn grpc(shared: &Shared, connection: Connection) -> BoxFuture<'static, ()> {
    let http2 = shared.http2.clone();
    async move { http2.serve(connection).await }.boxed()
}

fn translate(
    shared: &Shared,
    protocol: Translated,
    info: Arc<ConnectionInfo>,
    wire: Box<dyn Wire>,
) -> BoxFuture<'static, ()> {
    let accepted =
        Accepted { port: shared.port.clone(), accounts: shared.accounts.clone(), info, wire };
    match protocol {
        Translated::Amqp => spanmq_amqp::serve(accepted, openwire::read_collection).boxed(),
        Translated::OpenWire => {
            openwire::serve(accepted, shared.programs.clone(), spanmq_amqp::read_collection).boxed()
        }
        Translated::Mqtt => spanmq_mqtt::serve(accepted).boxed(),
        Translated::Stomp => spanmq_stomp::serve(accepted).boxed(),
    }
}
