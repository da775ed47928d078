//! Cuts publications by number and by selector, without copying.

use spanmq_api::{Destination, internal::v1::Publication, packed, v1::Properties};

pub fn destination(publication: &Publication) -> Option<Destination> {
    Destination::from_bytes(&publication.destination).ok()
}

/// The number after its last.
pub fn end(publication: &Publication) -> u64 {
    publication.first_sequence.saturating_add(publication.count.into())
}

/// Takes up to `count` messages off the front.
pub fn split_to(publication: &mut Publication, count: u32) -> Publication {
    let count = count.min(publication.count);
    let packed = match count == publication.count {
        true => std::mem::take(&mut publication.packed),
        false => packed::split_to(&mut publication.packed, count as usize),
    };
    let front = Publication { count, packed, ..publication.clone() };
    publication.first_sequence = end(&front);
    publication.count -= count;
    front
}

/// Drops the messages below `expected` and counts them.
pub fn skip_seen(publication: &mut Publication, expected: u64) -> u32 {
    let seen = expected.saturating_sub(publication.first_sequence).min(publication.count.into());
    split_to(publication, seen as u32).count
}

/// Each message's properties. The producer's broker has checked them.
pub fn properties(publication: &Publication) -> Vec<Properties> {
    let items = packed::items(&publication.packed);
    items.map(|item| item.decode_properties().unwrap_or_default()).collect()
}

/// Cuts a publication wherever its messages' keys change.
pub fn runs<'a, K: PartialEq>(
    publication: &Publication,
    keys: &'a [K],
) -> impl Iterator<Item = (&'a K, Publication)> + use<'a, K> {
    let mut rest = publication.clone();
    keys.chunk_by(PartialEq::eq).map(move |run| (&run[0], split_to(&mut rest, run.len() as u32)))
}
