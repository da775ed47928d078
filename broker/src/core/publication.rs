//! The numbers of a publication from another broker.

use spanmq_api::{Destination, internal::v1::Publication, packed};

pub fn destination(publication: &Publication) -> Option<Destination> {
    Destination::from_bytes(&publication.destination).ok()
}

/// The number after its last.
pub fn end(publication: &Publication) -> u64 {
    publication.first_sequence.saturating_add(publication.count.into())
}

/// Drops the messages below `expected` and counts them, then moves `expected` past the rest.
pub fn skip_seen(publication: &mut Publication, expected: &mut u64) -> u32 {
    let seen = expected.saturating_sub(publication.first_sequence).min(publication.count.into());
    packed::split_to(&mut publication.packed, seen as usize);
    publication.first_sequence += seen;
    publication.count -= seen as u32;
    *expected = end(publication).max(*expected);
    seen as u32
}
