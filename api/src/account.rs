//! The names of accounts, which are ServiceAccounts and users, and what they log in with.

use std::num::NonZeroU32;

/// No ServiceAccount's name has a colon, so a user cannot pass for one.
const USER_PREFIX: &str = "user:";
pub const MAX_USER_NAME_BYTES: usize = 128;
/// Of PBKDF2, for a new hash. A plan has each hash's own count.
pub const PASSWORD_ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

/// For the network with this `NAMESPACE/NAME`.
pub fn token_audience(network: &str) -> String {
    format!("spanmq.io/{network}")
}

/// Whether this is `NAMESPACE/NAME`, in the characters and lengths that Kubernetes allows.
pub fn is_service_account(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let fits = |part: &str, limit: usize, inner: &str| {
        (part.len() <= limit && part.starts_with(is_edge) && part.ends_with(is_edge))
            && part.chars().all(|c| is_edge(c) || inner.contains(c))
    };
    text.split_once('/').is_some_and(|(space, name)| fits(space, 63, "-") && fits(name, 253, "-."))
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

/// Whether this is `NAMESPACE/NAME` or `user:NAME`.
pub fn is_account(text: &str) -> bool {
    text.strip_prefix(USER_PREFIX).map_or_else(|| is_service_account(text), is_user_name)
}

/// What its owner calls a durable subscription that is stored as `ACCOUNT/NAME`.
pub fn without_owner(durable: &str) -> &str {
    let mut ends = durable.match_indices('/').take(2).map(|(at, _)| at);
    ends.find(|at| is_account(&durable[..*at])).map_or(durable, |at| &durable[at + 1..])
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
}
