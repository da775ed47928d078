//! The generated stubs, and what their statuses mean to a caller.

use std::{error::Error as StdError, iter};

use spanmq_api::{
    limits::MAX_FRAME_BYTES,
    v1::{admin_client::AdminClient, broker_client::BrokerClient},
};
use tonic::{Code, Status};

use crate::{
    Error, Reason,
    credentials::{Channel, distrust},
};

const TOLD_TO_QUIT: &str = "told to quit";

/// A stub that reads the largest responses.
pub fn broker(channel: Channel) -> BrokerClient<Channel> {
    BrokerClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES)
}

/// As [`broker`].
pub fn admin(channel: Channel) -> AdminClient<Channel> {
    AdminClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES)
}

/// A status with a source was made on this side, from a fault of the connection.
pub fn from_status(status: Status) -> Error {
    match status.source() {
        Some(source) => unavailable(root_cause(source)),
        None if status.code() == Code::Unimplemented && status.message().is_empty() => Error::new(
            Reason::Unsupported,
            "the server does not know this call; check that the address is a broker's client port",
        ),
        None => status.into(),
    }
}

/// The next response of a stream. One that just ends, with no `Quit`, is to be opened again.
pub fn response<T>(read: Result<Option<T>, Status>) -> Result<T, Error> {
    read.map_err(from_status)?.ok_or_else(|| unavailable("the broker ended the stream"))
}

/// Whether a stream that was open and ended so is to be opened again. A refused renewal may come
/// from a token file that was being written.
pub fn is_passing(error: &Error) -> bool {
    matches!(error.reason(), Reason::Unavailable | Reason::Unauthenticated)
}

pub(crate) fn told_to_quit(reason: &str) -> Error {
    let colon = if reason.is_empty() { "" } else { ": " };
    Error::new(Reason::Quit, format!("{TOLD_TO_QUIT}{colon}{reason}"))
}

/// The broker's words again, for a sidecar to pass on.
pub fn quit_reason(error: &Error) -> &str {
    let rest = error.message().strip_prefix(TOLD_TO_QUIT).unwrap_or_default();
    rest.strip_prefix(": ").unwrap_or(rest)
}

pub(crate) fn unavailable(message: impl Into<String>) -> Error {
    Error::new(Reason::Unavailable, message)
}

pub(crate) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let deepest = iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    distrust(error).unwrap_or_else(|| deepest.to_string())
}
