//! A home's part in changing a queue's count of partitions, which is safe only while it is empty.
//!
//! Each home tells the planner which such queues have messages. The planner prepares a move for the
//! others, and each home *seals* them: it logs that, and stores and sends nothing more for them.
//! Once all have found them still empty the move is decided, and otherwise it is called off.

use std::collections::BTreeSet;

use spanmq_api::{
    Destination,
    internal::{
        Counts,
        v1::{self, HomeMap, Recount},
    },
};
use spanmq_store::{Room, StoreResult};

use crate::{
    batch::IndexedBatch,
    context::{Context, RECHECK_MS, Seal, Timer},
    messages,
    offsets::{EVERYTHING, length},
    outbox,
    state::{MAX_RUN, Queue},
    work::CLOSE_LOOK,
};

/// How many queues the operator is given by name.
const MAX_NAMED: usize = 64;

/// The queues to which `counts` gives another count, and that are paused or have messages here.
fn occupied(cx: &Context, counts: &Counts) -> BTreeSet<Destination> {
    let filled =
        cx.state.all_queues().filter(|it| it.created.is_paused || !it.backlog.live.is_empty());
    let names = filled.filter_map(|queue| queue.pattern.literal());
    names.filter(|it| counts.of(it) != cx.policy.partitions(it)).map(Destination::whole).collect()
}

/// The seal that the log is to have. A plan from before its move cannot lift it.
pub fn due_seal(cx: &Context) -> Option<v1::Seal> {
    let known = cx.policy.epoch.max(cx.policy.generation());
    cx.state.ownership.seal.clone().filter(|it| it.generation > known).or_else(|| {
        let change = &cx.policy.next.as_ref()?.said;
        let [from, to] =
            [&change.from, &change.to].map(|it| it.as_ref().map(HomeMap::partition_rules));
        let rules = to.filter(|_| from != to)?.into();
        Some(v1::Seal { generation: change.generation, rules })
    })
}

/// Goes by the seal that has been logged. All that emptied the queues commits before it does.
pub fn follow_seal(cx: &mut Context) {
    let logged = cx.state.ownership.seal.as_ref();
    if logged.map(|it| it.generation) != cx.seal.as_ref().map(|it| it.generation) {
        cx.seal = logged.map(|it| {
            let counts = Counts::new(&it.rules);
            Seal { generation: it.generation, occupied: occupied(cx, &counts), counts }
        });
    }
}

pub fn report(cx: &Context, is_committed: bool) -> Recount {
    let mut all = cx.policy.wanted_counts().map(|it| occupied(cx, it)).unwrap_or_default();
    all.extend(cx.seal.iter().flat_map(|seal| seal.occupied.iter().cloned()));
    let seal = cx.seal.as_ref().filter(|seal| is_committed && seal.occupied.is_empty());
    Recount {
        occupied: all.iter().take(MAX_NAMED).map(Destination::to_string).collect(),
        has_more: all.len() > MAX_NAMED,
        sealed: seal.map_or(0, |seal| seal.generation),
    }
}

/// Whether a queue or an outbox has its name from a count that is no longer in force.
pub fn is_obsolete(cx: &Context, queue: &Queue) -> bool {
    queue.is_named() && queue.pattern.literal().is_some_and(|it| !cx.policy.is_current(it))
}

/// Passes what an obsolete queue holds to the outboxes of the new partitions. That is a dead letter
/// made during the seal, or the content of an older store. True once it is empty.
pub fn readdress(cx: &mut Context, id: u32) -> StoreResult<bool> {
    while let Some(run) = cx.queue(id).backlog.live.first_run(EVERYTHING, MAX_RUN) {
        if cx.work.left() == 0
            || cx.log.room(0) != Room::Enough
            || cx.state.in_doubt.offsets(id).is_some()
            || !messages::fetch(cx, id, run.start)
        {
            cx.wake_in(Timer::Queue(id), RECHECK_MS);
            return Ok(false);
        }
        let (batch, run) = messages::read(cx, id, cx.work.within_slice(run, CLOSE_LOOK))?;
        if let Some(part) = IndexedBatch::new(batch.part(&run), Some(&batch.destination)) {
            outbox::enqueue(cx, &part);
        }
        messages::remove(cx, id, &run, batch.bytes(&run));
        cx.work.add(length(&run) * CLOSE_LOOK);
    }
    Ok(true)
}
