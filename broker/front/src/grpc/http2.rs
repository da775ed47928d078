//! One HTTP/2 connection. Its calls run in its own task, so that they take in what it has read
//! before any other connection is read.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use h2::{Ping, PingPong, server::Builder};
use spanmq_api::{budget::Holder, limits::MAX_STREAMS};
use tokio::{
    task::coop::unconstrained,
    time::{sleep_until, timeout},
};

use super::{calls::Services, rerun::poll_with_reruns, responses::SendRoom, widening::Widening};
use crate::{
    on_wake::{Gate, OnWake},
    port::{Connection, ConnectionInfo, quota::Quota},
};

/// HTTP/2 lets in a few more than the limit, so that they get a refusal and do not queue.
const HTTP2_STREAMS: u32 = MAX_STREAMS + 100;
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const HEADER_BYTES: u32 = 16 << 10;
const PING_AFTER: Duration = Duration::from_secs(10);

/// How much a connection may have under way.
struct Buffers {
    stream_window_bytes: u32,
    frame_bytes: u32,
    send_bytes: usize,
}

/// HTTP/2's own defaults.
const SMALL: Buffers =
    Buffers { stream_window_bytes: 65_535, frame_bytes: 16 << 10, send_bytes: 64 << 10 };
/// These take less CPU. Every stream can still be held back without using up the connection's window.
const LARGE: Buffers = Buffers {
    stream_window_bytes: CONNECTION_WINDOW_BYTES / HTTP2_STREAMS,
    frame_bytes: 1 << 20,
    send_bytes: 512 << 10,
};
/// A connection keeps a buffer of up to twice its largest frame.
const LARGE_BYTES: usize = 2 * LARGE.stream_window_bytes as usize;
/// For each so much of the budget, one connection has large buffers.
const BUDGET_PER_LARGE_BYTES: usize = 8 << 20;

pub struct Http2 {
    services: Services,
    large: Quota,
    wide: Quota,
}

impl Http2 {
    pub fn new(services: Services) -> Self {
        Self { services, large: Quota::default(), wide: Quota::default() }
    }

    pub async fn serve(self: Arc<Self>, connection: Connection) {
        let (port, info) = (&self.services.port, connection.info.clone());
        let large = self.large.take(1, port.budget.limit() / BUDGET_PER_LARGE_BYTES);
        let large = large.map(|it| (it, port.budget.charge(Holder::Clients, None, LARGE_BYTES)));
        let buffers = if large.is_some() { LARGE } else { SMALL };
        let handshake = Builder::new()
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .initial_window_size(buffers.stream_window_bytes)
            .max_frame_size(buffers.frame_bytes)
            .max_header_list_size(HEADER_BYTES)
            .max_concurrent_streams(HTTP2_STREAMS)
            // Opening and cancelling many short streams is ordinary use.
            .max_pending_accept_reset_streams(HTTP2_STREAMS as usize)
            .handshake(connection);
        let handshake = port.stop.run_until_cancelled(handshake).boxed();
        let Some(Ok(mut http2)) = handshake.await else { return };

        let (room, mut calls) = (SendRoom::new(buffers.send_bytes), FuturesUnordered::new());
        let mut silence = OnWake::new(silence(http2.ping_pong(), &info));
        let mut stopped = OnWake::new(port.stop.cancelled()).fuse();
        let (mut socket, mut has_gone_away) = (Gate::default(), false);
        let mut widening = large.is_some().then(|| Widening::new(&self.wide, &port.budget));
        // So what the calls send is written before other connections add theirs.
        poll_with_reruns(|cx| {
            let is_to_go = stopped.poll_unpin(cx).is_ready() || info.is_turned_away.load(Relaxed);
            if is_to_go && !std::mem::replace(&mut has_gone_away, true) {
                http2.graceful_shutdown();
                socket.open();
            }
            run_ready(&mut calls, cx);
            let accepted = socket.poll(cx, |cx| {
                while let Poll::Ready(accepted) = http2.poll_accept(cx) {
                    let Some(Ok((request, respond))) = accepted else { return Poll::Ready(false) };
                    calls.push(self.services.answer(&info, &room, request, respond));
                }
                if let Some(widening) = &mut widening {
                    widening.review(info.read_bytes.load(Relaxed), calls.len(), |wider| {
                        let set = http2
                            .set_initial_window_size(wider.unwrap_or(buffers.stream_window_bytes));
                        // The setting has yet to be written. One that is refused is tried again
                        // when the client has answered the last.
                        set.inspect(|()| cx.waker().wake_by_ref()).is_ok()
                    });
                }
                Poll::Ready(true)
            });
            match accepted {
                Poll::Ready(false) => return Poll::Ready(()),
                Poll::Ready(true) => run_ready(&mut calls, cx),
                Poll::Pending => {}
            }
            silence.poll_unpin(cx)
        })
        .await;
        // What the client sent before it left is still read.
        drop(http2);
        calls.count().await;
    }
}

fn run_ready(calls: &mut FuturesUnordered<impl Future<Output = ()>>, cx: &mut Context) {
    // Otherwise each of thousands of calls would be polled again for every few that ran.
    while unconstrained(calls.next()).poll_unpin(cx) == Poll::Ready(Some(())) {}
}

/// Ends when a client has sent nothing for a while, and does not answer a ping.
async fn silence(pings: Option<PingPong>, info: &ConnectionInfo) {
    let Some(mut pings) = pings else { return std::future::pending().await };
    loop {
        let heard_at = *info.heard_at.lock();
        sleep_until(heard_at + PING_AFTER).await;
        if heard_at == *info.heard_at.lock()
            && !matches!(timeout(PING_AFTER, pings.ping(Ping::opaque())).await, Ok(Ok(_)))
        {
            return;
        }
    }
}
