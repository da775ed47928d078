//! Inflates compressed requests ahead of the guard's checks, so that those apply to what the
//! decoder will see.
//!
//! A gzip member ends with its inflated size. That size is passed on first, as the request's
//! length, so a request that is too large is refused before any of it is inflated. The rest
//! follows in pieces, and may not be longer than was declared.

use std::{
    io::Read,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, Bytes, BytesMut, buf::Reader};
use flate2::bufread::GzDecoder;
use http_body::Frame;
use spanmq_api::{Error, Reason, checks::invalid};
use tonic::{
    Status,
    body::Body,
    codegen::http::{HeaderMap, HeaderValue},
};

use super::schema::PREFIX_BYTES;

const PIECE_BYTES: usize = 64 << 10;

/// Takes a call's encoding out of its headers, and says whether it is gzip.
pub fn take_encoding(headers: &mut HeaderMap) -> Result<bool, Error> {
    match headers.remove("grpc-encoding").as_ref().map(HeaderValue::as_bytes) {
        None | Some(b"identity") => Ok(false),
        Some(b"gzip") => Ok(true),
        Some(other) => {
            let other = other[..other.len().min(40)].escape_ascii();
            let message = format!("requests can be compressed with gzip, and not with {other}");
            Err(Error::new(Reason::Unsupported, message))
        }
    }
}

/// Tells a client what it may compress with.
pub fn advertise(headers: &mut HeaderMap) {
    headers.insert("grpc-accept-encoding", HeaderValue::from_static("gzip,identity"));
}

/// The requests of a call that uses gzip, each of which may be compressed or not.
pub struct Inflated {
    /// Comes through the guard's limits too, so that `arrived` is bounded.
    wire: Body,
    arrived: BytesMut,
    inflating: Option<Inflating>,
    /// A few bytes can be much work, so other tasks get a turn between pieces.
    must_yield: bool,
}

struct Inflating {
    decoder: GzDecoder<Reader<Bytes>>,
    left: usize,
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    invalid(format!("a compressed request is malformed: {cause}"))
}

impl Inflating {
    /// Also gives the prefix of the inflated request.
    fn begin(member: Bytes) -> Result<(Self, Bytes), Error> {
        let size =
            u32::from_le_bytes(*member.last_chunk().ok_or_else(|| malformed("it is cut short"))?);
        let mut prefix = BytesMut::with_capacity(PREFIX_BYTES);
        prefix.put_u8(0);
        prefix.put_u32(size);
        let mut inflating = Self { decoder: GzDecoder::new(member.reader()), left: size as usize };
        // An empty request is whole with its prefix.
        inflating.check_end()?;
        Ok((inflating, prefix.freeze()))
    }

    fn piece(&mut self) -> Result<Bytes, Error> {
        let mut piece = vec![0; self.left.min(PIECE_BYTES)];
        self.decoder.read_exact(&mut piece).map_err(malformed)?;
        self.left -= piece.len();
        self.check_end()?;
        Ok(piece.into())
    }

    /// Runs before the last byte is passed on, so that a damaged request is never decoded.
    fn check_end(&mut self) -> Result<(), Error> {
        let has_more = self.left == 0
            && (self.decoder.read(&mut [0]).map_err(malformed)? > 0
                || self.decoder.get_ref().get_ref().has_remaining());
        if has_more { Err(malformed("it is longer than its gzip trailer says")) } else { Ok(()) }
    }
}

impl Inflated {
    pub fn new(wire: Body) -> Self {
        Self { wire, arrived: BytesMut::new(), inflating: None, must_yield: false }
    }

    /// `None` if no whole request has arrived.
    fn next_bytes(&mut self) -> Result<Option<Bytes>, Error> {
        self.inflating.take_if(|it| it.left == 0);
        if let Some(inflating) = &mut self.inflating {
            self.must_yield = inflating.left >= PIECE_BYTES;
            return inflating.piece().map(Some);
        }
        let Some(&[flag, ref length @ ..]) = self.arrived.first_chunk::<PREFIX_BYTES>() else {
            return Ok(None);
        };
        let bytes = PREFIX_BYTES + u32::from_be_bytes(*length) as usize;
        if self.arrived.len() < bytes {
            return Ok(None);
        }
        let request = self.arrived.split_to(bytes).freeze();
        if self.arrived.is_empty() {
            // Or an idle stream would keep the room that its largest request took.
            self.arrived = BytesMut::new();
        }
        if flag != 1 {
            return Ok(Some(request));
        }
        let (inflating, prefix) = Inflating::begin(request.slice(PREFIX_BYTES..))?;
        self.inflating = Some(inflating);
        Ok(Some(prefix))
    }
}

impl http_body::Body for Inflated {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if std::mem::take(&mut self.must_yield) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        loop {
            if let Some(bytes) = self.next_bytes()? {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
            match ready!(Pin::new(&mut self.wire).poll_frame(cx)?) {
                Some(frame) => self.arrived.put(frame.into_data().unwrap_or_default()),
                None if self.arrived.is_empty() => return Poll::Ready(None),
                None => return Poll::Ready(Some(Err(malformed("it is cut short").into()))),
            }
        }
    }
}
