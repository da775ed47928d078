//! A home's stores of retained messages, and what the records about them do.

use std::collections::BTreeSet;

use spanmq_api::{
    internal::v1::{Regained, Trimmed},
    limits::MAX_PRIORITY,
    packed,
};

use super::{
    backlog::EXPIRY_BLOCK,
    last_values::{LastValue, LastValues},
    queue::Queue,
    retention::Retention,
    streams::Streams,
};
use crate::{
    batch::{IndexedBatch, MessageInfo},
    offsets::{length, span_from},
};

type Queues = super::id_map::IdMap<Box<Queue>>;
type Applied<T = ()> = Result<T, String>;

#[derive(Default)]
pub struct Stores {
    /// Those that are arriving too.
    pub ids: BTreeSet<u32>,
    pub last_values: LastValues,
    /// These count up: when a store comes or goes, and with any change to one.
    pub revision: u64,
    pub changes: u64,
}

impl Stores {
    pub(super) fn revise(&mut self) {
        (self.revision, self.changes) = (self.revision + 1, self.changes + 1);
    }

    pub(super) fn memory_bytes(&self, queues: &Queues) -> usize {
        let all = self.ids.iter().filter_map(|id| queues[id].retention.as_ref());
        self.last_values.memory_bytes() + all.map(|it| it.blocks.memory_bytes()).sum::<usize>()
    }

    fn change<'a>(&mut self, queues: &'a mut Queues, id: u32) -> Applied<&'a mut Retention> {
        self.changes += 1;
        let retention = queues.get_mut(&id).and_then(|queue| queue.retention.as_deref_mut());
        retention.ok_or_else(|| format!("there is no store {id}"))
    }

    pub(super) fn set_last(
        &mut self,
        queues: &mut Queues,
        id: u32,
        topic: &[u8],
        to: Option<LastValue>,
    ) -> Applied {
        let lasts = &mut self.change(queues, id)?.lasts;
        let one = |LastValue { offset, .. }| offset..offset.saturating_add(1);
        self.last_values.set(id, topic, to).into_iter().for_each(|it| _ = lasts.remove(one(it)));
        to.into_iter().for_each(|it| lasts.insert(one(it)));
        Ok(())
    }

    /// Indexes messages that a store has taken. An empty body clears its topic's last value.
    pub(super) fn index(&mut self, queues: &mut Queues, id: u32, batch: &IndexedBatch) -> Applied {
        self.change(queues, id)?.blocks.add(batch);
        let offset = batch.span().end - 1;
        let has_body =
            packed::items(&batch.packed(&(offset..offset + 1))).any(|it| !it.body.is_empty());
        let last = has_body.then(|| LastValue { offset, bytes: batch.info(offset).bytes });
        self.set_last(queues, id, batch.destination.as_bytes(), last)
    }

    pub(super) fn trim(&mut self, queues: &mut Queues, trimmed: Trimmed) -> Applied {
        let retention = self.change(queues, trimmed.queue)?;
        retention.blocks.drop_below(trimmed.floor);
        retention.trimmed = trimmed;
        Ok(())
    }

    pub(super) fn regain(
        &self,
        queues: &mut Queues,
        streams: &mut Streams,
        regained: Regained,
    ) -> Applied {
        let (span, stream) =
            (span_from(regained.span), queues.get(&regained.queue).map(|it| it.stream()));
        let has_all = |store: &Queue| {
            Some(store.stream()) == stream
                && store.backlog.live.first_run(span.clone(), length(&span)) == Some(span.clone())
        };
        let is_sound =
            self.ids.iter().any(|id| has_all(&queues[id])) && regained.priority <= MAX_PRIORITY;
        let queue = queues
            .get_mut(&regained.queue)
            .filter(|it| is_sound && it.backlog.live.first(span.clone()).is_none());
        let queue = queue.ok_or("it takes messages that it has, or that no store has")?;
        let info = MessageInfo::with_priority(regained.priority as u8);
        queue.backlog.add(span.clone(), &info, regained.bytes);
        if let Some(expires_ms) = regained.expires_ms {
            let blocks = span.start / EXPIRY_BLOCK..span.end.div_ceil(EXPIRY_BLOCK);
            blocks.for_each(|block| queue.backlog.expiries.advance(block, expires_ms));
        }
        streams.unconfirm(queue.stream(), span);
        Ok(())
    }
}
