//! What a peer says has become of a delivery.

use super::{
    descriptors::{ACCEPTED, MODIFIED, RECEIVED, REJECTED, RELEASED, TRANSACTIONAL_STATE},
    encode::{Described, Encode, List},
    value::{Malformed, Result, Value},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Accepted,
    Rejected,
    Released,
    Modified { has_failed: bool, is_undeliverable_here: bool },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct State {
    pub outcome: Option<Outcome>,
    /// The ID of the transaction that it is a part of.
    pub transaction: Option<i64>,
}

/// Ours have eight bytes, and none is 0.
pub fn transaction_id(id: Value) -> Result<i64> {
    let bytes = id.binary()?.ok_or(Malformed("a transaction's ID is missing"))?;
    Ok(bytes.try_into().map_or(0, i64::from_be_bytes))
}

impl Outcome {
    pub const FAILED: Self = Self::Modified { has_failed: true, is_undeliverable_here: false };

    pub(super) fn read(value: Value) -> Result<Option<Self>> {
        Ok(Some(match value.described() {
            None if value.is_null() => return Ok(None),
            Some((RECEIVED, _)) => return Ok(None),
            Some((ACCEPTED, _)) => Self::Accepted,
            Some((REJECTED, _)) => Self::Rejected,
            Some((RELEASED, _)) => Self::Released,
            Some((MODIFIED, list)) => {
                let [failed, here] = list.fields()?;
                Self::Modified { has_failed: failed.flag()?, is_undeliverable_here: here.flag()? }
            }
            _ => return Err(Malformed("a delivery's state is unknown")),
        }))
    }
}

impl Encode for Outcome {
    fn encode(&self, to: &mut Vec<u8>) {
        match self {
            Self::Accepted => Described(ACCEPTED, List(&[])).encode(to),
            Self::Rejected => Described(REJECTED, List(&[])).encode(to),
            Self::Released => Described(RELEASED, List(&[])).encode(to),
            Self::Modified { has_failed, is_undeliverable_here } => {
                Described(MODIFIED, List(&[has_failed, is_undeliverable_here])).encode(to);
            }
        }
    }
}

impl State {
    pub(super) fn read(value: Value) -> Result<Self> {
        let Some((TRANSACTIONAL_STATE, list)) = value.described() else {
            return Ok(Self { outcome: Outcome::read(value)?, transaction: None });
        };
        let [id, outcome] = list.fields()?;
        Ok(Self { outcome: Outcome::read(outcome)?, transaction: Some(transaction_id(id)?) })
    }
}
