//! Who may do what, by the plan's access part. It has no IO, and knows nothing of tokens but
//! their keys.

mod account;
mod grants;
mod screen;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use prost::Message;
use spanmq_api::{EVERY_LOCAL_ACCOUNT, internal::v1 as plan, split_site};
use xxhash_rust::xxh3::xxh3_64;

use self::grants::Grant;
pub use self::{
    account::{Account, digest, series_of},
    grants::Grants,
    screen::Screened,
};

#[derive(Debug)]
pub struct Access {
    /// By the names that rules give.
    grants: HashMap<String, Arc<Grant>>,
    /// Those that the manifest has. The accounts of any other get nothing.
    sites: HashSet<String>,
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
        Self {
            limits_stored_bytes: grants.values().any(|it| it.limits.stored_bytes.is_some()),
            grants: grants.into_iter().map(|(account, grant)| (account, grant.into())).collect(),
            sites: sites.iter().filter(|it| !it.is_removed).map(|it| it.name.clone()).collect(),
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
        let (is_at_site, is_local) = (self.sites.contains(site), account.is_local());
        let every = if is_local { EVERY_LOCAL_ACCOUNT } else { "" };
        let names = [account.as_str(), &format!("{}/*", account.namespace()), every];
        let counts = site.is_empty() || is_at_site;
        let given = names.map(|name| self.grants.get(name).filter(|_| counts).cloned());
        let is_administrator = account.as_str() == self.administrator;
        let is_observer = is_at_site && (is_local || name == self.administrator);
        Grants { account, given, is_administrator, is_observer }
    }

    /// Whether an account is one of a site's: it is named so, or is a user that may log in there.
    pub fn is_at(&self, account: &Account, site: &str) -> bool {
        let lists = |user: &Arc<Grant>| user.sites.iter().any(|it| it == site);
        self.sites.contains(site)
            && (account.site() == site || self.grants.get(account.as_str()).is_some_and(lists))
    }
}
