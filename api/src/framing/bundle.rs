//! Small envelopes that one turn sends on a lane share a packet, whichever clients they are for.
//!
//! Only brokers of one site send each other bundles. Between sites an envelope may be refused and
//! its channel reset, and none that came after it may then be taken.

use super::pieces::Pieces;
use crate::internal::v1::{Bundle, Envelope};
use bytes::{Buf, Bytes};
use prost::encoding::message;

/// A larger envelope gains nothing from company.
pub const BUNDLED_BYTES: usize = 2 << 10;
const FULL_BYTES: usize = 16 << 10;
const FULL_ENVELOPES: usize = 256;
/// The field of a [`Bundle`], and how its key begins.
const TAG: u32 = 31;
const KEY: [u8; 2] = [0xfa, 0x01];

/// A bundle that is being filled, with what its sender notes of the messages in it.
pub struct OpenBundle<Summary> {
    encoded: Vec<u8>,
    envelopes: usize,
    summaries: Vec<Summary>,
}

impl<Summary> Default for OpenBundle<Summary> {
    fn default() -> Self {
        Self { encoded: Vec::new(), envelopes: 0, summaries: Vec::new() }
    }
}

impl<Summary> OpenBundle<Summary> {
    pub fn bytes(&self) -> usize {
        self.encoded.len()
    }

    pub fn is_full(&self) -> bool {
        self.bytes() >= FULL_BYTES || self.envelopes == FULL_ENVELOPES
    }

    /// `bytes` is about the envelope's size.
    pub fn add(&mut self, envelope: &Envelope, bytes: usize, summary: Option<Summary>) {
        self.encoded.reserve(bytes + 16);
        message::encode(TAG, envelope, &mut self.encoded);
        self.envelopes += 1;
        self.summaries.extend(summary);
    }

    pub fn seal(self) -> (Bytes, Vec<Summary>) {
        (self.encoded.into(), self.summaries)
    }
}

/// The envelopes of a lane's whole payload. `None` if it is malformed.
pub fn unpack_envelopes(mut payload: Pieces, may_be_bundle: bool) -> Option<Vec<Envelope>> {
    let bytes = payload.remaining();
    if !payload.chunk().starts_with(&KEY) {
        return Some(vec![payload.decode(bytes).ok()?]);
    }
    // An envelope takes far more memory than its fewest bytes.
    let is_allowed = may_be_bundle && bytes <= 2 * FULL_BYTES;
    Some(is_allowed.then(|| payload.decode::<Bundle>(bytes))?.ok()?.envelopes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::internal::v1::envelope::Body;

    #[test]
    fn a_bundle_gives_its_envelopes_in_order_and_none_from_another_site() {
        let envelopes =
            [1, 2, 3].map(|epoch| Envelope { body: Some(Body::Congested(true)), epoch });
        let mut bundle = OpenBundle::<()>::default();
        envelopes.iter().for_each(|it| bundle.add(it, 0, None));
        let payload = bundle.seal().0;
        assert_eq!(unpack_envelopes(payload.clone().into(), true), Some(envelopes.into()));
        assert_eq!(unpack_envelopes(payload.clone().into(), false), None);
        assert_eq!(unpack_envelopes(payload.slice(..payload.len() - 1).into(), true), None);
        assert_eq!(unpack_envelopes(Bytes::from(payload.repeat(10_000)).into(), true), None);
    }
}
