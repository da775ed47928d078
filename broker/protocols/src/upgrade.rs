//! A client that speaks HTTP/1: its WebSocket, and the protocol within that.

use std::sync::Arc;

use spanmq_front::{
    port::{Connection, Port, Spooling, stall::STALL, warn_of},
    session::close,
};
use spanmq_stomp as stomp;
use spanmq_websocket::{Framing, WebSocket};
use tokio::time::timeout;

use super::spoken::{Spoken, Translated};

const AMQP_HEADER_BYTES: usize = 8;

/// `None` if the client has been refused, has gone or has stalled.
pub async fn open(
    connection: Connection,
    port: &Arc<Port>,
) -> Option<(Translated, WebSocket<Spooling>)> {
    let (info, mut connection) = (connection.info.clone(), connection.patient(&port.budget));
    let handshake = WebSocket::handshake(&mut connection, |it| port.backend.lists_origin(it));
    if let Err(error) = timeout(STALL, handshake).await.ok()?? {
        warn_of(&info.address, &error);
        close(connection).await;
        return None;
    }
    let mut socket = WebSocket::new(Spooling::new(connection, port));
    let Ok(Some(spoken)) = timeout(STALL, socket.peek(Spoken::of)).await else {
        close(socket).await;
        return None;
    };
    if let Spoken::Translated(protocol) = spoken
        && let Some(framing) = framing_of(protocol)
    {
        socket.framing = framing;
        return Some((protocol, socket));
    }
    let served = "AMQP, STOMP and MQTT in its WebSocket";
    warn_of(&info.address, &Spoken::Unknown.refusal(socket.peeked(), served));
    socket.refuse("spanmq has only AMQP 1.0, STOMP and MQTT in a WebSocket");
    close(socket).await;
    None
}

fn framing_of(protocol: Translated) -> Option<Framing> {
    match protocol {
        Translated::Amqp => Some(Framing { cut: amqp_message_bytes, prefers_text: false }),
        Translated::Mqtt => Some(Framing::BINARY),
        Translated::OpenWire => None,
        // Many clients take a message for one frame, and only text for a string.
        Translated::Stomp => Some(Framing { cut: stomp::first_frame_bytes, prefers_text: true }),
    }
}

/// A protocol header is a message of its own. The frames between them go together.
fn amqp_message_bytes(output: &[u8]) -> usize {
    let mut at = 0;
    while let Some(size) = output.get(at..).and_then(<[u8]>::first_chunk) {
        if size == b"AMQP" {
            return if at == 0 { AMQP_HEADER_BYTES } else { at };
        }
        at += (u32::from_be_bytes(*size) as usize).max(1);
    }
    output.len()
}
