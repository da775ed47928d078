//! The catalogue of error reasons, and how they travel in a gRPC status.

#[cfg(feature = "grpc")]
use {
    std::collections::HashMap,
    tonic::{Code, Status},
    tonic_types::{ErrorDetails, StatusExt},
};

use crate::v1::Refusal;

#[cfg(feature = "grpc")]
const DOMAIN: &str = "spanmq.io";
/// The key in `ErrorInfo.metadata` that marks [`displaced`].
#[cfg(feature = "grpc")]
const DISPLACED_KEY: &str = "displaced";
/// Brokers and sidecars of the first release have no mark but these words, so they must stay.
const DISPLACED_TEXT: &str = "a newer stream has this producer_id";

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $text:literal, $code:ident;)*) => {
        /// Why a request failed. The text of each reason never changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            /// The value of `ErrorInfo.reason`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }

            #[cfg(feature = "grpc")]
            fn code(self) -> Code {
                match self { $(Self::$variant => Code::$code,)* }
            }

            fn from_text(text: &str) -> Self {
                match text { $($text => Self::$variant,)* _ => Self::Other }
            }
        }
    };
}

reasons! {
    /// A destination, label or ID is malformed or too long.
    InvalidName = "INVALID_NAME", InvalidArgument;
    /// A subscription's pattern is malformed.
    InvalidPattern = "INVALID_PATTERN", InvalidArgument;
    /// A request breaks the rules of the API.
    InvalidRequest = "INVALID_REQUEST", InvalidArgument;
    /// A header's name is reserved.
    ReservedHeader = "RESERVED_HEADER", InvalidArgument;
    /// A body is over the network's limit.
    BodyTooLarge = "BODY_TOO_LARGE", InvalidArgument;
    /// A message's headers are over their limit.
    HeadersTooLarge = "HEADERS_TOO_LARGE", InvalidArgument;
    /// A delivery is larger than the consumer said it can read.
    ResponseTooLarge = "RESPONSE_TOO_LARGE", FailedPrecondition;
    /// A broker holds as many of something as it allows.
    LimitReached = "LIMIT_REACHED", ResourceExhausted;
    /// What the request names does not exist.
    NotFound = "NOT_FOUND", NotFound;
    /// The broker cannot serve now. The only reason that means "try again".
    Unavailable = "UNAVAILABLE", Unavailable;
    /// A message may or may not have been taken.
    OutcomeUnknown = "OUTCOME_UNKNOWN", DeadlineExceeded;
    /// A call did not end in time.
    TimedOut = "TIMED_OUT", DeadlineExceeded;
    /// The client was disconnected for good.
    Quit = "QUIT", Aborted;
    /// This release does not have the feature.
    Unsupported = "UNSUPPORTED", Unimplemented;
    /// A selector is malformed or over its limits.
    InvalidSelector = "INVALID_SELECTOR", InvalidArgument;
    /// A delivery token is not one that a broker gave out.
    InvalidToken = "INVALID_TOKEN", InvalidArgument;
    /// A delivery was settled before, timed out, or went to another consumer.
    StaleToken = "STALE_TOKEN", FailedPrecondition;
    /// A commit is over its limit of operations or bytes.
    TransactionTooLarge = "TRANSACTION_TOO_LARGE", InvalidArgument;
    /// A destination or an outbox holds its `maxBytes`.
    DestinationFull = "DESTINATION_FULL", ResourceExhausted;
    /// A home's disk is nearly full.
    DiskFull = "DISK_FULL", ResourceExhausted;
    /// Numbered messages came after a hole in their numbers, and were not stored.
    OutOfSequence = "OUT_OF_SEQUENCE", FailedPrecondition;
    /// A durable subscription exists with another selector.
    SubscriptionConflict = "SUBSCRIPTION_CONFLICT", AlreadyExists;
    /// A commit's ID was used before, for another request.
    CommitConflict = "COMMIT_CONFLICT", AlreadyExists;
    /// A queue cannot be deleted while it has consumers.
    QueueInUse = "QUEUE_IN_USE", FailedPrecondition;
    /// A later connection of the same consumer has taken over.
    Superseded = "SUPERSEDED", Aborted;
    /// A home came back with an empty or an older store, and nobody has accepted the loss.
    StoreLost = "STORE_LOST", FailedPrecondition;
    /// A broker cannot be forgotten, because its store is not lost.
    NothingLost = "NOTHING_LOST", FailedPrecondition;
    /// A broker cannot be forgotten, because it does not answer.
    BrokerDown = "BROKER_DOWN", FailedPrecondition;
    /// A call has no valid token, or came in plaintext to a port that needs TLS.
    Unauthenticated = "UNAUTHENTICATED", Unauthenticated;
    /// No access rule lets this identity do this.
    PermissionDenied = "PERMISSION_DENIED", PermissionDenied;
    /// A client did not trust a server's certificate.
    Untrusted = "UNTRUSTED", FailedPrecondition;
    /// A client's own CA or token cannot be read, or cannot be used as it was told to.
    InvalidCredentials = "INVALID_CREDENTIALS", InvalidArgument;
    /// A start was asked of topics that retain nothing.
    NotRetained = "NOT_RETAINED", FailedPrecondition;
    /// A reason that this build does not know.
    Other = "OTHER", Unknown;
}

