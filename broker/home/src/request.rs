//! Where a request came from, how its answer is addressed, and why it may fail.

use spanmq_api::{
    Error, Reason,
    internal::v1::{ToHome, ToRelay, envelope::Body, to_home::Request, to_relay::Answer},
};
use spanmq_store::StoreError;

use crate::access::Account;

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

/// A broker at a site sends a consumer's ID as it was given, with its account. So no leaf can name
/// another account's consumer. A name that a broker has made up starts with a zero byte.
pub fn own_consumer_id(request: &mut Request, account: &str) {
    if let Request::Declare(declare) = request
        && let Some(to) = declare.subscribe.as_mut().filter(|it| !it.consumer_id.starts_with('\0'))
        && let Some(account) = Account::new(account)
    {
        to.consumer_id = account.seal(&to.consumer_id);
    }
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
