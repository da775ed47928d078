//! How long a stream or call may go on: until its token expires, unless it shows a newer one.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use spanmq_api::{Error, Reason, limits::EXPIRY_GRACE_MS, unavailable};
use spanmq_front::Bearer;
use tokio::{sync::Notify, time::sleep};

use super::{authenticator::Authenticator, jwt::unauthenticated};

pub const EXPIRED: &str = "the token has expired; come again with a newer one";
/// How long what was begun in time may take to finish.
pub const GRACE: Duration = Duration::from_millis(EXPIRY_GRACE_MS);
const REVIEW_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// The token that opened a stream, and the newer ones that the stream sends.
pub struct StreamToken {
    auth: Arc<Authenticator>,
    first: Bearer,
    /// The latest that the stream has sent, until it is checked.
    offered: Mutex<Option<String>>,
    changed: Notify,
}

impl StreamToken {
    pub fn new(auth: Arc<Authenticator>, first: Bearer) -> Self {
        Self { auth, first, offered: Mutex::default(), changed: Notify::new() }
    }

    /// Takes a request's `access_token`. It is checked beside the stream, which does not wait.
    pub fn offer(&self, token: String) {
        if !token.is_empty() {
            *self.offered.lock() = Some(token);
            self.changed.notify_one();
        }
    }

    /// Waits until the last good token expires or a bad one is offered, and says which.
    pub async fn ended(&self) -> Error {
        let mut bearer = self.first.clone();
        loop {
            let renewed = tokio::select! {
                biased;
                () = bearer.expired() => return unavailable(EXPIRED),
                error = bearer.revoked() => return error,
                renewed = self.renewal() => renewed,
            };
            match renewed {
                Ok(renewed) => bearer.expires = bearer.expires.max(renewed.expires),
                Err(error) => {
                    let error = unauthenticated(format!("a renewal is refused: {error}"));
                    self.auth.refusals.record(&error, None);
                    return error;
                }
            }
        }
    }

    async fn renewal(&self) -> Result<Bearer, Error> {
        loop {
            self.changed.notified().await;
            let Some(token) = self.offered.lock().take() else { continue };
            // Boxed, so that each open stream does not have room for a review.
            match Box::pin(self.auth.renew(&self.first, token.trim())).await {
                // It could not be reviewed, and the last token still holds.
                Err(error) if error.reason() == Reason::Unavailable => {
                    sleep(REVIEW_AGAIN_AFTER).await;
                    self.offered.lock().get_or_insert(token);
                    self.changed.notify_one();
                }
                checked => return checked,
            }
        }
    }
}
