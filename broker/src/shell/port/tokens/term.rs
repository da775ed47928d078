//! How long a stream or call may go on: until its token expires, unless it shows a newer one.

use std::{sync::Mutex, time::Duration};

use spanmq_api::{Error, Reason, limits::EXPIRY_GRACE_MS};
use tokio::{sync::Notify, time::sleep};

use super::{Bearer, now, unauthenticated};
use crate::{
    lock::lock,
    shell::handle::{Handle, unavailable},
};

pub const EXPIRED: &str = "the token has expired; come again with a newer one";
/// How long what was begun in time may take to finish.
pub const GRACE: Duration = Duration::from_millis(EXPIRY_GRACE_MS);
/// An expiry is a time on the wall clock, which may be set meanwhile.
const LONGEST_SLEEP_SECONDS: f64 = 60.0;
const REVIEW_AGAIN_AFTER: Duration = Duration::from_secs(2);

impl Bearer {
    pub fn has_expired(&self) -> bool {
        self.expires <= now()
    }

    pub async fn expired(&self) {
        while !self.has_expired() {
            let left = (self.expires - now()).clamp(0.0, LONGEST_SLEEP_SECONDS);
            sleep(Duration::from_secs_f64(left)).await;
        }
    }
}

/// The life of one stream's tokens.
pub struct Term {
    first: Bearer,
    /// The latest that the stream has sent, until it is checked.
    offered: Mutex<Option<String>>,
    changed: Notify,
}

impl Term {
    pub fn new(first: Bearer) -> Self {
        Self { first, offered: Mutex::default(), changed: Notify::new() }
    }

    /// Takes a request's `access_token`. It is checked beside the stream, which does not wait.
    pub fn offer(&self, token: String) {
        if !token.is_empty() {
            *lock(&self.offered) = Some(token);
            self.changed.notify_one();
        }
    }

    /// Waits until the last good token expires or a bad one is offered, and says which.
    pub async fn ended(&self, handle: &Handle) -> Error {
        let mut bearer = self.first.clone();
        loop {
            let renewed = tokio::select! {
                biased;
                () = bearer.expired() => return unavailable(EXPIRED),
                renewed = self.renewal(handle) => renewed,
            };
            match renewed {
                Ok(renewed) => bearer.expires = bearer.expires.max(renewed.expires),
                Err(error) => {
                    let error = unauthenticated(format!("a renewal is refused: {error}"));
                    handle.refusals.record(&error, None);
                    return error;
                }
            }
        }
    }

    async fn renewal(&self, handle: &Handle) -> Result<Bearer, Error> {
        loop {
            self.changed.notified().await;
            let Some(token) = lock(&self.offered).take() else { continue };
            // Boxed, so that each open stream does not have room for a review.
            match Box::pin(self.check(handle, token.trim())).await {
                // It could not be reviewed, and the last token still holds.
                Err(error) if error.reason() == Reason::Unavailable => {
                    sleep(REVIEW_AGAIN_AFTER).await;
                    lock(&self.offered).get_or_insert(token);
                    self.changed.notify_one();
                }
                checked => return checked,
            }
        }
    }

    async fn check(&self, handle: &Handle, token: &str) -> Result<Bearer, Error> {
        let wiring = handle.status.borrow().offered.clone();
        let Some((wiring, access)) = wiring.as_ref().and_then(|it| Some((it, it.access()?))) else {
            return Ok(self.first.clone());
        };
        let network = &wiring.plan().network;
        let renewed = handle.tokens.check(token, network, access, &handle.operator).await?;
        let (theirs, ours) = (&renewed.account, &self.first.account);
        if theirs != ours {
            return Err(unauthenticated(format!(
                "the token is of {theirs}, and the stream of {ours}"
            )));
        }
        Ok(renewed)
    }
}
