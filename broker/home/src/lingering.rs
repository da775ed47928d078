//! While messages keep coming, an acknowledgement waits a moment to share the next one's sync.
//! That message would otherwise wait behind the acknowledgement's.

/// The longest that an acknowledgement waits.
const LINGER_MS: u64 = 2;
/// Messages are flowing while they come no further apart than this. It allows for a slow sync.
const FLOWING_MS: u64 = 20;
/// After a wait in vain there is none for this long. The producer may be waiting for the consumer.
const REST_MS: u64 = 100;

#[derive(Default)]
pub struct Lingering {
    stored_at_ms: u64,
    is_flowing: bool,
    /// The end of a wait that no message has ended.
    until_ms: Option<u64>,
    rests_until_ms: u64,
}

impl Lingering {
    pub fn note_stored(&mut self, now_ms: u64) {
        self.note_time(now_ms);
        self.is_flowing = now_ms <= self.stored_at_ms + FLOWING_MS;
        (self.stored_at_ms, self.until_ms) = (now_ms, None);
    }

    /// Until when an acknowledgement that comes now is to wait, if at all.
    pub fn wait(&mut self, now_ms: u64) -> Option<u64> {
        self.note_time(now_ms);
        let is_flowing = self.is_flowing && now_ms <= self.stored_at_ms + FLOWING_MS;
        (is_flowing && now_ms >= self.rests_until_ms)
            .then(|| *self.until_ms.get_or_insert(now_ms + LINGER_MS))
    }

    fn note_time(&mut self, now_ms: u64) {
        if let Some(ended_ms) = self.until_ms.take_if(|until_ms| *until_ms <= now_ms) {
            self.rests_until_ms = ended_ms + REST_MS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_flow_is_waited_for_and_not_after_a_wait_in_vain() {
        let mut lingering = Lingering::default();
        let mut acknowledged_at = |now_ms| {
            lingering.note_stored(now_ms);
            lingering.wait(now_ms)
        };
        let waits = [1_000, 2_000, 2_001, 2_002, 2_004, 2_005].map(&mut acknowledged_at);
        assert_eq!(waits, [None, None, Some(2_003), Some(2_004), None, None]);
        assert_eq!([2_103, 2_104].map(acknowledged_at), [None, Some(2_106)]);
    }
}
