//! Reads a call's requests. Each is checked against its limits, and has its memory reserved, before
//! more than its start is taken from HTTP/2. Until then its client is held back by its window.

use std::{future::poll_fn, pin::pin, task::Poll};

use bytes::{Buf, Bytes};
use futures::FutureExt;
use h2::RecvStream;
use prost::encoding::{WireType, decode_key, decode_varint};
use spanmq_api::{
    Destination, Error, Reason,
    budget::{Holder, Reservation, Reserved, User, new_user, user_of},
    checks::invalid,
    framing::{PREFIX_BYTES, Pieces},
    limits::{MAX_BODY_BYTES, MAX_FRAME_BYTES, MAX_TRANSACTION_BYTES},
};
use tokio::{
    task::yield_now,
    time::{Instant, timeout, timeout_at},
};

use super::{
    gzip::Inflating,
    scan::count_entries,
    schema::{Kind, Method, SHORTEST_LIST},
};
use crate::port::{Port, stall::STALL};

/// Any request may be this large. Only one that carries bodies may be larger.
const REQUEST_BYTES: usize = 8 << 20;
const HEALTH_REQUEST_BYTES: usize = 1 << 10;
/// Enough of a request to have its first destination.
const HEAD_BYTES: usize = 1 << 10;
/// What a piece takes beside its bytes, and an entry of a list once it is decoded.
const PIECE_BYTES: usize = 128;
const ENTRY_BYTES: usize = 192;
/// Small requests are joined up to this, which is too little for them to be over any limit.
const JOINED_BYTES: usize = 60 << 10;
/// A request that has its memory must bring this much in each `STALL`.
const PROGRESS_BYTES: usize = 16 << 10;

pub struct Requests<'a> {
    port: &'a Port,
    method: &'static Method,
    is_gzip: bool,
    /// Until when a request may wait for memory.
    deadline: Option<Instant>,
    body: RecvStream,
    /// What has arrived, and still counts against the stream's window.
    unread: Pieces,
    unread_memory: Reservation,
    end: Option<End>,
    has_spoken: bool,
    /// The highest that it has been seen at. A producer goes by what it was told when it opened.
    max_body_bytes: usize,
    /// Where each request starts that has been joined to the last one.
    pub joined: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Closed,
    /// The call was cancelled, or its connection has gone.
    Gone,
}

fn stalled() -> Error {
    Error::new(Reason::TimedOut, format!("a request was due, and nothing of it came for {STALL:?}"))
}

/// The key of a field that has a length, and that length.
fn field(bytes: &mut &[u8]) -> Option<(u32, usize)> {
    match decode_key(bytes).ok()? {
        (tag, WireType::LengthDelimited) => Some((tag, decode_varint(bytes).ok()? as usize)),
        _ => None,
    }
}

/// Whether a request of `Produce` has nothing but `messages`.
fn is_plain(mut request: &[u8]) -> bool {
    while let Some((2, length)) = field(&mut request) {
        match request.get(length..) {
            Some([]) => return true,
            Some(rest) => request = rest,
            None => break,
        }
    }
    false
}

impl<'a> Requests<'a> {
    pub fn new(
        port: &'a Port,
        method: &'static Method,
        is_gzip: bool,
        deadline: Option<Instant>,
        body: RecvStream,
    ) -> Self {
        Self {
            port,
            method,
            is_gzip,
            deadline,
            body,
            unread: Pieces::default(),
            unread_memory: port.budget.charge(Holder::Unread, None, 0),
            end: None,
            has_spoken: false,
            joined: Vec::new(),
            max_body_bytes: if method.kind == Kind::Produce {
                port.backend.max_body_bytes()
            } else {
                0
            },
        }
    }

    /// The request of a unary call, once the client has closed its side.
    pub async fn only(&mut self) -> Result<Reserved<Bytes>, Error> {
        let request = self.next().await?;
        let is_alone = !timeout(STALL, self.gather(1)).await.map_err(|_| stalled())?;
        let is_whole = is_alone && self.end == Some(End::Closed);
        request.filter(|_| is_whole).ok_or_else(|| invalid("this call takes one request"))
    }

    /// `None` once the client has closed its side, or has gone.
    pub async fn next(&mut self) -> Result<Option<Reserved<Bytes>>, Error> {
        // A producer may rightly open its stream long before it has a message.
        let may_wait = match self.method.kind {
            Kind::Produce | Kind::Other => true,
            Kind::Consume => self.has_spoken,
            _ => false,
        };
        let has_begun = match may_wait {
            true => self.gather(1).await,
            false => timeout(STALL, self.gather(1)).await.map_err(|_| stalled())?,
        };
        self.has_spoken = true;
        match if has_begun { self.read().await } else { return Ok(None) } {
            Err(_) if self.end == Some(End::Gone) => Ok(None),
            read => read.map(Some),
        }
    }

