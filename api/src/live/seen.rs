//! Tells a new reply from one that a requester has had before.

use std::mem;

use foldhash::HashSet;

use crate::{
    internal::v1::Publication,
    limits::{MAX_DELIVERED_REPLIES, REPLY_KEEP_MS},
    publication,
};

/// The IDs of the replies that one subscriber has had, for as long as they could come again.
#[derive(Default)]
pub struct SeenReplies {
    young: HashSet<(u64, u64)>,
    old: HashSet<(u64, u64)>,
    young_since: u64,
}

impl SeenReplies {
    /// Cuts a publication into parts, and says of each whether its replies are new.
    pub fn sift(&mut self, publication: &Publication, now: u64) -> Vec<(bool, Publication)> {
        if now >= self.young_since + REPLY_KEEP_MS || self.young.len() >= 2 * MAX_DELIVERED_REPLIES
        {
            (self.old, self.young_since) = (mem::take(&mut self.young), now);
        }
        let numbers = publication.first_sequence..publication::end(publication);
        let ids = numbers.take(publication.packed.len()).map(|it| (publication.series, it));
        let is_new: Vec<_> =
            ids.map(|id| !self.old.contains(&id) && self.young.insert(id)).collect();
        publication::runs(publication, &is_new).map(|(is_new, run)| (*is_new, run)).collect()
    }
}
