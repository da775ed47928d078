//! Where a reader of retained topics starts, and the cursor with which it comes back.

use prost::Message;

use crate::{
    Error,
    checks::invalid,
    internal::v1::{Cursor, Position, ReadItem},
    parse_message_id,
    v1::{Gap, GapReason, Start, start::Point},
};

const MAX_POSITIONS: usize = 1_024;
/// What an item takes in memory beside its messages.
const ITEM_BYTES: u64 = 384;
/// Leads a cursor's bytes, which are thus never empty.
const FORMAT: u8 = 1;

impl From<Point> for Start {
    fn from(point: Point) -> Self {
        Self { point: Some(point), or_live: false }
    }
}

impl Start {
    /// Its point, if that is well formed.
    pub fn check(&self) -> Result<&Point, Error> {
        match &self.point {
            None | Some(Point::Beginning(false) | Point::Last(false) | Point::Snapshot(false)) => {
                Err(invalid("a start needs one of beginning, last, after_id, time and snapshot"))
            }
            Some(point @ Point::AfterId(id)) => parse_message_id(id).map(|_| point),
            Some(point) => Ok(point),
        }
    }
}

impl Gap {
    /// For messages that were let go before they were read.
    pub fn of_retention() -> Self {
        let detail = "messages from before this point are no longer retained".into();
        Self { reason: GapReason::Retention.into(), detail }
    }
}

impl Cursor {
    /// Notes how far a section has been read.
    pub fn advance(&mut self, to: Position) {
        let is_same =
            |it: &&mut Position| (it.section, it.generation) == (to.section, to.generation);
        if let Some(position) = self.positions.iter_mut().rfind(is_same) {
            return *position = to;
        }
        if self.positions.len() >= MAX_POSITIONS {
            self.positions.remove(0);
        }
        self.positions.push(to);
    }

    /// As a client keeps it.
    pub fn to_bytes(&self) -> bytes::Bytes {
        let mut bytes = vec![FORMAT];
        self.encode_raw(&mut bytes);
        bytes.into()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let encoded = bytes.strip_prefix(&[FORMAT]).filter(|it| it.len() <= 128 * MAX_POSITIONS);
        let cursor = encoded.and_then(|it| Self::decode(it).ok());
        let cursor = cursor.filter(|it| it.positions.len() <= MAX_POSITIONS);
        cursor.ok_or_else(|| invalid("the cursor is not one that a reader was sent"))
    }
}

impl ReadItem {
    /// What it counts as against a reader's window.
    pub fn cost(&self) -> u64 {
        ITEM_BYTES + self.batch.as_ref().map_or(0, |batch| batch.packed.len() as u64)
    }
}
