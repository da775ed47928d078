//! Puts a topic's messages into the store that retains them, and takes messages out of a store.

use spanmq_api::{
    Destination, Error, Pattern,
    internal::v1::{Cleared, Messages, Passage, QueueCreated, QueueRole, record::Change},
};
use spanmq_state::retention_rules::{RetentionRule, is_exempt};
use xxhash_rust::xxh3::xxh3_64;

use crate::{batch::IndexedBatch, context::Context, messages, offsets::Span, queues, state::Queue};

/// How many of its moves a store remembers.
const MAX_PASSAGES: usize = 16;
/// Tells the name of a store that is on request from that of a rule for all topics.
const ON_REQUEST: &str = "on-request";

/// The store that takes a topic's new messages, if it retains any. There is one for each rule, so
/// the limit on queues does not apply.
pub fn store_for(cx: &mut Context, topic: &Destination) -> Option<u32> {
    let rules = cx.policy.retention.clone();
    let pattern = rules.of(topic)?.store;
    let found = cx.state.find(QueueRole::Retained, pattern, "");
    found.or_else(|| Some(queues::create(cx, queues::plain(QueueRole::Retained, pattern))))
}

/// The store for the messages that ask to be retained, of a topic that no rule covers.
pub fn store_on_request(cx: &mut Context, topic: &Destination) -> Option<u32> {
    let all: Pattern = "topic:>".parse().ok().filter(|_| !is_exempt(topic))?;
    cx.state.find(QueueRole::Retained, &all, ON_REQUEST).or_else(|| {
        let (plain, durable) = (queues::plain(QueueRole::Retained, &all), ON_REQUEST.into());
        Some(queues::create(cx, QueueCreated { durable, is_on_request: true, ..plain }))
    })
}

/// The rule whose `retain` limits a store.
pub fn limiting<'a>(cx: &'a Context, store: &Queue) -> Option<&'a RetentionRule> {
    cx.policy.retention.limiting(&store.pattern).filter(|_| !store.created.is_on_request)
}

/// While memory is short a store takes no new topic, and one with `retain` grows no further.
pub fn check_memory(cx: &Context, store: u32, topic: &Destination) -> Result<(), Error> {
    let only_replaces = || {
        cx.state.stores.last_values.get(store, topic.as_bytes()).is_some()
            && limiting(cx, &cx.state.queues[&store]).is_none()
    };
    if cx.memory.has_room_for_queues || only_replaces() {
        return Ok(());
    }
    Err(cx.out_of_memory(&format!("more retained messages of {topic}")))
}

/// Logs messages once, for a store and for these queues. They replace their topic's last value,
/// in whichever store that is.
pub fn append(cx: &mut Context, store: u32, queues: &[u32], messages: Messages) {
    let topic = &messages.destination;
    let has_last = |it: &Queue| Some((it.id(), cx.state.stores.last_values.get(it.id(), topic)?));
    for (queue, last) in Vec::from_iter(cx.state.stores().filter_map(has_last)) {
        let (retention, offset) = (cx.state.retention(queue), last.offset);
        if offset < retention.trimmed.floor && retention.lasts.contains(offset) {
            messages::remove(cx, queue, &(offset..offset + 1), last.bytes.into());
        }
        if queue != store {
            cx.record(Change::Cleared(Cleared { queue, topic: topic.clone() }));
        }
    }
    messages::append(cx, &[queues, &[store]].concat(), messages);
}

/// Forgets a last value among messages that are about to leave a queue, if that is a store.
pub fn forget_last(cx: &mut Context, queue: u32, batch: &IndexedBatch, span: &Span) {
    if cx.queue(queue).retention.as_ref().is_some_and(|it| it.lasts.first(span.clone()).is_some()) {
        let topic = batch.destination.as_bytes().clone();
        cx.record(Change::Cleared(Cleared { queue, topic }));
    }
}

/// The section of the stores that have come here by this passage, or with none, of this home's own.
pub fn section_after(cx: &Context, passage: Option<&Passage>) -> u64 {
    let (from, generation) =
        passage.map_or((cx.log.identity().store_id, 0), |it| (it.section, it.generation));
    xxh3_64([from, generation, cx.policy.me.into()].map(u64::to_le_bytes).as_flattened())
}

/// Makes a store what it is to be at its next home. It stays apart from that home's own, and keeps
/// its offsets, so a reader's cursor holds there too.
pub fn close(cx: &Context, created: &mut QueueCreated, generation: u64) {
    let section = section_after(cx, created.passages.last());
    created.passages.drain(..created.passages.len().saturating_sub(MAX_PASSAGES - 1));
    created.passages.push(Passage { section, generation });
    let kind = if created.is_on_request { ON_REQUEST } else { "" };
    created.durable = format!("{section:016x}-{generation}{kind}");
    if created.closed_in == 0 {
        created.closed_in = generation;
    }
}

/// Of two stores that have messages of one topic, the lower has the older ones.
pub fn age_rank(store: &Queue) -> u64 {
    store.created.closed_in.wrapping_sub(1)
}
