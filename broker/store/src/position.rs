//! Addresses in the log: of a record, and of a point between records.

use spanmq_api::internal::v1::{Entry, Landmark, LogId, StoreIndex, StorePart};

use crate::format;

/// Where a record lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub segment: u64,
    pub offset: u64,
    pub bytes: u64,
}

impl Place {
    pub(crate) fn start(self) -> Position {
        Position { segment: self.segment, offset: self.offset }
    }

    pub fn end(self) -> u64 {
        self.offset + self.bytes
    }
}

/// A point between two frames of the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub segment: u64,
    pub offset: u64,
}

impl Position {
    pub(crate) fn start_of(segment: u64) -> Self {
        Self { segment, offset: format::FILE_HEADER_BYTES as u64 }
    }

    /// Whether a log that ends here has never been served from. Each opening begins a segment.
    pub fn is_unused(self) -> bool {
        self <= Self::start_of(1)
    }

    /// The end of the log. The index must have the size of its last segment set.
    pub(crate) fn end_of(index: &StoreIndex) -> Self {
        let last = index.segments.last().copied().unwrap_or_default();
        Self { segment: last.number, offset: last.bytes }
    }

    /// Where a scrub goes on after this many bytes of a part. With none, it skips the file.
    pub fn past(part: StorePart, bytes: Option<usize>) -> Self {
        match bytes {
            _ if part.checkpoint => Self { segment: 1, offset: 0 },
            Some(bytes) => Self { segment: part.number, offset: part.start + bytes as u64 },
            None => Self { segment: part.number, offset: u64::MAX },
        }
    }

    /// Names the entry after which the log ends here.
    pub fn after(self, id: Option<LogId>) -> Landmark {
        let entry = id.map(|id| Entry { id: Some(id), payload: None });
        Landmark { entry, segment: self.segment, offset: self.offset }
    }
}

impl From<&Landmark> for Position {
    fn from(&Landmark { segment, offset, .. }: &Landmark) -> Self {
        Self { segment, offset }
    }
}
