//! Who has sent something from a leaf, and what is to become of it.

use spanmq_api::{Error, internal::v1::envelope::Body};
use spanmq_home::{access::denied, leaf::Leaf};

use crate::{context::Context, plan::BrokerId};

/// A broker of a leaf.
#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub leaf: Leaf<'a>,
    pub broker: BrokerId,
    /// It says that its plan is newer, and so may have a grant that is still to come here.
    pub is_ahead: bool,
}

pub enum Verdict {
    Take,
    /// It has been changed to what may be taken.
    TakeAmended(Error),
    Drop(Error),
    /// It is dropped, and its sender gets this on the homes lane.
    Answer(Error, Box<Body>),
    /// It is dropped with the channel, so that both sides declare again what they hold.
    Reset(Error),
}

impl From<Result<(), Error>> for Verdict {
    fn from(checked: Result<(), Error>) -> Self {
        checked.map_or_else(Self::Drop, |()| Self::Take)
    }
}

/// Has a refusal counted and logged.
pub fn audit(cx: &mut Context, from: BrokerId, error: &Error) {
    let message = format!("from broker {}: {}", cx.wiring().name(from), error.message());
    cx.effects.audit(&denied(message));
}
