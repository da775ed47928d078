//! Reviews tokens for brokers, at a pace that the API server can bear.

use std::{collections::HashMap, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use spanmq_api::{
    internal::v1::{TokenQuery, TokenVerdict},
    limits::MAX_TOKEN_BYTES,
    token_audience,
};
use tokio::time::{Instant, timeout};
use tonic::Status;

/// The most reviews in a second, over all networks.
const PER_SECOND: u32 = 50;
/// So that one network's bad tokens leave room for the others'.
const PER_SECOND_AND_NETWORK: u32 = 20;
const KEPT_FOR: Duration = Duration::from_secs(10);
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

type Ask = dyn Fn(String, String) -> BoxFuture<'static, Result<TokenVerdict, String>> + Send + Sync;

/// A rate limit and a short-lived cache in front of the cluster's token reviews.
pub struct TokenReviewer {
    ask: Box<Ask>,
    state: Mutex<State>,
}

/// The rate limit bounds the size of both maps.
struct State {
    /// By audience and a digest of the token.
    verdicts: HashMap<(String, Vec<u8>), (Instant, TokenVerdict)>,
    second_began: Instant,
    /// The reviews of this second, by network.
    asked: HashMap<String, u32>,
}

impl TokenReviewer {
    /// `ask` is given a token and an audience. Its error says why there is no verdict.
    pub fn new<F>(ask: impl Fn(String, String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<TokenVerdict, String>> + Send + 'static,
    {
        let state =
            State { verdicts: HashMap::new(), second_began: Instant::now(), asked: HashMap::new() };
        Self { ask: Box::new(move |token, to| ask(token, to).boxed()), state: state.into() }
    }

    pub(crate) async fn review(&self, query: TokenQuery) -> Result<TokenVerdict, Status> {
        let TokenQuery { network, token } = query;
        if token.len() > MAX_TOKEN_BYTES {
            return Err(Status::invalid_argument("the token is too long"));
        }
        let audience = token_audience(&network);
        let key = (audience.clone(), digest(&SHA256, token.as_bytes()).as_ref().to_vec());
        {
            let mut state = self.state.lock();
            state.expire();
            if let Some((_, verdict)) = state.verdicts.get(&key) {
                return Ok(verdict.clone());
            }
            if !state.try_acquire(network) {
                return Err(Status::unavailable("too many tokens are being reviewed"));
            }
        }
        let answer = timeout(ANSWER_WITHIN, (self.ask)(token, audience)).await;
        let answer = answer.unwrap_or_else(|_| Err("the API server did not answer".into()));
        let verdict = answer.map_err(Status::unavailable)?;
        self.state.lock().verdicts.insert(key, (Instant::now(), verdict.clone()));
        Ok(verdict)
    }
}

impl State {
    fn expire(&mut self) {
        if self.second_began.elapsed() >= Duration::from_secs(1) {
            self.second_began = Instant::now();
            self.asked.clear();
            self.verdicts.retain(|_, (given, _)| given.elapsed() < KEPT_FOR);
        }
    }

    fn try_acquire(&mut self, network: String) -> bool {
        let has_room = self.asked.values().sum::<u32>() < PER_SECOND
            && self.asked.get(&network) < Some(&PER_SECOND_AND_NETWORK);
        if has_room {
            *self.asked.entry(network).or_default() += 1;
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    };

    use super::*;

    #[tokio::test]
    async fn a_flood_of_tokens_reaches_the_cluster_at_a_bounded_pace() {
        let asked = Arc::new(AtomicU32::new(0));
        let count = asked.clone();
        let reviewer = TokenReviewer::new(move |_, _| {
            count.fetch_add(1, Relaxed);
            async { Ok(TokenVerdict::default()) }
        });
        // A second that has not begun cannot end, however slow the machine is.
        reviewer.state.lock().second_began += Duration::from_secs(3_600);
        let answered = async |network: &str, tokens: u32| {
            let mut answered = 0;
            for token in (0..200).map(|n| (n % tokens).to_string()) {
                let query = TokenQuery { network: network.into(), token };
                answered += u32::from(reviewer.review(query).await.is_ok());
            }
            (answered, asked.load(Relaxed))
        };
        assert_eq!(answered("n/same", 1).await, (200, 1));
        assert_eq!(answered("n/a", 200).await, (20, 21));
        assert_eq!(answered("n/b", 200).await, (20, 41));
        assert_eq!(answered("n/c", 200).await, (9, 50));
    }
}
