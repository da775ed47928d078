//! A client's socket that goes on taking bytes while the client is behind and memory is short, and
//! keeps them in the [`Spool`]. A flush ends once all of them are in the socket.

use std::{
    io::{self, IoSlice},
    mem::take,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use futures::{FutureExt, future::BoxFuture};
use spanmq_api::{budget::Holder, framing::Pieces};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::sleep,
};

use super::{
    connection::Connection,
    setup::Port,
    spool::{SPOOL_AFTER, Spool, Spooled},
};

/// How much goes to the spool at a time, and how much comes back.
const SAVED_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 16 << 10;
/// Twice the largest body that a network can allow.
const MOST_BYTES: usize = 128 << 20;

pub struct Spooling {
    connection: Connection,
    port: Arc<Port>,
    /// Unset while the client keeps up.
    behind: Option<Box<Behind>>,
}

#[derive(Default)]
struct Behind {
    /// Ends when the spool may take more.
    wait: Option<BoxFuture<'static, ()>>,
    /// Whether the last write went to the spool.
    is_saving: bool,
    /// Empty while the job has it.
    backlog: Backlog,
    job: Option<BoxFuture<'static, io::Result<Backlog>>>,
}

/// What has been taken and is not yet in the socket, in order.
#[derive(Default)]
struct Backlog {
    front: Bytes,
    spooled: Spooled,
    /// What the spool has refused. Nothing more is taken meanwhile.
    back: Bytes,
}

impl Backlog {
    async fn save(mut self, spool: Spool, bytes: Bytes) -> io::Result<Self> {
        let mut pieces = Pieces::default();
        pieces.push(bytes.clone());
        if spool.append(&mut self.spooled, &pieces).await.is_err() {
            self.back = bytes;
        }
        Ok(self)
    }

    async fn read(mut self) -> io::Result<Self> {
        self.front = self.spooled.read(READ_BYTES).await?;
        Ok(self)
    }
}

/// The first bytes of `slices`, up to what goes to the spool at a time.
fn first_of(slices: &[IoSlice]) -> Bytes {
    let mut bytes = Vec::new();
    for slice in slices {
        bytes.extend_from_slice(&slice[..slice.len().min(SAVED_BYTES - bytes.len())]);
    }
    bytes.into()
}

impl Spooling {
    pub fn new(connection: Connection, port: &Arc<Port>) -> Self {
        Self { connection, port: port.clone(), behind: None }
    }

    /// Gives the socket all of the backlog.
    fn poll_drain(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let Some(Behind { backlog, job, .. }) = self.behind.as_deref_mut() else {
            return Poll::Ready(Ok(()));
        };
        loop {
            if let Some(running) = job {
                let done = ready!(running.poll_unpin(cx));
                // Bytes are missing after an error, so nothing more may follow them.
                *job =
                    done.is_err().then(|| async { Err(io::ErrorKind::BrokenPipe.into()) }.boxed());
                *backlog = done?;
            } else if !backlog.front.is_empty() {
                let written = Pin::new(&mut self.connection).poll_write(cx, &backlog.front);
                backlog.front.advance(ready!(written)?);
            } else if backlog.spooled.ready_bytes() > 0 {
                *job = Some(take(backlog).read().boxed());
            } else if !backlog.back.is_empty() {
                backlog.front = take(&mut backlog.back);
            } else {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Takes some of what the socket has no room for, once that is called for.
    fn poll_save(&mut self, cx: &mut Context, slices: &[IoSlice]) -> Poll<usize> {
        let Port { spool: Some(spool), budget, .. } = &*self.port else { return Poll::Pending };
        let Behind { wait, is_saving, backlog, job } = &mut **self.behind.get_or_insert_default();
        if job.is_some() || !backlog.back.is_empty() || backlog.spooled.takes_bytes() >= MOST_BYTES
        {
            return Poll::Pending;
        }
        if !*is_saving || !budget.is_pressed(Holder::Deliveries) {
            let wait = wait.get_or_insert_with(|| {
                let budget = budget.clone();
                sleep(SPOOL_AFTER).then(async move |()| budget.deliveries_pressed().await).boxed()
            });
            ready!(wait.poll_unpin(cx));
        }
        let bytes = first_of(slices);
        let length = bytes.len();
        (*wait, *is_saving) = (None, true);
        *job = Some(take(backlog).save(spool.clone(), bytes).boxed());
        Poll::Ready(length)
    }
}

impl AsyncRead for Spooling {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_read(cx, into)
    }
}

impl AsyncWrite for Spooling {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if self.poll_drain(cx)?.is_ready()
            && let Poll::Ready(written) =
                Pin::new(&mut self.connection).poll_write_vectored(cx, slices)
        {
            self.behind = None;
            return Poll::Ready(written);
        }
        self.poll_save(cx, slices).map(Ok)
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        self.behind = None;
        Pin::new(&mut self.connection).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.connection).poll_shutdown(cx)
    }
}
