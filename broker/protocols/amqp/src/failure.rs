//! Errors as an AMQP client meets them: a condition, and a description with our reason.

use spanmq_api::{Error, Reason, checks::invalid};

use crate::codec::{Described, Encode, List, Malformed, Map, Symbol, descriptors::ERROR};

pub const DECODE_ERROR: &str = "amqp:decode-error";
pub const FRAMING_ERROR: &str = "amqp:connection:framing-error";
pub const FRAME_SIZE_TOO_SMALL: &str = "amqp:frame-size-too-small";
pub const HANDLE_IN_USE: &str = "amqp:session:handle-in-use";
pub const ILLEGAL_STATE: &str = "amqp:illegal-state";
pub const INVALID_FIELD: &str = "amqp:invalid-field";
pub const RESOURCE_LIMIT_EXCEEDED: &str = "amqp:resource-limit-exceeded";
pub const ROLLBACK: &str = "amqp:transaction:rollback";
pub const TRANSFER_LIMIT_EXCEEDED: &str = "amqp:link:transfer-limit-exceeded";
pub const UNATTACHED_HANDLE: &str = "amqp:session:unattached-handle";
pub const UNKNOWN_TRANSACTION: &str = "amqp:transaction:unknown-id";
const CONNECTION_FORCED: &str = "amqp:connection:forced";

/// What a frame needs around an error's description.
const AROUND_DESCRIPTION_BYTES: usize = 192;

#[derive(Clone, Debug)]
pub struct Failure {
    pub condition: &'static str,
    pub error: Error,
    /// By this a JMS client knows that its client ID is refused.
    is_of_container: bool,
}

impl Failure {
    /// The client has broken a rule of the protocol, or one of its stated limits.
    pub fn breach(condition: &'static str, why: impl std::fmt::Display) -> Self {
        Self::from(invalid(format!("an AMQP frame is refused: {why}"))).under(condition)
    }

    pub fn of_message(Malformed(why): Malformed) -> Self {
        Self::from(invalid(format!("an AMQP message is malformed: {why}"))).under(DECODE_ERROR)
    }

    pub fn of_container(error: Error) -> Self {
        Self { condition: INVALID_FIELD, error, is_of_container: true }
    }

    /// For the end of a connection, where trouble that passes means "connect again".
    pub fn of_connection(self) -> Self {
        if self.error.reason() == Reason::Unavailable {
            self.under(CONNECTION_FORCED)
        } else {
            self
        }
    }

    pub fn under(self, condition: &'static str) -> Self {
        Self { condition, ..self }
    }

    /// Cut to what a frame of this size has room for.
    pub fn encoded(&self, max_frame_bytes: usize) -> Vec<u8> {
        let text = format!("{}: {}", self.error.reason().as_str(), self.error);
        let text = &text[..text.floor_char_boundary(max_frame_bytes - AROUND_DESCRIPTION_BYTES)];
        let info = Map(&[&Symbol("invalid-field"), &Symbol("container-id")]);
        let (info, mut to) = (self.is_of_container.then_some(info), Vec::new());
        Described(ERROR, List(&[&Symbol(self.condition), &text, &info])).encode(&mut to);
        to
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let condition = match error.reason() {
            Reason::InvalidName
            | Reason::InvalidPattern
            | Reason::InvalidRequest
            | Reason::InvalidSelector
            | Reason::ReservedHeader => INVALID_FIELD,
            Reason::BodyTooLarge | Reason::HeadersTooLarge => "amqp:link:message-size-exceeded",
            Reason::DestinationFull
            | Reason::DiskFull
            | Reason::LimitReached
            | Reason::TransactionTooLarge
            | Reason::Unavailable => RESOURCE_LIMIT_EXCEEDED,
            Reason::NotFound => "amqp:not-found",
            Reason::QueueInUse | Reason::SubscriptionConflict => "amqp:resource-locked",
            // Clients come back after `amqp:connection:forced`, and one that was told to quit must not.
            Reason::Quit => "amqp:not-allowed",
            Reason::Unauthenticated | Reason::PermissionDenied => "amqp:unauthorized-access",
            Reason::Superseded => "amqp:link:stolen",
            Reason::Unsupported => "amqp:not-implemented",
            _ => "amqp:internal-error",
        };
        Self { condition, error, is_of_container: false }
    }
}
