//! Asks the operator about tokens whose key the plan does not have.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use spanmq_api::{
    Error,
    internal::v1::{TokenQuery, TokenVerdict},
    unavailable,
};
use tokio::{
    sync::{OnceCell, Semaphore},
    time::timeout,
};

use crate::control::OperatorClient;

const AT_ONCE: usize = 16;
const MAX_REVIEWS: usize = 1_024;
/// For how long one token is not asked about again.
const KEPT_FOR: Duration = Duration::from_secs(10);
const ANSWER_WITHIN: Duration = Duration::from_secs(4);

type Review = Arc<OnceCell<TokenVerdict>>;

pub struct Reviews {
    /// By a digest of the token. Calls with one token share a review.
    recent: Mutex<HashMap<u128, (Instant, Review)>>,
    operator: OperatorClient,
    permits: Semaphore,
}

impl Reviews {
    pub fn new(operator: OperatorClient) -> Self {
        Self { recent: Mutex::default(), operator, permits: Semaphore::new(AT_ONCE) }
    }

    /// An error is `UNAVAILABLE`.
    pub async fn ask(&self, digest: u128, query: TokenQuery) -> Result<TokenVerdict, Error> {
        let review = self.review_of(digest);
        let verdict = timeout(ANSWER_WITHIN, review.get_or_try_init(|| self.send(query))).await;
        let verdict = verdict.unwrap_or_else(|_| Err("the operator did not answer".into()));
        verdict.cloned().map_err(|why| {
            unavailable(format!(
                "the token's key is not one that this broker knows, and it could not be \
                 reviewed: {why}"
            ))
        })
    }

    fn review_of(&self, digest: u128) -> Review {
        let mut recent = self.recent.lock();
        match recent.get(&digest) {
            Some((began, review)) if began.elapsed() < KEPT_FOR => return review.clone(),
            _ if recent.len() == MAX_REVIEWS => recent.clear(),
            _ => {}
        }
        let review = Review::default();
        recent.insert(digest, (Instant::now(), review.clone()));
        review
    }

    async fn send(&self, query: TokenQuery) -> Result<TokenVerdict, String> {
        let _permit = self.permits.acquire().await;
        let answer = self.operator.get().ok_or("the operator is away")?.review_token(query).await;
        answer.map(tonic::Response::into_inner).map_err(|status| status.message().to_owned())
    }
}
