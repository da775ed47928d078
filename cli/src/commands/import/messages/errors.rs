//! Tells the errors that end a session from those about one queue or one message.

use std::io;

use spanmq_api::{Error, Reason};

/// Why a session cannot go on.
pub enum Broken {
    Source(io::Error),
    /// ActiveMQ would answer the same again.
    Refused(String),
    Network(Error),
}

impl Broken {
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Source(_) => true,
            Self::Refused(_) => false,
            Self::Network(error) => is_passing(error),
        }
    }

    pub fn describe(&self, source: &str) -> String {
        match self {
            Self::Source(why) => format!("ActiveMQ at {source}: {why}"),
            Self::Refused(why) => format!("ActiveMQ at {source}: {why}"),
            Self::Network(error) => with_reason(error),
        }
    }
}

impl From<io::Error> for Broken {
    fn from(error: io::Error) -> Self {
        Self::Source(error)
    }
}

impl From<Error> for Broken {
    fn from(error: Error) -> Self {
        Self::Network(error)
    }
}

pub fn is_passing(error: &Error) -> bool {
    matches!(error.reason(), Reason::Unavailable | Reason::OutcomeUnknown | Reason::TimedOut)
}

/// Whether the queue would take others.
pub fn is_about_the_message(error: &Error) -> bool {
    match error.reason() {
        Reason::BodyTooLarge | Reason::HeadersTooLarge | Reason::TransactionTooLarge => true,
        Reason::DestinationFull => error.message().contains("can never fit"),
        _ => false,
    }
}

pub fn with_reason(error: &Error) -> String {
    format!("{error} ({})", error.reason().as_str())
}
