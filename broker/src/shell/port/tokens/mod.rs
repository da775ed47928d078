//! Finds whose a call is, by its token, and turns away an account that has no business here.

mod jwt;
mod review;
mod term;

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{SystemTime, UNIX_EPOCH},
};

use ring::digest::SHA256;
use spanmq_api::{
    Error, Reason, internal::v1::TokenQuery, limits::MAX_TOKEN_BYTES, token_audience,
};
use spanmq_home::access::{Access, Account, digest};
use tonic::codegen::http::{HeaderMap, header::AUTHORIZATION};

pub use self::term::{EXPIRED, GRACE, Term};
use self::{
    jwt::{Jwt, Signature},
    review::Reviews,
};
use crate::{
    lock::lock,
    shell::{
        control::OperatorLine,
        handle::{Handle, NO_PLAN, unavailable},
    },
};

const MAX_KNOWN: usize = 16_384;

#[derive(Default)]
pub struct Tokens {
    /// The good ones, by a digest. No token is kept.
    known: Mutex<HashMap<u128, Known>>,
    reviews: Reviews,
}

/// Whose a call is, and until when.
#[derive(Clone)]
pub struct Bearer {
    pub account: Account,
    /// In seconds since the Unix epoch.
    expires: f64,
}

struct Known {
    bearer: Bearer,
    /// Of the keys that the plan had then.
    keys_hash: u64,
}

fn unauthenticated(message: String) -> Error {
    Error::new(Reason::Unauthenticated, message)
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The caller, or `None` in a network that asks for no tokens.
pub async fn identify(
    handle: &Handle,
    headers: &HeaderMap,
    is_admin_call: bool,
) -> Result<Option<Bearer>, Error> {
    // A call that is let in with no plan could hold its request back until there is one.
    let wiring = handle.status.borrow().offered.clone().ok_or_else(|| unavailable(NO_PLAN))?;
    let Some(access) = wiring.access() else { return Ok(None) };
    let network = &wiring.plan().network;
    let token = token_in(headers, network)?;
    let bearer = handle.tokens.check(token, network, access, &handle.operator).await?;
    let grants = access.grants_of(bearer.account.clone());
    grants.check_admitted()?;
    if is_admin_call {
        grants.check_admin()?;
    }
    Ok(Some(bearer))
}

/// Whether a scrape with these headers gets the metrics that name queues. That takes the
/// operator's metrics token, or the token of an account that may list queues anyway.
pub async fn may_see_queues(handle: &Handle, headers: &HeaderMap) -> bool {
    let Some(wiring) = handle.status.borrow().offered.clone() else { return false };
    let Some(access) = &wiring.plan().access else { return true };
    let Ok(token) = token_in(headers, &wiring.plan().network) else { return false };
    if ring::digest::digest(&SHA256, token.as_bytes()).as_ref() == access.metrics_token_sha256 {
        return true;
    }
    let Err(error) = identify(handle, headers, true).await else { return true };
    if error.reason() != Reason::Unavailable {
        let message = format!("a scrape's token is not the metrics token or an admin's: {error}");
        handle.refusals.record(&Error::new(error.reason(), message), None);
    }
    false
}

fn token_in<'a>(headers: &'a HeaderMap, network: &str) -> Result<&'a str, Error> {
    let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(unauthenticated(format!(
            "the call has no token: send `authorization: Bearer` with a ServiceAccount token \
             for the audience {:?}",
            token_audience(network)
        ))),
    }
}

impl Tokens {
    async fn check(
        &self,
        token: &str,
        network: &str,
        access: &Access,
        operator: &OperatorLine,
    ) -> Result<Bearer, Error> {
        if token.len() > MAX_TOKEN_BYTES {
            let bytes = token.len();
            let message = format!("the token has {bytes} bytes and the limit is {MAX_TOKEN_BYTES}");
            return Err(unauthenticated(message));
        }
        let now = now();
        let (digest, keys_hash) = (digest(&[token]), access.keys_hash);
        let is_good = |known: &Known| known.bearer.expires > now && known.keys_hash == keys_hash;
        if let Some(known) = lock(&self.known).get(&digest).filter(|known| is_good(known)) {
            return Ok(known.bearer.clone());
        }
        let jwt = Jwt::read(token, &token_audience(network), now)?;
        match jwt.verify(&access.keys) {
            Signature::Good => {}
            Signature::Bad => return Err(unauthenticated("the token has a bad signature".into())),
            Signature::UnknownKey => {
                let query = TokenQuery { network: network.into(), token: token.into() };
                let verdict = self.reviews.ask(operator, digest, query).await?;
                if Account::of_subject(&verdict.user).as_ref() != Some(&jwt.account) {
                    return Err(unauthenticated(format!(
                        "the token has a signature by an unknown key, and the cluster does not \
                         accept it: {:?}",
                        verdict.problem
                    )));
                }
            }
        }
        let mut known = lock(&self.known);
        if known.len() == MAX_KNOWN {
            let mut room = MAX_KNOWN / 2;
            known.retain(|_, it| is_good(it) && room.checked_sub(1).map(|it| room = it).is_some());
        }
        let bearer = Bearer { account: jwt.account, expires: jwt.expires };
        known.insert(digest, Known { bearer: bearer.clone(), keys_hash });
        Ok(bearer)
    }
}
