//! What a store of retained messages has beside its backlog.
//!
//! A store is a queue that nobody consumes. From its floor on it has every message. Below the floor
//! it has only the last values that a rule keeps.

use spanmq_api::internal::v1::{SavedOffsets, SavedRetention, Trimmed};

use super::blocks::Blocks;
use crate::offsets::{Offsets, Span};

#[derive(Default)]
pub struct Retention {
    pub trimmed: Trimmed,
    /// The messages that are their topics' last.
    pub lasts: Offsets,
    /// From the floor on.
    pub blocks: Blocks,
    /// Not logged: the offset of the first message from the floor on, and when it was published.
    pub oldest: Option<(u64, u64)>,
}

impl Retention {
    pub(super) fn save(&self, save: fn(&Offsets) -> SavedOffsets) -> SavedRetention {
        let (trimmed, lasts) = (Some(self.trimmed), Some(save(&self.lasts)));
        SavedRetention { trimmed, lasts, blocks: self.blocks.save() }
    }

    /// `live` is what the store has.
    pub(super) fn restore(saved: SavedRetention, live: &Offsets) -> Result<Self, String> {
        Ok(Self {
            trimmed: saved.trimmed.unwrap_or_default(),
            lasts: live.intersection(&Offsets::restore(saved.lasts.unwrap_or_default())?),
            blocks: Blocks::restore(saved.blocks),
            oldest: None,
        })
    }

    /// These messages have left the store. A span lies on one side of the floor.
    pub(super) fn removed(&mut self, span: Span, bytes: u64) {
        if span.start < self.trimmed.floor {
            self.trimmed.kept_bytes = self.trimmed.kept_bytes.saturating_sub(bytes);
        }
        self.lasts.remove(span);
    }
}
