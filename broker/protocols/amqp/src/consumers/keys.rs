//! Lets a link that turns out to use transactions have several messages of a key.
//!
//! A link gets one at a time, so that a failure is not passed by what it has read ahead. But a
//! transaction that collects two would then wait for ever, and an attach does not tell of those.

use spanmq_api::v1::Subscribe;
use spanmq_front::session::{Role, Source};

use super::{Consumers, Held, Kept, Pulling};
use crate::protocol::{Due, Link};

impl Consumers {
    /// Subscribes anew for those links, with all that they hold.
    pub fn widen_keys(&mut self, link: &mut Link, now_ms: u64) {
        for id in std::mem::take(&mut self.transacting) {
            for feed in self.all.get_mut(&id).into_iter().flat_map(|it| &mut it.feeds) {
                let Some(to) = feed.one_by_one.take() else { continue };
                let of_session = (id.session.channel, 0)..=(id.session.channel, u32::MAX);
                let mut own =
                    Vec::from_iter(self.held.range_mut(of_session).filter_map(|it| match it.1 {
                        Held { kept: Kept::Stored { leg, token }, .. } if *leg == feed.leg => {
                            Some((leg, *token))
                        }
                        _ => None,
                    }));
                let mut held = Vec::new();
                own.iter().for_each(|(_, token)| token.push_onto(&mut held));
                self.waiting_bytes -= feed.give_back(&mut self.legs);
                let (closed, opened) = (link.promise(Due::Nothing), link.promise(Due::Attach(id)));
                self.legs.hand_over(feed.leg, &closed);
                closed.end(Ok(()));
                // Above all that a sidecar has counted up for the leg before.
                link.generation = now_ms;
                let to = Subscribe { settles_together: true, held, ..*to };
                let kind = (Role::Consumer(id), Source::Consume(None));
                // If there is no room for it, its promise detaches the link.
                feed.leg = self.legs.open(link, kind, to, opened).unwrap_or_default();
                (link.generation, feed.pulling) = (0, Pulling::Freely);
                own.iter_mut().for_each(|(leg, _)| **leg = feed.leg);
                self.dirty.insert(id);
            }
        }
    }
}
