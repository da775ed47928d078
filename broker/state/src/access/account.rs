//! A ServiceAccount or a user, and the names that belong to it.

use std::{fmt, sync::Arc};

use ring::digest::{Context, SHA256};
use spanmq_api::{Destination, LOCAL_ACCOUNT, is_account, split_site};

/// `NAMESPACE/NAME`, `SITE/NAMESPACE/NAME` or `user:NAME`. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account(Arc<str>);

impl Account {
    pub fn new(text: &str) -> Option<Self> {
        is_account(text).then(|| Self(text.into()))
    }

    /// From a token's subject, or the user name of a review.
    pub fn of_subject(subject: &str) -> Option<Self> {
        let (namespace, name) = subject.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        Self::new(&format!("{namespace}/{name}")).filter(|it| it.site().is_empty())
    }

    /// The account of the clients on a site's loopback. The first cluster has none.
    pub fn local(site: &str) -> Option<Self> {
        Self::new(&format!("{site}/{LOCAL_ACCOUNT}"))
    }

    /// What the network calls this ServiceAccount of a site's cluster.
    pub fn at(&self, site: &str) -> Self {
        if site.is_empty() { self.clone() } else { Self(format!("{site}/{self}").into()) }
    }

    /// Empty for a user, and in the first cluster.
    pub fn site(&self) -> &str {
        split_site(&self.0).0
    }

    pub fn is_local(&self) -> bool {
        !self.site().is_empty() && split_site(&self.0).1 == LOCAL_ACCOUNT
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// With its site, if it has one. A user is alone in one of its own name, which no rule can be for.
    pub fn namespace(&self) -> &str {
        self.0.rsplit_once('/').map_or(&self.0, |(namespace, _)| namespace)
    }

    /// 32 hex digits that stand for this account's `name`.
    pub fn seal(&self, name: &str) -> String {
        format!("{:032x}", digest(&[self.as_str(), name]))
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A hash in which a client cannot make its ID collide with another's, as it could in the fast one
/// that homes know IDs by. Only the last part may have a zero byte.
pub fn digest(parts: &[&str]) -> u128 {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0]);
    }
    u128::from_be_bytes(hash.finish().as_ref().first_chunk().copied().unwrap_or_default())
}

/// The number by which homes know a series. With a fast hash, a client could choose a destination
/// whose series is another's, and that one's messages would then pass for resends.
pub fn series_of(destination: &Destination, kind: &str, source: &str) -> u64 {
    (digest(&[destination.as_str(), kind, source]) >> 64) as u64
}

/// A series that a broker at a site makes up. Given the seed, a home can tell that it is that
/// broker's own.
pub fn series_made_by(broker: u32, seed: u64) -> u64 {
    (digest(&["made", &format!("{broker}/{seed:x}")]) >> 64) as u64
}
