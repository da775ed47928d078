//! A client's socket, which fails when the client stalls or its time here is over.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use rustls::ServerConfig;
use socket2::{SockRef, TcpKeepalive};
use spanmq_api::{
    Error,
    budget::{Budget, Holder},
};
use spanmq_tls::Socket;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::Notify,
    time::Instant,
};

use super::{
    admission::Seat,
    quota::{Quota, Share},
    stall::Stall,
};
use crate::OnWake;

/// HTTP/2 starts to ping a client only once it has sent this much.
const PREFACE_BYTES: usize = 24;
/// Some clients have no heart-beat, as in STOMP 1.0. This notices in two minutes that the host of
/// one has gone, which would otherwise hold its messages and its client ID for days.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(15))
    .with_retries(4);

/// One connection, as the calls and streams on it see it.
pub struct ConnectionInfo {
    pub address: String,
    /// Set if each call is to be refused.
    pub refusal: OnceLock<Error>,
    pub hang_up: Arc<Notify>,
    /// Set when it has been refused for want of room, and is to be asked to leave.
    pub is_turned_away: AtomicBool,
    /// Set if it is trusted for being on this machine.
    pub is_local: AtomicBool,
    pub seat: Seat,
    pub streams: Quota,
    pub admin_calls: Quota,
    pub health_calls: Quota,
    /// Those that it counts toward.
    pub accounts: Mutex<Vec<(Arc<str>, Share)>>,
    pub heard_at: Mutex<Instant>,
    pub read_bytes: AtomicUsize,
}

pub struct Connection {
    socket: Socket,
    pub info: Arc<ConnectionInfo>,
    /// Ends when the connection must, and is `None` after that.
    cutoff: Option<OnWake<'static>>,
    /// What has been looked at, and is still to be read.
    peeked: Vec<u8>,
    preface_left: usize,
    greeting: Stall,
    /// A failed ping cannot end a connection whose socket is full: the goodbye must go out first.
    writing: Stall,
    /// With one, a write waits for as long as this has room for deliveries.
    patience: Option<Budget>,
}

pub(super) fn keep_alive(socket: &TcpStream) {
    let _ = SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE);
}

