//! Checks tokens and logins against the plan's access part, and remembers the good tokens.

use std::{collections::HashMap, sync::Arc, time::UNIX_EPOCH};

use parking_lot::Mutex;
use ring::digest::SHA256;
use spanmq_api::{
    Error, Reason, bare_password, internal::v1::TokenQuery, limits::MAX_TOKEN_BYTES,
    looks_like_token, token_audience, unavailable,
};
use spanmq_front::{Bearer, Login, Standing};
use spanmq_home::access::{Access, Account, digest};

use super::{
    jwt::{Jwt, Signature, unauthenticated},
    passwords::Passwords,
    refusals::Refusals,
    review::Reviews,
};
use crate::{
    control::OperatorClient,
    status::{NO_PLAN, SharedStatus},
};

const MAX_KNOWN: usize = 16_384;

pub struct Authenticator {
    status: SharedStatus,
    /// The good tokens, by a digest. No token is kept.
    known: Mutex<HashMap<u128, Known>>,
    reviews: Reviews,
    passwords: Passwords,
    pub refusals: Arc<Refusals>,
}

/// A token that has been checked.
#[derive(Clone)]
struct Known {
    account: Account,
    /// In seconds since the Unix epoch.
    expires: f64,
    /// Of the keys that the plan had then.
    keys_hash: u64,
}

fn bearer(account: &Account, expires: f64, max_connections: Option<u64>) -> Bearer {
    let max_connections = max_connections.and_then(|most| most.try_into().ok());
    Bearer { account: account.as_str().into(), expires, max_connections, revocation: None }
}

impl Authenticator {
    pub fn new(status: SharedStatus, operator: OperatorClient) -> Self {
        let (reviews, passwords) = (Reviews::new(operator), Passwords::default());
        Self { status, known: Mutex::default(), reviews, passwords, refusals: Arc::default() }
    }

    /// Revokes each password as soon as a plan no longer has it. It never ends.
    pub async fn follow_plans(self: Arc<Self>) -> String {
        let mut epoch = 0;
        loop {
            let wiring = self.status.plan_where(|it| it.plan().epoch > epoch).await;
            self.passwords.replan(wiring.plan());
            epoch = wiring.plan().epoch;
        }
    }

    /// The same as [`Self::identify`]. The password's form says whether it is a token, since to go
    /// by the name would show which users exist.
    pub async fn log_in(&self, login: &Login) -> Result<Option<Bearer>, Error> {
        let wiring = self.status.plan().ok_or_else(|| unavailable(NO_PLAN))?;
        let Some(access) = wiring.access() else { return Ok(None) };
        let password = bare_password(&login.password);
        if password.is_empty() {
            return Err(unauthenticated(format!(
                "the client has no token and no password: log in as a user of spec.access, or \
                 give a ServiceAccount token for the audience {:?} as the password",
                token_audience(&wiring.plan().network)
            )));
        }
        if looks_like_token(password) {
            return self.identify(Some(password.trim()), Standing::Admitted).await;
        }
        self.passwords.replan(wiring.plan());
        let user = self.passwords.check(&login.user, password, &login.address).await;
        let user =
            user.ok_or_else(|| unauthenticated("the name or the password is wrong".into()))?;
        let grants = access.grants_of(user.account.clone());
        grants.check_admitted()?;
        let bearer = bearer(&user.account, f64::INFINITY, grants.limits().connections);
        Ok(Some(Bearer { revocation: Some(user.revocation.clone()), ..bearer }))
    }

