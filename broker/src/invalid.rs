//! The error for a request that breaks the rules of the API.

use spanmq_api::{Error, Reason};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(Reason::InvalidRequest, message)
}
