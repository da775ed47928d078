//! The reason codes of MQTT 5, and which of them stands for an error.

use std::borrow::Cow;

use spanmq_api::{Error, Reason};

pub const SUCCESS: u8 = 0;
pub const NO_SUBSCRIPTION: u8 = 0x11;
/// This and all above it are failures.
pub const UNSPECIFIED: u8 = 0x80;
pub const MALFORMED: u8 = 0x81;
pub const PROTOCOL_ERROR: u8 = 0x82;
pub const SERVERS_OWN: u8 = 0x83;
pub const BAD_VERSION: u8 = 0x84;
pub const BAD_CLIENT_ID: u8 = 0x85;
pub const BAD_PASSWORD: u8 = 0x86;
pub const NOT_AUTHORIZED: u8 = 0x87;
pub const UNAVAILABLE: u8 = 0x88;
pub const BUSY: u8 = 0x89;
pub const BAD_METHOD: u8 = 0x8C;
pub const SILENT: u8 = 0x8D;
pub const TAKEN_OVER: u8 = 0x8E;
pub const BAD_FILTER: u8 = 0x8F;
pub const BAD_TOPIC: u8 = 0x90;
pub const UNKNOWN_PACKET_ID: u8 = 0x92;
pub const BAD_ALIAS: u8 = 0x94;
pub const TOO_LARGE: u8 = 0x95;
pub const QUOTA_EXCEEDED: u8 = 0x97;
pub const ADMINISTRATIVE: u8 = 0x98;

/// What a client has sent that ends its connection.
#[derive(Debug)]
pub struct Violation {
    pub code: u8,
    pub why: Cow<'static, str>,
}

impl Violation {
    pub fn new(code: u8, why: impl Into<Cow<'static, str>>) -> Self {
        Self { code, why: why.into() }
    }
}

pub fn malformed(why: &'static str) -> Violation {
    Violation::new(MALFORMED, why)
}

/// For a PUBACK or a PUBREC. The other packets allow these codes too.
pub fn of_publish(error: &Error) -> u8 {
    match error.reason() {
        Reason::PermissionDenied | Reason::Unauthenticated => NOT_AUTHORIZED,
        Reason::InvalidName => BAD_TOPIC,
        Reason::LimitReached | Reason::DestinationFull | Reason::DiskFull => QUOTA_EXCEEDED,
        Reason::BodyTooLarge | Reason::HeadersTooLarge => QUOTA_EXCEEDED,
        _ => SERVERS_OWN,
    }
}

pub fn of_subscribe(error: &Error) -> u8 {
    match error.reason() {
        Reason::InvalidName | Reason::InvalidPattern => BAD_FILTER,
        // There is no memory for it.
        Reason::Unavailable => QUOTA_EXCEEDED,
        _ => of_publish(error),
    }
}

pub fn of_connect(error: &Error) -> u8 {
    match error.reason() {
        Reason::Unauthenticated => BAD_PASSWORD,
        Reason::Unavailable | Reason::Superseded | Reason::StoreLost => UNAVAILABLE,
        _ => of_publish(error),
    }
}

pub fn of_disconnect(error: &Error) -> u8 {
    match error.reason() {
        Reason::Superseded => TAKEN_OVER,
        Reason::Quit => ADMINISTRATIVE,
        Reason::Unavailable if error.message() == spanmq_front::session::SILENT => SILENT,
        Reason::Unavailable | Reason::OutcomeUnknown => BUSY,
        Reason::BodyTooLarge | Reason::HeadersTooLarge => TOO_LARGE,
        _ => of_publish(error),
    }
}

/// The return code of a CONNACK before MQTT 5, if there is one that means the same.
pub fn before_5(code: u8) -> Option<u8> {
    match code {
        SUCCESS => Some(0),
        BAD_VERSION => Some(1),
        BAD_CLIENT_ID => Some(2),
        UNAVAILABLE | QUOTA_EXCEEDED => Some(3),
        BAD_PASSWORD => Some(4),
        NOT_AUTHORIZED => Some(5),
        _ => None,
    }
}
