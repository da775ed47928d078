//! The names of accounts, which are ServiceAccounts and users, and what they log in with.

use std::{borrow::Cow, num::NonZeroU32};

use crate::internal::v1::Access;

/// No ServiceAccount's name has a colon, so a user cannot pass for one.
const USER_PREFIX: &str = "user:";
/// Starts the stored names of a site's accounts. Without it, `a/b/c/d` could be the name `c/d` of
/// the first cluster's `a/b`, or the name `d` of site `a`'s `b/c`.
const SITE_PREFIX: &str = "site:";
/// After `SITE/`, the account of the clients on a joined machine's loopback.
pub const LOCAL_ACCOUNT: &str = "local/default";
/// In a rule: the local account of every site.
pub const EVERY_LOCAL_ACCOUNT: &str = "*/local/default";
pub const MAX_USER_NAME_BYTES: usize = 128;
/// Of PBKDF2, for a new hash. A plan has each hash's own count.
pub const PASSWORD_ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

/// For the network with this `NAMESPACE/NAME`.
pub fn token_audience(network: &str) -> String {
    format!("spanmq.io/{network}")
}

fn fits(part: &str, limit: usize, inner: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    (part.len() <= limit && part.starts_with(is_edge) && part.ends_with(is_edge))
        && part.chars().all(|c| is_edge(c) || inner.contains(c))
}

/// Whether this is `NAMESPACE/NAME`, in the characters and lengths that Kubernetes allows.
pub fn is_service_account(text: &str) -> bool {
    text.split_once('/').is_some_and(|(space, name)| fits(space, 63, "-") && fits(name, 253, "-."))
}

pub fn is_site_name(text: &str) -> bool {
    fits(text, 63, "-")
}

/// The site of an account or of a rule's name, and the rest. Only three parts have a site.
pub fn split_site(account: &str) -> (&str, &str) {
    account.split_once('/').filter(|(_, rest)| rest.contains('/')).unwrap_or(("", account))
}

fn is_site_account(text: &str) -> bool {
    text.split_once('/').is_some_and(|(site, rest)| is_site_name(site) && is_service_account(rest))
}

/// Whether a rule's `user` may be this.
pub fn is_user_name(name: &str) -> bool {
    (name.len() <= MAX_USER_NAME_BYTES && name.starts_with(|c: char| c.is_ascii_alphanumeric()))
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._@".contains(c))
}

/// The account of the user with this name.
pub fn user_account(name: &str) -> String {
    format!("{USER_PREFIX}{name}")
}

/// Whether this is `NAMESPACE/NAME`, `SITE/NAMESPACE/NAME` or `user:NAME`.
pub fn is_account(text: &str) -> bool {
    let is_other = || is_service_account(text) || is_site_account(text);
    text.strip_prefix(USER_PREFIX).map_or_else(is_other, is_user_name)
}

/// An account as it starts the names that it owns, which are stored as `OWNER/NAME`.
pub fn as_owner(account: &str) -> Cow<'_, str> {
    match split_site(account) {
        ("", _) => account.into(),
        _ => format!("{SITE_PREFIX}{account}").into(),
    }
}

/// The account that owns a stored name, and what it calls that.
pub fn split_owner(stored: &str) -> Option<(&str, &str)> {
    let (text, parts) = match stored.strip_prefix(SITE_PREFIX) {
        Some(rest) => (rest, 3),
        None => (stored, if stored.starts_with(USER_PREFIX) { 1 } else { 2 }),
    };
    let (end, _) = text.match_indices('/').nth(parts - 1)?;
    is_account(&text[..end]).then(|| (&text[..end], &text[end + 1..]))
}

/// What its owner calls a durable subscription.
pub fn without_owner(durable: &str) -> &str {
    split_owner(durable).map_or(durable, |(_, name)| name)
}

/// A password without what a file adds to it: a byte order mark, and line ends at its end. That
/// goes for a Secret, and for a client that has read the same file.
pub fn bare_password(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])
}

/// Whether a password has the form of a JWT: three parts, of which the first is JSON in Base64.
pub fn looks_like_token(password: &str) -> bool {
    password.trim_start().starts_with("eyJ") && password.matches('.').count() == 2
}

impl Access {
    /// A site's copy: the hashes of the users that may log in there, and neither the first
    /// cluster's token keys nor its token for metrics.
    pub fn for_site(&self, site: &str) -> Self {
        let users = self.grants.iter().filter(|grant| grant.sites.iter().any(|it| it == site));
        let hashes = users.filter_map(|it| self.passwords.get_key_value(&it.service_account));
        Self {
            grants: self.grants.clone(),
            administrator: self.administrator.clone(),
            passwords: hashes.map(|(user, hash)| (user.clone(), hash.clone())).collect(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_never_a_service_account() {
        for name in ["billing", "Billing_2", "a.b@example.com"] {
            assert!(is_account(&user_account(name)) && !is_service_account(&user_account(name)));
        }
        for name in ["", "shop/web", "shop/*", "a:b", "a b", "-a", "é", &"a".repeat(129)] {
            assert!(!is_account(&user_account(name)), "{name}");
        }
    }

    #[test]
    fn a_durable_name_loses_its_owner_and_no_more() {
        for (stored, name) in [
            ("shop/web/a/b", "a/b"),
            ("user:billing/a/b", "a/b"),
            ("user:billing/a", "a"),
            ("shop/a", "shop/a"),
            ("user:billing", "user:billing"),
        ] {
            assert_eq!(without_owner(stored), name);
        }
    }

    #[test]
    fn a_stored_name_has_one_owner_whatever_a_site_is_called() {
        for (account, name) in [
            ("us/shop", "checkout/x"),
            ("us/shop/checkout", "x"),
            ("user/shop/checkout", "x"),
            ("user:shop", "checkout/x"),
            ("site/us", "shop/checkout/x"),
            ("site/us/shop", "checkout/x"),
        ] {
            let stored = format!("{}/{name}", as_owner(account));
            assert_eq!(split_owner(&stored), Some((account, name)));
        }
        for text in ["a/b/c/d", "*/local/default", "/a/b", "a.b/c/d", "site:a/b/c", "user:a/b/c"] {
            assert!(!is_account(text), "{text}");
        }
    }
}