    /// Waits for something else. What arrives meanwhile is counted, and may be too much.
    pub async fn hold_back<T>(&mut self, wait: impl Future<Output = T>) -> Result<T, Error> {
        let mut wait = pin!(wait);
        poll_fn(|cx| {
            if let Poll::Ready(ended) = wait.poll_unpin(cx) {
                return Poll::Ready(Ok(ended));
            }
            while self.poll_piece(cx) == Poll::Ready(true) {}
            let bytes = self.unread.remaining() + self.unread.count() * PIECE_BYTES;
            self.unread_memory.try_resize(bytes, "another stream that waits")?;
            Poll::Pending
        })
        .await
    }

    /// False at the end.
    fn poll_piece(&mut self, cx: &mut std::task::Context) -> Poll<bool> {
        if self.end.is_none() {
            match std::task::ready!(self.body.poll_data(cx)) {
                Some(Ok(piece)) => self.unread.push(piece),
                Some(Err(_)) => self.end = Some(End::Gone),
                None => self.end = Some(End::Closed),
            }
        }
        Poll::Ready(self.end.is_none())
    }

    /// Waits until this many bytes are unread. False if they will never be.
    async fn gather(&mut self, bytes: usize) -> bool {
        while self.unread.remaining() < bytes && poll_fn(|cx| self.poll_piece(cx)).await {}
        self.unread.remaining() >= bytes
    }

    async fn expect(&mut self, bytes: usize, by: Instant) -> Result<(), Error> {
        if self.unread.remaining() >= bytes {
            return Ok(());
        }
        let has_come = timeout_at(by, self.gather(bytes)).await.map_err(|_| stalled())?;
        has_come.then_some(()).ok_or_else(|| invalid("a request is malformed: it is cut short"))
    }

    /// Lets the client send as much again.
    fn release(&mut self, bytes: usize) {
        let _ = self.body.flow_control().release_capacity(bytes);
        if !self.unread.has_remaining() {
            self.unread_memory.resize(0);
        }
    }

    async fn read(&mut self) -> Result<Reserved<Bytes>, Error> {
        let by = Instant::now() + STALL;
        self.expect(PREFIX_BYTES, by).await?;
        let (is_compressed, length) = self.unread.take_prefix().unwrap_or_default();
        self.release(PREFIX_BYTES);
        if is_compressed && !self.is_gzip {
            return Err(invalid("a request is malformed: it is compressed, with no grpc-encoding"));
        }
        self.check_length(length)?;
        self.expect(length.min(HEAD_BYTES), by).await?;
        let user = match self.unread.chunk() {
            _ if is_compressed => None,
            head if head.len() >= length.min(HEAD_BYTES) => self.user_of(head),
            _ => self.user_of(
                &self.unread.iter().flatten().take(HEAD_BYTES).copied().collect::<Vec<_>>(),
            ),
        };
        let mut memory = self.reserve(user, length).await?;
        let (mut request, mut due) = (Vec::with_capacity(length), (0, by));
        while request.len() < length {
            if !self.unread.has_remaining() && request.len() >= due.0 {
                due = (request.len() + PROGRESS_BYTES, Instant::now() + STALL);
            }
            self.expect(1, due.1).await?;
            let moved = self.unread.fill(&mut request, length);
            self.release(moved);
        }
        self.joined.clear();
        if self.method.kind == Kind::Produce
            && !is_compressed
            && length < JOINED_BYTES
            && is_plain(&request)
        {
            poll_fn(|cx| {
                self.join(&mut request, cx);
                Poll::Ready(())
            })
            .await;
            memory.resize(request.capacity());
        }
        let request = Reserved { value: request.into(), memory };
        let request = if is_compressed { self.inflate(request).boxed().await? } else { request };
        self.check_lists(request)
    }

    /// A stub often sends one message a request. Those that have arrived are appended, which in
    /// Protobuf makes one request of them, so that they are counted and handed on only once.
    fn join(&mut self, request: &mut Vec<u8>, cx: &mut std::task::Context) {
        let mut taken = 0;
        while (self.unread.has_remaining() || self.poll_piece(cx) == Poll::Ready(true))
            && let Some((&[0, a, b, c, d], rest)) = self.unread.chunk().split_first_chunk()
            && let Some(next) = rest.get(..u32::from_be_bytes([a, b, c, d]) as usize)
            && request.len() + next.len() <= JOINED_BYTES
            && is_plain(next)
        {
            let framed = PREFIX_BYTES + next.len();
            self.joined.push(request.len());
            request.extend_from_slice(next);
            self.unread.advance(framed);
            taken += framed;
        }
        if taken > 0 {
            self.release(taken);
        }
    }

