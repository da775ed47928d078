//! Checks a CONNECT, and makes the terms of a session of it.

use spanmq_api::{Error, v1::SessionTerms};
use spanmq_front::jms::ids::uuid_text;

use crate::{
    codec::{Connect, Version, Violation, Will, codes},
    convert, names, session,
};

/// What a CONNECT asks for, until it is answered.
pub struct Greeting {
    pub starts_anew: bool,
    pub is_id_assigned: bool,
    pub is_present: bool,
    /// When to stop waiting for the session's home, once that has been asked.
    pub late_at_ms: Option<u64>,
}

/// The highest number means never.
pub fn expiry_ms(seconds: u32) -> u64 {
    if seconds == u32::MAX { u64::MAX } else { u64::from(seconds) * 1000 }
}

/// Gives the client an ID if it has none.
pub fn check(connect: &mut Connect, version: Version) -> Result<Greeting, Violation> {
    if connect.properties.has_method {
        let why = "it names a method of authentication, and here there are only passwords";
        return Err(Violation::new(codes::BAD_METHOD, why));
    }
    let is_id_assigned = connect.client_id.is_empty();
    if is_id_assigned
        && (version == Version::V3_1 || version == Version::V3_1_1 && !connect.starts_anew)
    {
        return Err(Violation::new(codes::BAD_CLIENT_ID, "its client ID is empty"));
    } else if is_id_assigned {
        connect.client_id = format!("auto-{}", uuid_text(fastrand::u128(..)));
    }
    session::queue_of(&connect.client_id)
        .map_err(|it| Violation::new(codes::BAD_CLIENT_ID, it.message().to_owned()))?;
    Ok(Greeting {
        starts_anew: connect.starts_anew,
        is_id_assigned,
        is_present: false,
        late_at_ms: None,
    })
}

pub fn terms(connect: &mut Connect, version: Version) -> Result<SessionTerms, Error> {
    let seconds = match version {
        Version::V5 => connect.properties.session_expiry.unwrap_or(0),
        _ if connect.starts_anew => 0,
        _ => u32::MAX,
    };
    let delay =
        connect.will.as_ref().and_then(|it| it.properties.as_ref()).map_or(0, |it| it.will_delay);
    let message = |will: Will| {
        let to = names::destination(&will.topic)?;
        convert::message(will, &to, 0, false).map(Box::new)
    };
    let will = connect.will.take().map(message).transpose()?;
    Ok(SessionTerms { expiry_ms: expiry_ms(seconds), will, will_delay_ms: u64::from(delay) * 1000 })
}
