//! Checks users' passwords against the plan's hashes.
//!
//! A password that has once been right is known again by a fast digest. That would let a guesser
//! go as fast, so after a miss every login of that name from that host is held before it is looked
//! at. They are held side by side, so no number of guesses keeps the right password out.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroU32,
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use ring::{
    hmac::{self, HMAC_SHA256},
    pbkdf2::{self, PBKDF2_HMAC_SHA256},
};
use spanmq_api::{
    PASSWORD_ITERATIONS,
    internal::v1::{PasswordHash, Plan},
    user_account,
};
use spanmq_home::access::Account;
use tokio::{
    sync::Mutex as Queue,
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

/// Less than the second for which the port keeps a connection that has not been let in.
const HOLD: Duration = Duration::from_millis(500);
/// For how long after a miss logins are held.
const MISS_COUNTS_FOR: Duration = Duration::from_secs(30);
/// Hosts and names share these by a keyed hash, so a guesser can neither fill nor aim at them.
const MISS_SLOTS: usize = 4_096;
const HOST_QUEUES: usize = 256;
/// A plan cannot make one login take longer than this many iterations do.
const MAX_ITERATIONS: u32 = 10_000_000;

/// A user with one password. Another password makes another of these.
pub struct User {
    pub account: Account,
    /// Cancelled when the plan no longer has this password.
    pub revocation: CancellationToken,
    hash: PasswordHash,
    /// The fast digest of the password, once a client has given it.
    digest: OnceLock<hmac::Tag>,
}

pub struct Passwords {
    /// A plan's epoch, and its users by account.
    users: Mutex<(u64, BTreeMap<String, Arc<User>>)>,
    slots: RandomState,
    /// Until when the logins of a host and name are held.
    held_until: Mutex<Vec<Option<Instant>>>,
    /// A login waits in its host's queue and then for the hasher, so hosts take turns.
    host_queues: Vec<Queue<()>>,
    /// One password is hashed at a time.
    hasher: Arc<Queue<()>>,
}

impl Default for Passwords {
    fn default() -> Self {
        Self {
            users: Mutex::default(),
            slots: RandomState::new(),
            held_until: Mutex::new(vec![None; MISS_SLOTS]),
            host_queues: (0..HOST_QUEUES).map(|_| Queue::default()).collect(),
            hasher: Arc::default(),
        }
    }
}

impl Passwords {
    /// Takes the users of `plan` if it is newer, and revokes the passwords that it lacks.
    pub fn replan(&self, plan: &Plan) {
        let (epoch, users) = &mut *self.users.lock();
        if plan.epoch <= *epoch {
            return;
        }
        *epoch = plan.epoch;
        let planned = plan.access.as_ref().map(|it| &it.passwords);
        let is_gone = |account: &String, user: &mut Arc<User>| {
            planned.and_then(|it| it.get(account)) != Some(&user.hash)
        };
        users.extract_if(.., is_gone).for_each(|(_, user)| user.revocation.cancel());
        for (name, hash) in planned.into_iter().flatten() {
            let Some(account) = Account::new(name) else { continue };
            users.entry(name.clone()).or_insert_with(|| {
                let (revocation, digest) = Default::default();
                Arc::new(User { account, revocation, hash: hash.clone(), digest })
            });
        }
    }

    /// The user, if this is its password. An unknown name takes as long as a wrong password.
    pub async fn check(&self, name: &str, password: &str, address: &str) -> Option<Arc<User>> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let (account, slot) = (user_account(name), self.slot((host, name), MISS_SLOTS));
        if self.held_until.lock()[slot].is_some_and(|until| until > Instant::now()) {
            sleep(HOLD).await;
        }
        if let Some(user) = self.user(&account).filter(|it| it.remembers(password)) {
            return Some(user);
        }
        // Before the hashing, which a guesser need not wait for.
        self.held_until.lock()[slot] = Some(Instant::now() + MISS_COUNTS_FOR);
        let _turn = self.host_queues[self.slot(host, HOST_QUEUES)].lock().await;
        let user = self.hash(&account, password).await?;
        self.held_until.lock()[slot] = None;
        Some(user)
    }

    async fn hash(&self, account: &str, password: &str) -> Option<Arc<User>> {
        let hasher = self.hasher.clone().lock_owned().await;
        let (user, password) = (self.user(account), password.to_owned());
        // Of many that come at once with the right password, only the first is hashed.
        if user.as_ref().is_some_and(|it| it.remembers(&password)) {
            return user;
        }
        let hash = move || {
            let (_held, began) = (hasher, std::time::Instant::now());
            let is_right = verify(user.as_ref().map_or(&decoy(), |it| &it.hash), &password);
            let user = user.filter(|_| is_right);
            match &user {
                Some(user) => _ = user.digest.set(hmac::sign(&user.key(), password.as_bytes())),
                // So guesses take half of one core at most.
                None => thread::sleep(began.elapsed()),
            }
            user
        };
        spawn_blocking(hash).await.ok()?.filter(|user| !user.revocation.is_cancelled())
    }

    fn user(&self, account: &str) -> Option<Arc<User>> {
        self.users.lock().1.get(account).cloned()
    }

    fn slot(&self, of: impl Hash, slots: usize) -> usize {
        self.slots.hash_one(of) as usize % slots
    }
}

impl User {
    fn key(&self) -> hmac::Key {
        hmac::Key::new(HMAC_SHA256, &self.hash.salt)
    }

    fn remembers(&self, password: &str) -> bool {
        let fits = |it: &hmac::Tag| hmac::verify(&self.key(), password.as_bytes(), it.as_ref());
        self.digest.get().is_some_and(|it| fits(it).is_ok())
    }
}

/// What the password of an unknown user is hashed against.
fn decoy() -> PasswordHash {
    let (salt, hash) = (vec![0; 16].into(), vec![0; 32].into());
    PasswordHash { iterations: PASSWORD_ITERATIONS.get(), salt, hash }
}

fn verify(PasswordHash { iterations, salt, hash }: &PasswordHash, password: &str) -> bool {
    let iterations = NonZeroU32::new(*iterations).filter(|it| it.get() <= MAX_ITERATIONS);
    iterations.is_some_and(|it| {
        pbkdf2::verify(PBKDF2_HMAC_SHA256, it, salt, password.as_bytes(), hash).is_ok()
    })
}
