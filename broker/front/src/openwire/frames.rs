//! Cuts what a client sends into frames, each of a size that has been checked and has room.

use bytes::{Buf, Bytes, BytesMut};
use futures::future::BoxFuture;
use spanmq_api::budget::{Budget, Holder, Reservation, User, new_user};
use tokio::io::{self, AsyncRead, AsyncReadExt};

use super::codec::Malformed;

/// A frame up to this size is read into the connection's own buffer.
pub const BUFFER_BYTES: usize = 16 << 10;
const LENGTH_BYTES: usize = 4;

pub struct Frames {
    buffer: BytesMut,
    budget: Budget,
    user: User,
    /// For a large frame, until it has been read.
    reserving: Option<BoxFuture<'static, Reservation>>,
    memory: Option<Reservation>,
}

impl Frames {
    pub fn new(budget: Budget) -> Self {
        Self { buffer: BytesMut::new(), budget, user: new_user(), reserving: None, memory: None }
    }

    /// With its length, if that has come.
    fn next_bytes(&self) -> Option<usize> {
        self.buffer.first_chunk().map(|length| LENGTH_BYTES + u32::from_be_bytes(*length) as usize)
    }

    /// Whether it holds room for a large frame that the client has yet to finish.
    pub fn is_within_large_frame(&self) -> bool {
        self.memory.is_some()
    }

    pub fn is_waiting_for_room(&self) -> bool {
        self.reserving.is_some()
    }

    /// The next frame without its length, if all of it has come.
    pub fn take(&mut self, most_bytes: usize) -> Result<Option<Bytes>, Malformed> {
        let Some(bytes) = self.next_bytes() else { return Ok(None) };
        if bytes > most_bytes {
            return Err(Malformed(
                format!("it has {bytes} bytes and the limit is {most_bytes}").into(),
            ));
        }
        if self.buffer.len() < bytes {
            return Ok(None);
        }
        let mut frame = self.buffer.split_to(bytes).freeze();
        if self.memory.take().is_some() {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        frame.advance(LENGTH_BYTES);
        Ok(Some(frame))
    }

    /// Reads some more, once [`Self::take`] has found no frame. Cancelling this loses nothing.
    pub async fn read(&mut self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<usize> {
        let bytes = self.next_bytes().unwrap_or(0);
        if bytes > BUFFER_BYTES && self.memory.is_none() {
            let (budget, user) = (self.budget.clone(), self.user);
            let reserve = || {
                Box::pin(async move { budget.reserve(Holder::Publishing, user, bytes).await }) as _
            };
            self.memory = Some(self.reserving.get_or_insert_with(reserve).await);
            self.reserving = None;
        }
        if self.buffer.capacity() < bytes.max(self.buffer.len() + BUFFER_BYTES / 8) {
            self.buffer.reserve(bytes.max(BUFFER_BYTES) - self.buffer.len());
        }
        from.read_buf(&mut self.buffer).await
    }
}
