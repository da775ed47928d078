//! Inflates compressed requests.
//!
//! A gzip member ends with its inflated size. So a request that is too large is refused before any
//! of it is inflated. The rest follows in pieces, and may not be longer than was declared.

use std::io::Read;

use bytes::{Buf, Bytes, buf::Reader};
use flate2::bufread::GzDecoder;
use spanmq_api::{Error, Reason, checks::invalid};
use tonic::codegen::http::{HeaderMap, HeaderValue};

const PIECE_BYTES: usize = 64 << 10;

/// Whether a call's requests may be compressed.
pub fn is_used(headers: &HeaderMap) -> Result<bool, Error> {
    match headers.get("grpc-encoding").map(HeaderValue::as_bytes) {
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

/// One compressed request.
pub struct Inflating {
    decoder: Box<GzDecoder<Reader<Bytes>>>,
    /// Of the inflated request.
    pub bytes_left: usize,
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    invalid(format!("a compressed request is malformed: {cause}"))
}

impl Inflating {
    pub fn begin(member: Bytes) -> Result<Self, Error> {
        let size = *member.last_chunk().ok_or_else(|| malformed("it is cut short"))?;
        let bytes_left = u32::from_le_bytes(size) as usize;
        Ok(Self { decoder: GzDecoder::new(member.reader()).into(), bytes_left })
    }

    /// The last piece is given only if all of the member is sound.
    pub fn piece(&mut self) -> Result<Vec<u8>, Error> {
        let mut piece = vec![0; self.bytes_left.min(PIECE_BYTES)];
        self.decoder.read_exact(&mut piece).map_err(malformed)?;
        self.bytes_left -= piece.len();
        let has_more = self.bytes_left == 0
            && (self.decoder.read(&mut [0]).map_err(malformed)? > 0
                || self.decoder.get_ref().get_ref().has_remaining());
        if has_more { Err(malformed("it is longer than its gzip trailer says")) } else { Ok(piece) }
    }
}
