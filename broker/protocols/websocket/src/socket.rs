//! The handshake, the decoder and the encoder on a client's socket.

use std::{
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll, ready},
};

use spanmq_api::Error;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::{
    decoder::{Decoder, End},
    encoder::{Encoder, Framing},
    handshake::{MAX_REQUEST_BYTES, answer},
    opcode::{CLOSE, PONG},
};

const NORMAL_CLOSURE: u16 = 1_000;
const PROTOCOL_ERROR: u16 = 1_002;

/// One task must both read and write it, since a read answers pings. A write that is cut short
/// must be followed by one that begins with the rest.
pub struct WebSocket<S> {
    socket: S,
    pub framing: Framing,
    decoder: Decoder,
    encoder: Encoder,
    /// What has been looked at, and is still to be read.
    peeked: Vec<u8>,
    is_pong_unflushed: bool,
    is_closing: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> WebSocket<S> {
    /// Answers a client's HTTP request. `None` if the client has gone.
    pub async fn handshake(
        socket: &mut S,
        lists_origin: impl Fn(&str) -> bool,
    ) -> Option<Result<(), Error>> {
        let mut request = Vec::with_capacity(MAX_REQUEST_BYTES);
        let (response, result) = loop {
            let before = request.len();
            socket.read_buf(&mut request).await.ok().filter(|bytes| *bytes > 0)?;
            // So that a request that comes byte by byte is not parsed as often.
            if request[before..].contains(&b'\n') || request.len() >= MAX_REQUEST_BYTES {
                match answer(&request, &lists_origin) {
                    Ok(None) => {}
                    Ok(Some(response)) => break (response, Ok(())),
                    Err(refusal) => break (refusal.response(), Err(refusal.error)),
                }
            }
        };
        let _ = socket.write_all(response.as_bytes()).await.and(socket.flush().await);
        Some(result)
    }

    /// On a socket whose handshake has succeeded.
    pub fn new(socket: S) -> Self {
        let (decoder, encoder, peeked, is_pong_unflushed, is_closing) = Default::default();
        let framing = Framing::BINARY;
        Self { socket, framing, decoder, encoder, peeked, is_pong_unflushed, is_closing }
    }

    /// Looks at the first bytes that it carries, until `judge` has a verdict. `None` if they end first.
    pub async fn peek<T>(&mut self, judge: fn(&[u8]) -> Option<T>) -> Option<T> {
        let mut first = Vec::new();
        while self.read_buf(&mut first).await.ok()? > 0 {
            if let Some(verdict) = judge(&first) {
                self.peeked = first;
                return Some(verdict);
            }
        }
        None
    }

    pub fn peeked(&self) -> &[u8] {
        &self.peeked
    }

    /// Has the frame that closes it say that the client has broken the protocol, and how.
    pub fn refuse(&mut self, why: &'static str) {
        self.decoder.end = Some(End::Fault(why));
    }

    /// Writes once, and gives how much of `output` has gone.
    fn write(&mut self, cx: &mut Context, output: &[u8]) -> Poll<io::Result<usize>> {
        let slices = self.encoder.slices(output);
        Poll::Ready(match ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, &slices))? {
            0 => Err(ErrorKind::WriteZero.into()),
            written => Ok(self.encoder.advance(written)),
        })
    }

    /// Begins the answer to a ping, unless that would be within another frame.
    fn plan_pong(&mut self) {
        if let Some(ping) = self.decoder.ping.take_if(|_| self.encoder.is_idle()) {
            self.encoder.control(PONG, &ping);
            self.is_pong_unflushed = true;
        }
    }

    fn flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        self.plan_pong();
        while self.encoder.has_control() {
            ready!(self.write(cx, &[]))?;
            self.plan_pong();
        }
        Pin::new(&mut self.socket).poll_flush(cx).map(|it| (it, self.is_pong_unflushed = false).0)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for WebSocket<S> {
    /// After a shutdown it gives the socket's own bytes, which are only to be drained.
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), into.filled().len());
        if this.is_closing {
            return Pin::new(&mut this.socket).poll_read(cx, into);
        }
        let bytes = this.peeked.len().min(into.remaining());
        into.put_slice(this.peeked.drain(..bytes).as_slice());
        while into.filled().len() == start && this.decoder.end.is_none() {
            if this.decoder.ping.is_some() || this.is_pong_unflushed {
                // A client that does not take it is found out by the next write.
                let _ = this.flush(cx);
            }
            ready!(Pin::new(&mut this.socket).poll_read(cx, into))?;
            if into.filled().len() == start {
                break;
            }
            let carried = this.decoder.decode(&mut into.filled_mut()[start..]);
            into.set_filled(start + carried);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for WebSocket<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context,
        output: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (this, mut written) = (self.get_mut(), 0);
        this.plan_pong();
        this.encoder.plan(output, this.framing);
        while written == 0 && !output.is_empty() {
            written = ready!(this.write(cx, output))?;
        }
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.get_mut().flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.flush(cx))?;
        if !std::mem::replace(&mut this.is_closing, true) && this.encoder.is_idle() {
            let (code, why) = match this.decoder.end {
                Some(End::Fault(why)) => (PROTOCOL_ERROR, why),
                _ => (NORMAL_CLOSURE, ""),
            };
            this.encoder.control(CLOSE, &[&code.to_be_bytes(), why.as_bytes()].concat());
            ready!(this.flush(cx))?;
        }
        Pin::new(&mut this.socket).poll_shutdown(cx)
    }
}