    /// The caller, or `None` in a network that asks for no tokens.
    pub async fn identify(
        &self,
        token: Option<&str>,
        needs: Standing,
    ) -> Result<Option<Bearer>, Error> {
        // A call that is let in with no plan could hold its request back until there is one.
        let wiring = self.status.plan().ok_or_else(|| unavailable(NO_PLAN))?;
        let Some(access) = wiring.access() else { return Ok(None) };
        let network = &wiring.plan().network;
        let token = token.ok_or_else(|| {
            unauthenticated(format!(
                "the call has no token: send `authorization: Bearer` with a ServiceAccount token \
                 for the audience {:?}",
                token_audience(network)
            ))
        })?;
        let known = self.check(token, network, access).await?;
        let grants = access.grants_of(known.account.clone());
        grants.check_admitted()?;
        match needs {
            Standing::Admitted | Standing::Owner => {}
            Standing::Manager => grants.check_manages_any()?,
            Standing::Admin => grants.check_admin()?,
        }
        Ok(Some(bearer(&known.account, known.expires, grants.limits().connections)))
    }

    /// Checks a newer token of the stream that `first` opened.
    pub async fn renew(&self, first: &Bearer, token: &str) -> Result<Bearer, Error> {
        let wiring = self.status.plan();
        let Some((wiring, access)) = wiring.as_ref().and_then(|it| Some((it, it.access()?))) else {
            return Ok(first.clone());
        };
        let renewed = self.check(token, &wiring.plan().network, access).await?;
        let renewed = bearer(&renewed.account, renewed.expires, None);
        let (theirs, ours) = (&renewed.account, &first.account);
        if theirs != ours {
            let message = format!("the token is of {theirs}, and the stream of {ours}");
            return Err(unauthenticated(message));
        }
        Ok(renewed)
    }

    /// Whether a scrape with this token gets the metrics that name queues. That takes the
    /// operator's metrics token, or the token of an account that may list queues anyway.
    pub async fn may_see_queues(&self, token: Option<&str>) -> bool {
        let Some(wiring) = self.status.plan() else { return false };
        let Some(access) = &wiring.plan().access else { return true };
        let Some(token) = token else { return false };
        if ring::digest::digest(&SHA256, token.as_bytes()).as_ref() == access.metrics_token_sha256 {
            return true;
        }
        let Err(error) = self.identify(Some(token), Standing::Admin).await else { return true };
        if error.reason() != Reason::Unavailable {
            let message =
                format!("a scrape's token is not the metrics token or an admin's: {error}");
            self.refusals.record(&Error::new(error.reason(), message), None);
        }
        false
    }

    async fn check(&self, token: &str, network: &str, access: &Access) -> Result<Known, Error> {
        if token.len() > MAX_TOKEN_BYTES {
            let bytes = token.len();
            let message = format!("the token has {bytes} bytes and the limit is {MAX_TOKEN_BYTES}");
            return Err(unauthenticated(message));
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let (digest, keys_hash) = (digest(&[token]), access.keys_hash);
        let is_good = |known: &Known| known.expires > now && known.keys_hash == keys_hash;
        if let Some(known) = self.known.lock().get(&digest).filter(|known| is_good(known)) {
            return Ok(known.clone());
        }
        let jwt = Jwt::read(token, &token_audience(network), now)?;
        match jwt.verify(&access.keys) {
            Signature::Good => {}
            Signature::Bad => return Err(unauthenticated("the token has a bad signature".into())),
            Signature::UnknownKey => {
                let query = TokenQuery { network: network.into(), token: token.into() };
                let verdict = self.reviews.ask(digest, query).await?;
                if Account::of_subject(&verdict.user).as_ref() != Some(&jwt.account) {
                    return Err(unauthenticated(format!(
                        "the token has a signature by an unknown key, and the cluster does not \
                         accept it: {:?}",
                        verdict.problem
                    )));
                }
            }
        }
        let mut known = self.known.lock();
        if known.len() == MAX_KNOWN {
            let mut room = MAX_KNOWN / 2;
            known.retain(|_, it| is_good(it) && room.checked_sub(1).map(|it| room = it).is_some());
        }
        let checked = Known { account: jwt.account, expires: jwt.expires, keys_hash };
        known.insert(digest, checked.clone());
        Ok(checked)
    }
}