impl Connection {
    pub fn new(socket: TcpStream, seat: Seat) -> Self {
        // A port that listens on both families shows an IPv4 client as `::ffff:a.b.c.d`.
        let shown = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port()).to_string();
        let address = socket.peer_addr().map(shown).unwrap_or_default();
        keep_alive(&socket);
        Self {
            socket: Socket::Left(socket),
            info: Arc::new(ConnectionInfo {
                address,
                refusal: OnceLock::new(),
                hang_up: Arc::default(),
                is_turned_away: AtomicBool::new(false),
                is_local: AtomicBool::new(false),
                seat,
                streams: Quota::default(),
                admin_calls: Quota::default(),
                health_calls: Quota::default(),
                accounts: Mutex::default(),
                heard_at: Mutex::new(Instant::now()),
                read_bytes: AtomicUsize::new(0),
            }),
            cutoff: Some(OnWake::new(std::future::pending())),
            peeked: Vec::new(),
            preface_left: PREFACE_BYTES,
            greeting: Stall::default(),
            writing: Stall::default(),
            patience: None,
        }
    }

    pub fn until(self, cutoff: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { cutoff: Some(OnWake::new(cutoff)), ..self }
    }

    /// Each of its calls will be refused, for this reason.
    pub fn refusing(self, why: Error) -> Self {
        let _ = self.info.refusal.set(why);
        self
    }

    /// The socket, until TLS has begun on it.
    pub(super) fn plain(&self) -> Option<&TcpStream> {
        if let Socket::Left(plain) = &self.socket { Some(plain) } else { None }
    }

    pub(super) fn into_plain(self) -> Option<TcpStream> {
        if let Socket::Left(plain) = self.socket { Some(plain) } else { None }
    }

    /// Waits for the client's first byte.
    pub async fn speaks_tls(&mut self) -> io::Result<bool> {
        match &self.socket {
            Socket::Left(plain) => spanmq_tls::begins_with_tls(plain).await,
            Socket::Right(_) => Ok(true),
        }
    }

    /// Looks at up to so many of the first bytes, until `judge` has a verdict. `None` if they end first.
    pub async fn peek<T>(&mut self, most: usize, judge: fn(&[u8]) -> Option<T>) -> Option<T> {
        let mut first = Vec::with_capacity(most);
        while self.read_buf(&mut first).await.ok()? > 0 {
            if let Some(verdict) = judge(&first) {
                self.peeked = first;
                return Some(verdict);
            }
        }
        None
    }

    /// For a protocol other than HTTP/2, which has its own limit on a client's silence.
    pub fn without_preface(self) -> Self {
        Self { preface_left: 0, ..self }
    }

    /// For a client that reads on the thread which handles its messages, and so may read nothing
    /// for long. It is dropped for that only while memory is short.
    pub fn patient(self, budget: &Budget) -> Self {
        Self { patience: Some(budget.clone()), ..self.without_preface() }
    }

    pub fn peeked(&self) -> &[u8] {
        &self.peeked
    }

    pub async fn secured(mut self, config: Arc<ServerConfig>) -> io::Result<Self> {
        if let Socket::Left(plain) = self.socket {
            self.socket = Socket::Right(spanmq_tls::handshake(plain, config).await?);
        }
        Ok(self)
    }

    /// With TLS, a flush and a shutdown write too.
    fn write<T>(
        &mut self,
        cx: &mut Context,
        write: impl FnOnce(Pin<&mut Socket>, &mut Context) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let written = write(Pin::new(&mut self.socket), cx);
        if written.is_ready() {
            self.writing.end();
        } else if self.writing.is_over(cx) && self.gives_up(cx) {
            return Poll::Ready(Err(ErrorKind::TimedOut.into()));
        }
        written
    }

    /// A write has stalled.
    fn gives_up(&mut self, cx: &mut Context) -> bool {
        let Some(budget) = &self.patience else {
            let socket = match &self.socket {
                Socket::Left(plain) => plain,
                Socket::Right(secured) => secured.get_ref().0,
            };
            // A close would wait behind what is unread, where a replica that relays it cannot see it.
            let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
            return true;
        };
        // Other brokers hold their deliveries back until a quarter of the room is free again.
        let has_room = budget.room(Holder::Deliveries) >= budget.allowance(Holder::Deliveries) / 4;
        if has_room && !budget.is_short(Holder::Deliveries) {
            self.writing.end();
        }
        self.writing.is_over(cx)
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.cutoff.take_if(|cutoff| cutoff.poll_unpin(cx).is_ready());
        if self.cutoff.is_none() {
            return Poll::Ready(Err(ErrorKind::ConnectionAborted.into()));
        }
        if !self.peeked.is_empty() {
            let bytes = self.peeked.len().min(into.remaining());
            into.put_slice(self.peeked.drain(..bytes).as_slice());
            return Poll::Ready(Ok(()));
        }
        let before = into.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(cx, into);
        if read.is_ready() {
            *self.info.heard_at.lock() = Instant::now();
            self.info.read_bytes.fetch_add(into.filled().len() - before, Relaxed);
        }
        self.preface_left = self.preface_left.saturating_sub(into.filled().len() - before);
        if self.preface_left == 0 {
            self.greeting.end();
        } else if read.is_pending() && self.greeting.is_over(cx) {
            return Poll::Ready(Err(ErrorKind::TimedOut.into()));
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |socket, cx| socket.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |socket, cx| socket.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        match self.socket {
            Socket::Left(_) => Poll::Ready(Ok(())),
            Socket::Right(_) => self.write(cx, |socket, cx| socket.poll_flush(cx)),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.write(cx, |socket, cx| socket.poll_shutdown(cx))
    }
}
