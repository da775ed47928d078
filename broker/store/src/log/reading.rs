//! Reading records back. A reader that can wait has them fetched first, so that the engine's thread
//! does not wait for the disk.

use bytes::Bytes;

use super::FileLog;
use crate::{
    error::{StoreError, StoreResult},
    format::{self, BAD_CHECKSUM, Frame},
    job::DiskOp,
    position::Place,
    reads::{AtHand, Fetched, ReadJob},
};

/// Records at most this far apart are fetched with one read.
const MAX_READ_GAP_BYTES: u64 = 256;

/// The record at the first of these places, with those that lie close enough to share its read.
fn joined(places: &[Place], is_on_disk: impl Fn(Place) -> bool) -> (Place, usize) {
    let (mut whole, mut count) = (places[0], 1);
    for &place in &places[1..] {
        let near = (whole.end()..=whole.end() + MAX_READ_GAP_BYTES).contains(&place.offset);
        if place.segment != whole.segment || !near || !is_on_disk(place) {
            break;
        }
        (whole.bytes, count) = (place.end() - whole.offset, count + 1);
    }
    (whole, count)
}

impl FileLog {
    /// Sets how much it may keep of what it has written and fetched.
    pub fn limit_at_hand(&mut self, bytes: usize) {
        self.at_hand.most_bytes = bytes / 2;
    }

    pub fn at_hand_bytes(&self) -> usize {
        let AtHand { written, fetched, reading, .. } = &self.at_hand;
        written.bytes() + fetched.bytes() + reading.bytes()
    }

    /// Lets go of what it keeps for readers.
    pub fn drop_at_hand(&mut self) {
        (self.at_hand.written, self.at_hand.fetched) = Default::default();
    }

    fn is_at_hand(&self, place: Place) -> bool {
        let AtHand { written, fetched, .. } = &self.at_hand;
        written.covers(place) || fetched.covers(place) || self.unwritten(place).is_some()
    }

    /// Whether these records can be read with no wait. If not, ask again after the next
    /// [`Self::finish_read`]. The places must be in the order of the log.
    pub fn fetch(&mut self, mut places: &[Place]) -> bool {
        // A job reads all that its first reader needs, however much that is.
        let (mut is_at_hand, may_add) =
            (true, self.at_hand.wanted.1.bytes() <= self.at_hand.most_bytes / 2);
        while let Some(&first) = places.first() {
            let mut count = 1;
            if !self.is_at_hand(first) {
                is_at_hand = false;
                if may_add && !self.is_fetching(&[first]) {
                    let whole;
                    (whole, count) = joined(places, |place| self.unwritten(place).is_none());
                    self.at_hand.wanted.0.push(whole);
                    self.at_hand.wanted.1.insert(whole, Bytes::new());
                }
            }
            places = &places[count..];
        }
        is_at_hand
    }

    /// The same for a reader that may need more than stays at hand. Once `has_fetched`, it waits
    /// only for what is under way. That is unset again when it may go on.
    pub fn fetch_once(&mut self, places: &[Place], has_fetched: &mut bool) -> bool {
        let is_ready = if *has_fetched { !self.is_fetching(places) } else { self.fetch(places) };
        *has_fetched = !is_ready && self.is_fetching(places);
        is_ready
    }

    /// Whether any of these records is on its way.
    fn is_fetching(&self, places: &[Place]) -> bool {
        let AtHand { wanted, reading, .. } = &self.at_hand;
        places.iter().any(|place| wanted.1.covers(*place) || reading.covers(*place))
    }

    /// The next job of reading, if there is any. One may be out at a time.
    pub fn take_read(&mut self) -> Option<ReadJob> {
        let AtHand { wanted, reading, .. } = &mut self.at_hand;
        if wanted.0.is_empty() {
            return None;
        }
        let places;
        (places, *reading) = std::mem::take(wanted);
        Some(ReadJob { disk: self.disk.clone(), places })
    }

    /// Takes a job's result. It stays at hand until the next one's comes.
    pub fn finish_read(&mut self, Fetched(parts): Fetched) {
        let AtHand { fetched, reading, most_bytes, .. } = &mut self.at_hand;
        let asked = std::mem::take(reading);
        fetched.trim(most_bytes.saturating_sub(asked.bytes()));
        // The job may have been an earlier log's.
        for (place, bytes) in parts.into_iter().filter(|(place, _)| asked.covers(*place)) {
            fetched.insert(place, bytes);
        }
    }

    /// Reads records back, committed or not. It waits for the disk for those that are not at hand.
    /// The places must be in the order of the log.
    pub fn read<R: prost::Message + Default>(&self, places: &[Place]) -> StoreResult<Vec<R>> {
        let mut records = Vec::with_capacity(places.len());
        let (mut bytes, mut from) = (Bytes::new(), Place::default());
        for (index, &place) in places.iter().enumerate() {
            let is_within =
                from.offset <= place.offset && place.end() <= from.offset + bytes.len() as u64;
            if place.segment != from.segment || !is_within {
                (bytes, from) = (self.bytes_from(&places[index..])?, place);
            }
            let frame = &bytes[(place.offset - from.offset) as usize..];
            let frame = self.framing(place.segment).parse(place.offset, frame);
            let Some(Frame::Record(record)) = frame else {
                return Err(self.damaged(place, BAD_CHECKSUM));
            };
            records
                .push(R::decode(bytes.slice_ref(record)).map_err(|why| self.damaged(place, why))?);
        }
        Ok(records)
    }

    /// The log's bytes from `first` on, if they are not on the disk yet.
    fn unwritten(&self, first: Place) -> Option<&[u8]> {
        let groups = self.ops.iter().filter_map(|op| match &**op {
            DiskOp::Write { group, .. } => Some((group.segment, group.offset, &group.frames[..])),
            DiskOp::Rewrite(_) | DiskOp::Roll { .. } => None,
        });
        let open = (self.segment, self.offset, &self.open_group[..]);
        groups.chain([open]).find_map(|(segment, offset, frames)| {
            let rest = frames.get(first.offset.checked_sub(offset)? as usize..)?;
            (segment == first.segment && !rest.is_empty()).then_some(rest)
        })
    }

    /// The bytes of the first of these records, and perhaps of some that follow.
    fn bytes_from(&self, places: &[Place]) -> StoreResult<Bytes> {
        let first = places[0];
        // A copy, so that a small record does not keep a whole group in memory.
        let copy = |frames: &[u8]| {
            Bytes::copy_from_slice(&frames[..frames.len().min(first.bytes as usize)])
        };
        let written = self
            .unwritten(first)
            .map(copy)
            .or_else(|| self.at_hand.written.get(first).map(|it| copy(&it)));
        if let Some(bytes) = written.or_else(|| self.at_hand.fetched.get(first)) {
            return Ok(bytes);
        }
        let (whole, _) = joined(places, |place| self.unwritten(place).is_none());
        let (name, mut bytes) =
            (&format::segment_name(first.segment), vec![0; whole.bytes as usize]);
        let result = self.disk.read(name, first.offset, &mut bytes);
        result.map_err(|cause| StoreError::io(&*self.disk, name, cause))?;
        Ok(bytes.into())
    }

    fn damaged(&self, place: Place, why: impl ToString) -> StoreError {
        StoreError::damaged(&*self.disk, &format::segment_name(place.segment), place.offset, why)
    }
}
