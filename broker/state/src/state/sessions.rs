//! What the records about sessions and keepers do to their queue, and the memory that those take.

use bytes::Bytes;
use prost::Message;
use spanmq_api::internal::v1::{KeeperChanged, QueueCreated, SavedSession, SessionHead};

use super::queue::Queue;

/// What an entry or a keeper takes beside its bytes.
const ENTRY_BYTES: usize = 64;

pub fn entry_bytes(value: &Bytes) -> usize {
    if value.is_empty() { 0 } else { ENTRY_BYTES + value.len() }
}

fn head_bytes(head: Option<&SessionHead>) -> usize {
    head.map_or(0, |head| size_of::<SavedSession>() + head.encoded_len())
}

impl Queue {
    pub fn session(&self) -> Option<&SessionHead> {
        self.created.session.as_ref()?.head.as_ref()
    }

    /// Whether it is for clients' sessions, as the queue of one or as their subscription.
    pub fn is_of_sessions(&self) -> bool {
        self.created.session.is_some() || !self.created.keepers.is_empty()
    }

    /// Takes the session and the keepers of `from`, in place of its own.
    pub(super) fn take_sessions(&mut self, from: &mut QueueCreated) {
        (self.created.keepers, self.created.session) = (std::mem::take(&mut from.keepers), None);
        self.session_bytes = self.created.keepers.len() * ENTRY_BYTES;
        from.session.take().into_iter().for_each(|session| self.change_session(*session));
    }

    /// It keeps copies, and so no buffer that the change came in.
    pub(super) fn change_session(&mut self, change: SavedSession) {
        let session = self.created.session.get_or_insert_default();
        if let Some(mut head) = change.head {
            let will = head.terms.as_mut().and_then(|terms| terms.will.as_deref_mut());
            if let Some(will) = will {
                *will = Message::decode(&will.encode_to_vec()[..]).unwrap_or_default();
            }
            self.session_bytes += head_bytes(Some(&head));
            self.session_bytes -= head_bytes(session.head.replace(head).as_ref());
        }
        for (key, value) in change.entries {
            self.session_bytes += entry_bytes(&value);
            let before = match value.is_empty() {
                true => session.entries.remove(&key),
                false => session.entries.insert(key, Bytes::copy_from_slice(&value)),
            };
            self.session_bytes -= before.as_ref().map_or(0, entry_bytes);
        }
    }

    pub(super) fn change_keeper(&mut self, change: KeeperChanged) {
        let (keeper, keepers) = (change.keeper.unwrap_or_default(), &mut self.created.keepers);
        self.session_bytes -= keepers.len() * ENTRY_BYTES;
        _ = if change.is_gone {
            keepers.remove(&keeper.id)
        } else {
            keepers.insert(keeper.id, keeper)
        };
        self.session_bytes += keepers.len() * ENTRY_BYTES;
        self.keepers_away_since_ms.remove(&keeper.id);
    }
}
