//! Finds whose a call is, by its token, and turns away an account that has no business here.

mod jwt;
mod review;

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{SystemTime, UNIX_EPOCH},
};

use spanmq_api::{
    Error, Reason, internal::v1::TokenQuery, limits::MAX_TOKEN_BYTES, token_audience,
};
use tonic::codegen::http::{HeaderMap, header::AUTHORIZATION};

use self::{
    jwt::{Jwt, Signature},
    review::Reviews,
};
use crate::{
    access::{Access, Account, digest},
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

struct Known {
    account: Account,
    expires: f64,
    /// Of the keys that the plan had then.
    keys_hash: u64,
}

fn unauthenticated(message: String) -> Error {
    Error::new(Reason::Unauthenticated, message)
}

/// The caller's account, or `None` in a network that asks for no tokens.
pub async fn identify(
    handle: &Handle,
    headers: &HeaderMap,
    is_admin_call: bool,
) -> Result<Option<Account>, Error> {
    // A call that is let in with no plan could hold its request back until there is one.
    let wiring = handle.status.borrow().offered.clone().ok_or_else(|| unavailable(NO_PLAN))?;
    let Some(access) = wiring.access() else { return Ok(None) };
    let network = &wiring.plan().network;
    let token = bearer(headers, network)?;
    let grants =
        access.grants_of(handle.tokens.check(token, network, access, &handle.operator).await?);
    grants.check_admitted()?;
    if is_admin_call {
        grants.check_admin()?;
    }
    Ok(Some(grants.account))
}

fn bearer<'a>(headers: &'a HeaderMap, network: &str) -> Result<&'a str, Error> {
    let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((_, token)) if token.len() > MAX_TOKEN_BYTES => Err(unauthenticated(format!(
            "the token has {} bytes and the limit is {MAX_TOKEN_BYTES}",
            token.len()
        ))),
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
    ) -> Result<Account, Error> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let (digest, keys_hash) = (digest(&[token]), access.keys_hash);
        let is_good = |known: &Known| known.expires > now && known.keys_hash == keys_hash;
        if let Some(known) = lock(&self.known).get(&digest).filter(|known| is_good(known)) {
            return Ok(known.account.clone());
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
        known.insert(
            digest,
            Known { account: jwt.account.clone(), expires: jwt.expires, keys_hash },
        );
        Ok(jwt.account)
    }
}
