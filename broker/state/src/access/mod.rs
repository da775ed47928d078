//! Who may do what, by the plan's access part. It has no IO, and knows nothing of tokens but
//! their keys.

mod account;
mod grants;
mod screen;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::HashMap;
use prost::Message;
use spanmq_api::{Destination, EVERY_LOCAL_ACCOUNT, Pattern, internal::v1 as plan, split_site};
use xxhash_rust::xxh3::xxh3_64;

use self::grants::{Grant, claim_in};
pub use self::{
    account::{Account, digest, series_made_by, series_of},
    grants::{Grants, denied},
    screen::Screened,
};

#[derive(Debug)]
pub struct Access {
    /// By the names that rules give.
    grants: HashMap<String, Arc<Grant>>,
    /// Those that the manifest has, each with the grants of all its accounts. The accounts of any
    /// other site get nothing.
    sites: HashMap<String, Vec<Arc<Grant>>>,
    administrator: String,
    /// Some rule does.
    limits_stored_bytes: bool,
    pub keys: Vec<plan::TokenKey>,
    /// Changes when the keys do.
    pub keys_hash: u64,
}

impl Access {
    /// A pattern that does not parse grants nothing.
    pub fn new(planned: &plan::Access, sites: &[plan::PlannedSite]) -> Self {
        let mut grants = HashMap::<String, Grant>::default();
        for rule in &planned.grants {
            let grant = grants.entry(rule.service_account.clone()).or_default();
            grant.publish.extend(rule.publish.iter().filter_map(|it| it.parse().ok()));
            grant.consume.extend(rule.consume.iter().filter_map(|it| it.parse().ok()));
            grant.manage.extend(rule.manage.iter().filter_map(|it| it.parse().ok()));
            grant.admin |= rule.admin;
            grant.sites.extend_from_slice(&rule.sites);
            grant.limits = rule.limits.unwrap_or(grant.limits);
        }
        let keys: Vec<_> = planned.keys.iter().flat_map(Message::encode_to_vec).collect();
        let grants: HashMap<_, Arc<Grant>> =
            grants.into_iter().map(|(account, grant)| (account, grant.into())).collect();
        let every = Vec::from_iter(grants.get(EVERY_LOCAL_ACCOUNT).cloned());
        let sites = sites.iter().filter(|it| !it.is_removed);
        let mut sites: HashMap<_, _> = sites.map(|it| (it.name.clone(), every.clone())).collect();
        for (name, grant) in &grants {
            for site in grant.sites.iter().map(String::as_str).chain([split_site(name).0]) {
                sites.get_mut(site).into_iter().for_each(|all| all.push(grant.clone()));
            }
        }
        Self {
            limits_stored_bytes: grants.values().any(|it| it.limits.stored_bytes.is_some()),
            grants,
            sites,
            administrator: planned.administrator.clone(),
            keys: planned.keys.clone(),
            keys_hash: xxh3_64(&keys),
        }
    }

    pub fn stored_bytes_limit(&self, account: &str) -> Option<u64> {
        let account = self.limits_stored_bytes.then(|| Account::new(account))??;
        self.grants_of(account).limits().stored_bytes
    }

    pub fn grants_of(&self, account: Account) -> Grants {
        let (site, name) = split_site(account.as_str());
        let (is_at_site, is_local) = (self.sites.contains_key(site), account.is_local());
        let every = if is_local { EVERY_LOCAL_ACCOUNT } else { "" };
        let names = [account.as_str(), &format!("{}/*", account.namespace()), every];
        let counts = site.is_empty() || is_at_site;
        let given = names.map(|name| self.grants.get(name).filter(|_| counts).cloned());
        let is_administrator = account.as_str() == self.administrator;
        let is_observer = is_at_site && (is_local || name == self.administrator);
        Grants { account, given, is_administrator, is_observer }
    }

    fn any_at(&self, site: &str, allows: impl Fn(&Grant) -> bool) -> bool {
        self.sites.get(site).is_some_and(|all| all.iter().any(|grant| allows(grant)))
    }

    /// Whether some account of a site may publish there.
    pub fn lets_site_publish(&self, site: &str, to: &Destination) -> bool {
        match to.reply_address() {
            Some(_) => to.is_private() && self.any_at(site, Grant::gives_anything),
            None => self.any_at(site, |grant| grant.publish.iter().any(|it| it.matches(to))),
        }
    }

    /// The same for consuming. It does not tell whose a reply address or a client's ID is.
    pub fn lets_site_consume(&self, site: &str, from: &Pattern) -> bool {
        match from.reply_address().is_some() || claim_in(from).is_some() {
            true => self.any_at(site, Grant::gives_anything),
            false => self.any_at(site, |grant| grant.consume.iter().any(|it| it.covers(from))),
        }
    }

    /// Whether an account is one of a site's: it is named so, or is a user that may log in there.
    pub fn is_at(&self, account: &Account, site: &str) -> bool {
        let lists = |user: &Arc<Grant>| user.sites.iter().any(|it| it == site);
        self.sites.contains_key(site)
            && (account.site() == site || self.grants.get(account.as_str()).is_some_and(lists))
    }
}
