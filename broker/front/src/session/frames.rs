//! Cuts what a client sends into frames, each of a size that has been checked and has room.

use std::{future::poll_fn, pin::pin};

use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use spanmq_api::budget::{Budget, Holder, Reservation, User, new_user};
use tokio::io::{self, AsyncRead, AsyncReadExt};

/// A frame up to this size is read into the connection's own buffer.
pub const BUFFER_BYTES: usize = 16 << 10;
/// A frame of unknown length first has room for this, and then for the largest.
const MIDDLE_BYTES: usize = 256 << 10;

/// Of the next frame, as far as the bytes that have come tell.
#[derive(Clone, Copy)]
pub enum Size {
    Exactly(usize),
    /// More must come before it is known.
    Unknown,
}

pub struct Frames {
    buffer: BytesMut,
    /// The room that the next frame needs.
    wanted: usize,
    budget: Budget,
    user: User,
    /// For a large frame, until it has been read.
    reserving: Option<BoxFuture<'static, Reservation>>,
    memory: Option<Reservation>,
}

impl Frames {
    pub fn new(budget: Budget) -> Self {
        let (buffer, wanted, reserving, memory) = Default::default();
        Self { buffer, wanted, budget, user: new_user(), reserving, memory }
    }

    /// What has come and has not been taken. It begins with the next frame.
    pub fn unread(&self) -> &[u8] {
        &self.buffer
    }

    /// Whether it holds room for a large frame that the client has yet to finish.
    pub(super) fn is_within_large_frame(&self) -> bool {
        self.memory.is_some()
    }

    /// What it takes beside the room for a large frame.
    pub(super) fn own_bytes(&self) -> usize {
        if self.buffer.is_empty() { 0 } else { BUFFER_BYTES }
    }

    pub(super) fn is_waiting_for_room(&self) -> bool {
        self.reserving.is_some()
    }

    /// The next frame, if all of it has come. An error says how it is over the limit.
    pub fn take(&mut self, size: Size, most_bytes: usize) -> Result<Option<Bytes>, String> {
        let read = self.buffer.len();
        self.wanted = match size {
            Size::Exactly(bytes) if bytes > most_bytes => {
                return Err(format!("it has {bytes} bytes and the limit is {most_bytes}"));
            }
            Size::Unknown if read >= most_bytes => {
                return Err(format!("it has more than the limit of {most_bytes} bytes"));
            }
            Size::Exactly(bytes) => bytes,
            Size::Unknown if read < BUFFER_BYTES => 0,
            Size::Unknown if read < MIDDLE_BYTES => MIDDLE_BYTES.min(most_bytes),
            Size::Unknown => most_bytes,
        };
        if matches!(size, Size::Unknown) || read < self.wanted {
            return Ok(None);
        }
        let frame = self.buffer.split_to(std::mem::take(&mut self.wanted)).freeze();
        if self.memory.take().is_some() {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        Ok(Some(frame))
    }

    /// Reads some more, once [`Self::take`] has found no frame. Cancelling this loses nothing.
    pub(super) async fn read(&mut self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<usize> {
        let bytes = self.wanted;
        // Those that waited for more room while they held some could wait for each other.
        self.memory.take_if(|held| held.bytes() < bytes);
        if bytes > BUFFER_BYTES && self.memory.is_none() {
            let (budget, user) = (self.budget.clone(), self.user);
            let reserve = || {
                Box::pin(async move { budget.reserve(Holder::Publishing, user, bytes).await }) as _
            };
            self.memory = Some(self.reserving.get_or_insert_with(reserve).await);
            self.reserving = None;
        }
        poll_fn(|cx| {
            if self.buffer.capacity() < bytes.max(self.buffer.len() + BUFFER_BYTES / 8) {
                self.buffer.reserve(bytes.max(BUFFER_BYTES).saturating_sub(self.buffer.len()));
            }
            let read = pin!(from.read_buf(&mut self.buffer)).poll(cx);
            if read.is_pending() && self.buffer.is_empty() {
                // An idle connection has no buffer.
                self.buffer = BytesMut::new();
            }
            read
        })
        .await
    }
}
