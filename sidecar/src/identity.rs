//! What a home knows a local consumer by, across the sidecar's attempts and the client's own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use spanmq_api::{Error, checks::check_label};
use spanmq_client::internal::unique_id;
use xxhash_rust::xxh3::xxh3_128;

/// A generation upstream is the client's own, and then this many bits that count attempts.
const ATTEMPT_BITS: u32 = 20;

/// A consumer's ID upstream, and the count of its attempts.
pub struct ConsumerIdentity {
    pub consumer_id: String,
    first_generation: u64,
    attempts: AtomicU64,
}

impl ConsumerIdentity {
    /// Generations rise faster here than the client counts them, so its ID is not used as it is:
    /// that would shut the client out if it came back on a direct connection.
    pub fn new(consumer_id: &str, generation: u64) -> Result<Self, Error> {
        check_label("consumer ID", consumer_id)?;
        let consumer_id = match consumer_id {
            "" => unique_id(),
            given => format!("sidecar-{:032x}", xxh3_128(given.as_bytes())),
        };
        let first_generation = generation.saturating_mul(1 << ATTEMPT_BITS);
        Ok(Self { consumer_id, first_generation, attempts: AtomicU64::new(0) })
    }

    /// One for each attempt, so that one that a stalled broker passes on late is ignored.
    pub fn next_generation(&self) -> u64 {
        let attempt = self.attempts.fetch_add(1, Relaxed) + 1;
        self.first_generation.saturating_add(attempt.min((1 << ATTEMPT_BITS) - 1))
    }

    pub fn attempts(&self) -> u64 {
        self.attempts.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_next_generation_outranks_every_attempt_for_its_last() {
        let [last, next] =
            [1, 2].map(|generation| ConsumerIdentity::new("id", generation).unwrap());
        let highest = (0..2 << ATTEMPT_BITS).map(|_| last.next_generation()).max();
        assert!(highest < Some(next.next_generation()));
        assert_eq!(last.consumer_id, next.consumer_id);
        let [one, other] = [(); 2].map(|()| ConsumerIdentity::new("", 0).unwrap());
        assert_ne!(one.consumer_id, other.consumer_id);
    }
}
