//! Checks the will that a session's consumer leaves with its home, which publishes it unchecked.

use spanmq_api::{
    Destination, Error,
    checks::invalid,
    packed,
    v1::{Message, Properties, SessionTerms},
};

use crate::{context::Context, io::ClientId};

pub fn check(cx: &Context, stream: ClientId, terms: Option<&SessionTerms>) -> Result<(), Error> {
    let Some(will) = terms.and_then(|terms| terms.will.as_deref()) else { return Ok(()) };
    let (to, reply_to) = check_form(will, cx.wiring().policy().max_body_bytes)?;
    let Some(grants) = cx.grants.of(stream)? else { return Ok(()) };
    grants.check_publish(&to)?;
    // A responder would publish there with its own grants.
    reply_to.map_or(Ok(()), |it| grants.check_publish(&it))
}

/// Returns its destination, and its `reply_to`.
pub fn check_form(
    will: &Message,
    max_body_bytes: usize,
) -> Result<(Destination, Option<Destination>), Error> {
    let to = Destination::for_publishing(&will.destination)?;
    let properties = Properties { headers: will.headers.clone(), options: will.options.clone() };
    packed::check_properties(&properties)?;
    packed::check_body(will.body.len(), max_body_bytes)?;
    let options = properties.options.unwrap_or_default();
    if will.transient || options.delay.is_some() || !options.idempotency_key.is_empty() {
        return Err(invalid("a will is persistent, and has no delay or idempotency key"));
    }
    Ok((to, (!options.reply_to.is_empty()).then(|| options.reply_to.parse()).transpose()?))
}
