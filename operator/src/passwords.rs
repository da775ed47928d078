//! Reads the Secrets that hold a network's passwords. The operator may not watch Secrets, so it
//! reads them by name, again and again.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::api::DynamicObject;
use spanmq_api::internal::v1::Access;
use spanmq_control::{
    manifest::{AccessPolicy, printable},
    passwords::{PasswordHashes, Reading},
};
use tracing::warn;

use crate::{
    api::{Kind, if_found},
    owner::Owner,
    status::Cause,
};

const READ_EVERY: Duration = Duration::from_secs(10);
/// Bounds the load on the API server, and how long hashing holds up a pass.
const USERS_PER_PASS: usize = 64;
const MAX_NAMED_USERS: usize = 5;

#[derive(Default)]
pub struct PasswordReader {
    pub hashes: PasswordHashes,
    /// When the next Secrets are to be read. `None` for a network with no users.
    pub due: Option<Instant>,
    /// The place among the users of the one whose turn is next.
    turn: usize,
}

impl PasswordReader {
    /// Reads the Secrets of new users at once, and of the others when they are due.
    pub async fn read(&mut self, owner: &Owner, policy: &AccessPolicy, saved: Option<&Access>) {
        self.hashes.follow(policy, saved);
        let mut users = Vec::from_iter(self.hashes.unread().take(USERS_PER_PASS).cloned());
        let is_due = self.due.is_none_or(|due| due <= Instant::now());
        if is_due && users.is_empty() {
            users.extend(policy.users.keys().skip(self.turn).take(USERS_PER_PASS).cloned());
            self.turn =
                Some(self.turn + users.len()).filter(|it| *it < policy.users.len()).unwrap_or(0);
        }
        let mut by_secret = BTreeMap::<_, Vec<_>>::new();
        for (user, secret) in users.iter().filter_map(|it| policy.users.get_key_value(it)) {
            by_secret.entry(&secret.name).or_default().push((user, &secret.key));
        }
        for (name, users) in by_secret {
            let secret = if_found(owner.api(Kind::Secret).get(name).await);
            let secret = secret.map_err(|error| printable(&error.to_string()));
            if let Err(why) = &secret {
                warn!(network = owner.id(), "cannot read the passwords in Secret {name}: {why}");
            }
            for (user, key) in users {
                self.hashes.update(user, reading(&secret, key)).await;
            }
        }
        self.due = match self.hashes.unread().next() {
            _ if policy.users.is_empty() => None,
            Some(_) => Some(Instant::now()),
            None if is_due => Some(Instant::now() + READ_EVERY),
            None => self.due,
        };
    }

    /// For the network's status, if some users cannot log in.
    pub fn shortfall(&self) -> Option<Cause> {
        let mut problems = self.hashes.problems();
        let mut named = Vec::from_iter(problems.by_ref().take(MAX_NAMED_USERS));
        named
            .extend(Some(problems.count()).filter(|it| *it > 0).map(|it| format!("and {it} more")));
        (!named.is_empty()).then(|| Cause("PasswordUnusable", named.join("; ")))
    }
}

fn reading(secret: &Result<Option<DynamicObject>, String>, key: &str) -> Reading {
    match secret {
        Ok(Some(secret)) => (secret.data["data"][key].as_str())
            .and_then(|value| STANDARD.decode(value).ok())
            .map_or(Reading::NoKey, Reading::Value),
        Ok(None) => Reading::NoSecret,
        Err(why) => Reading::Failed(why.clone()),
    }
}
