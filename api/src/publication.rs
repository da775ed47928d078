//! Cuts a publication, the batch that travels between brokers, by number or by selector. Nothing
//! is copied.

use crate::{
    Destination,
    internal::v1::{Ids, Publication},
    limits::RESERVED_PREFIX,
    packed,
    v1::Properties,
};

#[inline]
pub fn destination(publication: &Publication) -> Option<Destination> {
    Destination::from_bytes(&publication.destination).ok()
}

#[inline]
pub fn ids(publication: &Publication) -> Ids {
    Ids::consecutive(publication.series, publication.first_sequence, publication.count)
}

/// The number after its last.
#[inline]
pub fn end(publication: &Publication) -> u64 {
    publication.first_sequence.saturating_add(publication.count.into())
}

/// Takes up to `count` messages off the front.
#[inline]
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

/// Drops the messages below `expected` and counts them, unless they are out of order on purpose.
#[inline]
pub fn skip_late(publication: &mut Publication, expected: u64) -> u32 {
    let late = expected.saturating_sub(publication.first_sequence).min(publication.count.into());
    if late == 0 || properties(publication).iter().all(is_held_back) {
        return 0;
    }
    split_to(publication, late as u32).count
}

/// It was delayed, or is a dead letter, which alone has the broker's own headers.
fn is_held_back(properties: &Properties) -> bool {
    properties.options.as_ref().is_some_and(|options| options.delay.is_some())
        || properties.headers.keys().any(|name| name.starts_with(RESERVED_PREFIX))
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
