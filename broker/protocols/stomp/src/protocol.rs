//! The types of a STOMP session.

use spanmq_api::Error;
use spanmq_front::session::{self, Protocol};

pub struct Stomp;

pub type Link = session::Link<Stomp>;
pub type Promise = session::Promise<Stomp>;

impl Protocol for Stomp {
    const NAME: &'static str = "STOMP";
    type Due = Due;
    type Failure = Error;
    /// It is time to claim the client's ID again, for the CONNECT that has this promise.
    type Event = Promise;
    /// The number of a subscription.
    type Consumer = u64;
    type Delivery = Dispatch;

    fn rolled_back(cause: Error) -> Error {
        Error::new(cause.reason(), format!("the transaction is rolled back: {cause}"))
    }

    fn settled_late() -> Result<(), Error> {
        Err(session::taken_back())
    }
}

/// One MESSAGE frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dispatch {
    pub subscription: u64,
    pub number: u64,
}

#[derive(Default)]
pub enum Due {
    #[default]
    Nothing,
    /// The end of some of the client's frames.
    Step { number: u64, has_receipt: bool },
}

impl session::Due for Due {
    fn is_awaited(&self) -> bool {
        matches!(self, Self::Step { has_receipt: true, .. })
    }

    fn is_answered(&self) -> bool {
        !matches!(self, Self::Nothing)
    }
}
