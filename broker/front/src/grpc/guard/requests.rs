//! A call's requests on their way to the decoder. Nothing is copied or held back here.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::Frame;
use spanmq_api::{
    Error, Reason,
    limits::{MAX_BODY_BYTES, MAX_FRAME_BYTES, MAX_TRANSACTION_BYTES},
    unavailable,
};
use tonic::{Status, body::Body};

use super::{
    gzip::Inflated,
    limits::PortLimits,
    scan::Scan,
    schema::{Kind, Method, PREFIX_BYTES, SHORTEST_LIST},
};
use crate::port::{
    ConnectionInfo,
    quota::Share,
    stall::{STALL, Stall},
};

/// Any request may be this large. Only one that carries bodies may be larger.
const REQUEST_BYTES: usize = 8 << 20;
/// A request that is no larger never counts as arriving.
const SMALL_REQUEST_BYTES: usize = 256 << 10;
/// Of requests that have begun to arrive and are not whole.
const CONNECTION_ARRIVING_BYTES: usize = 256 << 20;
const BROKER_ARRIVING_BYTES: usize = 512 << 20;

/// The body of a call, which fails at a request that breaks a limit or stalls.
pub struct Requests {
    body: Body,
    method: &'static Method,
    connection: Arc<ConnectionInfo>,
    port: Arc<PortLimits>,
    /// The highest that it has been seen at. A producer goes by what it was told when it opened.
    max_body_bytes: usize,
    prefix: [u8; PREFIX_BYTES],
    prefix_bytes: usize,
    arriving: Option<Arriving>,
    has_spoken: bool,
    /// `None` behind another guard, which sees the bytes as they arrive.
    stall: Option<Stall>,
    /// Given once the requests before it have been.
    refusal: Option<Error>,
}

/// A request whose length is known.
struct Arriving {
    arrived: usize,
    left: usize,
    scan: Option<Scan>,
    shares: Option<[Share; 2]>,
}

impl Requests {
    pub fn new(
        body: Body,
        method: &'static Method,
        connection: Arc<ConnectionInfo>,
        port: Arc<PortLimits>,
    ) -> Self {
        Self {
            body,
            method,
            connection,
            max_body_bytes: if method.kind == Kind::Produce { (port.max_body_bytes)() } else { 0 },
            port,
            prefix: [0; PREFIX_BYTES],
            prefix_bytes: 0,
            arriving: None,
            has_spoken: false,
            stall: Some(Stall::default()),
            refusal: None,
        }
    }

    /// Inflates these requests, and checks them again as they are then.
    pub fn inflated(self) -> Self {
        let (method, connection, port) = (self.method, self.connection.clone(), self.port.clone());
        let inflated = Body::new(Inflated::new(Body::new(self)));
        Self { stall: None, ..Self::new(inflated, method, connection, port) }
    }

    /// Says how many of these bytes may be passed on.
    fn check(&mut self, bytes: &[u8]) -> usize {
        let mut passed = 0;
        while passed < bytes.len() && self.refusal.is_none() {
            match self.step(&bytes[passed..]) {
                Ok(taken) => passed += taken,
                Err(error) => self.refusal = Some(error),
            }
        }
        passed
    }

    /// Takes bytes up to the end of a prefix or of a request, and counts them.
    fn step(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        let taken;
        if let Some(request) = &mut self.arriving {
            taken = request.left.min(bytes.len());
            request.take(&bytes[..taken], &self.connection, &self.port)?;
        } else {
            taken = (self.prefix.len() - self.prefix_bytes).min(bytes.len());
            self.prefix[self.prefix_bytes..][..taken].copy_from_slice(&bytes[..taken]);
            self.prefix_bytes += taken;
            if self.prefix_bytes == self.prefix.len() {
                let [_flag, length @ ..] = self.prefix;
                self.arriving = Some(self.begin(u32::from_be_bytes(length) as usize)?);
            }
        }
        if self.arriving.take_if(|request| request.left == 0).is_some() {
            (self.prefix_bytes, self.has_spoken) = (0, true);
        }
        Ok(taken)
    }

    fn begin(&mut self, bytes: usize) -> Result<Arriving, Error> {
        if bytes > REQUEST_BYTES {
            self.check_large(bytes)?;
        }
        // An entry has a key and at least one more byte.
        let may_be_too_many = bytes > 2 * SHORTEST_LIST && !self.method.lists.is_empty();
        // A compressed request is scanned once it is inflated, or else refused by the decoder.
        let is_compressed = self.prefix[0] != 0;
        let scan = (may_be_too_many && !is_compressed).then(|| Scan::new(self.method, bytes));
        Ok(Arriving { arrived: 0, left: bytes, scan, shares: None })
    }

    fn check_large(&mut self, bytes: usize) -> Result<(), Error> {
        let (most, reason, why) = match self.method.kind {
            Kind::Produce | Kind::Publish => {
                let now = (self.port.max_body_bytes)();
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
        if bytes <= most {
            return Ok(());
        }
        Err(Error::new(reason, format!("a request has {bytes} bytes and the limit is {most}{why}")))
    }

    /// A producer may rightly open its stream long before it has a message.
    fn is_owed_bytes(&self) -> bool {
        self.prefix_bytes > 0
            || match self.method.kind {
                Kind::Produce | Kind::Other => false,
                Kind::Consume => !self.has_spoken,
                Kind::Publish | Kind::Commit | Kind::Restore | Kind::Unary => true,
            }
    }
}

impl Arriving {
    fn take(
        &mut self,
        bytes: &[u8],
        connection: &ConnectionInfo,
        port: &PortLimits,
    ) -> Result<(), Error> {
        self.scan.as_mut().map_or(Ok(()), |scan| scan.feed(bytes))?;
        (self.arrived, self.left) = (self.arrived + bytes.len(), self.left - bytes.len());
        if self.arrived <= SMALL_REQUEST_BYTES {
            return Ok(());
        }
        let shares = self.shares.get_or_insert_with(|| {
            [connection.arriving_bytes.empty_share(), port.arriving_bytes.empty_share()]
        });
        let limits =
            [("this connection", CONNECTION_ARRIVING_BYTES), ("the broker", BROKER_ARRIVING_BYTES)];
        for (share, (whose, limit)) in shares.iter_mut().zip(limits) {
            // Refused and not held back: requests that waited for each other would never end.
            if !share.grow_to(self.arrived, limit) {
                let mib = limit >> 20;
                let why = format!("{whose} has its limit of {mib} MiB of requests still arriving");
                return Err(unavailable(why));
            }
        }
        Ok(())
    }
}

impl http_body::Body for Requests {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.refusal.is_none() {
            let frame = Pin::new(&mut self.body).poll_frame(cx);
            if frame.is_ready() {
                self.stall.iter_mut().for_each(Stall::end);
                return frame.map_ok(|frame| {
                    frame.map_data(|mut bytes| {
                        bytes.truncate(self.check(&bytes));
                        bytes
                    })
                });
            }
            if !self.is_owed_bytes() || !self.stall.as_mut().is_some_and(|it| it.is_over(cx)) {
                return Poll::Pending;
            }
            let message = format!("a request was due, and nothing of it came for {STALL:?}");
            self.refusal = Some(Error::new(Reason::TimedOut, message));
        }
        self.arriving = None;
        Poll::Ready(self.refusal.clone().map(|error| Err(error.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.refusal.is_none() && self.body.is_end_stream()
    }
}
