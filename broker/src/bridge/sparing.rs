//! Keeps a slow bridge's backlog in its own queue, where control goes first. HTTP/2 would take a
//! megabyte of it, and an acknowledgement would wait behind that.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;

/// How many pieces HTTP/2 may hold. A frame with a large payload has two.
const UNWRITTEN: usize = 3;

/// HTTP/2 drops this once it has written it.
struct Unwritten {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The same body, read only as fast as its connection is written.
pub fn sparingly(body: Body) -> Body {
    let permits = stream::unfold(Arc::new(Semaphore::new(UNWRITTEN)), async |permits| {
        Some((permits.clone().acquire_owned().await.ok()?, permits))
    });
    let frames = permits.zip(BodyStream::new(body)).map(|(_permit, frame)| {
        frame.map(|it| it.map_data(|bytes| Bytes::from_owner(Unwritten { bytes, _permit })))
    });
    Body::new(StreamBody::new(frames))
}