    async fn inflate(&mut self, member: Reserved<Bytes>) -> Result<Reserved<Bytes>, Error> {
        // With its reservation it could wait for others that wait for it.
        let _member =
            self.port.budget.admit(Holder::Unread, member.value.len(), "a compressed request")?;
        drop(member.memory);
        let mut inflating = Inflating::begin(member.value)?;
        let length = inflating.bytes_left;
        self.check_length(length)?;
        let mut request = inflating.piece()?;
        let memory = self.reserve(self.user_of(&request), length).await?;
        request.reserve_exact(inflating.bytes_left);
        while inflating.bytes_left > 0 {
            // A few bytes can be much work.
            yield_now().await;
            request.extend(inflating.piece()?);
        }
        Ok(Reserved { value: request.into(), memory })
    }

    async fn reserve(&mut self, user: Option<User>, bytes: usize) -> Result<Reservation, Error> {
        let holder = match self.method.kind {
            Kind::Produce | Kind::Publish | Kind::Commit | Kind::Restore => Holder::Publishing,
            _ => Holder::Requests,
        };
        let (budget, deadline) = (&self.port.budget, self.deadline);
        let reserved = self.hold_back(budget.reserve(holder, user.unwrap_or_else(new_user), bytes));
        let Some(deadline) = deadline else { return reserved.await };
        let late = |_| Err(budget.refusal("this request, by the call's deadline"));
        timeout_at(deadline, reserved).await.unwrap_or_else(late)
    }

    /// The destination of a request's first message. Encoders put it near the start.
    fn user_of(&self, mut head: &[u8]) -> Option<User> {
        let messages: &[u32] = match self.method.kind {
            Kind::Produce => &[2, 3],
            Kind::Publish => &[1],
            _ => return None,
        };
        while let Some((_, length)) = field(&mut head).filter(|(tag, _)| !messages.contains(tag)) {
            head = head.get(length..)?;
        }
        let (_, length) = field(&mut head).filter(|(tag, _)| *tag == 1)?;
        let name = str::from_utf8(head.get(..length)?).ok()?;
        Destination::for_publishing(name).ok().as_ref().map(user_of)
    }

    fn check_length(&mut self, bytes: usize) -> Result<(), Error> {
        let (most, reason, why) = match self.method.kind {
            _ if bytes <= HEALTH_REQUEST_BYTES => return Ok(()),
            Kind::Health => (HEALTH_REQUEST_BYTES, Reason::LimitReached, String::new()),
            _ if bytes <= MAX_FRAME_BYTES - MAX_BODY_BYTES => return Ok(()),
            Kind::Produce | Kind::Publish => {
                let now = self.port.backend.max_body_bytes();
                self.max_body_bytes = self.max_body_bytes.max(now);
                let most = self.max_body_bytes + (MAX_FRAME_BYTES - MAX_BODY_BYTES);
                let why = format!(", since limits.maxBodyBytes is {now}");
                (most.max(REQUEST_BYTES), Reason::BodyTooLarge, why)
            }
            Kind::Commit => {
                let why = format!(", since a commit has at most {MAX_TRANSACTION_BYTES} bytes");
                (MAX_FRAME_BYTES, Reason::TransactionTooLarge, why)
            }
            Kind::Restore => (MAX_FRAME_BYTES, Reason::LimitReached, String::new()),
            _ => (REQUEST_BYTES, Reason::LimitReached, String::new()),
        };
        let (most, why) = match self.port.budget.largest_message() {
            largest if bytes <= most && bytes > largest => {
                (largest, format!(", since {}", self.port.budget.describe()))
            }
            _ => (most, why),
        };
        if bytes <= most {
            return Ok(());
        }
        Err(Error::new(reason, format!("a request has {bytes} bytes and the limit is {most}{why}")))
    }

    /// Also counts what its entries will take once they are decoded.
    fn check_lists(&self, mut request: Reserved<Bytes>) -> Result<Reserved<Bytes>, Error> {
        let bytes = request.value.len();
        // An entry has a key and at least one more byte.
        if bytes > 2 * SHORTEST_LIST && !self.method.lists.is_empty() {
            let entries = count_entries(self.method, &request.value)?;
            request.memory.resize(bytes + entries * ENTRY_BYTES);
        }
        Ok(request)
    }
}