/// The words of [`cut_off`].
pub const CUT_OFF: &str = "the broker is cut off from the rest of the network; use another";

/// A reason for programs and a sentence for people.
#[derive(Clone, Debug, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    reason: Reason,
    message: String,
    is_displaced: bool,
}

/// Compares only what an application can set.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.reason, &self.message) == (other.reason, &other.message)
    }
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), is_displaced: false }
    }

    pub fn reason(&self) -> Reason {
        self.reason
    }

    pub fn message(&self) -> &str {
        &self.message
    }
}

/// An error that asks its caller to try again.
pub fn unavailable(message: impl Into<String>) -> Error {
    Error::new(Reason::Unavailable, message)
}

/// How a broker that has lost the rest of the network turns away a client that knows another.
pub fn cut_off() -> Error {
    unavailable(CUT_OFF)
}

/// Ends a producer's stream when a newer one has its ID. It is not final, since the newer stream
/// may be an attempt that its producer has given up on.
pub fn displaced() -> Error {
    Error { is_displaced: true, ..unavailable(DISPLACED_TEXT) }
}

/// Whether an error is [`displaced`].
pub fn is_displaced(error: &Error) -> bool {
    error.is_displaced
}

#[doc(hidden)]
#[cfg(feature = "grpc")]
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mark = error.is_displaced.then(|| (DISPLACED_KEY.to_owned(), "true".to_owned()));
        let details =
            ErrorDetails::with_error_info(error.reason.as_str(), DOMAIN, HashMap::from_iter(mark));
        Status::with_error_details(error.reason.code(), error.message, details)
    }
}

#[doc(hidden)]
#[cfg(feature = "grpc")]
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let info = status.get_details_error_info();
        let is_displaced = info.as_ref().is_some_and(|it| it.metadata.contains_key(DISPLACED_KEY))
            || status.message() == DISPLACED_TEXT;
        let reason = match (info, status.code()) {
            (Some(info), _) => Reason::from_text(&info.reason),
            (None, Code::DeadlineExceeded) => Reason::TimedOut,
            (None, Code::Unimplemented) => Reason::Unsupported,
            // A broker's own statuses all carry a reason, so these come from a broken connection.
            (None, Code::Unavailable | Code::Unknown | Code::Internal | Code::Cancelled) => {
                Reason::Unavailable
            }
            (None, _) => Reason::Other,
        };
        Self { is_displaced, ..Self::new(reason, status.message()) }
    }
}

#[doc(hidden)]
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { reason: error.reason.as_str().to_owned(), message: error.message }
    }
}

#[doc(hidden)]
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::new(Reason::from_text(&refusal.reason), refusal.message)
    }
}

#[cfg(all(test, feature = "grpc"))]
mod tests {
    use super::*;

    #[test]
    fn a_reason_survives_a_status() {
        let error = Error::new(Reason::BodyTooLarge, "too large");
        let status = Status::from(error.clone());
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_eq!(status.get_details_error_info().unwrap().reason, "BODY_TOO_LARGE");
        assert_eq!(Error::from(status), error);
    }

    #[test]
    fn a_displaced_producer_is_known_by_its_mark_or_by_the_first_releases_words() {
        let arrives_displaced = |error| is_displaced(&Status::from(error).into());
        assert!(arrives_displaced(Error { message: "other words".into(), ..displaced() }));
        assert!(arrives_displaced(unavailable("a newer stream has this producer_id")));
        assert!(!arrives_displaced(unavailable("the broker is stopping")));
    }
}
