//! Bytes that lie in several buffers, and are read or written without being joined.

use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, BufMut, Bytes};
use prost::{DecodeError, Message};

/// The bytes before each message: whether it is compressed, and its length.
pub const PREFIX_BYTES: usize = 5;

/// Bytes in order, as they have come or are to go.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Pieces {
    pieces: VecDeque<Bytes>,
    bytes: usize,
}

impl Pieces {
    pub fn push(&mut self, piece: Bytes) {
        self.bytes += piece.len();
        self.pieces.extend((!piece.is_empty()).then_some(piece));
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        self.pieces.pop_front().inspect(|piece| self.bytes -= piece.len())
    }

    pub fn count(&self) -> usize {
        self.pieces.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Bytes> {
        self.pieces.iter()
    }

    /// Takes a message's prefix, if all of it is here: whether it is compressed, and its length.
    pub fn take_prefix(&mut self) -> Option<(bool, usize)> {
        (self.bytes >= PREFIX_BYTES).then(|| (self.get_u8() != 0, self.get_u32() as usize))
    }

    /// Takes up to so many bytes off the first piece, without copying.
    pub fn pop_up_to(&mut self, bytes: usize) -> Option<Bytes> {
        match self.pieces.front_mut().filter(|first| first.len() > bytes) {
            Some(first) => {
                self.bytes -= bytes;
                Some(first.split_to(bytes))
            }
            None => self.pop(),
        }
    }

    /// Decodes the next so many bytes. A field that lies in one piece shares it.
    pub fn decode<M: Message + Default>(&mut self, bytes: usize) -> Result<M, DecodeError> {
        match self.chunk().len() >= bytes {
            true => M::decode(self.copy_to_bytes(bytes)),
            false => M::decode(Buf::take(self, bytes)),
        }
    }

    /// Moves bytes to a message until it has this many, and says how many it has moved.
    pub fn fill(&mut self, message: &mut Vec<u8>, length: usize) -> usize {
        let moved = self.bytes.min(length - message.len());
        message.put(Buf::take(self, moved));
        moved
    }
}

impl Buf for Pieces {
    fn remaining(&self) -> usize {
        self.bytes
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&[], |piece| piece)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices.iter_mut().zip(&self.pieces).for_each(|(slice, piece)| *slice = IoSlice::new(piece));
        slices.len().min(self.count())
    }

    fn copy_to_bytes(&mut self, bytes: usize) -> Bytes {
        if self.chunk().len() >= bytes {
            return self.pop_up_to(bytes).unwrap_or_default();
        }
        let mut joined = Vec::with_capacity(bytes);
        self.fill(&mut joined, bytes);
        joined.into()
    }

    fn advance(&mut self, mut count: usize) {
        self.bytes -= count;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        self.pieces.front_mut().into_iter().for_each(|piece| piece.advance(count));
    }
}

impl From<Bytes> for Pieces {
    fn from(piece: Bytes) -> Self {
        let mut pieces = Self::default();
        pieces.push(piece);
        pieces
    }
}
