//! Ends the durable subscriptions whose keepers have stayed away, as those of expired sessions have.

use std::collections::BTreeSet;

use spanmq_store::StoreResult;

use super::{Delivery, removal::TRACED_BYTES};
use crate::context::Context;

/// A keeper may be away for this much longer than it has asked, since its client may only be cut off
/// from this home.
const MARGIN_MS: u64 = 60_000;

impl Delivery {
    /// Lets go of the keepers that have been away for too long, from when this first saw them so.
    pub fn expire_keepers(&mut self, cx: &mut Context) -> StoreResult {
        let (now_ms, mut traced_bytes) = (cx.now_ms, TRACED_BYTES);
        for id in cx.state.ids_where(|it| it.is_served() && !it.created.keepers.is_empty()) {
            let consumers = self.consumers.of(id).into_iter().filter_map(|id| self.consumer(id));
            let attached = consumers.filter(|it| it.attachment.is_some());
            let present = BTreeSet::from_iter(attached.filter_map(|it| Some(it.keeper?.id)));
            let queue = cx.queue(id);
            let away = queue.created.keepers.values().filter(|it| !present.contains(&it.id));
            let gone = Vec::from_iter(away.copied().filter(|keeper| {
                let since_ms = *queue.keepers_away_since_ms.entry(keeper.id).or_insert(now_ms);
                now_ms - since_ms >= keeper.keep_ms.saturating_add(MARGIN_MS)
            }));
            for keeper in gone {
                self.release_keeper(cx, id, keeper.id, &mut traced_bytes)?;
            }
        }
        Ok(())
    }
}
