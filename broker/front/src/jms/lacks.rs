//! The error for a feature of ActiveMQ's that is not here.

use spanmq_api::{Error, Reason};

pub fn lacks(feature: &str) -> Error {
    Error::new(Reason::Unsupported, format!("spanmq has no {feature}"))
}
