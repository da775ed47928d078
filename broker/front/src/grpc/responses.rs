//! Writes a call's responses. HTTP/2 is given only what the client has room for, so the rest is
//! still here, to be spooled if the client does not read and memory is short.

use std::{collections::VecDeque, future::poll_fn, io::IoSlice, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use futures::{FutureExt, Stream, StreamExt};
use h2::{SendStream, server::SendResponse};
use spanmq_api::{
    Error,
    budget::{Holder, Reservation},
    framing::{Framed, Pieces},
    unavailable,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, sleep_until},
};
use tonic::{
    Status,
    codegen::http::{HeaderMap, HeaderValue, Response, header::CONTENT_TYPE},
};

use super::gzip;
use crate::port::{Port, SPOOL_AFTER, Spool, Spooled, stall::STALL};

/// Responses that are ready go out together, up to this.
const JOINED_BYTES: usize = 32 << 10;
/// A chunk shares its bytes only if it is larger than any on a connection with small buffers, and
/// what it comes from is within these.
const LEAST_SHARED_BYTES: usize = 33 << 10;
const MOST_SHARED_BYTES: usize = 1 << 20;
const MOST_SHARED_PIECES: usize = 8;
/// A client that takes less than this in `SPOOL_AFTER` is behind.
const PROGRESS_BYTES: u64 = 64 << 10;
/// With no spool, a client may be busy for this long while only its own destination waits.
const LONGEST_JOB: Duration = Duration::from_secs(300);
const RECHECK: Duration = Duration::from_millis(250);

/// Bounds what the streams of a connection have given HTTP/2, and its socket has not taken.
pub struct SendRoom {
    bytes: Arc<Semaphore>,
    chunk_bytes: usize,
}

impl SendRoom {
    pub fn new(bytes: usize) -> Self {
        Self { bytes: Semaphore::new(bytes).into(), chunk_bytes: bytes / 2 }
    }
}

/// Bytes that HTTP/2 has yet to write.
pub struct Chunk {
    bytes: Pieces,
    _held: (OwnedSemaphorePermit, Reservation),
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.bytes.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

/// A response, with the cost to report once it is written and the memory that it frees.
pub struct Encoded {
    pub framed: Framed,
    pub cost: u64,
    pub memory: Option<Reservation>,
}

impl From<Framed> for Encoded {
    fn from(framed: Framed) -> Self {
        Self { framed, cost: 0, memory: None }
    }
}

/// Where a response ends among the bytes of its call.
struct Boundary {
    end: u64,
    cost: u64,
    _memory: [Option<Reservation>; 2],
}

/// The call was cancelled, or its connection has gone.
pub struct Gone;

fn head() -> Response<()> {
    let mut head = Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    head
}

/// Ends a call that has had no response.
pub fn refuse(mut respond: SendResponse<Chunk>, status: impl Into<Status>) {
    let mut head = head();
    gzip::advertise(head.headers_mut());
    let _ = status.into().add_header(head.headers_mut());
    let _ = respond.send_response(head, true);
}

pub struct Responses<'a> {
    port: &'a Port,
    room: &'a SendRoom,
    stream: SendStream<Chunk>,
    /// Unset also once it has failed this call.
    spool: Option<&'a Spool>,
    /// What is to be written: first from the spool, and then from memory.
    spooled: Spooled,
    unwritten: Pieces,
    boundaries: VecDeque<Boundary>,
    queued_bytes: u64,
    written_bytes: u64,
    /// When the client last kept up, and how much it had been given by then.
    progress: (Instant, u64),
    /// Set after the last response.
    end: Option<Result<(), Status>>,
}

impl<'a> Responses<'a> {
    pub fn begin(
        port: &'a Port,
        room: &'a SendRoom,
        is_gzip: bool,
        mut respond: SendResponse<Chunk>,
    ) -> Result<Self, Gone> {
        let mut head = head();
        if is_gzip {
            gzip::advertise(head.headers_mut());
        }
        Ok(Self {
            port,
            room,
            stream: respond.send_response(head, false).map_err(|_| Gone)?,
            spool: port.spool.as_ref(),
            spooled: Spooled::default(),
            unwritten: Pieces::default(),
            boundaries: VecDeque::new(),
            queued_bytes: 0,
            written_bytes: 0,
            progress: (Instant::now(), 0),
            end: None,
        })
    }

    /// Writes all of `source`, and the status that it ends with.
    pub async fn write(
        mut self,
        mut source: impl Stream<Item = Result<Encoded, Status>> + Unpin,
        mut on_written: impl FnMut(u64),
    ) -> Result<(), Gone> {
        loop {
            if self.spooled.ready_bytes() == 0 {
                self.take_ready(&mut source, JOINED_BYTES);
            }
            let ready_bytes = match self.spooled.ready_bytes() {
                0 => self.unwritten.remaining(),
                spooled => spooled,
            };
            if ready_bytes == 0 && self.end.is_some() {
                break;
            }
            let is_in_memory = self.unwritten.has_remaining();
            let Self { port, room, stream, spool, progress, end, .. } = &mut self;
            tokio::select! {
                biased;
                next = source.next(), if !is_in_memory && end.is_none() => self.take(next),
                room = wait_for_room(stream, room, ready_bytes) => {
                    self.send(room?).await?;
                    while let Some(it) = self.boundaries.pop_front_if(|it| it.end <= self.written_bytes) {
                        on_written(it.cost);
                    }
                }
                () = must_let_go(port, spool.is_some(), progress.0), if is_in_memory => {
                    self.let_go(&mut source).await;
                }
            }
        }
        let mut trailers = HeaderMap::new();
        match self.end {
            Some(Err(status)) => _ = status.add_header(&mut trailers),
            _ => _ = trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0")),
        }
        self.stream.send_trailers(trailers).map_err(|_| Gone)
    }

