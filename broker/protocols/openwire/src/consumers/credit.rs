//! What consumers ask their homes for: a prefetch, or one message for a receive that waits.

use spanmq_api::{Error, limits::MAX_PREFETCH, v1::Pull};

use super::{Consumer, Consumers, Wait};
use crate::{client::Client, codec::ConsumerKey, protocol::Link};

/// How long a pull whose time is up waits to hear that nothing is left.
const LAST_LOOK_MS: u64 = 2_000;

impl Consumer {
    /// What a leg is to pull for the prefetch, when its last pull has `outstanding` yet to bring.
    ///
    /// It waits until that is used up, so that none is overtaken. But meanwhile its home would take
    /// it to be full, so a preferred one pulls early, and leaves room for what may be on its way.
    fn next_pull(&self, outstanding: u32) -> Option<u32> {
        let room = self.prefetch.saturating_sub(self.held.unbegun() as u32);
        let may_pull =
            (outstanding == 0 || self.is_preferred) && self.held.len() < MAX_PREFETCH as usize;
        room.checked_sub(outstanding).filter(|count| may_pull && *count > outstanding)
    }
}

impl Consumers {
    pub fn set_prefetch(&mut self, key: ConsumerKey, prefetch: i32) {
        if let Some(consumer) = self.by_key.get_mut(&key) {
            consumer.prefetch = (prefetch.max(consumer.is_browser.into()) as u32).min(MAX_PREFETCH);
            self.legs.touch(&consumer.legs);
        }
    }

    /// Waits for one message, until this time on the wall clock.
    pub fn pull(
        &mut self,
        client: &mut Client,
        key: ConsumerKey,
        until_ms: u64,
    ) -> Result<(), Error> {
        let Some(consumer) = self.by_key.get_mut(&key).filter(|it| it.prefetch == 0) else {
            return Ok(());
        };
        // A receive has one pull, so a second is the same one, replayed.
        if std::mem::replace(&mut consumer.has_pulled, true) && consumer.wait.is_some() {
            return Ok(());
        }
        let early = consumer.early.pop_front();
        self.set_wait(key, Some(Wait { until_ms, undrained: None }));
        match early {
            Some((leg, delivery)) => return self.deliver(client, key, leg, delivery),
            None if until_ms <= client.now_ms => self.expire(client),
            None => {
                let waits_until_ms = if client.reconnects { until_ms } else { 0 };
                self.pull_all(key, Pull { count: 1, waits_until_ms, ..Pull::default() });
            }
        }
        Ok(())
    }

    pub fn next_deadline_ms(&self) -> Option<u64> {
        self.deadlines.first().map(|(until_ms, _)| *until_ms)
    }

    /// A wait whose time is up takes a last look, as it may have been shorter than the way to the home.
    pub fn expire(&mut self, client: &mut Client) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|it| it.0 <= client.now_ms) {
            if self.by_key[&key].wait.is_some_and(|it| it.undrained.is_some()) {
                self.give_up(client, key);
            } else {
                let legs = self.pull_all(key, Pull { count: 1, no_wait: true, ..Pull::default() });
                self.set_wait(
                    key,
                    Some(Wait { until_ms: client.now_ms + LAST_LOOK_MS, undrained: Some(legs) }),
                );
            }
        }
    }

    pub(super) fn give_up(&mut self, client: &mut Client, key: ConsumerKey) {
        self.set_wait(key, None);
        self.pull_all(key, Pull::default());
        client.dispatch(key, None);
    }

    /// Sends what has gathered.
    pub fn flush(&mut self, link: &Link) {
        self.legs.flush(link, |key, leg| {
            if let Some(count) = self.by_key.get(&key).and_then(|it| it.next_pull(leg.outstanding))
            {
                leg.pull(Pull { count, ..Pull::default() });
            }
        });
    }
}
