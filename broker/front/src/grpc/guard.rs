//! What every gRPC call passes before any of it is read: the limits, and the check of its token.

use std::sync::atomic::Ordering::Relaxed;

use spanmq_api::{
    Error, Reason,
    budget::{Holder, Reservation},
    limits::{ALTERNATIVES_HEADER, MAX_STREAMS},
    unavailable,
};
use tonic::codegen::http::{HeaderMap, header::AUTHORIZATION, request::Parts};

use super::{
    deadline,
    schema::{Kind, Method},
};
use crate::{
    backend::{Caller, STREAM_BYTES, Standing},
    port::{Accounts, ConnectionInfo, Port, quota::Share},
};

/// On one connection. Each may have an answer of megabytes for a few bytes of request.
const MAX_ADMIN_CALLS: usize = 100;
/// On one connection. Strangers may make them.
const MAX_HEALTH_CALLS: usize = 8;

/// What a call counts toward, for as long as it lives.
pub struct Permit {
    _shares: [Option<Share>; 2],
    _memory: Option<Reservation>,
}

/// The token of an `authorization: Bearer` header.
pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Lets a call in, or says why not.
pub async fn admit(
    (port, accounts): (&Port, &Accounts),
    connection: &ConnectionInfo,
    method: &Method,
    head: &Parts,
) -> Result<(Caller, Permit), Error> {
    let admitted = check((port, accounts), connection, method, head).await;
    admitted.inspect_err(|error| port.note_refusal(error, &connection.address))
}

async fn check(
    (port, accounts): (&Port, &Accounts),
    connection: &ConnectionInfo,
    method: &Method,
    head: &Parts,
) -> Result<(Caller, Permit), Error> {
    if let Some(refusal) = connection.refusal.get() {
        return Err(refusal.clone());
    }
    let stream = connection.streams.take(1, MAX_STREAMS as usize).ok_or_else(|| {
        let message = format!("this connection has its limit of {MAX_STREAMS} streams");
        Error::new(Reason::LimitReached, message)
    })?;
    let too_many =
        |most, what| unavailable(format!("this connection has its limit of {most} {what}"));
    if method.kind == Kind::Health {
        let call = connection.health_calls.take(1, MAX_HEALTH_CALLS);
        let call = call.ok_or_else(|| too_many(MAX_HEALTH_CALLS, "health checks"))?;
        return Ok((
            Caller::default(),
            Permit { _shares: [stream, call].map(Some), _memory: None },
        ));
    }
    let admin_call = (method.needs != Standing::Admitted).then(|| {
        let call = connection.admin_calls.take(1, MAX_ADMIN_CALLS);
        call.ok_or_else(|| too_many(MAX_ADMIN_CALLS, "Admin calls whose answers it has not read"))
    });
    let (_shares, deadline) =
        ([Some(stream), admin_call.transpose()?], deadline::of(&head.headers));
    let is_local = connection.is_local.load(Relaxed);
    let bearer = match is_local {
        true => port.backend.identify_local(method.needs)?,
        false => port.backend.identify(bearer_token(&head.headers), method.needs).await?,
    };
    // However full it is, what is held can be settled, and an administrator can look.
    let is_vital = method.settles || method.needs != Standing::Admitted;
    match connection.seat.admit(1, 0) {
        Err(error) if method.needs == Standing::Admitted => {
            connection.is_turned_away.store(true, Relaxed);
            return Err(error);
        }
        _ => bearer.iter().try_for_each(|bearer| accounts.count(connection, bearer))?,
    }
    let memory = match port.budget.admit(Holder::Clients, STREAM_BYTES, "another stream or call") {
        Err(_) if is_vital => port.budget.admit(Holder::Requests, STREAM_BYTES, "another call")?,
        admitted => admitted?,
    };
    let caller = Caller {
        address: connection.address.clone(),
        deadline,
        bearer,
        dialled: head.uri.authority().cloned(),
        has_alternatives: head.headers.contains_key(ALTERNATIVES_HEADER),
        hang_up: connection.hang_up.clone(),
        is_local,
    };
    Ok((caller, Permit { _shares, _memory: Some(memory) }))
}
