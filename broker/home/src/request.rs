//! Where a request came from, how its answer is addressed, and why it may fail.

use spanmq_api::{
    Error, Reason,
    internal::v1::{ToHome, ToRelay, envelope::Body, to_home::Request, to_relay::Answer},
};
use spanmq_store::StoreError;

/// Counts up, so a lower one is older. A hold keeps it after its consumer has gone.
pub type ConsumerId = u64;

/// The answer to a request, or why there is none.
pub type RequestResult<T = Answer> = Result<T, RequestError>;

/// The way back to a consumer or a call: its broker, and its handle at that broker's relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub peer: u32,
    pub handle: u64,
}

pub fn to_relay(route: Route, answer: Answer) -> Body {
    Body::ToRelay(ToRelay { handle: route.handle, answer: Some(answer) })
}

pub fn to_home(handle: u64, request: Request) -> Body {
    Body::ToHome(ToHome { handle, request: Some(request), ..ToHome::default() })
}

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Refused(#[from] Error),
    #[error("the request is for another home, or not yet for this one")]
    Moving,
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub fn superseded() -> Error {
    Error::new(Reason::Superseded, "a later connection of this client has taken over")
}
