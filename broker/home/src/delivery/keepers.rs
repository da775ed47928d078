//! Durable subscriptions that last for as long as they have keepers, as those of sessions do.

use std::collections::BTreeSet;

use spanmq_api::{
    internal::v1::{KeeperChanged, record::Change},
    limits::MAX_KEEPERS,
    v1::Keeper,
};
use spanmq_store::StoreResult;

use super::{Delivery, attach::superseded, queue::QueueDelivery, removal::TRACED_BYTES};
use crate::{
    context::Context,
    request::{ConsumerId, RequestResult},
};

/// A keeper may be away for this much longer than it has asked, since its client may only be cut off
/// from this home.
const MARGIN_MS: u64 = 60_000;

pub fn log_keeper(cx: &mut Context, queue: u32, keeper: Keeper, is_gone: bool) {
    cx.record(Change::Keeper(KeeperChanged { queue, keeper: Some(keeper), is_gone }));
}

impl QueueDelivery<'_> {
    /// Notes the keeper of a consumer that is attaching, and ends its consumers of earlier generations.
    pub(super) fn admit_keeper(
        &mut self,
        keeper: Keeper,
        own: Option<ConsumerId>,
    ) -> RequestResult<()> {
        let queue = self.cx.queue(self.id);
        let known = queue.created.keepers.get(&keeper.id).copied();
        queue.keepers_away_since_ms.remove(&keeper.id);
        if known.is_some_and(|it| it.generation > keeper.generation) {
            return Err(superseded().into());
        }
        if known.is_none() && queue.created.keepers.len() >= MAX_KEEPERS {
            let why = format!("has its limit of {MAX_KEEPERS} keepers of one subscription");
            return Err(self.cx.limit_reached(&why).into());
        }
        if known != Some(keeper) {
            log_keeper(self.cx, self.id, keeper, false);
        }
        if known.is_some_and(|it| it.generation < keeper.generation) {
            self.supersede(|id, it| {
                Some(id) != own && it.keeper.is_some_and(|it| it.id == keeper.id)
            })?;
        }
        Ok(())
    }
}

impl Delivery {
    /// The subscription goes with its last keeper, who therefore stays while others consume it.
    pub(super) fn release_keeper(
        &mut self,
        cx: &mut Context,
        queue: u32,
        id: u64,
        traced_bytes: &mut usize,
    ) -> StoreResult {
        let keepers = &cx.state.queues[&queue].created.keepers;
        let Some(&keeper) = keepers.get(&id) else { return Ok(()) };
        if keepers.len() > 1 {
            log_keeper(cx, queue, keeper, true);
        } else if self.of(&cx.state.queues[&queue]).attached == 0
            && cx.state.in_doubt.offsets(queue).is_none()
        {
            self.delete_with_messages(cx, queue, traced_bytes)?;
        }
        Ok(())
    }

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