    fn take_ready(
        &mut self,
        source: &mut (impl Stream<Item = Result<Encoded, Status>> + Unpin),
        most_bytes: usize,
    ) {
        while self.end.is_none()
            && self.unwritten.remaining() < most_bytes
            && let Some(next) = source.next().now_or_never()
        {
            self.take(next);
        }
    }

    fn take(&mut self, next: Option<Result<Encoded, Status>>) {
        let Some(Ok(Encoded { mut framed, cost, memory })) = next else {
            return self.end = Some(next.transpose().map(drop));
        };
        if self.queued_bytes == self.written_bytes {
            self.progress = (Instant::now(), self.written_bytes);
        }
        self.queued_bytes += framed.pieces.remaining() as u64;
        std::iter::from_fn(|| framed.pieces.pop()).for_each(|piece| self.unwritten.push(piece));
        let copy = self.port.budget.charge(Holder::Deliveries, None, framed.copied_bytes);
        self.boundaries.push_back(Boundary {
            end: self.queued_bytes,
            cost,
            _memory: [memory, Some(copy)],
        });
    }

    async fn send(&mut self, room: OwnedSemaphorePermit) -> Result<(), Gone> {
        let length = room.num_permits();
        let bytes = if self.spooled.ready_bytes() > 0 {
            let read = self.spooled.read(length).await;
            read.map_err(|cause| tracing::warn!("cannot read a spooled response: {cause}"))
                .map_err(|()| Gone)?
                .into()
        } else {
            self.take_chunk(length)
        };
        self.written_bytes += length as u64;
        if self.written_bytes >= self.progress.1 + PROGRESS_BYTES {
            self.progress = (Instant::now(), self.written_bytes);
        }
        let memory = self.port.budget.charge(Holder::Deliveries, None, length);
        self.stream.send_data(Chunk { bytes, _held: (room, memory) }, false).map_err(|_| Gone)
    }

    /// The responses' own bytes, if memory is plentiful. Otherwise a copy: a socket may stall, and
    /// a chunk keeps all of each buffer that it has a part of.
    fn take_chunk(&mut self, length: usize) -> Pieces {
        let (mut chunk, unwritten) = (Pieces::default(), &mut self.unwritten);
        let may_share = length >= LEAST_SHARED_BYTES
            && unwritten.remaining() <= MOST_SHARED_BYTES
            && unwritten.count() <= MOST_SHARED_PIECES
            && !self.port.budget.is_pressed(Holder::Deliveries);
        if !may_share {
            let mut copy = Vec::with_capacity(length);
            unwritten.fill(&mut copy, length);
            return Bytes::from(copy).into();
        }
        while let left @ 1.. = length - chunk.remaining() {
            chunk.push(unwritten.pop_up_to(left).unwrap_or_default());
        }
        chunk
    }

    /// Frees the memory of all that the client has yet to read. With no spool, that ends the call.
    async fn let_go(&mut self, source: &mut (impl Stream<Item = Result<Encoded, Status>> + Unpin)) {
        let Some(spool) = self.spool else {
            let why = format!(
                "this call has not read its responses for {STALL:?}, and others need the memory: {}",
                self.port.budget.describe()
            );
            (self.spooled, self.unwritten, self.boundaries) = Default::default();
            return self.end = Some(Err(unavailable(why).into()));
        };
        self.take_ready(source, self.unwritten.remaining() + JOINED_BYTES);
        if spool.append(&mut self.spooled, &self.unwritten).await.is_err() {
            return self.spool = None;
        }
        let cost = self.boundaries.drain(..).map(|it| it.cost).sum();
        self.boundaries.push_back(Boundary { end: self.queued_bytes, cost, _memory: [None, None] });
        self.unwritten = Pieces::default();
    }
}

/// Waits until the client and its socket can take some of this many bytes. For none, it waits only
/// for the client to go.
async fn wait_for_room(
    stream: &mut SendStream<Chunk>,
    room: &SendRoom,
    bytes: usize,
) -> Result<OwnedSemaphorePermit, Gone> {
    let bytes = bytes.min(room.chunk_bytes);
    if bytes == 0 {
        let _ = poll_fn(|cx| stream.poll_reset(cx)).await;
        return Err(Gone);
    }
    stream.reserve_capacity(bytes);
    while stream.capacity() == 0 {
        poll_fn(|cx| stream.poll_capacity(cx)).await.and_then(Result::ok).ok_or(Gone)?;
    }
    let permits = room.bytes.clone().acquire_many_owned(stream.capacity().min(bytes) as u32);
    tokio::select! {
        biased;
        permits = permits => permits.map_err(|_| Gone),
        _ = poll_fn(|cx| stream.poll_reset(cx)) => Err(Gone),
    }
}

/// Waits until a client that last kept up at this time is behind, and memory is short.
async fn must_let_go(port: &Port, can_spool: bool, kept_up_at: Instant) {
    sleep_until(kept_up_at + if can_spool { SPOOL_AFTER } else { STALL }).await;
    loop {
        port.budget.deliveries_pressed().await;
        let is_overdue =
            kept_up_at.elapsed() > LONGEST_JOB && port.budget.is_short(Holder::Deliveries);
        if can_spool || is_overdue || port.budget.is_starving(Holder::Deliveries) {
            return;
        }
        sleep(RECHECK).await;
    }
}

/// For a stream whose errors are this crate's.
pub fn encoded<T>(
    responses: impl Stream<Item = Result<T, Error>>,
    encode: impl Fn(T) -> Encoded,
) -> impl Stream<Item = Result<Encoded, Status>> {
    responses.map(move |response| response.map(&encode).map_err(Status::from))
}
