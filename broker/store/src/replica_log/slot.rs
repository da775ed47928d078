//! An entry of the Raft log, as memory holds it: without its body.

use bytes::Bytes;
use spanmq_api::internal::v1::{
    Entry, Landmark, LogEdit, LogId, NewCheckpoint, entry::Payload, log_edit::Edit,
};

use crate::{format::FRAME_HEADER_BYTES, position::Position};

#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub id: LogId,
    /// Where the log ends after it.
    pub end: Position,
    pub(super) kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    Group,
    Roll,
    Landmark(Box<Option<Payload>>),
}

impl Slot {
    /// For an entry that is appended at `start`.
    pub fn new(start: Position, entry: &Entry) -> Self {
        let (kind, end) = match &entry.payload {
            Some(Payload::Edit(LogEdit { edit: Some(Edit::Frames(frames)), .. })) => {
                let offset = start.offset + (frames.len() + FRAME_HEADER_BYTES) as u64;
                (Kind::Group, Position { offset, ..start })
            }
            Some(Payload::Edit(LogEdit { edit: Some(Edit::Roll(_)), .. })) => {
                (Kind::Roll, Position::start_of(start.segment + 1))
            }
            _ => (Kind::Landmark(without_state(entry).payload.into()), start),
        };
        Self { id: entry.id.unwrap_or_default(), end, kind }
    }

    /// Whether it is kept in the file `raft`.
    pub fn is_landmark(&self) -> bool {
        matches!(self.kind, Kind::Landmark(_))
    }

    /// The entry, with nothing in it that would have to be read from the disk.
    pub fn entry(&self, Position { segment, offset }: Position) -> Entry {
        let edit = |edit| Some(Payload::Edit(LogEdit { segment, offset, edit: Some(edit) }));
        let payload = match &self.kind {
            Kind::Group => edit(Edit::Frames(Bytes::new())),
            Kind::Roll => edit(Edit::Roll(0)),
            Kind::Landmark(payload) => (**payload).clone(),
        };
        Entry { id: Some(self.id), payload }
    }
}

pub(super) fn position_of(landmark: &Option<Landmark>) -> Position {
    landmark.as_ref().map(Position::from).unwrap_or_default()
}

pub(super) fn without_state(entry: &Entry) -> Entry {
    let mut entry = entry.clone();
    if let Some(Payload::Edit(LogEdit { edit: Some(Edit::Checkpoint(it)), .. })) =
        &mut entry.payload
    {
        it.state = Bytes::new();
    }
    entry
}

pub(super) fn id_of(landmark: &Landmark) -> Option<LogId> {
    landmark.entry.as_ref()?.id
}

pub(super) fn index_of(landmark: &Landmark) -> u64 {
    id_of(landmark).unwrap_or_default().index
}

pub(super) fn checkpoint_of(landmark: &Landmark) -> Option<&NewCheckpoint> {
    match landmark.entry.as_ref()?.payload.as_ref()? {
        Payload::Edit(LogEdit { edit: Some(Edit::Checkpoint(checkpoint)), .. }) => Some(checkpoint),
        _ => None,
    }
}
