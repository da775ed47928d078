//! Keeps a connection's temporary queues in being while they have no subscription.

use std::collections::VecDeque;

use spanmq_api::TEMPORARY;
use spanmq_front::session::{Keepers, Legs};

use super::{
    client::Client,
    protocol::{Link, Promise, Stomp},
};

/// STOMP cannot delete one, and some clients name a new one for each request. So an older one
/// is left to go by itself, a minute or two after its last subscription.
const MAX_KEPT: usize = 256;

#[derive(Default)]
pub struct Temporaries {
    pub keepers: Keepers,
    /// The one that was named longest ago is first.
    kept: VecDeque<String>,
}

impl Temporaries {
    /// Hears of a destination that the client has named.
    pub fn note(
        &mut self,
        (client, link, legs): (&Client, &mut Link, &mut Legs<Stomp>),
        destination: &str,
        promise: &Promise,
    ) {
        if !destination.strip_prefix("queue:").is_some_and(|it| it.starts_with(TEMPORARY))
            || !destination.parse().is_ok_and(|it| client.names.own(&it).is_some())
        {
            return;
        }
        self.kept.retain(|it| it != destination);
        self.kept.push_back(destination.into());
        self.keepers.keep((link, legs), (destination.into(), &client.session), promise);
        if self.kept.len() > MAX_KEPT
            && let Some(oldest) = self.kept.pop_front()
        {
            self.keepers.release(legs, &oldest, promise);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.kept.len() * 512
    }
}
