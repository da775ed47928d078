//! Finding a queue or a durable subscription by its name, and making one.

use std::collections::BTreeSet;

use spanmq_api::{
    Destination, Error, Kind, Pattern, Reason, Selector,
    checks::{parse_selector, stored_name},
    internal::v1::{KeeperChanged, Marked, QueueCreated, QueueRole, record::Change},
    v1::{Keeper, Subscribe},
};

use crate::{
    context::Context,
    placement::{check_serves, note_bound_for},
    request::{RequestError, RequestResult},
    surveys,
};

/// Queues and durable subscriptions at one home.
const MAX_QUEUES: usize = 100_000;

pub fn check_limit(cx: &Context) -> Result<(), Error> {
    if !cx.memory.has_room_for_queues {
        return Err(cx.out_of_memory("another queue"));
    }
    let full = || cx.limit_reached(&format!("has its limit of {MAX_QUEUES} queues"));
    (cx.state.queues.len() < MAX_QUEUES).then_some(()).ok_or_else(full)
}

/// Logs a new queue like `model`, whatever the limit, and returns its number.
pub fn create(cx: &mut Context, model: QueueCreated) -> u32 {
    let queue = cx.state.unused_queue_number();
    let created = QueueCreated { queue, stream: 0, provenance: None, displaced: false, ..model };
    cx.record(Change::Created(created));
    cx.queue(queue).used_at_ms = cx.now_ms;
    note_bound_for(cx, queue);
    surveys::announce(cx, queue);
    queue
}

pub fn set_tentative(cx: &mut Context, queue: u32, is_tentative: bool) {
    if cx.queue(queue).created.is_tentative != is_tentative {
        let (below, is_tentative) = (cx.queue(queue).marked_below, Some(is_tentative));
        cx.record(Change::Marked(Marked { queue, below, is_tentative, ..Marked::default() }));
    }
}

pub fn log_keeper(cx: &mut Context, queue: u32, keeper: Keeper, is_gone: bool) {
    cx.record(Change::Keeper(KeeperChanged { queue, keeper: Some(keeper), is_gone }));
}

/// Stops or starts a queue's delivery. The time of a pause does not count as time unused.
pub fn set_paused(cx: &mut Context, id: u32, is_paused: bool) {
    let (now_ms, queue) = (cx.now_ms, cx.queue(id));
    if queue.created.is_paused != is_paused {
        (queue.used_at_ms, queue.unused_since_ms) = (now_ms, None);
        let (below, is_paused) = (queue.marked_below, Some(is_paused));
        cx.record(Change::Marked(Marked { queue: id, below, is_paused, ..Marked::default() }));
        cx.dirty.insert(id);
    }
}

/// The model of a queue with no durable name and no selector.
pub fn plain(role: QueueRole, name: &Pattern) -> QueueCreated {
    QueueCreated { role: role.into(), pattern: name.to_string(), ..QueueCreated::default() }
}

pub fn find_or_create(cx: &mut Context, role: QueueRole, name: &Pattern) -> Result<u32, Error> {
    let found = cx.state.find(role, name, "");
    found.map_or_else(|| check_limit(cx).map(|()| create(cx, plain(role, name))), Ok)
}

/// Makes those of a queue's partitions that this home serves, for a consumer that asks about them.
pub fn open_partitions(cx: &mut Context, queue: &Destination) -> Result<(), Error> {
    for (name, _) in cx.policy.parts_of(queue) {
        let name = Pattern::from(name);
        if check_serves(cx, &name).is_ok() {
            name.whole().check_new()?;
            find_or_create(cx, QueueRole::Queue, &name)?;
        }
    }
    Ok(())
}

/// Does that for each consumer that has asked, after a move or a change of counts. One that cannot
/// be made now is announced when its first message makes it.
pub fn open_surveyed(cx: &mut Context) {
    let queues = BTreeSet::from_iter(cx.surveys.values().filter_map(Pattern::literal).cloned());
    queues.iter().for_each(|queue| _ = open_partitions(cx, queue));
}

fn role_of(pattern: &Pattern) -> QueueRole {
    match pattern.kind() {
        Kind::Queue => QueueRole::Queue,
        Kind::Topic => QueueRole::Durable,
    }
}

/// The queue or the durable subscription that an administrator names.
pub fn existing(cx: &Context, destination: &str, durable: &str) -> RequestResult<u32> {
    let pattern = stored_name(destination, durable)?;
    check_serves(cx, &pattern)?;
    let mut merging = cx.merging.iter().map(|id| &cx.state.queues[id]);
    if merging.any(|it| it.pattern == pattern && it.created.durable == durable) {
        return Err(RequestError::Moving);
    }
    cx.state.find(role_of(&pattern), &pattern, durable).ok_or_else(|| {
        let message = match durable {
            "" => format!("there is no {}", pattern.title()),
            _ => format!("there is no durable subscription {durable:?} to {pattern}"),
        };
        Error::new(Reason::NotFound, message).into()
    })
}

/// Finds or makes what a consumer asks for. Also returns its selector, if that is for a queue.
pub fn subscribed(cx: &mut Context, to: &Subscribe) -> RequestResult<(u32, Option<Selector>)> {
    let pattern = stored_name(&to.destination, &to.durable)?;
    let (kept, own) = match pattern.kind() {
        Kind::Queue => (("", 0), parse_selector(&to.selector)?),
        Kind::Topic => ((to.selector.trim(), Selector::VERSION), None),
    };
    check_serves(cx, &pattern)?;
    // What exists can be read, though it could not be made today.
    if cx.state.find(role_of(&pattern), &pattern, &to.durable).is_none() {
        pattern.whole().check_new()?;
        if pattern.kind() == Kind::Topic {
            to.selector.parse::<Selector>()?.check_durable()?;
        }
    }
    Ok((open(cx, &pattern, &to.durable, kept)?, own))
}

/// Finds or makes a queue, or a durable subscription that keeps what a selector matches. The
/// selector comes with the version of its language. This home must serve the pattern.
pub fn open(
    cx: &mut Context,
    pattern: &Pattern,
    durable: &str,
    (selector, selector_version): (&str, u32),
) -> Result<u32, Error> {
    let Some(queue) = cx.state.find(role_of(pattern), pattern, durable) else {
        check_limit(cx)?;
        let (durable, selector) = (durable.into(), selector.into());
        let plain = plain(role_of(pattern), pattern);
        return Ok(create(cx, QueueCreated { durable, selector, selector_version, ..plain }));
    };
    let existing = &cx.queue(queue).created.selector;
    if existing != selector {
        let message = format!(
            "durable subscription {durable:?} to {pattern} has the selector {existing:?}; \
             delete it to change that"
        );
        return Err(Error::new(Reason::SubscriptionConflict, message));
    }
    Ok(queue)
}
