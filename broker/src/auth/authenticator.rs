//! Checks tokens and logins against the plan's access part, and remembers the good tokens.

use std::{collections::HashMap, sync::Arc, time::UNIX_EPOCH};

use parking_lot::Mutex;
use ring::digest::SHA256;
use spanmq_api::{
    Error, Reason, bare_password, internal::v1::TokenQuery, limits::MAX_TOKEN_BYTES,
    looks_like_token, token_audience, unavailable,
};
use spanmq_engine::Wiring;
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

/// Lets an account in, if it has the standing.
fn admit(
    wiring: &Wiring,
    access: &Access,
    account: &Account,
    expires: f64,
    needs: Standing,
) -> Result<Bearer, Error> {
    let site = wiring.my_site();
    if wiring.plan().is_removed(site) {
        let message = format!(
            "site {site} has been taken out of the manifest, and its accounts count no more"
        );
        return Err(Error::new(Reason::PermissionDenied, message));
    }
    let grants = access.grants_of(account.clone());
    // A site's account is told the rule that this very call needs.
    if account.site().is_empty() {
        grants.check_admitted()?;
    }
    match needs {
        Standing::Admitted => grants.check_admitted()?,
        Standing::Owner => grants.check_admitted().or_else(|_| grants.check_admin())?,
        Standing::Manager => grants.check_manages_any()?,
        Standing::Observer => grants.check_observes()?,
        Standing::Admin => grants.check_admin()?,
    }
    Ok(bearer(account, expires, grants.limits().connections))
}

/// It is the same for every name, and so does not show which users exist.
fn wrong_login(site: &str) -> Error {
    let wrong = "the name or the password is wrong";
    unauthenticated(match site {
        "" => wrong.into(),
        _ => format!("{wrong}, or the user's rule does not have {site} in its `sites`"),
    })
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
        let site = wiring.my_site();
        let user = user.filter(|it| site.is_empty() || access.is_at(&it.account, site));
        let user = user.ok_or_else(|| wrong_login(site))?;
        let bearer = admit(&wiring, access, &user.account, f64::INFINITY, Standing::Admitted)?;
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
        let known = self.check(token, &wiring, access).await?;
        admit(&wiring, access, &known.account, known.expires, needs).map(Some)
    }

    /// The same for a client on a joined machine's loopback.
    pub fn identify_local(&self, needs: Standing) -> Result<Option<Bearer>, Error> {
        let wiring = self.status.plan().ok_or_else(|| unavailable(NO_PLAN))?;
        let Some(access) = wiring.access() else { return Ok(None) };
        let account = Account::local(wiring.my_site())
            .ok_or_else(|| unauthenticated("only a site has a local account".into()))?;
        admit(&wiring, access, &account, f64::INFINITY, needs).map(Some)
    }

    /// Whether a caller may see the names of every site's queues.
    pub fn is_admin(&self, caller: Option<&Bearer>) -> bool {
        let Some(wiring) = self.status.plan() else { return false };
        let account = caller.and_then(|it| Account::new(&it.account));
        wiring
            .access()
            .is_none_or(|access| account.is_some_and(|it| access.grants_of(it).is_admin()))
    }

    /// Checks a newer token of the stream that `first` opened.
    pub async fn renew(&self, first: &Bearer, token: &str) -> Result<Bearer, Error> {
        // A local client's tokens are ignored.
        let is_local = Account::new(&first.account).is_some_and(|it| it.is_local());
        let wiring = self.status.plan().filter(|_| !is_local);
        let Some((wiring, access)) = wiring.as_ref().and_then(|it| Some((it, it.access()?))) else {
            return Ok(first.clone());
        };
        let renewed = self.check(token, wiring, access).await?;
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

    async fn check(&self, token: &str, wiring: &Wiring, access: &Access) -> Result<Known, Error> {
        let network = &wiring.plan().network;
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
        let account = jwt.account.at(wiring.my_site());
        // It would have what a rule gives to the machines.
        if account.is_local() {
            return Err(unauthenticated(format!("the token is of {account}, which is reserved")));
        }
        let mut known = self.known.lock();
        if known.len() == MAX_KNOWN {
            let mut room = MAX_KNOWN / 2;
            known.retain(|_, it| is_good(it) && room.checked_sub(1).map(|it| room = it).is_some());
        }
        let checked = Known { account, expires: jwt.expires, keys_hash };
        known.insert(digest, checked.clone());
        Ok(checked)
    }
}
