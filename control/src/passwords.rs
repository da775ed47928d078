//! Turns what the users' Secrets hold into the salted hashes of a plan. A hash stays the same for
//! as long as its password does, so reading a Secret again makes no new plan.

use std::{collections::BTreeMap, num::NonZeroU32};

use ring::{
    digest::{SHA256, SHA256_OUTPUT_LEN, digest},
    pbkdf2::{self, PBKDF2_HMAC_SHA256},
    rand::{SystemRandom, generate},
};
use spanmq_api::{
    PASSWORD_ITERATIONS, bare_password,
    internal::v1::{Access, PasswordHash},
    looks_like_token, user_account,
};
use tokio::task::spawn_blocking;

use crate::manifest::{AccessPolicy, SecretKeyRef};

const MAX_PASSWORD_BYTES: usize = 1_024;
const SALT_BYTES: usize = 16;

/// What came of reading a user's Secret.
pub enum Reading {
    Value(Vec<u8>),
    NoSecret,
    NoKey,
    /// It is not known what the Secret holds, for this reason. The last password stays.
    Failed(String),
}

/// By the user's name. No password is kept.
#[derive(Default)]
pub struct PasswordHashes(BTreeMap<String, User>);

struct User {
    secret: SecretKeyRef,
    hash: Option<PasswordHash>,
    /// A fast digest of the password that `hash` was last found to fit.
    checked: Option<Vec<u8>>,
    /// Why there is no hash.
    problem: Option<String>,
    is_read: bool,
}

impl PasswordHashes {
    /// Takes up the users of `policy`, and forgets the others. One that is new here has the hash of
    /// the `saved` plan until its Secret is read, so a restart of the operator logs nobody out.
    pub fn follow(&mut self, policy: &AccessPolicy, saved: Option<&Access>) {
        self.0.retain(|name, _| policy.users.contains_key(name));
        for (name, secret) in &policy.users {
            let user = self.0.entry(name.clone()).or_insert_with(|| {
                let hash = saved.and_then(|it| it.passwords.get(&user_account(name))).cloned();
                User { secret: secret.clone(), hash, checked: None, problem: None, is_read: false }
            });
            if user.secret != *secret {
                (user.secret, user.is_read) = (secret.clone(), false);
            }
        }
    }

    /// The users whose present Secret has had no [`Self::update`].
    pub fn unread(&self) -> impl Iterator<Item = &String> {
        self.0.iter().filter(|(_, user)| !user.is_read).map(|(name, _)| name)
    }

    /// Only a password that is new here is hashed, on another thread.
    pub async fn update(&mut self, name: &str, reading: Reading) {
        let Some(user) = self.0.get_mut(name) else { return };
        user.is_read = true;
        let SecretKeyRef { name: secret, key } = user.secret.clone();
        let problem = match reading {
            Reading::Value(value) => match user.set(&value).await {
                Ok(()) => return user.problem = None,
                Err(why) => format!("the key {key} of Secret {secret} {why}"),
            },
            Reading::NoSecret => format!("Secret {secret} does not exist"),
            Reading::NoKey => format!("Secret {secret} has no key {key}"),
            Reading::Failed(_) if user.hash.is_some() => return,
            Reading::Failed(why) => format!("Secret {secret} cannot be read: {why}"),
        };
        (user.hash, user.checked, user.problem) = (None, None, Some(problem));
    }

    /// For [`Access::passwords`].
    pub fn planned(&self) -> BTreeMap<String, PasswordHash> {
        self.0
            .iter()
            .filter_map(|(name, it)| Some((user_account(name), it.hash.clone()?)))
            .collect()
    }

    /// A sentence for each user that cannot log in.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(name, user)| {
            Some(format!("user {name} cannot log in: {}", user.problem.as_ref()?))
        })
    }
}

impl User {
    async fn set(&mut self, value: &[u8]) -> Result<(), String> {
        let password = password_in(value)?.to_owned();
        let checked = Some(digest(&SHA256, password.as_bytes()).as_ref().to_vec());
        if self.checked != checked {
            let old = self.hash.clone();
            let work = move || old.filter(|it| fits(it, &password)).or_else(|| hash(&password));
            let hash = spawn_blocking(work).await.ok().flatten().ok_or("could not be hashed")?;
            (self.hash, self.checked) = (Some(hash), checked);
        }
        Ok(())
    }
}

/// The error says what is wrong with the value, and quotes none of it.
fn password_in(value: &[u8]) -> Result<&str, String> {
    let text = str::from_utf8(value).ok().filter(|text| !text.contains('\0'));
    match bare_password(text.ok_or("is not UTF-8 text")?) {
        "" => Err("is empty".into()),
        it if it.len() > MAX_PASSWORD_BYTES => Err(format!("has over {MAX_PASSWORD_BYTES} bytes")),
        it if looks_like_token(it) => Err("is a JWT, which a broker takes for a token".into()),
        it => Ok(it),
    }
}

/// `None` if the system gives no random bytes for the salt.
fn hash(password: &str) -> Option<PasswordHash> {
    let salt: [u8; SALT_BYTES] = generate(&SystemRandom::new()).ok()?.expose();
    let mut hash = vec![0; SHA256_OUTPUT_LEN];
    pbkdf2::derive(PBKDF2_HMAC_SHA256, PASSWORD_ITERATIONS, &salt, password.as_bytes(), &mut hash);
    let (iterations, salt) = (PASSWORD_ITERATIONS.get(), salt.to_vec().into());
    Some(PasswordHash { iterations, salt, hash: hash.into() })
}

fn fits(PasswordHash { iterations, salt, hash }: &PasswordHash, password: &str) -> bool {
    NonZeroU32::new(*iterations) == Some(PASSWORD_ITERATIONS)
        && pbkdf2::verify(PBKDF2_HMAC_SHA256, PASSWORD_ITERATIONS, salt, password.as_bytes(), hash)
            .is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_is_a_password_or_is_refused_with_the_cause() {
        for saved in [" pä ss ", " pä ss \n", " pä ss \r\n", "\u{feff} pä ss \r\n\r\n"] {
            assert_eq!(password_in(saved.as_bytes()), Ok(" pä ss "));
        }
        for (saved, cause) in [
            (&b"\n"[..], "is empty"),
            (b"\xff\xfep\0w\0", "is not UTF-8 text"),
            (b"p\0w\0", "is not UTF-8 text"),
            (&[b'a'; 1_025], "has over 1024 bytes"),
            (b"eyJh.eyJi.c", "is a JWT, which a broker takes for a token"),
        ] {
            assert_eq!(password_in(saved), Err(cause.into()));
        }
    }
}
