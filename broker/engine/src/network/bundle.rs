//! Small envelopes that one turn sends on a lane share a packet, whichever clients they are for.
//!
//! Only brokers of one site send each other bundles. Between sites an envelope may be refused and
//! its channel reset, and none that came after it may then be taken.

use bytes::{Buf, Bytes};
use prost::encoding::message;
use spanmq_api::{
    framing::Pieces,
    internal::v1::{Bundle, Envelope},
};

use super::lane::{BatchSummary, Fragment};

/// A larger envelope gains nothing from company.
pub const BUNDLED_BYTES: usize = 2 << 10;
const FULL_BYTES: usize = 16 << 10;
const FULL_ENVELOPES: usize = 256;
/// The field of a [`Bundle`], and how its key begins.
const TAG: u32 = 31;
const KEY: [u8; 2] = [0xfa, 0x01];

#[derive(Default)]
pub struct OpenBundle {
    encoded: Vec<u8>,
    envelopes: usize,
    summaries: Vec<BatchSummary>,
}

impl OpenBundle {
    pub fn bytes(&self) -> usize {
        self.encoded.len()
    }

    pub fn is_full(&self) -> bool {
        self.bytes() >= FULL_BYTES || self.envelopes == FULL_ENVELOPES
    }

    /// `bytes` is about the envelope's size.
    pub fn add(&mut self, envelope: &Envelope, bytes: usize, summary: Option<BatchSummary>) {
        self.encoded.reserve(bytes + 16);
        message::encode(TAG, envelope, &mut self.encoded);
        self.envelopes += 1;
        self.summaries.extend(summary);
    }

    pub fn seal(self) -> Fragment {
        Fragment { payload: Bytes::from(self.encoded), more: false, summaries: self.summaries }
    }
}

/// The envelopes of a lane's whole payload. `None` if it is malformed.
pub fn unpack(mut payload: Pieces, may_be_bundle: bool) -> Option<Vec<Envelope>> {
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
    use spanmq_api::internal::v1::envelope::Body;

    use super::*;

    #[test]
    fn a_bundle_gives_its_envelopes_in_order_and_none_from_another_site() {
        let envelopes =
            [1, 2, 3].map(|epoch| Envelope { body: Some(Body::Congested(true)), epoch });
        let mut bundle = OpenBundle::default();
        envelopes.iter().for_each(|it| bundle.add(it, 0, None));
        let payload = bundle.seal().payload;
        assert_eq!(unpack(payload.clone().into(), true), Some(envelopes.into()));
        assert_eq!(unpack(payload.clone().into(), false), None);
        assert_eq!(unpack(payload.slice(..payload.len() - 1).into(), true), None);
        assert_eq!(unpack(Bytes::from(payload.repeat(10_000)).into(), true), None);
    }
}
